"""Remembers the newest version that inotify reported of each branch. A deletion can leave no other trace of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...store.lance.dataset import version_in
from .watcher import Watcher

if TYPE_CHECKING:
    from inotify_simple import Event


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

    def _note(self, event: Event) -> bool:
        from inotify_simple import flags

        for name in self._newest.keys() & self._names.get(event.wd, ()):
            if event.mask & flags.IGNORED:
                self._last[name] = self._newest.pop(name)
            else:
                self._newest[name] = max(self._newest[name], version_in(event.name) or 0)
        return super()._note(event)
