"""Gives each stream a topic name that Kafka accepts and that no other stream has."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache

from ...store.address import address_of, is_branch
from ...store.errors import UsageError
from ...store.model import Kind
from ..state.checkpoint import Stream
from ..state.frozen import differences
from .routes import BRANCH_TOPICS
from .source_labels import LONGEST_LABEL, label_of, suffixed

_LONGEST = 249
_SUFFIX = 9
_OWN = ("checkpoint", "control", "dead-letter", "schema", "shards", "transaction")
_KAFKAS = (
    ".",
    "..",
    "__consumer_offsets",
    "__transaction_state",
    "__share_group_state",
    "__cluster_metadata",
    "_schemas",
)


def check_template(template: str, connector: str) -> None:
    """`template`, here and below, has the connector's name filled in."""
    longest = _filled(template.replace("{source}", "x" * LONGEST_LABEL), Kind.TABLE, "x" * (_SUFFIX + 1))
    if len(longest) > _LONGEST:
        raise UsageError(
            f"kafka.topic gives names of over {_LONGEST} characters, which Kafka refuses. Shorten it."
        )
    if collides_as(longest) in map(collides_as, _reserved(connector)):
        raise UsageError(
            f"kafka.topic is {longest}, which omnifeed or Kafka needs for itself. Choose another name."
        )


def is_named_by(template: str, topic: str) -> bool:
    pattern = re.escape(template).replace(r"\{kind\}", f"({'|'.join(Kind)})").replace(r"\{type\}", ".+")
    return re.fullmatch(pattern.replace(r"\{source\}", ".+"), topic) is not None


class TopicChooser:
    """`choose_topic` for one stream after another. In the usual case it looks only at the streams that have changed."""

    def __init__(self, template: str, connector: str) -> None:
        self._template, self._connector = template, connector
        self._streams: Mapping[str, Stream] = {}
        self._used = Counter(map(collides_as, _reserved(connector)))
        self._unusual = 0  # How many streams have left a topic behind, or keep a name for their nodes.
        # By the name that Kafka takes a source's for, how many topics each such source has.
        self._sources = defaultdict[str, Counter[str]](Counter)
        self._topics = defaultdict[str, Counter[str]](Counter)  # By source, how many streams are in each.

    def choose(self, id: str, stream: Stream, streams: Mapping[str, Stream]) -> tuple[str, str | None]:
        template = self.template_for(stream, streams)
        preferred = topic_name(template, stream.kind, stream.name, id, taken=())
        if self._unusual or self._used[collides_as(preferred)]:
            own = {other: s for other, s in streams.items() if not is_branch(s.partition)}
            return choose_topic(template, self._connector, id, stream, own)
        return preferred, None

    def template_for(self, stream: Stream, streams: Mapping[str, Stream]) -> str:
        """With the source filled in."""
        self._follow(streams)
        source = address_of(stream.partition).source
        label = source and self.label_for(source, streams)
        return self._template.replace("{source}", label) if label else self._template

    def label_for(self, source: str, streams: Mapping[str, Stream]) -> str | None:
        """What stands for `{source}`. Of two whose labels Kafka takes for the same, the later gets a suffix."""
        if "{source}" not in self._template:
            return None
        self._follow(streams)
        plain = label_of(source)
        for label in (plain, suffixed(plain)):  # A source keeps its label, whichever others come and go.
            template = self._template.replace("{source}", label)
            if any(is_named_by(template, topic) for topic in +self._topics[source]):
                return label
        own = [*_reserved(self._connector), *(f"{self._connector}.{suffix}" for suffix in BRANCH_TOPICS)]
        is_reserved = collides_as(self._template.replace("{source}", plain)) in map(collides_as, own)
        rivals = (+self._sources[collides_as(plain)]).keys() - {source}
        return suffixed(plain) if is_reserved or rivals else plain

    def _follow(self, streams: Mapping[str, Stream]) -> None:
        changed, gone = differences(self._streams, streams)
        for other in (*changed, *gone):
            self._count(self._streams.get(other), -1)
            self._count(streams.get(other), 1)
        self._streams = streams

    def _count(self, stream: Stream | None, step: int) -> None:
        if stream is None or is_branch(stream.partition):
            return
        if stream.topic:
            self._used[collides_as(stream.topic.name)] += step
            if source := address_of(stream.partition).source:
                self._sources[collides_as(label_of(source))][source] += step
                self._topics[source][stream.topic.name] += step
        if stream.dropped or (stream.partitioning and stream.partitioning.node_topic):
            self._unusual += step


