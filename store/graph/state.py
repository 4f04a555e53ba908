"""What one version of a graph's manifest says, whatever its storage format."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from ..lance.dataset import Version
from ..model import Commit, Kind
from .schema_ir import GraphSchema, TableId


@dataclass(frozen=True)
class Entry:
    """A table's pin: open `path`, on the Lance branch `ref`, at exactly `version`.

    A detached version also names the `transaction` that made it.
    """

    kind: Kind
    name: str
    path: str
    ref: str | None
    version: int
    rows: int
    transaction: str | None = None


@dataclass(frozen=True)
class SchemaRef:
    """A commit's schema, read on demand. Equal keys mean equal schemas, so most are never read."""

    key: Hashable
    read: Callable[[], GraphSchema]


@dataclass(frozen=True)
class ManifestState:
    """A commit and its live tables. If `schema` is None, the schema is in the files at the graph's root.

    `verified` says whether the format has been checked against the engine. `decoder_data` is private to the
    decoder.
    """

    commit: Commit
    entries: Mapping[TableId, Entry]
    verified: bool = False
    schema: SchemaRef | None = None
    decoder_data: object = None


class Decoder(Protocol):
    #: Whether a version is quicker to read from the one before it.
    INCREMENTAL: bool

    def state(self, manifest: Version, previous: tuple[Version, ManifestState] | None) -> ManifestState:
        """Decodes `manifest`. `previous` is the version just before it, if at hand and in this format."""
        ...

    def history(self, manifest: Version, state: ManifestState, since: int) -> list[Commit]:
        """The first-parent history, newest first, back to manifest version `since`."""
        ...

    def archived_state(self, state: ManifestState, id: str) -> ManifestState | None:
        """The state at another commit, if the format keeps it outside that commit's manifest version."""
        ...


def parse_table_key(key: str) -> tuple[Kind, str]:
    kind, _, name = key.partition(":")
    if kind not in (Kind.NODE, Kind.EDGE) or not name:
        raise ValueError(f"{key!r} names neither a node type nor an edge type")
    return Kind(kind), name
