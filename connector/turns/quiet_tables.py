"""Knows which partitions of a large source on a disk need a look, from what the watcher hears.

inotify does not report what another machine writes to a network volume. So every partition is also looked at now and
then, and if that finds a change that was not reported, all of them are polled for a while.
"""

import logging
from collections import OrderedDict
from collections.abc import Collection, Mapping

from ...store import clock
from ...store.model import Partition
from .watcher import Watcher

log = logging.getLogger("omnifeed")

_FEW_TABLES = 16  # Up to here, looking at every table costs less than a percent of a core.
_SWEEP_SECONDS = 60.0
# A table that was made again can look unchanged at first, so it is looked at for this long.
_SETTLE_SECONDS = 2.0
_DISTRUST_SECONDS = 600.0


class QuietTables:
    """Each partition is either active or quiet. The quiet ones cost a poll nothing, until the sweep comes to them."""

    def __init__(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self._partitions: Mapping[str, Partition] = {}
        self._active_until: dict[str, float] = {}
        self._quiet = OrderedDict[str, None]()  # Those that were looked at longest ago come first.
        self._swept: set[str] = set()  # Those that this poll looks at without having heard of a change.
        self._swept_until = clock.monotonic()
        self._distrusted_until = 0.0

    def follow(self, partitions: Mapping[str, Partition]) -> None:
        """Takes a new listing of the source."""
        if self._watcher:
            self._watcher.follow({name: partition.commit_folders() for name, partition in partitions.items()})
        self._partitions = partitions
        self._quiet = OrderedDict.fromkeys(name for name in self._quiet if name in partitions)
        active = partitions.keys() - self._quiet.keys()
        self._active_until = {name: self._active_until.get(name, 0) for name in active}

    def due(self) -> Collection[str]:
        """The partitions that this poll must look at."""
        if self._watcher is None:
            return self._partitions.keys()
        self._swept = set()
        self._take_changes(self._watcher)
        self._sweep()
        return self._active_until.keys()

    def looked_at(self, idle: Collection[str], changed: Collection[str]) -> None:
        watcher, now = self._watcher, clock.monotonic()
        if watcher is None or len(self._partitions) <= _FEW_TABLES or now < self._distrusted_until:
            return
        for name in idle:
            if watcher.is_watched(name) and self._active_until.get(name, 0) <= now:
                self._active_until.pop(name, None)
                self._quiet[name] = None
        self._take_changes(watcher)
        if missed := self._swept.intersection(changed):
            self._distrust(min(missed))

    def _take_changes(self, watcher: Watcher) -> None:
        for name in watcher.take_changed():
            if name in self._partitions:
                self._quiet.pop(name, None)
                self._swept.discard(name)
                self._active_until[name] = clock.monotonic() + _SETTLE_SECONDS

    def _sweep(self) -> None:
        now = clock.monotonic()
        due = int(len(self._partitions) * (now - self._swept_until) / _SWEEP_SECONDS)
        if due:
            self._swept_until = now
        for _ in range(min(due, len(self._quiet))):
            name, _ = self._quiet.popitem(last=False)
            self._active_until[name] = 0
            self._swept.add(name)

    def _distrust(self, missed: str) -> None:
        log.info("inotify did not report a commit to %s, so every table is polled for now.", missed)
        self._distrusted_until = clock.monotonic() + _DISTRUST_SECONDS
        self._active_until = dict.fromkeys(self._partitions, 0.0)
        self._quiet.clear()