def choose_topic(
    template: str, connector: str, id: str, stream: Stream, streams: Mapping[str, Stream]
) -> tuple[str, str | None]:
    """A name for a stream's topic, and the id of a dropped stream whose topic it should take over instead."""
    topics = {other: each.topic.name for other, each in streams.items() if each.topic}
    left = {other: topic for other, topic in topics.items() if _may_inherit(stream, streams[other])}
    promised = _promised_to_nodes(streams)
    if id in promised:
        return promised[id], _owner_of(promised[id], left)
    taken = [topic for other, topic in topics.items() if other not in left]
    taken += [*promised.values(), *_reserved(connector)]
    name = topic_name(template, stream.kind, stream.name, id, taken, left.values())
    for other in left:
        if streams[other].name == stream.name:
            return name, other
    return name, _owner_of(name, left)


def _promised_to_nodes(streams: Mapping[str, Stream]) -> dict[str | None, str]:
    """Edges are partitioned by their nodes' keys, which can hold the topic's name. So that name is kept for the nodes."""
    promised: dict[str | None, str] = {}
    for stream in streams.values():
        rule = stream.partitioning
        if rule and rule.node_topic and not stream.dropped:
            promised[rule.node] = rule.node_topic
    return promised


def _owner_of(name: str, topics: Mapping[str, str]) -> str | None:
    return next((id for id, topic in topics.items() if topic == name), None)


def _may_inherit(heir: Stream, other: Stream) -> bool:
    if not other.dropped or heir.kind is not other.kind:
        return False
    return address_of(heir.partition).source == address_of(other.partition).source


def topic_name(
    template: str, kind: Kind, name: str, id: str, taken: Collection[str], left: Collection[str] = ()
) -> str:
    """The plain name if it is legal and free. Otherwise a digest of the name, or of the id, is appended to the type.

    `left` are the topics of dropped types. Such a name can be reused exactly, but a name that collides with it cannot.
    """
    used = set(map(collides_as, taken))
    abandoned = set(map(collides_as, left))
    topics = (_filled(template, kind, type) for type in _spellings(template, kind, name, id))
    return next(
        topic
        for topic in topics
        if collides_as(topic) not in used and (topic in left or collides_as(topic) not in abandoned)
    )


def _spellings(template: str, kind: Kind, name: str, id: str) -> list[str]:
    """What may stand for `{type}`, the best first."""
    legal = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    room = (_LONGEST - len(_filled(template, kind, ""))) // max(template.count("{type}"), 1)
    spellings = [name] if legal == name and len(name) <= room else []
    for text in (name, id + name):
        digest = hashlib.sha256(text.encode()).hexdigest()[: _SUFFIX - 1]
        spellings.append(f"{legal[: room - _SUFFIX]}-{digest}")
    return spellings


def _filled(template: str, kind: Kind, type: str) -> str:
    return template.replace("{kind}", kind).replace("{type}", type)


def _reserved(connector: str) -> list[str]:
    return [*(f"{connector}.{suffix}" for suffix in _OWN), *_KAFKAS]


@lru_cache(maxsize=16_384)
def collides_as(topic: str) -> str:
    """Kafka treats `.` and `_` as equal, and some brokers' disks ignore case."""
    return topic.replace(".", "_").lower()
