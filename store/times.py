"""Times as people write them. A parsed time is in microseconds since 1970."""

import re
from datetime import UTC, datetime, timedelta

from . import clock

EXAMPLES = "a time such as 2026-03-01T00:00Z, or how long ago, such as 30m, 1h or 7d"

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) *(sec|min|[smhdw]) *")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_LIKE_AN_ID = re.compile(r"0[0-9]")  # `01M` is how a commit's id begins, and not a minute.


def parse_time(text: str) -> int | None:
    """An ISO 8601 time, which is in UTC unless it names a zone, or a time span back from now. None for other text."""
    text = text.strip().lower()
    if _DATE.match(text):
        return _absolute(text.upper())
    if not text or _LIKE_AN_ID.match(text) or _SPAN.sub("", text):
        return None
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in _SPAN.findall(text))
    return max(clock.time_ns() // 1000 - round(seconds * 1e6), 0)


def _absolute(text: str) -> int | None:
    try:
        when = datetime.fromisoformat(text)
        when = when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
    return (when - _EPOCH) // timedelta(microseconds=1)


def spelled(time: int, precision: str = "auto") -> str:
    return (_EPOCH + timedelta(microseconds=time)).isoformat(timespec=precision).replace("+00:00", "Z")
