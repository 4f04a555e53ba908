"""What can happen to the work that a poll found, and to an operator's requests."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ....store.errors import Gap
from ....store.model import Commit
from ..advance import Update, edit_checkpoint, edit_turn, put
from ..frozen import replace
from ..pauses import Pauses
from ..state import Hold, Request, Sharding, State, Turn

_REMEMBERED_REQUESTS = 32


@dataclass(frozen=True)
class Polled(Update):
    """The new `turns` go before those that are under way, since a new commit is usually small."""

    turns: Mapping[str, Turn]
    requests: tuple[Request, ...] = ()
    follow: bool = True

    def applied_to(self, state: State) -> State:
        return replace(state, turns={**self.turns, **state.turns}, requests=self.requests, follow=self.follow)


@dataclass(frozen=True)
class WorkFound(Update):
    """Other than by a poll. It takes the place of the partition's turn, if that has one."""

    turn: Turn

    def applied_to(self, state: State) -> State:
        return replace(state, turns=put(state.turns, self.turn.partition, self.turn))


@dataclass(frozen=True)
class TurnGiven(Update):
    """This partition goes next, and the `previous` one to have the turn goes last."""

    partition: str
    previous: str | None

    def applied_to(self, state: State) -> State:
        turns = {self.partition: state.turns[self.partition], **state.turns}
        if self.previous and self.previous != self.partition:
            turns[self.previous] = turns.pop(self.previous)
        return replace(state, turns=turns)


@dataclass(frozen=True)
class TurnEnded(Update):
    partition: str

    def applied_to(self, state: State) -> State:
        return replace(state, turns=put(state.turns, self.partition, None))


@dataclass(frozen=True)
class BacklogListed(Update):
    partition: str
    backlog: Sequence[Commit]

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, backlog=self.backlog)


@dataclass(frozen=True)
class StreamsFoundDue(Update):
    """These streams have a part in the open transaction, in this order."""

    partition: str
    due: tuple[str, ...]
    resumed: bool = False

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, due=self.due, resumed=self.resumed)


@dataclass(frozen=True)
class ReadMetGap(Update):
    partition: str
    gap: Gap

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, gap=self.gap)


@dataclass(frozen=True)
class ReadAbandoned(Update):
    """`on_gap` has been applied to the stream whose read met a gap."""

    partition: str

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, gap=None)


@dataclass(frozen=True)
class ShardingObserved(Update):
    partition: str
    sharding: Sharding

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, sharding=self.sharding)


@dataclass(frozen=True)
class Held(Update):
    partition: str
    hold: Hold

    def applied_to(self, state: State) -> State:
        return replace(state, held=put(state.held, self.partition, self.hold))


@dataclass(frozen=True)
class Released(Update):
    partition: str

    def applied_to(self, state: State) -> State:
        return replace(state, held=put(state.held, self.partition, None))


@dataclass(frozen=True)
class PausesHeard(Update):
    pauses: Pauses

    def applied_to(self, state: State) -> State:
        return replace(state, pauses=self.pauses)


@dataclass(frozen=True)
class RequestsMetByGap(Update):
    """The stream is to be reconciled after a gap, which is all that these requests for a resnapshot ask of it."""

    met: Collection[tuple[str, str]]  # Each request's id, with the stream's.

    def applied_to(self, state: State) -> State:
        return replace(state, met_by_gap=state.met_by_gap.union(self.met))


@dataclass(frozen=True)
class RequestTaken(Update):
    id: str

    def applied_to(self, state: State) -> State:
        taken = (*state.checkpoint.requests, self.id)[-_REMEMBERED_REQUESTS:]
        waiting = tuple(request for request in state.requests if request.id != self.id)
        return replace(edit_checkpoint(state, requests=taken), requests=waiting)
