"""Reads one Lance branch of a graph's manifest: its state at any version, and its history."""

from __future__ import annotations

from collections.abc import Sequence

from cachetools import FIFOCache

from ..concurrently import for_each
from ..errors import Gap
from ..lance.dataset import Dataset, Version
from ..model import Commit
from . import flat
from .format_version import format_of
from .formats import decoder_for
from .state import ManifestState

# Beyond this many versions, reading the manifest whole is quicker than stepping through them.
_MAX_STEPS = 64
_FEW_STEPS = 8
_CACHE_SIZE = 2 * _MAX_STEPS
# A state in a format that is not incremental holds all its manifest's rows, so fewer of those are cached.
_FULL_STATE_WEIGHT = 5
_FRAGMENTS_PER_STATE = 2  # It takes about as much memory as so many.


def _cache_weight(entry: tuple[Version, ManifestState]) -> int:
    return 1 if decoder_for(entry[0]).INCREMENTAL else _FULL_STATE_WEIGHT


def _no_states() -> FIFOCache[int, tuple[Version, ManifestState]]:
    return FIFOCache(_CACHE_SIZE, _cache_weight)


class ManifestReader:
    """Decodes versions of the manifest, and caches the states that it decoded last."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._states = _no_states()
        self._prepared: dict[int, tuple[Version, ManifestState | None]] = {}

    def release(self) -> None:
        """Lets go of the states, to make room for those of other graphs."""
        self._states = _no_states()

    def prepare(self, number: int) -> None:
        """Prefetches what `state(number)` needs. Only this and `prepare_all` may run concurrently with the
        other methods.
        """
        if number not in self._states:
            manifest = self.dataset.version(number)
            decoder = decoder_for(manifest)
            if decoder.INCREMENTAL:
                flat.prepare(manifest)
            self._prepared[number] = manifest, None if decoder.INCREMENTAL else decoder.state(manifest, None)

    def prepare_all(self, numbers: Sequence[int]) -> None:
        """`prepare` for many versions. In a flat format, the rows that they added are read at once."""
        remote = self.dataset.storage.remote
        unread = [number for number in numbers if number not in self._states]
        manifests = for_each(unread, self.dataset.version, remote=remote)
        incremental = [manifest for manifest in manifests.values() if decoder_for(manifest).INCREMENTAL]
        flat.prepare_all(incremental)
        for number, manifest in manifests.items():
            self._prepared[number] = manifest, None
        if remote:
            for_each(manifests.keys() - {each.number for each in incremental}, self.prepare, remote=True)

    def state(self, number: int) -> ManifestState:
        return self._at(number)[1]

    def states_since(self, known: int, number: int) -> list[ManifestState]:
        """Returns the cached states after version `known`, and then the state at version `number`."""
        last, states = self.state(number), self._states
        between = range(max(known + 1, number - _MAX_STEPS), number)
        return [*(states[n][1] for n in between if n in states), last]

    def history(self, number: int, since: int) -> list[Commit]:
        """The first-parent history at version `number`, oldest first, back to version `since` at least."""
        manifest, state = self._at(number)
        return decoder_for(manifest).history(manifest, state, since)[::-1]

    def archived_state(self, number: int, id: str) -> ManifestState | None:
        """Returns the state at commit `id`, if version `number` or its archive records it."""
        manifest, state = self._at(number)
        return decoder_for(manifest).archived_state(state, id)

    def _at(self, number: int) -> tuple[Version, ManifestState]:
        states = self._states
        prepared = self._prepared.pop(number, None)
        if number not in states:
            manifest, state = prepared or (self.dataset.version(number), None)
            decoder = decoder_for(manifest)
            previous = self._step_up_to(manifest) if decoder.INCREMENTAL else None
            states[number] = manifest, state or decoder.state(manifest, previous)
            self.dataset.storage.caches.metadata.use(self, _FRAGMENTS_PER_STATE * int(states.currsize))
        return states[number]

    def _step_up_to(self, manifest: Version) -> tuple[Version, ManifestState] | None:
        """Decodes forward from a recent cached state to the version before `manifest`. None if that is not
        possible.
        """
        states, number = self._states, manifest.number
        # Just before a known version, as when a log goes backwards, nearly all of the manifest's rows are cached.
        reach = _FEW_STEPS if number + 1 in states else _MAX_STEPS
        start = next((n for n in range(number - 1, max(number - reach, 0), -1) if n in states), None)
        # An upgrade rewrites the rows, and its intermediate versions cannot be decoded.
        if start is None or format_of(states[start][0]) != format_of(manifest):
            return None
        decoder, previous = decoder_for(manifest), states[start]
        for step in range(start + 1, number):
            try:
                between = self.dataset.version(step)
            except Gap:
                return None
            previous = states[step] = between, decoder.state(between, previous)
        return previous
