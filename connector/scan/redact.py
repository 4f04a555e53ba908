"""Replaces values that must not be published: by a constant, a keyed hash, or a blob's digest.

A null stays null, and masks and hashes keep the column's type.
"""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.structs import Path, change_entries, change_field, without_fields
from ...store.model import BLOB
from ..formats.json_encoder import is_bytes, is_sequence, is_text
from ..state.checkpoint import Redaction

MASK_TEXT = "****"
_types = pa.types
_SECONDS_IN_200_YEARS = 200 * 365 * 86_400
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def redact(rows: pa.Table | None, redactions: Mapping[Path, Redaction], hash_key: bytes) -> pa.Table | None:
    if rows is None:
        return None
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    # A field's own redaction is stricter than its struct's, so it comes last.
    for (name, *inside), how in sorted(redactions.items(), key=lambda item: len(item[0])):
        if name not in columns:
            continue
        values, change = columns[name].combine_chunks(), partial(_redacted, redaction=how, hash_key=hash_key)
        if inside and how is Redaction.EXCLUDE:
            values = without_fields(values, [tuple(inside)])
        else:
            values = change_field(values, tuple(inside), change) if inside else change(values)
        columns[name] = pa.chunked_array([values])
    return pa.table(columns)


@dataclass(frozen=True, repr=False)
class Redactor:
    """`redact` as a value that can be compared."""

    redactions: Mapping[Path, Redaction]
    hash_key: bytes

    @classmethod
    def of(cls, redactions: Mapping[Path, Redaction], hash_key: bytes) -> Redactor | None:
        """None if it would change nothing, as an excluded column is never read."""
        applied = {path: how for path, how in redactions.items() if path[1:] or how is not Redaction.EXCLUDE}
        return cls(applied, hash_key) if applied else None

    def __call__(self, rows: pa.Table) -> pa.Table:
        return redact(rows, self.redactions, self.hash_key)


def _redacted(values: pa.Array, redaction: Redaction, hash_key: bytes) -> pa.Array:
    match redaction:
        case Redaction.MASK | Redaction.EXCLUDE:
            constants = pa.array([_constant(values.type)], values.type)
            return constants.take(pa.array(np.zeros(len(values), np.int32), mask=_nulls(values)))
        case Redaction.HASH:
            return _hashed(values, hash_key)
        case Redaction.REFERENCE:
            return _referenced(values)
        case _:
            assert_never(redaction)


def _nulls(values: pa.Array) -> Any:
    return values.is_null().to_numpy(zero_copy_only=False)


def _constant(type: pa.DataType) -> Any:
    if is_text(type):
        return MASK_TEXT
    if type == BLOB:
        return {"data": b""}
    if is_bytes(type):
        return bytes(type.byte_width if _types.is_fixed_size_binary(type) else 0)
    if _types.is_fixed_size_list(type):
        return [_constant(type.value_type)] * type.list_size
    if is_sequence(type) or _types.is_map(type):
        return []
    if _types.is_struct(type):
        return {field.name: _constant(field.type) for field in type}
    return _zero(type)


def _zero(type: pa.DataType) -> Any:
    if _types.is_null(type):
        return None
    if _types.is_boolean(type):
        return False
    if _types.is_float16(type):
        return np.float16(0)
    return 0.0 if _types.is_floating(type) else 0


def _hashed(values: pa.Array, key: bytes) -> pa.Array:
    """HMAC-SHA-256 of each value, cut to fit the type. Lists, maps and structs are hashed item by item."""
    type, nulls = values.type, values.is_null()
    if values.null_count == len(values):
        return values
    if type == BLOB:
        data, uri = pc.struct_field(values, "data"), pc.struct_field(values, "uri")
        return _blobs(
            _hashed(pc.coalesce(data, uri.cast(data.type)), key), pa.nulls(len(values), uri.type), nulls
        )
    if _types.is_struct(type):
        return pa.StructArray.from_arrays(
            [_hashed(f, key) for f in values.flatten()], fields=list(type), mask=nulls
        )
    if _types.is_map(type):
        return change_entries(values, partial(_hashed, key=key))
    if is_sequence(type):
        lists = values.cast(pa.large_list(type.value_field))
        offsets = np.append(0, np.cumsum(lists.value_lengths().fill_null(0).to_numpy()))
        hashed = pa.LargeListArray.from_arrays(offsets, _hashed(lists.flatten(), key), lists.type, mask=nulls)
        return hashed.cast(type)
    return _hashed_scalars(values, key)


def _hashed_scalars(values: pa.Array, key: bytes) -> pa.Array:
    type = values.type
    if _types.is_temporal(type):
        values = values.view(pa.int32() if type.bit_width == 32 else pa.int64())
    digests = [_digest(value, key) for value in values.to_pylist()]
    if is_text(type):
        return pa.array([digest and digest.hex() for digest in digests], type)
    if is_bytes(type):
        return _as_bytes(digests, type)
    return _as_numbers(digests, values.type, _span(type)).view(type)


def _digest(value: object, key: bytes) -> bytes | None:
    if value is None:
        return None
    return hmac.digest(key, value if isinstance(value, bytes) else str(value).encode(), "sha256")


def _as_bytes(digests: list[bytes | None], type: pa.DataType) -> pa.Array:
    width = type.byte_width if _types.is_fixed_size_binary(type) else 32
    return pa.array([digest and (digest * (width // 32 + 1))[:width] for digest in digests], type)


def _as_numbers(digests: list[bytes | None], type: pa.DataType, span: int) -> pa.Array:
    numbers = pa.array([digest and int.from_bytes(digest[:8]) % span for digest in digests], pa.int64())
    if not _types.is_decimal(type):
        return numbers.cast(type)
    whole = numbers.cast(pa.decimal256(19, 0)).cast(pa.decimal256(type.precision, 0))
    return whole.view(pa.decimal256(type.precision, type.scale)).cast(type)


def _span(type: pa.DataType) -> int:
    """How many whole numbers from 0 up the type holds exactly, and every consumer can read."""
    if _types.is_boolean(type):
        return 2
    if _types.is_floating(type):
        return 1 << {16: 11, 32: 24, 64: 53}[type.bit_width]
    if _types.is_date(type):
        return _SECONDS_IN_200_YEARS // 86_400
    if _types.is_time(type):
        return 86_400 * _PER_SECOND[type.unit]
    if _types.is_timestamp(type) or _types.is_duration(type):
        return _SECONDS_IN_200_YEARS * _PER_SECOND[type.unit]
    return 10 ** min(type.precision, 18) if _types.is_decimal(type) else 1 << (type.bit_width - 1)


def _referenced(blobs: pa.Array) -> pa.Array:
    """Replaces a managed blob's bytes with a reference, shaped like an external blob: its digest and its size."""
    data = pc.struct_field(blobs, "data")
    buffers = (value.as_buffer() for value in data)
    named = [None if b is None else f"sha256:{hashlib.sha256(b).hexdigest()};size={b.size}" for b in buffers]
    uri = pc.coalesce(pa.array(named, pa.string()), pc.struct_field(blobs, "uri"))
    ranges = [pc.struct_field(blobs, name) for name in ("offset", "length")]
    return pa.StructArray.from_arrays(
        [pa.nulls(len(blobs), data.type), uri, *ranges], fields=list(BLOB), mask=blobs.is_null()
    )


def _blobs(data: pa.Array, uri: pa.Array, nulls: pa.Array) -> pa.Array:
    no_range = pa.nulls(len(data), pa.uint64())
    return pa.StructArray.from_arrays([data, uri, no_range, no_range], fields=list(BLOB), mask=nulls)
