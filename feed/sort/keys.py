"""Encodes keys of any type as bytes that sort in key order, so that sorts and joins handle one type only."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.batches import contiguous
from ...store.errors import Halt, Reason
from ...store.remedies import CorrectTheRow, KeepOneRow, Remedy, Way

MAX_KEY_BYTES = 32 << 10
HIDDEN_KEY = "****"
_LONGEST_SHOWN = 200
_NOTHING = pa.scalar(b"")
_END = pa.scalar(b"\x00\x00")
_ABSENT, _PRESENT = pa.scalar(b"\x00"), pa.scalar(b"\x01")
# No text or number is encoded with this prefix, and it is too long for binary keys to have it by chance.
_PLACEHOLDER = b"\xff" * 16 + b"omnifeed row at "
_DECIMAL_BYTES = 32
_NUMERIC = (
    pa.types.is_integer,
    pa.types.is_temporal,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
)


class BadKey(Halt):
    """`problem` is a sentence that ends with the key, which `without_key` can leave out."""

    def __init__(self, problem: str, key: str, remedy: Remedy, effect: str = "") -> None:
        super().__init__(Reason.BAD_KEY, f"{problem} {key}. {effect}".rstrip(), remedy)
        self._parts = problem, remedy, effect

    def without_key(self) -> "BadKey":
        problem, remedy, effect = self._parts
        hidden = BadKey(problem, HIDDEN_KEY, remedy, effect)
        hidden.audience = self.audience
        return hidden


def order_keys(columns: Sequence[pa.Array | pa.ChunkedArray], label: str) -> pa.Array:
    """Encodes each row's key, and halts at one that is null or too long."""
    order = encode_keys(columns)
    if order.null_count:
        row = order.is_null().to_numpy(zero_copy_only=False).argmax()
        key = [column[row : row + 1] for column in columns]
        what = "null" if all(part.null_count for part in key) else "not finite, which records write as null"
        raise BadKey(f"{label} has a row whose key is {what}:", show_key(key), CorrectTheRow(Way.DEAD_LETTER))
    if _may_be_too_long(order) and (longest := pc.max(pc.binary_length(order)).as_py()) > MAX_KEY_BYTES:
        raise Halt(
            Reason.LIMIT,
            f"{label} has a key of {longest:,} bytes; the limit is {MAX_KEY_BYTES:,}.",
            CorrectTheRow(Way.DEAD_LETTER),
        )
    return order


def keys_or_placeholders(
    columns: Sequence[pa.Array | pa.ChunkedArray], addresses: NDArray[np.uint64]
) -> pa.Array:
    """Like `order_keys`, but a key that is null or too long gets a placeholder, made from its row's address.

    Such a row can then be sorted, compared and resumed after like any other, and no two of them count as one.
    """
    order = encode_keys(columns)
    if not order.null_count and not _may_be_too_long(order):
        return order
    bad = pc.greater(pc.binary_length(order), MAX_KEY_BYTES).fill_null(True)
    if not bad.true_count:
        return order
    placeholders = [
        b"%b%016x" % (_PLACEHOLDER, at) for at in addresses[bad.to_numpy(zero_copy_only=False)].tolist()
    ]
    return pc.replace_with_mask(order, bad, pa.array(placeholders, pa.binary()))


def _may_be_too_long(order: pa.Array) -> bool:
    return order.get_total_buffer_size() > MAX_KEY_BYTES


def placeholder_addresses(order: pa.Array) -> dict[int, int]:
    """The row address in each placeholder among these ascending keys, by position."""
    if not len(order) or order[-1].as_py() < _PLACEHOLDER:
        return {}
    rows = np.flatnonzero(pc.starts_with(order, _PLACEHOLDER).to_numpy(zero_copy_only=False))
    return {row: int(order[row].as_py()[len(_PLACEHOLDER) :][:16], 16) for row in rows.tolist()}


