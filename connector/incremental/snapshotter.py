"""Publishes the next chunk of an incremental snapshot."""

import logging
from collections.abc import Iterator
from typing import Any

from ...feed.emit import Emit, ScanOptions
from ...store.errors import Gap, Halt, Reason
from ...store.filters import BadFilter
from ...store.model import Commit
from ..formats.corrections import Corrections
from ..publishing.batches import publish_batch, publish_corrections
from ..publishing.sequencer import Sequencer, now_ms
from ..resync.comparison import Comparisons
from ..scan.scanner import Scanner
from ..state.advance import Update
from ..state.checkpoint import Incremental, Progress, Stream
from ..state.phases import Trigger
from ..state.updates.incremental import (
    ChunkPublished,
    ConditionDropped,
    ExtraKeysDeleted,
    IncrementalFinished,
    IncrementalTakenUp,
)
from ..state.updates.streams import Triggered
from ..state.updates.transactions import TransactionBegan, TransactionEnded
from ..telemetry.metrics import Metrics, snapshot_label
from ..telemetry.sources import source_of
from .conditions import check_condition, narrowed, only_matching
from .deletes import NewKeys
from .pins import Pinned
from .rows import ChangedRows

log = logging.getLogger("omnifeed")

_DELETES_PER_CHUNK = 1000


