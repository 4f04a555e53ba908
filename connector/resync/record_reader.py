"""Reads a topic's records in terms of today's columns, by the schema records that were published since."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import orjson

from ..catalog.columns import column_record, published
from ..catalog.routes import KeyPrefix
from ..formats.format import Format, Record
from ..sinks.topic_store import ReadBack
from ..state.checkpoint import Redaction, Stream
from ..workers.worker import Job, Worker

_SHAPE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, IndexError)

#: A column's redaction, or where its fields have their own, the column as a schema record describes it.
_Treatment = Redaction | Record | None


class StoredRow(NamedTuple):
    """A record with its key as it is compared. `seq` and `omitted` are from its headers."""

    key: bytes
    value: bytes | None
    seq: int | None
    omitted: bytes | None


@dataclass(frozen=True)
class LastRecord:
    """A key's last record. `record` is None if omnifeed did not write it."""

    record: Record | None
    seq: int | None
    omitted: frozenset[str]
    size: int = 0


class RecordReader:
    """A value that was omitted from an oversized record counts as equal to any, unless the comparison is `exact`."""

    def __init__(self, format: Format, stream: Stream, schemas: list[Record], exact: bool) -> None:
        assert stream.topic
        self._format, self._stream, self._schemas, self._exact = format, stream, schemas, exact
        self._serializer, self._topic = format.serializer, stream.topic.name
        self._names: dict[int, dict[str, str | None]] = {}

    def for_worker(self) -> Job[RecordReader]:
        """Makes the same reader in another process."""
        return partial(_reader, self._format.name, self._stream, self._schemas, self._exact)

    def parse(self, value: bytes) -> Record:
        return self._serializer.parse(value, self._topic)

    def held(self, row: StoredRow, *, deletes: bool = False) -> LastRecord | None:
        """None where the record deletes its key."""
        _, value, seq, omitted = row
        if value is None:
            return None
        try:
            record = self.parse(value)
            if self._format.properties(record) is None:
                return LastRecord(record, self._format.seq(record) or seq, frozenset()) if deletes else None
            self._format.image(record).keys()
            names = [*self._format.omitted(record), *orjson.loads(omitted or b"[]")]
            return LastRecord(
                record, int(self._format.seq(record) or seq or 0) or None, frozenset(names), len(value)
            )
        except _SHAPE_ERRORS:
            return LastRecord(None, None, frozenset())

    def is_delete(self, held: LastRecord) -> bool:
        return held.record is not None and self._format.properties(held.record) is None

    def without_later_events(
        self, batches: Iterable[list[StoredRow]], later: range
    ) -> Iterator[list[StoredRow]]:
        """Leaves out the events whose `seq` is in `later`."""
        deleted: set[bytes] = set()
        for rows in batches:
            yield [row for row in rows if not self._is_later(row, later, deleted)] if later else rows

    def _is_later(self, row: StoredRow, later: range, deleted: set[bytes]) -> bool:
        """`deleted` has the keys whose delete was left out, since a bare tombstone goes with the delete before it."""
        if row.value is None and row.seq is None:
            follows_delete = row.key in deleted
            deleted.discard(row.key)
            return follows_delete
        held = self.held(row, deletes=True)
        seq = held.seq if held else row.seq
        if seq is None or seq not in later:
            return False
        if held and self.is_delete(held):
            deleted.add(row.key)
        return True

    def agrees(self, held: LastRecord, wanted: Record) -> bool:
        if held.record is None:
            return False
        names, expected = self.names_since(held.seq), self._format.image(wanted)
        image = {}
        for name, value in self._format.image(held.record).items():
            if (current := names.get(name, name)) is not None:
                unknown = value is None and name in held.omitted and not self._exact
                image[current] = expected.get(current) if unknown else value
        if not image.keys() <= expected.keys():
            return False
        comparable = self._serializer.comparable  # A column that was added later is null.
        return comparable({name: image.get(name) for name in expected}) == comparable(dict(expected))

    def without_hidden(self, held: LastRecord) -> Record | None:
        """The record without the values that today's rules would not publish."""
        properties = held.record and self._format.properties(held.record)
        if not properties:
            return held.record
        names, then = self.names_since(held.seq), self.treatments_at(held.seq)
        now = self.treatments
        # A property that cannot be traced to a column may be one that a rule hides. A view lists no hidden ones.
        wary = bool(self._stream.path or any(now.values()))
        for name in list(properties):
            current = names.get(name, name)
            treatment = now.get(current or "")
            if current is None or treatment is Redaction.EXCLUDE or (wary and current not in now):
                del properties[name]
            elif not is_treated(then.get(name), treatment):
                properties[name] = None
        return held.record

    def is_newly_hidden(self, held: LastRecord) -> bool:
        """Whether today's rules may hide something that the record shows."""
        properties = (held.record and self._format.properties(held.record)) or {}
        then, names, now = self.treatments_at(held.seq), self.names_since(held.seq), self.treatments
        if not all(is_treated(then.get(name), now.get(names.get(name) or name)) for name in properties):
            return True
        # A column that is excluded now is announced as dropped, so its earlier names cannot be traced.
        is_traced = all(names.get(name, name) in now for name in properties)
        return Redaction.EXCLUDE in now.values() and not is_traced

    @property
    def names_hold_from(self) -> int:
        """From the event with this `seq` on, every name in a record still means the same column."""
        highest = first = 0
        for schema in self._schemas:
            highest = max(highest, schema["seq"])
            if schema.get("dropped") or schema.get("renamed"):
                first = highest
        return first

    def names_since(self, seq: int | None) -> dict[str, str | None]:
        """What the schema records after this event did to its columns' names. None is dropped."""
        first = self._first_after(seq)
        if first not in self._names:
            names: dict[str, str | None] = {}
            for before, schema in zip(
                self._schemas[max(first - 1, 0) :], self._schemas[max(first, 1) :], strict=False
            ):
                old, new = self._labels(before), self._labels(schema)
                names = names or {label: label for label in old.values()}
                moved: dict[str, str | None] = {str(old.get(name, name)): None for name in schema["dropped"]}
                moved |= {
                    str(old.get(r["from"], r["from"])): new.get(r["to"], r["to"]) for r in schema["renamed"]
                }
                names = {name: now and moved.get(now, now) for name, now in names.items()}
            self._names[first] = names
        return self._names[first]

    @cached_property
    def treatments(self) -> dict[str, _Treatment]:
        """What today's rules do to each column."""
        columns = self._stream.columns or ()
        # An include lists nothing that it leaves out, so its old values are safe only if it is just as it was.
        includes = {include.name for include in self._stream.path.includes} if self._stream.path else ()
        nested = [c for c in columns if (c.redactions and c.fields) or c.name in includes]
        partly = {column.name: column_record(column) for column in published(nested)}
        return {self._format.label(c.name, c.declared): partly.get(c.name, c.redaction) for c in columns}

    def treatments_at(self, seq: int | None) -> dict[str, Record]:
        """The columns of the schema record that this event was written under."""
        first = self._first_after(seq) if seq else 0
        columns = self._schemas[first - 1]["columns"] if first else ()
        return {self._format.label(c["name"], c["declared"]): c for c in columns}

    def _first_after(self, seq: int | None) -> int:
        schemas = self._schemas
        return next((at for at, schema in enumerate(schemas) if seq and schema["seq"] > seq), len(schemas))

    def _labels(self, schema: Record) -> dict[str, str]:
        return {c["name"]: self._format.label(c["name"], c["declared"]) for c in schema["columns"]}


