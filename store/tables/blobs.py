"""Turns Lance's blob descriptors into the bytes that they stand for."""

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import Halt, Reason, corrupt
from ..model import BLOB

MAX_BLOB_BYTES = 1 << 30
_EXTERNAL = 3


def sizes(descriptors: pa.StructArray) -> NDArray[np.int64]:
    """The bytes that fetching each would bring in."""
    stored = pc.struct_field(descriptors, "size").fill_null(0).to_numpy().astype(np.int64)
    return np.where(_external(descriptors), 0, stored)


def fetch(
    handle: lance.LanceDataset,
    column: str,
    descriptors: pa.StructArray,
    addresses: NDArray[np.uint64],
    label: str,
) -> pa.Array:
    expected = sizes(descriptors)
    if len(expected) and expected.max() > MAX_BLOB_BYTES:
        raise Halt(
            Reason.LIMIT,
            f"{label} holds a blob of {expected.max():,} bytes, and the limit is {MAX_BLOB_BYTES:,}. "
            "Leave the property out with select.exclude_properties.",
        )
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


def _external(descriptors: pa.StructArray) -> NDArray[np.bool_]:
    if descriptors.type.get_field_index("kind") < 0:
        return np.zeros(len(descriptors), bool)
    return pc.struct_field(descriptors, "kind").fill_null(0).to_numpy() == _EXTERNAL
