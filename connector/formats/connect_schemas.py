"""Kafka Connect's schemas for columns, with Debezium's logical names. Connect JSON and Avro both use them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ...store.model import BLOB
from .format import Record
from .json_encoder import is_bytes, is_sequence, is_text, is_vector

_types = pa.types
DECIMAL = "org.apache.kafka.connect.data.Decimal"
_TIMESTAMPS = {"s": "Timestamp", "ms": "Timestamp", "us": "MicroTimestamp", "ns": "NanoTimestamp"}
_TIMES = {"s": "Time", "ms": "Time", "us": "MicroTime", "ns": "NanoTime"}


@dataclass(frozen=True)
class TypeMapping:
    """The settings `vectors` and `lists`, which choose other Connect types for the sake of sinks."""

    double_vectors: bool = False
    json_lists: bool = False

    def is_json_list(self, type: pa.DataType) -> bool:
        """Debezium's JDBC sink gives the database each item as Java prints it, which is wrong for these lists."""
        if not (self.json_lists and is_sequence(type)):
            return False
        item = type.value_type
        is_clock = _types.is_temporal(item) and not _types.is_duration(item)
        is_list = is_sequence(item) and not is_vector(item)
        return is_clock or is_list or is_bytes(item) or _types.is_decimal(item) or _types.is_uint64(item)


#: Keys always have this one, since their bytes must not depend on a setting.
DEFAULT_MAPPING = TypeMapping()


def column_schema(type: pa.DataType, mapping: TypeMapping = DEFAULT_MAPPING) -> Record:
    if type == BLOB or is_text(type) or _types.is_null(type):
        return {"type": "string"}
    if is_bytes(type):
        return {"type": "bytes"}
    if _types.is_boolean(type):
        return {"type": "boolean"}
    if is_sequence(type) and not mapping.is_json_list(type):
        return _array_schema(type, mapping)
    # Sinks take no nested structs, so whatever is left is JSON text.
    return _number_schema(type) or _time_schema(type) or _logical("string", "data.Json")


def _number_schema(type: pa.DataType) -> Record | None:
    if _types.is_uint64(type):
        return _decimal(20, 0)
    if _types.is_unsigned_integer(type):  # Connect has none, so they take the next width.
        return {"type": f"int{type.bit_width * 2}"}
    if _types.is_integer(type):
        return {"type": f"int{type.bit_width}"}
    if _types.is_floating(type):
        return {"type": "double" if type.bit_width == 64 else "float"}
    if _types.is_decimal(type):
        return _decimal(type.precision, type.scale)
    return None


def _time_schema(type: pa.DataType) -> Record | None:
    if _types.is_date32(type):
        return _logical("int32", "time.Date")
    if _types.is_timestamp(type):
        return _logical("int64", f"time.{_TIMESTAMPS[type.unit]}")
    if _types.is_time(type):
        return _logical(f"int{type.bit_width}", f"time.{_TIMES[type.unit]}")
    if _types.is_duration(type):
        return {"type": "int64"}
    return None


def _array_schema(type: pa.DataType, mapping: TypeMapping) -> Record:
    item = pa.float64() if mapping.double_vectors and is_vector(type) else type.value_type
    array = {"type": "array", "items": column_schema(item, mapping) | {"optional": True}}
    if not is_vector(type):
        return array
    name = "DoubleVector" if item == pa.float64() else "FloatVector"
    return _logical("array", f"data.{name}") | array


def _logical(type: str, name: str) -> Record:
    return {"type": type, "name": f"io.debezium.{name}", "version": 1}


def _decimal(precision: int, scale: int) -> Record:
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return {"type": "bytes", "name": DECIMAL, "version": 1, "parameters": parameters}


def struct(name: str, fields: Sequence[Record], *, optional: bool = True) -> Record:
    return {"type": "struct", "fields": fields, "optional": optional, "name": name}


def fields(schemas: dict[str, Record], required: Sequence[str] = ()) -> list[Record]:
    return [schema | {"optional": name not in required, "field": name} for name, schema in schemas.items()]


def row(columns: pa.Schema, required: Sequence[str], mapping: TypeMapping = DEFAULT_MAPPING) -> list[Record]:
    return fields({c.name: column_schema(c.type, mapping) for c in columns}, required)


STRING, INT64 = {"type": "string"}, {"type": "int64"}
SOURCE = struct(
    "omnifeed.Source",
    fields(
        dict.fromkeys(("version", "connector", "name"), STRING)
        | {"ts_ms": INT64}
        | dict.fromkeys(("snapshot", "db", "schema", "table", "branch", "commit_id"), STRING)
        | dict.fromkeys(("parent_commit_id", "merged_parent_commit_id"), STRING)
        | {"manifest_version": INT64, "actor": STRING, "reason": STRING}
        | {"omitted": column_schema(pa.list_(pa.string())), "seq": INT64}
    ),
)
TRANSACTION = struct(
    "event.block", fields({"id": STRING, "total_order": INT64, "data_collection_order": INT64})
)


def namespace(topic: str) -> str:
    """The topic as a name that Avro would accept. A renamed type keeps its topic, and so its schemas' names."""
    return ".".join(re.sub(r"^(?=[0-9])|[^A-Za-z0-9_]", "_", part) for part in topic.split("."))


def clock_counts(values: pa.Array) -> pa.Array:
    """Timestamps or times as the integers that their schemas describe. Connect has no seconds."""
    counts = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    try:
        return pc.multiply_checked(counts, 1000) if values.type.unit == "s" else counts
    except pa.ArrowInvalid as error:
        raise ValueError("a timestamp is too far from 1970 for Kafka Connect's milliseconds") from error
