"""Repeated keys, which Lance allows in a plain table.

The row that stands for a key in a version is the one with the highest address. That depends on the version alone, so
each change starts from the row that the change before it ended with, whichever process published that.

The candidates of a diff hold every row that a commit added, changed or removed, but not the other rows of the same
keys. Those are looked up. A compaction changes no row, but it can move one of a key's rows past another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost, Table
from ..emit import ScanOptions
from ..sort.merge import ORDER, Indices
from ..sort.sorter import Combine, sort_batches
from .candidates import Candidates
from .filtering import matches_at
from .lookup import ADDRESS, KeyFinder

#: The column that counts the rows which a sorted row stands for.
COPIES = "copies"


def policy_of(table: Table, options: ScanOptions) -> str:
    return "unchecked" if table.unique_keys else options.on_duplicate_key


def _newest(rows: pa.Table, starts: Indices) -> pa.Table:
    """Keeps each key's row with the highest address. That is the last written, unless a compaction moved others."""
    addresses = rows[ADDRESS].to_numpy()
    highest = np.repeat(np.maximum.reduceat(addresses, starts), np.diff(starts, append=len(rows)))
    kept = rows.filter(addresses == highest)
    if COPIES not in rows.column_names:
        return kept
    return kept.drop_columns(COPIES).append_column(COPIES, [np.add.reduceat(rows[COPIES].to_numpy(), starts)])


KEEP_NEWEST = Combine(_newest)


def copies_at(rows: pa.Table | None, at: Indices) -> NDArray[np.int64]:
    """How many of the table's rows each of these sorted rows stands for. -1 means no row."""
    if rows is None or COPIES not in rows.column_names:
        return (at >= 0).astype(np.int64)
    return np.where(at >= 0, rows[COPIES].to_numpy()[at], 0)


def newest_rows(batches: Iterator[pa.Table], options: ScanOptions) -> pa.Table | None:
    """The newest row of each key, in key order."""
    kept = list(sort_batches(batches, options.sort_bytes, KEEP_NEWEST))
    return pa.concat_tables(kept) if kept else None


class UntouchedRows:
    """The rows of one version that pass its filter and are no candidates. `cached` is as for `KeyFinder`."""

    def __init__(
        self,
        table: LanceTable,
        candidates: Candidates,
        where: str | None,
        cached: Sequence[Column],
        cost: Cost,
    ) -> None:
        self._table, self._where, self._cost = table, where, cost
        self._finder = KeyFinder(table, table.key, cost, candidates, cached)

    def with_keys(self, order: pa.Array) -> Iterator[pa.Table]:
        """Yields the `ORDER` and `ADDRESS` of those with one of these encoded keys."""
        for rows in self._finder.keys(order):
            if self._where:
                rows = rows.filter(matches_at(self._table, self._where, rows[ADDRESS].to_numpy(), self._cost))
            if rows.num_rows:
                yield rows


def moved_repeats(before: LanceTable, after: LanceTable, cost: Cost) -> tuple[Candidates, Candidates]:
    """The candidates of a compaction: in each version, all the rows of the repeated keys that it moved."""
    old, new = KeyFinder(before, before.key, cost), KeyFinder(after, after.key, cost)
    unmoved = {(fragment.id, fragment.files) for fragment in before.fragments}
    moved = [fragment for fragment in after.fragments if (fragment.id, fragment.files) not in unmoved]
    old_rows: list[Addresses] = []
    new_rows: list[Addresses] = []
    for _, rows in after.scan(moved, after.key, cost):
        cost.rows += len(rows)
        repeated = _repeated_among(new.encoded(rows).drop_null().unique(), new)
        old_rows += (found[ADDRESS].to_numpy() for found in old.keys(repeated))
        new_rows += (found[ADDRESS].to_numpy() for found in new.keys(repeated))
    return Candidates(before.fragments).only(old_rows), Candidates(after.fragments).only(new_rows)


def _repeated_among(keys: pa.Array, finder: KeyFinder) -> pa.Array:
    """Those that have several rows, of these distinct keys that each have at least one."""
    if len(finder.possible_addresses(keys)) == len(keys):
        return keys[:0]
    counts = pc.value_counts(pa.concat_tables(finder.keys(keys))[ORDER])
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))
