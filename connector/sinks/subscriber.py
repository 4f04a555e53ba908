"""Queues a pipeline's rows for a consumer in this process, as Arrow, each batch with the position after it.

The consumer's rows cannot be read back, so they are never reconciled. They are truncated and sent again instead.
"""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from ...feed.emit import Emit
from ..formats.dead_letters import for_log
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint, Phase
from ..state.phases import PENDING
from ..telemetry.metrics import Metrics, Tally
from .position import Heading, HeldStreams, Name, Position
from .sink import DeadLetter, EventBatch, Sink, Step, Truncate

log = logging.getLogger("omnifeed")

# While a batch waits to learn whether it ends its commit, at most this many of other tables queue behind it.
_LOOK_AHEAD = 8


@dataclass
class Delivery:
    heading: Heading
    rows: Emit | None
    truncate: bool
    position: Position
    ends_commit: bool | None = None  # None until the steps after it have shown which it is.
    corrects: bool = (
        False  # Its rows take the place of a truncation, since the consumer showed what it holds.
    )


class SubscriberSink(Sink):
    def __init__(self, settings: Settings, metrics: Metrics, position: Position | None = None) -> None:
        self.committed = position and position.checkpoint
        #: The position after every batch that was taken, and after any steps without rows that followed.
        self.reached = position
        self._metrics = metrics
        # A consumer that selects no deletes keeps its rows for ever, as a topic would.
        self.truncates = "delete" in settings.select.ops
        self._truncations = {heading.name: heading for heading in position.truncations} if position else {}
        self._queue: deque[Delivery] = deque()
        self._unended: dict[str, Heading] = {}  # By partition, the last batch of a commit that has not ended.
        self._held = HeldStreams()
        if position:
            self._held.move_to(position.checkpoint)
            self._resume(position.checkpoint)

    def load(self) -> Checkpoint | None:
        return self.committed

    def write(self, step: Step) -> None:
        checkpoint, tally = step.checkpoint, Tally(step.commits)
        batches = [record for record in step.records if isinstance(record, EventBatch) and len(record.rows)]
        assert len(batches) <= 1, "A step has one checkpoint, so no position lies between two of its batches."
        for letter in (record for record in step.records if isinstance(record, DeadLetter)):
            log.warning("Dead letter: %s", for_log(letter.row, letter.source))
        lost = self._held.move_to(checkpoint)
        if self.truncates:
            self._note_truncations(step, lost)
        for batch in batches:
            self._queue_rows(batch, checkpoint, tally)
        self._queue_truncations(checkpoint)
        self._end_commits(checkpoint)
        self.committed = checkpoint
        if self._queue:
            self._queue[-1].position = self._position(checkpoint)
        else:
            self.reached = self._position(checkpoint)
        self._metrics.delivered(tally)

    def flush(self) -> None:
        """No more steps are coming for now, so no batch waits for them."""
        for delivery in self._queue:
            delivery.ends_commit = bool(delivery.ends_commit)

    def take(self) -> Delivery | None:
        """The next batch, or None if that needs another step."""
        queue = self._queue
        if not queue or (queue[0].ends_commit is None and len(queue) <= _LOOK_AHEAD):
            return None
        self.reached = queue[0].position
        return queue.popleft()

    def _resume(self, checkpoint: Checkpoint) -> None:
        for stream in checkpoint.streams.values():
            # The rest of a scan may hold no row that is published, and its commit must still be ended.
            if stream.resume_key is not None and (offset := checkpoint.offsets.get(stream.partition)):
                self._unended[stream.partition] = Heading.of(stream, offset.open_commit or offset.commit)
        self._queue_truncations(checkpoint)
        self._end_commits(checkpoint)

    def _note_truncations(self, step: Step, lost: Mapping[Name, str]) -> None:
        """The pipeline says which streams start again. `lost` has the names that their streams gave up in this step."""
        before, after, held = self.committed, step.checkpoint, self._held.ids
        for name, id in lost.items():
            # An id that is gone while its name stays is the same stream, reached by another route.
            if before and (id in after.streams or name not in held):
                stream = before.streams[id]
                offset = after.offsets.get(stream.partition) or before.offsets[stream.partition]
                self._truncations[name] = Heading.of(stream, offset.open_commit or offset.commit)
        for record in step.records:
            if isinstance(record, Truncate) and record.stream in held.values():
                heading = Heading.of(after.streams[record.stream], record.commit)
                self._truncations[heading.name] = heading

    def _queue_rows(self, batch: EventBatch, checkpoint: Checkpoint, tally: Tally) -> None:
        assert isinstance(batch.rows, Emit), "Only a sink that keeps records is sent corrections."
        stream = checkpoint.streams[batch.source.type.id]
        delivery = self._append(Heading.of(stream, batch.source.commit), batch.rows, checkpoint)
        if stream.resume_key is not None:  # The stream's scan has more.
            delivery.ends_commit = False
        tally.count(batch.source.type, batch.rows.ops)

    def _queue_truncations(self, checkpoint: Checkpoint) -> None:
        """A truncation waits for its stream's first rows, and goes alone if none are coming."""
        held = self._held.ids
        for name, heading in list(self._truncations.items()):
            if name not in held or checkpoint.streams[held[name]].phase is Phase.LIVE:
                self._append(heading, None, checkpoint)

    def _append(self, heading: Heading, rows: Emit | None, checkpoint: Checkpoint) -> Delivery:
        last = self._unended.get(heading.partition)
        if last and last.commit != heading.commit:
            self._end_commit(last)
        elif last and (queued := self._queued(last)):
            queued.ends_commit = False
        truncate = self._truncations.pop(heading.name, None) is not None
        self._unended[heading.partition] = heading
        self._queue.append(delivery := Delivery(heading, rows, truncate, self._position(checkpoint)))
        return delivery

    def _end_commits(self, checkpoint: Checkpoint) -> None:
        """A commit ends with its transaction, or with the snapshot that its schema change calls for."""
        for partition, last in list(self._unended.items()):
            offset = checkpoint.offsets.get(partition)
            if not (offset and (offset.transaction or checkpoint.streams_in(partition, *PENDING))):
                self._end_commit(last)

    def _end_commit(self, last: Heading) -> None:
        del self._unended[last.partition]
        if queued := self._queued(last):
            queued.ends_commit = True
            return
        # The last batch was taken while more were expected, so one without rows must tell of the end.
        position = self._queue[-1].position if self._queue else self.reached
        assert position
        self._queue.append(Delivery(last, None, False, position, True))

    def _queued(self, heading: Heading) -> Delivery | None:
        return next((delivery for delivery in reversed(self._queue) if delivery.heading is heading), None)

    def _position(self, checkpoint: Checkpoint) -> Position:
        return Position(checkpoint, tuple(self._truncations.values()))
