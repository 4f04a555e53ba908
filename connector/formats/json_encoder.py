"""Encodes Arrow columns as JSON, a column at a time. docs/records.md lists how each type is written."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.text import TEXT, Part, concat, escape, scalar
from ...store.batches import contiguous
from ...store.model import BLOB

_DAYS_OF_YEARS_0_TO_9999 = (-719_528, 2_932_896)
_DAYS_OF_400_YEARS = 146_097
_LONGEST_FLOAT = 26  # With its sign, its exponent and a comma.
_SHORT_BYTES = 64 << 10
_PADDING = pa.array([b"", b"\0", b"\0\0"], pa.large_binary())
_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}
_types = pa.types


@lru_cache(maxsize=4096)
def literal(text: str | None) -> str:
    return orjson.dumps(text).decode()


def is_vector(type: pa.DataType) -> bool:
    return _types.is_fixed_size_list(type) and _types.is_floating(type.value_type)


def is_bytes(type: pa.DataType) -> bool:
    return _types.is_binary(type) or _types.is_large_binary(type) or _types.is_fixed_size_binary(type)


def is_text(type: pa.DataType) -> bool:
    return _types.is_string(type) or _types.is_large_string(type)


def is_sequence(type: pa.DataType) -> bool:
    return _types.is_list(type) or _types.is_large_list(type) or _types.is_fixed_size_list(type)


class JsonEncoder:
    """The encoding of the `debezium` and `upsert` formats. Others override a type or two.

    Each method returns the parts of a value, and may give anything where the value is null.
    """

    def fields(self, names: Sequence[str], columns: Sequence[pa.Array | pa.ChunkedArray]) -> list[Part]:
        """The parts of a JSON object."""
        parts: list[Part] = ["{"]
        for at, (name, column) in enumerate(zip(names, columns, strict=True)):
            parts += [f"{',' if at else ''}{literal(name)}:", *self.value(contiguous(column))]
        return [*parts, "}"]

    def value(self, values: pa.Array) -> list[Part]:
        nulls = values.null_count
        if nulls == len(values):
            return ["null"]
        if not nulls:
            return self.present(values)
        # Skip the items under a null vector or list, which would be encoded for nothing.
        if values.type.num_fields:
            valid = values.is_valid().to_numpy(zero_copy_only=False)
            text = concat(self.present(values.filter(valid)), len(values) - nulls)
            text = text.take(pa.array(np.cumsum(valid) - 1, mask=~valid))
        else:
            text = concat(self.present(values), len(values))
        return [pc.if_else(values.is_valid(), text, scalar("null"))]

    def text(self, values: pa.Array) -> pa.Array:
        return concat(self.value(values), len(values))

    def present(self, values: pa.Array) -> list[Part]:
        type = values.type
        if is_text(type):
            return self.string(values)
        if _types.is_integer(type) or _types.is_boolean(type):
            return self.integer(values)
        if _types.is_floating(type):
            return [_floats(values)]
        if _types.is_timestamp(type):
            return self.timestamp(values)
        if _types.is_date32(type):
            return self.date(values)
        if type == BLOB:
            return self.blob(values)
        if is_vector(type) and type.list_size:
            return [_vectors(values)]
        if is_sequence(type):
            return ["[", join_items(self.text(values.flatten()), values), "]"]
        if _types.is_map(type):
            return self.map(values)
        if _types.is_struct(type):
            return self.struct(values)
        if is_bytes(type):
            return ['"', encode_base64(values), '"']
        if _types.is_decimal(type):
            return self.decimal(values)
        if _types.is_time(type):
            return self.time(values)
        if _types.is_duration(type):
            return self.duration(values)
        raise ValueError(f"a column of type {type} cannot be written as JSON")

    def string(self, values: pa.Array) -> list[Part]:
        return _if_single(values) or ['"', escape(values), '"']

    def integer(self, values: pa.Array) -> list[Part]:
        return _if_single(values) or [pc.cast(values, TEXT)]

    def date(self, values: pa.Array) -> list[Part]:
        return ['"', _calendar(values, values.view(pa.int32()), 1), '"']

    def timestamp(self, values: pa.Array) -> list[Part]:
        return ['"', clock_time(values), 'Z"' if values.type.tz else '"']

    def time(self, values: pa.Array) -> list[Part]:
        return ['"', pc.cast(values, TEXT), '"']

    def duration(self, values: pa.Array) -> list[Part]:
        return [pc.cast(values.view(pa.int64()), TEXT)]

    def decimal(self, values: pa.Array) -> list[Part]:
        """From the unscaled digits, since Arrow writes some numbers with an exponent."""
        type, scale = values.type, values.type.scale
        whole = pa.decimal256 if _types.is_decimal256(type) else pa.decimal128
        text = pc.cast(values.view(whole(type.precision, 0)), TEXT)
        if scale <= 0:
            return ['"', text, pc.if_else(pc.equal(text, scalar("0")), scalar(""), scalar("0" * -scale)), '"']
        sign = pc.if_else(pc.starts_with(text, "-"), scalar("-"), scalar(""))
        digits = pc.ascii_lpad(pc.ascii_ltrim(text, "-"), scale + 1, "0")
        return ['"', sign, pc.utf8_replace_slice(digits, -scale, -scale, "."), '"']

    def blob(self, values: pa.Array) -> list[Part]:
        data, uri = pc.struct_field(values, "data"), pc.struct_field(values, "uri")
        if uri.null_count == len(values):
            return ['"base64:', encode_base64(data), '"']
        inline = concat(["base64:", encode_base64(data)], len(values))
        return ['"', pc.coalesce(inline, escape(external_place(values))), '"']

    def struct(self, values: pa.Array) -> list[Part]:
        return self.fields([field.name for field in values.type], values.flatten())

    def map(self, values: pa.Array) -> list[Part]:
        entries = values.cast(pa.list_(pa.struct([values.type.key_field, values.type.item_field])))
        keys, items = entries.flatten().flatten()
        if is_text(keys.type):
            pairs = concat([*self.value(keys), ":", *self.value(items)], len(keys))
            return ["{", join_items(pairs, entries), "}"]
        return [
            "[",
            join_items(concat(self.fields(["key", "value"], [keys, items]), len(keys)), entries),
            "]",
        ]


class EngineJsonEncoder(JsonEncoder):
    """Times as OmniGraph writes them: no zone, and no fraction when that is zero."""

    def timestamp(self, values: pa.Array) -> list[Part]:
        return ['"', pc.replace_substring_regex(clock_time(values), r"\.0+$", ""), '"']


def _if_single(values: pa.Array) -> list[Part] | None:
    """One short string, integer or boolean is written faster by orjson than by Arrow, and with the same bytes."""
    is_single = len(values) == 1 and values.get_total_buffer_size() <= _SHORT_BYTES
    return [orjson.dumps(values[0].as_py()).decode()] if is_single else None


def join_items(items: pa.Array, lists: pa.Array) -> pa.Array:
    """Puts commas between the encoded items of each list."""
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), out=offsets[1:])
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), scalar(","))


def encode_base64(values: pa.Array) -> pa.Array:
    """Pads each value to whole groups of three bytes, so that one call encodes them all."""
    values = values.cast(pa.large_binary())
    lengths = pc.binary_length(values).fill_null(0).to_numpy()
    short = -lengths % 3
    padded = pc.binary_join_element_wise(values, _PADDING.take(short), _PADDING[0], null_handling="replace")
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum((lengths + short) // 3 * 4, out=offsets[1:])
    data = memoryview(padded.buffers()[2] or b"")[: offsets[-1] // 4 * 3]
    text = np.frombuffer(bytearray(base64.b64encode(data)), np.uint8)
    for count in (1, 2):
        text[offsets[1:][short >= count] - count] = ord("=")
    valid = values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(TEXT, len(values), [validity, pa.py_buffer(offsets), pa.py_buffer(text)])


def twos_complement(values: pa.Array) -> pa.Array:
    """Unscaled decimals, or integers, in the fewest bytes with the greatest first. A null gives any."""
    values = values.cast(pa.decimal128(20, 0)) if _types.is_integer(values.type) else values
    width = values.type.byte_width
    stored = np.frombuffer(values.buffers()[1], np.uint8, len(values) * width, values.offset * width)
    digits = stored.reshape(-1, width)[:, ::-1]
    # A leading byte can go if it only repeats the sign of the next.
    needed = np.ones(digits.shape, bool)
    needed[:, :-1] = digits[:, :-1] != (digits[:, 1:] >> 7) * np.uint8(255)
    kept = np.logical_or.accumulate(needed, axis=1)
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(kept.sum(axis=1), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(digits[kept])]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def external_place(blobs: pa.Array) -> pa.Array:
    """The URI of each external blob, with the range of bytes where it is only part of that object."""
    uri, offset, length = (pc.struct_field(blobs, name).cast(TEXT) for name in ("uri", "offset", "length"))
    ranged = pc.not_equal(pc.struct_field(blobs, "length").fill_null(0), 0)
    return pc.if_else(ranged, concat([uri, "#offset=", offset, "&length=", length], len(blobs)), uri)


def clock_time(values: pa.Array) -> pa.Array:
    """ISO 8601 without the zone, in UTC if there is one, to the millisecond or finer."""
    unit = values.type.unit
    text = _calendar(values.view(pa.timestamp(unit)), values.view(pa.int64()), _PER_DAY[unit])
    text = pc.replace_substring(text, " ", "T")
    return concat([text, ".000"], len(values)) if unit == "s" else text


def _calendar(values: pa.Array, counts: pa.Array, per_day: int) -> pa.Array:
    least, greatest = (bound.as_py() // per_day for bound in pc.min_max(counts).values())
    if _DAYS_OF_YEARS_0_TO_9999[0] <= least and greatest <= _DAYS_OF_YEARS_0_TO_9999[1]:
        return pc.cast(values, TEXT)
    # Arrow gives up on far years, but the calendar repeats every 400. ISO 8601 writes them with a sign.
    cycles, rest = np.divmod(counts.fill_null(0).to_numpy().astype(np.int64), _DAYS_OF_400_YEARS * per_day)
    near = pc.cast(pa.array(rest, counts.type).view(values.type), TEXT)
    years = pc.utf8_slice_codeunits(near, 0, 4).cast(pa.int64()).to_numpy() + 400 * cycles
    signs = pa.array(["", "-", "+"], TEXT).take((years < 0) + 2 * (years > 9999))
    digits = pc.ascii_lpad(pa.array(np.abs(years)).cast(TEXT), 4, "0")
    return concat([signs, digits, pc.utf8_replace_slice(near, 0, 4, "")], len(values))


def _numbers(values: pa.Array) -> NDArray[np.floating]:
    """For orjson, which writes the shortest form of each width, and null for NaN and the infinities."""
    return (values.cast(pa.float32()) if _types.is_float16(values.type) else values).to_numpy(
        zero_copy_only=False
    )


def _floats(values: pa.Array) -> pa.Array:
    dumped = orjson.dumps(_numbers(values), option=orjson.OPT_SERIALIZE_NUMPY)
    return pc.split_pattern(pa.array([dumped[1:-1]], pa.large_binary()), b",").flatten().view(TEXT)


def _vectors(values: pa.Array) -> pa.Array:
    """Row by row, which for long vectors is quicker than cutting one large text apart."""
    rows = _numbers(values.flatten()).reshape(len(values), -1)
    # Only the part that is written takes memory.
    text = pa.allocate_buffer(rows.size * _LONGEST_FLOAT + 2 * len(rows))
    target, ends = memoryview(text).cast("B"), [0]
    for row in rows:
        dumped = orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)
        ends.append(ends[-1] + len(dumped))
        target[ends[-2] : ends[-1]] = dumped
    offsets = pa.py_buffer(np.array(ends, np.int64))
    return pa.Array.from_buffers(TEXT, len(rows), [None, offsets, text[: ends[-1]]])
