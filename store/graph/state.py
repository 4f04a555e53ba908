"""What one version of a graph's manifest says, whatever its storage format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ..model import Commit, Kind
from ..tables.dataset import Version

#: A type's stable table id and its incarnation id.
TableId = tuple[int, int]


@dataclass(frozen=True)
class Entry:
    """A table's pin: open `path`, on the Lance branch `ref`, at exactly `version`."""

    kind: Kind
    name: str
    path: str
    ref: str | None
    version: int
    rows: int


@dataclass(frozen=True)
class State:
    """The head commit and the live tables. `memo` is the decoder's own, for the next version."""

    commit: Commit
    entries: Mapping[TableId, Entry]
    memo: object = None


class Decoder(Protocol):
    def state(self, manifest: Version, previous: tuple[Version, State] | None) -> State:
        """Decodes `manifest`. `previous` is the version just before it, where that is at hand."""
        ...

    def log(self, manifest: Version, since: int) -> list[Commit]:
        """The commits published at manifest version `since` or later, in any order."""
        ...
