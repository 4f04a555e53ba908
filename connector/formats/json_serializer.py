"""Writes records as JSON without a schema."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from ...feed.emit import Emit
from ...feed.text import Part, concat
from .debezium import OPS
from .format import Record, Serializer, SourceInfo, by_op, counting, where
from .images import ImageFinder
from .json_encoder import JsonEncoder, literal
from .json_images import JsonEnvelopes

_IN_SNAPSHOT, _LAST = b',"snapshot":"true"', b',"snapshot":"last"'


class Json(Serializer):
    _encoder = JsonEncoder()

    def keys(self, keys: pa.Table, topic: str) -> pa.Array:
        return self.rows(keys, topic)

    def rows(self, rows: pa.Table, topic: str) -> pa.Array:
        return concat(self._encoder.fields(rows.column_names, rows.columns), rows.num_rows)

    def join(self, parts: Sequence[Part], rows: int) -> pa.Array:
        return concat(parts, rows)

    def images(self, emit: Emit, topic: str) -> list[Part]:
        before, after = self._image(emit.before, emit.has_before), self._image(emit.after, emit.has_after)
        return ['{"before":', *before, ',"after":', *after]

    def ending(self, ops: NDArray[np.int8], info: SourceInfo, source: Record) -> list[Part]:
        rows = len(ops)
        return [
            f',"source":{orjson.dumps(source).decode()[:-1]},"seq":',
            counting(info.seq, rows),
            '},"op":"',
            by_op(ops, OPS),
            f'","ts_ms":{info.now_ms},"transaction":{{"id":{literal(info.transaction)},"total_order":',
            counting(info.total_order, rows),
            ',"data_collection_order":',
            counting(info.collection_order, rows),
            "}}",
        ]

    def _image(self, rows: pa.Table | None, present: NDArray[np.bool_]) -> Sequence[Part]:
        if rows is None:
            return ["null"]
        return where(present, self._encoder.fields(rows.column_names, rows.columns), "null")

    def after_images(self, emit: Emit, topic: str) -> pa.Array:
        assert emit.after is not None
        return self.rows(emit.after, topic)

    def image_finder(self, topic: str) -> ImageFinder:
        return JsonEnvelopes()

    def parse(self, value: bytes, topic: str) -> Record:
        return orjson.loads(value)

    def parse_key(self, key: bytes, topic: str) -> object:
        return orjson.loads(key)

    def key_has(self, key: bytes, topic: str, column: str) -> bool:
        return f'"{column}"'.encode() in key

    def show_key(self, key: bytes, topic: str) -> str:
        return key.decode(errors="replace")

    def dump_row(self, row: Record, topic: str) -> bytes:
        return orjson.dumps(row)

    def dump_envelope(self, envelope: Record, topic: str, before: Record, after: Record) -> bytes:
        return orjson.dumps(envelope)

    def mark_last(self, value: bytes, topic: str) -> bytes:
        # `source` follows the images, and inside its own strings a quotation mark is escaped.
        head, found, tail = value.rpartition(_IN_SNAPSHOT)
        return head + _LAST + tail if found else value

    def comparable(self, value: object) -> bytes:
        return orjson.dumps(value)

    def size(self, column: pa.Array) -> int:
        return self._encoder.text(column).nbytes
