"""Finds the branches that may have work: those that are new, have changed or have gone. It publishes nothing.

A branch is known here by its partition's name, and the partition that it is followed beside is its trunk.
On a disk, inotify tells of commits. It misses what another machine writes, so idle branches are still looked at in turn.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from ...store import clock
from ...store.address import address_of
from ...store.concurrently import for_each
from ...store.errors import Halt
from ...store.model import BranchList, Commit, OpenBranch, Partition, Tip
from ...store.scoped import scoped
from ..catalog.patterns import matches
from .rota import Rota
from .version_watcher import VersionWatcher

_OPEN_BRANCHES = 16
_IDLE_PER_POLL = 8
_IDLE_PER_POLL_UNWATCHED = 64  # On a disk, where nothing else tells of a change.
_REMOTE_REST_SECONDS = 10.0
_WAIT_SECONDS = 1.0


def is_tip_of(tip: Tip | None, branch_id: str | None) -> bool:
    """False if the branch is gone, or another is known to have taken its name."""
    return tip is not None and tip.id in (None, branch_id)


@dataclass
class _Trunk:
    partition: Partition
    branches: BranchList
    listing: Mapping[str, object] = field(default_factory=dict)


@dataclass
class _Watched:
    trunk: _Trunk
    branch: str
    folders: Sequence[str]
    seen: Tip | None = None  # Up to here, its work has been found.


class BranchWatch:
    def __init__(self, patterns: Sequence[str], followed: str, *, remote: bool, listens: bool) -> None:
        """`followed` is the branch that the trunks are on. One that `listens` uses inotify."""
        self._patterns, self._followed, self._remote = patterns, followed, remote
        self._partitions: Mapping[str, Partition] = {}
        self._trunks: dict[str, _Trunk] = {}
        self._watched: dict[str, _Watched] = {}
        self._open = LRUCache[str, OpenBranch](_OPEN_BRANCHES)
        self._trunk_rota, self._rota = Rota(), Rota(_REMOTE_REST_SECONDS if remote else 0.0)
        self._trunks_per_poll = self._per_poll = _IDLE_PER_POLL if remote else _IDLE_PER_POLL_UNWATCHED
        self._watcher = VersionWatcher() if listens and patterns and not remote else None
        if self._watcher:
            weakref.finalize(self, self._watcher.close)
        self._has_other_folders = False
        #: Those that are to be looked at, in order.
        self.due: dict[str, None] = {}
        self._waiting: dict[str, float] = {}
        self._own_commits: dict[str, tuple[str, dict[str, int]]] = {}

    def poll(self, partitions: Mapping[str, Partition], follows: Callable[[str], bool]) -> None:
        new = self._take_trunks(partitions, follows)
        self._list(dict.fromkeys([*new, *self._trunk_rota.take(self._trunks_per_poll)]))
        names = dict.fromkeys([*self._heard_of(), *self._rota.take(self._per_poll)])
        self._compare_tips([name for name in names if name not in self.due])
        now = clock.monotonic()
        self._stop_waiting([name for name, since in self._waiting.items() if now - since > _WAIT_SECONDS])

    def look_at_all(self, trunk: str) -> None:
        """Without regard to how long they have been idle."""
        self.list_again(trunk)
        own = self._trunks.get(trunk)
        self._compare_tips([name for name, watched in self._watched.items() if watched.trunk is own])

    def list_again(self, trunk: str) -> None:
        self._list([trunk] if trunk in self._trunks else [])

    def watches(self, trunk: str) -> bool:
        return trunk in self._trunks

    def matches(self, branch: str) -> bool:
        return branch != self._followed and any(matches(each, [branch], False) for each in self._patterns)

    def tip(self, name: str) -> Tip | None:
        watched = self._watched.get(name)
        return watched and watched.trunk.branches.tip(watched.branch)

    def open(self, name: str, tip: Tip) -> OpenBranch:
        """Its partition has the type ids that go with `name`."""
        known = self._open.get(name)
        if known is None or not is_tip_of(tip, known.id):
            watched = self._watched[name]
            found = watched.trunk.branches.open(watched.branch)
            known = self._open[name] = replace(found, partition=scoped(found.partition, name))
        return known

    def own_commits(self, name: str) -> tuple[str, Mapping[str, int]] | None:
        """The branch's id, and the version of each commit since its fork. None if it is gone."""
        tip = self.tip(name)
        if tip and name not in self._own_commits:
            branch = self.open(name, tip)
            commits = branch.partition.commits(branch.fork)
            self._own_commits[name] = branch.id, {commit.id: commit.version for commit in commits}
        return self._own_commits.get(name) if tip else None

    def forget_own_commits(self) -> None:
        self._own_commits = {}

    def close(self, name: str) -> None:
        """Drops what is cached of the branch, and has it looked at in full when it is next due."""
        self._open.pop(name, None)
        self._own_commits.pop(name, None)
        self.mark_seen(name, None)

    def mark_seen(self, name: str, tip: Tip | None) -> None:
        if watched := self._watched.get(name):
            watched.seen = tip
        if tip and self._watcher:
            self._watcher.remember_versions(name)

    def went_past(self, name: str, commit: Commit) -> bool:
        """Whether a branch that is gone is known to have had a commit after this one."""
        address = address_of(name)
        trunk, newest = self._trunks.get(address.trunk.name), self._take_newest_version(name)
        if trunk is None:
            return newest > commit.version
        return trunk.branches.went_past(address.branch or "", commit, newest)

    def forget(self, name: str) -> None:
        """The branch is not followed any more."""
        self.close(name)
        self._take_newest_version(name)
        if trunk := self._trunks.get(address_of(name).trunk.name):
            trunk.branches.release()

    def make_due(self, name: str) -> None:
        self._waiting.pop(name, None)
        self.due[name] = None

    def wait(self, name: str) -> None:
        """It is due again when another partition has got further, or else in a moment."""
        self._waiting[name] = clock.monotonic()

    def wake_waiting(self) -> None:
        self._stop_waiting(list(self._waiting))

    @property
    def unsettled(self) -> Collection[str]:
        """Those that are due or waiting."""
        return self.due.keys() | self._waiting.keys()

    def _take_newest_version(self, name: str) -> int:
        return self._watcher.take_newest(name) if self._watcher else 0

    def _heard_of(self) -> list[str]:
        watcher = self._watcher
        if watcher is None:
            return []
        if self._has_other_folders:
            self._has_other_folders = False
            watcher.follow({name: watched.folders for name, watched in self._watched.items()})
            self._per_poll = (
                _IDLE_PER_POLL if all(map(watcher.is_watched, self._watched)) else _IDLE_PER_POLL_UNWATCHED
            )
        return sorted(name for name in watcher.take_changed() if name in self._watched)

    def _stop_waiting(self, names: Collection[str]) -> None:
        for name in names:
            self.make_due(name)

    def _take_trunks(self, partitions: Mapping[str, Partition], follows: Callable[[str], bool]) -> list[str]:
        """Returns those that are new."""
        known, self._partitions = self._partitions, partitions
        if not self._patterns or known is partitions or known == partitions:
            return []
        for name, trunk in list(self._trunks.items()):
            if partitions.get(name) is not trunk.partition:
                self._take_listing(name, {})
                self._trunk_rota.remove([name])
                del self._trunks[name]
        new = [name for name in partitions if name not in self._trunks and follows(name)]
        for name in new:
            self._trunks[name] = _Trunk(partitions[name], partitions[name].branch_list())
            self._trunk_rota.changed(name)
        return new

    def _list(self, trunks: Collection[str]) -> None:
        listings = for_each(trunks, lambda name: self._trunks[name].branches.names(), remote=self._remote)
        for name, listing in listings.items():
            if listing is not self._trunks[name].listing:
                self._take_listing(name, listing)
                self._trunk_rota.changed(name)

    def _take_listing(self, trunk_name: str, listing: Mapping[str, object]) -> None:
        trunk, address = self._trunks[trunk_name], address_of(trunk_name)
        before, trunk.listing = trunk.listing, listing
        changed = {branch for branch, _ in before.items() ^ listing.items()}
        for branch in sorted(filter(self.matches, changed)):
            name = address.on_branch(branch).name
            self._has_other_folders = True
            self.close(name)
            self.make_due(name)
            if branch in listing:
                self._watched[name] = _Watched(trunk, branch, trunk.branches.commit_folders(branch))
                self._rota.changed(name)
            else:
                del self._watched[name]
                self._rota.remove([name])

    def _compare_tips(self, names: Collection[str]) -> None:
        for name, has_changed in for_each(names, self._has_changed, remote=self._remote).items():
            if has_changed and name not in self._waiting:
                self.make_due(name)
                self._rota.changed(name)

    def _has_changed(self, name: str) -> bool:
        with suppress(Halt):  # Its turn meets the same error, and holds it alone.
            return self.tip(name) != self._watched[name].seen
        return True
