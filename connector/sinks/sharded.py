"""What a sink must offer so that several producers can publish one snapshot. Only Kafka does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..formats.format import Format
from ..state.checkpoint import Checkpoint, Topic
from ..state.generations import Generation, Shard, ShardProgress
from ..workers.pool import Workers
from ..workers.worker import Worker
from .encoding import EncodingSink


@dataclass(frozen=True)
class ShardId:
    partition: str
    generation: Generation
    index: int
    topic: Topic


class ShardSink(EncodingSink, ABC):
    """A worker's sink for one shard. It commits the shard's progress with the rows, in place of a checkpoint."""

    #: What earlier jobs have committed of the shard in this generation.
    resumed: ShardProgress | None

    def load(self) -> Checkpoint | None:
        return None

    @abstractmethod
    def reached(self, address: int) -> None:
        """Every row before this address has been written."""


class Shards(ABC):
    """The connector's side."""

    workers: Workers | None  # None where it only reads the progress.

    #: Called in a worker. It fences the shard's last producer, and raises `Unreachable` unless the generation is open.
    open_sink: Callable[[Worker, ShardId], ShardSink]

    @abstractmethod
    def open_progress_topic(self) -> Topic: ...

    @abstractmethod
    def progress(
        self, partition: str, generation: Generation, *, settled: bool
    ) -> Mapping[int, ShardProgress]:
        """By shard. Without `settled` it waits for no open transaction, and may lack the latest."""

    @abstractmethod
    def delivered(self, partition: str, type: str, more: ShardProgress) -> None:
        """Adds to the metrics what the shards of a type have committed since the last call."""

    @abstractmethod
    def fence(self, partition: str, generation: Generation, topic: Topic | None) -> bool:
        """Commits or aborts each shard's transaction, and keeps its producer from beginning another.

        True if one had to be aborted by force, which may have undone part of a commit.
        """

    @abstractmethod
    def restore(
        self, partition: str, generation: Generation, topic: Topic, shards: Sequence[Shard], format: Format
    ) -> None:
        """Makes the rows and the progress of a fenced generation agree. It reads all that the generation has written."""

    @abstractmethod
    def is_held_up(self) -> bool:
        """Whether an open transaction hides the latest progress."""

    @abstractmethod
    def fence_all(self) -> None:
        """Fences every shard that has ever reported progress, for when no checkpoint says which are running."""


class ShardedSink(EncodingSink):
    #: None while it has no workers.
    shards: Shards | None
