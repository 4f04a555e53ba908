"""Lets partitions that have the same types stand side by side, as a graph's branches and its copies do."""

from dataclasses import replace
from typing import Any, cast

from .address import scoped_id
from .model import CommitLike, Partition, Pin, Snapshot, Type


def scoped(partition: Partition, name: str) -> Partition:
    """The same partition, except that its snapshots give each type the id that it has under this name."""
    return cast(Partition, _Scoped(partition, name))


def scoped_type(type: Type, name: str) -> Type:
    ends = type.ends and (scoped_id(name, type.ends[0]), scoped_id(name, type.ends[1]))
    return replace(type, id=scoped_id(name, type.id), ends=ends)


class _Scoped:
    def __init__(self, partition: Partition, name: str) -> None:
        self._partition, self._name = partition, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._partition, attribute)

    def snapshot(self, commit: CommitLike) -> Snapshot:
        snapshot = self._partition.snapshot(commit)
        pins = map(self._renamed, snapshot.pins.values())
        return Snapshot(snapshot.commit, {pin.type.id: pin for pin in pins})

    def _renamed(self, pin: Pin) -> Pin:
        return replace(pin, type=scoped_type(pin.type, self._name))
