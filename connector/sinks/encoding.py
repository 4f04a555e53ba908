"""Turns a step's records into bytes, for the sinks that need them."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import orjson
import pyarrow as pa

from ...feed.emit import Emit
from ..formats.by_name import open_format
from ..formats.corrections import Corrections, encode_corrections, oversized_updates
from ..formats.events import DeadLetterMessage, Events, Message, encode, refusals
from ..formats.format import Share, SourceInfo
from ..formats.refusals import Limit, Refused
from ..formats.registry_access import RegistryAccess
from ..formats.runs import encode_run
from ..settings.model import Settings
from ..telemetry.metrics import Metrics
from ..telemetry.sources import source_of
from ..workers.encoding import with_bodies
from ..workers.pool import Workers
from .sink import DeadLetter, EventBatch, Metadata, Sink, Truncate


@dataclass(frozen=True, kw_only=True)
class EncodedBatch(EventBatch):
    """One commit's batch in a run, whose `events` were encoded together with those of the others."""

    events: Events


class Encoder:
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        limit_of: Callable[[str], Limit | None],
        access: RegistryAccess = RegistryAccess.REGISTER,
        workers: Workers | None = None,
    ) -> None:
        """`limit_of` gives the size of the largest record that a topic takes. The `workers` encode and compare for it."""
        self.workers = workers
        self.format, self._omit = open_format(settings, access), settings.on_oversized == "omit"
        self._metrics, self.limit_of = metrics, limit_of
        # What workers have written, by the `id` of its batch. An entry goes when its batch does.
        self._bodies: dict[int, tuple[SourceInfo, pa.Array]] = {}
        # Rows that do not fit are then left out earlier, so this only shortens the before images of deletes.
        self._omit_in_corrections = self._omit or settings.on_bad_row == "dead_letter"

    def ahead(self, batches: Iterator[Emit], source: SourceInfo) -> Iterator[Emit]:
        """Passes on a scan's batches, which are about to be written, and has the workers encode them meanwhile."""
        for batch, bodies in with_bodies(self.workers, self.format, batches, source):
            if bodies is not None:
                self._bodies[id(batch)] = source.unnumbered(), bodies
                weakref.finalize(batch, self._bodies.pop, id(batch), None)
            yield batch

    def batches_of_run(self, emit: Emit, shares: Sequence[Share]) -> list[EncodedBatch] | None:
        """None if a row cannot be published as it is."""
        started = time.perf_counter()
        encoded = encode_run(self.format, emit, shares, self.limit_of(shares[0].info.topic))
        self._metrics.spent("encode", time.perf_counter() - started)
        if encoded is None:
            return None
        return [
            EncodedBatch(share.info, emit.slice(share.start, share.stop), events=events)
            for share, events in zip(shares, encoded, strict=True)
        ]

    def events(self, batch: EventBatch) -> list[Events]:
        if isinstance(batch, EncodedBatch):
            return [batch.events]
        started, limit = time.perf_counter(), self.limit_of(batch.source.topic)
        if isinstance(batch.rows, Corrections):
            return encode_corrections(
                self.format, batch.rows, batch.source, limit, omit=self._omit_in_corrections
            )
        ready = self._bodies.pop(id(batch.rows), None)
        bodies = ready[1] if ready and ready[0] == batch.source.unnumbered() else None
        events = encode(self.format, batch.rows, batch.source, limit, omit=self._omit, bodies=bodies)
        if batch.last:
            last = self.format.mark_last(events.values[-1].as_py(), events.topic)
            events = events.with_values({len(events) - 1: last})
        self._metrics.spent("encode", time.perf_counter() - started)
        return [events]

    def refusals(self, batch: EventBatch) -> Mapping[int, Refused]:
        limit = self.limit_of(batch.source.topic)
        if isinstance(batch.rows, Corrections):
            return {} if self._omit else oversized_updates(self.format, batch.rows, batch.source, limit)
        return refusals(self.format, batch.rows, batch.source, limit, omit=self._omit)

    def records(self, record: EventBatch | Metadata | Truncate) -> list[Events] | list[Message]:
        assert not isinstance(record, Truncate), "A sink that keeps records is reconciled instead."
        if isinstance(record, EventBatch):
            return self.events(record)
        return [self.message(record)]

    def message(self, record: Metadata) -> Message:
        parts = record.topic, orjson.dumps(record.key), orjson.dumps(record.value)
        if isinstance(record, DeadLetter):
            type = record.source.type
            return DeadLetterMessage(
                *parts, type.name, record.row.cause, record.in_snapshot, source_of(type.id)
            )
        return Message(*parts)


class EncodingSink(Sink):
    """A sink that writes records in the settings' format. The pipeline asks its encoder which rows it would refuse."""

    encoder: Encoder
