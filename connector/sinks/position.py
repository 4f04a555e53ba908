"""A position: a checkpoint as one line of text, for consumers that have no checkpoint topic.

Format 1 is `omnifeed:1:<checksum>:<body>`, and every later release must read it. The checksum is the CRC-32 of the
body, in hex. The body is URL-safe Base64 of two lines of JSON, compressed with zlib: the truncations that the consumer
has yet to apply, and the checkpoint, which has a format version of its own.

A state file of many tables may follow that with amendments, each `+<checksum>:<body>;`. Such a body has a first line
with the partitions and streams that are gone, and its checkpoint holds only those that changed.
"""

import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import orjson

from ...store.address import address_of
from ...store.errors import Halt, Reason
from ...store.model import Commit, Kind
from ..catalog.columns import published
from ..state.checkpoint import Checkpoint, Stream
from ..state.codec import NewerCheckpoint, decode_checkpoint, encode_checkpoint
from ..state.frozen import differences

FORMAT_VERSION = 1
PREFIX = "omnifeed:"
_ENVELOPE = re.compile(PREFIX + r"([1-9][0-9]{0,8}):(.*)", re.DOTALL)

#: What a consumer holds a stream's rows under: its kind, name, source and branch. Unlike an id, it changes with a rename.
Name = tuple[Kind, str, str | None, str | None]


@dataclass(frozen=True)
class Heading:
    """What a batch says besides its rows. It outlives its stream, so that a dropped one can still be truncated."""

    kind: Kind
    type: str
    partition: str
    commit: Commit
    key: tuple[str, ...]
    columns: tuple[tuple[str, str], ...]  # Each one's name, and the name of its type.

    @classmethod
    def of(cls, stream: Stream, commit: Commit) -> Self:
        columns = tuple((column.name, column.type) for column in published(stream.columns))
        return cls(stream.kind, stream.name, stream.partition, commit, stream.key, columns)

    @property
    def name(self) -> Name:
        return _name(self.kind, self.type, self.partition)


@dataclass(frozen=True)
class Position:
    """A consumer that resumes here first gets the `truncations`, and then all that follows the checkpoint."""

    checkpoint: Checkpoint
    truncations: tuple[Heading, ...] = ()


def held_streams(checkpoint: Checkpoint) -> dict[Name, str]:
    """The ids of the streams whose rows a consumer holds at this checkpoint."""
    return {name: id for id, stream in checkpoint.streams.items() if (name := _held_name(stream))}


class HeldStreams:
    """`held_streams` of one checkpoint after another. It looks only at the streams that differ between them."""

    def __init__(self) -> None:
        self.ids: dict[Name, str] = {}
        self._streams: Mapping[str, Stream] = {}

    def move_to(self, checkpoint: Checkpoint) -> Mapping[Name, str]:
        """Returns the names that are gone or belong to another stream, each with the id that it had."""
        before, after = self._streams, checkpoint.streams
        changed, gone = differences(before, after)
        self._streams = after
        moved = [id for id in (*changed, *gone) if _held_name(before.get(id)) != _held_name(after.get(id))]
        added = {name: id for id in moved if (name := _held_name(after.get(id)))}
        if not any(_held_name(before.get(id)) for id in moved) and self.ids.keys().isdisjoint(added):
            self.ids |= added
            return {}
        former, self.ids = self.ids, held_streams(checkpoint)
        return {name: id for name, id in former.items() if self.ids.get(name) != id}


def _held_name(stream: Stream | None) -> Name | None:
    if stream and stream.selected and not stream.dropped:
        return _name(stream.kind, stream.name, stream.partition)
    return None


def _name(kind: Kind, type: str, partition: str) -> Name:
    address = address_of(partition)
    return kind, type, address.source, address.branch


def encode_position(position: Position) -> str:
    return f"{PREFIX}{FORMAT_VERSION}:{_packed(_lines(position))}"


def encode_amendment(before: Position, after: Position) -> str:
    """What to append to the text of `before` so that it stands for `after`."""
    was, now = before.checkpoint, after.checkpoint
    partitions, gone_partitions = differences(was.offsets, now.offsets)
    streams, gone_streams = differences(was.streams, now.streams)
    branches, gone_branches = differences(was.branches, now.branches)
    changed = replace(
        now,
        offsets={name: now.offsets[name] for name in partitions},
        streams={id: now.streams[id] for id in streams},
        branches={name: now.branches[name] for name in branches},
    )
    gone = orjson.dumps({"partitions": gone_partitions, "streams": gone_streams, "branches": gone_branches})
    return f"+{_packed([gone, *_lines(Position(changed, after.truncations))])};"


