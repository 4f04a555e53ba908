"""What `on_gap` makes of a gap. It reads nothing and changes nothing."""

from dataclasses import dataclass
from typing import Literal

from ...store.errors import Gap, NotServed, Replaced
from ...store.model import Commit
from ..state.checkpoint import Phase, ResyncReason, Stream
from ..state.phases import Trigger


@dataclass(frozen=True)
class GapPolicy:
    on_gap: Literal["stop", "resnapshot", "diff"]
    can_read_back: bool

    @property
    def goes_on(self) -> bool:
        """Whether the connector may go on after changes were lost, without being asked to."""
        return self.on_gap != "stop"

    @property
    def diffs(self) -> bool:
        """Whether a stream that lost changes gets only the rows that differ from its topic."""
        return self.on_gap == "diff" and self.can_read_back

    def must_halt(self, gap: Gap, *, resnapshot_asked: bool) -> bool:
        """A server that cannot give a commit's changes has lost nothing, since it can give whole tables."""
        return not (self.goes_on or resnapshot_asked or isinstance(gap, NotServed))

    def is_a_loss(self, stream: Stream, gap: Gap, *, resnapshot_asked: bool) -> bool:
        """Whether the gap costs the stream changes that it was still going to get."""
        if resnapshot_asked and not self.goes_on:
            return False
        return stream.phase is not Phase.STALE and not isinstance(gap, NotServed)

    def reason_to_resync(self, stream: Stream, gap: Gap, *, resnapshot_asked: bool) -> ResyncReason:
        if not self.is_a_loss(stream, gap, resnapshot_asked=resnapshot_asked):
            is_asked_for = resnapshot_asked and not self.goes_on
            return ResyncReason.RESNAPSHOT if is_asked_for else stream.reason or ResyncReason.BASELINE
        # A diff finds no difference in a renamed column, so a stream that needed a full snapshot still needs one.
        if self.on_gap == "diff" and stream.reason and stream.phase in (Phase.SNAPSHOT, Phase.RECONCILE):
            return stream.reason
        return ResyncReason.GAP

    def trigger_at_head(self, stream: Stream) -> Trigger:
        """For a stale stream, once its table can be read again."""
        if self.diffs and stream.selected and stream.reason is ResyncReason.GAP:
            return Trigger.HEAD_REACHED_TO_DIFF
        return Trigger.HEAD_REACHED

    def halt(self, what: str, gap: Gap, commit: Commit) -> Gap:
        cause = str(gap) if isinstance(gap, Replaced) else f"Cannot read {what} at commit {commit.id}. {gap}"
        advice = (
            "Set `on_gap: resnapshot` to publish all current rows again, or `on_gap: diff` to publish "
            "only those that differ from the topic. To do that just once, run `omnifeed resnapshot`."
            if self.can_read_back
            else "Set `on_gap: resnapshot` to go on from the current rows."
        )
        return Gap(f"{cause} {advice} The single changes in between cannot be recovered.")
