"""Compares the topic of a table that has no key with that table, by how many copies of each row they hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from ...feed.emit import Emit, ScanOptions
from ...feed.sort.merge import ORDER, Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from ...store.model import ROW_HASH, Commit
from ..formats.events import BYTES
from ..formats.format import Record
from ..sinks.topic_store import StoredRecord
from ..state.checkpoint import Redaction, Stream
from .comparer import Difference, TopicComparer
from .record_reader import LastRecord, is_treated

# A row stands for some events of one key, and has the last of them that added a copy. Together they turn a count of n
# into max(n + net, least), since a consumer cannot delete a row that it does not hold.
_SCHEMA = pa.schema(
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
            yield pa.table([*records.columns, ones, ones], schema=_SCHEMA)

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
                yield pa.table([list(column) for column in zip(*events, strict=True)], schema=_SCHEMA)

    def _is_hashed(self, record: StoredRecord) -> bool:
        return self._serializer.key_has(record.key or b"", self._topic, ROW_HASH)

    def _other_keys(self, commit: Commit) -> Iterator[Difference]:
        """The keys that are left from when the table had one, or that someone else wrote."""
        keyed = copy(self)
        keyed._read_back = lambda topic: (
            [r for r in stored if not self._is_hashed(r)] for stored in self._read_back(topic)
        )
        return keyed.extra_keys((), commit)

    def _without_hidden(self, held: LastRecord) -> Record | None:
        """A delete repeats its row whole, so that consumers can match it, unless a newer rule hides some of it."""
        properties = (held.record and self._format.properties(held.record)) or {}
        then, names = self._reader.treatments_at(held.seq), self._reader.names_since(held.seq)
        now = self._reader.treatments
        newly_hidden = not all(is_treated(then.get(n), now.get(names.get(n, n) or n)) for n in properties)
        # A column that is excluded now is announced as dropped, so its earlier names cannot be traced.
        untraced = Redaction.EXCLUDE in now.values() and any(
            names.get(name, name) not in now for name in properties
        )
        return super()._without_hidden(held) if newly_hidden or untraced else held.record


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
    return pa.table([*kept.columns[:4], np.add.reduceat(net, starts), least], schema=_SCHEMA)


def _counts(rows: pa.Table | None, at: Indices) -> Indices:
    """The count starts at 0, and `least` is never below `net`."""
    return np.zeros(len(at), np.int64) if rows is None else np.where(at >= 0, rows["least"].to_numpy()[at], 0)


def _record(rows: pa.Table | None, at: int) -> tuple[Any, ...]:
    assert rows is not None
    return tuple(column[at].as_py() for column in rows.columns[:4])
