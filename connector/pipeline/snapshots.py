"""Makes topics equal to their tables where no diff can: snapshots, reconciling and repairs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ...store.errors import Gap, OmnifeedError
from ...store.model import Pin
from ..catalog.evolution import retired
from ..formats.corrections import Corrections
from ..formats.refusals import Refused
from ..state.advance import StreamChanged, TransactionBegan, TurnChanged
from ..state.checkpoint import ALL_OPS, Offset, Phase, Progress, Stream
from ..state.phases import PENDING, Trigger
from . import bad_rows
from .comparer import TopicComparer
from .context import Context
from .multiset_comparer import comparer_class
from .partitioners import pin_node_key
from .planner import in_order
from .sequencer import now_ms
from .tasks import BeginSnapshot, Correct, EndSnapshot, Read, read_snapshot

_CORRECTIONS_PER_BATCH = 1000


def begin(context: Context, task: BeginSnapshot) -> None:
    name, offset = task.partition, context.checkpoint.offsets[task.partition]
    pending = context.checkpoint.streams_in(name, *PENDING)
    whole = [id for id, stream in pending.items() if stream.phase is not Phase.REPAIR]
    if offset.transaction is None:
        context.apply(
            TransactionBegan(name, None, f"{'snapshot' if whole else 'repair'}:{offset.commit.id}", True)
        )
    context.apply(
        TurnChanged(name, replace(context.state.turns[name], due=in_order(context.checkpoint, pending)))
    )
    pins: Mapping[str, Pin] = {}
    if any(not pending[id].dropped for id in whole):
        with suppress(Gap):  # The read hits the same error, and applies `on_gap`.
            pins = context.partitions[name].snapshot(offset.commit).pins
    for id in whole:
        _take_up(context, id, offset, None if pending[id].dropped else pins.get(id))


def _take_up(context: Context, id: str, offset: Offset, pin: Pin | None) -> None:
    """Chooses the order of a snapshot that has no rows out yet, and starts measuring its pace."""
    stream = context.streams[id]
    partition = context.partitions.get(stream.partition)
    has_files = partition is not None and partition.random_access and not stream.path
    if (
        stream.progress
        and stream.progress.order == "storage"
        and stream.resume_key is not None
        and not has_files
    ):
        context.trigger(id, Trigger.ROWS_OUTDATED)  # A server cannot go on from a position in the files.
        stream = context.streams[id]
    if stream.resume_key is None:
        progress = Progress(context.settings.snapshot.order if has_files else "key")
    else:  # Release 0.1.0 stored no progress.
        counts = offset.transaction.counts if offset.transaction else {}
        progress = stream.progress or Progress(published=counts.get(stream.collection, 0))
    rows = pin.rows if pin else None
    if pin and rows is None and has_files:
        with suppress(OmnifeedError):  # The read hits the same error, and handles it.
            rows = pin.open().rows
    progress = replace(progress, rows=rows, resumed_ms=now_ms(), resumed_at=progress.published)
    context.apply(StreamChanged(id, replace(stream, progress=progress)))
    context.metrics.start_snapshot(rows or 0, stream.name, progress.published)


def publish_batch(context: Context, read: Read) -> None:
    id, commit = read.stream, read.after.commit
    try:
        batch, more = context.scanner.next_batch(read, context.partitions.get(read.partition))
    except Gap as gap:
        context.schemas.lose(id, gap, commit)
        return
    finished, last = ([], False) if more else _finished_with(context, read)

    def finish() -> None:
        """In the same step as the last batch, so that a restart cannot find a snapshot unfinished after its last row."""
        for done in finished:
            context.trigger(done, Trigger.ROWS_PUBLISHED)
            if context.streams[done].dropped:
                context.apply(StreamChanged(done, retired(context.streams[done])))

    before = context.state
    try:
        bad_rows.publish(context, id, batch, commit, last=last, then=finish)
    except Refused as refused:  # The rows before the refused one are still delivered.
        if batch and refused.row:
            context.state = before
            bad_rows.publish(context, id, batch.slice(0, refused.row), commit)
        raise


def _finished_with(context: Context, read: Read) -> tuple[list[str], bool]:
    """The streams that are finished now that `read` has no more rows, and whether that completes the snapshot."""
    finished, streams, commit = [read.stream], context.streams, read.after.commit
    due = context.state.turns[read.partition].due or ()
    for id in due:
        if id != read.stream and streams[id].phase is Phase.SNAPSHOT:
            later = read_snapshot(id, streams[id], commit, context.scan_options)
            if context.scanner.has_batch(later, context.partitions.get(read.partition)):
                return finished, False
            finished.append(id)
    open = context.checkpoint.offsets[read.partition].transaction
    assert open
    cut_short = any(
        id in due or stream.collection in open.counts
        for id, stream in context.checkpoint.streams_in(read.partition, Phase.STALE).items()
    )
    return finished, not cut_short


def publish_corrections(context: Context, task: Correct) -> None:
    """After a restart the comparison finds only what is still wrong, so no resume key is stored."""
    id, commit = task.rows.stream, task.rows.after.commit
    if not context.sink.keeps_records:
        context.truncate(id, commit)
        return
    try:
        corrections, more = context.scanner.next_of(
            task, task.rows, context.partitions.get(task.partition), lambda: _corrections(context, task.rows)
        )
    except Gap as gap:
        context.schemas.lose(id, gap, commit)
        return
    if corrections is not None:
        bad_rows.publish(context, id, corrections, commit)
    if not more and (stream := context.streams[id]).phase is Phase.RECONCILE:
        context.apply(StreamChanged(id, replace(stream, partial=stream.ops != ALL_OPS)))
        context.trigger(id, Trigger.KEYS_DELETED)
        # A stream without a key has got its missing rows too, and a snapshot would double them.
        if not (stream.key or stream.dropped):
            context.trigger(id, Trigger.ROWS_PUBLISHED)
    elif not more:
        if (stream := context.streams[id]).is_diffing:
            context.apply(StreamChanged(id, replace(stream, partial=stream.ops != ALL_OPS)))
        context.trigger(id, Trigger.ROWS_PUBLISHED)


def _corrections(context: Context, read: Read) -> Iterator[Corrections]:
    context.flush()  # The topic is read as consumers see it, so it must hold all that was published.
    stream = context.streams[read.stream]
    if read.keys_only and "delete" not in stream.ops:
        return iter(())
    comparer = comparer_for(context, read.stream, stream, exact=stream.is_diffing)
    rows = context.scanner.scan(read, context.partitions.get(read.partition))
    found = (comparer.extra_keys if read.keys_only else comparer.differences)(rows, read.after.commit)
    if read.keyless and "delete" not in stream.ops:
        found = (difference for difference in found if difference.held is None)
    as_events = comparer.changes if stream.is_diffing else comparer.corrections
    return as_events(found, min(_CORRECTIONS_PER_BATCH, read.options.max_rows))


def comparer_for(context: Context, id: str, stream: Stream, *, exact: bool = False) -> TopicComparer:
    format = context.sink.format
    pin_node_key(stream, context.streams, format.serializer)
    refusals = context.sink.refusals if context.settings.on_bad_row == "dead_letter" else None
    return comparer_class(stream)(
        context.sink.read_back,
        context.connector,
        format,
        id,
        stream,
        exact=exact,
        refusals=refusals,
        workers=context.sink.workers,
    )


def end(context: Context, task: EndSnapshot) -> None:
    context.end_transaction(task.partition)
    context.write(always=True)
    for stream in context.checkpoint.streams_in(task.partition).values():
        context.metrics.snapshots.finish(stream.name)