def _reader(format: str, stream: Stream, schemas: list[Record], exact: bool, worker: Worker) -> RecordReader:
    return RecordReader(worker.format(format), stream, schemas, exact)


def is_treated(then: Record | None, now: _Treatment) -> bool:
    """Whether a value that was published as the column `then` hides all that today's rules do."""
    if isinstance(now, dict):
        return then is not None and all(
            then.get(part) == now.get(part) for part in ("id", "type", "treatment", "fields")
        )
    return now is None or (then is not None and then["treatment"] == now)


def schema_records(read_back: ReadBack, connector: str, topic: str) -> list[Record]:
    records: list[Record] = []
    for stored in (record for batch in read_back(f"{connector}.schema") for record in batch):
        try:
            record = orjson.loads(stored.value or b"")
            if record["topic"] == topic and record["change"] != "dropped" and isinstance(record["seq"], int):
                records.append(record)
        except _SHAPE_ERRORS:
            continue  # omnifeed did not write it, so it changed no column.
    return records


def key_prefix_in(schema: Record) -> KeyPrefix:
    """Which of a shared topic's streams a schema record is about."""
    prefix = schema.get("key_prefix")
    return tuple((name, str(value)) for name, value in prefix.items()) if isinstance(prefix, dict) else ()


def without_later(schemas: list[Record], stream: Stream, later: range) -> list[Record]:
    """Drops those that came after the checkpoint. One can come without an event, so `seq` alone cannot tell."""
    while schemas and schemas[-1]["seq"] >= later.start > 0 and not _describes(schemas[-1], stream):
        schemas = schemas[:-1]
    return schemas


def _describes(schema: Record, stream: Stream) -> bool:
    columns = [(column["name"], column["id"]) for column in schema["columns"]]
    return columns == [(c.name, c.id if c.stable else None) for c in published(stream.columns)]
