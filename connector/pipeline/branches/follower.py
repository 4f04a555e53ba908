"""Gives branches their turns, and carries out their tasks.

A poll makes a branch due if it is new, has changed or has gone. Its turn then begins with a look at it, which ends in
one of these:

| It                       | Waits until                                   | Then                              |
|--------------------------|-----------------------------------------------|-----------------------------------|
| Is new                   | The commit that it starts from is published   | `created`, and its commits        |
| Has commits              |                                               | Its commits                       |
| Is gone, or is another   | The merges that came before that are published | `deleted`, and the other is new  |
| Is not in the settings   |                                               | It is forgotten, without a record |

A branch that waits gives up its turn, and nothing ever waits for a branch that has halted.
"""

from collections.abc import Callable, Sequence

from ....store import clock
from ....store.address import address_of, is_branch
from ....store.errors import Halt, OmnifeedError, Reason, Replaced
from ....store.model import Commit, Tip
from ...state.phases import PENDING
from ...state.state import Stage, State, Turn
from ...state.updates.branches import CommitsSeen, OwnCommitPassed
from ...state.updates.turns import TurnEnded, WorkFound
from ...turns.branch_watch import BranchWatch
from .. import commits, tasks
from ..context import Context
from .changes import BranchChanges
from .lives import Lives
from .merges import Merges

_TURNS_AT_ONCE = 8
_ANOTHER_HISTORY = (Reason.BRANCH_RECREATED, Reason.DIVERGED)


