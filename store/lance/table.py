"""Reads the rows of one Lance version: by address or by fragment."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyroaring import FrozenBitMap

from ..concurrently import for_each
from ..errors import Halt, corrupt
from ..model import BLOB, Column, Cost, Table, Type, holds_blobs
from . import blobs
from .batch_sizes import DECODE_BYTES, UNBOUNDED_ROWS, fetch_ranges, row_bound
from .dataset import Version
from .fragment import Fragment
from .handles import record_io
from .lookup import look_up
from .read_errors import translating_errors
from .rebatching import BATCH_BYTES, BATCH_ROWS, cut_with_addresses, even_batches
from .row_ids import row_ids
from .schema import Field
from .take import Addresses, fragment_ids, take_stored
from .values import to_image_type
from .whole_file import read_whole_file
from .widths import fixed_width, guess_width

_FEW_ROWS = 256
_UNSAMPLED_ROWS = 1024
_SAMPLES = 8


class LanceTable(Table):
    """The rows of one version. `fields` maps column names to stored fields; the stable row id has none."""

    rows: int  # Always known here.

    def __init__(
        self,
        type: Type,
        version: Version,
        columns: tuple[Column, ...],
        key: tuple[Column, ...],
        fields: Mapping[str, Field],
        *,
        internal: bool = False,
        unique_keys: bool = True,
    ) -> None:
        self.unique_keys = unique_keys
        self.type, self.version, self.columns, self.key = type, version, columns, key
        self.rows = version.rows  # pyright: ignore[reportIncompatibleVariableOverride]
        self.label = f"{type.name} at version {version.number}"
        self.remote = version.dataset.storage.remote
        self._fields, self._caches = fields, version.dataset.storage.caches
        self._internal = internal
        self._sampled: dict[Hashable, int] = {}

    @classmethod
    def as_stored(cls, type: Type, version: Version) -> LanceTable:
        """Opens a graph's manifest as a table, with its stored names and no key.

        Its reader has a row cache of its own, and its rows are the engine's, so their length needs no check.
        """
        columns = tuple(Column(field.name, field.type, field.nullable) for field in version.fields)
        return cls(type, version, columns, (), {field.name: field for field in version.fields}, internal=True)

    def at(self, version: Version) -> LanceTable:
        """The same columns in a version with the same fields."""
        return LanceTable(
            self.type, version, self.columns, self.key, self._fields, unique_keys=self.unique_keys
        )

    @property
    def fragments(self) -> list[Fragment]:
        return self.version.fragments

    def deleted(self, fragment: Fragment, cost: Cost) -> FrozenBitMap:
        with translating_errors(self.version):
            return fragment.deleted(self.version.dataset.storage, cost)

    def storage(self, fragment: Fragment, column: Column) -> Hashable:
        """Equal for two fragments only if they hold the same values of the column at every offset."""
        field = self._fields.get(column.name)
        return fragment.storage(field.ids) if field else fragment.row_ids

    def holds(self, fragment: Fragment, column: Column) -> bool:
        """False where no file has the column, which then reads as null."""
        field = self._fields.get(column.name)
        return field is None or fragment.holds(field.ids)

    def width(self, column: Column, fragment: Fragment | None = None) -> int:
        """A guess at the bytes per value, in that fragment or else in the largest."""
        field = self._fields.get(column.name)
        return guess_width(field, fragment or self._largest, self.version.fields) if field else 8

    def estimate_bytes(
        self, addresses: Addresses, columns: Sequence[Column], cost: Cost
    ) -> NDArray[np.int64]:
        """The bytes that `take` would return for each row: exact for blobs, an estimate for the rest."""
        ids, owners = np.unique(addresses >> np.uint64(32), return_inverse=True)
        each = [
            self._row_bytes(self.version.fragment(id), columns, len(addresses), cost) for id in ids.tolist()
        ]
        sizes = np.array(each, np.int64)[owners]
        if (wanted := [c for c in columns if holds_blobs(c.type)]) and len(addresses):
            with translating_errors(self.version):
                _, descriptors = self._take_stored(addresses, wanted, cost)
            for column, stored in zip(wanted, descriptors.columns, strict=True):
                sizes += blobs.sizes(stored.combine_chunks(), column.type)
        return sizes

    def budget_bytes(self, addresses: Addresses, columns: Sequence[Column], cost: Cost) -> NDArray[np.int64]:
        """What each row counts for in a batch: its estimate, or more if its pages allow a much longer row.

        So a batch of the usual size stays within `DECODE_BYTES`, however wrong the estimates are.
        """
        sizes = self.estimate_bytes(addresses, columns, cost)
        if len(addresses) <= UNBOUNDED_ROWS:
            return sizes
        return np.maximum(sizes, self._row_bounds(addresses, columns, cost) * BATCH_BYTES // DECODE_BYTES)

    def take_batches(
        self, addresses: Addresses, columns: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        """`take`, in batches of bounded size."""
        pieces = [addresses]
        # Rows that are in the cache need no bound, since the whole cache is no larger than one step.
        if len(addresses) > UNBOUNDED_ROWS and any(
            not self.is_cached(self.version.fragment(id), columns) for id in fragment_ids(addresses)
        ):
            bounds = np.maximum(self._row_bounds(addresses, columns, cost), DECODE_BYTES // BATCH_ROWS)
            steps = (bounds.cumsum() - bounds) // DECODE_BYTES
            pieces = np.split(addresses, np.flatnonzero(np.diff(steps)) + 1)
        return ((piece, self.take(piece, columns, cost)) for piece in pieces if len(piece))

    def take(self, addresses: Addresses, columns: Sequence[Column], cost: Cost) -> pa.Table:
        """The rows at these addresses, in the same order."""
        if not len(addresses):
            return pa.schema([(column.name, column.type) for column in columns]).empty_table()
        cached = {id: self.cached_rows(self.version.fragment(id), columns) for id in fragment_ids(addresses)}
        if all(whole is None for whole in cached.values()):
            return self.fetch(addresses, columns, cost)
        pieces: list[pa.Table] = []
        places: list[NDArray[np.int64]] = []
        owners, unread = addresses >> np.uint64(32), np.ones(len(addresses), bool)
        for id, whole in cached.items():
            if whole is not None:
                places.append(here := np.flatnonzero(owners == id))
                pieces.append(whole.take(addresses[here] & np.uint64(0xFFFFFFFF)))
                unread[here] = False
        if unread.any():
            places.append(np.flatnonzero(unread))
            pieces.append(self.fetch(addresses[unread], columns, cost))
        rows, order = pa.concat_tables(pieces).combine_chunks(), np.concatenate(places)
        return rows if (np.diff(order) == 1).all() else rows.take(order.argsort())

    def scan(
        self, fragments: Sequence[Fragment], columns: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        """The live rows of these fragments, in batches of bounded size. Read blobs with `take`."""
        live = sum(fragment.rows for fragment in fragments)
        if not live:
            return
        few = _FEW_ROWS if self._internal else UNBOUNDED_ROWS
        if live <= few and not _has_deletions(fragments):
            yield self._read_in_one_batch(fragments, columns, cost)
            return
        for alike, batch_rows, large_pages in self._alike(fragments, columns, cost):
            if large_pages:
                yield from self._scan_in_ranges(alike, columns, cost)
            elif _is_one_batch(alike, batch_rows):
                yield from cut_with_addresses(*self._read_in_one_batch(alike, columns, cost))
            else:
                yield from self._scan(alike, columns, batch_rows, cost)

    def scan_some(
        self, fragment: Fragment, offsets: NDArray[np.uint32], columns: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        """Yields the rows at these rising offsets, by scanning the fragment from the first of them to the last."""
        wanted = np.zeros(fragment.physical_rows, bool)
        wanted[offsets] = True
        batch_rows = self._batch_rows(fragment, columns, cost)
        for part in self._fetch_ranges(fragment, columns, cost):
            if not len(here := np.flatnonzero(wanted[part.start : part.stop])):
                continue
            start, stop = part.start + int(here[0]), part.start + int(here[-1]) + 1
            with translating_errors(self.version):
                handle = self.version.open_fragments([fragment], deletions=False)
                for rows in self._batches(handle, columns, batch_rows, 1, range(start, stop)):
                    keep, start = wanted[start : start + rows.num_rows], start + rows.num_rows
                    if len(keep) == rows.num_rows and keep.any():
                        rows = rows if keep.all() else rows.filter(keep)
                        addresses = rows["_rowaddr"].to_numpy()
                        yield addresses, self._to_images(handle, rows, addresses, columns, cost)
                record_io(handle, cost)
            if start != stop:
                raise self._row_count_mismatch()

    def is_cached(self, fragment: Fragment, columns: Sequence[Column]) -> bool:
        """Whether `take` would find the fragment's rows in memory."""
        return self.cached_rows(fragment, columns) is not None

    def cached_rows(self, fragment: Fragment, columns: Sequence[Column]) -> pa.Table | None:
        """All the fragment's rows, the deleted ones too, if they are in memory with just these columns."""
        return self._caches.rows.get(self._cache_key(fragment, columns))

    def addresses_in_index(self, column: Column, values: pa.Array, cost: Cost) -> Addresses:
        """Where the column's index says that these values are. It may be wrong, and without one nothing is found."""
        field = self._fields.get(column.name)
        return look_up(self.version, field, values, cost) if field else np.empty(0, np.uint64)

    def _alike(
        self, fragments: Sequence[Fragment], columns: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Sequence[Fragment], int, bool]]:
        """Groups fragments for a scan each. Gives its batch size, and whether the pages are too large to fetch whole."""

        def size(fragment: Fragment) -> tuple[int, bool]:
            ranges = self._fetch_ranges(fragment, columns, cost)
            return self._batch_rows(fragment, columns, cost), len(ranges) > 1

        live = sorted((fragment for fragment in fragments if fragment.rows), key=lambda f: f.id)
        sizes = for_each(live, size, remote=self.remote)  # Each may take a request for the file's pages.
        # A scan has a single batch size, so fragments with much wider or narrower rows are scanned separately.
        for (_, large_pages), run in groupby(live, lambda f: (sizes[f][0].bit_length() // 3, sizes[f][1])):
            alike = list(run)
            yield alike, min(sizes[fragment][0] for fragment in alike), large_pages

    def _scan_in_ranges(
        self, fragments: Sequence[Fragment], columns: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        for fragment in fragments:
            offsets = FrozenBitMap(range(fragment.physical_rows)) - self.deleted(fragment, cost)
            yield from self.scan_some(fragment, np.frombuffer(offsets.to_array(), np.uint32), columns, cost)

    def _scan(
        self, fragments: Sequence[Fragment], columns: Sequence[Column], batch_rows: int, cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        live = sum(fragment.rows for fragment in fragments)
        with translating_errors(self.version):
            handle = self.version.open_fragments(fragments, deletions=True)
            ahead = 2 if live > _FEW_ROWS * len(fragments) else 16
            for stored in self._batches(handle, columns, batch_rows, ahead):
                addresses = stored["_rowaddr"].to_numpy()
                live -= len(addresses)
                rows = self._to_images(handle, stored, addresses, columns, cost)
                if len(fragments) == 1 and len(addresses) == fragments[0].physical_rows:
                    self._keep(fragments[0], columns, rows)
                yield addresses, rows
        if live:
            raise self._row_count_mismatch()

    def _read_in_one_batch(
        self, fragments: Sequence[Fragment], columns: Sequence[Column], cost: Cost
    ) -> tuple[Addresses, pa.Table]:
        """Reads small fragments without a scanner, which is slow to set up. They must have no deleted rows."""
        each = [np.arange(f.id << 32, (f.id << 32) + f.rows, dtype=np.uint64) for f in fragments]
        addresses = each[0] if len(each) == 1 else np.concatenate(each)
        if len(fragments) > 1 or any(holds_blobs(column.type) for column in columns):
            return addresses, self.fetch(addresses, columns, cost)
        (fragment,) = fragments
        rows = self._read_whole_file(fragment, columns, cost)
        if rows is None:
            rows = self.fetch(addresses, columns, cost)
        self._keep(fragment, columns, rows)
        return addresses, rows

    def _read_whole_file(self, fragment: Fragment, columns: Sequence[Column], cost: Cost) -> pa.Table | None:
        """None unless these are just the columns of the fragment's file, since a hidden one must not be read."""
        fields = self._stored(columns)
        every = len(fields) == len(columns) == len(self.version.fields)
        if not every or any(field.route for field in fields):
            return None
        if not (stored := read_whole_file(self.version, fragment, cost)):
            return None
        by_alias = dict(zip((f.alias for f in self.version.fields), stored.columns, strict=True))
        return pa.Table.from_arrays([by_alias[f.alias] for f in fields], [c.name for c in columns])

    def _keep(self, fragment: Fragment, columns: Sequence[Column], rows: pa.Table) -> None:
        """The rows that one commit wrote are often the before images of a later one."""
        if not self._internal:
            self._caches.rows.put(self._cache_key(fragment, columns), rows)

    def fetch(self, addresses: Addresses, columns: Sequence[Column], cost: Cost) -> pa.Table:
        """`take`, without looking in the cache."""
        with translating_errors(self.version):
            handle, stored = self._take_stored(addresses, columns, cost)
            return self._to_images(handle, stored, addresses, columns, cost)

    def _batches(
        self,
        handle: lance.LanceDataset,
        columns: Sequence[Column],
        rows: int,
        fragments_ahead: int,
        offsets: range | None = None,
    ) -> Iterator[pa.Table]:
        # Lance may decode `batch_size` rows at once, and only then cut them to `batch_size_bytes`.
        scanner = handle.scanner(
            columns=[field.alias for field in self._stored(columns)],
            with_row_address=True,
            offset=offsets.start if offsets else None,
            limit=len(offsets) if offsets else None,
            batch_size=rows,
            batch_size_bytes=BATCH_BYTES,
            io_buffer_size=32 << 20,
            batch_readahead=2,
            fragment_readahead=fragments_ahead,
        )
        return even_batches(scanner.to_batches())

    def _batch_rows(self, fragment: Fragment, columns: Sequence[Column], cost: Cost) -> int:
        fitting = BATCH_BYTES // (sum(self.width(column, fragment) for column in columns) + 1)
        usual = BATCH_ROWS if fitting >= fragment.physical_rows else min(max(fitting, 16), BATCH_ROWS)
        return min(usual, DECODE_BYTES // self._row_bound(fragment, columns, cost, scanning=True))

    def _row_bound(self, fragment: Fragment, columns: Sequence[Column], cost: Cost, *, scanning: bool) -> int:
        if self._internal:
            return 1
        with translating_errors(self.version):
            return row_bound(
                fragment, self._stored(columns), self.version.dataset.storage, cost, scanning=scanning
            )

    def _row_bounds(self, addresses: Addresses, columns: Sequence[Column], cost: Cost) -> NDArray[np.int64]:
        ids, owners = np.unique(addresses >> np.uint64(32), return_inverse=True)
        each = [
            self._row_bound(self.version.fragment(id), columns, cost, scanning=False) for id in ids.tolist()
        ]
        return np.array(each, np.int64)[owners]

    def _fetch_ranges(self, fragment: Fragment, columns: Sequence[Column], cost: Cost) -> list[range]:
        with translating_errors(self.version):
            return fetch_ranges(fragment, self._stored(columns), self.version.dataset.storage, cost)

    def _row_bytes(self, fragment: Fragment, columns: Sequence[Column], count: int, cost: Cost) -> int:
        """Estimates the bytes per row. Before a large read it samples a few rows, since values may be compressed."""
        guess = sum(self.width(column, fragment) for column in columns)
        varying = tuple(c for c in columns if fixed_width(c.type) is None and not holds_blobs(c.type))
        if not varying or min(count, fragment.physical_rows) <= _UNSAMPLED_ROWS:
            return guess
        if (fragment, varying) not in self._sampled:
            offsets = np.linspace(0, fragment.physical_rows - 1, _SAMPLES).astype(np.uint64)
            sample = self.fetch(offsets + (fragment.id << 32), varying, cost)
            self._sampled[fragment, varying] = sample.nbytes // _SAMPLES
        return max(guess, self._sampled[fragment, varying])

    def _take_stored(
        self, addresses: Addresses, columns: Sequence[Column], cost: Cost
    ) -> tuple[lance.LanceDataset, pa.Table]:
        fields = self._stored(columns)
        handle, stored = take_stored(self.version, addresses, fields)
        record_io(handle, cost)
        if fields and stored.num_rows != len(addresses):
            raise self._row_count_mismatch()
        return handle, stored

    def _cache_key(self, fragment: Fragment, columns: Sequence[Column]) -> Hashable:
        fields = self._stored(columns)
        storage = fragment.storage([id for field in fields for id in field.ids])
        return (
            fragment.files,
            tuple(columns),
            storage,
            fragment.row_ids if len(fields) < len(columns) else None,
        )

    def _row_count_mismatch(self) -> Halt:
        return corrupt(f"The files of {self.label} do not hold the rows that its manifest counts")

    def _to_images(
        self,
        handle: lance.LanceDataset,
        stored: pa.Table,
        addresses: Addresses,
        columns: Sequence[Column],
        cost: Cost,
    ) -> pa.Table:
        """Converts stored values to the columns' types, and fetches blobs and stable row ids."""
        arrays: list[pa.Array | pa.ChunkedArray] = []
        for column in columns:
            field = self._fields.get(column.name)
            if field is None:
                arrays.append(row_ids(self.version, addresses, self.label))
            elif column.type == BLOB:
                descriptors = stored[field.alias].combine_chunks()
                arrays.append(blobs.fetch(handle, field.alias, descriptors, addresses, self.label))
            else:
                values = to_image_type(handle, field, stored[field.alias], column.type, addresses, self.label)
                values.validate(full=True)  # Lance files have no checksums; this catches what can be caught.
                arrays.append(values)
        record_io(handle, cost)
        return pa.Table.from_arrays(arrays, names=[column.name for column in columns])

    def _stored(self, columns: Sequence[Column]) -> list[Field]:
        return [self._fields[column.name] for column in columns if column.name in self._fields]

    @cached_property
    def _largest(self) -> Fragment | None:
        return max(self.fragments, key=lambda fragment: fragment.physical_rows, default=None)


def _has_deletions(fragments: Sequence[Fragment]) -> bool:
    return any(fragment.deletion_file for fragment in fragments)


def _is_one_batch(fragments: Sequence[Fragment], batch_rows: int) -> bool:
    return len(fragments) == 1 and fragments[0].rows <= batch_rows and not _has_deletions(fragments)
