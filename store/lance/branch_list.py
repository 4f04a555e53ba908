"""Lists the Lance branches of a dataset. On a disk, asking again about what has not changed reads no file."""

from __future__ import annotations

import os
import time
from abc import abstractmethod
from collections.abc import Hashable, Mapping

from ..model import BranchList, Tip
from ..storage import Storage
from .dataset import Dataset
from .refs import Ref, read_ref, ref_names, ref_path

_SETTLE_NS = 2_000_000_000  # Some file systems keep times no finer than this.


class LanceBranchList(BranchList):
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._root = storage, root
        self._refs: Mapping[str, tuple[str, ...]] = {}
        self._listed: Hashable = object()
        self._tips: dict[str, tuple[Hashable, Tip | None]] = {}
        self._paths: dict[str, list[str]] = {}

    def names(self) -> Mapping[str, tuple[str, ...]]:
        """Each with the names of its refs."""
        refs = self._list()
        if refs is not self._refs and refs != self._refs:
            same = [name for name in self._paths if refs.get(name) == self._refs.get(name)]
            self._paths = {name: self._paths[name] for name in same}
            self._tips = {name: self._tips[name] for name in same if name in self._tips}
            self._refs = refs
        return self._refs

    def tip(self, name: str) -> Tip | None:
        if name not in self._refs:
            return None
        stamp = self._stamp(self._paths_of(name))
        known = self._tips.get(name)
        if known is None or known[0] != stamp:
            known = self._tips[name] = stamp, self._read_tip(name)
        return known[1]

    def commit_folders(self, name: str) -> list[str]:
        return (
            [] if self._storage.remote else [f"{self._root}/tree/{ref}/_versions" for ref in self._refs[name]]
        )

    @abstractmethod
    def _branch_of(self, ref_name: str) -> str | None:
        """None for a ref that is no user's branch."""

    def _list(self) -> Mapping[str, tuple[str, ...]]:
        stamp = self._stamp([f"{self._root}/_refs/branches"])
        if stamp == self._listed:
            return self._refs
        refs = self._by_branch(ref_names(self._storage, self._root))
        self._listed = stamp
        return refs

    def _by_branch(self, names: list[str]) -> dict[str, tuple[str, ...]]:
        refs: dict[str, tuple[str, ...]] = {}
        for name in names:
            if branch := self._branch_of(name):
                refs[branch] = (*refs.get(branch, ()), name)
        return refs

    def _live_ref(self, name: str) -> Ref | None:
        return next(filter(None, map(self._read_if_live, self._refs.get(name, ()))), None)

    def _read_if_live(self, ref_name: str) -> Ref | None:
        return read_ref(self._storage, self._root, ref_name)

    def _read_tip(self, name: str) -> Tip | None:
        ref = self._live_ref(name)
        version = ref and Dataset(self._storage, self._root, ref.name).latest()
        return Tip(ref.witness, version) if ref and version else None

    def _paths_of(self, name: str) -> list[str]:
        """One of these changes when the branch gets a commit, or is deleted."""
        if name not in self._paths:
            refs = self._refs[name]
            self._paths[name] = [
                *(ref_path(self._root, ref) for ref in refs),
                *self.commit_folders(name),
            ]
        return self._paths[name]

    def _stamp(self, paths: list[str]) -> Hashable:
        """Equal to an earlier one only if none of these files and folders has changed since."""
        if self._storage.remote:
            return object()
        try:
            times = tuple(map(_modified, paths))
        except OSError:  # The read meets the same error, and reports it.
            return object()
        # A file's time is the system's own. While it is so recent, another change might not move it.
        return times if time.time_ns() - max(times) > _SETTLE_NS else object()


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except FileNotFoundError:
        return 0
