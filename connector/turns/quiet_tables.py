"""Knows which tables of a large folder on a disk have not changed, from Linux's inotify.

inotify does not report what another machine writes to a network volume. So every table is also looked at now and
then, and if that finds a change that was not reported, all of them are polled for a while.
"""

import logging
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ...store import clock
from ...store.model import Partition, Source

log = logging.getLogger("omnifeed")

_FEW_TABLES = 16  # Up to here, looking at every table costs less than a percent of a core.
_SWEEP_SECONDS = 60.0
# A table that was made again can look unchanged at first, so it is watched for this long.
_SETTLE_SECONDS = 2.0
_DISTRUST_SECONDS = 600.0


class QuietTables:
    def __init__(self) -> None:
        self._inotify: Any = None
        self._not_before = 0.0
        self._watched: dict[int, str] = {}
        self._active_until: dict[str, float] = {}
        self._quiet: dict[str, None] = {}  # Those that were looked at longest ago come first.
        self._swept: set[str] = set()
        self._swept_until = 0.0

    def unchanged(self, source: Source, partitions: Mapping[str, Partition]) -> Collection[str]:
        """The tables that this poll need not look at."""
        now, self._swept = clock.monotonic(), set()
        if source.remote or len(partitions) <= _FEW_TABLES or now < self._not_before or not self._listen():
            return ()
        self._take_events()
        if (
            len(self._quiet) + len(self._active_until) != len(partitions)
            or not self._quiet.keys() <= partitions.keys()
        ):
            self._watch(partitions)
        due = int(len(partitions) * (now - self._swept_until) / _SWEEP_SECONDS)
        if due:
            self._swept_until, self._swept = now, set(list(self._quiet)[:due])
            for name in self._swept:
                del self._quiet[name]
        return self._quiet.keys()

    def looked_at(self, idle: Collection[str], changed: Collection[str]) -> None:
        if self._inotify is None:
            return
        now, watched = clock.monotonic(), set(self._watched.values()) if idle else ()
        for name in idle:
            if name in watched and self._active_until.get(name, 0) <= now:
                self._active_until.pop(name, None)
                self._quiet[name] = None
        self._take_events()
        if missed := [name for name in self._swept.intersection(changed) if name not in self._active_until]:
            log.info("inotify did not report a commit to %s, so every table is polled for now.", missed[0])
            self._inotify.close()
            self.__init__()
            self._not_before = now + _DISTRUST_SECONDS

    def _listen(self) -> bool:
        if self._inotify is None and sys.platform == "linux":
            from inotify_simple import INotify

            with suppress(OSError):  # The user has too many instances.
                self._inotify, self._swept_until = INotify(), clock.monotonic()
        return self._inotify is not None

    def _watch(self, partitions: Mapping[str, Partition]) -> None:
        from inotify_simple import flags

        self._quiet = {name: None for name in self._quiet if name in partitions}
        self._active_until = {name: until for name, until in self._active_until.items() if name in partitions}
        for name in partitions.keys() - self._watched.values():
            for folder in partitions[name].commit_folders():
                # It is gone for now, or the user has too many watches. Then it is polled.
                with suppress(OSError):
                    self._watched[
                        self._inotify.add_watch(folder, flags.CREATE | flags.MOVED_TO | flags.DELETE)
                    ] = name

    def _take_events(self) -> None:
        from inotify_simple import flags

        for event in self._inotify.read(0):
            if event.mask & flags.Q_OVERFLOW:
                self._quiet.clear()
                self._swept.clear()
            elif name := self._watched.get(event.wd):
                self._quiet.pop(name, None)
                self._active_until[name] = clock.monotonic() + _SETTLE_SECONDS
                if event.mask & flags.IGNORED:
                    del self._watched[event.wd]
