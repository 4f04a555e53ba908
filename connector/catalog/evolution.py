"""What a change of a stream's schema or selection means for its topic, under `on_schema_change`."""

import logging
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...store.columns import match_columns
from ...store.errors import Halt, Reason
from ...store.model import Commit, Kind
from ...store.remedies import RESET
from ..settings.model import Settings
from ..state.checkpoint import ALL_OPS, Offset, Phase, Redaction, ResyncReason, Stream, Topic, redactions_of
from ..state.phases import Trigger, transition
from .columns import SchemaChange, published
from .filters import loses_a_column, written
from .partitioning import typed_columns
from .view_filters import own_filter

log = logging.getLogger("omnifeed")


class Occasion(Enum):
    """Why the streams' schemas are being compared, which decides what a difference means."""

    # A commit is about to be published, and its diff brings the rows of new and dropped types.
    COMMIT = auto()
    SETTINGS = auto()  # The connector has started, perhaps with other settings.
    START = auto()  # This is a first run that publishes no snapshot.
    HEAD = auto()  # Stale streams are about to be reconciled.


class Consumer(Enum):
    """How the reader of a sink holds what it is given, which decides how outdated rows are taken from it."""

    #: It replays events by their keys. Old keys are deleted by reconciling, or else it is told to truncate.
    LOG = auto()
    #: It holds rows by their type's name, and can drop them all. So a stream that is renamed, or whose rows are
    #: outdated, starts again from a truncation, and a dropped one needs no deletes.
    TABLES = auto()
    #: It can be neither read back nor told to truncate, so a commit that changes a key deletes the old keys itself.
    PRINTOUT = auto()


@dataclass(frozen=True)
class Situation:
    occasion: Occasion
    commit: Commit
    offset: Offset | None
    settings: Settings
    new_hash_key: bool
    consumer: Consumer = Consumer.LOG
    has_topics: bool = True

    @property
    def in_commit(self) -> bool:
        return self.occasion is Occasion.COMMIT

    @property
    def keys_changed(self) -> Trigger:
        """Rows under the old keys cannot be matched with rows under the new ones, so a commit has no diff."""
        return Trigger.DIFF_IMPOSSIBLE if self.in_commit else Trigger.KEYS_OUTDATED


def is_starting(old: Stream | None, new: Stream) -> bool:
    """Whether the stream is published from here on, and so needs a topic."""
    return new.selected and (old is None or not old.selected or old.dropped)


def started(old: Stream | None, new: Stream, topic: Topic, holds_rows: bool, situation: Situation) -> Stream:
    """A starting stream with its topic, in the phase that fills that topic."""
    stream = replace(new, topic=topic, partial=new.ops != ALL_OPS)
    is_returning = old is not None and not old.dropped
    if stream.phase is Phase.STALE:
        return stream
    if situation.in_commit:
        return _started_in_commit(stream, situation, is_returning=is_returning, holds_rows=holds_rows)
    # A keyless table's topic must be empty for this, or the rows that it holds already would be counted twice.
    if situation.occasion is Occasion.START and (new.key or not holds_rows):
        return stream if situation.settings.start == "beginning" else replace(stream, partial=True)
    if holds_rows or is_returning:
        return outdated(stream, ResyncReason.SELECTION)
    return transition(stream, Trigger.ROWS_OUTDATED)


def _started_in_commit(
    stream: Stream, situation: Situation, *, is_returning: bool, holds_rows: bool
) -> Stream:
    """The commit's diff brings its rows, unless it has had some before."""
    if situation.offset and situation.offset.recheck:  # It may have got rows in a commit that was lost.
        return transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.GAP)
    if is_returning:
        return transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.SELECTION)
    if holds_rows:
        return transition(stream, Trigger.DIFF_IMPOSSIBLE, ResyncReason.SCHEMA_CHANGE)
    return stream


def outdated(stream: Stream, reason: ResyncReason) -> Stream:
    """Its topic may hold keys that its table does not. A reason that it has already goes before this one."""
    return transition(stream, Trigger.KEYS_OUTDATED, stream.reason or reason)


def evolve(old: Stream | None, new: Stream, situation: Situation) -> tuple[Stream, SchemaChange | None]:
    """The stream in the phase that brings its topic up to date, and the change to announce, if there is one."""
    if old and situation.in_commit:
        new = _with_former_columns(old, new)
    if not new.selected:
        return _unselected(old, new), None
    if old is None or old.columns is None or is_starting(old, new):
        old = None  # Consumers have not been told of it yet.
    change = SchemaChange.between(old, new)
    is_announced = _is_to_be_announced(old, new, change, situation)
    if is_announced:
        _halt_under_stop_policy(old, new, change, situation)
    if old:
        new = _with_next_phase(old, new, change, situation)
    return new, change if is_announced else None


