"""One branch of a graph's manifest: its state at any version, and its history."""

from __future__ import annotations

from collections import OrderedDict

from ..errors import corrupt
from ..model import Commit
from ..tables.dataset import Dataset, Version
from .formats import decoder_for
from .state import State

# Beyond this many versions, reading the manifest whole is quicker than stepping through them.
NEAR = 64
_KEPT_STATES = 2 * NEAR


class Catalog:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._states: OrderedDict[int, tuple[Version, State]] = OrderedDict()

    def state(self, number: int) -> State:
        """Reads only what the manifest gained, if a version shortly before is at hand."""
        states = self._states
        if number not in states:
            start = next((n for n in range(number - 1, max(number - NEAR, 0), -1) if n in states), None)
            previous = states[start] if start else None
            for step in range(start + 1 if start else number, number + 1):
                manifest = self.dataset.version(step)
                previous = states[step] = manifest, decoder_for(manifest).state(manifest, previous)
            while len(states) > _KEPT_STATES:
                states.popitem(last=False)
        return states[number][1]

    def history(self, number: int, since: int) -> list[Commit]:
        """The first-parent history at version `number`, oldest first, back to version `since`."""
        manifest = self.dataset.version(number)
        by_id = {commit.id: commit for commit in decoder_for(manifest).log(manifest, since)}
        history: list[Commit] = []
        commit = by_id.pop(self.state(number).commit.id, None)
        while commit:
            history.append(commit)
            commit = by_id.pop(commit.parent_id or "", None)
        if since <= 1 and (not history or history[-1].parent_id):
            raise corrupt(f"The commits in {manifest.label} do not lead back to a first one")
        return history[::-1]
