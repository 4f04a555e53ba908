"""Compares the ancestors of two commits of a graph, through merges too.

A branch's manifest holds its first-parent history. A merge names the commit that it took, but does not copy it, so that
is looked for in the archive and on the other branches. If it went with a deleted branch, the walk ends there.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..errors import Gap
from ..model import Commit, Divergence
from ..storage import Storage
from .archive import CommitArchive
from .branches import Branches
from .manifest_reader import ManifestReader


class Ancestry:
    """For one comparison, since it keeps every commit that it reads."""

    def __init__(self, storage: Storage) -> None:
        self._branches, self._archive = Branches(storage), CommitArchive(storage)
        self._is_archived = bool(storage.list(f"{storage.root}/__history"))
        self._known: dict[str, Commit] = {}
        self._unread = self._commits_of_branches()
        #: The first-parent history that both sides have. Nothing behind it can be a better base.
        self._shared = set[str]()

    def divergence(self, old: Commit, new: Commit) -> Divergence:
        for commit in (old, new):
            self._read_history_of(commit)
        of_old, of_new = self._first_parents(old), self._first_parents(new)
        self._shared = set(of_old) & set(of_new)
        fork = next(self._known[id] for id in of_new if id in self._shared)
        behind_old, behind_new = self._ancestors([old.id]), self._ancestors([new.id])
        common = [commit for id, commit in behind_new.items() if id in behind_old]
        actors = {commit.actor for id, commit in behind_new.items() if id not in behind_old}
        return Divergence(self._best(common, fork), tuple(sorted(filter(None, actors))))

    def _best(self, common: list[Commit], fork: Commit) -> Commit:
        """Of the common ancestors that are behind no other, the newest. Merges that cross leave several."""
        parents = {id for commit in common for id in _parents(commit)}
        best = [commit for commit in (*common, fork) if commit.id not in parents]
        return max(best, key=lambda commit: commit.created_at)

    def _first_parents(self, commit: Commit) -> list[str]:
        """Newest first."""
        ids = [commit.id]
        while parent := self._known[ids[-1]].parent_id:
            if self._find(parent) is None:
                raise Gap(f"The history of commit {commit.id} has gone with its branch, {commit.branch}.")
            ids.append(parent)
        return ids

    def _ancestors(self, ids: Iterable[str]) -> dict[str, Commit]:
        """These commits and those behind them, up to the shared history."""
        found: dict[str, Commit] = {}
        waiting = list(ids)
        while waiting:
            id = waiting.pop()
            if id not in found and id not in self._shared and (commit := self._find(id)):
                found[id] = commit
                waiting += _parents(commit)
        return found

    def _find(self, id: str) -> Commit | None:
        if id not in self._known and self._is_archived and (commit := self._archive.commit(id)):
            self._known[id] = commit
        while id not in self._known and (commit := next(self._unread, None)):
            self._known[commit.id] = commit
        return self._known.get(id)

    def _read_history_of(self, commit: Commit) -> None:
        self._known[commit.id] = commit
        for ref_name in self._branches.incarnations(commit.branch):
            history = self._history(ref_name, 1)
            self._known.update((each.id, each) for each in history)
            if any(each.id == commit.id for each in history):
                return

    def _commits_of_branches(self) -> Iterator[Commit]:
        yield from self._history(None, 1)
        for ref in self._branches.live().values():
            own = self._history(ref.name, ref.parent_version)
            yield from own if own and own[0].id in self._known else self._history(ref.name, 1)

    def _history(self, ref_name: str | None, since: int) -> list[Commit]:
        """Empty for a branch whose versions have gone."""
        reader = ManifestReader(self._branches.dataset(ref_name))
        with suppress(Gap):
            if number := reader.dataset.latest():
                return reader.history(number, since)
        return []


def _parents(commit: Commit) -> list[str]:
    return [id for id in (commit.parent_id, commit.merged_parent_id) if id]
