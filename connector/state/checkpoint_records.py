"""A checkpoint as the records of a compacted topic, so that a commit writes only the parts that it changed.

| Key                    | Holds                                                        |
|------------------------|--------------------------------------------------------------|
| `position:<partition>` | One partition's offset and open transaction                  |
| `stream:<id>`          | One stream, with its columns                                 |
| `branch:<partition>`   | What else is known of a followed branch                      |
| `rules`                | The selection rules, and the requests that were taken        |
| `checkpoint`           | The source, the counters, and a checksum of all other values |

The root record, `checkpoint`, ends every Kafka transaction. In format 1 it was the only record and held everything.
Release 0.1 reads the topic's last record whatever its key, so it finds the newer format there and refuses to start.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...store.model import WHOLE
from .checkpoint import Checkpoint
from .codec import FORMAT_VERSION, dump, from_stored, line_of, parse, to_stored, unreadable
from .frozen import differences

ROOT = b"checkpoint"
_POSITION, _STREAM, _BRANCH, _RULES = b"position:", b"stream:", b"branch:", b"rules"
_IN_RULES = ("rules", "hash_key_id", "requests")

#: The latest value of each key other than the root's.
Parts = Mapping[bytes, bytes]


def is_part(key: bytes) -> bool:
    return key == _RULES or key.startswith((_POSITION, _STREAM, _BRANCH))


def position_key(partition: str) -> bytes:
    return _POSITION + line_of(partition).encode()


def open_generation(position: bytes) -> str | None:
    """The id of the generation whose shards may write, according to a partition's record."""
    generation = (parse(position).get("open") or {}).get("generation")
    return generation["id"] if generation and generation["open"] else None


class CheckpointWriter:
    def __init__(self, stored: Parts) -> None:
        """`stored` is what the topic holds. After format 1 that is nothing, so the first write migrates it whole."""
        self._stored, self._checksum = dict(stored), _checksum(stored.values())
        self._last: Checkpoint | None = None

    def records(self, checkpoint: Checkpoint) -> list[tuple[bytes, bytes | None]]:
        """The keys and values that turn the last checkpoint into this one. They must share one Kafka transaction."""
        root = to_stored(checkpoint, lines=None, streams=None)
        wanted = dict(self._changed(checkpoint))
        wanted[_RULES] = _value({name: root.pop(name) for name in _IN_RULES})
        records = [(key, value) for key, value in wanted.items() if self._stored.get(key) != value]
        for key, value in records:
            self._checksum ^= _checksum(filter(None, (self._stored.pop(key, None), value)))
            if value:
                self._stored[key] = value
        self._last = checkpoint
        del root["lines"], root["streams"], root["branches"]
        return [*records, (ROOT, _value(root | {"checksum": self._checksum}))]

    def _changed(self, checkpoint: Checkpoint) -> Iterator[tuple[bytes, bytes | None]]:
        """The values are frozen, so one that is the same object as last time need not be encoded again."""
        last = self._last
        if last is None:
            yield from ((key, None) for key in self._stored)
        offsets, streams, branches = (last.offsets, last.streams, last.branches) if last else ({}, {}, {})
        yield from _changes(position_key, offsets, checkpoint.offsets)
        if WHOLE in checkpoint.offsets:  # A server adds to a commit's bookmark in place.
            yield position_key(WHOLE), _value(to_stored(checkpoint.offsets[WHOLE]))
        yield from _changes(lambda id: _STREAM + id.encode(), streams, checkpoint.streams)
        yield from _changes(lambda name: _BRANCH + name.encode(), branches, checkpoint.branches)


def _changes(
    key_of: Callable[[str], bytes], before: Mapping[str, object], after: Mapping[str, object]
) -> Iterator[tuple[bytes, bytes | None]]:
    changed, gone = differences(before, after)
    yield from ((key_of(name), None) for name in gone)
    yield from ((key_of(name), _value(to_stored(after[name]))) for name in changed)


def assemble(root: bytes, parts: Parts) -> Checkpoint:
    """The checkpoint whose root record this is."""
    stored = parse(root)
    if stored["format_version"] == 1:
        return from_stored(stored)
    if stored.get("checksum") != _checksum(parts.values()) or _RULES not in parts:
        raise unreadable("the records before it are not the ones that it was written with")

    def named(prefix: bytes) -> dict[str, Any]:
        keys = sorted(key for key in parts if key.startswith(prefix))
        return {key.removeprefix(prefix).decode(errors="replace"): parse(parts[key]) for key in keys}

    by_name = {"lines": named(_POSITION), "streams": named(_STREAM), "branches": named(_BRANCH)}
    return from_stored(stored | parse(parts[_RULES]) | by_name)


def _value(stored: dict[str, Any]) -> bytes:
    return dump({"format_version": FORMAT_VERSION, **stored})


def _checksum(values: Iterable[bytes]) -> int:
    """It does not depend on the order, so it can be updated one record at a time."""
    checksum = 0
    for value in values:
        checksum ^= zlib.crc32(value)
    return checksum
