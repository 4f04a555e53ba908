"""Moves the checkpoint at an operator's word."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import orjson

from ...store import clock
from ...store.address import Address, address_of, scoped_id
from ...store.errors import Halt, Reason, UsageError
from ...store.model import Commit, Kind, Partition, Snapshot, Source
from ...store.remedies import RESET, Advice, CommandTarget
from ..catalog.evolution import Occasion
from ..catalog.partitioning import require_same_partitioning
from ..catalog.routes import KeyPrefix
from ..catalog.topic_names import collides_as, is_named_by
from ..formats.format import Record
from ..publishing.sequencer import Sequencer
from ..resync.record_reader import key_prefix_in
from ..settings.model import Settings
from ..sharding.closing import close_generation
from ..sinks.sharded import Shards
from ..sinks.sink import DiscardingSink, Sink
from ..sinks.topic_store import TopicStore
from ..state.advance import Update, advance
from ..state.checkpoint import Checkpoint, Offset, Partitioning, Phase, ResyncReason, Stream, Topic
from ..state.phases import Trigger, retired, transition
from ..state.state import State
from ..state.updates.offsets import (
    BridgeAsked,
    Rewound,
    RulesStored,
    SkippedTo,
    SourceAdopted,
    TemplateChanged,
)
from ..state.updates.streams import StreamDescribed, Triggered
from ..telemetry.metrics import Metrics
from ..turns.holds import target_of
from .context import Context
from .identity import former_template, is_same_source, matched_by_name
from .options import Options
from .starting import begins_with_snapshot, start_commit, start_commits

log = logging.getLogger("omnifeed")


@dataclass(frozen=True)
class Move:
    """Where to move the checkpoint. With `tables`, the other tables of a folder stay where they are."""

    to: str
    bridge: bool = False
    tables: frozenset[str] | None = None


def check_move(
    settings: Settings, source: Source, old: Checkpoint | None, move: Move, is_filled: Callable[[str], bool]
) -> None:
    """Refuses a move that cannot work. `is_filled` says whether a topic holds records."""
    context = _context(settings, source, old, DiscardingSink(), move)
    require_same_partitioning(context.checkpoint.trunk_streams, context.rules, is_filled)
    # A source of many may be named whole, with the tables that it leaves out.
    named = [name for name in move.tables or () if address_of(name).source is None]
    if unselected := [name for name in named if not context.follows(name)]:
        raise UsageError(
            f"The settings do not select {unselected[0]}. Change select.types or select.exclude_types."
        )
    if move.to.startswith("after:"):
        start_commits(context, move.to)
    if move.to.startswith(("beginning", "since:")):  # A time can be before the beginning.
        for name, first in start_commits(context, move.to).items():
            _require_history(context, name, first)


def _require_history(context: Context, name: str, first: Commit) -> None:
    """Going back to the beginning deletes every row from the topics, so the commits that bring them back must exist."""
    partition = context.partitions[name]
    oldest = partition.oldest_readable()
    if oldest is None or oldest.version <= first.version:
        return
    error = UsageError(
        f"A cleanup has removed the versions of {partition.name} before commit {oldest.id}, so its history cannot "
        "be published from the beginning, or from an earlier commit than that. Nothing was changed.",
        Advice("Publish its current rows again with ", RESET, "."),
    )
    error.narrow_to(target_of(name) if context.checkpoint.offsets else CommandTarget())
    raise error


def move_checkpoint(
    settings: Settings, source: Source, sink: Sink, old: Checkpoint | None, move: Move, *, intact: bool
) -> None:
    """`old` is the last checkpoint that can be read. It is `intact` if none came after it."""
    if old and intact:
        old = _without_shards(Sequencer(settings, source.name, old, sink))
    context = _context(settings, source, old, sink, move)
    if old and (template := former_template(old, settings)):
        message = (
            "The topics named %s are left as they are, and get nothing more. Move their consumers to %s."
        )
        log.warning(message, template, settings.topic_template)
    # If the checkpoint is lost, restart its counters at the time in microseconds, which exceeds any number used before.
    context.apply(
        Rewound(0 if intact else clock.time_ns() // 1000),
        SourceAdopted(source.identity, source.route, {}, source.location),
    )
    _move_partitions(context, move, is_first=old is None)
    context.sequencer.flush()
    if shards := context.sequencer.shards:
        _fence_shards(shards, old, intact=intact)


def _move_partitions(context: Context, move: Move, *, is_first: bool) -> None:
    offsets, targets = context.checkpoint.trunk_offsets, start_commits(context, move.to)
    for name in sorted(move.tables or {*offsets, *targets}):
        was, target = offsets.get(name), targets.get(name)
        if was:
            context.sequencer.end_transaction(name)  # Consumers that wait for END must not wait for ever.
        elif target:
            _take_up(context, name, target, move, is_first=is_first)
        for id, stream in context.checkpoint.streams_in(name).items():
            context.apply(StreamDescribed(id, _restarted(context, stream, move, _is_begun(id, stream, was))))
        if target:
            _move_offset(context, name, was, target, move, is_first=is_first)


def _take_up(context: Context, name: str, commit: Commit, move: Move, *, is_first: bool) -> None:
    """For a partition that has no offset."""
    partition, topics = context.partitions[name], context.sequencer.topics
    if not is_first:
        context.describer.newcomers(name).admit(partition, context.checkpoint.trunk_streams)
    elif move.to == "snapshot" and topics and (partition.can_rename_types() or _has_rival(context, name)):
        announced = _announced(context.settings, topics, name, partition.snapshot(commit))
        context.apply(*(StreamDescribed(id, stream) for id, stream in announced.items()))


def _has_rival(context: Context, name: str) -> bool:
    """Of sources whose names Kafka takes for the same, only the schema records say which got a suffix."""
    source = address_of(name).source
    if source is None:
        return False
    others = {address_of(other).source or "" for other in context.listed} - {source}
    return collides_as(source) in map(collides_as, others)


def _context(settings: Settings, source: Source, old: Checkpoint | None, sink: Sink, move: Move) -> Context:
    """A context at the old checkpoint, with the type ids of this source and the topic names of these settings."""
    if old and source.is_one_history():
        old = _with_type_ids_of(source, old, move)
    elif old:
        old = _with_type_ids_of_members(source, old, move)
    if old and former_template(old, settings):
        old = advance(State(old), *_leaving_topics(old, settings.topic_template)).checkpoint
    settings = settings.model_copy(update={"start": move.to})
    context = Context(
        settings, source, old, sink, Metrics(settings.connector), Options(only_partitions=move.tables)
    )
    context.list_partitions()
    return context


def _with_type_ids_of(source: Source, old: Checkpoint, move: Move) -> Checkpoint:
    """Another graph, or another route to the same one, has other ids."""
    same = is_same_source(old, source)
    if same and old.route == source.route:
        return old
    commit = start_commit(move.to, source.only_partition())
    state = advance(State(old), *matched_by_name(old, source, commit, same=same))
    if not same:
        # A rule whose type has another name in this graph would hide nothing, so it is validated again.
        types, streams = source.snapshot(commit).pins, state.checkpoint.streams
        bound = {key for id, stream in streams.items() if id in types for key in stream.rules}
        rules = {key: folds for key, folds in old.rules.items() if key in bound}
        state = advance(state, RulesStored(rules, old.hash_key_id))
    return state.checkpoint


def _with_type_ids_of_members(source: Source, old: Checkpoint, move: Move) -> Checkpoint:
    """For those of many graphs that were rebuilt, or are reached by another route."""
    state = State(old)
    for name, partition in _partitions_of_members(source):
        is_moved = name in old.offsets and (move.tables is None or name in move.tables)
        if not (is_moved and partition.can_rename_types()):
            continue
        same = _has_commit(partition, old.offsets[name].commit)
        if not same or old.route != source.route:
            commit = start_commit(move.to, partition)
            checkpoint = replace(state.checkpoint, route=old.route)
            state = advance(state, *matched_by_name(checkpoint, partition, commit, same=same, partition=name))
    return state.checkpoint


def _partitions_of_members(source: Source) -> Iterator[tuple[str, Partition]]:
    for member in source.members():
        yield from source.partitions_beside(Address(member).name).items()


def _has_commit(graph: Source, commit: Commit) -> bool:
    try:
        graph.commits(commit)
    except Halt as halt:
        if halt.reason is not Reason.DIVERGED:
            raise
        return False
    return True


def _leaving_topics(checkpoint: Checkpoint, template: str) -> Iterator[Update]:
    """Each stream that the settings select then starts as a new one does, with a topic and a schema record."""
    yield TemplateChanged(template)
    for id, stream in checkpoint.trunk_streams.items():
        if stream.dropped:
            stream = retired(transition(stream, Trigger.CANCELLED))
        elif stream.selected:
            stream = transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.RESET)
        unpublished = {"selected": False, "partial": False, "size_limit": 0, "key_schema_id": None}
        yield StreamDescribed(id, replace(stream, topic=None, partitioning=None, **unpublished))


def _fence_shards(shards: Shards, old: Checkpoint | None, *, intact: bool) -> None:
    """If the last checkpoint was lost, its shards could not be closed, so their producers are fenced now."""
    for stream in old.streams.values() if old else ():
        generation = old and old.generation(stream.partition)
        if generation and stream.topic and generation.collection == stream.collection:
            shards.fence(stream.partition, generation, stream.topic)
    if not intact:
        shards.fence_all()


def _without_shards(sequencer: Sequencer) -> Checkpoint:
    """Stops the workers of sharded snapshots, and counts their events for the END marker."""
    for name in sequencer.checkpoint.offsets:
        if sequencer.checkpoint.generation(name):
            # It halts if the shards' progress is lost, which is one reason for a reset. They are fenced by then.
            with suppress(Halt):
                close_generation(sequencer, name)
    return sequencer.checkpoint


def _move_offset(
    context: Context, name: str, was: Offset | None, commit: Commit, move: Move, *, is_first: bool
) -> None:
    partition = context.partitions[name]
    if move.bridge and was:
        context.apply(BridgeAsked(name, was.commit, commit, recheck=bool(was.transaction)))
        return
    context.apply(SkippedTo(name, commit))
    if is_first and move.to != "snapshot":  # With no checkpoint to move, the streams begin as on a first run.
        snapshot = partition.snapshot(commit)
        context.schemas.track(name, partition, snapshot, snapshot.pins, Occasion.START)
    if begins_with_snapshot(move.to, partition):
        for id, stream in context.checkpoint.streams_in(name).items():
            if stream.selected:
                context.apply(Triggered(id, Trigger.KEYS_OUTDATED, ResyncReason.RESET))


def _is_begun(id: str, stream: Stream, offset: Offset | None) -> bool:
    """Whether part of an unfinished transaction is in the stream's topic."""
    open = offset and offset.transaction
    return stream.resume_key is not None or bool(
        open and (id in open.done or stream.former_columns or stream.dropped)
    )


