"""Times as people write them, and the commit that a history had at a time. All are in microseconds since 1970."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from . import clock
from .errors import Gap, UsageError
from .remedies import LOG, Advice

if TYPE_CHECKING:
    from .model import Commit, Partition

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


def commit_before(partition: Partition, time: int) -> Commit | None:
    """The commit that precedes every one made at `time` or later. None if there is none so old.

    Writers' clocks differ, so the history need not be in the order of time, and is not bisected.
    """
    commits = partition.commits()
    at = next((at for at, commit in enumerate(commits) if commit.created_at >= time), None)
    if at is None:
        return commits[-1]
    first = commits[at]
    previous = commits[at - 1] if at else partition.origin()
    if first.parent_id not in (None, previous.id):
        raise Gap(
            f"A cleanup has removed versions of {partition.name} that were made before {spelled(first.created_at)}, "
            f"so what it held at {spelled(time, 'milliseconds')} is not known.",
            Advice("Choose a later time: ", LOG, " lists the versions that remain."),
        )
    return previous if at else None


def commit_at(partition: Partition, time: int) -> Commit | None:
    """The head as of that time. None if the history begins later."""
    # Records and `log` cut a commit's time to milliseconds, and that time must name it.
    return commit_before(partition, time + (1000 if time % 1000 == 0 else 1))


def commit_named_by_time(partition: Partition, name: str) -> Commit | None:
    """None if `name` is not a time."""
    time = parse_time(name)
    if time is None:
        return None
    if commit := commit_at(partition, time):
        return commit
    raise UsageError(
        f"{partition.name} has no commit as old as {spelled(time, 'milliseconds')}.",
        Advice("Choose a later time: ", LOG, " lists the commits."),
    )
