"""Polls a dataset for its latest version, with one request per idle poll."""

from .. import clock
from .dataset import Dataset, Version
from .mem_wal import Generation

_LOCAL_RECHECK_SECONDS = 1.0
_REMOTE_RECHECK_SECONDS = 15.0
_UNTOUCHED_RECHECK_SECONDS = 15.0  # Some mounts never change a folder's time.
_STEPS = 7


class LatestVersionPoller:
    """An idle poll only tries to read the next version's manifest.

    That misses a dataset that was replaced, or whose next version was already cleaned up. So the known
    version is read again at intervals, and before any new version is accepted.

    That takes a listing, whose cost grows with the history. It is put off while the folder on a disk is untouched.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._known: Version | None = None
        self._recheck_at = 0.0
        self._folder_time: int | None = None  # As it was before the last listing.
        self._folder_trusted_until = 0.0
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
        if known is None or self._is_recheck_due():
            return False
        self._next = dataset.probe(known.number + 1)
        return self._next is None and (dataset.storage.remote or dataset.has(known.number))

    def confirm(self) -> None:
        """Has the next poll list the versions if the known one is gone. An idle poll of object storage does not look."""
        if self._known and self.dataset.storage.remote and not self.dataset.has(self._known.number):
            self._recheck_at = 0.0

    def advance(self) -> tuple[Version | None, bool]:
        """Returns the latest version (None without a dataset), and whether it follows the one known before."""
        try:
            return self._advance()
        except BaseException:
            self._recheck_at = self._folder_trusted_until = 0.0  # What the listing found was not taken in.
            raise

    def _advance(self) -> tuple[Version | None, bool]:
        known = self._known
        newest, latest = self._read_latest()
        continues = False
        if known is not None:
            is_same_number = newest == known.number
            reread = latest if is_same_number else self.dataset.read(known.number)
            continues = reread is not None and reread.fingerprint == known.fingerprint
            if continues and is_same_number:
                return known, True
        self._known = None
        if latest:
            self.dataset.remember_latest(latest)
            # A copy, so that it does not keep the fragments alive that readers parse.
            self._known = Version(self.dataset, latest.number, latest.parsed)
        return latest, continues

    def _is_recheck_due(self) -> bool:
        now = clock.monotonic()
        if now < self._recheck_at:
            return False
        return now >= self._folder_trusted_until or self._read_folder_time() != self._folder_time

    def _read_latest(self) -> tuple[int | None, Version | None]:
        """The newest number, and its version unless that has been removed meanwhile."""
        next_manifest, self._next = self._next, None
        if self._known is None or next_manifest is None:
            newest = self._list_newest()
        else:
            following = self._known.number + 1
            newest = self._step_to_newest(following) or self._list_newest()
            if newest == following:
                return newest, Version(self.dataset, following, next_manifest)
        latest = self.dataset.read(newest) if newest else None
        return newest, latest

    def _step_to_newest(self, start: int) -> int | None:
        """The newest version's number, if it is only a few steps after `start`."""
        for number in range(start, start + _STEPS):
            if not self.dataset.has(number + 1):
                return number
        return None

    def _list_newest(self) -> int | None:
        folder_time = self._read_folder_time()
        newest, now = self.dataset.latest(), clock.monotonic()
        wait = _REMOTE_RECHECK_SECONDS if self.dataset.storage.remote else _LOCAL_RECHECK_SECONDS
        self._recheck_at = now + wait
        # A write just after a listing can get the same time as one just before it. So it takes two listings.
        is_settled = folder_time is not None and folder_time == self._folder_time
        self._folder_trusted_until = now + _UNTOUCHED_RECHECK_SECONDS if is_settled else now
        self._folder_time = folder_time
        return newest

    def _read_folder_time(self) -> int | None:
        if self.dataset.branch:  # Its deletion need not touch the folder.
            return None
        return self.dataset.storage.changed_at(self.dataset.manifests)
