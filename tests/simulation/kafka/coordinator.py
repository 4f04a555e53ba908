"""The transaction coordinator, as a client without KIP-890 sees it: the epoch does not change between transactions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from confluent_kafka import KafkaError

from tests.simulation.clock import Clock
from tests.simulation.kafka.errors import failure, fenced
from tests.simulation.kafka.faults import Fault, Kind, Writes
from tests.simulation.kafka.topics import Topics

Place = tuple[str, int]


class Lease(NamedTuple):
    """What a producer holds once it has been initialized."""

    transactional_id: str
    producer_id: int
    epoch: int


@dataclass
class _State:
    producer_id: int
    epoch: int = -1
    timeout: float = 0.0
    places: list[Place] = field(default_factory=list)  # Of the open transaction. Empty if there is none.
    expires: float = 0.0
    last_committed: bool | None = None  # How this epoch's last transaction ended.


class Coordinator:
    def __init__(self, topics: Topics, writes: Writes, clock: Clock) -> None:
        self._topics, self._writes, self._clock = topics, writes, clock
        self._states: dict[str, _State] = {}

    def init(self, transactional_id: str, timeout: float) -> Lease:
        state = self._states.setdefault(transactional_id, _State(producer_id=len(self._states)))
        self._fence(state)
        state.timeout = timeout
        return Lease(transactional_id, state.producer_id, state.epoch)

    def add(self, lease: Lease, place: Place) -> None:
        """Comes before each append. The first one opens the transaction."""
        state = self._state_of(lease)
        if not state.places:
            state.expires = self._clock.time() + state.timeout
        if place not in state.places:
            state.places.append(place)

    def require_added(self, lease: Lease, place: Place) -> None:
        """A broker asks this before it appends, so that a late batch cannot open a transaction that nobody ends."""
        if place not in self._state_of(lease).places:
            raise failure(KafkaError.INVALID_TXN_STATE)

    def end(self, lease: Lease, commit: bool) -> None:
        """Ends whichever transaction is open, so a request that arrives late ends the next one."""
        state = self._state_of(lease)
        if state.places:
            self._settle(state, commit)
        elif state.last_committed != commit:  # Otherwise the request is a repeat, and gets the same answer.
            raise failure(KafkaError.INVALID_TXN_STATE, fatal=True)

    def expire(self) -> None:
        for state in list(self._states.values()):
            if state.places and self._clock.time() > state.expires:
                self._fence(state)

    def _state_of(self, lease: Lease) -> _State:
        self.expire()
        state = self._states[lease.transactional_id]
        if state.epoch != lease.epoch:
            raise fenced()
        return state

    def _fence(self, state: _State) -> None:
        state.epoch += 1
        self._settle(state, commit=False)
        state.last_committed = None

    def _settle(self, state: _State, commit: bool) -> None:
        places, state.places, state.last_committed = state.places, [], commit
        # A round trip takes time, so no two transactions of a producer share a timestamp.
        self._clock.advance(0.002)
        for place in places:
            log = self._topics.log(*place)
            if log and self._writes.fault_of(Kind.MARKER, *place) is not Fault.LOSE:
                log.mark(state.producer_id, commit, int(self._clock.time() * 1000))
