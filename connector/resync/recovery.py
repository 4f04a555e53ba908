"""What happens at a gap: a version that a stream needs has been removed, or its table replaced.

1. The store has already tried to prove what changed from the versions that survive (`store/lance/stand_in.py`).
2. If the checkpoint's own version survives and `policy` allows going on, the commit is one net diff from there.
3. `unchanged` compares the topic with the first version that can be read. If they are equal, nothing was lost. Nor was
   it if they differ by that one commit (`next_version`). The stream is then repaired inside the commit's transaction.
4. Otherwise `policy` halts, or the stream becomes stale. A stale stream skips the commits that it cannot read.
5. `reach_survivor` or `reach_head` has it reconciled, and `corrections` and a snapshot bring its topic up to date.

Step 3 is a scan like any other. So where partitions take turns it raises `NotReady`, and the caller's task is planned
again. The caller must not have changed the checkpoint by then.
"""

import logging
from collections.abc import Collection
from dataclasses import replace

from ...store.errors import Gap
from ...store.model import Commit, Partition, Snapshot
from ..publishing.sequencer import Sequencer
from ..state.checkpoint import Phase, ResyncReason, Stream
from ..state.phases import Trigger, transition
from ..state.updates.streams import FoundUnchanged, StreamDescribed, Triggered
from ..state.updates.turns import RequestsMetByGap
from ..telemetry.metrics import Metrics
from .next_version import ComparedChanges
from .policy import GapPolicy, GapRemedy, Surviving
from .unchanged import UnchangedFinder

log = logging.getLogger("omnifeed")


