"""Lets streams share a topic: whatever `kafka.topic` leaves out comes first in their keys.

A stream's place is its topic and that prefix, and a place is kept as a topic is. A renamed type stays where it is, so
its keys, and the partitions of the edges that follow them, remain valid. A new type takes over a dropped one's place.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...store.address import address_of, is_branch
from ...store.errors import Halt, Reason, UsageError
from ...store.model import NO_KEY, Kind, Source
from ..settings.model import Settings
from ..state.checkpoint import Stream
from ..state.frozen import differences
from .routes import KeyPrefix
from .topic_names import TopicChooser, choose_topic, collides_as, topic_name

log = logging.getLogger("omnifeed")

SOURCE_COLUMN, TYPE_COLUMN = "_source", "_type"
_PLACEHOLDERS = {SOURCE_COLUMN: "{source}", TYPE_COLUMN: "{type}"}


@dataclass(frozen=True)
class Place:
    topic: str
    key_prefix: KeyPrefix
    dropped_id: str | None = None  # The stream that has left it behind.


def check_sharing(settings: Settings, source: Source) -> None:
    """For what the settings alone rule out."""
    template = settings.topic_template
    shares_types = "{type}" not in template and not source.holds_one_table_per_source()
    shares_sources = "{source}" not in template and source.identity.is_of_many
    if shares_types and _is_avro(settings):
        raise UsageError(_why_not_avro(f"the {source.word_for_tables()} of {source.name}", settings))
    if (shares_types or shares_sources) and settings.snapshot.shards > 1:
        log.warning("snapshot.shards does not apply, since kafka.topic gives topics that are shared.")


def separation(stream: Stream) -> str:
    """The step that gives a stream a topic of its own."""
    return f"add {' and '.join(_PLACEHOLDERS[column] for column, _ in stream.key_prefix)} to kafka.topic"


class SharedPlaces:
    """Chooses the places of streams that share topics. It looks only at the streams of the same source."""

    def __init__(self, template: str, settings: Settings) -> None:
        self._template, self._settings = template, settings
        self._chooser = TopicChooser(template, settings.connector)
        self._streams: Mapping[str, Stream] = {}
        self._holders: dict[str, dict[KeyPrefix, str]] = {}  # By the topic's name as Kafka compares it.
        self._by_source: dict[str | None, dict[str, Stream]] = {}

    def left_out(self, stream: Stream) -> KeyPrefix:
        """What the template does not say of a stream. Nothing, if its topic is its own."""
        address = address_of(stream.partition)
        prefix: list[tuple[str, str]] = []
        if address.source is not None and "{source}" not in self._template:
            prefix.append((SOURCE_COLUMN, address.source))
        is_whole_source = stream.kind is Kind.TABLE and address.table is None
        if "{type}" not in self._template and not is_whole_source:
            prefix.append((TYPE_COLUMN, stream.collection))
        return tuple(prefix)

    def choose(self, id: str, stream: Stream, streams: Mapping[str, Stream]) -> Place:
        """For a stream that has no topic, and of which the template leaves something out."""
        self._follow(streams)
        prefix = self.left_out(stream)
        if TYPE_COLUMN in dict(prefix):
            return self._among_types(id, stream, prefix)
        topic, dropped_id = self._among_sources(id, stream)
        return Place(topic, prefix, dropped_id)

    def require_fit(self, id: str, stream: Stream, topic: str, streams: Mapping[str, Stream]) -> None:
        """Halts unless the stream can be in one topic with the others."""
        self._follow(streams)
        if TYPE_COLUMN in dict(stream.key_prefix):
            self._require_fit_for_any_type(stream, topic)
        peer = next(self._peers(id, topic), None)
        if peer and stream.columns is not None:
            self._require_like(peer, stream, topic)

    def _require_fit_for_any_type(self, stream: Stream, topic: str) -> None:
        """It does not depend on the others, so the table that comes first does not decide what the topic is for."""
        if _is_avro(self._settings):
            raise Halt(Reason.SETTINGS, _why_not_avro(f"{_called(stream)} and other types", self._settings))
        if not stream.key and not self._has_no_keys():
            raise _keyless(stream, stream, topic)

    def _require_like(self, peer: Stream, stream: Stream, topic: str) -> None:
        if bool(peer.key) != bool(stream.key):
            raise _keyless(stream, peer if stream.key else stream, topic)
        if _is_avro(self._settings) and _typed_key(peer) != _typed_key(stream):
            raise Halt(
                Reason.SETTINGS,
                f"{_called(stream)} has other key columns than {_called(peer)}, and in the {self._settings.format} "
                f"format the keys of {topic} have one schema. Give them the same key, or {separation(stream)}.",
            )

    def _template_of(self, stream: Stream) -> str:
        """The template as it applies to the stream's source."""
        return self._chooser.template_for(stream, self._streams)

    def _among_types(self, id: str, stream: Stream, prefix: KeyPrefix) -> Place:
        """If a renamed type still has the name in its keys, a digest is appended, as it is to a topic's name."""
        promised = self._promised(stream)
        if id in promised:
            return self._place(promised[id].topic, promised[id].key_prefix)
        topic = topic_name(self._template_of(stream), stream.kind, stream.name, id, taken=())
        place = self._place(topic, prefix)
        is_held = prefix in self._holders_of(topic) and place.dropped_id is None
        if is_held or Place(topic, prefix) in promised.values():
            digest = hashlib.sha256((id + stream.name).encode()).hexdigest()[:8]
            return self._place(topic, (*prefix[:-1], (TYPE_COLUMN, f"{stream.collection}-{digest}")))
        return place

    def _among_sources(self, id: str, stream: Stream) -> tuple[str, str | None]:
        """Another source's topic can be shared, but not a name that Kafka would only take for the same."""
        template, connector = self._template_of(stream), self._settings.connector
        rivals = dict(self._of_source(stream))
        while True:
            topic, dropped_id = choose_topic(template, connector, id, stream, rivals)
            other_id = next(iter(self._holders_of(topic).values()), None)
            other = self._streams[other_id] if other_id else None
            if other_id in rivals or not (other_id and other and other.topic) or other.topic.name == topic:
                return topic, dropped_id
            rivals[other_id] = replace(other, dropped=False, partitioning=None)

    def _promised(self, stream: Stream) -> dict[str, Place]:
        """Edges can be partitioned by their nodes' keys, which fixes the places of those node types."""
        if stream.kind is not Kind.NODE:
            return {}
        rules = (other.partitioning for other in self._of_source(stream).values() if not other.dropped)
        return {
            rule.node: Place(rule.node_topic, rule.node_key_prefix)
            for rule in rules
            if rule and rule.node and rule.node_topic
        }

    def _place(self, topic: str, prefix: KeyPrefix) -> Place:
        holder = self._holders_of(topic).get(prefix)
        return Place(topic, prefix, holder if holder and self._streams[holder].dropped else None)

    def _peers(self, id: str, topic: str) -> Iterator[Stream]:
        for other_id in self._holders_of(topic).values():
            other = self._streams[other_id]
            if other_id != id and other.selected and not other.dropped and other.columns is not None:
                yield other

    def _has_no_keys(self) -> bool:
        key = self._settings.source.key
        return not isinstance(key, dict) and [name.casefold() for name in key] == [NO_KEY]

    def _holders_of(self, topic: str) -> dict[KeyPrefix, str]:
        return self._holders.setdefault(collides_as(topic), {})

    def _of_source(self, stream: Stream) -> dict[str, Stream]:
        return self._by_source.setdefault(address_of(stream.partition).source, {})

    def _follow(self, streams: Mapping[str, Stream]) -> None:
        changed, gone = differences(self._streams, streams)
        for id in (*changed, *gone):
            if id in self._streams:
                self._remove(id, self._streams[id])
        self._streams = streams
        for id in changed:
            self._add(id, streams[id])

    def _add(self, id: str, stream: Stream) -> None:
        if is_branch(stream.partition):
            return
        self._of_source(stream)[id] = stream
        if stream.topic:
            holders = self._holders_of(stream.topic.name)
            if not stream.dropped or stream.key_prefix not in holders:
                holders[stream.key_prefix] = id

    def _remove(self, id: str, stream: Stream) -> None:
        self._of_source(stream).pop(id, None)
        holders = self._holders_of(stream.topic.name) if stream.topic else {}
        if holders.get(stream.key_prefix) == id:
            del holders[stream.key_prefix]


def _is_avro(settings: Settings) -> bool:
    return settings.format.endswith("-avro")


def _why_not_avro(types: str, settings: Settings) -> str:
    return (
        f"kafka.topic has no {{type}}, so {types} would share a topic. In the {settings.format} format they cannot, "
        "since a topic's schemas are the versions of one subject. Add {type} to kafka.topic, or choose a JSON format."
    )


def _typed_key(stream: Stream) -> list[tuple[str, str | None]]:
    types = {column.name: column.type for column in stream.columns or ()}
    return [(name, types.get(name)) for name in stream.record_key]


def _called(stream: Stream) -> str:
    source = address_of(stream.partition).source
    return f"{stream.name} of {source}" if source else stream.name


def _keyless(stream: Stream, keyless: Stream, topic: str) -> Halt:
    return Halt(
        Reason.SETTINGS,
        f"{_called(keyless)} has no key, so its topic must keep every record, and {topic} is also for tables whose "
        f"records are compacted. Give it a key in source.key, leave it out with select.exclude_types, or "
        f"{separation(stream)}.",
    )
