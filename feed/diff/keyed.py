"""Joins the candidates of two versions by key, and fetches full images for the rows that changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.batches import contiguous
from ...store.errors import Halt
from ...store.lance.table import LanceTable
from ...store.model import Column, Cost
from ..emit import Emit, Op, ScanOptions, visible
from ..sort.keys import repeated_key, still_live
from ..sort.merge import ORDER, Indices, Joined, join, pick, windows
from .candidates import Candidates, find_candidates
from .duplicates import UntouchedRows, copies_at, moved_repeats, newest_rows, policy_of
from .equality import ColumnPair, Mask, pair_columns, rows_differ
from .images import Images, check_row_count, has_selected_op, ops_of, row_count, split_by_budget, to_emits
from .lookup import ADDRESS
from .plan import Plan, Why
from .single import single_change
from .version_scan import VersionScan


@dataclass(frozen=True)
class _Window:
    """Both sides' rows for one range of keys. `has_others` marks the keys that also have a row which is no candidate."""

    old: pa.Table | None
    new: pa.Table | None
    joined: Joined
    has_others: Mask | bool = False


class _Side:
    """One version, and the scan of its candidates. It has no scan if there is nothing to read."""

    def __init__(
        self,
        table: LanceTable | None,
        candidates: Candidates,
        columns: Sequence[Column],
        where: str | None,
        options: ScanOptions,
        cost: Cost,
    ) -> None:
        self.table, self.candidates, self.columns, self.where = table, candidates, columns, where
        self._options, self._cost = options, cost
        self.scan: VersionScan | None = None
        if table and len(candidates):
            self.scan = VersionScan(table, candidates, columns, options, cost, where)

    @property
    def count(self) -> int:
        return self.scan.count if self.scan else 0

    def sorted_rows(self) -> Iterator[pa.Table]:
        return self.scan.sorted_rows() if self.scan else iter(())

    def untouched(self, cached: Sequence[Column]) -> UntouchedRows:
        assert self.table
        return UntouchedRows(self.table, self.candidates, self.where, cached, self._cost)

    def reader(self) -> VersionScan:
        """The scan, or one of no candidates, which can still read other rows."""
        assert self.table
        if self.scan is None:
            self.scan = VersionScan(self.table, Candidates(), self.columns, self._options, self._cost)
        return self.scan

    def is_late(self, column: Column | None) -> bool:
        return self.scan is not None and column in self.scan.late

    def images(self, rows: pa.Table | None, at: Indices) -> pa.Table | None:
        return None if rows is None else self.reader().images(rows, at)