def _announced(
    settings: Settings, topics: TopicStore, partition: str, snapshot: Snapshot
) -> dict[str, Stream]:
    """With the checkpoint lost, only the schema records still say which topic a renamed or dropped type has."""
    last = _last_announced(settings, topics, partition)
    by_name = {(pin.type.kind, pin.type.name): id for id, pin in snapshot.pins.items()}
    streams = {id: stream for id, stream in last if id in snapshot.pins}
    for id, stream in last:
        if id not in snapshot.pins:
            heir = by_name.get((stream.kind, stream.name), id)
            streams[id if heir in streams else heir] = stream
    return streams


def _last_announced(settings: Settings, topics: TopicStore, partition: str) -> list[tuple[str, Stream]]:
    """For each data topic, or share of one, the last type that was announced for it, and that type's id."""
    last: dict[tuple[str, KeyPrefix], tuple[str, Stream]] = {}
    for stored in (record for batch in topics.read_back(f"{settings.connector}.schema") for record in batch):
        with suppress(ValueError, KeyError, TypeError):  # omnifeed did not write it.
            record = orjson.loads(stored.value or b"")
            if not _is_about(record, partition):
                continue
            topic, type = Topic(record["topic"]), record["type"]
            stream = Stream(Kind(record["kind"]), type["name"], partition, selected=True, topic=topic)
            stream = replace(stream, key_prefix=key_prefix_in(record))
            if stream.kind is Kind.TABLE:
                stream = replace(stream, key=tuple(record["key"][len(stream.key_prefix) :]))
            if names := record.get("partition_by"):
                stream = replace(stream, partitioning=Partitioning(tuple((str(name),) for name in names)))
            if stream.kind is not Kind.VIEW and is_named_by(settings.topic_template, topic.name):
                last[topic.name, stream.key_prefix] = scoped_id(partition, type["id"]), stream
    return list(last.values())


