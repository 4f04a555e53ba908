"""Finds the rows that may have changed.

Why no change can be missed: data files never change, so an offset that is live in both fragments
of a pair, and equal there in every column whose storage differs, is the same row in both versions.
Keys are unique within a version, so no other row of either version has that key. Every row that
is not of this kind, or in a fragment that both versions list, is a candidate. `duplicates` deals
with the plain tables whose keys are not unique.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyroaring import AbstractBitMap, BitMap

from ...store.lance.fragment import Fragment
from ...store.lance.table import LanceTable
from ...store.model import Column, Cost, holds_blobs
from ..sort.keys import order_keys
from ..sort.merge import ORDER, join, pick, windows
from .equality import ColumnPair, rows_differ
from .filtering import filter_pairs
from .plan import Plan

_OFFSET_MASK = np.uint64(0xFFFFFFFF)
_OFFSET_COLUMN = "offset"
#: From this size on, a value is worth a read of its own.
WIDE_BYTES = 512


@dataclass
class Candidates:
    """The rows of one version that may have changed.

    They are all the live rows of the `whole` fragments, and the offsets in `some` for other fragments.
    """

    whole: Sequence[Fragment] = ()
    some: dict[Fragment, AbstractBitMap] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(fragment.rows for fragment in self.whole) + sum(map(len, self.some.values()))

    def only(self, batches: Iterable[NDArray[np.uint64]]) -> Candidates:
        """Those of the candidates that are at these addresses."""
        kept: dict[int, BitMap] = {}
        for addresses in batches:
            ids = addresses >> np.uint64(32)
            for id in np.unique(ids).tolist():
                kept.setdefault(id, BitMap()).update(bitmap(offsets_of(addresses[ids == id])))
        left = {f: kept[f.id] for f in (*self.whole, *self.some) if f.id in kept}
        whole = [fragment for fragment, offsets in left.items() if len(offsets) == fragment.rows]
        return Candidates(whole, {f: offsets for f, offsets in left.items() if len(offsets) < f.rows})


def find_candidates(
    plan: Plan,
    before: LanceTable | None,
    after: LanceTable | None,
    columns: Sequence[ColumnPair],
    cost: Cost,
    where: str | None = None,
) -> tuple[Candidates, Candidates]:
    """Returns the candidates of `before` and those of `after`. `where` is the filter of `after`."""
    old, new = Candidates(plan.before_only), Candidates(plan.after_only)
    if before is None or after is None:
        return old, new
    if where:
        columns = list(dict.fromkeys([*columns, *filter_pairs(before, after, where)]))
    pairs = _PairedFragments(before, after, columns, bool(where), cost)
    for old_fragment, new_fragment in plan.pairs:
        removed, added = pairs.candidates(old_fragment, new_fragment)
        if removed:
            old.some[old_fragment] = removed
        if added:
            new.some[new_fragment] = added
    return old, new


class _PairedFragments:
    """Compares the fragments that were changed in place."""

    def __init__(
        self, before: LanceTable, after: LanceTable, columns: Sequence[ColumnPair], filtered: bool, cost: Cost
    ) -> None:
        self._before, self._after, self._columns = before, after, columns
        self._filtered, self._cost = filtered, cost
        same_schema = before.version.fields == after.version.fields
        self._same_columns = same_schema and all(pair.before == pair.after for pair in columns)

    def candidates(self, old: Fragment, new: Fragment) -> tuple[AbstractBitMap, AbstractBitMap]:
        """The offsets that may have changed, of those that are live in each."""
        patched = self._patched(old, new)
        if old.deletion_file == new.deletion_file and not patched:
            return BitMap(), BitMap()
        old_deleted, new_deleted = self._before.deleted(old, self._cost), self._after.deleted(new, self._cost)
        if not patched:
            changed = BitMap()
        elif any(self._is_compared_later(pair.after) for pair in patched):
            changed = BitMap(range(new.physical_rows)) - old_deleted - new_deleted
        else:
            changed = _changed_offsets(self._before, old, self._after, new, patched, self._cost)
        # Both directions count, since a restore brings deleted rows back.
        return changed | (new_deleted - old_deleted), changed | (old_deleted - new_deleted)

    def _patched(self, old: Fragment, new: Fragment) -> list[ColumnPair]:
        """The columns that are stored differently in the two."""
        if self._same_columns and old.same_values_as(new):
            return []
        return [pair for pair in self._columns if _may_differ(self._before, old, self._after, new, pair)]

    def _is_compared_later(self, column: Column) -> bool:
        """Blobs can only be compared by their bytes, and wide values only need to be for the rows that pass the filter.

        That happens later, within the byte budget, so every live row is a candidate.
        """
        return holds_blobs(column.type) or (self._filtered and self._after.width(column) >= WIDE_BYTES)


def offsets_of(addresses: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (addresses & _OFFSET_MASK).astype(np.uint32)


def bitmap(offsets: NDArray[np.uint32]) -> BitMap:
    return BitMap(array("I", offsets.tobytes()))


def _may_differ(
    before: LanceTable, old_fragment: Fragment, after: LanceTable, new_fragment: Fragment, pair: ColumnPair
) -> bool:
    if pair.before is None:
        return after.holds(new_fragment, pair.after)
    return pair.before.type != pair.after.type or before.storage(old_fragment, pair.before) != after.storage(
        new_fragment, pair.after
    )


def _changed_offsets(
    before: LanceTable,
    old_fragment: Fragment,
    after: LanceTable,
    new_fragment: Fragment,
    patched: Sequence[ColumnPair],
    cost: Cost,
) -> BitMap:
    """The offsets, live on both sides, at which one of the patched columns differs."""
    old_columns = [pair.before for pair in patched if pair.before]
    new_columns = [pair.after for pair in patched]
    changed = BitMap()
    for old, new in windows(
        [
            _by_offset(before, old_fragment, old_columns, cost),
            _by_offset(after, new_fragment, new_columns, cost),
        ]
    ):
        if old is None or new is None:
            continue
        joined = join(old, new)
        both = (joined.left >= 0) & (joined.right >= 0)
        old, new = pick(old, joined.left[both]), pick(new, joined.right[both])
        old_values, new_values = _values(old, old_columns), _values(new, new_columns)
        different = rows_differ(old_values, new_values, patched, np.ones(new.num_rows, bool))
        changed |= bitmap(new[_OFFSET_COLUMN].to_numpy()[different])
    return changed


def _by_offset(
    table: LanceTable, fragment: Fragment, columns: Sequence[Column], cost: Cost
) -> Iterator[pa.Table]:
    for addresses, rows in table.scan([fragment], columns, cost):
        offsets = pa.array(offsets_of(addresses))
        names = [ORDER, _OFFSET_COLUMN, *map(str, range(len(columns)))]
        yield pa.table([order_keys([offsets], table.label), offsets, *rows.columns], names)


def _values(rows: pa.Table, columns: Sequence[Column]) -> pa.Table:
    return pa.table(rows.columns[2:], [column.name for column in columns])
