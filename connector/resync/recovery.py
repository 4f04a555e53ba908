"""What happens at a gap: a version that a stream needs has been removed, or its table replaced.

1. The store has already tried to prove what changed from the versions that survive (`store/lance/stand_in.py`).
2. `unchanged` compares the topic with the first version that can be read. If they are equal, nothing was lost.
3. Otherwise `policy` halts, or the stream becomes stale. A stale stream skips the commits up to the head.
4. At the head, `reach_head` has it reconciled, and `corrections` and a snapshot bring its topic up to date.

Step 2 is a scan like any other. So where partitions take turns it raises `NotReady`, and the caller's task is planned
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
from .policy import GapPolicy
from .unchanged import UnchangedFinder

log = logging.getLogger("omnifeed")


class Recovery:
    def __init__(
        self, sequencer: Sequencer, policy: GapPolicy, finder: UnchangedFinder | None, metrics: Metrics
    ) -> None:
        """There is no `finder` for a sink that cannot be read back."""
        self._sequencer, self.policy, self._finder, self._metrics = sequencer, policy, finder, metrics

    # Was anything lost?

    def unreadable_streams(
        self, partition: Partition, ids: Collection[str], before: Snapshot, after: Snapshot
    ) -> dict[str, Gap]:
        """Those of these streams that cannot be read across a commit, and whose topics do not show them unchanged."""
        lost: dict[str, Gap] = {}
        for id in ids:
            if id in self._sequencer.state.unchanged:
                continue
            inputs = self._sequencer.streams[id].inputs(id)
            gap = partition.gap_in(side.pins.get(type) for type in inputs for side in (after, before))
            if gap and not self.is_unchanged(id, after.commit, gap):
                lost[id] = gap
        return lost

    def is_unchanged(self, id: str, commit: Commit, gap: Gap) -> bool:
        """Whether the stream needs no event for `commit`. The state then says up to which commit it needs none."""
        stream = self._sequencer.streams[id]
        until = self._finder and self._finder.first_equal(stream.partition, {id: stream}, commit, gap)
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
        until = self._finder.first_equal(partition, selected, commit, gap, known_types=streams.keys())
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

    # Halt, or go on without it.

    def lose(self, id: str, gap: Gap, commit: Commit) -> None:
        """Applies `on_gap` to a stream that cannot be read at `commit`."""
        self._sequencer.apply(StreamDescribed(id, self.lost(self._sequencer.streams[id], gap, commit)))

    def lost(self, stream: Stream, gap: Gap, commit: Commit) -> Stream:
        """The stream as a stale one. Raises `Gap` if the policy does not allow that."""
        requests = self._resnapshots_of(stream)
        is_asked = bool(requests) or stream.reason is ResyncReason.RESNAPSHOT
        if self.policy.is_a_loss(stream, gap, resnapshot_asked=is_asked):
            # One that is not selected is a view's input, for which nobody can ask.
            is_excused = not stream.selected and self._is_resnapshot_asked(stream.partition)
            if self.policy.must_halt(gap, resnapshot_asked=is_excused):
                raise self.policy.halt(stream.name, gap, commit) from gap
            remedy = "reconciled" if self.policy.can_read_back else "read again"
            log.warning(
                "%s will be %s at the head, since commit %s is unreadable. %s",
                stream.name,
                remedy,
                commit.id,
                gap,
            )
        elif not self.policy.goes_on:
            self._sequencer.apply(RequestsMetByGap(requests))
        reason = self.policy.reason_to_resync(stream, gap, resnapshot_asked=is_asked)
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
        return [
            met
            for met in asked
            if stream.topic and met[1] in streams and streams[met[1]].topic == stream.topic
        ]

    # At the head.

    def reach_head(self, partition: str) -> Collection[str]:
        """Has the partition's stale streams reconciled or compared, and returns their ids."""
        stale = self._sequencer.checkpoint.streams_in(partition, Phase.STALE)
        for id, stream in stale.items():
            if stream.selected and stream.reason is ResyncReason.GAP:
                self._metrics.gap(stream.name, "diff" if self.policy.diffs else "resnapshot")
            self._sequencer.apply(Triggered(id, self.policy.trigger_at_head(stream)))
        return stale.keys()
