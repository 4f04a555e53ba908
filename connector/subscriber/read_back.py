"""The sink of a consumer that can show what it holds. Where it would be truncated, it gets only what is wrong.

A stream stays in the phase `RECONCILE` until its last correction, so a restart from any position in between asks the
consumer again, and finds what is still wrong. A name that its stream gave up has no phase. Its rows are deleted in
batches whose positions still have the truncation to do.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from ...feed.emit import Emit, ScanOptions
from ...store.address import is_branch
from ...store.model import Type
from ..settings.model import Settings
from ..sinks.held_rows import CannotCompare, ConsumerIsBehind, HeldRows
from ..sinks.position import Heading, Name, Position
from ..sinks.sink import EventBatch, Step, Truncate
from ..sinks.subscriber import Delivery, SubscriberSink
from ..state.checkpoint import Phase, ResyncReason, Stream
from ..telemetry.metrics import Metrics
from . import row_comparer
from .shown_rows import BadKeys, ReadBack, shown_rows

log = logging.getLogger("omnifeed")

# After these the table may have another key than the consumer knows, which is no fault of the consumer's.
_MAY_CHANGE_THE_KEY = (ResyncReason.SCHEMA_CHANGE, ResyncReason.SELECTION, ResyncReason.VIEW)


class ReadBackSink(SubscriberSink, HeldRows):
    def __init__(
        self, settings: Settings, metrics: Metrics, position: Position | None, read_back: ReadBack
    ) -> None:
        super().__init__(settings, metrics, position)
        self._read_back = read_back
        self._compared: set[str] = set()  # The streams whose rows are corrections.
        self._not_shown: set[Name] = set()  # The truncations for which the consumer was asked already.
        self._deletes: Iterator[Delivery] = iter(())

    def corrections(self, id: str, stream_rows: Iterable[Emit], size: int) -> Iterator[Emit]:
        assert self.committed
        stream = self.committed.streams[id]
        heading = Heading.of(stream, self.committed.offsets[stream.partition].commit)
        if any(delivery.heading.name == heading.name for delivery in self._queue):
            raise ConsumerIsBehind
        shown = self._shown(heading) if self.truncates else None
        if shown is None:
            raise CannotCompare
        self._truncations.pop(heading.name, None)
        self._compared.add(id)
        return _unless_rekeyed(
            stream, row_comparer.corrections(stream.type(id), stream.key, shown, stream_rows, size)
        )

    def write(self, step: Step) -> None:
        streams = step.checkpoint.streams
        for record in step.records:
            if isinstance(record, Truncate) and not streams[record.stream].dropped:
                self._not_shown.add(Heading.of(streams[record.stream], record.commit).name)
        super().write(step)
        for record in step.records:
            if isinstance(record, EventBatch) and record.source.type.id in self._compared:
                self._note_correction(record, step)
        self._compared = {
            id for id in self._compared if id in streams and streams[id].phase is Phase.RECONCILE
        }

    def take(self) -> Delivery | None:
        delivery = next(self._deletes, None) or self._next_or_its_first_deletes()
        if delivery:
            self.reached = delivery.position
        return delivery

    def _note_correction(self, batch: EventBatch, step: Step) -> None:
        """A comparison that found nothing still gives a batch, so that its position can be stored."""
        assert isinstance(batch.rows, Emit)
        heading = Heading.of(step.checkpoint.streams[batch.source.type.id], batch.source.commit)
        if not len(batch.rows):
            self._append(heading, batch.rows, step.checkpoint)
        for delivery in self._queue:
            if delivery.rows is batch.rows:
                delivery.corrects = True

    def _next_or_its_first_deletes(self) -> Delivery | None:
        before, delivery = self.reached, super().take()
        if delivery is None or not delivery.truncate:
            return delivery
        if delivery.heading.name in self._not_shown:
            self._not_shown.remove(delivery.heading.name)
            return delivery
        assert before
        self.reached = before  # In case the consumer's function raises.
        shown = self._shown(delivery.heading)
        if shown is None:
            return delivery
        self._deletes = _as_deletes(delivery, shown, before)
        return next(self._deletes)

    def _shown(self, heading: Heading) -> Iterator[pa.Table] | None:
        """The function is given only a name, so it is not asked for one that several streams have."""
        assert self.committed
        if is_branch(heading.partition):  # The function shows the rows of the main branch.
            return None
        for stream in self.committed.trunk_streams.values():
            is_namesake = stream.selected and stream.name == heading.type
            if is_namesake and Heading.of(stream, heading.commit).name != heading.name:
                log.warning("Several types are named %s, so `read_back` is not asked for it.", heading.type)
                return None
        return shown_rows(self._read_back, heading.type)


def _unless_rekeyed(stream: Stream, corrections: Iterator[Emit]) -> Iterator[Emit]:
    try:
        yield from corrections
    except BadKeys as error:
        if stream.key and stream.reason not in _MAY_CHANGE_THE_KEY:
            raise
        log.warning("%s is truncated, since its key may have changed. %s", stream.name, error)
        raise CannotCompare from error


def _as_deletes(truncation: Delivery, shown: Iterator[pa.Table], before: Position) -> Iterator[Delivery]:
    """The same without `truncate`, after a delete for each row that the consumer holds under that name."""
    heading, after = truncation.heading, truncation.position
    # Its own position is past its rows, if it has any.
    position = before if truncation.rows else replace(after, truncations=(heading, *after.truncations))
    type = Type(heading.kind, heading.type, heading.type)
    for rows in row_comparer.deletes(type, heading.key, shown, ScanOptions.max_rows):
        yield Delivery(heading, rows, False, position, ends_commit=False, corrects=True)
    yield replace(truncation, truncate=False, corrects=True)
