"""What the planner can ask for. Tasks are small frozen values that can be pickled."""

from dataclasses import dataclass

from ...store.model import Commit
from ..scan.reads import Read
from ..state.state import Request


@dataclass(frozen=True)
class PartitionTask:
    partition: str


@dataclass(frozen=True)
class BeginCommit(PartitionTask):
    """Finds the streams that a commit changes, announces their schema changes, and opens its transaction."""

    commit: Commit


@dataclass(frozen=True)
class ReadChanges(PartitionTask):
    """Publishes the next batch of a stream's changes in the open commit."""

    changes: Read


@dataclass(frozen=True)
class AbandonRead(PartitionTask):
    """A cleanup came in the middle of the stream's read. Applies `on_gap`, unless its topic shows it unchanged."""

    stream: str
    commit: Commit


class EndCommit(PartitionTask):
    """Publishes the END marker, and moves the offset."""


@dataclass(frozen=True)
class PublishRun(PartitionTask):
    """Publishes at once as many of these commits, from the first on, as are small and change no schema."""

    commits: tuple[Commit, ...]


class BeginSnapshot(PartitionTask):
    """Opens one transaction for all the streams that have a snapshot, a reconciling or a repair pending."""


@dataclass(frozen=True)
class Correct(PartitionTask):
    """Compares a stream's topic with the `rows`, and publishes the next batch of corrections."""

    rows: Read


@dataclass(frozen=True)
class ReadRows(PartitionTask):
    """Publishes the next batch of a stream's snapshot."""

    rows: Read


@dataclass(frozen=True)
class OpenShards(PartitionTask):
    """Divides the `rows` that are left of a stream's snapshot among producers in workers."""

    rows: Read


@dataclass(frozen=True)
class AwaitShards(PartitionTask):
    """Keeps the workers publishing the shards of the `rows`, and counts their events."""

    rows: Read
    generation: str


class CloseShards(PartitionTask):
    """Stops the producers of shards that an earlier process began, and finds out how far they came."""


class EndSnapshot(PartitionTask):
    """Publishes the END marker."""


@dataclass(frozen=True)
class PublishChunk(PartitionTask):
    """Publishes the next deletes or rows of a stream's incremental snapshot, as a transaction of their own."""

    stream: str


class Follow(PartitionTask):
    """Gives an offset to a folder's table that is new, or newly selected."""


class Unfollow(PartitionTask):
    """Removes the offset of a folder's table that is dropped, or no longer selected."""


class ApplySettings(PartitionTask):
    """Binds this process's selection rules, views and keys to the streams."""


class ListCommits(PartitionTask):
    """Lists the backlog, where the offset has moved since the poll."""


class SeekHead(PartitionTask):
    """Extends the backlog up to a commit at which whole tables can be read."""


class ReconcileStale(PartitionTask):
    """Gives the stale streams the columns that their tables now have, and has them reconciled."""


class ReplaceTable(PartitionTask):
    """Applies `on_gap` to a plain table that was dropped or recreated."""


class LookAtBranch(PartitionTask):
    """Publishes that a branch was created or deleted, or lists its new commits."""


class EndTurn(PartitionTask):
    """The partition has nothing left to do until the next poll."""


@dataclass(frozen=True)
class StoreRules:
    """Notes in the checkpoint that this process's rules have been applied to every partition."""


@dataclass(frozen=True)
class Waiting:
    """In place of a task: every partition that has work is waiting for its scan."""


CommitTask = BeginCommit | ReadChanges | AbandonRead | EndCommit | PublishRun
SnapshotTask = BeginSnapshot | Correct | ReadRows | OpenShards | AwaitShards | CloseShards | EndSnapshot
OffsetTask = Follow | Unfollow | ApplySettings | ListCommits | SeekHead | ReconcileStale | ReplaceTable
Task = CommitTask | SnapshotTask | PublishChunk | OffsetTask | LookAtBranch | EndTurn | StoreRules | Request
