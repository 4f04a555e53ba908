"""Where each partition of the source starts, and what is done when one appears, goes or loses its history."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...store.concurrently import for_each
from ...store.errors import Gap, Halt, OmnifeedError, Replaced, UsageError
from ...store.model import Commit, Kind, Partition, Snapshot, choose_commit
from ..catalog.evolution import Cause
from ..state.advance import (
    Configured,
    OffsetMoved,
    RequestTaken,
    RulesStored,
    SourceAdopted,
    StreamChanged,
    TurnChanged,
)
from ..state.checkpoint import Offset, Phase, Stream
from ..state.phases import Trigger, transition
from ..state.state import Request, Stage, Turn
from . import gaps
from .context import Context
from .identity import matched_by_name
from .tasks import PartitionTask

log = logging.getLogger("omnifeed")

#: A `start` that users cannot write: the beginning, or after a cleanup a snapshot of the oldest commit that survives.
OLDEST = "oldest"


def start(context: Context, failed: Callable[[str, OmnifeedError], None]) -> None:
    """The `start` setting applies on the first run only, so the first checkpoint fixes where every partition begins."""
    start, source = context.settings.start, context.source
    context.apply(SourceAdopted(source.identity, source.route, {}, source.location))
    with context.schemas.topics.opening_together():
        for name, commit in _first_commits(context, "beginning" if start == OLDEST else start).items():
            if isinstance(commit, OmnifeedError):
                failed(name, commit)
                continue
            later = _later_start(start, context.partitions[name], commit)
            context.apply(OffsetMoved(name, Offset(later or commit)))
            cause = Cause.SETTINGS if start == "snapshot" or later else Cause.START
            try:
                apply_settings(context, PartitionTask(name), cause)
            except (Halt, UsageError) as halt:
                failed(name, halt)
                context.apply(Configured(name, False))
    store_rules(context)
    context.flush()


def _first_commits(context: Context, start: str) -> dict[str, Commit | OmnifeedError]:
    """`start_commits`, with the error of each table that cannot be read, so that the others can start."""
    partitions = _starting_partitions(context, start)

    def first_of(name: str) -> Commit | OmnifeedError:
        try:
            return start_commit(start, partitions[name])
        except (Halt, UsageError) as error:
            return error

    return for_each(partitions, first_of, remote=context.source.remote)


def _later_start(start: str, partition: Partition, commit: Commit) -> Commit | None:
    """Where a history that cannot be published from its beginning starts instead, as a snapshot."""
    if start == OLDEST and (oldest := partition.oldest_readable()) and oldest.version > commit.version:
        commit, why = (
            oldest,
            f"A cleanup has removed the versions of {partition.name} before commit {oldest.id}",
        )
    elif begins_with_snapshot("beginning" if start == OLDEST else start, partition):
        why = f"{partition.name} has its key columns only from version {commit.id} on"
    else:
        return None
    log.warning("%s, so its history starts there, as a snapshot.", why)
    return commit


def start_commits(context: Context, start: str) -> dict[str, Commit]:
    """For each followed partition, the commit that `start` names. Changes are published from after it."""
    partitions = _starting_partitions(context, start)
    return for_each(
        partitions, lambda name: start_commit(start, partitions[name]), remote=context.source.remote
    )


def _starting_partitions(context: Context, start: str) -> dict[str, Partition]:
    if (
        start.startswith("after:")
        and context.source.gains_partitions
        and len(context.only_partitions or ()) != 1
    ):
        raise UsageError(
            "`after:` needs a single table, since each has its own versions. "
            "For a folder, use `snapshot`, "
            f"or {'give reset a --table' if context.sink.has_topics else 'name one table as the source'}."
        )
    partitions, only = context.source.partitions(), context.only_partitions
    followed = [name for name in partitions if context.follows(name) and (only is None or name in only)]
    return {name: partitions[name] for name in followed}


def start_commit(start: str, partition: Partition) -> Commit:
    if start.startswith("after:"):
        name = start.removeprefix("after:")
        if name.isdecimal():
            with suppress(UsageError):
                partition.find(name)  # Raises `Gap` for a version that a cleanup has removed.
        return choose_commit(name, partition.commits(), dict)
    if start == "beginning":
        return partition.key_added_at() or partition.origin()
    return partition.anchor() if start == "snapshot" else partition.head()


def begins_with_snapshot(start: str, partition: Partition) -> bool:
    """Whether `start` asks for the whole history, but its first commits lack a key column."""
    return start == "beginning" and partition.key_added_at() is not None


def resume(context: Context) -> None:
    source, was = context.source, context.checkpoint.source
    if context.checkpoint.route != source.route:
        for name, offset in context.checkpoint.offsets.items():
            context.apply(
                *matched_by_name(context.checkpoint, source, offset.open_commit or offset.commit, same=True)
            )
            context.apply(OffsetMoved(name, replace(context.checkpoint.offsets[name], recheck=True)))
    now = source.identity
    now = replace(now, domain=now.domain or was.domain, witness=now.witness or was.witness)
    context.apply(SourceAdopted(now, source.route, {}, source.location))
    for name, offset in context.checkpoint.offsets.items():
        partition = context.partitions.get(name)
        with suppress(Halt):  # The poll hits the same error, and holds that table alone.
            if partition and (commit := partition.upgraded(offset.commit)) is not offset.commit:
                context.apply(OffsetMoved(name, replace(offset, commit=commit)))
        if offset.open_commit:
            context.schemas.tighten(name, offset.open_commit)
    context.write(always=True)


def follow(context: Context, task: PartitionTask) -> None:
    """A new table is published from its first version if all are still there, and otherwise from a snapshot."""
    name, partition = task.partition, context.partitions[task.partition]
    context.schemas.describer.newcomers.admit(partition, context.streams)
    stream, origin = context.streams.get(name), partition.origin()
    whole_history = (stream is None or stream.dropped) and partition.oldest_readable() is None
    first = (partition.key_added_at() or origin) if whole_history else partition.anchor()
    context.apply(OffsetMoved(name, Offset(first)), Configured(name, first is origin))


def unfollow(context: Context, task: PartitionTask) -> None:
    name = task.partition
    if context.state.turns[name].stage is Stage.EXCLUDED:
        stream = transition(context.streams.get(name) or Stream(Kind.TABLE, name, name), Trigger.CANCELLED)
        evidence = context.schemas.describer.newcomers.evidence_of_excluded(
            context.partitions.get(name), stream
        )
        stream = replace(stream, selected=False, dropped=False, partial=True, evidence=evidence)
        context.apply(StreamChanged(name, stream))
    elif (
        context.source.default_keys is not None
    ):  # A table that takes the dropped one's name gets its own key.
        context.source.default_keys.kept.pop(name, None)
    context.apply(OffsetMoved(name, None), TurnChanged(name, None))


def apply_settings(context: Context, task: PartitionTask, cause: Cause = Cause.SETTINGS) -> None:
    name, partition = task.partition, context.partitions[task.partition]
    offset = context.checkpoint.offsets[name]
    try:
        snapshot = partition.snapshot(offset.commit)
    except Gap as gap:
        if not offset.unfinished and (until := gaps.unchanged_until(context, name, offset.commit, gap)):
            turn = replace(context.state.turns[name], backlog=None, published=0)
            context.apply(OffsetMoved(name, Offset(until, recheck=True)), TurnChanged(name, turn))
            apply_settings(context, task, cause)
            return
        context.schemas.halt_unless_allowed(name, partition.name, gap, offset.commit)
        context.apply(Configured(name), OffsetMoved(name, replace(offset, recheck=True)))
        for id, stream in context.checkpoint.streams_in(name).items():
            if stream.selected:
                context.schemas.lose(id, gap, offset.commit)
        return
    context.apply(Configured(name))
    # If a cleanup has removed the offset's version, the next commit finds out whether anything was lost.
    reopen = offset.recheck or (partition.takes_key and not gaps.gap_in(snapshot.pins.values()))
    _track_all(context, name, snapshot, cause, reopen=reopen)
    context.apply(OffsetMoved(name, replace(offset, recheck=False)))


def list_commits(context: Context, task: PartitionTask) -> None:
    name, offset = task.partition, context.checkpoint.offsets[task.partition]
    backlog = context.partitions[name].commits(offset.commit) if context.state.follow else ()
    context.apply(TurnChanged(name, replace(context.state.turns[name], backlog=backlog)))


def seek_head(context: Context, task: PartitionTask) -> None:
    name, partition = task.partition, context.partitions[task.partition]
    anchor, offset = partition.anchor(), context.checkpoint.offsets[name]
    backlog = [commit for commit in partition.commits(offset.commit) if commit.version <= anchor.version]
    context.apply(TurnChanged(name, Turn(name, Stage.TO_HEAD, backlog)))


def reconcile_stale(context: Context, task: PartitionTask, *, dropped: bool = False) -> None:
    name, commit = task.partition, context.checkpoint.offsets[task.partition].commit
    snapshot = Snapshot(commit, {}) if dropped else context.partitions[name].snapshot(commit)
    stale = context.checkpoint.streams_in(name, Phase.STALE)
    for id, stream in stale.items():
        after_gap = stream.selected and stream.reason == "gap"
        diff = after_gap and context.settings.on_gap == "diff" and context.sink.keeps_records
        if after_gap:
            context.metrics.gap(stream.name, "diff" if diff else "resnapshot")
        context.trigger(id, Trigger.HEAD_REACHED_TO_DIFF if diff else Trigger.HEAD_REACHED)
    _track_all(context, name, snapshot, Cause.HEAD)
    for id in stale:
        if (stream := context.streams.get(id)) and not stream.selected and stream.phase is not Phase.STALE:
            context.trigger(id, Trigger.CANCELLED)
    turn = Turn(name, Stage.DROPPED if dropped else Stage.AT_HEAD, ())
    context.apply(OffsetMoved(name, Offset(snapshot.commit)), Configured(name), TurnChanged(name, turn))


def replace_table(context: Context, task: PartitionTask) -> None:
    name, partition = task.partition, context.partitions.get(task.partition)
    commit, gap = context.checkpoint.offsets[name].commit, Replaced(context.state.turns[name].problem)
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.selected and context.follows(name):
            context.schemas.lose(id, gap, commit)
        else:
            context.apply(
                StreamChanged(
                    id, replace(transition(stream, Trigger.CANCELLED), selected=False, partial=True)
                )
            )
    context.end_transaction(name)
    try:
        head = partition and partition.head()
    except Replaced:
        if not context.source.gains_partitions:
            raise  # With nothing else to follow, wait for the table to come back.
        head = None
    context.apply(OffsetMoved(name, Offset(head or commit)))
    reconcile_stale(context, task, dropped=head is None)


def store_rules(context: Context, _: object = None) -> None:
    if context.checkpoint.hash_key_id != context.rules.hash_key_id:  # After this, the old key is forgotten.
        for name, offset in context.checkpoint.offsets.items():
            if name not in context.state.configured:
                context.schemas.tighten(name, offset.open_commit or offset.commit)
    context.apply(RulesStored(dict(context.rules.ignores_case), context.rules.hash_key_id))
    context.write(always=True)


def take_request(context: Context, request: Request) -> None:
    for id in request.streams:
        if (
            (stream := context.streams.get(id))
            and stream.selected
            and (request.id, id) not in context.schemas.resnapshotted
        ):
            context.trigger(
                id, request.trigger, "repair" if request.trigger is Trigger.REPAIR_ASKED else "resnapshot"
            )
            if stream.partition not in context.state.turns:
                context.apply(TurnChanged(stream.partition, Turn(stream.partition, Stage.BACKLOG, ())))
    context.apply(RequestTaken(request.id))
    context.write(always=True)


def _track_all(context: Context, name: str, snapshot: Snapshot, cause: Cause, *, reopen: bool = True) -> None:
    known = [id for id, stream in context.checkpoint.streams_in(name).items() if stream.kind is not Kind.VIEW]
    ids = dict.fromkeys([*snapshot.pins, *known])
    context.schemas.track(name, context.partitions.get(name), snapshot, ids, cause, reopen=reopen)
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.selected:
            context.metrics.expect(stream.type(id))