def _is_about(schema: Record, partition: str) -> bool:
    address = address_of(partition)
    return schema.get("db") == address.source and address.table in (None, schema["type"]["id"])


def _restarted(context: Context, stream: Stream, move: Move, is_begun: bool) -> Stream:
    stream = replace(stream, resume_key=None, former_columns=None)
    # Edges that are partitioned by a stream without a topic may have pinned its key.
    if move.to == "snapshot" and stream.topic is None:
        stream = replace(stream, key_schema_id=None)
    if not (stream.selected and stream.topic):
        return stream
    if move.bridge:
        # The net diff starts from the checkpoint's commit, so it suits only topics that are exactly at that commit.
        is_there = stream.phase is Phase.LIVE and not is_begun
        return stream if is_there else transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.RESET)
    if topics := context.sequencer.topics:
        stream = replace(stream, topic=topics.adopt(stream.topic, keyless=not stream.key))
    return _started_at(stream, move.to)


def _started_at(stream: Stream, start: str) -> Stream:
    if start == "snapshot":  # Reconciling deletes the keys that hold another schema id.
        return transition(replace(stream, key_schema_id=None), Trigger.DIFF_IMPOSSIBLE, ResyncReason.RESET)
    stream = replace(transition(stream, Trigger.CANCELLED), partial=stream.partial or start != "beginning")
    # Without a key, changes are right only if the topic equals the table where they start.
    if not stream.key:
        return transition(stream, Trigger.KEYS_OUTDATED, ResyncReason.RESET)
    return transition(stream, Trigger.KEYS_OUTDATED) if stream.dropped else stream
