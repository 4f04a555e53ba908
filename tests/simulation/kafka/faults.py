"""The durable writes of the model, and what can go wrong with each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tests.simulation.kafka.errors import timed_out


class Kind(Enum):
    CREATE_TOPIC = auto()
    INIT = auto()  # A producer takes a transactional id, and fences its predecessor.
    APPEND = auto()  # One batch of records, to one partition.
    COMMIT = auto()
    ABORT = auto()
    MARKER = auto()  # The coordinator writes it, so the only fault that fits is `LOSE`.


class Fault(Enum):
    CRASH = auto()  # The client's process dies, and the write is not made.
    LOSE = auto()  # The write is not made, and the client times out.
    LOSE_REPLY = auto()  # The write is made, and the client times out.
    DELAY = auto()  # The client times out, and the write waits for `Model.deliver_late`.


class Crash(Exception):
    """The process is dead. Its code may go on to clean up, but none of its clients reaches Kafka again."""


@dataclass(eq=False)
class Process:
    """Stands for the operating system's process that a client lives in."""

    name: str = "main"
    alive: bool = True

    def require_alive(self) -> None:
        if not self.alive:
            raise Crash(f"The process {self.name} has crashed.")


@dataclass(frozen=True)
class Write:
    number: int  # From 0, over the life of the model.
    kind: Kind
    subject: str  # A topic, or a transactional id.
    partition: int | None = None


class Writes:
    """Every durable write of a connector passes through `make`, which first asks `hook` what befalls it.

    The hook runs on the writer's thread, with the model's lock held. It may use the model, for example to start
    a rival or to advance the clock. A timeout takes no time unless the hook makes it so.
    """

    def __init__(self) -> None:
        self.hook: Callable[[Write], Fault | None] = lambda _: None
        self.attempted: list[Write] = []
        self.delayed: list[Callable[[], object]] = []

    def fault_of(self, kind: Kind, subject: str, partition: int | None = None) -> Fault | None:
        write = Write(len(self.attempted), kind, subject, partition)
        self.attempted.append(write)
        return self.hook(write)

    def make(self, process: Process, apply: Callable, kind: Kind, subject: str, partition: int | None = None):
        """Returns what `apply` does."""
        match self.fault_of(kind, subject, partition):
            case None:
                return apply()
            case Fault.CRASH:
                process.alive = False
                process.require_alive()
            case Fault.LOSE_REPLY:
                apply()
            case Fault.DELAY:
                self.delayed.append(apply)
        raise timed_out()


def once(fault: Fault, when: Callable[[Write], bool]) -> Callable[[Write], Fault | None]:
    """A hook under which the first write that fits suffers the fault."""
    pending = [fault]
    return lambda write: pending.pop() if pending and when(write) else None
