"""Gives a subscriber's blobs the fields that Lance takes, so that its rows can be written to a table as they are."""

import pyarrow as pa
import pyarrow.compute as pc

from ...store.model import BLOB, holds_blobs

#: `BLOB`, with Lance's names for the byte range. As a plain struct it is as easy to read as to write.
LANCE_BLOB = pa.struct(
    [("data", pa.large_binary()), ("uri", pa.string()), ("position", pa.uint64()), ("size", pa.uint64())]
)


def with_lance_blobs(rows: pa.Table) -> pa.Table:
    for at, field in enumerate(rows.schema):
        if holds_blobs(field.type):
            renamed = _field(field)
            chunks = [
                _blobs(chunk) if field.type == BLOB else chunk.view(renamed.type)
                for chunk in rows.column(at).chunks
            ]
            rows = rows.set_column(at, renamed, pa.chunked_array(chunks, renamed.type))
    return rows


def _blobs(blobs: pa.StructArray) -> pa.Array:
    """A whole external object is stored with a length of 0, where Lance takes only a range of nulls.

    Blobs inside other values need no such care, since they are never external.
    """
    data, uri, offset, length = blobs.flatten()
    is_ranged = pc.greater(length, 0)
    byte_range = [pc.if_else(is_ranged, bound, None) for bound in (offset, length)]
    return pa.StructArray.from_arrays([data, uri, *byte_range], fields=list(LANCE_BLOB), mask=blobs.is_null())


def _field(field: pa.Field) -> pa.Field:
    return field.with_type(_type(field.type))


def _type(type: pa.DataType) -> pa.DataType:
    if not holds_blobs(type):
        return type
    if type == BLOB:
        return LANCE_BLOB
    if pa.types.is_struct(type):
        return pa.struct([_field(field) for field in type])
    if pa.types.is_map(type):
        return pa.map_(type.key_field, _field(type.item_field), type.keys_sorted)
    if pa.types.is_large_list(type):
        return pa.large_list(_field(type.value_field))
    return pa.list_(_field(type.value_field), type.list_size if pa.types.is_fixed_size_list(type) else -1)
