"""Reads one stream's share of a topic: the records whose keys begin with its prefix.

A key with the prefix of no stream is nobody's, as another topic would be: its stream may be yet to start. A key with no
prefix at all is not omnifeed's. The topic's first stream answers for those, so that they are found, and found once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ..catalog.routes import KeyPrefix
from ..formats.format import Serializer
from ..sinks.topic_store import ReadBack, StoredRecord
from ..state.checkpoint import Stream
from .spool import Spool
from .suspects import buckets_of

_MEMORY = 32 << 20


class _Owners:
    """Tells whose a record is, among the streams of one topic."""

    def __init__(self, topic: str, streams: Iterable[Stream], serializer: Serializer) -> None:
        self._topic, self._serializer = topic, serializer
        sharers = [s for s in streams if s.selected and s.key_prefix and s.topic and s.topic.name == topic]
        self._first = min((stream.key_prefix for stream in sharers), default=None)
        # By the names of the prefix's columns, and then by their values.
        self._prefixes: dict[tuple[str, ...], dict[tuple[object, ...], KeyPrefix]] = defaultdict(dict)
        for stream in sharers:
            names, values = zip(*stream.key_prefix, strict=True)
            self._prefixes[names][values] = stream.key_prefix

    def divided(self, records: Iterable[StoredRecord]) -> dict[KeyPrefix, list[StoredRecord]]:
        shares: dict[KeyPrefix, list[StoredRecord]] = defaultdict(list)
        for record in records:
            if record.key is not None and (owner := self._owner(record.key)):
                shares[owner].append(record)
        return shares

    def _owner(self, key: bytes) -> KeyPrefix | None:
        columns, has_prefix = self._text_columns(key), False
        for names, by_values in self._prefixes.items():
            values = tuple(map(columns.get, names))
            if values in by_values:
                return by_values[values]
            has_prefix |= values[0] is not None
        return None if has_prefix else self._first

    def _text_columns(self, key: bytes) -> dict[str, str]:
        try:
            parsed = self._serializer.parse_key(key, self._topic)
        except ValueError:
            return {}
        if not isinstance(parsed, dict):
            return {}
        return {name: value for name, value in parsed.items() if isinstance(value, str)}


class Shares:
    """It reads the whole topic for each stream, since the topic may have grown meanwhile."""

    def __init__(self, read_back: ReadBack, serializer: Serializer) -> None:
        self._read_back, self._serializer = read_back, serializer

    def read(self, stream: Stream, streams: Mapping[str, Stream]) -> Iterator[list[StoredRecord]]:
        assert stream.topic
        for shares in self._divided(stream.topic.name, streams):
            if stream.key_prefix in shares:
                yield shares[stream.key_prefix]

    def _divided(
        self, topic: str, streams: Mapping[str, Stream]
    ) -> Iterator[dict[KeyPrefix, list[StoredRecord]]]:
        return map(_Owners(topic, streams.values(), self._serializer).divided, self._read_back(topic))


class KeptShares(Shares):
    """For a `read_back` that always ends at the same offsets. The last topic's shares stay in the scratch folder."""

    def __init__(self, read_back: ReadBack, serializer: Serializer) -> None:
        super().__init__(read_back, serializer)
        self._topic: str | None = None
        self._spool = Spool[list[StoredRecord]](_MEMORY)
        self._positions: dict[KeyPrefix, list[int]] = defaultdict(list)

    def read(self, stream: Stream, streams: Mapping[str, Stream]) -> Iterator[list[StoredRecord]]:
        assert stream.topic
        if stream.topic.name != self._topic:
            self._keep(stream.topic.name, streams)
        yield from map(self._spool.at, self._positions[stream.key_prefix])

    def close(self) -> None:
        self._spool.close()

    def _keep(self, topic: str, streams: Mapping[str, Stream]) -> None:
        self.close()
        self._topic, self._spool, self._positions = None, Spool(_MEMORY), defaultdict(list)
        for shares in self._divided(topic, streams):
            for owner, records in shares.items():
                buckets = buckets_of([record.key or b"" for record in records])
                self._positions[owner].append(self._spool.add(records, buckets))
        self._topic = topic
