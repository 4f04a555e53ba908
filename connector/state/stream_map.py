"""A checkpoint's streams by id, with those of each partition at hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, TypeVar

from ...store.address import is_branch
from .layered import Layered


class _InPartition(Protocol):
    @property
    def partition(self) -> str: ...


_Stream = TypeVar("_Stream", bound=_InPartition)


class StreamMap(Layered[_Stream]):
    def __init__(self, streams: Layered[_Stream], ids: Layered[tuple[str, ...]]) -> None:
        self._shared, self._latest = streams._shared, streams._latest
        self._ids = ids  # By partition.
        self._of_trunks: Layered[_Stream] | None = None

    @staticmethod
    def indexed(streams: Mapping[str, _Stream]) -> StreamMap[_Stream]:
        if isinstance(streams, StreamMap):
            return streams
        ids: dict[str, list[str]] = {}
        for id, stream in streams.items():
            ids.setdefault(stream.partition, []).append(id)
        return StreamMap(Layered.of(streams), Layered.of({name: tuple(own) for name, own in ids.items()}))

    def in_partition(self, partition: str) -> dict[str, _Stream]:
        return {id: self[id] for id in self._ids.get(partition, ())}

    def of_trunks(self) -> Layered[_Stream]:
        """Without those of branches. They are sorted out once, and `put` keeps them up to date from then on."""
        if self._of_trunks is None:
            own = {id: stream for id, stream in self.items() if not is_branch(stream.partition)}
            self._of_trunks = Layered.of(own)
        return self._of_trunks

    def put(self, key: str, value: _Stream | None) -> StreamMap[_Stream]:
        was, now = _partition_of(self.get(key)), _partition_of(value)
        changed = StreamMap(super().put(key, value), self._ids_after_move(key, was, now))
        if (of_trunks := self._of_trunks) is not None:
            changed._of_trunks = of_trunks if is_branch(now or was or "") else of_trunks.put(key, value)
        return changed

    def _ids_after_move(self, id: str, was: str | None, now: str | None) -> Layered[tuple[str, ...]]:
        """`was` is None for a stream that is new, and `now` for one that is removed."""
        ids = self._ids
        if was == now:
            return ids
        if was:
            others = tuple(other for other in ids[was] if other != id)
            ids = ids.put(was, others or None)
        if now:
            ids = ids.put(now, (*ids.get(now, ()), id))
        return ids


def _partition_of(stream: _InPartition | None) -> str | None:
    return None if stream is None else stream.partition
