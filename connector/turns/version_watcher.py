"""Remembers the newest version that inotify reported of each branch. A deletion can leave no other trace of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...store.lance.dataset import version_in
from .watcher import Watcher


class VersionWatcher(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self._newest: dict[str, int] = {}
        # Of those whose folder was removed. What comes into that place later is another branch's.
        self._last: dict[str, int] = {}

    def remember_versions(self, name: str) -> None:
        with self._lock:
            self._newest.setdefault(name, 0)

    def take_newest(self, name: str) -> int:
        """0 if none was reported. No more is remembered of this branch."""
        with self._lock:
            self._read()
            return max(self._newest.pop(name, 0), self._last.pop(name, 0))

    def follow(self, folders: Mapping[str, Sequence[str]]) -> None:
        with self._lock:
            self._read()  # An event cannot be told to be a partition's once its watch has ended.
            super().follow(folders)

    def _on_file(self, names: set[str], file: str) -> None:
        super()._on_file(names, file)
        for name in self._newest.keys() & names:
            self._newest[name] = max(self._newest[name], version_in(file) or 0)

    def _on_folder_removed(self, names: set[str]) -> None:
        super()._on_folder_removed(names)
        for name in self._newest.keys() & names:
            self._last[name] = self._newest.pop(name)
