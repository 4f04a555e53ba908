"""Writes records as Avro in Confluent's framing: a zero byte, the schema's id in four bytes, and the datum.

Batches are written by columns. fastavro reads single records back, and writes those that are published again.
"""

from __future__ import annotations

import base64
import io
import marshal
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import fastavro
import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from ....feed.emit import Emit
from ....feed.sort.keys import as_written
from ....store.errors import Halt, Reason
from ....store.remedies import RESET, Advice
from ..connect_schemas import SOURCE, TypeMapping
from ..debezium import OPS
from ..events import BYTES
from ..format import Record, Serializer, SourceInfo, WithSchema
from ..images import ImageFinder
from . import schemas
from .encoder import NULL, PRESENT, AvroEncoder, Part, counting, join, long, string, where
from .images import AvroEnvelopes
from .registry import Registry

_HEADER_BYTES = 5
_OPS = [PRESENT + string(op) for op in OPS]
_KEY_ENCODER = AvroEncoder()


class _Codec:
    """One registered schema, for single records."""

    def __init__(self, id: int, schema: Record) -> None:
        self.id, self.schema, self.header = id, schema, b"\0" + id.to_bytes(4, "big")
        self.name = ".".join(filter(None, (schema.get("namespace"), schema.get("name"))))
        self.is_envelope = self.name.endswith(".Envelope")

    @cached_property
    def fields(self) -> list[Record]:
        """Those of the row, or in an envelope of the after image."""
        return schemas.after_fields(self.schema) if self.is_envelope else self.schema["fields"]

    @cached_property
    def columns(self) -> list[str]:
        return [field.get(schemas.ORIGINAL_NAME, field["name"]) for field in self.fields]

    @cached_property
    def _parsed(self) -> Any:
        return fastavro.parse_schema(schemas.without_logical_types(self.schema))

    def read(self, data: bytes) -> Any:
        body = io.BytesIO(data[_HEADER_BYTES:])
        try:
            datum = fastavro.schemaless_reader(body, self._parsed, None)
        except Exception as error:  # Bytes that are not of this schema can fail in any way.
            raise ValueError("the record does not match its schema") from error
        if body.read(1):
            raise ValueError("the record is longer than its schema says")
        return datum

    def write(self, datum: Record) -> bytes:
        fastavro.schemaless_writer(body := io.BytesIO(), self._parsed, datum)
        return self.header + body.getvalue()

    def by_column(self, row: Record) -> Record:
        return dict(zip(self.columns, row.values(), strict=True))


