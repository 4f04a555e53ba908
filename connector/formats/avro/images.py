"""Finds the after image in a stored Avro envelope."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import fastavro
import numpy as np
from numpy.typing import NDArray

from ..format import Record
from ..images import Found, ImageFinder, Matrix, ValuePattern
from . import schemas
from .encoder import NULL, PRESENT, long, string

_HEADER_BYTES = 5
_LONG = rb"([\x80-\xff]{0,8}[\x00-\x7f])"
# `seq`, `op` and `ts_ms`. The transaction's id follows, and then its two counts.
_SEQ_TO_TIME = re.compile(rb"%b\x02\x02[cur]\x02%b" % (_LONG, _LONG))
_COUNTS = re.compile(rb"\x02%b\x02%b" % (_LONG, _LONG))


class _Schema:
    """Reads the parts of one registered envelope."""

    def __init__(self, envelope: Record) -> None:
        plain = schemas.without_logical_types(envelope)
        self.whole = fastavro.parse_schema(plain)
        self.before = fastavro.parse_schema(plain | {"fields": plain["fields"][:1]})
        self.source = fastavro.parse_schema(plain["fields"][2]["type"])


class AvroEnvelopes(ImageFinder):
    """The events of one commit end alike but for their counts, so only the first of them is parsed."""

    def __init__(self, schema_of: Callable[[bytes], Record]) -> None:
        """`schema_of` takes a value's header, and raises `ValueError` unless it is an envelope's of this topic."""
        self._schema_of = schema_of
        self._schemas: dict[bytes, _Schema] = {}
        # Of the last value that was parsed: its header, its `source` up to `seq`, and its transaction up to the counts.
        self._header = self._source = self._transaction = b""

    def find(self, value: bytes) -> Found | None:
        """The image is given as the start of an envelope that has no before image."""
        try:
            ending = self._known_ending(value) or self._new_ending(value)
            if ending is None:
                return None
            end, seq = ending
            if value.startswith(NULL, _HEADER_BYTES):
                return value[:end], seq
            _, start = _read(value, self._schemas[self._header].before)
        except ValueError:
            return None
        return self._header + NULL + value[start:end], seq

    def pattern(self, value: bytes) -> ValuePattern | None:
        found = value.startswith(NULL, _HEADER_BYTES) and self.find(value)
        if not found:
            return None
        ending = value[len(found[0]) :]
        numbers = _SEQ_TO_TIME.match(ending, len(self._source))
        counts = numbers and _COUNTS.match(ending, numbers.end() + len(self._transaction))
        assert numbers and counts
        lowest, highest = bytearray(ending), bytearray(ending)
        for start, end in (numbers.span(1), numbers.span(2), counts.span(1), counts.span(2)):
            lowest[start:end] = b"\x00".rjust(end - start, b"\x80")
            highest[start:end] = b"\x7f".rjust(end - start, b"\xff")
        seqs_of = partial(_numbers, slice(*numbers.span(1)))
        return ValuePattern(self._header + NULL, 0, bytes(lowest), bytes(highest), seqs_of)

    def _known_ending(self, value: bytes) -> tuple[int, int] | None:
        """Where the after image ends, and `seq`."""
        if value[:_HEADER_BYTES] != self._header:
            return None
        end = value.rfind(self._source)
        numbers = _SEQ_TO_TIME.match(value, end + len(self._source))
        if end < 0 or not numbers or not value.startswith(self._transaction, numbers.end()):
            return None
        if not _COUNTS.fullmatch(value, numbers.end() + len(self._transaction)):
            return None
        seq = _number(numbers[1])
        return (end, seq) if seq > 0 else None

    def _new_ending(self, value: bytes) -> tuple[int, int] | None:
        header = value[:_HEADER_BYTES]
        if header not in self._schemas:
            self._schemas[header] = _Schema(self._schema_of(header))
        schema = self._schemas[header]
        envelope, _ = _read(value, schema.whole)
        source, transaction = envelope["source"], envelope["transaction"]
        if not (source and transaction) or source["omitted"] or transaction["id"] is None:
            return None
        fastavro.schemaless_writer(written := io.BytesIO(), schema.source, source | {"seq": 0})
        self._header, self._source = header, written.getvalue().removesuffix(long(0))
        self._transaction = PRESENT + PRESENT + string(transaction["id"])
        return self._known_ending(value)


def _read(value: bytes, schema: Any) -> tuple[Any, int]:
    """The datum that follows the header, and where it ends."""
    stream = io.BytesIO(value)
    stream.seek(_HEADER_BYTES)
    try:
        return fastavro.schemaless_reader(stream, schema, None), stream.tell()
    except Exception as error:  # Bytes that are not of this schema can fail in any way.
        raise ValueError("the record does not match its schema") from error


def _number(encoded: bytes) -> int:
    """The inverse of `long`."""
    zigzag = 0
    for byte in reversed(encoded):
        zigzag = zigzag << 7 | byte & 0x7F
    return (zigzag >> 1) ^ -(zigzag & 1)


def _numbers(place: slice, rows: Matrix) -> NDArray[np.int64]:
    """`_number` of the same bytes of each row."""
    groups = rows[:, place].astype(np.int64) & 0x7F
    zigzag = groups @ 128 ** np.arange(groups.shape[1])
    return (zigzag >> 1) ^ -(zigzag & 1)
