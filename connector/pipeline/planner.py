"""Decides what to do next. It reads nothing and changes nothing: the same state always gives the same task."""

from collections.abc import Iterable, Mapping

from ...feed.emit import ScanOptions
from ...feed.snapshots import place
from ...store.address import is_branch, table_id
from ..scan.reads import read_changes, read_rows, read_snapshot
from ..sharding.coordinator import needs_shards
from ..state.checkpoint import Checkpoint, Offset, Phase, Stream
from ..state.phases import PENDING
from ..state.run_pace import SHORTEST_RUN
from ..state.state import Request, Stage, State, Turn
from . import tasks
from .tasks import Task


def plan(
    state: State, options: ScanOptions, *, one_commit_each: bool = False, runs: bool = False
) -> Task | None:
    """The next task, or None once all that the last poll found is published."""
    for turn in state.turns.values():
        if is_branch(turn.partition):
            return _plan_branch(state, turn, options, one_commit_each=one_commit_each)
        if task := _plan_membership(state, turn):
            return task
        offset = state.checkpoint.offsets[turn.partition]
        if task := _plan_unfinished(state, turn, offset, options):
            return task
        if one_commit_each and turn.published and turn.next_commit:
            return tasks.EndTurn(turn.partition)
        return _plan_new(state, turn, offset, runs=runs)
    if not state.rules_stored:
        return tasks.StoreRules()
    return ready_request(state)


def _plan_branch(state: State, turn: Turn, options: ScanOptions, *, one_commit_each: bool) -> Task:
    """A branch has only commits: no snapshot, and nothing to reconcile."""
    name = turn.partition
    if turn.stage is Stage.BRANCH_DUE:
        return tasks.LookAtBranch(name)
    offset = state.checkpoint.offsets[name]
    if offset.open_commit:
        return _plan_commit(state.checkpoint, turn, offset, options)
    if turn.next_commit is None or (one_commit_each and turn.published):
        return tasks.EndTurn(name)
    if name not in state.configured:
        return tasks.ApplySettings(name)
    return tasks.BeginCommit(name, turn.next_commit)


def _plan_membership(state: State, turn: Turn) -> Task | None:
    """First, whether the partition is followed at all. Shards that another process left must stop even before that."""
    name, checkpoint = turn.partition, state.checkpoint
    generation = checkpoint.generation(name)
    if generation and not turn.runs(generation):
        return tasks.CloseShards(name)
    if turn.stage is Stage.REPLACED:
        return tasks.ReplaceTable(name)
    if turn.stage is Stage.EXCLUDED and checkpoint.transaction(name) is None:
        return tasks.Unfollow(name)
    if name not in checkpoint.offsets:
        return tasks.Follow(name)
    return None


def _plan_unfinished(state: State, turn: Turn, offset: Offset, options: ScanOptions) -> Task | None:
    """Then the work at its offset: the commit that it has begun, the settings, and any snapshot."""
    name = turn.partition
    if offset.open_commit:
        return _plan_commit(state.checkpoint, turn, offset, options)
    if name not in state.configured:
        return tasks.ApplySettings(name)
    if offset.transaction or state.checkpoint.streams_in(name, *PENDING):
        return _plan_snapshot(state, turn, offset, options)
    if turn.stage is Stage.DROPPED:
        return tasks.Unfollow(name)
    return None


def _plan_new(state: State, turn: Turn, offset: Offset, *, runs: bool) -> Task:
    if runs and (task := _plan_run(state, turn, offset)):
        return task
    return _plan_backlog(state, turn, offset) or _plan_chunk(state, turn) or tasks.EndTurn(turn.partition)


def _plan_run(state: State, turn: Turn, offset: Offset) -> Task | None:
    """A long backlog goes in runs, unless a reset or a gap has left something to be done between its commits."""
    if turn.backlog is None or turn.commits_left < SHORTEST_RUN or turn.published < turn.pace.start:
        return None
    streams = state.checkpoint.streams_in(turn.partition)
    is_recovering = any(id in state.unchanged or s.phase is not Phase.LIVE for id, s in streams.items())
    if offset.unfinished or is_recovering:
        return None
    commits = turn.backlog[turn.published : turn.published + turn.pace.length]
    return tasks.PublishRun(turn.partition, tuple(commits))


def _plan_backlog(state: State, turn: Turn, offset: Offset) -> Task | None:
    """Then the commits after its offset, and last the streams that could not follow those."""
    name = turn.partition
    if offset.bridge:
        return tasks.BeginCommit(name, offset.bridge)
    if turn.backlog is None:
        return tasks.ListCommits(name)
    if commit := turn.next_commit:
        return tasks.BeginCommit(name, commit)
    if turn.stage is Stage.TO_HEAD:
        return tasks.ReconcileStale(name)
    if turn.stage is Stage.BACKLOG and (offset.recheck or state.checkpoint.streams_in(name, Phase.STALE)):
        return tasks.SeekHead(name)
    return None


