"""Dead letters: the records that report a row that cannot be published. They hold its key, and no other value."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import orjson
import pyarrow as pa

from ...feed.sort.keys import HIDDEN_KEY, shorten
from .format import Record, SourceInfo
from .json_encoder import JsonEncoder

TOPIC = "dead-letter"


class Cause(StrEnum):
    """A dead letter's `reason`."""

    NULL_KEY = "null_key"
    OVERSIZED = "oversized"
    UNENCODABLE = "unencodable"


@dataclass(frozen=True)
class BadRow:
    """`id` is a digest of the values that would have been published, by which a row and its letter are matched."""

    id: str
    cause: Cause
    message: str
    key: dict[str, Any]
    row_address: int | None

    @classmethod
    def of(cls, keys: pa.Table, image: pa.Table, cause: Cause, message: str, address: int | None) -> "BadRow":
        """The tables hold one row. Names and nulls are not in the digest, so renaming or adding a column keeps it."""
        values = b",".join(_json(column) for column in image.columns if not column.null_count)
        key = {name: orjson.loads(_json(keys[name])) for name in keys.column_names}
        key = {name: shorten(part) if isinstance(part, str) else part for name, part in key.items()}
        return cls(hashlib.sha256(values).hexdigest()[:32], cause, message, key, address)

    def record(self, source: SourceInfo) -> tuple[Record, Record]:
        """The dead letter's key and value."""
        return {"topic": source.topic, **dict(source.key_prefix), "id": self.id}, {
            "reason": self.cause,
            "message": self.message,
            "topic": source.topic,
            "db": source.database,
            "branch": source.branch,
            "schema": source.type.kind,
            "table": source.type.name,
            "commit_id": source.commit.id,
            "key": self.key,
            "row_address": self.row_address,
            "transaction_id": source.transaction,
            "ts_ms": source.now_ms,
        }


def for_log(row: BadRow, source: SourceInfo) -> str:
    """A dead letter's value as JSON. The log gets no value of a table that hides something, not even a key."""
    _, letter = row.record(source)
    return orjson.dumps(letter | {"key": HIDDEN_KEY} if source.hide_key else letter).decode()


def _json(column: pa.ChunkedArray) -> bytes:
    return JsonEncoder().text(column.combine_chunks()).view(pa.large_binary())[0].as_py()
