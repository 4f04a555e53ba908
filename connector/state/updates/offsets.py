"""What can happen to a partition's offset outside a commit, and to the checkpoint as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ....store.model import Commit, Identity
from ..advance import Update, edit_checkpoint, edit_offset, edit_transaction, edit_turn, put, put_offset
from ..checkpoint import Checkpoint, Offset
from ..frozen import replace
from ..state import Stage, State, Turn
from ..stream_map import StreamMap


@dataclass(frozen=True)
class PartitionFollowed(Update):
    """Its changes are published from after this commit. The settings have yet to be applied to it."""

    partition: str
    commit: Commit

    def applied_to(self, state: State) -> State:
        state = replace(state, configured=state.configured - {self.partition})
        return put_offset(state, self.partition, Offset(self.commit))


@dataclass(frozen=True)
class PartitionUnfollowed(Update):
    partition: str

    def applied_to(self, state: State) -> State:
        state = replace(state, turns=put(state.turns, self.partition, None))
        return put_offset(state, self.partition, None)


@dataclass(frozen=True)
class SettingsApplied(Update):
    """This process's settings are bound to the partition's streams, unless a gap has left those to be reconciled."""

    partition: str
    across_gap: bool = False

    def applied_to(self, state: State) -> State:
        state = replace(state, configured=state.configured | {self.partition})
        return edit_offset(state, self.partition, recheck=self.across_gap)


@dataclass(frozen=True)
class ColumnsDoubted(Update):
    """The streams' columns may not be those at the offset."""

    partition: str

    def applied_to(self, state: State) -> State:
        return edit_offset(state, self.partition, recheck=True)


@dataclass(frozen=True)
class BookmarkUpgraded(Update):
    partition: str
    commit: Commit

    def applied_to(self, state: State) -> State:
        return edit_offset(state, self.partition, commit=self.commit)


@dataclass(frozen=True)
class SkippedTo(Update):
    """The partition goes on from this commit, without publishing those before it."""

    partition: str
    commit: Commit

    def applied_to(self, state: State) -> State:
        state = put_offset(state, self.partition, Offset(self.commit, recheck=True))
        return edit_turn(state, self.partition, backlog=None, published=0)


@dataclass(frozen=True)
class BridgeAsked(Update):
    """The partition is to go straight to this commit, by one net diff."""

    partition: str
    start: Commit
    commit: Commit
    recheck: bool = False

    def applied_to(self, state: State) -> State:
        return put_offset(state, self.partition, Offset(self.start, self.commit, self.recheck))


@dataclass(frozen=True)
class HeadReached(Update):
    """The partition's stale streams have the columns of its offset again, and are to be reconciled there."""

    partition: str
    dropped: bool

    def applied_to(self, state: State) -> State:
        name = self.partition
        turn = Turn(name, Stage.DROPPED if self.dropped else Stage.AT_HEAD, ())
        state = replace(state, turns=put(state.turns, name, turn), configured=state.configured | {name})
        return put_offset(state, name, Offset(state.checkpoint.offsets[name].commit))


@dataclass(frozen=True)
class RolledBack(Update):
    """A partition failed, and goes back to what the sink has `delivered`. The other partitions go on."""

    partition: str
    delivered: Checkpoint

    def applied_to(self, state: State) -> State:
        name, delivered = self.partition, self.delivered
        own, streams = state.checkpoint.streams_in(name), StreamMap.indexed(state.checkpoint.streams)
        for id in own | delivered.streams_in(name):
            streams = streams.put(id, delivered.streams.get(id))
        state = put_offset(state, name, delivered.offsets.get(name))
        state = edit_checkpoint(state, seq=delivered.seq, streams=streams)
        return replace(
            state,
            turns=put(state.turns, name, None),
            configured=state.configured - {name},
            unchanged={id: until for id, until in state.unchanged.items() if id not in own},
            met_by_gap=frozenset(met for met in state.met_by_gap if met[1] not in own),
        )


@dataclass(frozen=True)
class RulesStored(Update):
    rules: dict[str, bool]
    hash_key_id: str | None

    def applied_to(self, state: State) -> State:
        state = edit_checkpoint(state, rules=self.rules, hash_key_id=self.hash_key_id)
        return replace(state, rules_stored=True)


@dataclass(frozen=True)
class SourceAdopted(Update):
    """The source was moved, rebuilt or reached by another route. `ids` maps the streams' ids to their new ones."""

    identity: Identity
    route: Literal["files", "server"]
    ids: Mapping[str, str]
    location: str | None

    def applied_to(self, state: State) -> State:
        ids, streams = self.ids, state.checkpoint.streams
        # Where two streams come to have one id, the one that was matched by name wins.
        renamed_last = sorted(streams, key=lambda id: ids.get(id, id) != id)
        by_new_id = StreamMap.indexed({ids.get(id, id): streams[id] for id in renamed_last})
        for partition, offset in state.checkpoint.offsets.items():
            if offset.transaction:
                done = tuple(ids.get(id, id) for id in offset.transaction.done)
                state = edit_transaction(state, partition, done=done)
        return edit_checkpoint(
            state, source=self.identity, route=self.route, streams=by_new_id, location=self.location
        )


@dataclass(frozen=True)
class TemplateChanged(Update):
    """A reset moves the streams to topics of other names."""

    topic_template: str

    def applied_to(self, state: State) -> State:
        return edit_checkpoint(state, topic_template=self.topic_template)


@dataclass(frozen=True)
class Rewound(Update):
    """A reset may publish commits again. If the last checkpoint was lost, the counters leap ahead to `at_least`."""

    at_least: int = 0

    def applied_to(self, state: State) -> State:
        checkpoint = state.checkpoint
        newest = self.at_least or checkpoint.newest
        return edit_checkpoint(
            state,
            seq=max(checkpoint.seq, self.at_least),
            branch_seq=max(checkpoint.branch_seq, self.at_least),
            serial=max(checkpoint.serial, self.at_least),
            newest=newest,
            replay_until=newest,
        )
