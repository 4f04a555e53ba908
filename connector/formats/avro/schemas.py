"""Avro schemas. Each is the translation of a Connect schema, with the properties by which a converter gets that back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from ..connect_schemas import (
    DECIMAL,
    DEFAULT_MAPPING,
    SOURCE,
    TRANSACTION,
    TypeMapping,
    column_schema,
    namespace,
)
from ..format import Record

#: The property of a field that holds its column's name, where Avro forbids that.
ORIGINAL_NAME = "omnifeed.name"
#: The property of a field that holds the unit of each duration in its column, by path. Connect has no type for them.
DURATION_UNITS = "omnifeed.units"

# The same name as a parameter of the field's Connect schema. Debezium's sinks name their columns by it.
_SOURCE_COLUMN = "__debezium.source.column.name"
_PRIMITIVES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
_TO_ESCAPE = re.compile(r"^[0-9]|[^A-Za-z0-9_]|_(?=u[0-9a-f]{4})")


@lru_cache(maxsize=4096)
def field_name(column: str) -> str:
    """Writes each forbidden character as `_u` and its UTF-16 code, as Debezium's `avro_unicode` mode does.

    An underscore is escaped only where it would read as an escape. So no two names collide, and a field's name does not
    depend on the other columns, which may come and go.
    """

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"_u{unit}" for unit in found[0].encode("utf-16-be").hex(" ", 2).split())

    return _TO_ESCAPE.sub(escaped, column) or "_ud800"  # No name holds half of a surrogate pair.


@lru_cache(maxsize=4096)
def full_name(topic: str, record: str) -> str:
    return ".".join([*(part or "_" for part in namespace(topic).split(".")), record])


def row_fields(columns: pa.Schema, mapping: TypeMapping, *, optional: bool = True) -> list[Record]:
    return [_field(column.name, _type(column_schema(column.type, mapping)), optional) for column in columns]


def value_fields(columns: pa.Schema, mapping: TypeMapping) -> list[Record]:
    """Only these name their units. A key's schema must stay as it is, since its id is part of the key's bytes."""
    fields = row_fields(columns, mapping)
    for field, column in zip(fields, columns, strict=True):
        if units := dict(_duration_units(column.type, column.name)):
            field[DURATION_UNITS] = units
    return fields


def _duration_units(type: pa.DataType, path: str) -> Iterator[tuple[str, str]]:
    if pa.types.is_duration(type):
        yield path, type.unit
    for child in map(type.field, range(type.num_fields)):
        yield from _duration_units(child.type, f"{path}.{child.name}" if pa.types.is_struct(type) else path)


def key_schema(topic: str, columns: pa.Schema) -> Record:
    return _record(topic, "Key", row_fields(columns, DEFAULT_MAPPING, optional=has_optional_parts(columns)))


def has_optional_parts(key: pa.Schema) -> bool:
    """A key of several columns may have null in some of them."""
    return len(key) > 1


def row_schema(topic: str, fields: list[Record]) -> Record:
    return _record(topic, "Value", fields) | {"aliases": ["Before"]}


def envelope_schema(topic: str, before: list[Record], after: list[Record]) -> Record:
    """Both images are a `Value`, unless the before image has a column that the after image lacks, or of another type.

    Avro allows one record of a name, so it is then a `Before`. The aliases let either be read as the other.
    """
    value = row_schema(topic, after)
    if shares_record(before, after):
        images = value, value["name"]
    else:
        images = _record(topic, "Before", before) | {"aliases": ["Value"]}, value
    rest = {"source": _type(SOURCE), "op": "string", "ts_ms": "long", "transaction": _type(TRANSACTION)}
    parts = {"before": images[0], "after": images[1], **rest}
    return _record(topic, "Envelope", [_field(name, type, True) for name, type in parts.items()])


def shares_record(before: list[Record], after: list[Record]) -> bool:
    types = {field["name"]: field["type"] for field in after}
    return all(types.get(field["name"]) == field["type"] for field in before)


def after_fields(envelope: Record) -> list[Record]:
    before, after = (field["type"][1] for field in envelope["fields"][:2])
    return (before if isinstance(after, str) else after)["fields"]


def _record(topic: str, name: str, fields: list[Record]) -> Record:
    name = full_name(topic, name)
    return {"type": "record", "name": name, "fields": fields, "connect.name": name}


def _field(column: str, type: Any, optional: bool) -> Record:
    """The default is what makes an added column BACKWARD compatible."""
    name = field_name(column)
    if name != column:
        type = type if isinstance(type, dict) else {"type": type}
        type = type | {"connect.parameters": type.get("connect.parameters", {}) | {_SOURCE_COLUMN: column}}
    field = (
        {"name": name, "type": ["null", type], "default": None} if optional else {"name": name, "type": type}
    )
    return field if name == column else field | {ORIGINAL_NAME: column}


def _type(connect: Record) -> Any:
    kind = connect["type"]
    avro: Record = {"type": _PRIMITIVES.get(kind, kind)}
    if kind == "struct":
        fields = [_field(field["field"], _type(field), True) for field in connect["fields"]]
        avro = {"type": "record", "name": connect["name"], "fields": fields}
    elif kind == "array":  # An array with a name is a vector, whose items are required, as Debezium's are.
        items = _type(connect["items"])
        avro["items"] = items if "name" in connect else ["null", items]
    elif kind in ("int8", "int16"):
        avro["connect.type"] = kind
    elif connect.get("name") == DECIMAL:
        avro |= _logical_decimal(connect["parameters"])
    avro |= {
        f"connect.{name}": connect[name] for name in ("name", "version", "parameters") if name in connect
    }
    return avro if len(avro) > 1 else avro["type"]


def _logical_decimal(parameters: Record) -> Record:
    scale = int(parameters["scale"])
    precision = int(parameters["connect.decimal.precision"])
    if not 0 <= scale <= precision:  # Avro has no such decimals, but Connect has.
        return {}
    return {"logicalType": "decimal", "precision": precision, "scale": scale}


def without_logical_types(schema: Any) -> Any:
    """For fastavro, which then leaves a decimal as its bytes."""
    if isinstance(schema, list):
        return [without_logical_types(each) for each in schema]
    if isinstance(schema, dict):
        return {name: without_logical_types(each) for name, each in schema.items() if name != "logicalType"}
    return schema
