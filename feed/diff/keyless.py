"""Reads the changes of a table that has no key, whose rows are a multiset.

A row is known by the hash of its image. Where the new version has more copies of an image than the old, the surplus
are inserts, and where it has fewer, deletes. Rows that are no candidates count equally on both sides, so they are not
read. There are no updates, and a change of columns changes every image.

A change's order key is the hash and the number of the copy, so that a read can resume between two equal rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.errors import UsageError
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import ROW_HASH, Column, Cost, holds_blobs
from ..emit import Emit, Redact, ScanOptions, visible
from ..sort.keys import encode_keys
from ..sort.merge import Indices, join, windows
from ..sort.sorter import sort_batches
from .candidates import Candidates, find_candidates
from .duplicates import COPIES, KEEP_NEWEST, copies_at
from .equality import pair_columns
from .images import check_row_count, has_selected_op, ops_of, row_count, split_by_budget, within_budget
from .plan import Plan, Why, plan
from .row_hashes import HASH_BYTES, row_hashes
from .version_scan import VersionScan


class _HashedScan(VersionScan):
    """Sorts by the hash of the whole image, so its first pass reads the late columns too."""

    def __init__(
        self,
        table: LanceTable,
        candidates: Candidates,
        columns: Sequence[Column],
        redact: Redact | None,
        options: ScanOptions,
        cost: Cost,
        where: str | None,
    ) -> None:
        require_columns(table, columns)
        super().__init__(table, candidates, columns, replace(options, after_key=None), cost, where)
        self._redact = redact

    def sorted_rows(self) -> Iterator[pa.Table]:
        return sort_batches(self._hashed(), self._options.sort_bytes, KEEP_NEWEST)

    def _hashed(self) -> Iterator[pa.Table]:
        for addresses, rows in self._whole_rows():
            hashes = row_hashes(self._redact(rows) if self._redact else rows)
            sortable = self._sortable(hashes, addresses, rows.select([column.name for column in self.early]))
            yield sortable.append_column(COPIES, [np.ones(len(addresses), np.int64)])

    def _whole_rows(self) -> Iterator[tuple[Addresses, pa.Table]]:
        blobs = [column for column in self._columns if holds_blobs(column.type)]
        others = [column for column in self._columns if column not in blobs]
        for addresses, rows in self._read(self._candidates, others):
            if not blobs and len(addresses):
                yield addresses, rows
            else:
                yield from self._add_blobs(addresses, rows, others, blobs)

    def _add_blobs(
        self, addresses: Addresses, rows: pa.Table, scanned: Sequence[Column], blobs: Sequence[Column]
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        """Blobs cannot be scanned, so they are taken in batches that fit the budget."""
        names = [column.name for column in (*scanned, *blobs)]
        sizes = self._table.estimate_bytes(addresses, blobs, self._cost)
        for at in split_by_budget(np.arange(len(addresses)), sizes, self._options):
            taken = self._table.take(addresses[at], blobs, self._cost)
            columns = [*(column.take(at) for column in rows.columns), *taken.columns]
            yield addresses[at], pa.table(columns, names)


def require_columns(table: LanceTable, columns: Sequence[Column]) -> None:
    if not columns:
        raise UsageError(
            f"{table.label} has no key, and all its columns are excluded. Exclude the whole table instead."
        )


def keyless_plan(before: LanceTable | None, after: LanceTable | None, options: ScanOptions) -> Plan:
    if before and after and not _same_images(before, after, options):
        return Plan(Why.REWRITTEN, (), before.fragments, after.fragments)
    return plan(before, after, options.strategy)


def _same_images(before: LanceTable, after: LanceTable, options: ScanOptions) -> bool:
    """Whether an untouched row has the same image in both versions."""
    sides = visible(before, options.hidden_before), visible(after, options.hidden_after)
    old, new = ({column.name: column.type for column in columns} for columns in sides)
    return old == new and options.redact_before == options.redact_after


def keyless_emits(
    chosen: Plan, before: LanceTable | None, after: LanceTable | None, options: ScanOptions, cost: Cost
) -> Iterator[Emit]:
    table = after or before
    assert table
    old_columns, new_columns = visible(before, options.hidden_before), visible(after, options.hidden_after)
    removed, added = find_candidates(
        chosen, before, after, pair_columns(old_columns, new_columns), cost, options.where_after
    )
    check_row_count(table, len(added) - len(removed), row_count(after) - row_count(before))
    options = replace(options, on_duplicate_key="unchecked")
    old = new = None
    if before and len(removed):
        old = _HashedScan(
            before, removed, old_columns, options.redact_before, options, cost, options.where_before
        )
    if after and len(added):
        new = _HashedScan(after, added, new_columns, options.redact_after, options, cost, options.where_after)
    yield from _counted_changes(table, old, new, options)


def _counted_changes(
    table: LanceTable, old: _HashedScan | None, new: _HashedScan | None, options: ScanOptions
) -> Iterator[Emit]:
    """An insert or a delete for each copy of a row that one side has more than the other."""
    net_inserts = 0
    for old_rows, new_rows in windows([side.sorted_rows() if side else () for side in (old, new)]):
        joined = join(old_rows, new_rows)
        surplus = copies_at(new_rows, joined.right) - copies_at(old_rows, joined.left)
        net_inserts += int(surplus.sum())
        ops = ops_of(surplus < 0, surplus >= 0)
        for rows, order in _copies(joined.order, np.abs(surplus) * has_selected_op(ops, options), options):
            deleted = surplus[rows] < 0
            sides = (
                (old, old_rows, np.where(deleted, joined.left[rows], -1)),
                (new, new_rows, np.where(deleted, -1, joined.right[rows])),
            )
            for some in split_by_budget(np.arange(len(rows)), _estimate_bytes(sides, len(rows)), options):
                images = (_images(scan, batch, at[some]) for scan, batch, at in sides)
                keys = hash_keys(joined.order.take(rows[some]))
                yield from within_budget(
                    Emit(table.type, ops[rows[some]], order.take(some), keys, *images), options
                )
    check_row_count(table, net_inserts, (new.count if new else 0) - (old.count if old else 0))


def _estimate_bytes(
    sides: Sequence[tuple[_HashedScan | None, pa.Table | None, Indices]], count: int
) -> NDArray[np.int64]:
    sizes = np.zeros(count, np.int64)
    for scan, batch, at in sides:
        if scan and batch is not None:
            sizes += scan.estimate_bytes(batch, at)
    return sizes


def _copies(
    hashes: pa.Array, counts: NDArray[np.int64], options: ScanOptions
) -> Iterator[tuple[Indices, pa.Array]]:
    """For a batch of changes at a time, the index of each one's hash, and its order key."""
    ends = np.cumsum(counts)
    for start in range(0, ends[-1], options.max_rows):
        places = np.arange(start, min(start + options.max_rows, ends[-1]))
        rows = np.searchsorted(ends, places, "right")
        numbers = encode_keys([pa.array(places - (ends[rows] - counts[rows]))])
        order = pc.binary_join_element_wise(hashes.take(rows), numbers, pa.scalar(b""))
        if options.after_key is not None:
            later = pc.greater(order, pa.scalar(options.after_key, pa.binary()))
            rows, order = rows[later.to_numpy(zero_copy_only=False)], order.filter(later)
        if len(rows):
            yield rows, order


def _images(scan: VersionScan | None, rows: pa.Table | None, at: Indices) -> pa.Table | None:
    """The images of these rows, with nulls for each -1. A row that is repeated is fetched once."""
    absent = at < 0
    if scan is None or rows is None or absent.all():
        return None
    distinct = np.unique(at[~absent])
    return scan.images(rows, distinct).take(pa.array(np.searchsorted(distinct, at), mask=absent))


def hash_keys(hashes: pa.Array) -> pa.Table:
    digits = b"".join(hashes.to_pylist()).hex().encode()
    texts = pa.Array.from_buffers(pa.binary(2 * HASH_BYTES), len(hashes), [None, pa.py_buffer(digits)])
    return pa.table({ROW_HASH: texts.cast(pa.binary()).cast(pa.string())})
