"""Gives a stream its topic, and the rule for that topic's partitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...store.errors import Halt, Reason, Unreachable
from ...store.model import Kind, Partition, Snapshot
from ..catalog.partitioning import bind_partitioning, filled_otherwise, node_of
from ..catalog.rules import Rules
from ..catalog.topic_names import TopicChooser
from ..state.advance import StreamChanged
from ..state.checkpoint import Phase, Stream, Topic
from ..state.phases import Trigger
from .record_reader import schema_records
from .sequencer import Sequencer


class TopicAssigner:
    def __init__(self, template: str, sequencer: Sequencer, rules: Rules) -> None:
        self._sequencer, self._rules = sequencer, rules
        self._chooser = TopicChooser(template, sequencer.connector)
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
        for id, (topic, holds_rows) in zip(
            ids, sequencer.sink.open_topics([unopened[id] for id in ids]) if ids else (), strict=True
        ):
            sequencer.apply(StreamChanged(id, replace(sequencer.streams[id], topic=topic)))
            if holds_rows:
                self._require_own(topic, sequencer.streams[id])
            if holds_rows and sequencer.streams[id].phase is Phase.SNAPSHOT:
                sequencer.trigger(id, Trigger.KEYS_OUTDATED, "selection")

    def topic_for(self, id: str, stream: Stream) -> tuple[Topic, bool]:
        """Its own topic, a dropped type's, or a new one; and whether that may hold rows already."""
        sink, streams = self._sequencer.sink, self._sequencer.streams
        if stream.topic:
            return sink.adopt(stream.topic, keyless=not stream.key), streams[id].partial or streams[
                id
            ].selected
        name, dropped_id = self._chooser.choose(id, stream, streams)
        if dropped_id and sink.keeps_records and (dropped := streams[dropped_id]).topic:
            # Reconciling the new type deletes its rows.
            self._sequencer.apply(StreamChanged(dropped_id, None))
            topic, holds_rows = (
                sink.adopt(dropped.topic, keyless=not stream.key),
                dropped.selected or dropped.partial,
            )
            if holds_rows and dropped.partition_by != stream.partition_by and not sink.is_empty(topic):
                raise filled_otherwise(topic.name, dropped.partition_by, stream.partition_by)
            return topic, holds_rows
        if self._unopened is not None and stream.key:
            self._unopened[id] = name
            return Topic(name), False
        ((topic, holds_rows),) = sink.open_topics([name], keyless=not stream.key)
        if holds_rows:
            self._require_own(topic, stream)
        return topic, holds_rows

    def partitioned(self, id: str, stream: Stream, partition: Partition | None, snapshot: Snapshot) -> Stream:
        """The stream under `kafka.partition_by`."""
        if not stream.selected or stream.dropped or stream.columns is None:
            return stream
        was, now = stream.partitioning, bind_partitioning(stream, self._rules, snapshot.commit)
        if now is None or partition is None:
            return stream if was == now else replace(stream, partitioning=now)
        pin = snapshot.pins.get(id)
        ends = pin and pin.type.ends
        if stream.kind is Kind.EDGE and not ends and now.names in (("src",), ("dst",)):
            if was and was.columns == now.columns:
                return replace(stream, partitioning=replace(was, rules=now.rules))
            ends = _ends_at_head(id, partition)
        if (node := node_of(stream, now.columns, ends)) and node in snapshot.pins:
            now = replace(now, node=node, node_topic=self._topic_name(node, snapshot))
        return replace(stream, partitioning=now)

    def _topic_name(self, id: str, snapshot: Snapshot) -> str:
        """The topic that a node type has, or will get if it is published."""
        streams, type = self._sequencer.streams, snapshot.pins[id].type
        node = streams.get(id) or Stream(type.kind, type.name, "")
        if node.topic:
            return node.topic.name
        name, dropped_id = self._chooser.choose(id, node, streams)
        inherited = dropped_id and self._sequencer.sink.keeps_records and streams[dropped_id].topic
        return inherited.name if inherited else name

    def _require_own(self, topic: Topic, stream: Stream) -> None:
        """For a topic that holds records, which the checkpoint does not know. Reconciling would delete them."""
        connector = self._sequencer.connector
        announced = schema_records(self._sequencer.sink.read_back, connector, topic.name)
        if not (announced or topic.name.startswith(f"{connector}.")):
            raise Halt(
                Reason.TOPIC,
                f"kafka.topic gives {stream.name} the topic {topic.name}, which holds records that the connector "
                f"{connector} did not write. Choose other names, as with {{name}} in them, or delete that topic.",
            )
        was = tuple(announced[-1].get("partition_by", ())) if announced else ()
        if was != stream.partition_by:
            raise filled_otherwise(topic.name, was, stream.partition_by)


def _ends_at_head(id: str, partition: Partition) -> tuple[str, str] | None:
    """None for an edge type that has been dropped, whose nodes the graph no longer names."""
    pin = partition.snapshot(partition.head()).pins.get(id)
    if pin and not pin.type.ends:
        raise Unreachable(f"The graph's schema does not yet say what {pin.type.name} connects. Try again.")
    return pin and pin.type.ends