class Recovery:
    def __init__(
        self, sequencer: Sequencer, policy: GapPolicy, finder: UnchangedFinder | None, metrics: Metrics
    ) -> None:
        """There is no `finder` for a sink that cannot be read back."""
        self._sequencer, self.policy, self._finder, self._metrics = sequencer, policy, finder, metrics
        # By stream, the version at which the backlog ended when it last went on from a survivor.
        self._chasing: dict[str, int] = {}

    def takes_net_diff(self, name: str, partition: Partition, before: Snapshot, after: Snapshot) -> bool:
        """Whether to publish the difference between the two as one commit, although those between them are gone."""
        if not before.pins or not partition.can_compare_any_commits():
            return False
        if partition.gap_in([*before.pins.values(), *after.pins.values()]):
            return False
        checkpoint = self._sequencer.checkpoint
        if checkpoint.offsets[name].open_commit:  # It was allowed when it began.
            return True
        streams = checkpoint.streams_in(name).values()
        return {self.policy.remedy(each, Surviving.OWN_VERSION) for each in streams} == {GapRemedy.NET_DIFF}

    def report_net_diff(self, ids: Collection[str], before: Commit, after: Commit) -> None:
        for id in ids:
            name = self._sequencer.streams[id].name
            self._metrics.gap(name, "diff")
            log.warning(
                "A cleanup removed the versions of %s between %s and %s, so their net change is published as one commit.",
                *(name, before.id, after.id),
            )

    # Was anything lost?

    def unreadable_streams(
        self, partition: Partition, ids: Collection[str], before: Snapshot, after: Snapshot
    ) -> dict[str, Gap]:
        """Those of these streams that cannot be read across a commit, and whose topics do not show them unchanged."""
        lost: dict[str, Gap] = {}
        for id in ids:
            if not self._needs_both_versions(id):
                continue
            inputs = self._sequencer.streams[id].inputs(id)
            gap = partition.gap_in(side.pins.get(type) for type in inputs for side in (after, before))
            if gap and not self.is_unchanged(id, after.commit, gap):
                lost[id] = gap
        return lost

    def _needs_both_versions(self, id: str) -> bool:
        stream, state = self._sequencer.streams[id], self._sequencer.state
        open = state.checkpoint.transaction(stream.partition)
        if open and (id in open.done or stream.is_diffing):
            return False
        return id not in state.unchanged

    def is_unchanged(self, id: str, commit: Commit, gap: Gap) -> bool:
        """Whether the stream needs no event for `commit`. The state then says up to which commit it needs none."""
        stream, finder = self._sequencer.streams[id], self._finder
        if finder is None:
            return False
        # The topic has whatever part of the commit was published, so a comparison finds just the rest.
        whole = replace(stream, resume_key=None)
        surviving = (
            Surviving.NEXT_VERSION if finder.is_next_version(id, stream, commit) else Surviving.NEITHER
        )
        is_next = self.policy.remedy(whole, surviving) is GapRemedy.NEXT_VERSION
        streams = {id: whole if is_next else stream}
        until = finder.first_equal(stream.partition, streams, commit, gap, is_next=is_next)
        if until:
            self._sequencer.apply(FoundUnchanged(id, until))
            self._report_unchanged([stream], until)
        return bool(until)

    def unchanged_until(self, partition: str, commit: Commit, gap: Gap) -> Commit | None:
        """For a partition that lost whole commits: the first from `commit` on that survives, if no stream has changed."""
        if self._finder is None:
            return None
        streams = self._sequencer.checkpoint.streams_in(partition)
        selected = {id: stream for id, stream in streams.items() if stream.selected}
        known = [id for id, stream in streams.items() if not stream.dropped]
        until = self._finder.first_equal(partition, selected, commit, gap, known_types=known)
        if until:
            self._report_unchanged(selected.values(), until)
        return until

    def _report_unchanged(self, streams: Collection[Stream], commit: Commit) -> None:
        for stream in streams:
            self._metrics.gap(stream.name, "unchanged")
            log.warning(
                "A cleanup removed versions of %s that were not yet published. Its topic equals its table at commit %s, so "
                "the connector goes on from there. Changes in between that cancelled out, if there were any, are lost.",
                stream.name,
                commit.id,
            )

    def compare_or_lose(self, id: str, gap: Gap, commit: Commit) -> None:
        """For a stream that is not `is_unchanged` in the open commit. Its comparison may be that commit's changes."""
        stream = self._sequencer.streams[id]
        is_proven = self._finder is not None and self._finder.differs_by(id, commit)
        if not is_proven or stream.phase is not Phase.LIVE or stream.former_columns is not None:
            self.lose(id, gap, commit)
            return
        log.info(
            "A cleanup removed the version of %s before commit %s. Its topic takes that version's place, so nothing is lost.",
            *(stream.name, commit.id),
        )
        self._sequencer.apply(Triggered(id, Trigger.REPAIR_ASKED, ResyncReason.GAP))

    def take_changes(self, id: str, commit: Commit) -> ComparedChanges | None:
        """The changes that `compare_or_lose` went by, unless a restart has come between."""
        return self._finder.take_changes(id, commit) if self._finder else None

    # Halt, or go on without it.

    def lose(self, id: str, gap: Gap, commit: Commit) -> None:
        """Applies `on_gap` to a stream that cannot be read at `commit`."""
        self._sequencer.apply(StreamDescribed(id, self.lost(self._sequencer.streams[id], gap, commit)))

    def lost(self, stream: Stream, gap: Gap, commit: Commit) -> Stream:
        """The stream as a stale one. Raises `Gap` if the policy does not allow that."""
        requests = self._resnapshots_of(stream)
        is_asked = bool(requests) or stream.reason is ResyncReason.RESNAPSHOT
        reason = self.policy.reason_to_resync(stream, gap, resnapshot_asked=is_asked)
        if self.policy.is_a_loss(stream, gap, resnapshot_asked=is_asked):
            # One that is not selected is a view's input, for which nobody can ask.
            is_excused = not stream.selected and self._is_resnapshot_asked(stream.partition)
            if self.policy.must_halt(gap, resnapshot_asked=is_excused):
                raise self.policy.halt(stream.name, gap, commit) from gap
            log.warning(
                "%s will be %s, since its changes at commit %s cannot be read. %s",
                stream.name,
                self.policy.resync_in_words(replace(stream, reason=reason)),
                commit.id,
                gap,
            )
        elif not self.policy.goes_on:
            self._sequencer.apply(RequestsMetByGap(requests))
        offset = self._sequencer.checkpoint.offsets.get(stream.partition)
        since = stream.stale_since or (offset.commit.id if offset else None)
        return replace(transition(stream, Trigger.DIFF_IMPOSSIBLE, reason), stale_since=since)

    def require_allowed(self, partition: str, what: str, gap: Gap, commit: Commit) -> None:
        """For a gap in a whole partition. Raises `Gap` if the policy does not allow going on."""
        if self.policy.must_halt(gap, resnapshot_asked=self._is_resnapshot_asked(partition)):
            raise self.policy.halt(what, gap, commit) from gap

    def _is_resnapshot_asked(self, partition: str) -> bool:
        streams = self._sequencer.checkpoint.streams_in(partition).values()
        return any(
            stream.reason is ResyncReason.RESNAPSHOT or self._resnapshots_of(stream) for stream in streams
        )

    def _resnapshots_of(self, stream: Stream) -> list[tuple[str, str]]:
        """The requests for a resnapshot that name this stream, each with the stream's id."""
        state = self._sequencer.state
        asked = [
            (r.id, id) for r in state.requests if r.trigger is Trigger.RESNAPSHOT_ASKED for id in r.streams
        ]
        streams = state.checkpoint.streams
        return [met for met in asked if met[1] in streams and _is_same_stream(streams[met[1]], stream)]

    # Where it can be read again.

    def goes_on_from_survivor(self, id: str, commit: Commit) -> bool:
        """Whether a stale stream may be reconciled at this commit, without waiting for the head."""
        is_outrun = commit.version <= self._chasing.get(id, -1)
        return self.policy.goes_on_from_survivor(self._sequencer.streams[id], is_outrun=is_outrun)

    def reach_survivor(self, partition: str, ids: Collection[str]) -> None:
        """Has these stale streams reconciled or compared at the offset."""
        backlog = self._sequencer.state.turns[partition].backlog or ()
        self._chasing |= {id: last.version for id in ids for last in backlog[-1:]}
        self._reconcile(ids)

    def reach_head(self, partition: str) -> Collection[str]:
        """Has the partition's stale streams reconciled or compared, and returns their ids."""
        stale = self._sequencer.checkpoint.streams_in(partition, Phase.STALE)
        for id in stale:
            self._chasing.pop(id, None)
        self._reconcile(stale)
        return stale.keys()

    def _reconcile(self, ids: Collection[str]) -> None:
        for id in ids:
            stream = self._sequencer.streams[id]
            if stream.selected and stream.reason is ResyncReason.GAP:
                self._metrics.gap(stream.name, "diff" if self.policy.diffs else "resnapshot")
            self._sequencer.apply(Triggered(id, self.policy.trigger_at_head(stream)))


def _is_same_stream(one: Stream, other: Stream) -> bool:
    return one.topic is not None and (one.topic, one.key_prefix) == (other.topic, other.key_prefix)
