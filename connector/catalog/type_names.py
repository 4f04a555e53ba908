"""The names of column types in schema records and checkpoints. They never change."""

from collections.abc import Mapping
from functools import lru_cache

import orjson
import pyarrow as pa

from ...store.model import BLOB, TIME
from ..formats.json_encoder import is_bytes, is_sequence, is_text, is_vector
from .struct_fields import fields_of

_types = pa.types
_GRAPH_TYPES = {"blob": BLOB, "date": pa.date32(), "timestamp(ms, UTC)": TIME}


def type_name(type: pa.DataType) -> str:
    if type == BLOB:
        return "blob"
    if is_text(type):
        return "string"
    if is_bytes(type):
        return "binary"
    return _number_name(type) or _time_name(type) or _container_name(type) or str(type)


def _number_name(type: pa.DataType) -> str | None:
    if _types.is_unsigned_integer(type):
        return f"uint{type.bit_width}"
    if _types.is_integer(type):
        return f"int{type.bit_width}"
    if _types.is_floating(type):
        return f"float{type.bit_width}"
    if _types.is_decimal(type):
        return f"decimal({type.precision}, {type.scale})"
    return None


def _time_name(type: pa.DataType) -> str | None:
    if _types.is_date32(type):
        return "date"
    if _types.is_timestamp(type):
        return f"timestamp({type.unit}, UTC)" if type.tz else f"timestamp({type.unit})"
    if _types.is_time(type):
        return f"time({type.unit})"
    if _types.is_duration(type):
        return f"duration({type.unit})"
    return None


def _container_name(type: pa.DataType) -> str | None:
    if is_vector(type):
        return f"vector<{type_name(type.value_type)}, {type.list_size}>"
    if is_sequence(type):
        return f"list<{type_name(type.value_type)}>"
    if _types.is_map(type):
        return f"map<{type_name(type.key_type)}, {type_name(type.item_type)}>"
    if _types.is_struct(type):
        return struct_name({field.name: type_name(field.type) for field in type})
    return None


def struct_name(fields: Mapping[str, str]) -> str:
    return f"struct<{', '.join(f'{orjson.dumps(name).decode()}: {type}' for name, type in fields.items())}>"


@lru_cache(maxsize=1024)
def graph_type(name: str) -> pa.DataType:
    """The Arrow type with this name, among those that a graph's properties and a view's columns can have."""
    word, _, inner = name.removesuffix(">").partition("<")
    if word == "list":
        return pa.list_(graph_type(inner))
    if word == "vector":
        item, _, size = inner.rpartition(", ")
        return pa.list_(graph_type(item), int(size))
    if word == "struct":
        return pa.struct([(field, graph_type(type)) for field, type in fields_of(name)])
    return _GRAPH_TYPES[name] if name in _GRAPH_TYPES else pa.type_for_alias(name)
