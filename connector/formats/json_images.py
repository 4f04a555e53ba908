"""Finds the after image in a stored JSON value.

Its ends are found by searching for text that a row could hold too. That is safe, since all around them is checked.
"""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import orjson
from numpy.typing import NDArray

from .images import Found, ImageFinder, Matrix, ValuePattern

_NO_BEFORE = b'{"before":null,"after":'
_AFTER = b',"after":{'
_TO_IMAGE = len(_AFTER) - 1
_SOURCE = b',"source":{'
_PAYLOAD = b',"payload":'
_NUMBER = rb"(0|[1-9][0-9]{0,17})"
# What follows the part of `source` that a commit's events share. The first group is `seq`.
_COUNTS = re.compile(
    rb',"seq":([1-9][0-9]{0,17})\},"op":"[cur]","ts_ms":%b,'
    rb'"transaction":\{"id":"(?P<id>[^"]*)","total_order":%b,"data_collection_order":%b\}\}'
    % (_NUMBER, _NUMBER, _NUMBER)
)
_NUMBER_GROUPS = (1, 2, 4, 5)


class JsonEnvelopes(ImageFinder):
    """Debezium's. The events of one commit end alike but for their counts, so only the first ending is parsed."""

    def __init__(self) -> None:
        self._source = _SOURCE  # Of the last ending that was parsed, up to `seq`.
        self._transaction: bytes | None = None

    def find(self, value: bytes) -> Found | None:
        start = len(_NO_BEFORE) if value.startswith(_NO_BEFORE) else _up_to_after_image(value)[0]
        end = value.rfind(_SOURCE)
        if not 0 < start < end:
            return None
        counts = value.startswith(self._source, end) and _COUNTS.fullmatch(value, end + len(self._source))
        if not counts or counts["id"] != self._transaction:
            counts = self._parse_ending(value[end:])
        return (value[start:end], int(counts[1])) if counts else None

    def pattern(self, value: bytes) -> ValuePattern | None:
        ending = value[value.rfind(_SOURCE) :]
        counts = value.startswith(_NO_BEFORE) and self._parse_ending(ending)
        if not counts:
            return None
        lowest, highest = bytearray(ending), bytearray(ending)
        for start, end in map(counts.span, _NUMBER_GROUPS):
            digits = end - start
            lowest[start:end] = b"1".ljust(digits, b"0") if digits > 1 else b"0"
            highest[start:end] = b"9" * digits
        seqs_of = partial(_decimals, slice(*counts.span(1)))
        return ValuePattern(_NO_BEFORE, len(_NO_BEFORE), bytes(lowest), bytes(highest), seqs_of)

    def _parse_ending(self, ending: bytes) -> re.Match[bytes] | None:
        counts = _COUNTS.fullmatch(ending, ending.rfind(b',"seq":'))
        fields = _parsed(b"{" + ending[1:])
        if not counts or list(fields) != ["source", "op", "ts_ms", "transaction"]:
            return None
        if not isinstance(fields["source"], dict) or "omitted" in fields["source"]:
            return None
        self._source, self._transaction = ending[: counts.start()], counts["id"]
        return counts


class WrappedEnvelopes(ImageFinder):
    """Debezium's, in Connect's wrapper. A schema is parsed only if it differs from the last one."""

    def __init__(self) -> None:
        self._envelopes = JsonEnvelopes()
        self._heading = b'{"schema":null' + _PAYLOAD

    def find(self, value: bytes) -> Found | None:
        payload = self._payload(value)
        return self._envelopes.find(payload) if payload else None

    def pattern(self, value: bytes) -> ValuePattern | None:
        payload = self._payload(value)
        inner = self._envelopes.pattern(payload) if payload else None
        if inner is None:
            return None
        head = self._heading + inner.head
        return replace(
            inner, head=head, image_start=len(head), lowest=inner.lowest + b"}", highest=inner.highest + b"}"
        )

    def _payload(self, value: bytes) -> bytes | None:
        if not value.startswith(self._heading):
            heading, found, _ = value.partition(_PAYLOAD)
            if not found or list(_parsed(heading + b"}")) != ["schema"]:
                return None
            self._heading = heading + _PAYLOAD
        return value[len(self._heading) : -1] if value.endswith(b"}") else None


class Changes(ImageFinder):
    """For the `omnigraph` format, in which the after image comes last."""

    def find(self, value: bytes) -> Found | None:
        start, others = _up_to_after_image(value)
        if not others or "omitted" in others or not value.endswith(b"}"):
            return None
        return value[start:-1], 0


def _decimals(place: slice, rows: Matrix) -> NDArray[np.int64]:
    digits = rows[:, place].astype(np.int64) - ord("0")
    return digits @ 10 ** np.arange(digits.shape[1])[::-1]


def _up_to_after_image(value: bytes) -> tuple[int, dict[str, object]]:
    """Where the after image starts, or -1, and the fields before it. A column can be called `after`, so parsing decides."""
    at = value.find(_AFTER)
    while at > 0:
        if fields := _parsed(value[:at] + b"}"):
            return at + _TO_IMAGE, fields
        at = value.find(_AFTER, at + 1)
    return -1, {}


def _parsed(text: bytes) -> dict[str, object]:
    """The fields of a text that ends with a brace. There are none if it is not JSON."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return {}
