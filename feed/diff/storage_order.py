"""Reads every row of a table in the order in which it is stored, so that no row is sorted.

The key columns are read and sorted first, which finds repeated keys before any row is published. A row's order key
is its address, which never changes within a version, and then one byte that says whether that pass found anything.
If it did not, a read that resumes skips the pass, and reads nothing before its address.

With `keep_bad_keys`, the rows whose key is unusable come first, under the same placeholders as in key order.
The last batch then has a good row, which can be marked as the end of the snapshot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
from pyroaring import BitMap, BitMap64

from ...store.lance.fragment import Fragment
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost, holds_blobs
from ..emit import Emit, Op, ScanOptions, Span, visible
from ..sort.keys import keys_or_placeholders, order_keys, placeholder_addresses, repeated_key
from ..sort.merge import ORDER, Indices
from ..sort.sorter import Combine, sort_batches
from .candidates import offsets_of
from .duplicates import COPIES, KEEP_NEWEST, policy_of
from .filtering import columns_to_read, matching_addresses
from .images import split_by_budget, within_budget
from .keyless import hash_keys, require_columns
from .lookup import ADDRESS
from .row_hashes import row_hashes
from .version_scan import WIDE_DENSITY

_ORDER_KEY = np.dtype([("address", ">u8"), ("irregular", "u1")])
_NONE = np.empty(0, np.uint64)
_WHOLE = Span(0, (1 << 64) - 1)

_Batches = Iterator[tuple[Addresses, pa.Table]]


def rows_as_stored(table: LanceTable, options: ScanOptions, cost: Cost) -> Iterator[Emit]:
    """Yields the rows after `options.after_key`, which must come from this function, with the op `SNAPSHOT`."""
    columns, span = visible(table, options.hidden_after), options.span
    require_columns(table, columns)
    if span is None:
        start, after = next_address(options.after_key), options.after_key
        superseded, bad = _check_keys(table, options, cost)
        span = Span(start or 0, _WHOLE.stop, np.union1d(superseded, bad).tobytes())
        if start is None:
            unread = bad[bad > placeholder_addresses(pa.array([after]))[0]] if after else bad
            read = partial(table.take_batches, unread)
            for addresses, rows in _with_blobs(table, columns, read, _NONE, options, cost):
                order = keys_or_placeholders([rows[column.name] for column in table.key], addresses)
                yield from _emits(table, order, rows, options)
    left_out, read = span.left_out, partial(_matching, table, options.where_after, span)
    for addresses, rows in _with_blobs(table, columns, read, left_out, options, cost):
        yield from _emits(table, _order(addresses, len(left_out) > 0), rows, options)


def next_address(key: bytes | None) -> int | None:
    """Where a read goes on after this order key. None if it has not come to the rows with usable keys."""
    if key is None or placeholder_addresses(pa.array([key])):
        return None
    return int(np.frombuffer(key, _ORDER_KEY)["address"][0]) + 1


def key_before(address: int, key: bytes) -> bytes:
    """The order key after which a read goes on at this address. `key` is any other of the same read's."""
    return _order(np.array([address - 1], np.uint64), bool(key[-1]))[0].as_py()


def rows_left_out(table: LanceTable, options: ScanOptions, cost: Cost) -> Addresses:
    """The rising addresses of the rows that are not published in their place, because of their keys."""
    return np.union1d(*_check_keys(table, options, cost))


def matching_in(table: LanceTable, where: str | None, span: Span, cost: Cost) -> Iterator[Addresses]:
    """The addresses of the span's rows that pass the filter."""
    batches = _scan(table, span, columns_to_read(table, where) if where else table.key[:1], cost)
    for found in matching_addresses(table, where, batches) if where else (found for found, _ in batches):
        yield np.setdiff1d(found, span.left_out, assume_unique=True)


def _order(addresses: Addresses, irregular: bool) -> pa.Array:
    order = np.empty(len(addresses), _ORDER_KEY)
    order["address"], order["irregular"] = addresses, irregular
    fixed = pa.Array.from_buffers(
        pa.binary(order.itemsize), len(order), [None, pa.py_buffer(order.tobytes())]
    )
    return fixed.cast(pa.binary())


def _emits(table: LanceTable, order: pa.Array, rows: pa.Table, options: ScanOptions) -> Iterator[Emit]:
    if table.key:
        keys = rows.select([column.name for column in table.key])
    else:
        keys = hash_keys(row_hashes(options.redact_after(rows) if options.redact_after else rows))
    ops = np.full(len(order), Op.SNAPSHOT.value, np.int8)
    return within_budget(Emit(table.type, ops, order, keys, None, rows), options)


