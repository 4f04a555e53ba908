"""What a sink needs in order to choose a stream's partitions under `kafka.partition_by`."""

from collections.abc import Mapping

import pyarrow as pa

from ...store.errors import Halt, Reason
from ...store.remedies import Advice, reset_to_snapshot
from ..formats.format import Serializer
from ..formats.key_prefix import with_prefix
from ..formats.partitioner import Partitioner
from ..state.checkpoint import Stream

_NODE_KEYS = pa.schema({"id": pa.string()}).empty_table()


def partitioner_of(stream: Stream) -> Partitioner | None:
    if not (stream.partitioning and stream.topic):
        return None
    added = stream.record_key[len(stream.key) :]
    rule = stream.partitioning
    return Partitioner(rule.names, added, stream.topic.partitions, rule.node_topic, rule.node_key_prefix)


def pin_node_key(
    stream: Stream, streams: Mapping[str, Stream], serializer: Serializer
) -> dict[str, int | None]:
    """Has the serializer build the keys of the stream's nodes as their own topic has them.

    Returns the schema id in those keys, by the node type's id.
    """
    rule = stream.partitioning
    if not (rule and rule.node and rule.node_topic and rule.node in streams):
        return {}
    keys = with_prefix(_NODE_KEYS, rule.node_key_prefix).schema
    return {rule.node: serializer.pin_key_schema(rule.node_topic, streams[rule.node].key_schema_id, keys)}


def require_as_many_partitions(stream: Stream, streams: Mapping[str, Stream]) -> None:
    node = stream.partitioning and streams.get(stream.partitioning.node or "")
    if (
        node
        and node.selected
        and node.topic
        and stream.topic
        and node.topic.partitions != stream.topic.partitions
    ):
        raise Halt(
            Reason.TOPIC,
            f"kafka.partition_by puts each row of {stream.name} in the partition of its node, but {stream.topic.name} has "
            f"{stream.topic.partitions} partitions and {node.topic.name} has {node.topic.partitions}.",
            Advice(
                f"Delete {stream.topic.name}, set kafka.partitions to {node.topic.partitions}, and run ",
                reset_to_snapshot("--set", f"kafka.partitions={node.topic.partitions}"),
                ".",
            ),
        )
