"""What can happen to a branch that is followed beside its trunk."""

from collections.abc import Sequence
from dataclasses import dataclass

from ....store.model import Commit
from ..advance import Update, edit_checkpoint, edit_turn, put_offset, put_stream
from ..branches import REMEMBERED_COMMITS, Branch, Merge
from ..checkpoint import Offset
from ..frozen import replace
from ..layered import Layered
from ..state import State


@dataclass(frozen=True)
class LifeAnnounced(Update):
    """A record of a branch's life has taken the next number."""

    def applied_to(self, state: State) -> State:
        return edit_checkpoint(state, branch_seq=state.checkpoint.branch_seq + 1)


@dataclass(frozen=True)
class BranchFollowed(Update):
    partition: str
    branch: Branch
    fork: Commit

    def applied_to(self, state: State) -> State:
        return put_offset(_put(state, self.partition, self.branch), self.partition, Offset(self.fork))


@dataclass(frozen=True)
class BranchForgotten(Update):
    """Nothing is left of it."""

    partition: str

    def applied_to(self, state: State) -> State:
        name = self.partition
        for id in state.checkpoint.streams_in(name):
            state = put_stream(state, id, None)
        state = replace(state, configured=state.configured - {name})
        return put_offset(_put(state, name, None), name, None)


@dataclass(frozen=True)
class CommitsSeen(Update):
    """If the branch goes before it is published this far, it is incomplete."""

    partition: str
    backlog: Sequence[Commit]

    def applied_to(self, state: State) -> State:
        return _edit(state, self.partition, head=self.backlog[-1].version) if self.backlog else state


@dataclass(frozen=True)
class ChangesMissed(Update):
    partition: str

    def applied_to(self, state: State) -> State:
        return _edit(state, self.partition, complete=False)


@dataclass(frozen=True)
class CommitPutOff(Update):
    """The turn's next commit cannot be read. The offset stays, so a later commit brings the net change."""

    partition: str

    def applied_to(self, state: State) -> State:
        return edit_turn(state, self.partition, published=state.turns[self.partition].published + 1)


@dataclass(frozen=True)
class OwnCommitPassed(Update):
    partition: str
    commit_id: str

    def applied_to(self, state: State) -> State:
        recent = (*state.checkpoint.branches[self.partition].recent, self.commit_id)
        return _edit(state, self.partition, recent=recent[-REMEMBERED_COMMITS:])


@dataclass(frozen=True)
class BranchMerged(Update):
    partition: str
    commit_id: str | None  # Of the commit that the merge took.

    def applied_to(self, state: State) -> State:
        return _edit(state, self.partition, merged=self.commit_id)


@dataclass(frozen=True)
class MergeDeferred(Update):
    merge: Merge

    def applied_to(self, state: State) -> State:
        return edit_checkpoint(state, merges=(*state.checkpoint.merges, self.merge))


@dataclass(frozen=True)
class MergeReleased(Update):
    merge: Merge

    def applied_to(self, state: State) -> State:
        return edit_checkpoint(state, merges=tuple(m for m in state.checkpoint.merges if m != self.merge))


def _put(state: State, partition: str, branch: Branch | None) -> State:
    return edit_checkpoint(state, branches=Layered.of(state.checkpoint.branches).put(partition, branch))


def _edit(state: State, partition: str, **changes: object) -> State:
    return _put(state, partition, replace(state.checkpoint.branches[partition], **changes))
