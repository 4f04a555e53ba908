"""Reads one table's changes in a run of small commits at once: one `take`, and one join with the commit as a column.

Each commit has the candidates that a diff of it alone would have, so the proof in `candidates` holds here too. Nothing
unusual is handled, such as a repeated key. It raises `Irregular`, and the caller then diffs the commits one by one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.errors import OmnifeedError
from ...store.lance.fragment import Fragment
from ...store.lance.gathering import Gathering
from ...store.lance.table import LanceTable
from ...store.model import Column, Cost, Table, holds_blobs
from ..emit import Emit, Op, ScanOptions, visible
from ..sort.keys import order_keys
from ..sort.merge import ORDER, Indices
from .candidates import Candidates, find_candidates
from .duplicates import UntouchedRows, policy_of
from .equality import ColumnPair, Mask, pair_columns, rows_differ
from .filtering import filter_columns, matches
from .images import Images, check_row_count, emit_of, has_selected_op, ops_of, row_count, self_paired
from .plan import Plan, Why, plan

#: With more candidates than this, a commit's rows cost more than the commit does, and a run gains little.
_FEW_ROWS = 512
# A run is sized by its stored bytes, which may be compressed.
_MOST_DECODED_BYTES = 32 << 20


class Irregular(OmnifeedError):
    """These commits must be read one by one."""


@dataclass(frozen=True)
class SmallChange:
    """One commit's candidates in one table. `before` is None if it had no rows."""

    before: LanceTable | None
    after: LanceTable
    plan: Plan
    old: Candidates
    new: Candidates

    @property
    def rows(self) -> int:
        return len(self.old) + len(self.new)

    @property
    def stored_bytes(self) -> int:
        """An estimate, from the sizes of the files."""
        return _stored_bytes(self.old) + _stored_bytes(self.new)

    def can_follow(self, earlier: SmallChange) -> bool:
        return _is_read_alike(earlier.after, self.after)


@dataclass(frozen=True)
class RunChanges:
    """The changes in the order of their commits, and within each by key. `counts` has how many each commit has."""

    emit: Emit
    counts: list[int]


def small_change(before: Table | None, after: Table, options: ScanOptions, cost: Cost) -> SmallChange | None:
    """None unless a run can take it. No data file is read."""
    assert isinstance(after, LanceTable) and isinstance(before, LanceTable | None)
    if not after.key or (before and not _is_read_alike(before, after)):
        return None
    chosen = plan(before, after, options.strategy)
    if _may_move_repeats(chosen, after, options) or not chosen.reads_at_most(_FEW_ROWS):
        return None
    columns = self_paired(visible(after, options.hidden_after)) if chosen.pairs else []
    old, new = find_candidates(chosen, before, after, columns, cost, options.where_after)
    check_row_count(after, len(new) - len(old), after.rows - row_count(before))
    change = SmallChange(before, after, chosen, old, new)
    return change if change.rows <= _FEW_ROWS else None


def _may_move_repeats(chosen: Plan, table: Table, options: ScanOptions) -> bool:
    """A compaction can change which of a repeated key's rows is the one that is kept."""
    return chosen.why is Why.COMPACTION and policy_of(table, options) == "keep_one"


def has_blobs(table: Table, options: ScanOptions) -> bool:
    """The files of a fragment do not show how large its blobs are, so a run of them could be of any size."""
    return any(holds_blobs(column.type) for column in _columns_to_read(table, options))


def read_run(changes: Sequence[SmallChange], options: ScanOptions, cost: Cost) -> RunChanges | None:
    """The changes must be all that the table had from the first to the last. None if no row changed.

    The options must be the same for both sides of a commit.
    """
    table = changes[-1].after
    if not any(change.rows for change in changes):
        return None
    rows, old, new = _read_candidates(changes, options, cost)
    if not len(rows):
        return None
    order = order_keys([rows[column.name] for column in table.key], table.label)
    commits, before_at, after_at = _join(order, old, new)
    order, ops = order.take(np.maximum(before_at, after_at)), ops_of(before_at >= 0, after_at >= 0)
    _require_unique_keys(changes[0], order, ops, options, cost)

    updates = ops == Op.UPDATE.value
    before, after = _images(rows, before_at), _images(rows, after_at)
    is_same = updates & ~rows_differ(before, after, _compared(table, options), updates)
    keep = has_selected_op(ops, options) & ~is_same
    if not keep.any():
        return None
    images = Images(order, ops, before, after, updates)
    emit = emit_of(table.type, images if keep.all() else images.filter(keep), self_paired(table.key))
    return RunChanges(emit, np.bincount(commits[keep], minlength=len(changes)).tolist())


@dataclass(frozen=True)
class _Side:
    """The candidates of one side of every commit: for each, its commit's place in the run and its place in the rows."""

    commits: Indices
    rows: Indices

    def only(self, kept: Mask) -> _Side:
        """As it is once the rows are filtered."""
        here = kept[self.rows]
        return _Side(self.commits[here], (np.cumsum(kept) - 1)[self.rows[here]])


