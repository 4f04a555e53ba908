"""Compares a topic with its table. It sorts the topic's last record for each key beside the rows, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.emit import Emit, Op, ScanOptions
from ...feed.sort.merge import ORDER, Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from ...store.model import Commit
from ..catalog.partitioners import partitioner_of
from ..formats.corrections import Correction, Corrections
from ..formats.dead_letters import BadRow
from ..formats.events import BYTES, encode
from ..formats.format import Format, Record, SourceInfo
from ..publishing.screening import DeadLetterIndex, Problem, Refusals, bad_after_images, without_unencodable
from ..sinks.topic_store import OMITTED_HEADER, SEQ_HEADER, ReadBack, StoredRecord
from ..state.checkpoint import ALL_OPS, Stream
from ..workers.encoding import FEW_BYTES, with_bodies
from ..workers.pool import Workers, unshared
from ..workers.worker import Job, Worker
from .record_reader import LastRecord, RecordReader, schema_records, without_later

_SCHEMA = pa.schema([(ORDER, pa.binary()), ("value", BYTES), ("seq", pa.int64()), ("omitted", pa.binary())])
_ENVELOPE_BYTES = 512  # More than the names and counts that `_source_info` leaves empty.
_PARTITION_BYTES = 4
_MEMORY = ScanOptions.sort_bytes

#: The topic's last records and the source's, for one range of keys.
_Window = Sequence[pa.Table | None]


@dataclass(frozen=True)
class Difference:
    """`wanted` is the source's row as a record, or None if the key is extra; `held` is None if it is missing.

    A row that cannot be published is not wanted either, and is in `bad_row`.
    """

    key: bytes
    held: LastRecord | None
    wanted: bytes | None
    bad_row: BadRow | None = None
    partition: int | None = None  # Under `kafka.partition_by`.

    @property
    def op(self) -> Op:
        """The change that leads from the topic to the source."""
        if self.wanted is None:
            return Op.DELETE
        return Op.UPDATE if self.held and self.held.record else Op.INSERT

    @property
    def is_foreign(self) -> bool:
        """An extra key whose record omnifeed did not write."""
        return self.wanted is None and self.held is not None and self.held.record is None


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
        workers: Workers | None = None,
    ) -> None:
        assert stream.topic
        self._workers = workers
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
        for held, wanted in self._without_agreeing(windows([self._last_records(), source])):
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

    def corrections(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        """The events that remove the differences, in batches of that size."""
        return self._batches(differences, size, self._correction)

    def changes(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        """The same as inserts, updates and deletes, of which only those in the stream's `ops` are kept."""
        ops = ALL_OPS if self._stream.path else self._stream.ops
        selected = (found for found in differences if found.bad_row or found.op.word in ops)
        return self._batches(selected, size, self._change)

    def _without_agreeing(self, ranges: Iterable[_Window]) -> Iterator[_Window]:
        """Has workers find the keys whose records agree, which is most of the work, and leaves those out."""

        def job_for(window: _Window) -> Job[pa.Array] | None:
            held, wanted = window
            if held is None or wanted is None or wanted.nbytes < FEW_BYTES:
                return None
            return partial(_agreeing_keys, self._reader.for_worker(), unshared(held), unshared(wanted))

        for window, keys in (
            self._workers.ahead(ranges, job_for) if self._workers else zip(ranges, repeat(None))
        ):
            self.rows += len(keys or ())
            yield (
                [rows and rows.filter(pc.invert(pc.is_in(rows[ORDER], keys))) for rows in window]
                if keys
                else window
            )

    def _batches(
        self, differences: Iterator[Difference], size: int, correct: Callable[[Difference], Correction]
    ) -> Iterator[Corrections]:
        while batch := list(_within_budget(islice(differences, size))):
            events, uncounted = list[Correction](), list[Correction]()
            for found in (found for found in batch if found.held or found.wanted):
                (uncounted if found.is_foreign and not self._format.seq_in_header else events).append(
                    correct(found)
                )
            yield Corrections(events, uncounted, self._stream.key, [f.bad_row for f in batch if f.bad_row])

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
        for emit, bodies in with_bodies(self._workers, self._format, rows, info):
            yield from self._as_records(emit, bodies, info)

    def _as_records(self, emit: Emit, bodies: pa.Array | None, info: SourceInfo) -> Iterator[pa.Table]:
        """The rows as records. A bad row has its `BadRow` in the last column.

        An oversized row keeps its record, since it is right for the topic to hold it from under a higher limit.
        """
        problems = self._problems(emit, info)
        bad = {row: orjson.dumps(problem.in_row(emit, row)) for row, problem in problems.items()}
        if good := without_unencodable(emit, problems):
            events = encode(
                self._format, good, info, None, omit=False, bodies=bodies if good is emit else None
            )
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

    def _change(self, found: Difference) -> Correction:
        if found.wanted is None:
            return self._correction(found)
        former = found.held and self._without_hidden(found.held)
        return Correction(
            found.key, found.op, self._reader.parse(found.wanted), former=former, partition=found.partition
        )

    def _correction(self, found: Difference) -> Correction:
        if found.wanted is not None:
            return Correction(
                found.key, Op.SNAPSHOT, self._reader.parse(found.wanted), partition=found.partition
            )
        assert found.held
        record, omitted = self._without_hidden(found.held), tuple(sorted(found.held.omitted))
        return Correction(found.key, Op.DELETE, record, omitted, partition=found.partition)

    def _without_hidden(self, held: LastRecord) -> Record | None:
        return self._reader.without_hidden(held)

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


def _agreeing_keys(
    open_reader: Job[RecordReader], held: pa.Table, wanted: pa.Table, worker: Worker
) -> pa.Array:
    reader, last = open_reader(worker), {row[0]: row for row in _rows(held)}
    keys = [
        key
        for key, value, *_ in _rows(wanted)
        if key in last and _agrees(reader, reader.held(last[key]), value)
    ]
    return pa.array(keys, pa.binary())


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


def _within_budget(differences: Iterable[Difference]) -> Iterator[Difference]:
    """Stops after the difference with which the records reach the size of a batch."""
    size = 0
    for found in differences:
        yield found
        size += len(found.wanted or b"") + (found.held.size if found.held else 0)
        if size >= ScanOptions.max_bytes:
            return


def _rows(table: pa.Table | None) -> Iterator[tuple[Any, ...]]:
    return iter(()) if table is None else zip(*(column.to_pylist() for column in table.columns), strict=True)
