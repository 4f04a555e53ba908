"""Turns Lance's blob descriptors into the bytes that they stand for."""

from collections.abc import Iterator

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import Halt, Reason, corrupt
from ..model import BLOB, holds_blobs
from .schema import Field

MAX_BLOB_BYTES = 1 << 30
_EXTERNAL = 3


def sizes(stored: pa.Array, type: pa.DataType = BLOB) -> NDArray[np.int64]:
    """The bytes that fetching each row would bring in. `type` tells where in a row the descriptors are."""
    total = np.zeros(len(stored), np.int64)
    for rows, descriptors in _descriptors(stored, type, np.arange(len(stored))):
        size = pc.struct_field(descriptors, "size").fill_null(0).to_numpy().astype(np.int64)
        np.add.at(total, rows, np.where(_external(descriptors), 0, size))
    return total


def fetch(
    handle: lance.LanceDataset,
    column: str,
    descriptors: pa.StructArray,
    addresses: NDArray[np.uint64],
    label: str,
) -> pa.Array:
    expected = _within_limit(sizes(descriptors), label)
    absent = descriptors.is_null().to_numpy(zero_copy_only=False)
    external = _external(descriptors)
    data: list[bytes | None] = [None] * len(addresses)
    # Lance would open the URI of an external blob, so it is never asked for one.
    managed = np.flatnonzero(~absent & ~external).tolist()
    if managed:
        wanted = addresses[managed].tolist()
        found = dict(handle.read_blobs(column, addresses=wanted))
        for row, address in zip(managed, wanted, strict=True):
            data[row] = value = found.get(address)
            if len(value or b"") != expected[row]:
                raise corrupt(f"A blob of {label} is not of the size that its descriptor gives")
            absent[row] = value is None  # The older blob encoding marks a null in the descriptor.
    parts = [pa.array(data, pa.large_binary())]
    for name, field in (("blob_uri", BLOB.field(1)), ("position", BLOB.field(2)), ("size", BLOB.field(3))):
        if external.any():
            parts.append(pc.if_else(external, pc.struct_field(descriptors, name), None).cast(field.type))
        else:
            parts.append(pa.nulls(len(addresses), field.type))
    return pa.StructArray.from_arrays(parts, fields=list(BLOB), mask=pa.array(absent))


def fetch_nested(
    handle: lance.LanceDataset,
    field: Field,
    stored: pa.Array,
    addresses: NDArray[np.uint64],
    label: str,
) -> pa.Array:
    """A struct or list column with bytes in place of its descriptors. Lance reads these only by row."""
    _within_limit(sizes(stored, field.type), label)
    if any(_external(found).any() for _, found in _descriptors(stored, field.type, np.arange(len(stored)))):
        raise Halt(
            Reason.LIMIT,
            f"{label} holds an external blob inside {field.name}, which cannot be read without opening it. "
            "Leave the property out with select.exclude_properties.",
        )
    among = f"_rowaddr IN ({', '.join(map(str, addresses.tolist()))})"
    rows = handle.to_table([field.alias], filter=among, blob_handling="all_binary", with_row_address=True)
    return rows[field.alias].take(pc.index_in(addresses, rows["_rowaddr"])).combine_chunks()


def _within_limit(expected: NDArray[np.int64], label: str) -> NDArray[np.int64]:
    if len(expected) and expected.max() > MAX_BLOB_BYTES:
        raise Halt(
            Reason.LIMIT,
            f"{label} holds a blob of {expected.max():,} bytes, and the limit is {MAX_BLOB_BYTES:,}. "
            "Leave the property out with select.exclude_properties.",
        )
    return expected


def _descriptors(
    stored: pa.Array, type: pa.DataType, rows: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], pa.StructArray]]:
    """Each array of descriptors in a column, with the row that every one of them belongs to."""
    if type == BLOB:
        yield rows, stored
    elif holds_blobs(type) and pa.types.is_struct(type):
        for field, child in zip(type, stored.flatten(), strict=True):
            yield from _descriptors(child, field.type, rows)
    elif holds_blobs(type):
        lists = as_lists(stored)
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        yield from _descriptors(lists.flatten(), type.field(0).type, np.repeat(rows, counts))


def as_lists(values: pa.Array) -> pa.Array:
    """A map as the list of its entries, for which Arrow has more functions."""
    return values.cast(pa.list_(values.type.field(0))) if pa.types.is_map(values.type) else values


def _external(descriptors: pa.StructArray) -> NDArray[np.bool_]:
    if descriptors.type.get_field_index("kind") < 0:
        return np.zeros(len(descriptors), bool)
    return pc.struct_field(descriptors, "kind").fill_null(0).to_numpy() == _EXTERNAL