def _read_candidates(
    changes: Sequence[SmallChange], options: ScanOptions, cost: Cost
) -> tuple[pa.Table, _Side, _Side]:
    """A row that one commit wrote and a later one replaced is read once. Rows that fail the filter are left out."""
    table, gathering = changes[-1].after, Gathering()
    olds = [_addresses(gathering, change.before, change.old, cost) for change in changes]
    news = [_addresses(gathering, change.after, change.new, cost) for change in changes]
    every = np.array([address for each in (*olds, *news) for address in each], np.uint64)
    addresses, places = np.unique(every, return_inverse=True)
    cost.rows += len(every)
    batches = gathering.table(table).take_batches(addresses, _columns_to_read(table, options), cost)
    rows = pa.concat_tables(_within_memory(batch for _, batch in batches)).combine_chunks()

    old_commits, new_commits = _commit_of_each(olds), _commit_of_each(news)
    old = _Side(old_commits, places[: len(old_commits)])
    new = _Side(new_commits, places[len(old_commits) :])
    if options.where_after:
        kept = matches(table, options.where_after, rows)
        rows, old, new = rows.filter(kept), old.only(kept), new.only(kept)
    return rows.select([column.name for column in visible(table, options.hidden_after)]), old, new


def _addresses(
    gathering: Gathering, table: LanceTable | None, candidates: Candidates, cost: Cost
) -> list[int]:
    addresses: list[int] = []
    for fragment in candidates.whole:
        assert table
        addresses += gathering.addresses(fragment, _live_offsets(table, fragment, cost))
    for fragment, offsets in candidates.some.items():
        addresses += gathering.addresses(fragment, offsets)
    return addresses


def _live_offsets(table: LanceTable, fragment: Fragment, cost: Cost) -> Sequence[int]:
    if fragment.deletion_file is None:
        return range(fragment.physical_rows)
    return list(table.deleted(fragment, cost).flip(0, fragment.physical_rows))


def _commit_of_each(addresses: Sequence[Sequence[int]]) -> Indices:
    return np.repeat(np.arange(len(addresses)), [len(each) for each in addresses])


def _within_memory(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    size = 0
    for batch in batches:
        size += batch.nbytes
        if size > _MOST_DECODED_BYTES:
            raise Irregular("The rows are much larger than their files.")
        yield batch


def _join(order: pa.Array, old: _Side, new: _Side) -> tuple[Indices, Indices, Indices]:
    """For each commit and key, in that order: the commit, and its row on each side, or -1."""
    ranks = pc.rank(order, tiebreaker="dense").to_numpy().astype(np.int64)
    span = len(order) + 1
    old_pairs, new_pairs = (side.commits * span + ranks[side.rows] for side in (old, new))
    pairs = np.union1d(old_pairs, new_pairs)
    return pairs // span, _placed(pairs, old_pairs, old.rows), _placed(pairs, new_pairs, new.rows)


def _placed(pairs: Indices, own_pairs: Indices, rows: Indices) -> Indices:
    at = np.full(len(pairs), -1)
    at[pairs.searchsorted(own_pairs)] = rows
    if np.count_nonzero(at >= 0) != len(rows):
        raise Irregular("A commit has two rows with one key.")
    return at


def _require_unique_keys(
    first: SmallChange, order: pa.Array, ops: NDArray[np.int8], options: ScanOptions, cost: Cost
) -> None:
    """Looks up the keys that a diff of each commit would, but only in the version before the run.

    The candidates are all the rows that come or go after that, so they show how many rows a key has at each commit.
    """
    policy = policy_of(first.after, options)
    if policy == "unchecked":
        return
    checked = order if policy == "keep_one" else order.filter(ops != Op.UPDATE.value)
    live = _live_keys(first.before, checked.unique(), options, cost)
    wanted = set(checked.to_pylist())
    for key, op in zip(order.to_pylist(), ops.tolist(), strict=True):
        if key not in wanted:
            continue
        if (key in live) == (op == Op.INSERT):
            raise Irregular("A key is repeated.")
        if op == Op.DELETE:
            live.remove(key)
        else:
            live.add(key)


def _live_keys(table: LanceTable | None, keys: pa.Array, options: ScanOptions, cost: Cost) -> set[bytes]:
    """Those of the keys that have a row in this version."""
    if table is None:
        return set()
    rows = UntouchedRows(table, Candidates(), options.where_before, (), cost)
    found = [key for batch in rows.with_keys(keys) for key in batch[ORDER].to_pylist()]
    if len(set(found)) != len(found):
        raise Irregular("A key is repeated.")
    return set(found)


def _images(rows: pa.Table, at: Indices) -> pa.Table:
    return rows.take(pa.array(at, mask=at < 0))


def _compared(table: Table, options: ScanOptions) -> list[ColumnPair]:
    values = [column for column in visible(table, options.hidden_after) if column not in table.key]
    pairs = pair_columns(values, values)
    return [pair.ignoring(options.ignored_before, options.ignored_after) for pair in pairs]


def _columns_to_read(table: Table, options: ScanOptions) -> list[Column]:
    shown = visible(table, options.hidden_after)
    return list(dict.fromkeys([*shown, *filter_columns(table, options.where_after)]))


def _is_read_alike(one: LanceTable, other: LanceTable) -> bool:
    return one.columns == other.columns and one.version.is_read_like(other.version)


def _stored_bytes(candidates: Candidates) -> int:
    whole = sum(fragment.file_bytes for fragment in candidates.whole)
    return whole + sum(
        f.file_bytes * len(offsets) // f.physical_rows for f, offsets in candidates.some.items()
    )
