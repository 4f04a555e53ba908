"""A stream's state machine: the triggers, and the phase that each leads to. No other code sets a phase."""

from dataclasses import replace
from enum import Enum, auto

from .checkpoint import Phase, ResyncReason, Stream

LIVE, SNAPSHOT, RECONCILE, REPAIR, STALE = Phase

#: The phases that have work to do at the partition's offset, before its next commit.
PENDING = (RECONCILE, REPAIR, SNAPSHOT)


class Trigger(Enum):
    ROWS_OUTDATED = auto()  # The topic is new, or its rows have other columns than the stream now has.
    KEYS_OUTDATED = auto()  # The topic may hold keys that the table does not.
    DIFF_IMPOSSIBLE = auto()  # A version is gone, or a commit changed the key.
    RESNAPSHOT_ASKED = auto()
    SOME_ROWS_ASKED = auto()  # By `resnapshot --where`. They go out while the stream stays live.
    REPAIR_ASKED = auto()
    HEAD_REACHED = auto()
    HEAD_REACHED_TO_DIFF = auto()  # The same after a gap, under `on_gap: diff`.
    KEYS_DELETED = auto()
    TRUNCATED = auto()  # The sink keeps no records to compare, so its consumer is told to drop every row.
    ROWS_PUBLISHED = auto()
    CANCELLED = auto()  # The stream is no longer selected, or a reset moved past its pending work.


# None leaves the stream as it is.
# fmt: off
TRANSITIONS: dict[Trigger, tuple[Phase | None, ...]] = {
    # From:                    LIVE       SNAPSHOT   RECONCILE  REPAIR     STALE
    Trigger.ROWS_OUTDATED:    (SNAPSHOT,  SNAPSHOT,  RECONCILE, RECONCILE, None),
    Trigger.KEYS_OUTDATED:    (RECONCILE, RECONCILE, RECONCILE, RECONCILE, None),
    Trigger.DIFF_IMPOSSIBLE:  (STALE,     STALE,     STALE,     STALE,     STALE),
    Trigger.RESNAPSHOT_ASKED: (RECONCILE, None,      None,      None,      None),
    Trigger.SOME_ROWS_ASKED:  (None,      None,      None,      None,      None),
    Trigger.REPAIR_ASKED:     (REPAIR,    None,      None,      None,      None),
    Trigger.HEAD_REACHED:     (None,      None,      None,      None,      RECONCILE),
    Trigger.HEAD_REACHED_TO_DIFF: (None,  None,      None,      None,      REPAIR),
    Trigger.KEYS_DELETED:     (None,      None,      SNAPSHOT,  None,      None),
    Trigger.TRUNCATED:        (None,      None,      SNAPSHOT,  SNAPSHOT,  None),
    Trigger.ROWS_PUBLISHED:   (None,      LIVE,      None,      LIVE,      None),
    Trigger.CANCELLED:        (LIVE,      LIVE,      LIVE,      LIVE,      LIVE),
}
# fmt: on


def transition(stream: Stream, trigger: Trigger, reason: ResyncReason | None = None) -> Stream:
    """The stream in its next phase, which starts from the first key. Without a new `reason` it keeps its own."""
    phase = dict(zip(Phase, TRANSITIONS[trigger], strict=True))[stream.phase]
    if phase is None:
        return stream
    if stream.incremental and trigger is Trigger.CANCELLED:
        stream = replace(stream, incremental=None)
    if stream.incremental and phase in (SNAPSHOT, RECONCILE):  # Reconciling does all that it had left to do.
        stream, phase = replace(stream, incremental=None), RECONCILE
    if phase is LIVE:
        return replace(stream, phase=LIVE, reason=None, stale_since=None, resume_key=None, progress=None)
    progress = stream.progress if phase in PENDING else None
    progress = progress and replace(progress, published=0, resumed_at=0, shards=None)
    return replace(stream, phase=phase, reason=reason or stream.reason, resume_key=None, progress=progress)


def retired(stream: Stream) -> Stream:
    """A dropped stream once all its keys are deleted. Only its topic and its evidence are remembered."""
    return replace(
        stream,
        selected=False,
        columns=None,
        former_columns=None,
        rules=stream.rules if stream.evidence else {},  # The table may only have been renamed.
        partial=stream.incremental is not None and stream.incremental.deletes,  # Then some keys are left.
        filters=(),
        former_filters=(),
        partitioning=None,
        incremental=None,
    )
