"""Starts and ends the following of a branch, each with its record and in its place among the other records."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from ....store.address import address_of, is_branch
from ....store.errors import Halt, Reason, Replaced
from ....store.model import Commit, OpenBranch, Tip
from ...state.branches import Branch
from ...state.state import Stage, Turn
from ...state.updates.branches import BranchFollowed, BranchForgotten, ChangesMissed
from ...state.updates.turns import TurnEnded
from ...turns.branch_watch import BranchWatch, is_tip_of
from ..context import Context
from .changes import BranchChanges, is_readable
from .merges import Merges
from .records import announce

log = logging.getLogger("omnifeed")

MAX_BRANCHES = 10_000


class Lives:
    def __init__(self, context: Context, watch: BranchWatch, merges: Merges, changes: BranchChanges) -> None:
        self._context, self._watch, self._merges, self._changes = context, watch, merges, changes
        #: The branches that were found gone, each with the version that its trunk had by then.
        self._leaving: dict[str, int] = {}
        self._abandoned = set[str]()  # Their history does not go on from their offset.

    def start(self, name: str, tip: Tip) -> Sequence[Commit] | None:
        """Returns the commits since its fork, or None if it has to wait."""
        context, watch = self._context, self._watch
        self._require_room(name)
        branch = watch.open(name, tip)
        if self._is_fork_unpublished(name, branch):
            watch.wait(name)
            return None
        backlog = branch.partition.commits(branch.fork)
        complete = not backlog or is_readable(branch.partition, branch.fork, backlog[0])
        seq = self._announce("created", name, branch.id, branch.fork, complete)
        context.apply(BranchFollowed(name, Branch(branch.id, seq, complete), branch.fork))
        self._changes.inherit_evidence(name, branch.parent)
        context.read_from(name, branch.partition)
        watch.mark_seen(name, tip)
        return backlog

    def has_ended(self, name: str, tip: Tip | None) -> bool:
        if name in self._abandoned or not is_tip_of(tip, self._context.checkpoint.branches[name].id):
            return True
        self._leaving.pop(name, None)
        return False

    def is_gone(self, name: str) -> bool:
        """Asks the source afresh."""
        trunk = address_of(name).trunk.name
        self._trunk_version(trunk)
        self._watch.list_again(trunk)
        tip, branch = self._watch.tip(name), self._context.checkpoint.branches.get(name)
        return not is_tip_of(tip, branch.id) if branch else tip is None

    def abandon(self, name: str) -> None:
        """The branch went in the middle of its turn."""
        context = self._context
        if name in context.checkpoint.branches:
            self._abandoned.add(name)
            self._end_transaction(name)
        context.scanner.forget(name)
        context.apply(TurnEnded(name))
        self._watch.close(name)
        self._watch.make_due(name)

    def end(self, name: str) -> None:
        context, trunk = self._context, address_of(name).trunk.name
        if not (self._watch.matches(address_of(name).branch or "") and context.follows(trunk)):
            self._forget(name)
        elif name not in self._leaving:
            # It is looked at once more, after the others that are due, and in a listing that is newer than the trunk.
            self._leaving[name] = self._trunk_version(trunk)
            self._watch.list_again(trunk)
            self._watch.make_due(name)
        elif self._may_have_an_unpublished_merge(name, trunk):
            self._watch.wait(name)
        else:
            self._delete(name)

    def _delete(self, name: str) -> None:
        context = self._context
        self._end_transaction(name)
        self._merges.release_all(name)
        branch, commit = context.checkpoint.branches[name], context.checkpoint.offsets[name].commit
        has_more = commit.version < branch.head or self._watch.went_past(name, commit)
        self._announce("deleted", name, branch.id, commit, branch.complete and not has_more)
        self._forget(name)
        self._watch.make_due(name)  # Another may have taken its name.
        self._watch.wake_waiting()

    def _forget(self, name: str) -> None:
        self._end_transaction(name)
        self._merges.release_all(name)
        self._changes.forget(name)
        self._context.apply(BranchForgotten(name))
        self._watch.forget(name)
        self._leaving.pop(name, None)
        self._abandoned.discard(name)
        address_of.cache_clear()  # It would hold thousands of names that are never used again.

    def _end_transaction(self, name: str) -> None:
        """Consumers that wait for END must not wait for ever."""
        if self._context.checkpoint.transaction(name):
            self._context.apply(ChangesMissed(name))
            self._context.sequencer.end_transaction(name)

    def _trunk_version(self, trunk: str) -> int:
        """It raises if the whole source is missing, so that an unmounted volume is not taken for a deletion."""
        with suppress(Replaced):
            if partition := self._context.listed.get(trunk):
                return partition.head().version
        return 0

    def _may_have_an_unpublished_merge(self, name: str, trunk: str) -> bool:
        state = self._context.state
        offset = state.checkpoint.offsets.get(trunk)
        if offset and offset.commit.version < self._leaving[name]:
            return True
        others = (turn for turn in state.turns.values() if is_branch(turn.partition))
        return any(address_of(turn.partition).trunk.name == trunk and _has_a_merge(turn) for turn in others)

    def _is_fork_unpublished(self, name: str, branch: OpenBranch) -> bool:
        state, trunk = self._context.state, address_of(name).trunk
        if branch.parent == state.checkpoint.source.branch:
            return state.checkpoint.offsets[trunk.name].commit.version < branch.fork.version
        parent = trunk.on_branch(branch.parent).name
        tip = None if parent == name or parent in state.held else self._watch.tip(parent)
        if tip is None:
            return False
        # A branch that has only taken the parent's name does not have the commit.
        opened = self._watch.open(parent, tip)
        if all(commit.id != branch.fork.id for commit in opened.partition.commits(opened.fork)):
            return False
        followed = state.checkpoint.branches.get(parent)
        if followed is None or followed.id != opened.id:
            return True
        return state.checkpoint.offsets[parent].commit.version < branch.fork.version

    def _require_room(self, name: str) -> None:
        if len(self._context.checkpoint.branches) >= MAX_BRANCHES:
            raise Halt(
                Reason.LIMIT,
                f"One connector follows at most {MAX_BRANCHES:,} branches, so {address_of(name)} has to wait. "
                "Delete some, or narrow source.branches.",
            )

    def _announce(
        self, event: Literal["created", "deleted"], name: str, id: str, commit: Commit, complete: bool
    ) -> int:
        address = address_of(name)
        log.debug("The branch %s was %s.", address, event)
        details = {"branch": address.branch, "branch_id": id}
        return announce(self._context, event, name, commit_id=commit.id, complete=complete, **details)


def _has_a_merge(turn: Turn) -> bool:
    left = (turn.backlog or ())[turn.published :] if turn.stage is Stage.BRANCH else ()
    return any(commit.merged_parent_id for commit in left)
