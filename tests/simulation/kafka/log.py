"""One partition: its records, its transaction markers, and what a consumer may see of them."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tests.simulation.kafka.message import Message


@dataclass
class _Span:
    """A producer's records from one of its markers to the next.

    A partition knows nothing else of transactions. So where a marker is lost, the producer's next one settles both.
    """

    start: int
    aborted: bool = False


class _Entry(NamedTuple):
    offset: int
    ms: int
    message: Message | None  # None for a marker.
    span: _Span | None

    @property
    def is_committed_record(self) -> bool:
        """Holds only below the last stable offset."""
        return self.message is not None and not (self.span and self.span.aborted)


class Log:
    def __init__(self, partition: int) -> None:
        self._partition = partition
        self.end = 0
        self._entries: list[_Entry] = []
        self._open: dict[int, _Span] = {}  # By producer id.

    @property
    def last_stable(self) -> int:
        return min((span.start for span in self._open.values()), default=self.end)

    def visible_end(self, committed: bool) -> int:
        return self.last_stable if committed else self.end

    def append(self, batch: list[Message], producer_id: int | None, timestamp=None) -> list[Message]:
        """`producer_id` is None outside a transaction. A `timestamp` replaces the producer's."""
        span = None if producer_id is None else self._open.setdefault(producer_id, _Span(self.end))
        stored = [each.stored_at(self._partition, at, timestamp) for at, each in enumerate(batch, self.end)]
        self._entries += [_Entry(each.offset(), each.timestamp()[1], each, span) for each in stored]
        self.end += len(batch)
        return stored

    def mark(self, producer_id: int, commit: bool, ms: int) -> None:
        if span := self._open.pop(producer_id, None):
            span.aborted = not commit
        self._entries.append(_Entry(self.end, ms, None, None))
        self.end += 1

    def read(self, start: int, count: int, committed: bool) -> tuple[list[Message], int]:
        """Up to `count` records, and the offset to go on from."""
        end, found = self.visible_end(committed), []
        for at in range(self._index(start), self._index(end)):
            entry = self._entries[at]
            if len(found) == count:
                return found, entry.offset
            if entry.message is not None and (entry.is_committed_record or not committed):
                found.append(entry.message)
        return found, max(start, end)

    def first_offset_since(self, ms: int, committed: bool) -> int | None:
        """Markers and aborted records count too."""
        visible = self._entries[: self._index(self.visible_end(committed))]
        return next((entry.offset for entry in visible if entry.ms >= ms), None)

    def compact(self, keep_tombstones: bool) -> None:
        """Keeps each key's last committed record, and all that follows the last stable offset."""
        stable = self._index(self.last_stable)
        last = {entry.message.key(): entry for entry in self._entries[:stable] if entry.is_committed_record}
        kept = [entry for entry in last.values() if keep_tombstones or entry.message.value() is not None]
        self._entries[:stable] = sorted(kept, key=attrgetter("offset"))

    def _index(self, offset: int) -> int:
        return bisect_left(self._entries, offset, key=attrgetter("offset"))
