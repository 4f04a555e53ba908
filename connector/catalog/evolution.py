"""What a change of a stream's schema or selection means for its topic, under `on_schema_change`."""

import logging
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...store.columns import match_columns
from ...store.errors import Halt, Reason
from ...store.model import Commit, Kind
from ..settings.model import Settings
from ..state.checkpoint import ALL_OPS, Offset, Phase, Redaction, Stream, Topic, redactions_of
from ..state.phases import Trigger, transition
from .columns import SchemaChange, published
from .filters import loses_a_column, written
from .partitioning import typed_columns

log = logging.getLogger("omnifeed")


class Cause(Enum):
    """Why the streams' schemas are being compared, which decides what a difference means."""

    # A commit is about to be published, and its diff brings the rows of new and dropped types.
    COMMIT = auto()
    SETTINGS = auto()  # The connector has started, perhaps with other settings.
    START = auto()  # This is a first run that publishes no snapshot.
    HEAD = auto()  # Stale streams are about to be reconciled.


@dataclass(frozen=True)
class Situation:
    cause: Cause
    commit: Commit
    offset: Offset | None
    settings: Settings
    new_hash_key: bool
    deletes_old_keys: bool = False  # See `Sink.deletes_old_keys`.
    has_topics: bool = True


def is_starting(old: Stream | None, new: Stream) -> bool:
    """Whether the stream is published from here on, and so needs a topic."""
    return new.selected and (old is None or not old.selected or old.dropped)


def started(old: Stream | None, new: Stream, topic: Topic, holds_rows: bool, situation: Situation) -> Stream:
    """A starting stream with its topic, in the phase that fills that topic."""
    stream, returning = (
        replace(new, topic=topic, partial=new.ops != ALL_OPS),
        old is not None and not old.dropped,
    )
    if stream.phase is Phase.STALE:
        return stream
    # A keyless table's topic must be empty for this, or the rows that it holds already would be counted twice.
    if situation.cause is Cause.START and (new.key or not holds_rows):
        return replace(stream, partial=stream.partial or situation.settings.start != "beginning")
    if situation.cause is not Cause.COMMIT:
        if holds_rows or returning:
            return transition(stream, Trigger.KEYS_OUTDATED, stream.reason or "selection")
        return transition(stream, Trigger.ROWS_OUTDATED)
    if situation.offset and situation.offset.recheck:  # It may have got rows in a commit that was lost.
        return transition(stream, Trigger.DIFF_IMPOSSIBLE, "gap")
    if returning or holds_rows:
        return transition(stream, Trigger.DIFF_IMPOSSIBLE, "selection" if returning else "schema_change")
    return stream


def evolve(old: Stream | None, new: Stream, situation: Situation) -> tuple[Stream, SchemaChange | None]:
    """The stream in the phase that brings its topic up to date, and the change to announce, if there is one."""
    if (
        situation.cause is Cause.COMMIT
        and old
        and (old.columns, old.filters) != (new.columns, new.filters)
        and not old.dropped
    ):
        new = replace(new, former_columns=old.columns, former_filters=old.filters)
    if not new.selected:
        # A stale stream that is not selected is a view's input, whose columns are read again at the head.
        new = new if new.phase is Phase.STALE and not new.dropped else transition(new, Trigger.CANCELLED)
        return replace(new, partial=new.partial or bool(old and old.selected)), None
    if is_starting(old, new) or (old and old.columns is None):
        old = None  # Consumers have not been told of it yet.
    change = SchemaChange.between(old, new)
    adopted = situation.cause is Cause.HEAD and new.reason == "reset"  # A rebuilt graph has new type ids.
    announce = new.columns is not None and (
        old is None or change.alters or new.dropped or adopted or old.partition_by != new.partition_by
    )
    if announce:
        _halt_under_stop_policy(old, new, change, situation)
    return _with_next_phase(old, new, change, situation) if old else new, change if announce else None


def started_again(old: Stream | None, new: Stream) -> Stream:
    """Restarts a renamed or outdated stream, for a sink that truncates.

    Such a sink's consumer stores rows under the type's name, and a snapshot alone would not change its columns.
    """
    if old is None or is_starting(old, new) or not new.selected or new.dropped:
        return new
    outdated = new.phase is Phase.SNAPSHOT and (old.phase, old.resume_key) != (new.phase, new.resume_key)
    if not new.key:  # Without a key, new columns change every row, and one batch cannot hold both schemas.
        was, now = ({c.name: c.type for c in published(stream.columns)} for stream in (old, new))
        outdated |= was != now
    if outdated or old.name != new.name:
        return transition(new, Trigger.KEYS_OUTDATED, new.reason or "schema_change")
    return new


def retired(stream: Stream) -> Stream:
    """A dropped stream once all its keys are deleted. Only its topic and its evidence are remembered."""
    return replace(
        stream,
        selected=False,
        columns=None,
        former_columns=None,
        rules=stream.rules if stream.evidence else {},  # The table may only have been renamed.
        partial=False,
        filters=(),
        former_filters=(),
        partitioning=None,
    )


