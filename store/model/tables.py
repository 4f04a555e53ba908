"""A type, its columns, and its table of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import pyarrow as pa

#: The one key column of a record whose table has no key. It holds a hash of the row.
ROW_HASH = "_rowhash"
#: What `source.key` says for such a table.
NO_KEY = "none"

#: The Arrow type of a blob: its bytes, or the URI and byte range of an external blob, which is never opened.
BLOB = pa.struct(
    [("data", pa.large_binary()), ("uri", pa.string()), ("offset", pa.uint64()), ("length", pa.uint64())]
)

#: The Arrow type of a graph's DateTime.
TIME = pa.timestamp("ms", "UTC")


def holds_blobs(type: pa.DataType) -> bool:
    """A blob, or a struct or list with one inside."""
    count = type.num_fields
    return count > 0 and (type == BLOB or any(holds_blobs(type.field(at).type) for at in range(count)))


class Kind(StrEnum):
    """What a type is. Within a commit, changes come in this order."""

    NODE = "node"
    EDGE = "edge"
    TABLE = "table"
    VIEW = "view"


@dataclass(frozen=True)
class Type:
    """A node type, an edge type, a plain table or a view. `id` survives a rename.

    `public_id` is the id that records show, where that is not `id`. `ends` holds the ids of an
    edge's two node types, where they are known.
    """

    kind: Kind
    id: str
    name: str
    public_id: str | None = None
    ends: tuple[str, str] | None = None


class Role(StrEnum):
    KEY = "key"
    ENDPOINT = "endpoint"
    KEY_PROPERTY = "key property"  # The row's id is derived from it, so masking it would not hide its value.
    PROPERTY = "property"


@dataclass(frozen=True)
class Column:
    """A column of an image. `id` survives a rename if `stable`; otherwise it is only a hint.

    `declared` is its name in the source, if that differs from `name`.
    """

    name: str
    type: pa.DataType
    nullable: bool = True
    role: Role = Role.PROPERTY
    id: str | None = None
    stable: bool = False
    declared: str | None = None

    def __hash__(self) -> int:
        return hash(self.name)  # Arrow is slow to hash a type.

    @property
    def label(self) -> str:
        return self.declared or self.name


@dataclass
class Cost:
    """What reading has cost so far. Reads and bytes are counted by Lance, not estimated."""

    reads: int = 0
    bytes: int = 0
    rows: int = 0
    lookups: int = 0
    duplicates: int = 0  # Keys that were found to have several rows.
    #: Says whether the scan is no longer wanted. It is asked after each read, so that a long one can be ended.
    is_cancelled: Callable[[], bool] = field(default=bool, compare=False, repr=False)


class Table(ABC):
    """One type's rows at one commit. `rows` is None where the source does not say, and `key` is empty if it has none."""

    type: Type
    columns: tuple[Column, ...]
    key: tuple[Column, ...]
    rows: int | None
    unique_keys: bool = True  # False where nothing stops a writer from repeating a key.
    label: str  # Names the table and its version in messages.


class ServedTable(Table):
    """A table behind a server, which works out the changes itself."""

    @abstractmethod
    def changes(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        """This commit's changes in key order, as batches of before and after images.

        The two have one row per change and every column; an absent image has a null key.
        """

    @abstractmethod
    def scan(self) -> Iterator[pa.Table]:
        """Every row with every column, in any order. Raises `NotServed` at any commit but `Partition.anchor()`."""


@dataclass(frozen=True)
class NoKey:
    """Why a table's `id` is not taken as its key. There is no `objection` if it has no such column."""

    objection: str | None = None


@dataclass
class DefaultKeys:
    """The keys of the tables that have none of their own, and for which none is named. An empty key means none."""

    #: By partition, the keys that are settled. They outlast a table's caches, since a choice is made only once.
    kept: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: Chooses for any other table, given its head keyed by `id`, if that can be a key. `NoKey` refuses the table.
    choose: Callable[[Table], tuple[str, ...] | NoKey] | None = None
