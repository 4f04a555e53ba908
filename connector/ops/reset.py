"""Moves the checkpoint, for `omnifeed reset`."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import orjson

from ...store.errors import Halt, UsageError
from ...store.model import Commit, Kind, Snapshot, Source
from ..catalog.evolution import Cause, retired
from ..catalog.partitioning import require_same_partitioning
from ..catalog.rules import SHOW, partitions
from ..catalog.topic_names import is_named_by
from ..pipeline.context import Context
from ..pipeline.identity import (
    check_format,
    check_identity,
    check_topic_names,
    is_same_source,
    keyed_otherwise,
    matched_by_name,
    template_of,
)
from ..pipeline.partitions import begins_with_snapshot, start_commit, start_commits
from ..pipeline.sequencer import Sequencer
from ..pipeline.shards import close_generation
from ..pipeline.tasks import PartitionTask
from ..settings.model import Settings
from ..settings.values import DEFAULT_TOPIC
from ..sinks.kafka.checkpoints import salvage_checkpoint
from ..sinks.kafka.hanging_transactions import sharded_topics
from ..sinks.kafka.topics import Topics
from ..sinks.shards import Shards
from ..sinks.sink import Sink
from ..state.advance import (
    OffsetMoved,
    Rewound,
    RulesStored,
    SourceAdopted,
    StreamChanged,
    TemplateChanged,
    Update,
    advance,
)
from ..state.checkpoint import Checkpoint, Offset, Partitioning, Phase, Stream, Topic
from ..state.phases import Trigger, transition
from ..state.state import State
from ..telemetry.metrics import Metrics

log = logging.getLogger("omnifeed")


@dataclass(frozen=True)
class Move:
    """Where to move the checkpoint. With `tables`, the other tables of a folder stay where they are."""

    to: str
    bridge: bool = False
    tables: frozenset[str] | None = None


def validate_reset(settings: Settings, source: Source, topics: Topics, move: Move) -> Checkpoint | None:
    """Refuses a reset that cannot work, before the user is asked or the connector fenced. Returns the current checkpoint."""
    old, intact = salvage_checkpoint(topics, settled=False)
    if move.bridge and not (
        move.to.startswith(("after:", "now")) and old and intact and source.random_access
    ):
        raise UsageError(
            "--bridge takes --to now or after:COMMIT, a readable checkpoint, and the source's files. Check those."
        )
    if move.tables and not (old and intact):
        raise UsageError("--table needs a readable checkpoint. Leave it out to reset every table.")
    if old:
        check_format(old, settings)
        if move.to != "snapshot" or move.tables:
            check_identity(old, settings, source)
            check_topic_names(old, settings)
        _require_connector_settings(old, settings, source)
    context = _context(settings, source, old, Sink(), move)
    require_same_partitioning(context.streams, context.rules, topics.holds_records)
    if unselected := [name for name in move.tables or () if not context.follows(name)]:
        raise UsageError(
            f"The settings do not select {unselected[0]}. Change select.types or select.exclude_types."
        )
    if move.to.startswith("after:"):
        start_commits(context, move.to)
    return old


def _require_connector_settings(old: Checkpoint, settings: Settings, source: Source) -> None:
    """A reset that was given no settings file must not drop the connector's rules, views or keys."""
    rules = [key.replace(" ", ": ", 1) for key in old.rules if not (key.startswith(SHOW) or partitions(key))]
    if rules and "select" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has selection rules ({'; '.join(rules[:5])}), and these settings "
            "have none. Pass its settings file with -c. To lift the rules on purpose, add --set 'select.mask=[]'."
        )
    views = [stream.name for stream in old.streams.values() if stream.path and stream.selected]
    if views and "views" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has views ({', '.join(views[:5])}), and these settings have none. "
            "Pass its settings file with -c. To withdraw the views on purpose, add --set 'views={}'."
        )
    default = DEFAULT_TOPIC.replace("{name}", settings.connector)
    for name, is_used, lifted in (
        ("topic", template_of(old, settings.connector) != default, DEFAULT_TOPIC),
        ("partition_by", any(map(partitions, old.rules)), "{}"),
    ):
        if is_used and name not in settings.kafka.model_fields_set:
            raise UsageError(
                f"The connector {settings.connector} has set kafka.{name}, and these settings have not. Pass its "
                f"settings file with -c. To go back to the default on purpose, add --set 'kafka.{name}={lifted}'."
            )
    if "key" not in settings.source.model_fields_set and (stream := keyed_otherwise(old, source)):
        raise UsageError(
            f"The topic of {stream.name} is keyed by {', '.join(stream.key) or 'none'}, and these settings have no source.key. "
            "Pass the connector's settings file with -c. To use the table's own key, add --set 'source.key=[]'."
        )


