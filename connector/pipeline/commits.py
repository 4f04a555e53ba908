"""Publishes one commit: its schema changes, each stream's events, and the END marker."""

from ...feed.snapshots import changed_types
from ...store.errors import Gap
from ...store.model import Commit, Snapshot
from ..catalog.evolution import Consumer, Occasion
from ..publishing.batches import publish_batch
from ..scan.reads import Read, read_rows
from ..state.checkpoint import Offset, Phase, Stream
from ..state.updates.transactions import CommitFinished, StreamDone, TransactionBegan
from ..state.updates.turns import ReadAbandoned, ReadMetGap, StreamsFoundDue
from .context import Context
from .planner import in_order
from .survivors import reconcile_before_commit


def begin(context: Context, name: str, commit: Commit) -> None:
    """Finds the streams that the commit changes, announces their schema changes, and opens its transaction."""
    partition, open = context.partitions[name], context.checkpoint.transaction(name)
    try:
        before, after = _sides(context, name, commit)
    except Gap as gap:
        _pass_unreadable(context, name, commit, gap)
        return
    changed = _changed_type_ids(context, before, after)
    if open is None and reconcile_before_commit(context, name, before, changed):
        return
    lost = context.recovery.unreadable_streams(partition, _affected(context, name, changed), before, after)
    if open is None:
        _open_transaction(context, name, commit, before, after, changed)
    elif name not in context.state.configured:
        context.schemas.resume_commit(name, partition, before, after)
    for id, gap in lost.items():
        context.recovery.compare_or_lose(id, gap, commit)
    due = [id for id in _affected(context, name, changed) if _has_more(context, id)]
    is_resumed = open is not None and bool(open.counts)
    context.apply(StreamsFoundDue(name, in_order(context.checkpoint, due), is_resumed))


def publish_changes(context: Context, read: Read) -> None:
    if context.streams[read.stream].is_diffing:
        _publish_compared(context, read.stream, read.after.commit)
        return
    if read.stream in context.state.unchanged:
        context.apply(StreamDone(read.stream))
        return
    try:
        batch, more = context.scanner.next_batch(read)
    except Gap as gap:
        context.apply(ReadMetGap(read.partition, gap))
        return
    done = () if more else (StreamDone(read.stream),)
    publish_batch(context.sequencer, read.stream, batch, read.after.commit, then=done)


def _publish_compared(context: Context, id: str, commit: Commit) -> None:
    """The stream's topic takes the place of the version before the commit."""
    rows = read_rows(id, context.streams[id], commit, context.scan_options)
    context.corrector.publish_next(rows, rows)
    if not context.streams[id].is_diffing:
        context.apply(StreamDone(id))


def end(context: Context, name: str) -> None:
    commit = context.checkpoint.offsets[name].open_commit
    assert commit
    _finish(context, name, commit, skipped=False)


def abandon_read(context: Context, name: str, id: str, commit: Commit) -> None:
    """What the read published before the cleanup is still true."""
    gap = context.state.turns[name].gap
    assert gap
    if not context.recovery.is_unchanged(id, commit, gap):
        context.recovery.compare_or_lose(id, gap, commit)
    if not context.streams[id].is_diffing:
        context.apply(StreamDone(id))
    context.apply(ReadAbandoned(name))


def _sides(context: Context, name: str, commit: Commit) -> tuple[Snapshot, Snapshot]:
    partition, offset, turn = (
        context.partitions[name],
        context.checkpoint.offsets[name],
        context.state.turns[name],
    )
    context.scanner.prefetcher.look_ahead(
        partition, offset.commit, commit, turn, context.streams, context.scan_options
    )
    sides = context.scanner.snapshots(partition, offset.commit, commit)
    if _skips_versions(offset, commit) and not context.recovery.takes_net_diff(name, partition, *sides):
        raise Gap(
            f"A cleanup removed the versions of {partition.name} between {offset.commit.id} and {commit.id}."
        )
    return sides


def _changed_type_ids(context: Context, before: Snapshot, after: Snapshot) -> set[str]:
    return {type.id for type in changed_types(before, after) if context.options.only_type in (None, type.id)}


