"""Flink SQL that declares a connector's topics as tables."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...store.address import address_of
from ...store.errors import UsageError
from ..catalog.columns import published
from ..formats.avro.schemas import field_name
from ..formats.by_name import type_mapping
from ..formats.connect_schemas import TypeMapping
from ..settings.model import KafkaSettings, Settings
from ..state.checkpoint import Stream

_SCALARS = {
    "bool": "BOOLEAN",
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INT",
    "int64": "BIGINT",
    "uint8": "SMALLINT",
    "uint16": "INT",
    "uint32": "BIGINT",
    "uint64": "DECIMAL(20, 0)",
    "float16": "FLOAT",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "binary": "BYTES",
    "date": "DATE",
}
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_WIDEST_DECIMAL = 38
# The tokens of a name from `catalog.type_names`: a quoted field name, a word with its arguments, a bracket.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\w+(?:\([^)]*\))?|[<>]')
# The names of the types for which `TypeMapping.is_json_list` holds.
_JSON_LIST = re.compile(r"list<(date|time|decimal|uint64|binary|list)")

_FORMATS = {
    "debezium": {
        "connector": "kafka",
        "scan.startup.mode": "earliest-offset",
        "format": "debezium-json",
        "debezium-json.timestamp-format.standard": "ISO-8601",
    },
    "upsert": {
        "connector": "upsert-kafka",
        "key.format": "json",
        "key.json.timestamp-format.standard": "ISO-8601",
        "value.format": "json",
        "value.json.timestamp-format.standard": "ISO-8601",
    },
    "debezium-avro": {
        "connector": "kafka",
        "scan.startup.mode": "earliest-offset",
        "format": "debezium-avro-confluent",
    },
    "upsert-avro": {
        "connector": "upsert-kafka",
        "key.format": "avro-confluent",
        "value.format": "avro-confluent",
    },
}
# What the options of each Avro format's registry client start with.
_REGISTRY_CLIENTS = {
    "debezium-avro": ("debezium-avro-confluent",),
    "upsert-avro": ("key.avro-confluent", "value.avro-confluent"),
}
_DEDUPLICATE = (
    "-- A snapshot repeats rows that Flink has seen. Without this, it would count them twice.\n"
    "SET 'table.exec.source.cdc-events-duplicate' = 'true';"
)
# flink-sql-connector-kafka carries Kafka's classes under a prefix of its own.
_SECURITY = "org.apache.flink.kafka.shaded.org.apache.kafka.common.security"
_LOGIN_MODULES = {"PLAIN": "plain.PlainLoginModule", "SCRAM": "scram.ScramLoginModule"}


def statements(streams: Sequence[Stream], format: str, settings: Settings) -> list[str]:
    """A CREATE TABLE for each stream."""
    if format not in _FORMATS:
        raise UsageError(
            f"Flink's JSON formats cannot read the values of the {format} format. "
            "Run a connector with `format: debezium` or `format: upsert` for Flink."
        )
    options = _FORMATS[format] | _registry(format, settings.schema_registry) | _connection(settings.kafka)
    column = _AvroColumn(type_mapping(settings)) if format in _REGISTRY_CLIENTS else _JsonColumn()
    tables = [
        _table(name, s, options, column) for name, s in zip(_table_names(streams), streams, strict=True)
    ]
    # Flink refuses to deduplicate a table that has no primary key, and the option applies to every table.
    deduplicate = format.startswith("debezium") and all(s.key for s in streams)
    return [_DEDUPLICATE, *tables] if deduplicate else tables


def _table_names(streams: Sequence[Stream]) -> list[str]:
    """One of many sources comes first in its tables' names. Where two streams share a name, their kind is added."""
    sources = [address_of(stream.partition).source for stream in streams]
    uses = Counter((source, stream.name) for source, stream in zip(sources, streams, strict=True))
    names = []
    for source, stream in zip(sources, streams, strict=True):
        name = stream.name if uses[source, stream.name] == 1 else stream.collection
        names.append(name if source is None else f"{source}/{name}")
    return names


class _JsonColumn:
    def name(self, name: str) -> str:
        return _name(name)

    def type(self, type: str) -> str:
        return _type(_TOKEN.findall(type)[::-1])


@dataclass
class _AvroColumn(_JsonColumn):
    """Flink's Avro formats count time in milliseconds, so a finer column is declared as its count."""

    mapping: TypeMapping

    def name(self, name: str) -> str:
        return _name(field_name(name))

    def type(self, type: str) -> str:
        word, _, inner = type.partition("<")
        if self.mapping.json_lists and _JSON_LIST.match(type):
            return "STRING"
        if word == "list":
            return f"ARRAY<{self.type(inner[:-1])}>"
        if word == "vector" and self.mapping.double_vectors:
            return "ARRAY<DOUBLE>"
        if word in ("struct", "map"):
            return "STRING"
        if clock := re.match(r"(timestamp|time)\((\w+)", type):
            return self._clock_type(kind=clock[1], unit=clock[2])
        declared = super().type(type)
        return "BYTES" if declared == "STRING" and type.startswith("decimal") else declared

    @staticmethod
    def _clock_type(kind: str, unit: str) -> str:
        return f"{kind.upper()}(3)" if unit in ("s", "ms") else "BIGINT"


