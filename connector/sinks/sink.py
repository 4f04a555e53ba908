"""What a sink must do, and the steps that it is given. Rows are still Arrow here.

Four methods are enough. A sink can offer more, each through a class of its own: `encoding.EncodingSink` if it writes
records in a format, `topic_store.TopicStore` if those can be read back, and `sharded.ShardedSink` if several producers
can share a snapshot.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...feed.emit import Emit
from ...store.errors import Unreachable
from ...store.model import Commit
from ..formats.corrections import Corrections
from ..formats.dead_letters import BadRow
from ..formats.format import SourceInfo
from ..state.checkpoint import Checkpoint


@dataclass(frozen=True)
class EventBatch:
    """Events of one stream. `last` says that its last row is the last of a snapshot.

    Only a `TopicStore` is given corrections.
    """

    source: SourceInfo
    rows: Emit | Corrections
    last: bool = False


@dataclass(frozen=True)
class Metadata:
    """A transaction marker or a schema record. Its key and value are plain data."""

    topic: str
    key: object
    value: object


@dataclass(frozen=True)
class Truncate:
    """Tells the consumer to drop every row of this stream. A snapshot follows.

    It takes the place of reconciling in a sink that keeps no records, where the keys to delete cannot be found.
    """

    stream: str
    commit: Commit


@dataclass(frozen=True)
class DeadLetter(Metadata):
    """Reports a row that was left out. A sink that has no dead-letter topic logs it."""

    source: SourceInfo
    row: BadRow
    in_snapshot: bool


@dataclass(frozen=True)
class Step:
    """Records, and the checkpoint that holds once they are delivered."""

    records: tuple[EventBatch | Metadata | Truncate, ...]
    checkpoint: Checkpoint
    whole: bool  # False inside a source commit, which a sink should not split if it can help it.
    commits: int = 0  # How many source commits this step finishes.


class SinkUnreachable(Unreachable):
    """A sink raises this for a failure that may pass. The runner backs off, and goes on from the sink's checkpoint."""


class Sink(ABC):
    """Delivery is exactly once if a step's records and its checkpoint are stored together or not at all."""

    @abstractmethod
    def load(self) -> Checkpoint | None:
        """The checkpoint of the last step that was delivered, by this process or an earlier one."""

    @abstractmethod
    def write(self, step: Step) -> None:
        """Takes a step, which may be delivered later. If it raises, nothing of the step is taken."""

    def flush(self) -> None:  # noqa: B027
        """Delivers the steps up to the last whole one. It may drop those of a commit that is unfinished."""

    def close(self) -> None:  # noqa: B027
        """Flushes if it can, and frees what it holds."""


class DiscardingSink(Sink):
    """For a dry run."""

    committed: Checkpoint | None = None

    def load(self) -> Checkpoint | None:
        return self.committed

    def write(self, step: Step) -> None:
        self.committed = step.checkpoint
