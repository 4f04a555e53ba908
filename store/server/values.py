"""Converts the server's JSON values to Arrow. It does no I/O and raises only `OmnifeedError`.

Release 0.10 sends dates and times as numbers, and later releases as text. The column's type says which values
are dates, so both forms are accepted and the release need not be known.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import Halt, Reason
from ..model import BLOB, Kind
from .replies import Row
from .type_schema import TypeSchema

_DAY = r"[-+]?[0-9]{4,8}-[0-9]{2}-[0-9]{2}"
_DATE_PATTERNS = {
    "D": re.compile(f"({_DAY})"),
    "ms": re.compile(rf"({_DAY}T[0-9]{{2}}:[0-9]{{2}}:[0-9]{{2}}(?:\.[0-9]{{1,3}})?)Z?"),
}
_PYTHON_TYPES = {pa.string(): str, pa.bool_(): bool}
_NO_ROW: Any = (None, None, None, {})
# Arrow sets aside the whole width of a vector even where it is null.
_BATCH_FLOATS = 1 << 21


class SchemaMismatch(Halt):
    """The server's rows do not match the schema that they were expected to have."""

    def __init__(self, what: str) -> None:
        super().__init__(
            Reason.CORRUPT,
            f"The server's rows do not fit its schema: {what}. "
            "If the schema was changed while the server was running, restart the server.",
        )


def batch_rows(schema: TypeSchema) -> int:
    """How many rows to convert at once."""
    floats = sum(c.type.list_size for c in schema.columns if pa.types.is_fixed_size_list(c.type))
    return max(1, min(8192, _BATCH_FLOATS // max(floats, 1)))


def to_table(schema: TypeSchema, rows: Sequence[Row | None]) -> pa.Table:
    """Converts rows to Arrow. A missing row gives nulls, as does a property that a later release's baseline omits."""
    filled: list[Row] = [row or _NO_ROW for row in rows]
    _require_known_properties(schema, filled)
    system = 3 if schema.kind is Kind.EDGE else 1
    arrays = [pa.array([row[at] for row in filled], pa.string()) for at in range(system)]
    for column, property in zip(schema.columns[system:], schema.properties, strict=True):
        try:
            arrays.append(_array([row[3].get(property.name) for row in filled], column.type))
        except (ValueError, TypeError, OverflowError, KeyError, pa.ArrowException):
            # Arrow's own message would quote the value, which may be one that is masked.
            raise SchemaMismatch(
                f"a value of {schema.name}.{property.name} is not a valid {property.type}"
            ) from None
    return pa.table(arrays, names=[column.name for column in schema.columns])


def _require_known_properties(schema: TypeSchema, rows: Sequence[Row]) -> None:
    for *_, properties in rows:
        if not properties.keys() <= schema.names:
            unknown = min(properties.keys() - schema.names)
            raise SchemaMismatch(f"{schema.name} has no property {unknown[:80]!r}")


def _array(values: list[Any], type: pa.DataType) -> pa.Array:
    if type == BLOB:
        return pa.array([_blob(value) for value in values], BLOB)
    if pa.types.is_date32(type):
        return _array([_count(value, "D") for value in values], pa.int32()).view(type)
    if pa.types.is_timestamp(type):
        return _array([_count(value, "ms") for value in values], pa.int64()).view(type)
    if pa.types.is_list(type) or pa.types.is_fixed_size_list(type):
        return _lists(values, type)
    if pa.types.is_floating(type):
        return _floats(values, type)
    _require(values, _PYTHON_TYPES.get(type, int))
    return pa.array(values, type)


def _floats(values: list[Any], type: pa.DataType) -> pa.Array:
    if int in _require(values, float, int):
        values = [value if value is None else float(value) for value in values]
    return pa.array(values, pa.float64()).cast(type)


def _lists(values: list[Any], type: pa.DataType) -> pa.Array:
    _require(values, list)
    absent = pa.array([value is None for value in values], pa.bool_())
    size = type.list_size if pa.types.is_fixed_size_list(type) else 0
    nothing = [None] * size
    lists = [nothing if value is None else value for value in values]
    items = _array([item for value in lists for item in value], type.value_type)
    if not size:
        offsets = pa.array([0, *accumulate(map(len, lists))], pa.int32())
        return pa.ListArray.from_arrays(offsets, items, type, mask=absent)
    if any(len(value) != size for value in lists):
        raise ValueError
    return pa.FixedSizeListArray.from_arrays(items, type=type, mask=absent)


def _require(values: list[Any], *allowed: type) -> set[type]:
    """Checks the values' Python types, since Arrow would accept 1.0 as an integer, true as a float, and text
    as a list.
    """
    found = set(map(type, values))
    if not found <= {*allowed, type(None)}:
        raise TypeError
    return found


def _count(value: Any, unit: Any) -> Any:
    """Days or milliseconds since 1970."""
    if not isinstance(value, str):
        return value
    if not (moment := _DATE_PATTERNS[unit].fullmatch(value)):
        raise ValueError
    return int(np.datetime64(moment[1], unit).astype(np.int64))


def _blob(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    if isinstance(value, str):
        if value.startswith("base64:"):
            return {"data": base64.b64decode(value[7:], validate=True)}
        return {"uri": value, "offset": 0, "length": 0}
    uri, offset, length = value["uri"], value["offset"], value["length"]
    _require([offset, length], int)
    if not isinstance(uri, str):
        raise TypeError
    return {"uri": uri, "offset": offset or 0, "length": length or 0}
