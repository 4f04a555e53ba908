"""Names the topics that hold the events of all branches."""

import re
from collections.abc import Collection, Mapping

from ...store.errors import Halt, Reason
from ...store.model import Kind
from ..state.checkpoint import Stream, Topic
from .source_labels import suffixed
from .topic_names import topic_name

_DIGEST = re.compile(r"-[0-9a-f]{8}")


def branch_topic(connector: str, label: str | None, stream: Stream, on_trunk: Topic | None) -> str:
    """It depends on no other branch, since the topic outlasts them all.

    `label` stands for one of many sources. Kafka takes `a.b` and `a_b` for the same. Of two such types, the
    one whose own topic has a digest gets one here too.
    """
    template = ".".join([connector, "branch", *([label] if label else []), "{kind}.{type}"])
    plain = topic_name(template, stream.kind, stream.name, "", taken=())
    is_as_named = plain.endswith(f".{stream.name}")
    if is_as_named and on_trunk and re.search(re.escape(stream.name) + _DIGEST.pattern, on_trunk.name):
        return topic_name(template, stream.kind, stream.name, "", taken=[plain])
    return plain


def is_branch_topic(connector: str, topic: str) -> bool:
    return topic.startswith(f"{connector}.branch.")


def require_not_shared(topics: Collection[str], trunk_streams: Mapping[str, Stream]) -> None:
    """`kafka.topic` can give a table any name, and no branch's record may go to that table's topic."""
    for stream in trunk_streams.values():
        if stream.topic and stream.topic.name in topics:
            raise Halt(
                Reason.SETTINGS,
                f"kafka.topic gives {stream.name} the topic {stream.topic.name}, which source.branches needs. "
                "Change kafka.topic, or remove source.branches.",
            )


def branch_label(source: str, in_own_topics: str | None) -> str:
    """What stands for a source in its branches' topics: what does in its own, if `kafka.topic` has `{source}`.

    If not, no topic says which of two names that Kafka confuses came first, so all that could be confused get a suffix.
    """
    if in_own_topics is None:
        return source if re.fullmatch(r"[a-z0-9-]{1,80}", source) else suffixed(source)
    # `a.table.b` with a table `c` must not share a topic with `a` and its table `b.table.c`.
    has_a_kind = not set(Kind).isdisjoint(in_own_topics.split(".")[1:])
    return suffixed(source) if has_a_kind else in_own_topics
