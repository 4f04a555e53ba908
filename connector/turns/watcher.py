"""Hears of new commits on a disk, with Linux's inotify. That only saves waiting and looking: polls find what it misses.

However many partitions it watches, it has three open files and no thread.
"""

from __future__ import annotations

import logging
import os
import select
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ...store import clock

if TYPE_CHECKING:
    from inotify_simple import Event, INotify

log = logging.getLogger("omnifeed")


class Watcher:
    """The poller says what to `follow` and takes the changes, while any one thread can `wait` for a commit.

    Without inotify nothing is watched, and `wait` only sleeps.
    """

    def __init__(self) -> None:
        self._inotify, self._lock = _open_inotify(), threading.RLock()
        self._folders: Mapping[str, Sequence[str]] = {}
        self._names: dict[int, set[str]] = {}  # By watch. Partitions can share a folder.
        self._unwatched: set[str] = set()  # Their folder is gone for now, or the user has too many watches.
        self._changed: set[str] = set()
        self._notices = 0
        # A byte in this pipe ends the wait. Whoever reads a commit from inotify writes one, so no wake is lost.
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self._woken, self._waker = open(reader, "rb", 0), open(writer, "wb", 0)  # noqa: SIM115
        self._files = [file for file in (self._woken, self._inotify) if file is not None]
        self._poll = select.poll()
        for file in self._files:
            self._poll.register(file, select.POLLIN)

    def follow(self, folders: Mapping[str, Sequence[str]]) -> None:
        """Watches just these partitions, each by the folders in which its commits make a manifest."""
        with self._lock:
            before, self._folders = self._folders, folders
            outdated = {name for name in before if before[name] != folders.get(name)}
            self._forget(outdated)
            self._changed |= outdated
            self._unwatched |= {
                name for name in folders if folders[name] and folders[name] != before.get(name)
            }
            self._watch_the_rest()

    def is_watched(self, name: str) -> bool:
        with self._lock:
            return bool(self._folders.get(name)) and name not in self._unwatched

    @property
    def is_watching_all(self) -> bool:
        with self._lock:
            return bool(self._folders) and all(self._folders.values()) and not self._unwatched

    def count_notices(self) -> int:
        """How many changes to the watched folders inotify has reported so far."""
        with self._lock:
            self._read()
            return self._notices

    def take_changed(self) -> set[str]:
        """The partitions that may have changed since the last call."""
        with self._lock:
            self._read()
            self._changed |= self._watch_the_rest()
            changed, self._changed = self._changed, set()
            return changed

    def wait(self, seconds: float) -> bool:
        """True as soon as there may be a new commit, or after `wake`. False after `seconds`, or once it is closed."""
        deadline = clock.monotonic() + seconds
        with self._lock:
            if found := self._watch_the_rest():  # A commit may have come before the watch.
                self._changed |= found
                return True
        while self._poll.poll(1000 * max(deadline - clock.monotonic(), 0)):
            with self._lock:
                if self._woken.closed:
                    break
                self._read()
                if self._woken.read():
                    return True
        return False

    def wake(self) -> None:
        """Ends the wait that is under way, or else the next. Any thread may call it."""
        with self._lock:
            if not self._waker.closed:
                self._waker.write(b"!")

    def close(self) -> None:
        with self._lock:
            for file in (self._waker, *self._files):
                file.close()
            self._inotify = None

    def _watch_the_rest(self) -> set[str]:
        """Returns the partitions that are newly watched."""
        if self._inotify is None or not self._unwatched:
            return set()
        from inotify_simple import flags

        found = set[str]()
        for name in self._unwatched:
            with suppress(OSError):
                for folder in self._folders[name]:
                    watch = self._inotify.add_watch(folder, flags.CREATE | flags.MOVED_TO | flags.DELETE)
                    self._names.setdefault(watch, set()).add(name)
                found.add(name)
        self._unwatched -= found
        return found

    def _forget(self, names: set[str]) -> None:
        if not names:
            return
        self._unwatched -= names
        for watch in list(self._names):
            self._names[watch] = self._names[watch] - names
            if self._inotify and not self._names[watch]:
                del self._names[watch]
                with suppress(OSError):  # It went with its folder.
                    self._inotify.rm_watch(watch)

    def _read(self) -> None:
        if self._inotify is None:
            return
        commits = [self._note(event) for event in self._inotify.read(0)]
        self._notices += len(commits)
        if any(commits):
            self.wake()

    def _note(self, event: Event) -> bool:
        """Returns whether the event may be a commit."""
        from inotify_simple import flags

        if event.mask & flags.Q_OVERFLOW:
            self._changed.update(self._folders)
            return True
        if event.mask & flags.IGNORED:
            self._on_folder_removed(self._names.pop(event.wd, set()))
        else:
            self._on_file(self._names.get(event.wd, set()), event.name)
        return event.name.endswith(".manifest") and not event.mask & flags.DELETE

    def _on_file(self, names: set[str], file: str) -> None:
        """It came into, or went from, a folder of these partitions."""
        self._changed |= names

    def _on_folder_removed(self, names: set[str]) -> None:
        self._changed |= names
        self._unwatched |= names


def _open_inotify() -> INotify | None:
    if sys.platform != "linux":
        return None
    from inotify_simple import INotify

    try:
        return INotify()
    except OSError as error:
        log.info("New commits are found by polling alone, since inotify is not available: %s", error)
        return None