def decode_position(text: str, origin: str) -> Position:
    """`origin` names where the text came from, as the subject of a sentence."""
    text = "".join(text.removeprefix("\ufeff").split())  # An editor may have wrapped the line.
    envelope = _ENVELOPE.fullmatch(text)
    if envelope is None:
        raise _damaged(origin, "it is not one that omnifeed wrote" if text else "it is empty")
    if int(envelope[1]) > FORMAT_VERSION:
        raise _newer(origin)
    whole, *amendments = (
        envelope[2].rstrip("\0").split("+")
    )  # A power cut can leave zeros for the last write.
    if amendments and ";" not in amendments[-1]:
        amendments.pop()  # A crash cut it short, so its `ack` never returned.
    first, *later = (_checked(part, origin) for part in (whole, *(a.removesuffix(";") for a in amendments)))
    try:
        return _amended(_position(_unpacked(first)), map(_unpacked, later))
    except NewerCheckpoint as error:
        raise _newer(origin) from error
    except (Halt, KeyError, TypeError, ValueError, zlib.error) as error:
        raise _damaged(origin, "it holds no checkpoint") from error


def _lines(position: Position) -> list[bytes]:
    return [orjson.dumps(list(map(_stored, position.truncations))), encode_checkpoint(position.checkpoint)]


def _position(lines: bytes) -> Position:
    truncations, checkpoint = lines.split(b"\n", 1)
    return Position(decode_checkpoint(checkpoint), tuple(map(_heading, orjson.loads(truncations))))


def _amended(position: Position, amendments: Iterable[bytes]) -> Position:
    offsets, streams = dict(position.checkpoint.offsets), dict(position.checkpoint.streams)
    branches = dict(position.checkpoint.branches)
    for amendment in amendments:
        first_line, rest = amendment.split(b"\n", 1)
        gone, position = orjson.loads(first_line), _position(rest)
        for name in gone["partitions"]:
            del offsets[name]
        for id in gone["streams"]:
            del streams[id]
        for name in gone.get("branches", ()):
            del branches[name]
        branches |= position.checkpoint.branches
        offsets |= position.checkpoint.offsets
        streams |= position.checkpoint.streams
    checkpoint = replace(position.checkpoint, offsets=offsets, streams=streams, branches=branches)
    return Position(checkpoint, position.truncations)


def _packed(lines: Iterable[bytes]) -> str:
    body = urlsafe_b64encode(zlib.compress(b"\n".join(lines))).decode()
    return f"{_checksum(body)}:{body}"


def _checked(packed: str, origin: str) -> str:
    checksum, _, body = packed.partition(":")
    if checksum != _checksum(body):
        raise _damaged(origin, "it was cut short or changed")
    return body


def _unpacked(body: str) -> bytes:
    return zlib.decompress(urlsafe_b64decode(body))


def _stored(heading: Heading) -> dict[str, Any]:
    commit = heading.commit
    return {
        "kind": heading.kind,
        "type": heading.type,
        "partition": heading.partition,
        "commit": [
            commit.id,
            commit.version,
            commit.created_at,
            commit.parent_id,
            commit.merged_parent_id,
            commit.branch,
            commit.actor,
        ],
        "key": heading.key,
        "columns": heading.columns,
    }


def _heading(stored: dict[str, Any]) -> Heading:
    commit, columns = Commit(*stored["commit"]), tuple(map(tuple, stored["columns"]))
    return Heading(
        Kind(stored["kind"]), stored["type"], stored["partition"], commit, tuple(stored["key"]), columns
    )


def _checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode(errors='replace')):08x}"


def _newer(origin: str) -> Halt:
    return NewerCheckpoint(
        Reason.CHECKPOINT, f"{origin} was written by a newer release of omnifeed. Upgrade omnifeed."
    )


def _damaged(origin: str, why: str) -> Halt:
    return Halt(
        Reason.CHECKPOINT,
        f"{origin} cannot be read: {why}. Restore it from a backup, or drop what the consumer holds and start "
        "again without it.",
    )