def encode_keys(columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Array:
    """Encodes each row's key, or gives null where every part of it is null.

    Two keys have equal bytes exactly if their records have equal keys. Checkpoints hold these bytes, so they must
    never change. Strings sort by their UTF-8 bytes, and a key of one string is just those bytes.
    """
    parts = [as_written(column) for column in columns]
    *leading, last = parts
    pieces = [
        *map(_delimited, leading),
        _number(last) if is_numeric_key(last.type) else _as_binary(last),
    ]
    if not leading:
        return pieces[0]
    order = pc.binary_join_element_wise(*pieces, _NOTHING)
    return pc.coalesce(order, _with_null_parts(parts)) if order.null_count else order


def as_written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A key column with null in place of NaN and the infinities, since records write those as null."""
    column = contiguous(column)
    if not pa.types.is_floating(column.type):
        return column
    values = column.to_numpy(zero_copy_only=False)
    return pa.array(values, column.type, mask=~np.isfinite(values))


def repeated_key(columns: Sequence[pa.Array | pa.ChunkedArray], label: str) -> Halt:
    return BadKey(
        f"{label} has more than one row with the key",
        show_key(columns),
        CorrectTheRow(Way.KEEP_ONE),
    )


def still_live(columns: Sequence[pa.Array | pa.ChunkedArray], label: str) -> Halt:
    problem = f"{label} has lost one row and kept another, so there was more than one row with the key"
    return BadKey(problem, show_key(columns), KeepOneRow(), "A delete would take that key from the topic.")


def show_key(columns: Sequence[pa.Array | pa.ChunkedArray]) -> str:
    values = [_as_python(column[0]) for column in columns]
    shown = ("null" if v is None else repr(v if isinstance(v, str | bytes | int) else str(v)) for v in values)
    return shorten(", ".join(shown))


def _as_python(value: pa.Scalar) -> object:
    try:
        return value.as_py()
    except (OverflowError, ValueError):  # A time that Python cannot hold is shown as its count.
        return value.value


def shorten(key: str) -> str:
    return key if len(key) <= _LONGEST_SHOWN else f"{key[:_LONGEST_SHOWN]}…"


def is_numeric_key(type: pa.DataType) -> bool:
    """False for strings and binary, the only keys whose length varies."""
    return not pa.types.is_string(type) and any(test(type) for test in _NUMERIC)


def _as_binary(column: pa.Array) -> pa.Array:
    return column.view(pa.binary()) if pa.types.is_string(column.type) else column.cast(pa.binary())


def _with_null_parts(parts: Sequence[pa.Array]) -> pa.Array:
    """Encodes keys of several columns, some of which are null.

    Any bytes can be the last part of a key, so null has no spelling there. Instead, the whole key follows a prefix
    with which no first part can begin. Each of its parts then starts with a byte that says whether it is null.
    """
    prefix = pa.scalar(b"\x02" if is_numeric_key(parts[0].type) else b"\x00\x01")
    tagged = [pc.binary_join_element_wise(_PRESENT, _delimited(part), _NOTHING) for part in parts]
    order = pc.binary_join_element_wise(prefix, *(part.fill_null(_ABSENT) for part in tagged), _NOTHING)
    return pc.if_else(reduce(pc.or_, (part.is_valid() for part in parts)), order, None)


def _delimited(column: pa.Array) -> pa.Array:
    """Encodes a part that another may follow."""
    if is_numeric_key(column.type):
        return _number(column)
    # Zero bytes are escaped, so the terminator sorts before any longer value.
    escaped = pc.replace_substring(column.cast(pa.binary()), b"\x00", b"\x00\xff")
    return pc.binary_join_element_wise(escaped, _END, _NOTHING)


def _number(column: pa.Array) -> pa.Array:
    """Encodes numbers as a sign byte, 0 or 1, and then their two's complement with the greatest byte first."""
    type, count = column.type, len(column)
    if not count:
        return pa.array([], pa.binary())
    if pa.types.is_decimal(type):
        width = type.byte_width
        stored = np.frombuffer(column.buffers()[1], np.uint8, count * width, column.offset * width)
        negative = stored[width - 1 :: width] >= 128
        digits = np.repeat(negative * np.uint8(255), _DECIMAL_BYTES).reshape(count, -1)
        digits[:, -width:] = stored.reshape(count, width)[:, ::-1]
    else:
        values = _as_integers(column)
        negative, digits = values < 0, values.astype(">u8").view(np.uint8).reshape(count, 8)
    encoded = np.empty((count, 1 + digits.shape[1]), np.uint8)
    encoded[:, 0], encoded[:, 1:] = ~negative, digits
    offsets = np.arange(0, encoded.size + 1, encoded.shape[1], dtype=np.int32)
    valid = column.is_valid().buffers()[1] if column.null_count else None
    return pa.Array.from_buffers(pa.binary(), count, [valid, pa.py_buffer(offsets), pa.py_buffer(encoded)])


def _as_integers(column: pa.Array) -> NDArray[np.integer]:
    """Integers in the same order as the values. A null gives any."""
    type = column.type
    if pa.types.is_floating(type):
        # The bits of a negative float grow with its size, so they are flipped. -0.0 comes just before 0.0.
        bits = column.to_numpy(zero_copy_only=False).astype(np.float64).view(np.int64)
        return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    if pa.types.is_boolean(type):
        column = column.cast(pa.int8())
    elif pa.types.is_temporal(type):
        column = column.view(pa.int32() if type.bit_width == 32 else pa.int64())
    return (column.fill_null(0) if column.null_count else column).to_numpy()