class Avro(Serializer):
    def __init__(self, registry: Registry, mapping: TypeMapping) -> None:
        self._registry, self._mapping = registry, mapping
        self._encoder = AvroEncoder(mapping)
        self._by_id: dict[int, _Codec] = {}
        self._by_columns: dict[Hashable, _Codec] = {}
        self._keys: dict[str, _Codec] = {}  # By topic.

    def check(self) -> str:
        self._registry.check()
        return self._registry.url

    def pin_key_schema(self, topic: str, pinned: int | None, keys: pa.Schema | None = None) -> int | None:
        if pinned is not None and topic not in self._keys:
            codec = self._codec(pinned)
            if codec is None or codec.name != schemas.full_name(topic, "Key"):
                raise Halt(
                    Reason.SETTINGS,
                    f"The keys in {topic} hold the schema id {pinned}, and the Schema Registry at {self._registry.url} "
                    f"has {'another schema' if codec else 'no schema'} of that id. Keys with a new id would not replace "
                    "them.",
                    Advice(
                        "Set schema_registry.url back, or restore the registry with its ids. If it is lost, run ",
                        RESET,
                        ", which deletes the old keys and publishes every row again.",
                        without_kafka="Set schema_registry.url back, or restore the registry with its ids.",
                    ),
                )
            self._keys[topic] = codec
        codec = self._keys.get(topic) if keys is None else self._key_codec(topic, keys)
        return codec.id if codec else None

    def keys(self, keys: pa.Table, topic: str) -> pa.Array:
        columns = [as_written(column) for column in keys.columns]
        if schemas.has_optional_parts(keys.schema):
            parts = _KEY_ENCODER.fields(columns)
        elif columns[0].null_count:
            raise ValueError("its key is null")
        else:
            parts = _KEY_ENCODER.required(columns[0])
        return join([self._key_codec(topic, keys.schema).header, *parts], keys.num_rows)

    def rows(self, rows: pa.Table, topic: str) -> pa.Array:
        codec = self._value_codec(
            topic, _shape(rows.schema), lambda: schemas.row_schema(topic, self._fields(rows.schema))
        )
        return join([codec.header, *self._encoder.fields(rows.columns)], rows.num_rows)

    def join(self, parts: Sequence[Part], rows: int) -> pa.Array:
        return join(parts, rows)

    def images(self, emit: Emit, topic: str) -> list[Part]:
        images = [image.schema for image in (emit.before, emit.after) if image is not None]
        codec = self._value_codec(
            topic,
            (_shape(images[0]), _shape(images[-1])),
            lambda: schemas.envelope_schema(topic, self._fields(images[0]), self._fields(images[-1])),
        )
        return [
            codec.header,
            *([NULL] if emit.before is None else where(emit.has_before, self._before(emit.before, codec))),
            *(
                [NULL]
                if emit.after is None
                else where(emit.has_after, self._encoder.fields(emit.after.columns))
            ),
        ]

    def ending(self, ops: NDArray[np.int8], info: SourceInfo, source: Record) -> list[Part]:
        rows = len(ops)
        return [
            # `seq` is the last field of `source`.
            b"".join([PRESENT, *(_optional(source.get(f["field"])) for f in SOURCE["fields"][:-1]), PRESENT]),
            counting(info.seq, rows),
            _OPS[ops[0]] if (ops == ops[0]).all() else pa.array(_OPS, BYTES).take(ops),
            _optional(info.now_ms) + PRESENT + _optional(info.transaction) + PRESENT,
            counting(info.total_order, rows),
            PRESENT,
            counting(info.collection_order, rows),
        ]

    def _before(self, rows: pa.Table, envelope: _Codec) -> list[Part]:
        """Where the images share a record, a column that the commit has added is null."""
        names = rows.column_names
        if names == envelope.columns or not isinstance(envelope.schema["fields"][1]["type"][1], str):
            return self._encoder.fields(rows.columns)
        return self._encoder.fields(rows[n] if n in names else pa.nulls(len(rows)) for n in envelope.columns)

    def after_images(self, emit: Emit, topic: str) -> pa.Array:
        """With the schema's id, without which the bytes have no meaning."""
        return join(self.images(emit, topic), len(emit))

    def image_finder(self, topic: str) -> ImageFinder:
        return AvroEnvelopes(lambda header: self._codec_of(header, topic, "Envelope").schema)

    def parse(self, value: bytes, topic: str) -> Record:
        codec = self._codec_of(value, topic, "Envelope", "Value")
        datum = codec.read(value)
        if not codec.is_envelope:
            return WithSchema(codec.by_column(datum), codec)
        return WithSchema(datum | {"after": datum["after"] and codec.by_column(datum["after"])}, codec)

    def parse_key(self, key: bytes, topic: str) -> object:
        codec = self._codec_of(key, topic, "Key")
        parts = codec.by_column(codec.read(key))
        return {n: base64.b64encode(p).decode() if isinstance(p, bytes) else p for n, p in parts.items()}

    def key_has(self, key: bytes, topic: str, column: str) -> bool:
        try:
            return column in self._codec_of(key, topic, "Key").columns
        except ValueError:
            return False

    def show_key(self, key: bytes, topic: str) -> str:
        try:
            return orjson.dumps(self.parse_key(key, topic)).decode()
        except ValueError:
            return key.decode(errors="replace")

    def dump_row(self, row: Record, topic: str) -> bytes:
        return _codec_in(row).write(_by_field(row))

    def dump_envelope(self, envelope: Record, topic: str, before: Record, after: Record) -> bytes:
        old, new = _codec_in(before), _codec_in(after)
        codec = self._value_codec(
            topic, (old.id, new.id), lambda: schemas.envelope_schema(topic, old.fields, new.fields)
        )
        images = {
            side: _by_field(envelope[side]) for side in ("before", "after") if envelope[side] is not None
        }
        source = envelope["source"]  # fastavro would take a tuple for the name of a branch and its value.
        omitted = {"omitted": list(source["omitted"])} if "omitted" in source else {}
        return codec.write(envelope | images | {"source": source | omitted})

    def mark_last(self, value: bytes, topic: str) -> bytes:
        codec = self._codec_of(value, topic, "Envelope")
        datum = codec.read(value)
        datum["source"]["snapshot"] = "last"
        return codec.write(datum)

    def comparable(self, value: object) -> bytes:
        # JSON has no bytes, and takes NaN for null. Version 2 is the last that ignores which objects are shared.
        return marshal.dumps(value, 2)  # pyright: ignore[reportArgumentType]

    def size(self, column: pa.Array) -> int:
        return join(self._encoder.optional(column), len(column)).nbytes

    def _fields(self, columns: pa.Schema) -> list[Record]:
        return schemas.value_fields(columns, self._mapping)

    def _key_codec(self, topic: str, columns: pa.Schema) -> _Codec:
        """The pinned one while the key's columns are the same, even if the registry would now give another id."""
        name = "key", topic, _shape(columns)
        if name not in self._by_columns:
            schema, pinned = schemas.key_schema(topic, columns), self._keys.get(topic)
            is_same = pinned and pinned.fields == schema["fields"]
            self._by_columns[name] = (
                pinned if pinned and is_same else self._registered(f"{topic}-key", schema)
            )
        self._keys[topic] = self._by_columns[name]
        return self._keys[topic]

    def _value_codec(self, topic: str, columns: Hashable, schema: Callable[[], Record]) -> _Codec:
        name = "value", topic, columns
        if name not in self._by_columns:
            self._by_columns[name] = self._registered(f"{topic}-value", schema())
        return self._by_columns[name]

    def _registered(self, subject: str, schema: Record) -> _Codec:
        id = self._registry.id_of(subject, schema)
        return self._by_id.setdefault(id, _Codec(id, schema))

    def _codec(self, id: int) -> _Codec | None:
        if id not in self._by_id and (schema := self._registry.schema(id)):
            self._by_id[id] = _Codec(id, schema)
        return self._by_id.get(id)

    def _codec_of(self, data: bytes, topic: str, *records: str) -> _Codec:
        """Raises `ValueError` unless the data has the header of one of these records of the topic."""
        framed = len(data) >= _HEADER_BYTES and data[0] == 0
        codec = self._codec(int.from_bytes(data[1:_HEADER_BYTES], "big")) if framed else None
        if codec is None or codec.name not in [schemas.full_name(topic, record) for record in records]:
            raise ValueError("the record has no schema of this topic")
        return codec


def _shape(columns: pa.Schema) -> Hashable:
    return *columns.names, *columns.types


def _codec_in(record: Record) -> _Codec:
    assert isinstance(record, WithSchema)
    return record.schema


def _by_field(row: Record) -> Record:
    return {schemas.field_name(column): value for column, value in row.items()}


def _optional(value: str | int | tuple[str, ...] | None) -> bytes:
    if value is None:
        return NULL
    if isinstance(value, tuple):
        return b"".join([PRESENT, long(len(value)), *map(_optional, value), long(0)])
    return PRESENT + (string(value) if isinstance(value, str) else long(value))
