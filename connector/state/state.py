"""The pipeline's state: the checkpoint, and what the last poll found to do. Only the checkpoint is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ...store.errors import Gap, OmnifeedError
from ...store.lance.take import Addresses
from ...store.model import Commit
from .checkpoint import Checkpoint
from .generations import Generation, ShardProgress
from .pauses import Pauses
from .phases import Trigger
from .run_pace import RunPace


@dataclass(frozen=True)
class Request:
    """An operator asks for a resnapshot or a repair of these streams, by id."""

    id: str
    trigger: Trigger
    streams: tuple[str, ...]
    where: str | None = None  # With `SOME_ROWS_ASKED`, the condition that chooses them.


class Stage(Enum):
    """How far a partition's turn has come."""

    EXCLUDED = auto()  # The settings leave out its table.
    REPLACED = auto()  # Its table was dropped or made again, so no commit follows its offset.
    BACKLOG = auto()  # It publishes the commits that the poll found.
    TO_HEAD = auto()  # It has stale streams, and publishes the commits up to where they can be reconciled.
    AT_HEAD = auto()  # Its stale streams are being reconciled.
    DROPPED = auto()  # Its table is gone, and the keys in its topic are being deleted.
    BRANCH_DUE = auto()  # It is a branch that may be new, have commits, or be gone.
    BRANCH = auto()  # It is a branch, and publishes the commits that were found.


@dataclass(frozen=True, eq=False)
class Sharding:
    """What this process knows of a sharded snapshot, beyond the checkpoint."""

    stream: str
    generation: str | None = None  # The last one that it opened.
    left_out: Addresses | None = None  # Kept for the next generation, since finding them reads every key.
    failures: int = 0  # Generations in a row that failed without progress.
    reported: ShardProgress = field(default_factory=lambda: ShardProgress(0))  # What the metrics include.


@dataclass(frozen=True)
class Turn:
    """The work that a poll found for one partition."""

    partition: str
    stage: Stage
    backlog: Sequence[Commit] | None = None  # The commits after its offset. None until they are listed.
    published: int = 0  # How many of the backlog are finished.
    due: tuple[str, ...] | None = None  # The open transaction's streams, in order. None until they are known.
    resumed: bool = False  # An earlier Kafka transaction has part of the open commit, so it is split already.
    gap: Gap | None = None  # What the last read of the open commit met, until `on_gap` is applied to it.
    problem: str = ""  # In the stage REPLACED, what happened to the table.
    sharding: Sharding | None = None
    pace: RunPace = field(default_factory=RunPace)

    @property
    def commits_left(self) -> int:
        return len(self.backlog or ()) - self.published

    def runs(self, generation: Generation) -> bool:
        """Whether this process opened that generation of shards."""
        return self.sharding is not None and self.sharding.generation == generation.id

    @property
    def next_commit(self) -> Commit | None:
        return self.backlog[self.published] if self.backlog and self.published < len(self.backlog) else None


@dataclass(frozen=True)
class Hold:
    """A partition that has halted while the others go on. It is tried again at `retry_at`, on the monotonic clock."""

    error: OmnifeedError
    retry_at: float
    delay: float


@dataclass(frozen=True)
class State:
    checkpoint: Checkpoint
    turns: Mapping[str, Turn] = field(default_factory=dict)  # The first is the one whose turn it is.
    held: Mapping[str, Hold] = field(default_factory=dict)
    pauses: Pauses = field(default_factory=Pauses)  # What they cover has no turn, and is not held.
    requests: tuple[Request, ...] = ()
    follow: bool = True  # False finishes what the checkpoint has begun, and takes no new commit.
    configured: frozenset[str] = frozenset()  # The partitions to which this process has applied its settings.
    rules_stored: bool = False
    #: The requests for a resnapshot that reconciling after a gap has met, each with the id of that stream.
    met_by_gap: frozenset[tuple[str, str]] = frozenset()
    shards: int = 1  # How many producers may publish one snapshot.
    #: The streams that need no event up to a commit: a cleanup removed their versions, but their topics equal their
    #: tables there. A restart compares them again.
    unchanged: Mapping[str, Commit] = field(default_factory=dict)