def _plan_chunk(state: State, turn: Turn) -> Task | None:
    """With no commit left, a chunk of an incremental snapshot. That can last for hours, so requests go before it."""
    streams = state.checkpoint.streams_in(turn.partition)
    left = {
        id: stream.incremental for id, stream in streams.items() if stream.incremental and stream.is_in_chunks
    }
    if not left:
        return None
    some_rows_first = min(in_order(state.checkpoint, left), key=lambda id: left[id].is_whole)
    return ready_request(state) or tasks.PublishChunk(turn.partition, some_rows_first)


def _plan_commit(checkpoint: Checkpoint, turn: Turn, offset: Offset, options: ScanOptions) -> Task:
    name, open = turn.partition, offset.transaction
    assert open and open.commit
    if turn.due is None:  # An earlier process began this commit.
        return tasks.BeginCommit(name, open.commit)
    done = set(open.done)
    id = next((id for id in turn.due if id not in done), None)
    if id is None:
        return tasks.EndCommit(name)
    if turn.gap:
        return tasks.AbandonRead(name, id, open.commit)
    return tasks.ReadChanges(
        name, read_changes(id, checkpoint.streams[id], offset.commit, open.commit, options)
    )


def _plan_snapshot(state: State, turn: Turn, offset: Offset, options: ScanOptions) -> Task:
    """Every correction comes before any snapshot row, so that the row marked as the last is the last event."""
    if turn.due is None:
        return tasks.BeginSnapshot(turn.partition)
    due = [(id, state.checkpoint.streams[id]) for id in turn.due]
    for id, stream in due:
        if stream.phase in (Phase.RECONCILE, Phase.REPAIR):
            keys_only = stream.phase is Phase.RECONCILE and bool(stream.key)
            return tasks.Correct(
                turn.partition, read_rows(id, stream, offset.commit, options, keys_only=keys_only)
            )
    for id, stream in due:
        if stream.phase is Phase.SNAPSHOT:
            return _plan_rows(state, id, stream, offset, options)
    return tasks.EndSnapshot(turn.partition)


def _plan_rows(state: State, id: str, stream: Stream, offset: Offset, options: ScanOptions) -> Task:
    name, rows = stream.partition, read_snapshot(id, stream, offset.commit, options)
    if generation := state.checkpoint.generation(name):
        return tasks.AwaitShards(name, rows, generation.id)
    if needs_shards(state, stream, options):
        return tasks.OpenShards(name, rows)
    return tasks.ReadRows(name, rows)


def ready_request(state: State) -> Request | None:
    """A request waits until its streams have nothing else pending, since that work would override it."""
    for request in state.requests:
        streams = filter(None, map(state.checkpoint.streams.get, request.streams))
        if not any(stream.selected and _is_busy(state, stream) for stream in streams):
            return request
    return None


def _is_busy(state: State, stream: Stream) -> bool:
    name, checkpoint = stream.partition, state.checkpoint
    if name in state.held or state.pauses.covers(name) or stream.incremental:
        return True
    is_between_commits = name in checkpoint.offsets and checkpoint.transaction(name) is None
    is_settled = is_between_commits and stream.phase is Phase.LIVE and name in state.configured
    turn = state.turns.get(name)
    if turn is None:
        return False
    # The next commit may be behind the very gap that the request is to get past.
    has_untried_commit = turn.published == 0 and turn.next_commit is not None
    return has_untried_commit or not is_settled


def turns_with_work(state: State, found: Mapping[str, Turn]) -> dict[str, Turn]:
    """Leaves out the idle partitions. The rest go by name, after those that have an open transaction."""
    names = [name for name, turn in found.items() if name in state.held or _has_work(state, turn)]
    names.sort(key=lambda name: (state.checkpoint.transaction(name) is None, name))
    return {name: found[name] for name in names}


def _has_work(state: State, turn: Turn) -> bool:
    name, checkpoint = turn.partition, state.checkpoint
    if turn.stage is Stage.EXCLUDED:
        return _must_be_left_out(state, name)
    if turn.stage is not Stage.BACKLOG or turn.backlog:
        return True
    return name not in checkpoint.offsets or name not in state.configured or checkpoint.is_unfinished(name)


def _must_be_left_out(state: State, name: str) -> bool:
    """Each process looks at an excluded table once, since it may have been made again in the meantime."""
    if name in state.checkpoint.offsets or name not in state.configured:
        return True
    stream = state.checkpoint.streams.get(table_id(name))
    return stream is None or stream.dropped


def in_order(checkpoint: Checkpoint, ids: Iterable[str]) -> tuple[str, ...]:
    """The order of streams within a transaction: nodes, edges, tables and views, and each kind by type id."""
    streams = checkpoint.streams
    return tuple(sorted(ids, key=lambda id: place(streams[id].kind, streams[id].public_id or id)))
