"""Finds the after image in a stored JSON value, without parsing that image.

Everything before and after the image is checked. So if the bytes that are found equal a row's image, the value is valid
JSON and holds that row, even though the image's ends were found by searching for text that a row could hold too.
"""

import re

import orjson

_NO_BEFORE = b'{"before":null,"after":'
_AFTER = b',"after":{'
_TO_IMAGE = len(_AFTER) - 1
_SOURCE = b',"source":{'
_PAYLOAD = b',"payload":'
_NUMBER = rb"(?:0|[1-9][0-9]{0,17})"
# What follows the part of `source` that a commit's events share. The groups are `seq` and the transaction's id.
_COUNTS = re.compile(
    rb',"seq":([1-9][0-9]{0,17})\},"op":"[cur]","ts_ms":%b,'
    rb'"transaction":\{"id":"([^"]*)","total_order":%b,"data_collection_order":%b\}\}'
    % (_NUMBER, _NUMBER, _NUMBER)
)


class Envelopes:
    """Debezium's. The events of one commit end alike but for their counts, so only the first ending is parsed."""

    def __init__(self) -> None:
        self._source = _SOURCE  # Of the last ending that was parsed, up to `seq`.
        self._transaction: bytes | None = None

    def find_image(self, value: bytes) -> tuple[bytes, int] | None:
        start = len(_NO_BEFORE) if value.startswith(_NO_BEFORE) else _past_before_image(value)
        end = value.rfind(_SOURCE)
        if not 0 < start < end:
            return None
        counts = value.startswith(self._source, end) and _COUNTS.fullmatch(value, end + len(self._source))
        if not counts or counts[2] != self._transaction:
            counts = self._parse_ending(value[end:])
        return (value[start:end], int(counts[1])) if counts else None

    def _parse_ending(self, ending: bytes) -> re.Match[bytes] | None:
        counts = _COUNTS.fullmatch(ending, ending.rfind(b',"seq":'))
        fields = _parsed(b"{" + ending[1:])
        if not counts or list(fields) != ["source", "op", "ts_ms", "transaction"]:
            return None
        if not isinstance(fields["source"], dict) or "omitted" in fields["source"]:
            return None
        self._source, self._transaction = ending[: counts.start()], counts[2]
        return counts


class WrappedEnvelopes:
    """Debezium's, in Connect's wrapper. A schema is parsed only if it differs from the last one."""

    def __init__(self) -> None:
        self._envelopes = Envelopes()
        self._heading = b'{"schema":null' + _PAYLOAD

    def find_image(self, value: bytes) -> tuple[bytes, int] | None:
        if not value.startswith(self._heading):
            heading = value.partition(_PAYLOAD)[0]
            if list(_parsed(heading + b"}")) != ["schema"]:
                return None
            self._heading = heading + _PAYLOAD
        if not value.endswith(b"}"):
            return None
        return self._envelopes.find_image(value[len(self._heading) : -1])


def image_in_change(value: bytes) -> tuple[bytes, None] | None:
    """For the `omnigraph` format, in which the after image comes last."""
    at = value.rfind(_AFTER + b'"properties":')
    if at < 0 or not value.endswith(b"}"):
        return None
    others = _parsed(value[:at] + b"}")
    if not others or "omitted" in others:
        return None
    return value[at + _TO_IMAGE : -1], None


def _past_before_image(value: bytes) -> int:
    """Where the after image starts, or -1. A column can be called `after` too, so parsing decides."""
    at = value.find(_AFTER)
    while at > 0:
        if "before" in _parsed(value[:at] + b"}"):
            return at + _TO_IMAGE
        at = value.find(_AFTER, at + 1)
    return -1


def _parsed(text: bytes) -> dict[str, object]:
    """The fields of a text that ends with a brace. There are none if it is not JSON."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return {}
