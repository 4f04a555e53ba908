"""Publishes whole tables. One transaction holds a partition's snapshots, and the corrections that come before them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ...store.errors import Gap, OmnifeedError
from ...store.model import Partition, Pin
from ..formats.refusals import Refused
from ..publishing.batches import publish_batch
from ..publishing.sequencer import now_ms
from ..scan.reads import Read, read_snapshot
from ..state.checkpoint import Phase, Progress, Stream
from ..state.phases import PENDING, Trigger
from ..state.updates.streams import SnapshotPublished, SnapshotTakenUp, Triggered
from ..state.updates.transactions import TransactionBegan
from ..state.updates.turns import StreamsFoundDue
from ..telemetry.metrics import snapshot_label
from ..telemetry.sources import source_of
from .context import Context
from .planner import in_order


def begin(context: Context, name: str) -> None:
    offset, pending = context.checkpoint.offsets[name], context.checkpoint.streams_in(name, *PENDING)
    whole = {id: stream for id, stream in pending.items() if stream.phase is not Phase.REPAIR}
    if offset.transaction is None:
        prefix = f"{'snapshot' if whole else 'repair'}:{offset.commit.id}"
        context.apply(TransactionBegan(name, None, prefix, made_up=True))
    context.apply(StreamsFoundDue(name, in_order(context.checkpoint, pending)))
    pins = _pins(context, name, whole)
    for id in whole:
        _take_up(context, id, pins.get(id))


def publish_rows(context: Context, read: Read) -> None:
    id, commit = read.stream, read.after.commit
    try:
        batch, more = context.scanner.next_batch(read)
    except Gap as gap:
        context.recovery.lose(id, gap, commit)
        return
    finished, last = ([], False) if more else _finished_with(context, read)
    # In the same step as the last batch, so that a restart cannot find a snapshot unfinished after its last row.
    then = [SnapshotPublished(each) for each in finished]
    before = context.state
    try:
        publish_batch(context.sequencer, id, batch, commit, last=last, then=then)
    except Refused as refused:  # The rows before the refused one are still delivered.
        if batch and refused.row:
            context.sequencer.undo(before)
            publish_batch(context.sequencer, id, batch.slice(0, refused.row), commit)
        raise


def end(context: Context, name: str) -> None:
    context.sequencer.end_transaction(name)
    context.sequencer.write(always=True)
    for id, stream in context.checkpoint.streams_in(name).items():
        context.metrics.finish_snapshot(stream.type(id))


def _pins(context: Context, name: str, streams: Mapping[str, Stream]) -> dict[str, Pin]:
    ids = [id for id, stream in streams.items() if not stream.dropped]
    if ids:
        with suppress(Gap):  # The read hits the same error, and applies `on_gap`.
            pins = context.partitions[name].snapshot(context.checkpoint.offsets[name].commit).pins
            return {id: pins[id] for id in ids if id in pins}
    return {}


def _take_up(context: Context, id: str, pin: Pin | None) -> None:
    """Chooses the order of a snapshot that has no rows out yet, and starts measuring its pace."""
    stream = context.streams[id]
    partition = context.partitions.get(stream.partition)
    orders = partition.snapshot_orders() if partition and not stream.path else ("key",)
    if stream.progress and stream.resume_key is not None and stream.progress.order not in orders:
        # A server cannot go on from a position in the files.
        context.apply(Triggered(id, Trigger.ROWS_OUTDATED))
    progress = _progress_so_far(context, context.streams[id])
    if context.streams[id].resume_key is None and context.settings.snapshot.order in orders:
        progress = replace(progress, order=context.settings.snapshot.order)
    rows = _count_rows(partition, pin)
    context.apply(
        SnapshotTakenUp(id, replace(progress, rows=rows, resumed_ms=now_ms(), resumed_at=progress.published))
    )
    context.metrics.start_snapshot(rows or 0, snapshot_label(stream.name, source_of(id)), progress.published)


def _progress_so_far(context: Context, stream: Stream) -> Progress:
    if stream.resume_key is None:
        return Progress()
    if stream.progress:
        return stream.progress
    open = context.checkpoint.transaction(stream.partition)  # Release 0.1.0 stored no progress.
    return Progress(published=open.counts.get(stream.collection, 0) if open else 0)


def _count_rows(partition: Partition | None, pin: Pin | None) -> int | None:
    if partition and pin:
        with suppress(OmnifeedError):  # The read hits the same error, and handles it.
            return partition.count_rows(pin)
    return None


def _finished_with(context: Context, read: Read) -> tuple[list[str], bool]:
    """The streams that are finished now that `read` has no more rows, and whether that completes the snapshot."""
    finished, streams = [read.stream], context.streams
    due = context.state.turns[read.partition].due or ()
    for id in due:
        if id != read.stream and streams[id].phase is Phase.SNAPSHOT:
            if context.scanner.has_batch(
                read_snapshot(id, streams[id], read.after.commit, context.scan_options)
            ):
                return finished, False
            finished.append(id)
    open = context.checkpoint.transaction(read.partition)
    assert open
    stale = context.checkpoint.streams_in(read.partition, Phase.STALE)
    is_cut_short = any(id in due or stream.collection in open.counts for id, stream in stale.items())
    return finished, not is_cut_short