def _halt_under_stop_policy(
    old: Stream | None, new: Stream, change: SchemaChange, situation: Situation
) -> None:
    cause, bridged = situation.cause, situation.offset and situation.offset.bridge
    in_history = cause is Cause.COMMIT or (cause is Cause.HEAD and old is not None and old.reason != "reset")
    is_first_version = old is None and new.kind in (Kind.TABLE, Kind.VIEW)
    if situation.settings.on_schema_change != "stop" or not in_history or is_first_version or bridged:
        return
    if new.dropped or old is None:
        what = f"{new.name} {'was dropped' if new.dropped else 'is new'}"
    elif change.renamed_from:
        what = f"{old.name} was renamed to {new.name}{f' ({change})' if change.alters_columns else ''}"
    else:
        what = f"{new.name} changed ({change})"
    raise Halt(
        Reason.SCHEMA_CHANGE,
        f"The schema changes at commit {situation.commit.id}: {what}. Everything before it was delivered. "
        "When the consumers are ready, go on with on_schema_change set to auto, announce or resnapshot.",
    )


def _with_next_phase(old: Stream, new: Stream, change: SchemaChange, situation: Situation) -> Stream:
    in_commit = situation.cause is Cause.COMMIT
    new = replace(new, partial=new.partial or new.ops != ALL_OPS)
    if new.phase is Phase.STALE or (new.dropped and in_commit):
        return new
    if typed_columns(old) != typed_columns(new):  # They are part of every key.
        trigger = Trigger.DIFF_IMPOSSIBLE if in_commit else Trigger.KEYS_OUTDATED
        return transition(new, trigger, new.reason or ("schema_change" if in_commit else "selection"))
    # The commit deletes the old keys, and a snapshot follows.
    if in_commit and new.changes_key and situation.deletes_old_keys:
        return transition(new, Trigger.ROWS_OUTDATED, "schema_change")
    # Rows under the old keys cannot be matched with rows under the new ones, so there is no diff.
    if new.dropped or old.path != new.path or _key(old) != _key(new):
        trigger = Trigger.DIFF_IMPOSSIBLE if in_commit else Trigger.KEYS_OUTDATED
        return transition(new, trigger, "view" if old.path != new.path else "schema_change")
    if written(old) != written(new):
        return transition(new, Trigger.DIFF_IMPOSSIBLE if in_commit else Trigger.KEYS_OUTDATED, "selection")
    if in_commit and loses_a_column(old, new):
        return transition(new, Trigger.DIFF_IMPOSSIBLE, "schema_change")
    if not set(new.ops) <= set(old.ops):
        return transition(new, Trigger.KEYS_OUTDATED, "selection")
    if in_commit and not new.key:  # Its diff deletes each row in the old columns, and inserts it in the new.
        return new
    policy = situation.settings.on_schema_change
    if in_commit:
        again = _needs_snapshot_after_commit(old, new, change, policy)
        return transition(new, Trigger.ROWS_OUTDATED, "schema_change") if again else new
    rehashed = situation.new_hash_key and Redaction.HASH in redactions_of(new.columns).values()
    if not (change.alters_columns or rehashed):
        return new
    if new.is_diffing and not (rehashed or change.outdates_rows or policy == "resnapshot"):
        return new  # The diff publishes the rows in which an added column has a value.
    if situation.has_topics and (change.dropped or change.retyped or change.redaction_changed or rehashed):
        _warn_of_old_values(new, situation.cause)
    reason = "schema_change" if new.is_diffing else new.reason
    trigger = Trigger.ROWS_OUTDATED if new.key else Trigger.KEYS_OUTDATED
    return transition(new, trigger, reason or ("view" if new.path else "selection"))


def _needs_snapshot_after_commit(old: Stream, new: Stream, change: SchemaChange, policy: str) -> bool:
    if policy != "auto":
        return policy == "resnapshot" and change.alters
    if new.kind is Kind.TABLE and "update" in new.ops:
        # The commit's diff updates each row in which a new column has a value. For a required column, that is all.
        existed = match_columns(old.columns or (), new.columns or ())
        change = replace(change, added=[column for column in change.added if column.name in existed])
    return change.outdates_rows


def _warn_of_old_values(stream: Stream, cause: Cause) -> None:
    # After a gap, the change can come from the source as well as from the settings.
    what = "rules" if cause is Cause.SETTINGS else "schema or the rules"
    how_long = (
        " until Kafka compacts it, which takes at least its min.compaction.lag.ms"
        if stream.key
        else ", which is never compacted. To erase them, delete that topic and run `omnifeed reset --to snapshot`"
    )
    log.warning(
        "The %s for %s have changed, so its rows are to be published again. The old values stay in %s%s.",
        *(what, stream.name, stream.topic and stream.topic.name, how_long),
    )


def _key(stream: Stream) -> list[tuple[str, str]]:
    types = {column.name: column.type for column in stream.columns or ()}
    return [(name, types[name]) for name in stream.key]