class KeyedDiff:
    """The changes between two versions of a table with a key. None means that it does not exist on that side."""

    def __init__(
        self,
        plan: Plan,
        before: LanceTable | None,
        after: LanceTable | None,
        key: Sequence[ColumnPair],
        options: ScanOptions,
        cost: Cost,
    ) -> None:
        table = after or before
        assert table
        self._table, self._key, self._options, self._cost = table, key, options, cost
        self._policy, self._is_compaction = policy_of(table, options), plan.why is Why.COMPACTION
        old_columns, new_columns = (
            visible(before, options.hidden_before),
            visible(after, options.hidden_after),
        )
        self._values = [
            pair for pair in pair_columns(old_columns, new_columns) if pair.after not in table.key
        ]

        old, new = self._candidates(plan, before, after)
        check_row_count(table, len(new) - len(old), row_count(after) - row_count(before))
        self._old = _Side(before, old, old_columns, options.where_before, options, cost)
        self._new = _Side(after, new, new_columns, options.where_after, options, cost)
        self._untouched = self._untouched_rows()
        if options.ignored_before or options.ignored_after:
            self._values = [p.ignoring(options.ignored_before, options.ignored_after) for p in self._values]

    def emits(self) -> Iterator[Emit]:
        single = single_change(self._old.scan, self._new.scan)
        if single and self._other_rows(single.order, single.ops) is None:
            yield from to_emits(self._table.type, single, self._key, self._values, self._options)
            return
        net_inserts = 0
        for window in self._windows():
            removed = copies_at(window.old, window.joined.left)
            added = copies_at(window.new, window.joined.right)
            net_inserts += int(added.sum() - removed.sum())
            repeated = (removed > 1) | (added > 1) | window.has_others
            self._cost.duplicates += int(repeated.sum())
            yield from self._changes(window, repeated)
        check_row_count(self._table, net_inserts, self._new.count - self._old.count)

    def _candidates(
        self, plan: Plan, before: LanceTable | None, after: LanceTable | None
    ) -> tuple[Candidates, Candidates]:
        if self._is_compaction and self._policy == "keep_one":
            assert before and after
            return moved_repeats(before, after, self._cost)
        columns = [*self._key, *self._values]
        return find_candidates(plan, before, after, columns, self._cost, self._options.where_after)

    def _untouched_rows(self) -> tuple[UntouchedRows, UntouchedRows] | None:
        """Those of the old and the new version. None if keys are not checked, or every row or none is a candidate."""
        old, new = self._old, self._new
        scan = new.scan or old.scan
        if scan is None or self._policy not in ("stop", "keep_one"):
            return None
        if old.table is None or row_count(new.table) == len(new.candidates):
            return None
        # A scan leaves small fragments in memory with these columns, so the last commit's keys need no read.
        same_key = all(pair.before == pair.after for pair in self._key)
        cached = scan.early if same_key else ()
        return old.untouched(cached), new.untouched(cached)

    def _other_rows(self, order: pa.Array, ops: NDArray[np.int8]) -> pa.Table | None:
        """The newest row that is no candidate, for each of these keys that has one. Under `stop`, that halts."""
        if self._untouched is None:
            return None
        untouched = self._untouched[1]
        if self._policy == "keep_one":
            return newest_rows(untouched.with_keys(order), self._options)
        # An update leaves the number of a key's rows as it was, so it cannot be what repeats the key.
        checked = ops == Op.INSERT.value
        if Op.DELETE in self._options.ops:
            checked |= ops == Op.DELETE.value
        for found in untouched.with_keys(order if checked.all() else order.filter(checked)):
            raise self._halt(found, Op(ops[order.index(found[ORDER][0]).as_py()]))
        return None

    def _halt(self, found: pa.Table, op: Op) -> Halt:
        table = self._table
        key = table.take(found[ADDRESS].to_numpy()[:1], table.key, self._cost).columns
        return repeated_key(key, table.label) if op is Op.INSERT else still_live(key, table.label)

    def _windows(self) -> Iterator[_Window]:
        for old_rows, new_rows in windows([self._old.sorted_rows(), self._new.sorted_rows()]):
            window = _Window(old_rows, new_rows, join(old_rows, new_rows))
            others = self._other_rows(window.joined.order, _ops(window.joined))
            if others is None:
                yield window
            else:
                yield from self._with_others(window, others)

    def _with_others(self, window: _Window, new_others: pa.Table) -> Iterator[_Window]:
        """Gives each key its newest row on both sides, whether that is a candidate or not."""
        assert self._untouched
        keys = contiguous(new_others[ORDER])
        old_others = newest_rows(self._untouched[0].with_keys(keys), self._options)
        streams = [
            () if window.old is None else (window.old,),
            () if old_others is None else self._old.reader().rows_at(old_others),
            () if window.new is None else (window.new,),
            self._new.reader().rows_at(new_others),
        ]
        # The other rows can be far larger than the candidates, so the range is divided again.
        for parts in windows(streams):
            old, new = self._newest(parts[:2]), self._newest(parts[2:])
            joined = join(old, new)
            has_others = pc.is_in(joined.order, value_set=keys).to_numpy(zero_copy_only=False)
            yield _Window(old, new, joined, has_others)

    def _newest(self, parts: Sequence[pa.Table | None]) -> pa.Table | None:
        return newest_rows((rows for rows in parts if rows is not None), self._options)

    def _changes(self, window: _Window, repeated: Mask) -> Iterator[Emit]:
        joined, ops = window.joined, _ops(window.joined)
        keep = has_selected_op(ops, self._options)
        undecided = keep & (ops == Op.UPDATE.value)
        if not self._is_compaction:
            # After a gap the topic may hold another of a key's rows, which this commit may have removed. So the
            # update of a repeated key is published even if its images are equal.
            undecided &= ~repeated
        late: list[ColumnPair] = []
        if undecided.any():
            late = [p for p in self._values if self._old.is_late(p.before) or self._new.is_late(p.after)]
            undecided &= ~self._differ_early(window, late, undecided)
            if not late:
                keep &= ~undecided
        for at in self._batches(window, np.flatnonzero(keep)):
            before = self._old.images(window.old, joined.left[at])
            after = self._new.images(window.new, joined.right[at])
            order = joined.order if len(at) == len(ops) else joined.order.take(at)
            images = Images(order, ops[at], before, after, undecided[at])
            yield from to_emits(self._table.type, images, self._key, late, self._options)

    def _differ_early(self, window: _Window, late: Sequence[ColumnPair], among: Mask) -> Mask:
        """Which updates differ in a column that was sorted with the keys."""
        assert window.old is not None and window.new is not None
        before = self._old.reader().early_values(pick(window.old, window.joined.left))
        after = self._new.reader().early_values(pick(window.new, window.joined.right))
        return rows_differ(before, after, [pair for pair in self._values if pair not in late], among)

    def _batches(self, window: _Window, rows: Indices) -> Iterator[Indices]:
        """Splits `rows` into batches by their estimated size, before any wide column is fetched."""
        if len(rows) == 1:
            yield rows
            return
        sizes: NDArray[np.int64] = np.zeros(len(rows), np.int64)
        if window.old is not None:
            sizes += self._old.reader().estimate_bytes(window.old, window.joined.left[rows])
        if window.new is not None:
            sizes += self._new.reader().estimate_bytes(window.new, window.joined.right[rows])
        yield from split_by_budget(rows, sizes, self._options)


def _ops(joined: Joined) -> NDArray[np.int8]:
    return ops_of(joined.left >= 0, joined.right >= 0)