class BranchFollower:
    def __init__(self, context: Context, *, listens: bool = False) -> None:
        """It `listens` for commits on a disk if it is to run for long."""
        self._context, source = context, context.source
        patterns = context.settings.source.branches
        self._watch = watch = BranchWatch(
            patterns, source.identity.branch, remote=source.remote, listens=listens
        )
        self._merges = Merges(context, watch)
        self._changes = BranchChanges(context)
        self._lives = Lives(context, watch, self._merges, self._changes)
        self._has_polled = False

    def poll(self) -> None:
        """To be called after the trunks were polled."""
        context, watch = self._context, self._watch
        watch.poll(context.listed, context.follows)
        if not self._has_polled:
            self._has_polled = True
            for name in (
                *context.checkpoint.branches,
                *(merge.source for merge in context.checkpoint.merges),
            ):
                watch.make_due(name)
        for name, hold in context.state.held.items():
            if is_branch(name) and hold.retry_at <= clock.monotonic():
                watch.close(name)
                watch.make_due(name)
        self._give_turns()

    def start_over(self, partitions: Sequence[str]) -> None:
        """These have lost their turns. The branches among them are looked at again as soon as they may be."""
        for name in filter(is_branch, partitions):
            self._watch.close(name)
            self._watch.make_due(name)

    def perform(self, task: tasks.Task, on_trunk: Callable[[Context, tasks.Task], None]) -> None:
        """Carries out any task. Those that are not a branch's are left to `on_trunk`."""
        context, before = self._context, self._context.state
        if not isinstance(task, tasks.PartitionTask):
            on_trunk(context, task)
            return
        name = task.partition
        if is_branch(name):
            self._perform_unless_gone(task)
        else:
            on_trunk(context, task)
        if is_branch(name) or self._watch.watches(name):
            self._note_commits(name, _passed(name, before, context.state))
        if isinstance(task, tasks.EndTurn):
            self._watch.wake_waiting()
        if name not in context.state.turns:
            self._give_turns()

    # Turns.

    def _give_turns(self) -> None:
        context, due = self._context, self._watch.due
        if not (due and context.state.follow):
            return
        room = _TURNS_AT_ONCE - sum(map(is_branch, context.state.turns))
        for name in list(due):
            if room <= 0:
                break
            if self._may_have_a_turn(name):
                del due[name]
                context.apply(WorkFound(Turn(name, Stage.BRANCH_DUE)))
                room -= 1
        context.metrics.count_branches(len(context.checkpoint.branches))

    def _may_have_a_turn(self, name: str) -> bool:
        state, trunk = self._context.state, address_of(name).trunk.name
        only, hold = self._context.options.only_partitions, state.held.get(name)
        if name in state.turns or (hold and hold.retry_at > clock.monotonic()):
            return False
        if state.pauses.covers(name):
            return False
        if only is not None and trunk not in only:
            return False
        if not self._watch.watches(trunk):
            return True
        # A branch takes its rules from its trunk, and its fork may be in the trunk's snapshot.
        is_new = name not in state.checkpoint.branches
        return trunk in state.configured and not (is_new and state.checkpoint.streams_in(trunk, *PENDING))

    # Tasks.

    def _perform_unless_gone(self, task: tasks.PartitionTask) -> None:
        """A branch that is deleted under a read can fail in any way."""
        seq = self._context.checkpoint.seq
        try:
            self._perform(task)
        except OmnifeedError as error:
            has_numbered_events = self._context.checkpoint.seq != seq  # Then the sink has failed.
            if has_numbered_events or not (
                _is_of_another_history(error) or self._lives.is_gone(task.partition)
            ):
                raise
            self._lives.abandon(task.partition)

    def _perform(self, task: tasks.PartitionTask) -> None:
        context, name = self._context, task.partition
        match task:
            case tasks.LookAtBranch():
                self._look(name)
            case tasks.ApplySettings():
                self._changes.take_settings(name)
            case tasks.BeginCommit(_, commit):
                self._changes.begin(name, commit, lambda: self._lives.is_gone(name))
            case tasks.ReadChanges(_, read):
                commits.publish_changes(context, read)
            case tasks.AbandonRead(_, stream, _):
                self._changes.abandon_read(name, stream, lambda: self._lives.is_gone(name))
            case tasks.EndCommit():
                self._changes.end(name)
            case _:
                assert isinstance(task, tasks.EndTurn), f"A branch has no {task}."
                context.apply(TurnEnded(name))
                context.metrics.count_branches(len(context.checkpoint.branches))

    def _look(self, name: str) -> None:
        context, lives, tip = self._context, self._lives, self._watch.tip(name)
        backlog = None
        if name in context.checkpoint.branches:
            if lives.has_ended(name, tip):
                lives.end(name)
            elif tip:
                backlog = self._backlog(name, tip)
        else:
            self._merges.release_orphans(name, tip)
            self._watch.mark_seen(name, None)
            backlog = lives.start(name, tip) if tip else None
        if backlog is None:
            context.apply(TurnEnded(name))
        else:
            context.apply(CommitsSeen(name, backlog), WorkFound(Turn(name, Stage.BRANCH, backlog)))
        context.metrics.count_branches(len(context.checkpoint.branches))

    def _backlog(self, name: str, tip: Tip) -> Sequence[Commit] | None:
        """None if it has nothing to publish."""
        context, watch = self._context, self._watch
        offset, backlog = context.checkpoint.offsets[name], None
        if offset.unfinished or not tip.is_at(offset.commit):
            partition = watch.open(name, tip).partition
            backlog = partition.commits(offset.commit)
            context.read_from(name, partition)
        watch.mark_seen(name, tip)
        return backlog

    def _note_commits(self, name: str, passed: Sequence[Commit]) -> None:
        for commit in passed:
            if is_branch(name):
                self._context.apply(OwnCommitPassed(name, commit.id))
            if commit.merged_parent_id:
                self._merges.note(name, commit)
        if passed and is_branch(name):
            self._merges.release_reached(name)


def _passed(name: str, before: State, after: State) -> Sequence[Commit]:
    """The commits that a task has taken the partition past."""
    was, now = before.turns.get(name), after.turns.get(name)
    if was is None or now is None or was.published == now.published:
        return _finished_outside_backlog(name, before, after)
    if was.backlog and was.backlog is now.backlog:
        return was.backlog[was.published : now.published]
    return ()


def _finished_outside_backlog(name: str, before: State, after: State) -> Sequence[Commit]:
    was, now = before.checkpoint.offsets.get(name), after.checkpoint.offsets.get(name)
    return [now.commit] if was and now and was.open_commit == now.commit else ()


def _is_of_another_history(error: OmnifeedError) -> bool:
    return isinstance(error, Replaced) or (isinstance(error, Halt) and error.reason in _ANOTHER_HISTORY)
