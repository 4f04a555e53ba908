"""Finds the changes of a schema that a registry accepts, though they change what stored values mean.

A registry compares Avro's own types. To it, milliseconds and microseconds are both a `long`, and decimals of any scale
are `bytes`. A reader that uses the newest schema then takes an older record's 12.34 for 0.1234.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..connect_schemas import DECIMAL
from ..format import Record
from .schemas import DURATION_UNITS, ORIGINAL_NAME, after_fields

# Avro reads a type as another of its family. Any other change fails in the reader, and the registry sees it.
_FAMILIES = dict.fromkeys(("int", "long", "float", "double"), "number") | dict.fromkeys(
    ("string", "bytes"), "bytes"
)
_PLAIN = {"number": "a plain number", "bytes": "text or bytes"}
_CLOCKS = {
    "io.debezium.time.Date": "a date",
    "io.debezium.time.Timestamp": "a timestamp in milliseconds",
    "io.debezium.time.MicroTimestamp": "a timestamp in microseconds",
    "io.debezium.time.NanoTimestamp": "a timestamp in nanoseconds",
    "io.debezium.time.Time": "a time in milliseconds",
    "io.debezium.time.MicroTime": "a time in microseconds",
    "io.debezium.time.NanoTime": "a time in nanoseconds",
}


class Conflict(NamedTuple):
    column: str
    was: str
    now: str


class _Place(NamedTuple):
    """Values that have the same place in two schemas are read as one another."""

    column: str
    shape: str


def find_conflict(schema: Record, earlier: Iterable[Record]) -> Conflict | None:
    """A column to which `schema` gives a new meaning. Every version counts, since a column may have been away."""
    known = defaultdict[_Place, list[str]](list)
    for version in earlier:
        for place, meaning in _meanings(version):
            known[place].append(meaning)
    for place, meaning in _meanings(schema):
        if place in known and meaning not in known[place]:
            return Conflict(place.column, known[place][-1], meaning)
    return None


def _meanings(schema: Record) -> Iterator[tuple[_Place, str]]:
    is_envelope = schema.get("connect.name", "").endswith(".Envelope")
    for field in after_fields(schema) if is_envelope else schema["fields"]:
        yield from _meanings_in(field.get(ORIGINAL_NAME, field["name"]), field["type"], "")
        for path, unit in field.get(DURATION_UNITS, {}).items():
            yield _Place(path, "duration"), f"a duration in {unit}"


def _meanings_in(column: str, type: Any, lists: str) -> Iterator[tuple[_Place, str]]:
    """A struct or a map is JSON text, in which a decimal or a time spells out its own digits."""
    if isinstance(type, list):
        for branch in type:
            yield from _meanings_in(column, branch, lists)
    elif isinstance(type, str):
        yield from _meanings_in(column, {"type": type}, lists)
    elif type["type"] == "array":
        yield from _meanings_in(column, type["items"], f"{lists}list of ")
    elif family := _FAMILIES.get(type["type"]):
        yield _Place(column, lists + family), _meaning(type, family)


def _meaning(type: Record, family: str) -> str:
    name = type.get("connect.name", "")
    if name == DECIMAL:
        return f"a decimal of scale {type['connect.parameters']['scale']}"
    return _CLOCKS.get(name, _PLAIN[family])
