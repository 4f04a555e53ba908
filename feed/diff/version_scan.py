"""Reads the candidate rows of one version in key order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyroaring import AbstractBitMap

from ...store.lance.fragment import Fragment
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost, holds_blobs
from ..emit import CHANGE_OPS, ScanOptions
from ..sort.keys import encode_keys, keys_or_placeholders, order_keys, repeated_key
from ..sort.merge import ORDER, Indices, pick
from ..sort.sorter import has_room, sort_batches
from .candidates import WIDE_BYTES, Candidates
from .duplicates import COPIES, KEEP_NEWEST, policy_of
from .filtering import columns_to_read, matching_addresses
from .lookup import ADDRESS

# When at least this share of a fragment's rows is wanted, scanning it is faster than taking rows by address.
# Narrow values are stored in blocks, so a small share of the rows already touches every block. Each wide value
# is a separate read.
_NARROW_DENSITY = 0.1
WIDE_DENSITY = 0.3
_FEW_ROWS = 256


class VersionScan:
    """Reads in two passes, so that wide values are neither sorted nor read without need.

    `early` columns are read and sorted together with the keys. `late` columns are fetched afterwards by row
    address, and only for the rows that need them.
    """

    def __init__(
        self,
        table: LanceTable,
        candidates: Candidates,
        columns: Sequence[Column],
        options: ScanOptions,
        cost: Cost,
        where: str | None = None,
    ) -> None:
        self._table, self._options, self._cost = table, options, cost
        self.key = table.key
        self._columns, self._policy = columns, policy_of(table, options)
        cost.rows += len(candidates)
        if where:
            rows = self._read(candidates, columns_to_read(table, where))
            candidates = candidates.only(matching_addresses(table, where, rows))
        if options.after_key is not None or options.only_key is not None:
            candidates = self._in_key_range(candidates)
        self._candidates = candidates
        self.count = len(candidates)
        self.late = self._choose_late_columns() if self.count else [c for c in columns if c not in table.key]
        self.early = [column for column in columns if column not in self.late] if self.late else columns

    def sorted_rows(self) -> Iterator[pa.Table]:
        if not self.count:
            return iter(())
        batches = (
            self._sortable(self._order(rows, addresses), addresses, rows)
            for addresses, rows in self._read(self._candidates, self.early)
        )
        on_repeat = KEEP_NEWEST if self._policy == "keep_one" else self._repeated
        return sort_batches(batches, self._options.sort_bytes, on_repeat)

    @property
    def is_single(self) -> bool:
        """Whether `single_row` can take the place of `sorted_rows` and `images`."""
        usual = self._options.ops == CHANGE_OPS and self._policy != "keep_all"
        return self.count == 1 and not self.late and usual

    def single_row(self) -> tuple[pa.Array, pa.Table]:
        """The order key and the image of the only candidate."""
        ((addresses, row),) = self._read(self._candidates, self._columns)
        return self._order(row, addresses), row

    def rows_at(self, found: pa.Table) -> Iterator[pa.Table]:
        """Rows that are no candidates, in the form of `sorted_rows`. `found` has their `ORDER` and `ADDRESS`.

        They count as no copies, since the commit did not add them.
        """
        for addresses, early in self._table.take_batches(found[ADDRESS].to_numpy(), self.early, self._cost):
            yield self._sortable(found[ORDER][: len(addresses)], addresses, early, copies=0)
            found = found[len(addresses) :]

    def early_values(self, rows: pa.Table) -> pa.Table:
        return pa.Table.from_arrays(
            rows.columns[2 : 2 + len(self.early)], [column.name for column in self.early]
        )

    def estimate_bytes(self, rows: pa.Table, at: Indices) -> NDArray[np.int64]:
        """Estimates the size of the full image of each row in `at`, where -1 means no row."""
        sizes = np.where(at >= 0, rows.nbytes // rows.num_rows, 0)
        if self.late:
            sizes[at >= 0] += self._table.budget_bytes(
                rows[ADDRESS].to_numpy()[at[at >= 0]], self.late, self._cost
            )
        return sizes

    def images(self, rows: pa.Table, at: Indices) -> pa.Table:
        """The whole images of these rows, with nulls for each -1."""
        values = self.early_values(pick(rows, at))
        if not self.late:
            return values
        present = at >= 0
        late = self._table.take(rows[ADDRESS].to_numpy()[at[present]], self.late, self._cost)
        late = pick(late, np.where(present, np.cumsum(present) - 1, -1))
        names = [column.name for column in self._columns]
        return pa.table([(late if name in late.column_names else values)[name] for name in names], names)

    def _choose_late_columns(self) -> list[Column]:
        """Returns the columns that would be costly to sort, or that might be read and then not needed."""
        blobs = [column for column in self._columns if holds_blobs(column.type)]
        if self.count == 1 and self._options.ops == CHANGE_OPS:
            return blobs
        return blobs + self._late_wide_columns([column for column in self._columns if column not in blobs])

    def _late_wide_columns(self, columns: Sequence[Column]) -> list[Column]:
        table, options = self._table, self._options
        widths = {column: table.width(column) for column in columns if column not in table.key}
        wide = [column for column, width in widths.items() if width >= WIDE_BYTES]
        if not wide or options.fetch == "scan":
            return []
        if options.fetch == "take" or options.ops != CHANGE_OPS:
            return wide
        return [] if self._is_worth_sorting(self.count * sum(widths.values())) else wide

    def _is_worth_sorting(self, size: int) -> bool:
        """Whether to sort whole rows of this total size, instead of fetching their wide values afterwards."""
        if size <= self._options.sort_bytes // 2:
            return True
        stored = sum(fragment.rows for fragment in (*self._candidates.whole, *self._candidates.some))
        # One scan and a sort on disk are faster than a read per row, if the disk has room. On object storage
        # they are always faster.
        return self.count >= WIDE_DENSITY * stored and (self._table.remote or has_room(size))

    def _read(
        self, candidates: Candidates, columns: Sequence[Column]
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        table, cost = self._table, self._cost
        sparse = self._live_in_memory(candidates.whole, columns)
        if unread := [fragment for fragment in candidates.whole if fragment not in sparse]:
            yield from table.scan(unread, columns, cost)
        for fragment, offsets in candidates.some.items():
            if self._is_dense(fragment, len(offsets), columns):
                yield from table.scan_some(fragment, _array(offsets), columns, cost)
            else:
                sparse[fragment] = offsets
        if sparse:
            every = np.concatenate([_array(o).astype(np.uint64) + (f.id << 32) for f, o in sparse.items()])
            yield from table.take_batches(every, columns, cost)

    def _live_in_memory(
        self, fragments: Sequence[Fragment], columns: Sequence[Column]
    ) -> dict[Fragment, AbstractBitMap]:
        """A fragment that was written lately is still in memory, with the rows that have been deleted since."""
        return {
            fragment: self._table.deleted(fragment, self._cost).flip(0, fragment.physical_rows)
            for fragment in fragments
            if fragment.deletion_file and fragment.rows and self._table.is_cached(fragment, columns)
        }

    def _is_dense(self, fragment: Fragment, count: int, columns: Sequence[Column]) -> bool:
        if self._options.fetch == "scan":
            return True
        if count <= _FEW_ROWS or count < fragment.physical_rows * _NARROW_DENSITY:
            return False
        if self._table.is_cached(fragment, columns):
            return False
        wide = any(self._table.width(column) >= WIDE_BYTES for column in columns)
        return not wide or count >= fragment.physical_rows * WIDE_DENSITY

    def _in_key_range(self, candidates: Candidates) -> Candidates:
        """Keeps the candidates that match `after_key` or `only_key`. Only key columns are read."""
        after_key, only_key = self._options.after_key, self._options.only_key
        compare, key = (pc.greater, after_key) if only_key is None else (pc.equal, only_key)
        return candidates.only(
            addresses[
                compare(self._order(rows, addresses), pa.scalar(key, pa.binary())).to_numpy(
                    zero_copy_only=False
                )
            ]
            for addresses, rows in self._read(candidates, self._table.key)
        )

    def _sortable(
        self, order: pa.Array | pa.ChunkedArray, addresses: Addresses, early: pa.Table, copies: int = 1
    ) -> pa.Table:
        if self._policy == "keep_all":
            order = encode_keys([order, pa.array(addresses)])
        rows = pa.table(
            [order, pa.array(addresses), *early.columns], [ORDER, ADDRESS, *map(str, range(len(self.early)))]
        )
        return (
            rows.append_column(COPIES, [np.full(len(rows), copies, np.int64)])
            if self._policy == "keep_one"
            else rows
        )

    def _order(self, rows: pa.Table, addresses: Addresses) -> pa.Array:
        keys = [rows[column.name] for column in self._table.key]
        if self._options.keep_bad_keys:
            return keys_or_placeholders(keys, addresses)
        return order_keys(keys, self._table.label)

    def _repeated(self, row: pa.Table) -> None:
        values = self.early_values(row)
        raise repeated_key([values[column.name] for column in self._table.key], self._table.label)


def _array(offsets: AbstractBitMap) -> NDArray[np.uint32]:
    return np.frombuffer(offsets.to_array(), np.uint32)
