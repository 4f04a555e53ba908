"""The oracle for comparing by digests. It parses every record of a topic, and compares it with its row by value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from omnifeed.connector.catalog.partitioners import partitioner_of
from omnifeed.connector.formats.dead_letters import BadRow
from omnifeed.connector.formats.events import BYTES, encode
from omnifeed.connector.formats.format import Format, SourceInfo
from omnifeed.connector.publishing.screening import (
    DeadLetterIndex,
    Problem,
    Refusals,
    bad_after_images,
    without_unencodable,
)
from omnifeed.connector.resync.difference import Difference
from omnifeed.connector.resync.record_reader import (
    LastRecord,
    RecordReader,
    schema_records,
    without_later,
)
from omnifeed.connector.sinks.topic_store import OMITTED_HEADER, SEQ_HEADER, ReadBack, StoredRecord
from omnifeed.connector.state.checkpoint import Stream
from omnifeed.feed.emit import Emit, ScanOptions
from omnifeed.feed.sort.merge import ORDER, Indices, join, windows
from omnifeed.feed.sort.sorter import Combine, sort_batches
from omnifeed.store.model import ROW_HASH, Commit

_SCHEMA = pa.schema([(ORDER, pa.binary()), ("value", BYTES), ("seq", pa.int64()), ("omitted", pa.binary())])
_ENVELOPE_BYTES = 512  # More than the names and counts that `_source_info` leaves empty.
_PARTITION_BYTES = 4
_MEMORY = ScanOptions.sort_bytes


class TopicComparer:
    """Compares one stream's topic with its source. Events whose `seq` is in `later` are ignored.

    With a sink's `refusals`, a row that cannot be published need not be in the topic, if it has a dead letter.

    Under `kafka.partition_by`, a key is compared together with its partition, which the producer cannot work out.
    So a correction goes where its record was found, and a record in the wrong partition is a difference.
    """

    def __init__(
        self,
        read_back: ReadBack,
        connector: str,
        format: Format,
        id: str,
        stream: Stream,
        later: range = range(0),
        *,
        exact: bool = False,
        refusals: Refusals | None = None,
    ) -> None:
        assert stream.topic
        self._read_back, self._format, self._stream, self._later = read_back, format, stream, later
        self._type, self._topic = stream.type(id), stream.topic.name
        self._serializer, self._partitioner = format.serializer, partitioner_of(stream)
        self._serializer.pin_key_schema(self._topic, stream.key_schema_id)
        schemas = without_later(schema_records(read_back, connector, self._topic), stream, later)
        self._reader = RecordReader(format, stream, schemas, exact)
        self._refusals, self._letters = refusals, DeadLetterIndex(read_back, connector, self._topic)
        self.rows = self.dead_lettered = 0

    def extra_keys(self, keys: Iterable[Emit], commit: Commit) -> Iterator[Difference]:
        """The keys that the topic holds and the source does not."""
        info = self._source_info(commit)
        keys = filter(None, (without_unencodable(emit, self._problems(emit, info)) for emit in keys))
        keyed = (self._table(self._keys(emit.keys), pa.nulls(len(emit))) for emit in keys)
        for held, wanted in windows([self._last_records(), sort_batches(keyed, _MEMORY)]):
            if held is not None:
                joined = join(held, wanted)
                for row in _rows(held.take(joined.left[joined.right < 0])):
                    if found := self._reader.held(row):
                        yield self._difference(row[0], found, None)

    def differences(self, rows: Iterable[Emit], commit: Commit) -> Iterator[Difference]:
        """Every key that is missing, extra or different. `rows` counts the source's as it goes."""
        info = self._source_info(commit)
        source = sort_batches(
            map(_with_lengths, self._wanted(rows, info)),
            _MEMORY,
            _END_TO_END,
        )
        for held, wanted in windows([self._last_records(), source]):
            last = {row[0]: row for row in _rows(held)}
            for key, value, _, bad in _rows(wanted):
                self.rows += 1
                found = self._reader.held(last.pop(key)) if key in last else None
                if not _agrees(self._reader, found, value):
                    yield from self._wanting(key, found, _split(value)[-1], bad)
            yield from (
                self._difference(key, found, None)
                for key, row in last.items()
                if (found := self._reader.held(row))
            )

    def _wanting(
        self, key: bytes, held: LastRecord | None, value: bytes, bad: bytes | None
    ) -> Iterator[Difference]:
        """The difference for a row that the topic lacks, unless a dead letter accounts for it."""
        if bad is None:
            yield self._difference(key, held, value)
        elif held or not self._letters.take(orjson.loads(bad)["id"]):
            yield self._difference(key, held, None, BadRow(**orjson.loads(bad)))
        else:
            self.dead_lettered += 1

    def _difference(
        self, key: bytes, held: LastRecord | None, wanted: bytes | None, bad_row: BadRow | None = None
    ) -> Difference:
        if self._partitioner is None:
            return Difference(key, held, wanted, bad_row)
        key, partition = key[:-_PARTITION_BYTES], int.from_bytes(key[-_PARTITION_BYTES:])
        return Difference(key, held, wanted, bad_row, partition)

    def _keys(self, keys: pa.Table) -> pa.Array:
        """The keys as they are compared."""
        partitions = self._partitioner and self._partitioner.of(keys, self._serializer)
        return _with_partitions(self._format.keys(keys, self._topic).view(BYTES), partitions)

    def _source_info(self, commit: Commit) -> SourceInfo:
        declared = {column.name: column.declared for column in self._stream.columns or () if column.declared}
        info = SourceInfo("", "", "", commit, self._type, self._topic, "", 0, 0, 0, 0, declared=declared)
        return replace(info, partitioner=self._partitioner)

    def _problems(self, emit: Emit, info: SourceInfo) -> dict[int, Problem]:
        """The envelope is padded, so that a row which was refused in a real one is refused here too."""
        padded = replace(info, reason=" " * _ENVELOPE_BYTES)
        return bad_after_images(self._refusals, padded, emit) if self._refusals else {}

    def _wanted(self, rows: Iterable[Emit], info: SourceInfo) -> Iterator[pa.Table]:
        for emit in rows:
            yield from self._as_records(emit, info)

    def _as_records(self, emit: Emit, info: SourceInfo) -> Iterator[pa.Table]:
        """The rows as records. A bad row has its `BadRow` in the last column.

        An oversized row keeps its record, since it is right for the topic to hold it from under a higher limit.
        """
        problems = self._problems(emit, info)
        bad = {row: orjson.dumps(problem.in_row(emit, row)) for row, problem in problems.items()}
        if good := without_unencodable(emit, problems):
            events = encode(self._format, good, info, None, omit=False)
            table = self._table(_with_partitions(events.keys, events.partitions), events.values)
            if problems:
                kept = [row for row in range(len(emit)) if row not in problems or problems[row].size]
                table = table.set_column(3, "omitted", pa.array(map(bad.get, kept), pa.binary()))
            yield table
        if rest := [row for row, problem in problems.items() if not problem.size]:
            keys = [self._key_of(emit.slice(row, row + 1), problems[row]) for row in rest]
            yield pa.table(
                [keys, [b""] * len(rest), [None] * len(rest), [bad[row] for row in rest]], schema=_SCHEMA
            )

    def _key_of(self, one: Emit, problem: Problem) -> bytes:
        """A row that can have no key in the topic gets bytes that no record's key starts with."""
        if problem.address is None:
            with suppress(ValueError):
                return self._keys(one.keys)[0].as_py()
        return b"\xff" + one.continuation.key

    def _last_records(self) -> Iterator[pa.Table]:
        def batches() -> Iterator[pa.Table]:
            passed_over: set[bytes] = set()
            for stored in self._read_back(self._topic):
                rows = [self._row(record) for record in stored if record.key is not None]
                rows = [row for row in rows if not self._is_later(row, passed_over)] if self._later else rows
                if rows:
                    yield pa.table([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA)

        return sort_batches(batches(), _MEMORY)

    def _row(self, record: StoredRecord) -> tuple[Any, ...]:
        partition = record.partition.to_bytes(_PARTITION_BYTES) if self._partitioner else b""
        headers = dict(record.headers or ())
        seq = headers.get(SEQ_HEADER) or b""
        return (
            (record.key or b"") + partition,
            record.value,
            int(seq) if seq.isdigit() and len(seq) < 19 else None,
            headers.get(OMITTED_HEADER),
        )

    def _is_later(self, row: tuple[Any, ...], passed_over: set[bytes]) -> bool:
        key, value, seq, _ = row
        if value is None and seq is None:  # A bare tombstone goes with the delete before it.
            later = key in passed_over
            passed_over.discard(key)
            return later
        held = self._reader.held(row, deletes=True)
        later = (held.seq if held else seq) in self._later
        if later and held and held.record and self._format.properties(held.record) is None:
            passed_over.add(key)
        return later

    @staticmethod
    def _table(keys: pa.Array, values: pa.Array) -> pa.Table:
        nothing = pa.nulls(len(keys))
        return pa.table([keys, values, nothing, nothing], _SCHEMA.names).cast(_SCHEMA)


def _agrees(reader: RecordReader, held: LastRecord | None, wanted: bytes) -> bool:
    """`wanted` has several records if it has every row of a repeated key."""
    return held is not None and any(
        reader.agrees(held, reader.parse(value)) for value in _split(wanted) if value
    )


def _with_partitions(keys: pa.Array, partitions: NDArray[np.int32] | None) -> pa.Array:
    if partitions is None:
        return keys
    suffixes = pa.array(partitions.byteswap()).view(pa.binary(_PARTITION_BYTES)).cast(BYTES)
    return pc.binary_join_element_wise(keys, suffixes, pa.scalar(b"", BYTES))


def _with_lengths(rows: pa.Table) -> pa.Table:
    """Puts its length and a colon before each value, so that binary values can be joined and split again."""
    lengths = pc.binary_length(rows["value"]).cast(pa.large_string()).cast(BYTES)
    return rows.set_column(
        1, "value", pc.binary_join_element_wise(lengths, rows["value"], pa.scalar(b":", BYTES))
    )


def _split(joined: bytes) -> list[bytes]:
    values, end = list[bytes](), 0
    while end < len(joined):
        start = joined.index(b":", end) + 1
        end = start + int(joined[end : start - 1])
        values.append(joined[start:end])
    return values


def _end_to_end(rows: pa.Table, starts: Indices) -> pa.Table:
    """One row for each key, whose value has all its records."""
    values = pa.LargeListArray.from_arrays(np.append(starts, len(rows)), rows["value"].combine_chunks())
    return rows.take(np.append(starts[1:], len(rows)) - 1).set_column(
        1, "value", pc.binary_join(values, pa.scalar(b"", BYTES))
    )


_END_TO_END = Combine(_end_to_end)


def _rows(table: pa.Table | None) -> Iterator[tuple[Any, ...]]:
    return iter(()) if table is None else zip(*(column.to_pylist() for column in table.columns), strict=True)


# A row stands for some events of one key, and has the last of them that added a copy. Together they turn a count of n
# into max(n + net, least), since a consumer cannot delete a row that it does not hold.
_EVENTS = pa.schema(
    {
        ORDER: pa.binary(),
        "value": BYTES,
        "seq": pa.int64(),
        "omitted": pa.binary(),
        "net": pa.int64(),
        "least": pa.int64(),
    }
)


def comparer_class(stream: Stream) -> type[TopicComparer]:
    return TopicComparer if stream.key else MultisetComparer


class MultisetComparer(TopicComparer):
    """A record's key is the hash of its row, so records with equal keys have equal rows, and only counts can differ."""

    def differences(self, rows: Iterable[Emit], commit: Commit) -> Iterator[Difference]:
        """One for each copy that is missing or extra."""
        self._has_other_keys = False
        for held, wanted in windows(
            [_counted(self._topic_events()), _counted(self._source_events(rows, commit))]
        ):
            joined = join(held, wanted)
            surplus = _counts(held, joined.left) - _counts(wanted, joined.right)
            for at in np.flatnonzero(surplus).tolist():
                key, copies = joined.order[at].as_py(), int(surplus[at])
                if copies > 0:
                    yield from repeat(
                        self._difference(key, self._reader.held(_record(held, joined.left[at])), None), copies
                    )
                    continue
                _, value, _, bad = _record(wanted, joined.right[at])
                for _ in range(-copies):
                    yield from self._wanting(key, None, value, bad)
        if self._has_other_keys:
            yield from self._other_keys(commit)

    def _source_events(self, rows: Iterable[Emit], commit: Commit) -> Iterator[pa.Table]:
        info = self._source_info(commit)
        for records in self._wanted(rows, info):
            self.rows += len(records)
            ones = np.ones(len(records), np.int64)
            yield pa.table([*records.columns, ones, ones], schema=_EVENTS)

    def _topic_events(self) -> Iterator[pa.Table]:
        for stored in self._read_back(self._topic):
            events: list[tuple[Any, ...]] = []
            for record in stored:
                if not self._is_hashed(record):
                    self._has_other_keys = True
                    continue
                held = self._reader.held(row := self._row(record), deletes=True)
                if held and held.record and held.seq not in self._later:
                    is_delete = self._format.properties(held.record) is None
                    events.append((row[0], None, None, None, -1, 0) if is_delete else (*row, 1, 1))
            if events:
                yield pa.table([list(column) for column in zip(*events, strict=True)], schema=_EVENTS)

    def _is_hashed(self, record: StoredRecord) -> bool:
        return self._serializer.key_has(record.key or b"", self._topic, ROW_HASH)

    def _other_keys(self, commit: Commit) -> Iterator[Difference]:
        """The keys that are left from when the table had one, or that someone else wrote."""
        keyed = copy(self)
        keyed._read_back = lambda topic: (
            [r for r in stored if not self._is_hashed(r)] for stored in self._read_back(topic)
        )
        return keyed.extra_keys((), commit)


def _counted(events: Iterable[pa.Table]) -> Iterator[pa.Table]:
    return sort_batches(events, ScanOptions.sort_bytes, Combine(_add_up))


def _add_up(rows: pa.Table, starts: Indices) -> pa.Table:
    """Makes one row of each key's. The sort keeps them in the order of the topic."""
    net, lengths = rows["net"].to_numpy(), np.diff(starts, append=len(rows))
    so_far = np.cumsum(net)
    still_to_come = np.repeat(so_far[starts + lengths - 1], lengths) - so_far
    least = np.maximum.reduceat(rows["least"].to_numpy() + still_to_come, starts)
    with_value = np.where(
        rows["value"].is_valid().to_numpy(), np.arange(len(rows)), np.repeat(starts, lengths)
    )
    kept = rows.take(np.maximum.reduceat(with_value, starts))
    return pa.table([*kept.columns[:4], np.add.reduceat(net, starts), least], schema=_EVENTS)


def _counts(rows: pa.Table | None, at: Indices) -> Indices:
    """The count starts at 0, and `least` is never below `net`."""
    return np.zeros(len(at), np.int64) if rows is None else np.where(at >= 0, rows["least"].to_numpy()[at], 0)


def _record(rows: pa.Table | None, at: int) -> tuple[Any, ...]:
    assert rows is not None
    return tuple(column[at].as_py() for column in rows.columns[:4])
