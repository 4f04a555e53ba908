"""A partition's other branches, for a reader that follows thousands of them and opens only those that change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .model import Commit, Partition


@dataclass(frozen=True)
class Tip:
    """How far a branch has come. It changes with each commit."""

    id: str | None  # Another branch of the same name has another. None where a server does not tell.
    position: int | str  # A version number, a commit's id, or a server's cursor.

    def is_at(self, commit: Commit) -> bool:
        """False also where that cannot be told without opening the branch."""
        return self.position in (commit.version, commit.id)


@dataclass(frozen=True)
class OpenBranch:
    id: str
    partition: Partition
    fork: Commit  # The commit that it starts from. Those after it are its own.
    parent: str  # The branch that has that commit as its own.


class BranchList(ABC):
    @abstractmethod
    def names(self) -> Mapping[str, object]:
        """Lists the branches other than main. It may include some that are being made or deleted.

        A name's value changes if the branch is seen to be another. While nothing changes, it is the same object.
        """

    @abstractmethod
    def tip(self, name: str) -> Tip | None:
        """None if the last listing lacks the branch, or it has been deleted since. It reads no table."""

    @abstractmethod
    def open(self, name: str) -> OpenBranch:
        """Raises `NoBranch` if it is not there."""

    def went_past(self, name: str, commit: Commit, newest_version: int) -> bool:
        """Whether a deleted branch is known to have had a commit after this one.

        `newest_version` is that of the newest manifest that was seen in its `commit_folders`, or 0.
        """
        return newest_version > commit.version

    def commit_folders(self, name: str) -> list[str]:
        """The folders on a disk in which each of its commits makes a `.manifest` file. It reads nothing."""
        return []
