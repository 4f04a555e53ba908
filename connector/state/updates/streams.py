"""What can happen to a stream."""

from dataclasses import dataclass

from ....store.address import address_of, table_id
from ....store.model import Commit, Kind
from ..advance import Update, edit_stream, put_stream
from ..checkpoint import ALL_OPS, Evidence, Phase, Progress, ResyncReason, Stream, Topic
from ..frozen import replace
from ..phases import Trigger, retired, transition
from ..state import State


@dataclass(frozen=True)
class StreamDescribed(Update):
    """Its table or the settings were read, and the catalog has worked out what that makes of it."""

    id: str
    stream: Stream

    def applied_to(self, state: State) -> State:
        return put_stream(state, self.id, self.stream)


@dataclass(frozen=True)
class StreamForgotten(Update):
    id: str

    def applied_to(self, state: State) -> State:
        return put_stream(state, self.id, None)


@dataclass(frozen=True)
class Triggered(Update):
    """Something has happened that may move the stream to another phase."""

    id: str
    trigger: Trigger
    reason: ResyncReason | None = None

    def applied_to(self, state: State) -> State:
        stream = transition(state.checkpoint.streams[self.id], self.trigger, self.reason)
        return put_stream(state, self.id, stream)


@dataclass(frozen=True)
class StreamDeselected(Update):
    """Its topic gets nothing more, and so may come to lack rows."""

    id: str

    def applied_to(self, state: State) -> State:
        stream = transition(state.checkpoint.streams[self.id], Trigger.CANCELLED)
        return put_stream(state, self.id, replace(stream, selected=False, partial=True))


@dataclass(frozen=True)
class TableLeftOut(Update):
    """The settings leave out a folder's table, which may never have had a stream."""

    partition: str
    evidence: Evidence | None

    def applied_to(self, state: State) -> State:
        id, table = table_id(self.partition), address_of(self.partition).table or self.partition
        stream = state.checkpoint.streams.get(id) or Stream(Kind.TABLE, table, self.partition)
        state = put_stream(state, id, replace(stream, dropped=False, evidence=self.evidence))
        state = replace(state, configured=state.configured | {self.partition})
        return StreamDeselected(id).applied_to(state)


@dataclass(frozen=True)
class TopicOpened(Update):
    id: str
    topic: Topic

    def applied_to(self, state: State) -> State:
        return edit_stream(state, self.id, topic=self.topic)


@dataclass(frozen=True)
class SizeLimitRaised(Update):
    id: str
    bytes: int

    def applied_to(self, state: State) -> State:
        return edit_stream(state, self.id, size_limit=self.bytes)


@dataclass(frozen=True)
class KeySchemaPinned(Update):
    id: str
    schema_id: int | None

    def applied_to(self, state: State) -> State:
        return edit_stream(state, self.id, key_schema_id=self.schema_id)


@dataclass(frozen=True)
class RowsPassed(Update):
    """The read has come as far as this key, although the last rows gave no event."""

    id: str
    last_key: bytes

    def applied_to(self, state: State) -> State:
        return edit_stream(state, self.id, resume_key=self.last_key)


@dataclass(frozen=True)
class SnapshotTakenUp(Update):
    """This process begins the stream's snapshot, or goes on with it."""

    id: str
    progress: Progress

    def applied_to(self, state: State) -> State:
        return edit_stream(state, self.id, progress=self.progress)


@dataclass(frozen=True)
class SnapshotPublished(Update):
    id: str

    def applied_to(self, state: State) -> State:
        stream = transition(state.checkpoint.streams[self.id], Trigger.ROWS_PUBLISHED)
        return put_stream(state, self.id, retired(stream) if stream.dropped else stream)


@dataclass(frozen=True)
class CorrectionsPublished(Update):
    """The comparison of the stream's topic with its table has nothing more to correct."""

    id: str

    def applied_to(self, state: State) -> State:
        stream = state.checkpoint.streams[self.id]
        if stream.phase is Phase.RECONCILE or stream.is_diffing:
            stream = replace(stream, partial=stream.ops != ALL_OPS)
        if stream.phase is Phase.RECONCILE:
            stream = transition(stream, Trigger.KEYS_DELETED)
            # A stream without a key has got its missing rows too, and a snapshot would double them.
            if stream.key or stream.dropped:
                return put_stream(state, self.id, stream)
        return put_stream(state, self.id, transition(stream, Trigger.ROWS_PUBLISHED))


@dataclass(frozen=True)
class FoundUnchanged(Update):
    """The stream's topic equals its table at `commit`."""

    id: str
    commit: Commit

    def applied_to(self, state: State) -> State:
        return replace(state, unchanged={**state.unchanged, self.id: self.commit})