def _with_former_columns(old: Stream, new: Stream) -> Stream:
    if old.dropped or (old.columns, old.filters) == (new.columns, new.filters):
        return new
    return replace(new, former_columns=old.columns, former_filters=old.filters)


def _unselected(old: Stream | None, new: Stream) -> Stream:
    # A stale stream that is not selected is a view's input, whose columns are read again at the head.
    if new.phase is not Phase.STALE or new.dropped:
        new = transition(new, Trigger.CANCELLED)
    return replace(new, partial=True) if old and old.selected else new


def _is_to_be_announced(old: Stream | None, new: Stream, change: SchemaChange, situation: Situation) -> bool:
    if new.columns is None:
        return False
    if situation.occasion is Occasion.HEAD and new.reason is ResyncReason.RESET:
        return True  # A rebuilt graph has new type ids.
    return old is None or change.alters or new.dropped or old.partition_by != new.partition_by


def started_again(old: Stream | None, new: Stream) -> Stream:
    """Restarts a renamed or outdated stream for `Consumer.TABLES`, whose columns a snapshot alone would not change."""
    if old is None or is_starting(old, new) or not new.selected or new.dropped:
        return new
    begins_a_snapshot = new.phase is Phase.SNAPSHOT and (old.phase, old.resume_key) != (
        new.phase,
        new.resume_key,
    )
    # Without a key, new columns change every row, and one batch cannot hold both schemas.
    changes_every_row = not new.key and _published_types(old) != _published_types(new)
    if any((begins_a_snapshot, changes_every_row, old.name != new.name)):
        return outdated(new, ResyncReason.SCHEMA_CHANGE)
    return new


def _published_types(stream: Stream) -> dict[str, str]:
    return {column.name: column.type for column in published(stream.columns)}


def _halt_under_stop_policy(
    old: Stream | None, new: Stream, change: SchemaChange, situation: Situation
) -> None:
    if situation.settings.on_schema_change == "stop" and _comes_from_the_source(old, new, situation):
        raise Halt(
            Reason.SCHEMA_CHANGE,
            f"The schema changes at commit {situation.commit.id}: {_in_words(old, new, change)}. Everything before it "
            "was delivered. When the consumers are ready, go on with on_schema_change set to auto, announce or resnapshot.",
        )


def _comes_from_the_source(old: Stream | None, new: Stream, situation: Situation) -> bool:
    """And not from the settings or a reset, of which the operator knows. A table's first version is no change."""
    if situation.offset and situation.offset.bridge:
        return False
    if old is None:
        return situation.in_commit and new.kind not in (Kind.TABLE, Kind.VIEW)
    return situation.in_commit or (
        situation.occasion is Occasion.HEAD and old.reason is not ResyncReason.RESET
    )


def _in_words(old: Stream | None, new: Stream, change: SchemaChange) -> str:
    if new.dropped:
        return f"{new.name} was dropped"
    if old is None:
        return f"{new.name} is new"
    if not change.renamed_from:
        return f"{new.name} changed ({change})"
    return f"{old.name} was renamed to {new.name}" + (f" ({change})" if change.alters_columns else "")


def _with_next_phase(old: Stream, new: Stream, change: SchemaChange, situation: Situation) -> Stream:
    new = replace(new, partial=new.partial or new.ops != ALL_OPS)
    if new.phase is Phase.STALE or (new.dropped and situation.in_commit):
        return new
    if restarted := _after_change_of_keys(old, new, situation) or _after_change_of_rows(old, new, situation):
        return restarted
    if situation.in_commit:
        return _after_commit(old, new, change, situation)
    return _between_commits(new, change, situation)


def _after_change_of_keys(old: Stream, new: Stream, situation: Situation) -> Stream | None:
    """None if its records keep their keys."""
    if typed_columns(old) != typed_columns(new):  # Those of `kafka.partition_by` are part of every key.
        reason = ResyncReason.SCHEMA_CHANGE if situation.in_commit else ResyncReason.SELECTION
        return transition(new, situation.keys_changed, new.reason or reason)
    if situation.in_commit and new.changes_key and situation.consumer is Consumer.PRINTOUT:
        return transition(new, Trigger.ROWS_OUTDATED, ResyncReason.SCHEMA_CHANGE)
    if old.path != new.path:
        return transition(new, situation.keys_changed, ResyncReason.VIEW)
    if new.dropped or _key(old) != _key(new):
        return transition(new, situation.keys_changed, ResyncReason.SCHEMA_CHANGE)
    return None