def _context(settings: Settings, source: Source, old: Checkpoint | None, sink: Sink, move: Move) -> Context:
    """A context at the old checkpoint. If the source is another graph or route, the streams get its type ids."""
    same = old is None or is_same_source(old, source)
    if old and not source.gains_partitions and not (same and old.route == source.route):
        commit = start_commit(move.to, source.only_partition())
        state = reduce(advance, matched_by_name(old, source, commit, same=same), State(old))
        if not same:
            # A rule whose type has another name in this graph would hide nothing, so it is validated again.
            types, streams = source.snapshot(commit).pins, state.checkpoint.streams
            bound = {key for id, stream in streams.items() if id in types for key in stream.rules}
            rules = {key: folds for key, folds in old.rules.items() if key in bound}
            state = advance(state, RulesStored(rules, old.hash_key_id))
        old = state.checkpoint
    if old and template_of(old, settings.connector) != settings.topic_template:
        old = reduce(advance, _leaving_topics(old, settings.topic_template), State(old)).checkpoint
    context = Context(
        settings.model_copy(update={"start": move.to}), source, old, sink, Metrics(settings.connector)
    )
    context.partitions, context.only_partitions = source.partitions(), move.tables
    return context


def _leaving_topics(checkpoint: Checkpoint, template: str) -> Iterator[Update]:
    """Each stream that the settings select then starts as a new one does, with a topic and a schema record."""
    yield TemplateChanged(template)
    for id, stream in checkpoint.streams.items():
        if stream.dropped:
            stream = retired(transition(stream, Trigger.CANCELLED))
        elif stream.selected:
            stream = transition(stream, Trigger.DIFF_IMPOSSIBLE, "reset")
        unpublished = {"selected": False, "partial": False, "size_limit": 0, "key_schema_id": None}
        yield StreamChanged(id, replace(stream, topic=None, partitioning=None, **unpublished))


