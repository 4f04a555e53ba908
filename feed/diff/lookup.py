"""Finds the live rows that have certain keys.

An index can lose entries without any sign of it, so its word that a row is absent is never taken. It only spares
reading a table's keys where they are unique, and it has found a row for each one that is wanted.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...store.lance.fragment import Fragment
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost
from ..sort.keys import encode_keys
from ..sort.merge import ORDER
from .candidates import Candidates, bitmap, offsets_of
from .key_hashes import SortedRun, hash_keys
from .key_summary import KeySummary

ADDRESS = "address"

# When this share of a fragment's rows is wanted, scanning its keys is faster than taking them by address.
_DENSITY = 0.02
_FEW_ROWS = 256

Found = Iterator[tuple[Addresses, pa.Table]]


class KeyFinder:
    """Finds the live rows of one version by the columns `by`, apart from those that are `left_out`.

    Fragments that were read lately with the columns `cached`, which include `by`, are not read again.
    """

    def __init__(
        self,
        table: LanceTable,
        by: Sequence[Column],
        cost: Cost,
        left_out: Candidates | None = None,
        cached: Sequence[Column] = (),
    ) -> None:
        self._table, self._by, self._cost, self._cached = table, by, cost, cached
        self._left_out = left_out or Candidates()

    def keys(self, wanted: pa.Array) -> Iterator[pa.Table]:
        """Yields the `ORDER` and `ADDRESS` of each row with one of these encoded keys."""
        for addresses, rows in self.rows(wanted, self._by):
            yield pa.table([self.encoded(rows), pa.array(addresses)], [ORDER, ADDRESS])

    def rows(self, wanted: pa.Array, columns: Sequence[Column]) -> Found:
        """Yields the rows with one of these encoded keys. `columns` must include `by`."""
        return self.rows_among(self.possible_addresses(wanted), wanted, columns)

    def possible_addresses(self, wanted: pa.Array) -> Addresses:
        """The rising addresses of the rows whose keys have the same hash as one of these. No row is read."""
        if not len(wanted) or not self._runs:
            return np.empty(0, np.uint64)
        hashes = _distinct(hash_keys(wanted))
        return self.live(np.concatenate([run.addresses(hashes) for run in self._runs]))

    def live(self, addresses: Addresses) -> Addresses:
        """Those at which this version has a row that is not left out, rising and each once."""
        kept = [addresses[:0]]
        for fragment, part in self._by_fragment(_distinct(addresses)):
            offsets = bitmap(offsets_of(part)) - self._table.deleted(fragment, self._cost)
            offsets.remove_range(fragment.physical_rows, 1 << 32)
            if left_out := self._left_out.some.get(fragment):
                offsets -= left_out
            kept.append(np.array(offsets.to_array(), np.uint64) + np.uint64(fragment.id << 32))
        return np.concatenate(kept)

    def rows_among(self, addresses: Addresses, wanted: pa.Array, columns: Sequence[Column]) -> Found:
        """Reads the rows at these rising addresses, and yields those that do have one of the keys."""
        for at, rows in self._read(addresses, columns):
            self._cost.rows += len(at)
            hits = pc.is_in(self.encoded(rows), value_set=wanted, skip_nulls=True)
            if hits.true_count:
                yield at[hits.to_numpy(zero_copy_only=False)], rows.filter(hits)

    def encoded(self, rows: pa.Table) -> pa.Array:
        return encode_keys([rows[column.name] for column in self._by])

    def _read(self, addresses: Addresses, columns: Sequence[Column]) -> Found:
        sparse = []
        for fragment, part in self._by_fragment(addresses):
            if len(part) > max(_FEW_ROWS, fragment.physical_rows * _DENSITY):
                yield from self._table.scan_some(fragment, offsets_of(part), columns, self._cost)
            else:
                sparse.append(part)
        if sparse:
            yield from self._table.take_batches(np.concatenate(sparse), columns, self._cost)

    def _by_fragment(self, addresses: Addresses) -> Iterator[tuple[Fragment, Addresses]]:
        """Divides rising addresses among the fragments that are searched, and drops the rest."""
        if not len(addresses):
            return
        ids = addresses >> np.uint64(32)
        for part in np.split(addresses, np.flatnonzero(ids[1:] != ids[:-1]) + 1):
            if fragment := self._by_id.get(int(part[0]) >> 32):
                yield fragment, part

    @cached_property
    def _fragments(self) -> set[Fragment]:
        return set(self._table.fragments).difference(self._left_out.whole)

    @cached_property
    def _by_id(self) -> dict[int, Fragment]:
        return {fragment.id: fragment for fragment in self._fragments}

    @cached_property
    def _runs(self) -> list[SortedRun]:
        summary = KeySummary.of(self._table, self._by)
        return summary.runs_for(self._table, self._fragments, self._cached, self._cost)


def find_rows(
    table: LanceTable, by: Sequence[Column], values: Sequence[pa.Array], columns: Sequence[Column], cost: Cost
) -> Found:
    """Yields the live rows whose columns `by` have one of the distinct `values`. `columns` must include `by`."""
    if not len(values[0]) or not table.rows:
        return
    cost.lookups += 1
    finder, wanted = KeyFinder(table, by, cost), encode_keys(values)
    if _index_may_help(table, by):
        indexed = table.addresses_in_index(by[0], values[0], cost)
        found = list(finder.rows_among(finder.live(indexed), wanted, columns))
        if sum(len(addresses) for addresses, _ in found) == len(wanted):
            yield from found
            return
    yield from finder.rows(wanted, columns)


def _index_may_help(table: LanceTable, by: Sequence[Column]) -> bool:
    is_unique = table.unique_keys and len(by) == 1 and tuple(by) == table.key
    return is_unique and KeySummary.of(table, by).is_empty


def _distinct(values: Addresses) -> Addresses:
    """Like `np.unique`, whose hashing is many times slower than a sort of integers."""
    if len(values) < 2:
        return values
    rising = np.sort(values)
    return rising[np.append(True, rising[1:] != rising[:-1])]
