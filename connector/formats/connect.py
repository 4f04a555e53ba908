"""Connect JSON: key and value in Kafka Connect's `schema` and `payload` wrapper."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.emit import Emit
from ...feed.sort.keys import as_written
from ...feed.text import TEXT, Part, concat, escape, scalar
from .connect_schemas import (
    DEFAULT_MAPPING,
    INT64,
    SOURCE,
    STRING,
    TRANSACTION,
    TypeMapping,
    clock_counts,
    fields,
    namespace,
    row,
    struct,
)
from .format import Record, SourceInfo, WithSchema
from .images import ImageFinder
from .json_encoder import JsonEncoder, encode_base64, twos_complement
from .json_images import WrappedEnvelopes
from .json_serializer import Json


class ConnectJsonEncoder(JsonEncoder):
    """Values as Connect's schemas describe them."""

    def __init__(self, mapping: TypeMapping = DEFAULT_MAPPING) -> None:
        self._mapping = mapping

    def present(self, values: pa.Array) -> list[Part]:
        return self.struct(values) if self._mapping.is_json_list(values.type) else super().present(values)

    def integer(self, values: pa.Array) -> list[Part]:
        return self.decimal(values) if pa.types.is_uint64(values.type) else super().integer(values)

    def decimal(self, values: pa.Array) -> list[Part]:
        return ['"', encode_base64(twos_complement(values)), '"']

    def date(self, values: pa.Array) -> list[Part]:
        return [values.view(pa.int32()).cast(TEXT)]

    def timestamp(self, values: pa.Array) -> list[Part]:
        return [clock_counts(values).cast(TEXT)]

    time = timestamp

    def struct(self, values: pa.Array) -> list[Part]:
        return ['"', escape(JsonEncoder().text(values)), '"']

    map = struct


_KEY_ENCODER = ConnectJsonEncoder()


class ConnectJson(Json):
    def __init__(self, mapping: TypeMapping) -> None:
        self._mapping, self._encoder = mapping, ConnectJsonEncoder(mapping)

    def keys(self, keys: pa.Table, topic: str) -> pa.Array:
        start = _up_to_payload(
            keys,
            lambda required: struct(f"{namespace(topic)}.Key", row(keys.schema, required), optional=False),
        )
        return concat([start, *_KEY_ENCODER.fields(keys.column_names, keys.columns), "}"], keys.num_rows)

    def images(self, emit: Emit, topic: str) -> list[Part]:
        name, images = (
            namespace(topic),
            [rows.schema for rows in (emit.before, emit.after) if rows is not None],
        )

        def schema(required: Sequence[str]) -> Record:
            # Each image has the columns of its own version; one that is absent has the other's.
            before, after = (
                struct(f"{name}.Value", row(images[at], required, self._mapping)) for at in (0, -1)
            )
            parts = {"before": before, "after": after, "source": SOURCE, "op": STRING, "ts_ms": INT64}
            return struct(f"{name}.Envelope", fields(parts | {"transaction": TRANSACTION}), optional=False)

        return [_up_to_payload(emit.keys, schema), *super().images(emit, topic)]

    def ending(self, ops: NDArray[np.int8], info: SourceInfo, source: Record) -> list[Part]:
        return [*super().ending(ops, info, source), "}"]

    def image_finder(self, topic: str) -> ImageFinder:
        return WrappedEnvelopes()

    def parse(self, value: bytes, topic: str) -> Record:
        wrapper = orjson.loads(value)
        return WithSchema(wrapper["payload"], wrapper["schema"])

    def parse_key(self, key: bytes, topic: str) -> object:
        found = orjson.loads(key)
        return (
            found["payload"] if isinstance(found, dict) and found.keys() == {"schema", "payload"} else found
        )

    def dump_envelope(self, envelope: Record, topic: str, before: Record, after: Record) -> bytes:
        assert isinstance(before, WithSchema) and isinstance(after, WithSchema)
        old = before.schema["fields"][1] | {"field": "before"}
        schema = after.schema | {"fields": [old, *after.schema["fields"][1:]]}
        return orjson.dumps({"schema": schema, "payload": envelope})


def _up_to_payload(keys: pa.Table, schema: Callable[[Sequence[str]], Record]) -> Part:
    """The start of each record. `schema` takes the names of the required columns.

    Connect refuses null in a required field, so the key columns are optional in a row where one is null. The choice
    is made for each row, because the schema is part of a key's bytes.
    """

    def start(required: Sequence[str]) -> str:
        return f'{{"schema":{orjson.dumps(schema(required)).decode()},"payload":'

    nulls = [part.is_null() for part in map(as_written, keys.columns) if part.null_count]
    if not nulls:
        return start(keys.column_names)
    return pc.if_else(reduce(pc.or_, nulls), scalar(start(())), scalar(start(keys.column_names)))