def _table(name: str, stream: Stream, options: Mapping[str, str], column: _JsonColumn) -> str:
    assert stream.topic
    # Only the key is NOT NULL: a column is absent from records older than itself, and may be omitted.
    columns = [f"{column.name(c.name)} {column.type(c.type)}" for c in published(stream.columns)]
    if stream.key and stream.partitioning and any(path[1:] for path in stream.partitioning.columns):
        raise UsageError(
            f"kafka.partition_by puts a field of a struct in the key of {stream.name}, and a primary key in Flink "
            "takes only columns. Partition it by a column, or declare that table by hand."
        )
    if stream.key:
        columns.append(f"PRIMARY KEY ({', '.join(map(column.name, stream.record_key))}) NOT ENFORCED")
    chosen = {"connector": options["connector"], "topic": stream.topic.name, **options}
    pairs = [f"{_text(key)} = {_text(value)}" for key, value in chosen.items()]
    body, settings = (",\n  ".join(lines) for lines in (columns, pairs))
    return f"CREATE TABLE {_name(name)} (\n  {body}\n) WITH (\n  {settings}\n);"


def _type(tokens: list[str]) -> str:
    """Takes one type off the end of `tokens`."""
    word, *arguments = re.findall(r"-?\w+", tokens.pop())
    if not tokens or tokens[-1] != "<":
        return _scalar_type(word, arguments)
    tokens.pop()
    if word == "struct":
        declared = _struct_type(tokens)
    elif word == "map":
        declared = _map_type(tokens)
    else:
        declared = f"ARRAY<{_type(tokens)}>"
        if word == "vector":
            tokens.pop()  # Its length, which Flink's arrays do not have.
    tokens.pop()  # The closing bracket.
    return declared


def _struct_type(tokens: list[str]) -> str:
    fields: list[str] = []
    while tokens[-1] != ">":
        name = _name(json.loads(tokens.pop()))
        fields.append(f"{name} {_type(tokens)}")
    return f"ROW<{', '.join(fields)}>" if fields else "STRING"


def _map_type(tokens: list[str]) -> str:
    """A map with text keys is a JSON object, and any other an array of entries."""
    has_text_keys = tokens[-1] == "string"
    key = _type(tokens)
    value = _type(tokens)
    if has_text_keys:
        return f"MAP<STRING, {value}>"
    return f"ARRAY<ROW<`key` {key}, `value` {value}>>"


def _scalar_type(word: str, arguments: list[str]) -> str:
    match word, arguments:
        case "timestamp", [unit, *zone]:
            return f"TIMESTAMP{'_LTZ' if zone else ''}({_DIGITS[unit]})"
        case "time", ["s"]:
            return "TIME(0)"
        case "duration", _:
            return "BIGINT"
        case "decimal", [precision, scale] if 0 <= int(scale) <= int(precision) <= _WIDEST_DECIMAL:
            return f"DECIMAL({precision}, {scale})"
        case _:  # Text holds what Flink's own types would round: finer times and wider decimals.
            return _SCALARS.get(word, "STRING")


def _registry(format: str, registry: Mapping[str, str]) -> dict[str, str]:
    """The options of Flink's registry client. The connector's credentials are never copied into them."""
    options = {"url": registry.get("url", "<REGISTRY URL>")}
    if "basic.auth.user.info" in registry:
        options |= {
            "basic-auth.credentials-source": "USER_INFO",
            "basic-auth.user-info": "<USERNAME>:<PASSWORD>",
        }
    if "ssl.ca.location" in registry:
        options |= {
            "properties.schema.registry.ssl.truststore.type": "PEM",
            "ssl.truststore.location": registry["ssl.ca.location"],
        }
    return {f"{c}.{key}": value for c in _REGISTRY_CLIENTS.get(format, ()) for key, value in options.items()}


def _connection(kafka: KafkaSettings) -> dict[str, str]:
    """The Java client's connection properties. The connector's credentials are never copied into them."""
    client = kafka.client
    properties = {"bootstrap.servers": kafka.brokers, "isolation.level": "read_committed"}
    protocol = client.get("security.protocol", "plaintext").upper()
    if protocol != "PLAINTEXT":
        properties["security.protocol"] = protocol
    if protocol.startswith("SASL"):
        mechanism = (client.get("sasl.mechanism") or client.get("sasl.mechanisms") or "GSSAPI").upper()
        properties["sasl.mechanism"] = mechanism
        module = _LOGIN_MODULES.get(mechanism.partition("-")[0])
        login = f'{_SECURITY}.{module} required username="<USERNAME>" password="<PASSWORD>";'
        properties["sasl.jaas.config"] = login if module else "<JAAS CONFIG>"
    if protocol.endswith("SSL") and client.get("ssl.ca.location", "probe") != "probe":
        properties |= {"ssl.truststore.type": "PEM", "ssl.truststore.location": client["ssl.ca.location"]}
    return {f"properties.{key}": value for key, value in properties.items()}


def _name(name: str) -> str:
    if not name.strip() or re.search(r"[\x00-\x1f\x7f]", name):
        raise UsageError(
            f"Flink SQL cannot represent the name {name!r}. Rename it, or leave it out with "
            "select.exclude_properties or select.exclude_types."
        )
    return "`" + name.replace("`", "``") + "`"


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
