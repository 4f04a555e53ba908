"""`omnifeed resnapshot`: what is checked and done before a request goes to the connector."""

from collections.abc import Collection
from functools import partial

from ...feed.diff.filtering import columns_to_read, matching_addresses
from ...store.address import address_of
from ...store.errors import Gap, Halt, Reason, UsageError
from ...store.filters import BadFilter
from ...store.lance.table import LanceTable
from ...store.model import Cost, Snapshot, Source
from ..catalog.default_keys import keep_keys
from ..incremental.conditions import check_condition
from ..incremental.starting import for_pending
from ..pipeline.identity import check_identity, check_source, has_same_settings
from ..publishing.sequencer import Sequencer
from ..runtime.session import Scope
from ..settings.model import Settings
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint, ResyncReason, Stream, Topic
from ..state.phases import Trigger
from ..state.updates.streams import TopicOpened, Triggered
from ..state.updates.transactions import StreamDone
from .pausing import read_pauses
from .requests import stand_in
from .source_status import resuming


def require_usable_condition(
    settings: Settings, checkpoint: Checkpoint, ids: Collection[str], sql: str
) -> None:
    """Tries the condition on these streams, so that the connector is not sent one that fails."""
    source = settings.open_source()
    check_identity(checkpoint, settings, source)
    keep_keys(source, checkpoint)
    if not source.can_compare_any_commits():
        raise UsageError(
            "--where needs the graph's files, since a server gives rows only at its head. Leave it out."
        )
    for id in ids:
        stream = checkpoint.streams[id]
        if not stream.key:
            raise UsageError(
                f"{stream.name} has no key, so a row that is sent again would count twice. "
                "Leave out --where, and only the rows that its topic lacks are sent."
            )
        try:
            _try_condition(sql, id, stream, source, checkpoint)
        except BadFilter as problem:
            names = ", ".join(column.name for column in stream.columns or () if not column.hides)
            raise UsageError(
                f"--where cannot be used on {stream.name}: {problem}. Nothing was sent. It may read: {names}."
            ) from None


def _try_condition(sql: str, id: str, stream: Stream, source: Source, checkpoint: Checkpoint) -> None:
    partition, offset = source.partitions().get(stream.partition), checkpoint.offsets.get(stream.partition)
    if partition is None or offset is None:
        raise BadFilter("its table is gone")
    try:
        _try_at(sql, id, stream, partition.snapshot(offset.commit))
    except Gap:
        _try_at(sql, id, stream, partition.snapshot(partition.head()))


def _try_at(sql: str, id: str, stream: Stream, snapshot: Snapshot) -> None:
    check_condition(sql, id, stream, snapshot)
    table = None if stream.path else snapshot.pins[id].open()
    if not isinstance(table, LanceTable):
        return
    try:
        for _ in matching_addresses(
            table, sql, table.scan(table.fragments, columns_to_read(table, sql), Cost())
        ):
            pass
    except Halt as halt:
        if halt.reason is not Reason.SETTINGS:
            raise
        raise BadFilter(
            "it fails on a row, as a division by zero does, or a CAST where TRY_CAST would not"
        ) from None


def refill_deleted_topics(
    settings: Settings, topics: Topics, checkpoint: Checkpoint, chosen: Collection[str]
) -> list[str]:
    """Makes the data topics that were deleted again, and fills those alone. Returns the ids of their streams.

    A connector halts before it takes any request if one of its topics is gone, so this process does the work.
    """
    partitions = _partitions_beside(checkpoint, chosen)
    ids = _with_deleted_topics(checkpoint, topics, partitions)
    if not ids:
        return []
    pauses = read_pauses(topics)
    if paused := [id for id in ids if pauses.covers(checkpoint.streams[id].partition)]:
        stream = checkpoint.streams[paused[0]]
        raise UsageError(
            f"The topic of {stream.name} was deleted, and cannot be filled again during a pause.",
            resuming(pauses, stream.partition),
        )
    if not (settings.source.uri and has_same_settings(checkpoint, settings)):
        raise UsageError(
            f"The topic of {checkpoint.streams[ids[0]].name} was deleted, and filling it again takes the settings "
            "that the connector ran with. Pass its settings file with -c."
        )
    check_source(checkpoint, settings, settings.open_source())
    # A connector stands by meanwhile, so an incremental snapshot must bring the live commits with it.
    scope = Scope(once=True, follow=settings.snapshot.incremental, partitions=partitions)
    stand_in(settings, topics, scope, partial(_adopt_new_topics, settings, partitions))
    return ids


def _partitions_beside(checkpoint: Checkpoint, ids: Collection[str]) -> frozenset[str] | None:
    """Those of these streams' sources, if each source has topics of its own. Otherwise None, which means all."""
    if not checkpoint.has_topics_by_source:
        return None
    sources = {address_of(checkpoint.streams[id].partition).source for id in ids}
    return frozenset(name for name in checkpoint.trunk_offsets if address_of(name).source in sources)


def _with_deleted_topics(
    checkpoint: Checkpoint, topics: Topics, partitions: Collection[str] | None
) -> list[str]:
    expected = {
        id: stream.topic
        for id, stream in checkpoint.trunk_streams.items()
        if stream.selected and stream.topic and (partitions is None or stream.partition in partitions)
    }
    found = topics.describe([topic.name for topic in expected.values()])()
    return [id for id, topic in expected.items() if _is_deleted(topic, found.get(topic.name))]


def _is_deleted(topic: Topic, now: Topic | None) -> bool:
    return now is None or (None not in (now.id, topic.id) and now.id != topic.id)


def _adopt_new_topics(
    settings: Settings, partitions: Collection[str] | None, source: Source, topics: Topics, sink: Sink
) -> None:
    """Commits a checkpoint that has the new topics, and their snapshots pending."""
    checkpoint = sink.load()
    assert checkpoint
    sequencer = Sequencer(settings, source.name, checkpoint, sink)
    ids = _with_deleted_topics(checkpoint, topics, partitions)
    for id in ids:
        stream = checkpoint.streams[id]
        assert stream.topic
        open = checkpoint.transaction(stream.partition)
        if open and open.commit and id not in open.done:  # The snapshot brings what the commit changed.
            sequencer.apply(StreamDone(id))
        sequencer.apply(
            TopicOpened(id, topics.adopt(stream.topic, keyless=not stream.key)),
            Triggered(id, Trigger.KEYS_OUTDATED, ResyncReason.RESNAPSHOT),
        )
    sequencer.apply(*for_pending(sequencer, source, ids))
    sequencer.flush()
