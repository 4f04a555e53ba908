"""Where a runner publishes. A sink that is at hand needs only `SinkTarget`; Kafka's ownership uses the other hooks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from ...store.errors import OmnifeedError, Unreachable
from ...store.model import Source
from ..formats.registry_access import RegistryUnreachable
from ..sinks.sink import Sink, SinkUnreachable
from ..sinks.topic_store import TopicStore
from ..state.checkpoint import Checkpoint
from ..state.commands import Commands
from ..state.pauses import Pauses
from ..workers.worker import WorkersUnreachable

_UNREACHABLE = {
    SinkUnreachable: ("sink", "the sink"),
    RegistryUnreachable: ("registry", "the Schema Registry"),
    WorkersUnreachable: ("workers", "the pool of workers"),
    Unreachable: ("source", "the source"),
}


@dataclass(frozen=True)
class Ends:
    """What a pipeline reads and writes."""

    source: Source
    sink: Sink


@dataclass(frozen=True)
class Standby:
    """Another instance publishes. The runner asks again after `seconds`, or ends with `error` if it is not to stay."""

    seconds: float
    error: OmnifeedError


@dataclass(frozen=True)
class Activity:
    """What a runner is doing, as seen from another thread."""

    is_busy: bool  # In a long poll.
    outage_seconds: float | None  # None while everything answers.
    work: Hashable  # Changes whenever work gets done.


class Setback(Enum):
    ROUTINE = auto()  # No failure. The next poll goes on.
    IN_DOUBT = auto()  # The next poll finds out, without backing off.
    OUTAGE = auto()


class Target(Commands, ABC):
    """Its commands are up to date once `open` has returned."""

    #: None while it is not open.
    source: Source | None = None

    @abstractmethod
    def open(self) -> Ends | Standby:
        """Comes before each poll. The runner keeps its pipeline for as long as the sink is the same."""

    @abstractmethod
    def load(self) -> Checkpoint | None:
        """What a new pipeline starts from."""

    @property
    @abstractmethod
    def checkpoint(self) -> Checkpoint | None:
        """How far delivery is known to have come. `Runner.watch` asks from its own thread."""

    @property
    def is_standby(self) -> bool:
        return False

    def read_pauses(self) -> None:
        """Brings `pauses` up to date where `open` has failed before it came to them."""

    def has_new_request(self) -> bool:
        """Whether one has come since `open`."""
        return False

    def judge(self, error: Unreachable, last_error: Unreachable | None) -> Setback:
        return Setback.OUTAGE

    def name_of(self, error: Unreachable) -> tuple[str, str]:
        """What did not answer: as the label of `omnifeed_errors_total`, and in a message."""
        return next(names for cause, names in _UNREACHABLE.items() if isinstance(error, cause))

    def on_head(self) -> None:
        """A poll has published all that it found."""

    def on_paused(self, pauses: Pauses) -> None:
        """These hold: nothing that they cover is on its way to the sink."""

    def on_health_change(self) -> None:
        """A partition has halted or goes on, or a halt of the whole has ended."""

    def on_setback(self, error: Unreachable, setback: Setback) -> None:
        """Lets go of what the failure has spoiled."""

    def on_halt(self) -> None:
        """Drops the caches, so that the retry sees what the operator has fixed."""

    def on_watch(self, activity: Activity) -> None:
        """What must go on beside a poll."""

    def close(self, failure: BaseException | None) -> None:
        """Frees what `open` has opened."""


class SinkTarget(Target):
    """A source and a sink that the caller opens and closes. `start` holds until the sink has a checkpoint."""

    def __init__(self, source: Source, sink: Sink, start: Checkpoint | None = None) -> None:
        self.source, self._ends, self._start = source, Ends(source, sink), start

    def open(self) -> Ends:
        return self._ends

    def load(self) -> Checkpoint | None:
        return self._ends.sink.load() or self._start

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.load()

    def on_setback(self, error: Unreachable, setback: Setback) -> None:
        """The runner logs it and tries again, so its caller cannot say who reads it."""
        if not isinstance(self._ends.sink, TopicStore):
            error.rule_out_kafka()
