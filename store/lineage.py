"""Where the values in a plain table's fields came from, as far as its versions prove it.

Lance gives a field's id to another field after a drop or an overwrite, and names can be traded. So neither
identifies a column over time. `plain/lineage.py` finds the proofs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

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
        """The files of the first few fragments, which are those that last longest."""

    @property
    @abstractmethod
    def files(self) -> frozenset[str]: ...

    @property
    @abstractmethod
    def is_clone(self) -> bool:
        """Whether this version begins a shallow clone, and so has its files from another table."""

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
