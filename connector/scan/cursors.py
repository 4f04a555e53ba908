"""Scans that are under way. A task asks for one batch, but a scan sorts many, so it stays open for the next task."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from ...feed.diff.size import Size
from ...store import threads
from ...store.errors import OmnifeedError

_Batch = TypeVar("_Batch")

# A batch that comes within this time is waited for, so that a small commit is one turn.
_GRACE_SECONDS = 0.05
_SHORT_SCANS = 8
_LONG_SCANS = 2
_SMALLER = 10


class NotReady(Exception):
    """The batch is still being read, or its scan is waiting for memory. Another partition can have a turn meanwhile."""


@dataclass
class Scan(Generic[_Batch]):
    task: object  # The task that asks for its next batch.
    partition: str
    stream: str
    open: Callable[[], Iterator[_Batch]]
    estimate: Callable[[], Size]

    @cached_property
    def size(self) -> Size:
        try:
            return self.estimate()
        except OmnifeedError:  # The scan itself hits the same error, and reports it.
            return Size(0, 0)


class _Cursor(Generic[_Batch]):
    """It reads one batch ahead, to know whether the batch that it hands over is the last."""

    def __init__(self, scan: Scan[_Batch]) -> None:
        self.scan, self._batches = scan, scan.open()
        self._ahead: list[_Batch | OmnifeedError | None] = []
        self.reading: Future[tuple[_Batch | None, bool]] | None = None

    def has_more(self) -> bool:
        if not self._ahead:
            try:
                self._ahead.append(next(self._batches, None))
            except OmnifeedError as error:
                # The error is raised later, after the batches that came before it.
                self._ahead.append(error)
        return self._ahead[0] is not None

    def take(self) -> tuple[_Batch | None, bool]:
        if not self.has_more():
            return None, False
        batch = self._ahead.pop()
        if isinstance(batch, OmnifeedError):
            raise batch
        return batch, self.has_more()


class Cursors:
    """Runs each scan on the pipeline's own thread."""

    def __init__(self) -> None:
        self._open: dict[str, _Cursor[Any]] = {}
        #: Set while the scans are being ended. A scan looks at it between two reads.
        self.closing = threading.Event()

    def take(self, scan: Scan[_Batch]) -> tuple[_Batch | None, bool]:
        """The next batch, if there is one, and whether more follow."""
        cursor = self._continued(scan) or _Cursor(scan)
        batch, more = cursor.take()
        if more:
            self._open[scan.stream] = cursor
        return batch, more

    def has_batch(self, scan: Scan[Any]) -> bool:
        self._open[scan.stream] = cursor = self._continued(scan) or _Cursor(scan)
        return cursor.has_more()

    def continues_as(self, stream: str, task: object) -> None:
        self._open[stream].scan.task = task

    def forget(self, partition: str) -> None:
        self._open = {id: cursor for id, cursor in self._open.items() if cursor.scan.partition != partition}

    def close(self) -> None:
        self._open = {}

    def _continued(self, scan: Scan[_Batch]) -> _Cursor[_Batch] | None:
        cursor = self._open.pop(scan.stream, None)
        return cursor if cursor and cursor.scan.task == scan.task else None


class BackgroundCursors(Cursors):
    """Runs each scan on another thread, so that a long sort holds up no other partition.

    Each open scan holds memory, so two long ones run at once, and two more only if they are a tenth of the size of
    all that are running. So a partition waits only for work of about its own size. Short scans are counted apart.
    """

    def __init__(self, batch_rows: int) -> None:
        super().__init__()
        self._batch_rows = batch_rows
        self._pool: Executor | None = None
        self._queued: dict[str, Scan[Any]] = {}  # By partition.
        self._current: dict[str, str] = {}  # By partition, the stream whose batch was last asked for.
        #: Set whenever a batch becomes ready.
        self.ready = threading.Event()

    def take(self, scan: Scan[_Batch]) -> tuple[_Batch | None, bool]:
        cursor, grace = self._continued(scan), 0.0
        self._current[scan.partition] = scan.stream
        self._queued.pop(scan.partition, None)
        if cursor is None:
            if not self._has_room(scan):
                self._queued[scan.partition] = scan
                raise NotReady
            cursor, grace = _Cursor(scan), _GRACE_SECONDS
        reading = cursor.reading = cursor.reading or self._read(cursor)
        if not threads.current().wait_until_done(reading, grace):
            self._open[scan.stream] = cursor
            raise NotReady
        batch, more = reading.result()
        if more:
            self._open[scan.stream], cursor.reading = cursor, self._read(cursor)
        return batch, more

    def is_waiting(self, partition: str) -> bool:
        """Whether asking for the partition's next batch would raise `NotReady`."""
        if cursor := self._cursor_of(partition):
            return bool(cursor.reading and not cursor.reading.done())
        return partition in self._queued and not self._has_room(self._queued[partition])

    def scan_of(self, partition: str) -> Scan[Any] | None:
        """The scan that the partition is in the middle of."""
        cursor = self._cursor_of(partition)
        return cursor.scan if cursor else None

    def forget(self, partition: str) -> None:
        super().forget(partition)
        self._queued.pop(partition, None)
        self._current.pop(partition, None)

    def _cursor_of(self, partition: str) -> _Cursor[Any] | None:
        return self._open.get(self._current[partition]) if partition in self._current else None

    def close(self) -> None:
        if self._pool:
            self.closing.set()
            self._pool.shutdown(cancel_futures=True)
            self.closing.clear()
        self._open, self._queued, self._current, self._pool = {}, {}, {}, None

    def _has_room(self, scan: Scan[Any]) -> bool:
        if len(self._open) < _LONG_SCANS:
            return True
        long = [work for cursor in self._open.values() if (work := cursor.scan.size.work) > self._batch_rows]
        if scan.size.work <= self._batch_rows:
            return len(self._open) - len(long) < _SHORT_SCANS
        return len(long) < _LONG_SCANS or (
            len(long) < 2 * _LONG_SCANS and scan.size.work * _SMALLER <= min(long)
        )

    def _read(self, cursor: _Cursor[_Batch]) -> Future[tuple[_Batch | None, bool]]:
        self._pool = self._pool or threads.current().executor(_SHORT_SCANS + 2 * _LONG_SCANS, "reader")
        reading = self._pool.submit(cursor.take)
        reading.add_done_callback(lambda _: self.ready.set())
        return reading
