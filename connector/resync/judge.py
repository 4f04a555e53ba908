"""Compares the keys that digests could not settle by their values. It sorts records beside rows, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import Emit
from ...feed.sort.merge import ORDER, Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from ..formats.dead_letters import BadRow
from ..formats.events import BYTES
from ..publishing.screening import DeadLetterIndex
from ..telemetry.comparison_progress import ComparisonProgress
from ..workers.encoding import FEW_BYTES
from ..workers.pool import Workers, unshared
from ..workers.worker import Job, Worker
from .difference import Difference
from .record_reader import LastRecord, RecordReader, StoredRow
from .table_records import TableRecords, table_of

#: The columns of a `StoredRow`.
STORED = pa.schema({ORDER: pa.binary(), "value": BYTES, "seq": pa.int64(), "omitted": pa.binary()})

#: Gives some keys' records in the topic's order, as often as it is called.
Stored = Callable[[], Iterable[list[StoredRow]]]
#: The topic's last records and the table's, for one range of keys.
_Window = Sequence[pa.Table | None]


class Judge:
    """For a table with a key, whose topic must hold each row as its key's last record."""

    def __init__(
        self,
        reader: RecordReader,
        records: TableRecords,
        letters: DeadLetterIndex,
        progress: ComparisonProgress,
        *,
        later: range,
        memory: int,
        workers: Workers | None,
    ) -> None:
        self._reader, self._records, self._letters, self._progress = reader, records, letters, progress
        self._later, self._memory, self._workers = later, memory, workers
        self.dead_lettered = 0

    def differences(self, stored: Stored, rows: Iterable[Emit]) -> Iterator[Difference]:
        records = map(_with_lengths, self._records.records(rows, self._workers))
        by_key = sort_batches(records, self._memory, Combine(_end_to_end))
        for held, wanted in self._without_agreeing(windows([self._last_records(stored), by_key])):
            last = {row[0]: StoredRow(*row) for row in rows_of(held)}
            for key, values, bad in rows_of(wanted):
                found = self._reader.held(last.pop(key)) if key in last else None
                if not _agrees(self._reader, found, values):
                    yield from self._wanting(key, found, _split(values)[-1], bad)
                self._progress.done += 1
            yield from self._extra(last.values())

    def extra_keys(self, stored: Stored, rows: Iterable[Emit]) -> Iterator[Difference]:
        keys = (pa.table({ORDER: self._records.keys(emit).cast(pa.binary())}) for emit in rows)
        for held, wanted in windows([self._last_records(stored), sort_batches(keys, self._memory)]):
            if held is not None:
                joined = join(held, wanted)
                extra = held.take(joined.left[joined.right < 0])
                yield from self._extra(StoredRow(*row) for row in rows_of(extra))

    def _extra(self, rows: Iterable[StoredRow]) -> Iterator[Difference]:
        for row in rows:
            if held := self._reader.held(row):
                yield self._difference(row.key, held, None)
            self._progress.done += 1

    def _wanting(
        self, key: bytes, held: LastRecord | None, value: bytes, bad: bytes | None
    ) -> Iterator[Difference]:
        """The difference for a row that the topic lacks, unless a dead letter accounts for it."""
        if bad is None:
            yield self._difference(key, held, value)
            return
        bad_row = BadRow(**orjson.loads(bad))
        if held is None and self._letters.take(bad_row.id):
            self.dead_lettered += 1
        else:
            yield self._difference(key, held, None, bad_row)

    def _difference(
        self, key: bytes, held: LastRecord | None, wanted: bytes | None, bad_row: BadRow | None = None
    ) -> Difference:
        stored_key, partition = self._records.split_key(key)
        return Difference(stored_key, held, wanted, bad_row, partition)

    def _last_records(self, stored: Stored) -> Iterator[pa.Table]:
        batches = self._reader.without_later_events(stored(), self._later)
        return sort_batches((table_of(rows, STORED) for rows in batches if rows), self._memory)

    def _without_agreeing(self, ranges: Iterable[_Window]) -> Iterator[_Window]:
        """Has workers find the keys whose records agree, and leaves those out. After a new column, that is all keys."""
        if self._workers is None:
            yield from ranges
            return
        for window, keys in self._workers.ahead(ranges, self._job):
            if keys is None:
                yield window
                continue
            self._progress.done += len(keys)
            yield [rows and rows.filter(pc.invert(pc.is_in(rows[ORDER], keys))) for rows in window]

    def _job(self, window: _Window) -> Job[pa.Array] | None:
        held, wanted = window
        if held is None or wanted is None or wanted.nbytes < FEW_BYTES:
            return None
        return partial(_agreeing_keys, self._reader.for_worker(), unshared(held), unshared(wanted))


def rows_of(table: pa.Table | None) -> Iterator[tuple[Any, ...]]:
    if table is None:
        return iter(())
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def _agrees(reader: RecordReader, held: LastRecord | None, wanted: bytes) -> bool:
    """`wanted` has several records if it has every row of a repeated key."""
    if held is None:
        return False
    return any(reader.agrees(held, reader.parse(value)) for value in _split(wanted) if value)


def _agreeing_keys(
    open_reader: Job[RecordReader], held: pa.Table, wanted: pa.Table, worker: Worker
) -> pa.Array:
    reader, last = open_reader(worker), {row[0]: StoredRow(*row) for row in rows_of(held)}
    keys = [
        key
        for key, values, _ in rows_of(wanted)
        if key in last and _agrees(reader, reader.held(last[key]), values)
    ]
    return pa.array(keys, pa.binary())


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
