"""Finds the branch that a merge took its commit from, and publishes `merged` once that commit is published too.

A merge names only a commit. Its target never waits for its source: the record does, in the checkpoint.
"""

from collections.abc import Iterator
from contextlib import suppress

from ....store.address import address_of, is_branch
from ....store.errors import Halt, UsageError
from ....store.model import Commit, Tip
from ...state.branches import REMEMBERED_COMMITS, Merge
from ...state.updates.branches import BranchMerged, ChangesMissed, MergeDeferred, MergeReleased
from ...turns.branch_watch import BranchWatch, is_tip_of
from ..context import Context
from .records import announce

_CLOCK_SKEW = 60_000_000  # In microseconds, between the writers of two branches.


class Merges:
    def __init__(self, context: Context, watch: BranchWatch) -> None:
        self._context, self._watch = context, watch
        self._looked_for: object = None  # The backlog for whose merges every branch has been looked at.

    def note(self, target: str, commit: Commit) -> None:
        """`commit` is a merge that `target` has just been published past."""
        checkpoint = self._context.checkpoint
        if not is_branch(target) and commit.created_at <= checkpoint.replay_until:
            return  # A reset is repeating it.
        if source := self._published_source(target, commit):
            branch = checkpoint.branches[source]
            self._publish(Merge(source, branch.id, target, commit, 0), complete=branch.complete)
        elif merge := self._unpublished_source(target, commit):
            self._context.apply(MergeDeferred(merge))
            self.release_reached(merge.source)
        elif self._is_from_trunk(target, commit):
            source = checkpoint.source
            self._announce(target, commit, source.branch, source.witness, complete=True)
        else:
            self._doubt_the_deleted(target)
            self._announce(target, commit, None, None, complete=False)

    def release_reached(self, name: str) -> None:
        """Publishes the merges whose commits this branch has now been published up to."""
        checkpoint = self._context.checkpoint
        branch = checkpoint.branches.get(name)
        for merge in self._waiting_for(name):
            if (
                branch
                and branch.id == merge.branch_id
                and checkpoint.offsets[name].commit.version >= merge.version
            ):
                self._release(merge, complete=branch.complete)

    def release_all(self, name: str) -> None:
        """The followed branch of this name has ended."""
        for merge in self._waiting_for(name):
            if merge.branch_id == self._context.checkpoint.branches[name].id:
                self._context.apply(ChangesMissed(name))
                self._release(merge, complete=False)

    def release_orphans(self, name: str, tip: Tip | None) -> None:
        """Publishes the merges from a branch that went before it was followed."""
        for merge in self._waiting_for(name):
            if not is_tip_of(tip, merge.branch_id):
                self._release(merge, complete=False)

    def _waiting_for(self, name: str) -> list[Merge]:
        return [merge for merge in self._context.checkpoint.merges if merge.source == name]

    def _published_source(self, target: str, commit: Commit) -> str | None:
        branches = self._context.checkpoint.branches.items()
        found = (name for name, branch in branches if commit.merged_parent_id in branch.recent)
        return next((name for name in found if _are_siblings(name, target)), None)

    def _unpublished_source(self, target: str, commit: Commit) -> Merge | None:
        backlog = self._context.state.turns[target].backlog
        if backlog is None or backlog is not self._looked_for:
            self._watch.look_at_all(address_of(target).trunk.name)
            self._watch.forget_own_commits()
            self._looked_for = backlog
        for name in self._candidates(target, commit):
            with suppress(Halt, UsageError):  # Its own turn reports that.
                id, versions = self._watch.own_commits(name) or (None, {})
                if version := versions.get(commit.merged_parent_id or ""):
                    return Merge(name, id, target, commit, version)
        return None

    def _candidates(self, target: str, commit: Commit) -> Iterator[str]:
        """The branches with commits that the checkpoint does not know: they are behind, or have gone on far since."""
        state = self._context.state
        names = {*self._watch.unsettled, *state.turns, *state.held}
        for name, branch in state.checkpoint.branches.items():
            has_forgotten_some = len(branch.recent) == REMEMBERED_COMMITS
            if (
                has_forgotten_some
                and state.checkpoint.offsets[name].commit.created_at > commit.created_at - _CLOCK_SKEW
            ):
                names.add(name)
        return (name for name in sorted(names) if _are_siblings(name, target))

    def _is_from_trunk(self, target: str, commit: Commit) -> bool:
        trunk = self._context.listed.get(address_of(target).trunk.name) if is_branch(target) else None
        return trunk is not None and any(each.id == commit.merged_parent_id for each in trunk.commits())

    def _doubt_the_deleted(self, target: str) -> None:
        """The commit may be one that a followed branch got just before it was deleted, unless that was merged already."""
        state = self._context.state
        for name in sorted({*self._watch.unsettled, *state.turns}):
            branch = state.checkpoint.branches.get(name)
            if not (branch and _are_siblings(name, target)):
                continue
            with suppress(Halt):
                is_gone = not is_tip_of(self._watch.tip(name), branch.id)
                if is_gone and branch.merged != state.checkpoint.offsets[name].commit.id:
                    self._context.apply(ChangesMissed(name))

    def _release(self, merge: Merge, *, complete: bool) -> None:
        self._context.apply(MergeReleased(merge))
        self._publish(merge, complete=complete)

    def _publish(self, merge: Merge, *, complete: bool) -> None:
        branch = self._context.checkpoint.branches.get(merge.source)
        if branch and branch.id == merge.branch_id:
            self._context.apply(BranchMerged(merge.source, merge.commit.merged_parent_id))
        self._announce(
            merge.target, merge.commit, address_of(merge.source).branch, merge.branch_id, complete=complete
        )

    def _announce(
        self, target: str, commit: Commit, branch: str | None, id: str | None, *, complete: bool
    ) -> None:
        into = address_of(target).branch or self._context.checkpoint.source.branch
        announce(
            self._context,
            "merged",
            target,
            branch=branch,
            branch_id=id,
            commit_id=commit.id,
            complete=complete,
            into=into,
            merged_parent_id=commit.merged_parent_id,
        )


def _are_siblings(name: str, target: str) -> bool:
    """Whether `name` is a branch that can be merged into `target`."""
    return name != target and is_branch(name) and address_of(name).trunk == address_of(target).trunk