def _after_change_of_rows(old: Stream, new: Stream, situation: Situation) -> Stream | None:
    """None if the same rows are selected as before."""
    if written(old) != written(new):
        return transition(new, situation.keys_changed, ResyncReason.SELECTION)
    if situation.in_commit and loses_a_column(old, new):
        return transition(new, Trigger.DIFF_IMPOSSIBLE, ResyncReason.SCHEMA_CHANGE)
    if _filter_sees_other_values(old, new, situation):
        return transition(new, situation.keys_changed, ResyncReason.SELECTION)
    if not set(new.ops) <= set(old.ops):
        return transition(new, Trigger.KEYS_OUTDATED, ResyncReason.SELECTION)
    return None


def _filter_sees_other_values(old: Stream, new: Stream, situation: Situation) -> bool:
    """A view's own filter sees its rows as they are published, so rows may enter and leave when the rules change."""
    if own_filter(new) is None:
        return False
    change = SchemaChange.between(old, new)
    if situation.in_commit:
        return bool(change.redaction_changed)
    return change.outdates_rows or _is_rehashed(new, situation)


def _is_rehashed(stream: Stream, situation: Situation) -> bool:
    return situation.new_hash_key and Redaction.HASH in redactions_of(stream.columns).values()


def _after_commit(old: Stream, new: Stream, change: SchemaChange, situation: Situation) -> Stream:
    # Without a key, the commit's diff deletes each row in the old columns, and inserts it in the new.
    if new.key and _needs_snapshot_after_commit(old, new, change, situation.settings.on_schema_change):
        return transition(new, Trigger.ROWS_OUTDATED, ResyncReason.SCHEMA_CHANGE)
    return new


def _between_commits(new: Stream, change: SchemaChange, situation: Situation) -> Stream:
    """The settings have changed the columns, or a gap has."""
    is_rehashed = _is_rehashed(new, situation)
    if not is_rehashed and not _needs_snapshot_between_commits(new, change, situation):
        return new
    if situation.has_topics and (change.withdraws_values or is_rehashed):
        _warn_of_old_values(new, situation.occasion)
    trigger = Trigger.ROWS_OUTDATED if new.key else Trigger.KEYS_OUTDATED
    return transition(new, trigger, _reason_between_commits(new))


def _needs_snapshot_between_commits(new: Stream, change: SchemaChange, situation: Situation) -> bool:
    if not change.alters_columns:
        return False
    # A diff publishes the rows in which an added column has a value.
    return not new.is_diffing or change.outdates_rows or situation.settings.on_schema_change == "resnapshot"


def _reason_between_commits(stream: Stream) -> ResyncReason:
    if stream.is_diffing:
        return ResyncReason.SCHEMA_CHANGE
    return stream.reason or (ResyncReason.VIEW if stream.path else ResyncReason.SELECTION)


def _needs_snapshot_after_commit(old: Stream, new: Stream, change: SchemaChange, policy: str) -> bool:
    # A schema record cannot say how the items of a list changed.
    if new.kind is Kind.VIEW and change.retyped:
        return True
    if policy != "auto":
        return policy == "resnapshot" and change.alters
    if new.kind is Kind.TABLE and "update" in new.ops:
        # The commit's diff updates each row in which a new column has a value. For a required column, that is all.
        change = _without_new_columns(change, old, new)
    return change.outdates_rows


def _without_new_columns(change: SchemaChange, old: Stream, new: Stream) -> SchemaChange:
    """What is left as added was in the table before, but was not published."""
    existed = match_columns(old.columns or (), new.columns or ())
    return replace(change, added=[column for column in change.added if column.name in existed])


def _warn_of_old_values(stream: Stream, occasion: Occasion) -> None:
    # After a gap, the change can come from the source as well as from the settings.
    what = "rules" if occasion is Occasion.SETTINGS else "schema or the rules"
    changed = "The %s for %s have changed, so its rows are to be published again. The old values stay in %s"
    names = what, stream.name, stream.topic and stream.topic.name
    if stream.key:
        log.warning(
            changed + " until Kafka compacts it, which takes at least its min.compaction.lag.ms.", *names
        )
    else:
        log.warning(
            changed + ", which is never compacted. To erase them, delete that topic and run %s.",
            *names,
            RESET,
        )


def _key(stream: Stream) -> list[tuple[str, str]]:
    types = {column.name: column.type for column in stream.columns or ()}
    return [(name, types[name]) for name in stream.key]