def reset(settings: Settings, move: Move, source: Source, topics: Topics, sink: Sink) -> None:
    """Commits the moved checkpoint. The pipeline then does whatever that leaves pending."""
    old, intact = salvage_checkpoint(topics)
    if old and intact:
        old = _without_shards(Sequencer(settings, source.name, State(old), sink))
    context = _context(settings, source, old, sink, move)
    if old and (template := template_of(old, settings.connector)) != settings.topic_template:
        log.warning(
            "The topics named %s are left as they are, and get nothing more. Move their consumers to %s.",
            *(template, settings.topic_template),
        )
    offsets, targets = context.checkpoint.offsets, start_commits(context, move.to)
    # If the checkpoint is lost, restart its counters at the time in microseconds, which exceeds any number used before.
    context.apply(
        Rewound(0 if intact else time.time_ns() // 1000),
        SourceAdopted(source.identity, source.route, {}, source.location),
    )
    if old is None and move.to == "snapshot" and source.has_edges:
        for name, commit in targets.items():
            announced = _announced(topics, name, source.snapshot(commit))
            context.apply(*(StreamChanged(*found) for found in announced.items()))
    for name in sorted(move.tables or {*offsets, *targets}):
        was = offsets.get(name)
        if old and not was and name in targets:
            context.schemas.describer.newcomers.admit(context.partitions[name], context.streams)
        if was:
            context.end_transaction(name)  # Consumers that wait for END must not wait for ever.
        for id, stream in context.checkpoint.streams_in(name).items():
            context.apply(StreamChanged(id, _restarted(stream, sink, move, _is_begun(id, stream, was))))
        if name in targets:
            _move_offset(context, name, was, targets[name], move, is_first=old is None)
    context.flush()
    # If the last checkpoint was lost, its shards could not be closed above, so their producers are fenced now.
    if sink.shards and old:
        _fence_shards(sink.shards, old)
    if sink.shards and not intact:
        sink.shards.fence_all()


def _fence_shards(shards: Shards, checkpoint: Checkpoint) -> None:
    for id in sharded_topics(checkpoint):
        stream = checkpoint.streams[id]
        if generation := checkpoint.generation(stream.partition):
            shards.fence(stream.partition, generation, stream.topic)


def _without_shards(sequencer: Sequencer) -> Checkpoint:
    """Stops the workers of sharded snapshots, and counts their events for the END marker."""
    for name in sequencer.checkpoint.offsets:
        if sequencer.checkpoint.generation(name):
            # It halts if the shards' progress is lost, which is one reason for a reset. They are fenced by then.
            with suppress(Halt):
                close_generation(sequencer, PartitionTask(name))
    return sequencer.checkpoint


def _move_offset(
    context: Context, name: str, was: Offset | None, commit: Commit, move: Move, *, is_first: bool
) -> None:
    partition = context.partitions[name]
    if move.bridge and was:
        context.apply(OffsetMoved(name, Offset(was.commit, commit, recheck=bool(was.transaction))))
        return
    context.apply(OffsetMoved(name, Offset(commit, recheck=True)))
    if is_first and move.to != "snapshot":  # With no checkpoint to move, the streams begin as on a first run.
        snapshot = partition.snapshot(commit)
        context.schemas.track(name, partition, snapshot, snapshot.pins, Cause.START)
    if begins_with_snapshot(move.to, partition):
        for id, stream in context.checkpoint.streams_in(name).items():
            if stream.selected:
                context.trigger(id, Trigger.KEYS_OUTDATED, "reset")


def _is_begun(id: str, stream: Stream, offset: Offset | None) -> bool:
    """Whether part of an unfinished transaction is in the stream's topic."""
    open = offset and offset.transaction
    return stream.resume_key is not None or bool(
        open and (id in open.done or stream.former_columns or stream.dropped)
    )


def _announced(topics: Topics, partition: str, snapshot: Snapshot) -> dict[str, Stream]:
    """With the checkpoint lost, only the schema records still say which topic a renamed or dropped type has."""
    last: dict[str, tuple[str, Stream]] = {}
    for stored in (record for batch in topics.replay(topics.own("schema")) for record in batch):
        with suppress(ValueError, KeyError, TypeError):  # omnifeed did not write it.
            record = orjson.loads(stored.value or b"")
            topic, type = Topic(record["topic"]), record["type"]
            stream = Stream(Kind(record["kind"]), type["name"], partition, selected=True, topic=topic)
            if names := record.get("partition_by"):
                stream = replace(stream, partitioning=Partitioning(tuple((str(name),) for name in names)))
            if stream.kind is not Kind.VIEW and is_named_by(
                topics.clients.settings.topic_template, topic.name
            ):
                last[topic.name] = type["id"], stream
    by_name = {(pin.type.kind, pin.type.name): id for id, pin in snapshot.pins.items()}
    streams = {id: stream for id, stream in last.values() if id in snapshot.pins}
    for id, stream in last.values():
        if id not in snapshot.pins:
            heir = by_name.get((stream.kind, stream.name), id)
            streams[id if heir in streams else heir] = stream
    return streams


def _restarted(stream: Stream, sink: Sink, move: Move, begun: bool) -> Stream:
    stream = replace(stream, resume_key=None, former_columns=None)
    if (
        move.to == "snapshot" and stream.topic is None
    ):  # Edges that are partitioned by it may have pinned its key.
        stream = replace(stream, key_schema_id=None)
    if not (stream.selected and stream.topic):
        return stream
    if move.bridge:
        # The net diff starts from the checkpoint's commit, so it suits only topics that are exactly at that commit.
        is_there = stream.phase is Phase.LIVE and not begun
        return stream if is_there else transition(stream, Trigger.DIFF_IMPOSSIBLE, "reset")
    stream = replace(stream, topic=sink.adopt(stream.topic, keyless=not stream.key))
    if move.to == "snapshot":  # Reconciling deletes the keys that hold another schema id.
        return transition(replace(stream, key_schema_id=None), Trigger.DIFF_IMPOSSIBLE, "reset")
    stream = replace(transition(stream, Trigger.CANCELLED), partial=stream.partial or move.to != "beginning")
    # Without a key, changes are right only if the topic equals the table where they start.
    if not stream.key:
        return transition(stream, Trigger.KEYS_OUTDATED, "reset")
    return transition(stream, Trigger.KEYS_OUTDATED) if stream.dropped else stream
