"""Publishes a branch's commits. A stream is made when a commit first changes its type, from the trunk's.

A cleanup is no halt here, since a log cannot be reconciled. A commit that cannot be read is put off, so that a later
one brings the net change. If the version before it is gone, its changes are left out. Either way the branch is marked.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from ....feed.snapshots import changed_types
from ....store.address import address_of, scoped_id, unscoped_id
from ....store.errors import Gap
from ....store.model import Commit, Partition, Snapshot
from ...catalog.evolution import Occasion
from ...catalog.inheritance import inherited, with_new_rules
from ...state.checkpoint import Phase, Stream
from ...state.phases import Trigger
from ...state.updates.branches import ChangesMissed, CommitPutOff
from ...state.updates.offsets import SettingsApplied
from ...state.updates.streams import StreamDescribed, Triggered
from ...state.updates.transactions import CommitFinished, StreamDone, TransactionBegan
from ...state.updates.turns import ReadAbandoned, StreamsFoundDue
from ..context import Context
from ..planner import in_order

log = logging.getLogger("omnifeed")


def is_readable(partition: Partition, before: Commit, after: Commit) -> bool:
    """Whether `after` directly follows, and its changes can be read, as far as that shows without reading them."""
    try:
        old, new = partition.snapshot(before), partition.snapshot(after)
    except Gap:
        return False
    ids = [type.id for type in changed_types(old, new)]
    return after.parent_id == before.id and not (
        _unreadable(partition, old, ids) or _unreadable(partition, new, ids)
    )


class BranchChanges:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: By partition, the streams that have their columns at its offset, under this process's settings.
        self._current: dict[str, set[str]] = {}

    def take_settings(self, name: str) -> None:
        """Each stream takes them before its next change."""
        self._current.pop(name, None)
        self._context.apply(SettingsApplied(name))

    def inherit_evidence(self, name: str, parent_branch: str) -> None:
        """A plain table's evidence is taken at once, since the parent's keeps only its latest files."""
        checkpoint, trunk = self._context.checkpoint, address_of(name).trunk
        parents = checkpoint.streams_in(trunk.on_branch(parent_branch).name) or checkpoint.streams_in(
            trunk.name
        )
        for id, parent in parents.items():
            if parent.evidence:
                self._context.apply(
                    StreamDescribed(scoped_id(name, unscoped_id(id)), inherited(parent, name))
                )

    def forget(self, name: str) -> None:
        context = self._context
        self._current.pop(name, None)
        context.schemas.paths.forget(name)
        context.scanner.forget(name)
        for id in context.checkpoint.streams_in(name):
            context.describer.forget(id)

    def begin(self, name: str, commit: Commit, is_gone: Callable[[], bool]) -> None:
        """It raises the `Gap` if the branch `is_gone`, and was not merely cleaned up."""
        context = self._context
        partition, offset = context.partitions[name], context.checkpoint.offsets[name]
        try:
            before, after = context.scanner.snapshots(partition, offset.commit, commit)
            if offset.transaction:
                self._resume(name, before, after)
            else:
                self._open(name, before, after, is_gone)
        except Gap as gap:
            if is_gone():
                raise
            self._miss(name, commit, gap)
            if self._can_put_off(name) and _has_snapshot(partition, offset.commit):
                context.apply(CommitPutOff(name))
            else:
                self._finish(name, commit)
            self._current.pop(name, None)

    def abandon_read(self, name: str, id: str, is_gone: Callable[[], bool]) -> None:
        context = self._context
        gap, commit = context.state.turns[name].gap, context.checkpoint.offsets[name].open_commit
        assert gap and commit
        if is_gone():
            raise gap
        self._miss(name, commit, gap)
        context.apply(StreamDone(id), ReadAbandoned(name))

    def end(self, name: str) -> None:
        commit = self._context.checkpoint.offsets[name].open_commit
        assert commit
        self._finish(name, commit)

    def _open(self, name: str, before: Snapshot, after: Snapshot, is_gone: Callable[[], bool]) -> None:
        context, commit, partition = self._context, after.commit, self._context.partitions[name]
        changed = {type.id for type in changed_types(before, after)}
        needed = self._needed(name, changed)
        lost_before, lost_after = (
            _unreadable(partition, before, needed),
            _unreadable(partition, after, needed),
        )
        lost = lost_before | lost_after
        if lost and is_gone():
            raise Gap("The branch has been deleted.")
        if lost or commit.parent_id != before.commit.id:
            self._miss(name, commit, Gap("A cleanup removed a version that it needs."))
        if lost_after - lost_before and self._can_put_off(name):
            context.apply(CommitPutOff(name))
            return
        readable = needed - lost
        self._describe(name, before, readable)
        context.schemas.track(name, partition, after, sorted(readable & changed), Occasion.COMMIT)
        self._current[name] = (self._current[name] - changed - lost) | readable
        context.apply(self._transaction(name, commit))
        affected = self._affected(name, changed)
        # They are marked as done, so that no later process reads them with columns that were not tracked.
        left_out = [id for id in affected if not readable.issuperset(context.streams[id].inputs(id))]
        context.apply(
            *map(StreamDone, left_out), StreamsFoundDue(name, in_order(context.checkpoint, affected))
        )

    def _resume(self, name: str, before: Snapshot, after: Snapshot) -> None:
        context, types = self._context, before.pins.keys() | after.pins.keys()
        streams, open = context.checkpoint.streams_in(name), context.checkpoint.transaction(name)
        if not any(id in types for id in streams) and streams:
            raise Gap("It was begun through another route to the graph, which has other type ids.")
        if name not in context.state.configured:
            self._take_new_rules(name, before, after)
        affected = self._affected(name, {type.id for type in changed_types(before, after)})
        context.apply(
            StreamsFoundDue(name, in_order(context.checkpoint, affected), bool(open and open.counts))
        )

    def _take_new_rules(self, name: str, before: Snapshot, after: Snapshot) -> None:
        """For the rest of a commit that an earlier process began."""
        context = self._context
        for id, stream in context.checkpoint.streams_in(name).items():
            if trunk := self._on_trunk(name, id):
                context.apply(StreamDescribed(id, with_new_rules(stream, trunk)))
        context.schemas.resume_commit(name, context.partitions[name], before, after)

    def _needed(self, name: str, changed: set[str]) -> set[str]:
        """The types that must be read for a commit that changes these."""
        paths = self._context.schemas.paths.of(name).values()
        inputs = {id for path in paths for id in path.types}
        published = {
            id
            for id in changed
            if (trunk := self._on_trunk(name, id)) is None or trunk.selected or trunk.dropped
        }
        return published if inputs.isdisjoint(changed) and not published else published | inputs

    def _describe(self, name: str, snapshot: Snapshot, ids: Collection[str]) -> None:
        """Gives these types their streams as of the offset, where they do not have them."""
        context = self._context
        outdated = sorted((ids & snapshot.pins.keys()) - self._current.setdefault(name, set()))
        for id in outdated:
            if trunk := self._on_trunk(name, id):
                own = context.streams.get(id) or inherited(trunk, name)
                context.apply(StreamDescribed(id, with_new_rules(replace(own, former_columns=None), trunk)))
        if outdated:
            context.schemas.track(name, context.partitions[name], snapshot, outdated, Occasion.SETTINGS)

    def _on_trunk(self, name: str, id: str) -> Stream | None:
        return self._context.streams.get(scoped_id(address_of(name).trunk.name, unscoped_id(id)))

    def _affected(self, name: str, changed: set[str]) -> list[str]:
        streams = self._context.checkpoint.streams_in(name)
        live = (id for id, stream in streams.items() if stream.selected and stream.phase is Phase.LIVE)
        return [id for id in live if not changed.isdisjoint(streams[id].inputs(id))]

    def _transaction(self, name: str, commit: Commit) -> TransactionBegan:
        """It takes no serial number, since the ids on the trunk's topics must not depend on the branches."""
        partition, branch = self._context.partitions[name], self._context.checkpoint.branches[name]
        made_up = f"{partition.name}@{address_of(name).branch}:{commit.id}:{branch.seq}"
        return TransactionBegan(name, commit, partition.transaction_id(commit) or made_up, made_up=False)

    def _can_put_off(self, name: str) -> bool:
        context = self._context
        has_more = context.state.turns[name].commits_left > 1
        is_begun = context.checkpoint.transaction(name) is not None
        return has_more and not is_begun and context.partitions[name].can_compare_any_commits()

    def _finish(self, name: str, commit: Commit) -> None:
        context = self._context
        for id, stream in context.checkpoint.streams_in(name).items():
            if stream.phase is not Phase.LIVE:  # Its topic would be reconciled, if it were no log.
                self._miss(name, commit, Gap(f"It changes the key or the filtered columns of {stream.name}."))
                context.apply(Triggered(id, Trigger.CANCELLED))
            elif stream.resume_key is not None:
                context.apply(StreamDone(id))
        context.sequencer.end_transaction(name, commits=1)
        context.apply(CommitFinished(name, commit))

    def _miss(self, name: str, commit: Commit, gap: Gap) -> None:
        if self._context.checkpoint.branches[name].complete:
            message = "Commit %s of the branch %s cannot be published in full, so its records say `complete: false`. %s"
            log.warning(message, commit.id, address_of(name), gap.statement)
        self._context.apply(ChangesMissed(name))


def _unreadable(partition: Partition, snapshot: Snapshot, ids: Iterable[str]) -> set[str]:
    return {id for id in ids if partition.gap_in([snapshot.pins.get(id)])}


def _has_snapshot(partition: Partition, commit: Commit) -> bool:
    try:
        partition.snapshot(commit)
    except Gap:
        return False
    return True
