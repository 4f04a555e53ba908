"""Which remedy a gap gets, and what `on_gap` makes of it. It reads nothing and changes nothing.

| What survives                 | Remedy           | Lost                            |
|-------------------------------|------------------|---------------------------------|
| The very next version         | `NEXT_VERSION`   | Nothing, so `on_gap` has no say |
| The checkpoint's own version  | `NET_DIFF`       | The steps between               |
| Neither                       | `FIRST_SURVIVOR` | The steps between               |
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from ...store.errors import Gap, NotServed, Replaced
from ...store.model import Commit
from ...store.remedies import GoOnAfterGap
from ..state.checkpoint import Phase, Property, Redaction, ResyncReason, Stream
from ..state.phases import Trigger

# A hash is cut to fit its column's type. In these types, two values too often have the same one.
_NARROW = re.compile(r"bool|int8|int16|float16|date|time\(|decimal")


class Surviving(Enum):
    """Which side of the next step can still be read."""

    NEXT_VERSION = auto()  # The commit that directly follows the checkpoint's, but not the checkpoint's own.
    OWN_VERSION = auto()  # The checkpoint's and a later one, but not those between.
    NEITHER = auto()


class GapRemedy(Enum):
    NEXT_VERSION = auto()  # Compare the topic with it, and publish the result as that commit.
    NET_DIFF = auto()  # Diff the checkpoint's version with the next that survives.
    FIRST_SURVIVOR = (
        auto()
    )  # Reconcile at the first version that can be read, and follow the commits after it.
    HALT = auto()


def topic_can_tell(stream: Stream) -> bool:
    """Whether every change to the table would have made it differ from the topic."""
    if stream.incremental:  # The topic is being filled again.
        return False
    is_complete = stream.phase is Phase.LIVE and not stream.partial and stream.resume_key is None
    return is_complete and stream.columns is not None and not any(map(_hides_changes, stream.columns))


def _hides_changes(column: Property) -> bool:
    redactions = column.redactions.values()
    if Redaction.MASK in redactions:
        return True
    return Redaction.HASH in redactions and bool(_NARROW.search(column.type))


@dataclass(frozen=True)
class GapPolicy:
    on_gap: Literal["stop", "resnapshot", "diff"]
    can_read_back: bool
    #: A net diff would not undo a change that the consumer has from after the checkpoint, and that the gap took back.
    consumer_may_be_ahead: bool = False

    @property
    def goes_on(self) -> bool:
        """Whether the connector may go on after changes were lost, without being asked to."""
        return self.on_gap != "stop"

    @property
    def diffs(self) -> bool:
        """Whether a stream that lost changes gets only the rows that differ from its topic."""
        return self.on_gap == "diff" and self.can_read_back

    def remedy(self, stream: Stream, surviving: Surviving) -> GapRemedy:
        """The cheapest that is exact. `NEXT_VERSION` still needs the proof in `next_version`."""
        if surviving is Surviving.NEXT_VERSION and self.can_read_back and topic_can_tell(stream):
            return GapRemedy.NEXT_VERSION
        if not self.goes_on:
            return GapRemedy.HALT
        if surviving is Surviving.OWN_VERSION and not self.consumer_may_be_ahead:
            return GapRemedy.NET_DIFF
        return GapRemedy.FIRST_SURVIVOR

    def goes_on_from_survivor(self, stream: Stream, *, is_outrun: bool) -> bool:
        """For a stale stream. The first survivor is the next to be removed, so one that cleanups outrun goes to the head."""
        is_allowed = self.remedy(stream, Surviving.NEITHER) is GapRemedy.FIRST_SURVIVOR
        return is_allowed and stream.reason is ResyncReason.GAP and not is_outrun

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

    def resync_in_words(self, stream: Stream) -> str:
        """What will be done to a stale stream, for the log."""
        if self.trigger_at_head(stream) is Trigger.HEAD_REACHED_TO_DIFF:
            return "compared with its topic"
        return "reconciled" if self.can_read_back else "read again"

    def halt(self, what: str, gap: Gap, commit: Commit) -> Gap:
        where = "" if isinstance(gap, Replaced) else f"Cannot read {what} at commit {commit.id}. "
        return Gap(f"{where}{gap.statement}", GoOnAfterGap(self.can_read_back))
