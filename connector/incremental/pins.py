"""A read of one commit that goes on while later commits are published."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from ...feed.emit import Emit, ScanOptions
from ...feed.snapshots import changed_types
from ...store import threads
from ...store.model import Commit
from ..scan.cursors import NotReady
from ..scan.reads import Read, read_changes, read_rows
from ..scan.scanner import Scanner
from ..state.checkpoint import ALL_OPS, Stream

_Batch = TypeVar("_Batch")
_Since = TypeVar("_Since")

# A live commit that comes while a batch is awaited is found that much later.
_WAIT_SECONDS = 0.02


class Pinned(Generic[_Since]):
    """`since` collects what has changed after the pin."""

    def __init__(
        self, scanner: Scanner, options: ScanOptions, id: str, stream: Stream, commit: Commit, since: _Since
    ) -> None:
        self._scanner, self._options, self.id, self.commit, self.since = scanner, options, id, commit, since
        self._stream, self._seen = stream, commit

    def suits(self, id: str, stream: Stream) -> bool:
        """Whether the stream would still be read in the same way."""
        return id == self.id and self.rows(stream, None) == self.rows(self._stream, None)

    def rows(self, stream: Stream, after_key: bytes | None) -> Read:
        return read_rows(self.id, replace(stream, resume_key=after_key), self.commit, self._options)

    def changes_up_to(self, commit: Commit, after_key: bytes | None) -> Iterator[Emit]:
        """The net changes that it has not seen, also those which `select.ops` leaves out of the topic."""
        seen, self._seen = self._seen, commit
        if seen == commit:
            return iter(())
        stream = replace(self._stream, ops=ALL_OPS, resume_key=after_key)
        sides = self._scanner.snapshots(self._scanner.partitions[stream.partition], seen, commit)
        if {type.id for type in changed_types(*sides)}.isdisjoint(stream.inputs(self.id)):
            return iter(())
        return self._scanner.scan(read_changes(self.id, stream, seen, commit, self._options))

    def next_batch(self, read: Read, open: Callable[[], Iterator[_Batch]]) -> tuple[_Batch | None, bool]:
        """The next batch and whether more follow. It is None too if it is not ready after a short wait."""
        cursors, scan = self._scanner.beside_commits, self._scanner.as_scan(self, read, open)
        cursors.ready.clear()
        if cursors.is_waiting(read.partition):
            threads.current().wait_until_set(cursors.ready, _WAIT_SECONDS)
        try:
            return cursors.take(scan)
        except NotReady:
            return None, True
