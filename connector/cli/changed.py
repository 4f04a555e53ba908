"""The --changed option: events as people read them, with just the properties that differ."""

from collections.abc import Iterator
from typing import Any

import orjson

from ...store.model import ROW_HASH
from ..formats.events import Events
from ..settings.model import Settings
from ..sinks.stdout import StdoutSink
from ..telemetry.metrics import Metrics
from .output import moment, print_text, printable

_SIGNS = {"c": "+", "r": "+", "u": "~", "d": "-"}
_LONGEST_VALUE = 400
_CONTEXT = 40

Record = dict[str, Any]


def for_reading(settings: Settings) -> Settings:
    """The lines are made from encoded events, so that they cannot show what a record would hide."""
    return settings.model_copy(update={"format": "debezium"})


class ChangedProperties(StdoutSink):
    def __init__(self, settings: Settings, metrics: Metrics, heading: str | None = None) -> None:
        """Without a `heading`, each commit has its own."""
        super().__init__(settings, metrics)
        self._heading = heading
        self._last_heading: str | None = None

    def _print(self, events: Events) -> None:
        for key, value in zip(events.keys.to_pylist(), events.values.to_pylist(), strict=True):
            event = orjson.loads(value)
            heading = self._heading or _commit_heading(event["source"])
            if heading != self._last_heading:
                print_text(printable(heading))
                self._last_heading = heading
            for line in event_lines(orjson.loads(key), event):
                print_text(printable(line))


def _commit_heading(source: Record) -> str:
    actor = f" by {source['actor']}" if source["actor"] else ""
    return f"{source['commit_id']} at {moment(source['ts_ms'] * 1000)}{actor}"


def event_lines(key: Record, event: Record) -> Iterator[str]:
    """One line for the row, and one for each of its properties that the event sets, changes or removes."""
    yield f"{_SIGNS[event['op']]} {event['source']['table']} {_id(key)}".rstrip()
    before, after = event["before"] or {}, event["after"] or {}
    for name in {**after, **before}:
        old, new = _json(before.get(name)), _json(after.get(name))
        if name in key or old == new:
            continue
        if before and after:
            start = _first_difference(old, new)
            yield f"    {name}: {_excerpt(old, start)} -> {_excerpt(new, start)}"
        else:
            yield f"    {name}: {_excerpt(new if after else old, 0)}"


def _id(key: Record) -> str:
    return ", ".join(_plain(value) for name, value in key.items() if name != ROW_HASH)


def _first_difference(old: str, new: str) -> int:
    different = (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    return next(different, min(len(old), len(new)))


def _excerpt(text: str, difference: int) -> str:
    """A long value, such as a vector or a blob, is cut to the part where it begins to differ."""
    if len(text) <= _LONGEST_VALUE:
        return text
    start = max(difference - _CONTEXT, 0)
    end = start + _LONGEST_VALUE
    return f"{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))} ({len(text):,} characters)"


def _plain(value: object) -> str:
    return value if isinstance(value, str) and value else _json(value)


def _json(value: object) -> str:
    return orjson.dumps(value).decode()
