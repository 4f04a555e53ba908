"""Names the topics that hold the events of all branches."""

import hashlib
import re
from collections.abc import Collection, Mapping

from ...store.errors import Halt, Reason
from ..state.checkpoint import Stream, Topic
from .topic_names import topic_name

_DIGEST = re.compile(r"-[0-9a-f]{8}")
_LONGEST_SOURCE = 80


def branch_topic(connector: str, source: str | None, stream: Stream, on_trunk: Topic | None) -> str:
    """It depends on no other branch, since the topic outlasts them all.

    Kafka takes `a.b` and `a_b` for the same. Of two such types, the one whose own topic has a digest gets one here too.
    """
    template = ".".join([connector, "branch", *([_legal(source)] if source else []), "{kind}.{type}"])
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


def _legal(source: str) -> str:
    if re.fullmatch(r"[a-z0-9-]+", source) and len(source) <= _LONGEST_SOURCE:
        return source
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', source)[:_LONGEST_SOURCE]}-{digest}"