def _open_transaction(
    context: Context, name: str, commit: Commit, before: Snapshot, after: Snapshot, changed: set[str]
) -> None:
    _track_schemas(context, name, before, after, changed)
    context.apply(transaction_for(context, name, commit))
    if _skips_versions(context.checkpoint.offsets[name], commit):
        context.recovery.report_net_diff(_affected(context, name, changed), before.commit, commit)


def _skips_versions(offset: Offset, commit: Commit) -> bool:
    """Without a reset having asked for that."""
    return commit.parent_id not in (None, offset.commit.id) and not offset.bridge


def _affected(context: Context, name: str, changed: set[str]) -> list[str]:
    """The streams that are read from these types, and can follow the commit."""
    streams = context.checkpoint.streams_in(name)
    return [
        id
        for id, stream in streams.items()
        if not changed.isdisjoint(stream.inputs(id)) and _follows(context, stream)
    ]


def _has_more(context: Context, id: str) -> bool:
    """A stream whose read was under way is due in any case, so that it ends without a resume key."""
    return id not in context.state.unchanged or context.streams[id].resume_key is not None


def _follows(context: Context, stream: Stream) -> bool:
    if not stream.selected or stream.phase is Phase.STALE:
        return False
    # The changes of a stream that is about to be truncated would be void, and might not fit the consumer's columns.
    is_void = stream.dropped or stream.phase is Phase.RECONCILE
    return not (is_void and context.options.consumer is Consumer.TABLES)


def _track_schemas(context: Context, name: str, before: Snapshot, after: Snapshot, changed: set[str]) -> None:
    ids = set(changed)
    if context.options.only_type is None:  # A rename changes no row.
        ids.update(
            id for id, pin in after.pins.items() if id in before.pins and pin.type != before.pins[id].type
        )
    ids -= _skipped_types(context, name, after.commit)
    context.schemas.track(name, context.partitions[name], after, sorted(ids), Occasion.COMMIT)


def _skipped_types(context: Context, name: str, commit: Commit) -> set[str]:
    """The types whose versions at this commit may be gone, and that no stream needs before a later commit."""
    streams, skipped = context.streams, set[str]()
    for id, until in context.state.unchanged.items():
        if streams[id].partition == name and until.version > commit.version:
            skipped.update(
                type for type in streams[id].inputs(id) if type == id or not streams[type].selected
            )
    return skipped


def transaction_for(context: Context, name: str, commit: Commit) -> TransactionBegan:
    """A commit's own id can be the transaction's only if consumers cannot have seen it before."""
    partition, checkpoint = context.partitions[name], context.checkpoint
    may_repeat = checkpoint.offsets[name].bridge is not None or commit.created_at <= checkpoint.replay_until
    own_id = None if may_repeat else partition.transaction_id(commit)
    if own_id:
        return TransactionBegan(name, commit, own_id, made_up=False)
    return TransactionBegan(name, commit, f"{partition.name}:{commit.id}", made_up=True)


def _pass_unreadable(context: Context, name: str, commit: Commit, gap: Gap) -> None:
    """The commit itself cannot be read, so none of the partition's streams can follow it."""
    partition = context.partitions[name]
    if until := context.recovery.unchanged_until(name, commit, gap):
        snapshot = partition.snapshot(until)
        context.schemas.track(name, partition, snapshot, snapshot.pins, Occasion.COMMIT)
        _finish(context, name, until, skipped=False)
        return
    streams = context.checkpoint.streams_in(name)
    ids = [id for id, stream in streams.items() if (stream.selected or stream.columns) and not stream.dropped]
    for id in ids:
        context.recovery.lose(id, gap, commit)
    if not ids:
        context.recovery.require_allowed(name, partition.name, gap, commit)
    _finish(context, name, commit, skipped=True)


def _finish(context: Context, name: str, commit: Commit, *, skipped: bool) -> None:
    context.sequencer.end_transaction(name, commits=1)
    context.apply(CommitFinished(name, commit, skipped))
