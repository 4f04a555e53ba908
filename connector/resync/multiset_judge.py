"""Compares the topic of a table that has no key with that table, by how many copies of each row they hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from ...feed.emit import Emit
from ...feed.sort.merge import Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from ...store.model import ROW_HASH
from .difference import Difference
from .judge import STORED, Judge, Stored
from .record_reader import StoredRow
from .table_records import table_of

# A row stands for some events of one key, and has the last of them that added a copy. Together they turn a count of n
# into max(n + net, least), since a consumer cannot delete a row that it does not hold.
_COUNTS = [pa.field("net", pa.int64()), pa.field("least", pa.int64())]
_EVENTS = pa.schema([*STORED, *_COUNTS])


class MultisetJudge(Judge):
    """A record's key is the hash of its row, so records with equal keys have equal rows, and only counts can differ."""

    def differences(self, stored: Stored, rows: Iterable[Emit]) -> Iterator[Difference]:
        """One for each copy that is missing or extra."""
        sides = self._topic_events(stored), self._table_events(rows)
        for held, wanted in windows([sort_batches(side, self._memory, Combine(_add_up)) for side in sides]):
            joined = join(held, wanted)
            surplus = _counts(held, joined.left) - _counts(wanted, joined.right)
            for at in np.flatnonzero(surplus).tolist():
                copies = int(surplus[at])
                if copies > 0:
                    row = StoredRow(*_record(held, joined.left[at]))
                    yield from repeat(self._difference(row.key, self._reader.held(row), None), copies)
                    continue
                key, value, bad = _record(wanted, joined.right[at])
                for _ in range(-copies):
                    yield from self._wanting(key, None, value, bad)
            self._progress.done += len(surplus)
        yield from self.extra_keys(lambda: self._with_other_keys(stored), ())

    def _table_events(self, rows: Iterable[Emit]) -> Iterator[pa.Table]:
        for records in self._records.records(rows, self._workers):
            ones = np.ones(len(records), np.int64)
            yield pa.table([*records.columns, ones, ones], schema=pa.schema([*records.schema, *_COUNTS]))

    def _topic_events(self, stored: Stored) -> Iterator[pa.Table]:
        for rows in stored():
            events = [event for event in map(self._event, filter(self._is_hashed, rows)) if event]
            if events:
                yield table_of(events, _EVENTS)

    def _event(self, row: StoredRow) -> tuple[object, ...] | None:
        held = self._reader.held(row, deletes=True)
        if held is None or not held.record or held.seq in self._later:
            return None
        if self._reader.is_delete(held):
            return row.key, None, None, None, -1, 0
        return *row, 1, 1

    def _with_other_keys(self, stored: Stored) -> Iterator[list[StoredRow]]:
        """The records that are left from when the table had a key, or that someone else wrote."""
        for rows in stored():
            yield [row for row in rows if not self._is_hashed(row)]

    def _is_hashed(self, row: StoredRow) -> bool:
        key, _ = self._records.split_key(row.key)
        return self._records.format.serializer.key_has(key, self._records.info.topic, ROW_HASH)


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
    return pa.table([*kept.columns[:-2], np.add.reduceat(net, starts), least], schema=rows.schema)


def _counts(rows: pa.Table | None, at: Indices) -> Indices:
    """The count starts at 0, and `least` is never below `net`."""
    return np.zeros(len(at), np.int64) if rows is None else np.where(at >= 0, rows["least"].to_numpy()[at], 0)


def _record(rows: pa.Table | None, at: int) -> tuple[Any, ...]:
    assert rows is not None
    return tuple(column[at].as_py() for column in rows.columns[:-2])
