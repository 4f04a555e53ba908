"""Gives a stream its topic, and the rule for that topic's partitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...store.address import scoped_id, unscoped_id
from ...store.errors import Halt, Reason, Unreachable
from ...store.model import Kind, Partition, Snapshot
from ..catalog.branch_topics import branch_label, branch_topic, require_not_shared
from ..catalog.partitioning import bind_partitioning, filled_otherwise, node_of
from ..catalog.routes import BRANCH_TOPICS, KeyPrefix, route_of
from ..catalog.rules import Rules
from ..catalog.sharing import Place, SharedPlaces
from ..catalog.topic_names import TopicChooser
from ..formats.format import Record
from ..publishing.sequencer import Sequencer
from ..resync.record_reader import key_prefix_in, schema_records
from ..sinks.topic_store import TopicStore
from ..state.checkpoint import Partitioning, Phase, ResyncReason, Stream, Topic
from ..state.phases import Trigger
from ..state.updates.streams import StreamForgotten, TopicOpened, Triggered


class TopicAssigner:
    def __init__(self, template: str, sequencer: Sequencer, rules: Rules) -> None:
        self._sequencer, self._rules = sequencer, rules
        self._chooser = TopicChooser(template, sequencer.connector)
        self._shared = SharedPlaces(template, sequencer.settings)
        # The last schema record of each place in a shared topic, and the places that may have been announced since.
        self._announced: dict[str, dict[KeyPrefix, Record]] = {}
        self._given: set[Place] = set()
        suffixes = BRANCH_TOPICS if sequencer.settings.source.branches else ()
        self._kept_for_branches = [f"{sequencer.connector}.{suffix}" for suffix in suffixes]
        if suffixes:
            require_not_shared(self._kept_for_branches, sequencer.checkpoint.trunk_streams)
        self._logs: dict[str, Topic] = {}
        self._unopened: dict[str, str] | None = None  # The topics that are yet to be created, by stream.

    @contextmanager
    def opening_together(self) -> Iterator[None]:
        """For a first run: one request creates thousands of topics in about the time that it takes to create one."""
        self._unopened = unopened = {}
        try:
            yield
        finally:
            self._unopened = None
        sequencer = self._sequencer
        ids = [id for id in unopened if id in sequencer.streams]
        if not (ids and sequencer.topics):
            return
        names = list(dict.fromkeys(unopened[id] for id in ids))
        opened = dict(zip(names, sequencer.topics.open_topics(names), strict=True))
        for id in ids:
            topic, is_filled = opened[unopened[id]]
            sequencer.apply(TopicOpened(id, topic))
            holds_rows = is_filled and self._holds_rows(sequencer.topics, topic, sequencer.streams[id])
            if holds_rows and sequencer.streams[id].phase is Phase.SNAPSHOT:
                sequencer.apply(Triggered(id, Trigger.KEYS_OUTDATED, ResyncReason.SELECTION))

    def with_key_prefix(self, id: str, stream: Stream) -> Stream:
        """For a stream that is about to get its topic."""
        route = route_of(stream.partition)
        prefix = route.key_prefix if route.is_log else self._place(id, stream).key_prefix
        stream = replace(stream, key_prefix=prefix)
        require_no_clash(stream)
        return stream

    def _place(self, id: str, stream: Stream) -> Place:
        """Where a stream that is no branch's has its records, or will have them."""
        streams = self._sequencer.streams
        if stream.topic:
            return Place(stream.topic.name, stream.key_prefix)
        if self._shared.left_out(stream):
            return self._shared.choose(id, stream, streams)
        name, dropped_id = self._chooser.choose(id, stream, streams)
        return Place(name, (), dropped_id)

    def log_for(self, id: str, stream: Stream) -> Topic:
        """The topic that a type's streams on every branch share."""
        name, store = (
            stream.topic.name if stream.topic else self._log_name(id, stream),
            self._sequencer.topics,
        )
        if name not in self._logs:
            require_not_shared([name], self._sequencer.checkpoint.trunk_streams)
            self._logs[name] = store.open_log(name) if store else Topic(name)
        return self._logs[name]

    def _log_name(self, id: str, stream: Stream) -> str:
        address = route_of(stream.partition).address
        trunk = self._sequencer.streams.get(scoped_id(address.trunk.name, unscoped_id(id)))
        source, streams = address.source, self._sequencer.streams
        label = source and branch_label(source, self._chooser.label_for(source, streams))
        return branch_topic(self._sequencer.connector, label, stream, trunk and trunk.topic)

    def topic_for(self, id: str, stream: Stream) -> tuple[Topic, bool]:
        """Its own topic, a dropped type's, or a new one; and whether that may hold rows already."""
        store, streams = self._sequencer.topics, self._sequencer.streams
        place = self._place(id, stream)
        if store and place.key_prefix:
            self._shared.require_fit(id, stream, place.topic, streams)
        if stream.topic:
            topic = store.adopt(stream.topic, keyless=not stream.key) if store else stream.topic
            return topic, streams[id].partial or streams[id].selected
        return self._new_topic(id, stream, place)

    def _new_topic(self, id: str, stream: Stream, place: Place) -> tuple[Topic, bool]:
        store, name = self._sequencer.topics, place.topic
        require_not_shared([*self._logs, *self._kept_for_branches], {id: replace(stream, topic=Topic(name))})
        if store is None:
            return Topic(name), False
        if place.dropped_id:
            return self._taken_over(store, place.dropped_id, stream)
        if place in self._given:  # Its source has gone and come back.
            self._announced.pop(name, None)
        self._given.add(place)
        if self._unopened is not None and stream.key:
            self._unopened[id] = name
            return Topic(name), False
        ((topic, is_filled),) = store.open_topics([name], keyless=not stream.key)
        return topic, is_filled and self._holds_rows(store, topic, stream)

    def _taken_over(self, store: TopicStore, dropped_id: str, stream: Stream) -> tuple[Topic, bool]:
        """Reconciling the new type deletes the dropped one's rows."""
        dropped = self._sequencer.streams[dropped_id]
        assert dropped.topic
        self._sequencer.apply(StreamForgotten(dropped_id))
        topic = store.adopt(dropped.topic, keyless=not stream.key)
        holds_rows = dropped.selected or dropped.partial
        if holds_rows and dropped.partition_by != stream.partition_by and not store.is_empty(topic):
            raise filled_otherwise(topic.name, dropped.partition_by, stream.partition_by)
        return topic, holds_rows

    def partitioned(self, id: str, stream: Stream, partition: Partition | None, snapshot: Snapshot) -> Stream:
        """The stream under `kafka.partition_by`."""
        if not stream.selected or stream.dropped or stream.columns is None:
            return stream
        was, now = stream.partitioning, bind_partitioning(stream, self._rules, snapshot.commit)
        if now is None or partition is None:
            return stream if was == now else replace(stream, partitioning=now)
        return replace(stream, partitioning=self._with_node(id, stream, now, partition, snapshot))

    def _with_node(
        self, id: str, stream: Stream, rule: Partitioning, partition: Partition, snapshot: Snapshot
    ) -> Partitioning:
        """Where the columns hold the ids of one node type, each row goes to its node's partition."""
        pin, was = snapshot.pins.get(id), stream.partitioning
        ends = pin.type.ends if pin else None
        if stream.kind is Kind.EDGE and not ends and rule.names in (("src",), ("dst",)):
            if was and was.columns == rule.columns:
                return replace(was, rules=rule.rules)
            ends = _ends_at_head(id, partition)
        node = node_of(stream, rule.columns, ends)
        if node is None or node not in snapshot.pins:
            return rule
        place = self._place_of_node(node, stream.partition, snapshot)
        return replace(rule, node=node, node_topic=place.topic, node_key_prefix=place.key_prefix)

    def _place_of_node(self, id: str, partition: str, snapshot: Snapshot) -> Place:
        """The place that a node type has, or will get if it is published."""
        streams, type = self._sequencer.streams, snapshot.pins[id].type
        node, route = streams.get(id) or Stream(type.kind, type.name, partition), route_of(partition)
        if route.is_log:
            return Place(node.topic.name if node.topic else self._log_name(id, node), route.key_prefix)
        place = self._place(id, node)
        inherited = place.dropped_id and self._sequencer.topics and streams[place.dropped_id].topic
        return replace(place, topic=inherited.name) if inherited else place

    def _holds_rows(self, store: TopicStore, topic: Topic, stream: Stream) -> bool:
        """Whether the records in a new stream's topic may be in its place, where reconciling would delete them."""
        connector = self._sequencer.connector
        announced = self._last_announced(store, topic.name, stream)
        if not (announced or topic.name.startswith(f"{connector}.")):
            raise Halt(
                Reason.TOPIC,
                f"kafka.topic gives {stream.name} the topic {topic.name}, which holds records that the connector "
                f"{connector} did not write. Choose other names, as with {{name}} in them, or delete that topic.",
            )
        if announced and stream.key_prefix not in announced:
            return False
        was = tuple(announced.get(stream.key_prefix, {}).get("partition_by", ()))
        if was != stream.partition_by:
            raise filled_otherwise(topic.name, was, stream.partition_by)
        return True

    def _last_announced(self, store: TopicStore, topic: str, stream: Stream) -> dict[KeyPrefix, Record]:
        if topic in self._announced:
            return self._announced[topic]
        records = schema_records(store.read_back, self._sequencer.connector, topic)
        last = {key_prefix_in(record): record for record in records}
        if stream.key_prefix:
            self._announced[topic] = last
        return last


def require_no_clash(stream: Stream) -> None:
    for column in dict(stream.key_prefix).keys() & stream.record_key:
        raise Halt(
            Reason.SETTINGS,
            f"The key of {stream.name} has a column {column}, and omnifeed needs that name for a key column of "
            "its own. Name other columns in source.key and kafka.partition_by, or leave the table out.",
        )


def _ends_at_head(id: str, partition: Partition) -> tuple[str, str] | None:
    """None for an edge type that has been dropped, whose nodes the graph no longer names."""
    pin = partition.snapshot(partition.head()).pins.get(id)
    if pin and not pin.type.ends:
        raise Unreachable(f"The graph's schema does not yet say what {pin.type.name} connects. Try again.")
    return pin and pin.type.ends