def _check_keys(table: LanceTable, options: ScanOptions, cost: Cost) -> tuple[Addresses, Addresses]:
    """The rising addresses of the rows that `keep_one` leaves out, and of those that `keep_bad_keys` lets through.

    Without these options, a repeated or an unusable key halts.
    """
    after = options.after_key
    if not table.key or (after and next_address(after) and not after[-1]):
        return _NONE, _NONE
    superseded, bad = BitMap64(), BitMap64()

    def keyed() -> Iterator[pa.Table]:
        for addresses, rows in _matching(table, options.where_after, _WHOLE, table.key, cost):
            if options.keep_bad_keys:
                order = keys_or_placeholders(rows.columns, addresses)
            else:
                order = order_keys(rows.columns, table.label)
            yield pa.table([order, addresses, np.ones(len(addresses), np.int64)], [ORDER, ADDRESS, COPIES])

    def keep_newest(rows: pa.Table, starts: Indices) -> pa.Table:
        kept = KEEP_NEWEST.runs(rows, starts)
        superseded.update(np.setdiff1d(rows[ADDRESS].to_numpy(), kept[ADDRESS].to_numpy()).tolist())
        return kept

    def halt(row: pa.Table) -> None:
        raise repeated_key(table.take(row[ADDRESS].to_numpy(), table.key, cost).columns, table.label)

    on_repeat = Combine(keep_newest) if policy_of(table, options) == "keep_one" else halt
    for rows in sort_batches(keyed(), options.sort_bytes, on_repeat):
        cost.duplicates += int((rows[COPIES].to_numpy() > 1).sum())
        bad.update(placeholder_addresses(rows[ORDER].combine_chunks()).values())
    return np.array(superseded.to_array(), np.uint64), np.array(bad.to_array(), np.uint64)


def _with_blobs(
    table: LanceTable,
    columns: Sequence[Column],
    read: Callable[[Sequence[Column], Cost], _Batches],
    left_out: Addresses,
    options: ScanOptions,
    cost: Cost,
) -> _Batches:
    """Whole rows. Blobs cannot be scanned, so they are taken in batches that fit the budget."""
    blobs = [column for column in columns if holds_blobs(column.type)]
    others = [column for column in columns if column not in blobs]
    for addresses, rows in read(others, cost):
        cost.rows += len(addresses)
        first = left_out.searchsorted(addresses[0])
        last = left_out.searchsorted(addresses[-1], "right")
        if first == last and not blobs:
            yield addresses, rows
            continue
        kept = np.flatnonzero(~np.isin(addresses, left_out[first:last]))
        for at in split_by_budget(kept, table.estimate_bytes(addresses[kept], blobs, cost), options):
            values = _columns_at(rows, others, at)
            if blobs:
                taken = table.take(addresses[at], blobs, cost)
                values.update(zip(taken.column_names, taken.columns, strict=True))
            yield addresses[at], pa.table({column.name: values[column.name] for column in columns})


def _columns_at(rows: pa.Table, columns: Sequence[Column], at: Indices) -> dict[str, pa.ChunkedArray]:
    return {column.name: rows[column.name].take(at) for column in columns}


def _matching(
    table: LanceTable, where: str | None, span: Span, columns: Sequence[Column], cost: Cost
) -> _Batches:
    """`_scan`, for the rows that pass a filter. Where those are few, the others' values are not read."""
    if not where:
        yield from _scan(table, span, columns, cost)
        return
    for found in matching_addresses(table, where, _scan(table, span, columns_to_read(table, where), cost)):
        # Addresses in two fragments are too far apart to count as dense.
        if len(found) > max(1, WIDE_DENSITY * int(found[-1] - found[0])):
            yield from table.scan_some(
                table.version.fragment(int(found[0]) >> 32), offsets_of(found), columns, cost
            )
        else:
            yield from table.take_batches(found, columns, cost)


def _scan(table: LanceTable, span: Span, columns: Sequence[Column], cost: Cost) -> _Batches:
    """The live rows between the span's ends, by rising address."""

    def offsets(fragment: Fragment) -> range:
        first = fragment.id << 32
        return range(max(span.start - first, 0), min(span.stop - first, fragment.physical_rows))

    fragments = sorted(filter(offsets, table.fragments), key=lambda fragment: fragment.id)
    for is_whole, run in groupby(fragments, lambda f: len(offsets(f)) == f.physical_rows):
        if is_whole:
            yield from table.scan(list(run), columns, cost)
            continue
        for fragment in run:
            if live := BitMap(offsets(fragment)) - table.deleted(fragment, cost):
                yield from table.scan_some(fragment, np.frombuffer(live.to_array(), np.uint32), columns, cost)
