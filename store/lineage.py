"""Where the values in a plain table's fields came from, as far as its versions prove it.

Lance gives a field's id to another field after a drop or an overwrite, and names can be traded. So neither
identifies a column over time. `plain/lineage.py` finds the proofs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .model import Commit

#: A column's name, and then the names of struct fields. It passes through lists and maps.
Path = tuple[str, ...]


class Trail(NamedTuple):
    """Enough of a version to trace its fields forward, even after a cleanup has removed it."""

    version: int
    shape: str
    ids: Collection[int]
    files: Collection[str]


class Layout(ABC):
    """One version's fields and data files. Files are known by their random names, which a copy or a move keeps."""

    version: int
    #: A digest of the names, types, order and ids of all fields.
    shape: str
    #: The id of every column and of every field inside one, in order.
    ids: Mapping[Path, int]

    @property
    @abstractmethod
    def first_files(self) -> tuple[str, ...]:
        """The files of the first fragment, which is the one that lasts longest."""

    @property
    @abstractmethod
    def files(self) -> frozenset[str]: ...

    @abstractmethod
    def ids_in(self, files: Collection[str]) -> set[int]:
        """The fields that are read, in some fragment, from one of these files."""

    @property
    def trail(self) -> Trail:
        return Trail(self.version, self.shape, frozenset(self.ids.values()), self.files)


@dataclass(frozen=True)
class Lineage:
    """Relates the fields of a later version, by id, to those of an earlier one.

    A field that is in neither map may hold any value that the table has ever had.
    """

    #: The earlier field that each one is proven to be.
    same: Mapping[int, int] = field(default_factory=dict)
    #: For a new field, the earlier ones that went as it came. It may hold their values.
    replaces: Mapping[int, frozenset[int]] = field(default_factory=dict)

    @classmethod
    def unchanged(cls, ids: Iterable[int]) -> Lineage:
        return cls({id: id for id in ids})

    def sources(self, id: int) -> frozenset[int] | None:
        """The earlier fields whose values this one may hold. None means any."""
        if id in self.same:
            return frozenset([self.same[id]])
        return self.replaces.get(id)

    def followed_by(self, later: Lineage) -> Lineage:
        same: dict[int, int] = {}
        replaces: dict[int, frozenset[int]] = {}
        for id in (*later.same, *later.replaces):
            if later.same.get(id) in self.same:
                same[id] = self.same[later.same[id]]
                continue
            sources = [self.sources(between) for between in later.sources(id) or ()]
            if None not in sources:
                replaces[id] = frozenset[int]().union(*filter(None, sources))
        return Lineage(same, replaces)


class FieldHistory(ABC):
    """The fields of one plain table over time. Its methods raise `Gap` for a commit that a cleanup has removed."""

    @abstractmethod
    def layout(self, commit: Commit) -> Layout: ...

    @abstractmethod
    def trace(self, since: Trail, commit: Commit) -> Lineage:
        """Follows each change of schema that survives between the two."""

    @abstractmethod
    def all_paths(self) -> set[Path]:
        """The columns and fields of every version that survives."""

    def later_paths(self, before: Commit, after: Commit) -> dict[Path, Path]:
        """For each field at `before` that is proven to last until `after`, its path there."""
        old, new = self.layout(before), self.layout(after)
        same = self.trace(old.trail, after).same
        old_paths = {id: path for path, id in old.ids.items()}
        return {old_paths[same[id]]: path for path, id in new.ids.items() if id in same}
