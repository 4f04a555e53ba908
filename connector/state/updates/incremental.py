"""What can happen to a stream's incremental snapshot."""

from dataclasses import dataclass
from typing import Any

from ..advance import Update, edit_stream, put_stream
from ..checkpoint import ALL_OPS, Incremental, Phase, Progress
from ..frozen import replace
from ..phases import Trigger, transition
from ..state import State


@dataclass(frozen=True)
class IncrementalBegan(Update):
    """It takes the place of a snapshot that is pending. The topic then lacks rows until it has finished."""

    id: str
    snapshot: Incremental

    def applied_to(self, state: State) -> State:
        stream = state.checkpoint.streams[self.id]
        partial = stream.partial or stream.phase is not Phase.LIVE
        live = transition(stream, Trigger.CANCELLED)
        return put_stream(state, self.id, replace(live, incremental=self.snapshot, partial=partial))


@dataclass(frozen=True)
class ExtraKeysDeleted(Update):
    id: str

    def applied_to(self, state: State) -> State:
        return _edit(state, self.id, deletes=False)


@dataclass(frozen=True)
class IncrementalTakenUp(Update):
    """This process begins to read its rows, or begins again at another commit."""

    id: str
    progress: Progress

    def applied_to(self, state: State) -> State:
        return _edit(state, self.id, progress=self.progress)


@dataclass(frozen=True)
class ConditionDropped(Update):
    """All the rows after its last key are to be published."""

    id: str

    def applied_to(self, state: State) -> State:
        return _edit(state, self.id, where=None)


@dataclass(frozen=True)
class ChunkPublished(Update):
    id: str
    last_key: bytes | None
    rows: int

    def applied_to(self, state: State) -> State:
        progress = _of(state, self.id).progress
        progress = replace(progress, published=progress.published + self.rows)
        state = edit_stream(state, self.id, resume_key=None)  # That is the place within one transaction.
        return _edit(state, self.id, last_key=self.last_key, progress=progress)


@dataclass(frozen=True)
class IncrementalFinished(Update):
    id: str

    def applied_to(self, state: State) -> State:
        stream = state.checkpoint.streams[self.id]
        partial = stream.ops != ALL_OPS if _of(state, self.id).is_whole else stream.partial
        return edit_stream(state, self.id, incremental=None, partial=partial)


def _of(state: State, id: str) -> Incremental:
    snapshot = state.checkpoint.streams[id].incremental
    assert snapshot
    return snapshot


def _edit(state: State, id: str, **changes: Any) -> State:
    return edit_stream(state, id, incremental=replace(_of(state, id), **changes))
