"""Polls a dataset for its latest version, with one request per idle poll."""

import time

from .dataset import Dataset, Version
from .mem_wal import Generation

_LOCAL_RECHECK_SECONDS = 1.0
_REMOTE_RECHECK_SECONDS = 15.0
_STEPS = 8


class LatestVersionPoller:
    """An idle poll only tries to read the next version's manifest.

    That misses a dataset that was replaced, or whose next version was already cleaned up. So the known
    version is read again at intervals, and before any new version is accepted.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._known: Version | None = None
        self._recheck_at = 0.0
        self._next: bytes | None = None  # The manifest that `is_unchanged` found, for `advance`.

    @property
    def number(self) -> int | None:
        return self._known and self._known.number

    def unmerged_generations(self) -> frozenset[Generation]:
        """What waits in the MemWAL, and is not in the version that was found last."""
        known = self._known
        return known.unmerged_generations() if known else frozenset()

    def is_unchanged(self) -> bool:
        """True if there is no sign of a new version. If False, call `advance()`."""
        known, dataset = self._known, self.dataset
        if known is None or time.monotonic() >= self._recheck_at:
            return False
        self._next = dataset.probe(known.number + 1)
        return self._next is None and (dataset.storage.remote or dataset.has(known.number))

    def confirm(self) -> None:
        """Has the next poll list the versions if the known one is gone. An idle poll of object storage does not look."""
        if self._known and self.dataset.storage.remote and not self.dataset.has(self._known.number):
            self._recheck_at = 0.0

    def advance(self) -> tuple[Version | None, bool]:
        """Returns the latest version (None without a dataset), and whether it follows the one known before."""
        known, dataset = self._known, self.dataset
        found, self._next, newest = self._next, None, None
        if known and found is not None:
            steps = range(known.number + 1, known.number + _STEPS)
            newest = next((number for number in steps if not dataset.has(number + 1)), None)
        if newest is None:
            newest = dataset.latest()
            wait = _REMOTE_RECHECK_SECONDS if dataset.storage.remote else _LOCAL_RECHECK_SECONDS
            self._recheck_at = time.monotonic() + wait
        if known and found is not None and newest == known.number + 1:
            version = Version(dataset, known.number + 1, found)
        else:
            version = dataset.read(newest) if newest else None
        again = version if known and newest == known.number else known and dataset.read(known.number)
        continues = bool(known and again and again.fingerprint == known.fingerprint)
        if known and continues and newest == known.number:
            return known, True
        self._known = version and dataset.remember(version)
        return version, continues
