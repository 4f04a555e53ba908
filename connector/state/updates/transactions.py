"""What can happen between a BEGIN and an END marker."""

from dataclasses import dataclass

from ....store.address import address_of, is_branch
from ....store.model import Commit
from ..advance import (
    Update,
    added,
    edit_checkpoint,
    edit_offset,
    edit_stream,
    edit_transaction,
    edit_turn,
    open_transaction,
    put_offset,
    put_stream,
)
from ..checkpoint import Offset, OpenTransaction, Phase
from ..frozen import replace
from ..generations import Generation, Shard
from ..phases import retired
from ..state import State


@dataclass(frozen=True)
class TransactionBegan(Update):
    partition: str
    commit: Commit | None
    id: str
    made_up: bool  # If so, `id` is only a prefix, and gets a serial number that was never used.

    def whole_id(self, serial: int) -> str:
        # Sources are often copies of one graph, and so have the same commit ids.
        source = address_of(self.partition).source
        id = f"{source}:{self.id}" if source else self.id
        return f"{id}:{serial}" if self.made_up else id

    def applied_to(self, state: State) -> State:
        if self.made_up:
            state = edit_checkpoint(state, serial=state.checkpoint.serial + 1)
        id = self.whole_id(state.checkpoint.serial)
        return edit_offset(state, self.partition, transaction=OpenTransaction(id, self.commit))


@dataclass(frozen=True)
class EventsPublished(Update):
    stream: str
    count: int
    last_key: bytes | None

    def applied_to(self, state: State) -> State:
        stream = state.checkpoint.streams[self.stream]
        progress = stream.progress
        if progress and stream.phase is Phase.SNAPSHOT:
            progress = replace(progress, published=progress.published + self.count)
        counts = added(open_transaction(state, stream.partition).counts, stream.collection, self.count)
        state = edit_stream(state, self.stream, resume_key=self.last_key, progress=progress)
        state = edit_checkpoint(state, seq=state.checkpoint.seq + self.count)
        return edit_transaction(state, stream.partition, counts=counts)


@dataclass(frozen=True)
class StreamDone(Update):
    """The open commit has no more changes for this stream."""

    stream: str

    def applied_to(self, state: State) -> State:
        partition = state.checkpoint.streams[self.stream].partition
        done = (*open_transaction(state, partition).done, self.stream)
        return edit_transaction(edit_stream(state, self.stream, resume_key=None), partition, done=done)


@dataclass(frozen=True)
class TransactionEnded(Update):
    partition: str

    def applied_to(self, state: State) -> State:
        return edit_turn(edit_offset(state, self.partition, transaction=None), self.partition, due=None)


@dataclass(frozen=True)
class CommitFinished(Update):
    partition: str
    commit: Commit
    skipped: bool = False  # A cleanup had made it unreadable.

    def applied_to(self, state: State) -> State:
        checkpoint, turn = state.checkpoint, state.turns[self.partition]
        recheck = self.skipped or checkpoint.offsets[self.partition].recheck
        state = put_offset(
            self._with_streams_at_commit(state), self.partition, Offset(self.commit, recheck=recheck)
        )
        if not is_branch(self.partition):  # A reset never repeats a branch's commits.
            state = edit_checkpoint(state, newest=max(checkpoint.newest, self.commit.created_at))
        if state.unchanged:
            state = replace(state, unchanged=self._still_unchanged(state))
        if self.commit == turn.next_commit:
            return edit_turn(state, self.partition, published=turn.published + 1)
        return edit_turn(
            state, self.partition, backlog=None, published=0
        )  # It has jumped out of the backlog.

    def _with_streams_at_commit(self, state: State) -> State:
        for id, stream in state.checkpoint.streams_in(self.partition).items():
            if stream.dropped and stream.selected and stream.phase is not Phase.STALE:
                state = put_stream(state, id, retired(stream))
            elif stream.former_columns is not None:
                state = edit_stream(state, id, former_columns=None, former_filters=())
        return state

    def _still_unchanged(self, state: State) -> dict[str, Commit]:
        own = state.checkpoint.streams_in(self.partition)
        return {
            id: until
            for id, until in state.unchanged.items()
            if id not in own or until.version > self.commit.version
        }


@dataclass(frozen=True)
class NumbersReserved(Update):
    """The next `count` values of `seq`, and as many positions in the transaction, are for the stream's shards."""

    stream: str
    count: int

    def applied_to(self, state: State) -> State:
        stream = state.checkpoint.streams[self.stream]
        reserved = added(open_transaction(state, stream.partition).reserved, stream.collection, self.count)
        state = edit_checkpoint(state, seq=state.checkpoint.seq + self.count)
        return edit_transaction(state, stream.partition, reserved=reserved)


@dataclass(frozen=True)
class RowsDivided(Update):
    """These shards have the rows of the stream's snapshot that are left before `resume_key`."""

    stream: str
    shards: tuple[Shard, ...]
    resume_key: bytes | None

    def applied_to(self, state: State) -> State:
        progress = state.checkpoint.streams[self.stream].progress
        assert progress
        progress = replace(progress, shards=self.shards)
        return edit_stream(state, self.stream, resume_key=self.resume_key, progress=progress)


@dataclass(frozen=True)
class GenerationOpened(Update):
    partition: str
    generation: Generation

    def applied_to(self, state: State) -> State:
        return edit_transaction(state, self.partition, generation=self.generation)


@dataclass(frozen=True)
class GenerationClosed(Update):
    """Its producers may write no more."""

    partition: str

    def applied_to(self, state: State) -> State:
        generation = open_transaction(state, self.partition).generation
        assert generation
        return edit_transaction(state, self.partition, generation=replace(generation, open=False))


@dataclass(frozen=True)
class GenerationSettled(Update):
    """Its producers are fenced, and their events counted."""

    partition: str

    def applied_to(self, state: State) -> State:
        return edit_transaction(state, self.partition, generation=None)


@dataclass(frozen=True)
class ShardsAdvanced(Update):
    """The shards of the partition's generation have committed this many `events` in all."""

    partition: str
    events: int

    def applied_to(self, state: State) -> State:
        open = open_transaction(state, self.partition)
        assert open.generation
        collection, count = open.generation.collection, self.events - open.generation.events
        if count <= 0:
            return state
        for id, stream in state.checkpoint.streams_in(self.partition).items():
            if stream.collection == collection and stream.progress and stream.progress.shards:
                progress = replace(stream.progress, published=stream.progress.published + count)
                state = edit_stream(state, id, progress=progress)
        return edit_transaction(
            state,
            self.partition,
            counts=added(open.counts, collection, count),
            reserved=added(open.reserved, collection, -count),
            generation=replace(open.generation, events=self.events),
        )