class Snapshotter:
    """A partition has one pin at a time. Each method raises `Gap` only if the offset itself cannot be read."""

    def __init__(
        self,
        sequencer: Sequencer,
        scanner: Scanner,
        comparisons: Comparisons | None,
        options: ScanOptions,
        metrics: Metrics,
    ) -> None:
        self._sequencer, self._scanner, self._comparisons = sequencer, scanner, comparisons
        self._options, self._metrics = options, metrics
        self._pins: dict[str, Pinned[Any]] = {}

    def publish_next(self, id: str) -> None:
        """It publishes nothing if the chunk is not ready yet."""
        stream = self._sequencer.streams[id]
        if self._sequencer.undelivered_commits:
            self._sequencer.flush()  # Otherwise they would wait until chunks have filled the Kafka transaction.
        try:
            if _left(stream).deletes:
                self._publish_deletes(id, stream)
            else:
                self._publish_rows(id, stream)
        except Gap:
            pin = self._pins.get(stream.partition)
            self.unpin(stream.partition)
            if pin is None or pin.commit == self._offset(stream):
                raise

    def unpin(self, partition: str) -> None:
        self._pins.pop(partition, None)
        self._scanner.beside_commits.forget(partition)

    def unpin_if_outdated(self, partition: str) -> None:
        """Before a commit ends. A net diff would not show that a column was dropped, and came back without its values."""
        if pin := self._pins.get(partition):
            stream = self._sequencer.streams.get(pin.id)
            if stream is None or stream.incremental is None or stream.former_columns is not None:
                self.unpin(partition)

    # The deletes.

    def _publish_deletes(self, id: str, stream: Stream) -> None:
        sequencer, comparisons = self._sequencer, self._comparisons
        if comparisons is None or "delete" not in stream.ops:
            sequencer.apply(ExtraKeysDeleted(id))
            return
        pin: Pinned[NewKeys] = self._pin_of(id, stream, NewKeys) or self._new_pin(
            id, stream, NewKeys(stream, comparisons.encoder.format)
        )
        pin.since.add(pin.changes_up_to(self._offset(stream), None))
        if pin.since.is_full:
            log.warning(
                "%s gains rows too fast to be compared beside its commits, so they wait.", stream.name
            )
            self.unpin(stream.partition)
            sequencer.apply(Triggered(id, Trigger.KEYS_OUTDATED, _left(stream).reason))
            return
        found, more = pin.next_batch(pin.rows(stream, None), lambda: self._extra_keys(comparisons, pin))
        if found is not None:
            publish_corrections(
                sequencer,
                id,
                pin.since.applied_to(found),
                self._begin(stream),
                then=self._ending(id, None, 0),
            )
        if not more:
            self.unpin(stream.partition)
            sequencer.apply(ExtraKeysDeleted(id))

    def _extra_keys(self, comparisons: Comparisons, pin: Pinned[NewKeys]) -> Iterator[Corrections]:
        self._sequencer.flush()  # The topic is read as consumers see it, so it must hold all that was published.
        streams = self._sequencer.streams
        comparison = comparisons.of(pin.id, streams[pin.id], streams, pin.commit)
        size = min(_DELETES_PER_CHUNK, self._options.max_rows)
        return comparison.comparer.corrections(comparison.extra_keys(), size)

    # The rows.

    def _publish_rows(self, id: str, stream: Stream) -> None:
        pin: Pinned[ChangedRows] | None = self._pin_of(id, stream, ChangedRows)
        if pin is None:
            self._take_up(id, stream)
            return
        left = _left(stream)
        try:
            pinned, rows, more = self._next_rows(pin, stream)
        except Halt as halt:
            if left.where is None or halt.reason is not Reason.SETTINGS:
                raise
            self._drop_condition(id, stream, "it fails on a row")
            return
        last_key = pinned.continuation.key if pinned else left.last_key
        if pinned and pin.since.is_beyond_horizon(pinned.continuation.key):
            last_key, more = pin.since.horizon, True
            self.unpin(stream.partition)
        if pinned or not more:
            self._publish_chunk(id, rows, last_key, is_last=not more)

    def _next_rows(self, pin: Pinned[ChangedRows], stream: Stream) -> tuple[Emit | None, Emit | None, bool]:
        """The pin's next rows, what is to be published of them, and whether more follow."""
        left = _left(stream)
        pin.since.add(pin.changes_up_to(self._offset(stream), left.last_key))
        read = pin.rows(stream, left.last_key)
        if left.where:
            read = narrowed(read, left.where)
        pinned, more = pin.next_batch(read, lambda: self._scanner.scan(read))
        rows = pinned and pin.since.applied_to(pinned)
        if rows and left.where:
            rows = only_matching(rows, left.where)
        return pinned, rows, more

    def _publish_chunk(self, id: str, rows: Emit | None, last_key: bytes | None, *, is_last: bool) -> None:
        sequencer, stream = self._sequencer, self._sequencer.streams[id]
        then = self._ending(id, last_key, len(rows or ()))
        if is_last:
            then.append(IncrementalFinished(id))
        publish_batch(sequencer, id, rows, self._begin(stream), then=then)
        if is_last:
            self.unpin(stream.partition)
            sequencer.flush()
            self._metrics.finish_snapshot(stream.type(id))

    def _take_up(self, id: str, stream: Stream) -> None:
        """Pins the offset, and starts measuring the pace."""
        left, partition = _left(stream), self._scanner.partitions[stream.partition]
        self.unpin(stream.partition)
        snapshot = partition.snapshot(self._offset(stream))
        if left.where:
            try:
                check_condition(left.where, id, stream, snapshot)
            except BadFilter as problem:
                self._drop_condition(id, stream, str(problem))
                return
        table = None if left.where else snapshot.pins.get(id)
        count, published = table and partition.count_rows(table), left.progress.published
        progress = Progress(rows=count, published=published, resumed_ms=now_ms(), resumed_at=published)
        self._sequencer.apply(IncrementalTakenUp(id, progress))
        self._metrics.start_snapshot(count or 0, snapshot_label(stream.name, source_of(id)), published)
        self._new_pin(id, stream, ChangedRows())

    def _drop_condition(self, id: str, stream: Stream, problem: str) -> None:
        """Halting would stop the live commits, and too many rows do no harm."""
        log.warning(
            "The condition of `resnapshot --where` cannot be used on %s: %s. All its remaining rows are sent again.",
            stream.name,
            problem,
        )
        self.unpin(stream.partition)
        self._sequencer.apply(ConditionDropped(id))

    # What both share.

    def _offset(self, stream: Stream) -> Commit:
        return self._sequencer.checkpoint.offsets[stream.partition].commit

    def _pin_of(self, id: str, stream: Stream, kind: type) -> Pinned[Any] | None:
        pin = self._pins.get(stream.partition)
        return pin if pin and isinstance(pin.since, kind) and pin.suits(id, stream) else None

    def _new_pin(self, id: str, stream: Stream, since: Any) -> Pinned[Any]:
        self.unpin(stream.partition)
        pin = Pinned(self._scanner, self._options, id, stream, self._offset(stream), since)
        self._pins[stream.partition] = pin
        return pin

    def _begin(self, stream: Stream) -> Commit:
        commit = self._offset(stream)
        self._sequencer.apply(TransactionBegan(stream.partition, None, f"snapshot:{commit.id}", made_up=True))
        return commit

    def _ending(self, id: str, last_key: bytes | None, rows: int) -> list[Update]:
        return [TransactionEnded(self._sequencer.streams[id].partition), ChunkPublished(id, last_key, rows)]


def _left(stream: Stream) -> Incremental:
    assert stream.incremental
    return stream.incremental
