"""What is done when a partition starts, appears, goes, takes new settings or loses its history."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from ...store.address import address_of, table_id
from ...store.errors import Gap, Halt, OmnifeedError, Replaced, Unreachable
from ...store.model import Commit, Kind, Snapshot
from ..catalog.evolution import Occasion
from ..state.checkpoint import Phase, Stream
from ..state.phases import Trigger
from ..state.state import Stage, Turn
from ..state.updates.offsets import (
    BookmarkUpgraded,
    ColumnsDoubted,
    HeadReached,
    PartitionFollowed,
    PartitionUnfollowed,
    RulesStored,
    SettingsApplied,
    SkippedTo,
    SourceAdopted,
)
from ..state.updates.streams import StreamDeselected, StreamForgotten, TableLeftOut, Triggered
from ..state.updates.turns import BacklogListed, WorkFound
from .context import Context
from .identity import matched_by_name
from .starting import later_start, start_commits_or_errors


def start(context: Context, failed: Callable[[str, OmnifeedError], None]) -> None:
    """The `start` setting applies on the first run only, so the first checkpoint fixes where every partition begins."""
    source = context.source
    context.apply(SourceAdopted(source.identity, source.route, {}, source.location))
    if not source.has_arrivals():  # `arrivals.py` starts those, a few at a time.
        commits = start_commits_or_errors(context, context.settings.start)
        with context.schemas.topics.opening_together():
            start_together(context, context.partitions, commits, failed)
    store_rules(context)
    context.sequencer.flush()


def start_together(
    context: Context,
    names: Iterable[str],
    commits: Mapping[str, Commit | OmnifeedError],
    failed: Callable[[str, OmnifeedError], None],
) -> None:
    """For all the partitions of one source. `commits` has those that are followed."""
    for name, commit in commits.items():
        try:
            if isinstance(commit, OmnifeedError):
                raise commit
            _start_at(context, name, commit)
        except OmnifeedError as error:
            failed(name, error)
    for name in names:
        if not context.follows(name):  # Or after a crash it would pass for a table that appeared later.
            _leave_out(context, name)


def _start_at(context: Context, name: str, commit: Commit) -> None:
    start = context.settings.start
    later = later_start(start, context.partitions[name], commit)
    context.apply(PartitionFollowed(name, later or commit))
    with_snapshot = start == "snapshot" or later is not None
    while name not in context.state.configured:
        apply_settings(context, name, Occasion.SETTINGS if with_snapshot else Occasion.START)


def resume(context: Context) -> None:
    source, was = context.source, context.checkpoint.source
    if context.checkpoint.route != source.route:
        for name, offset in context.checkpoint.trunk_offsets.items():
            context.apply(
                *matched_by_name(context.checkpoint, source, offset.open_commit or offset.commit, same=True)
            )
            context.apply(ColumnsDoubted(name))
    now = source.identity
    now = replace(now, domain=now.domain or was.domain, witness=now.witness or was.witness)
    context.apply(SourceAdopted(now, source.route, {}, source.location))
    for name, offset in context.checkpoint.offsets.items():
        _upgrade_bookmark(context, name, offset.commit)
    context.sequencer.write(always=True)


def _upgrade_bookmark(context: Context, name: str, commit: Commit) -> None:
    partition = context.partitions.get(name)
    with suppress(Halt, Unreachable):  # The poll hits the same error, and holds that table alone.
        if partition and (upgraded := partition.upgraded(commit)) is not commit:
            context.apply(BookmarkUpgraded(name, upgraded))


def follow(context: Context, name: str) -> None:
    """A new table is published from its first version if all are still there, and otherwise from a snapshot."""
    partition = context.partitions[name]
    context.describer.newcomers(name).admit(partition, context.checkpoint.trunk_streams)
    is_new = all(stream.dropped for stream in context.checkpoint.streams_in(name).values())
    origin = partition.origin()
    if is_new and partition.oldest_readable() is None:
        first = partition.key_added_at() or origin
    else:
        first = partition.anchor()
    context.apply(PartitionFollowed(name, first))
    if first is origin:  # It has no table yet to apply them to.
        context.apply(SettingsApplied(name))


def unfollow(context: Context, name: str) -> None:
    if context.state.turns[name].stage is Stage.EXCLUDED:
        _leave_out(context, name)
    elif keys := context.source.default_keys:
        keys.kept.pop(name, None)  # A table that takes the dropped one's name gets its own key.
    context.apply(PartitionUnfollowed(name))
    if context.source.member_of(name) is None:
        _forget_with_its_source(context, name)


def _forget_with_its_source(context: Context, name: str) -> None:
    """Only what is known of hidden values outlasts a source, in case it returns."""
    streams = context.checkpoint.streams_in(name)
    context.apply(*(StreamForgotten(id) for id, stream in streams.items() if stream.evidence is None))
    context.forget(name)


def _leave_out(context: Context, name: str) -> None:
    stream = context.streams.get(table_id(name)) or Stream(Kind.TABLE, address_of(name).table or name, name)
    evidence = context.describer.newcomers(name).evidence_of_excluded(context.partitions.get(name), stream)
    context.apply(TableLeftOut(name, evidence))


def apply_settings(context: Context, name: str, occasion: Occasion = Occasion.SETTINGS) -> None:
    partition, offset = context.partitions[name], context.checkpoint.offsets[name]
    try:
        snapshot = partition.snapshot(offset.commit)
    except Gap as gap:
        _apply_settings_across(context, name, gap)
        return
    # If a cleanup has removed the offset's version, the next commit finds out whether anything was lost.
    reopen = offset.recheck or (
        partition.is_keyed_by_settings() and not partition.gap_in(snapshot.pins.values())
    )
    _track_all(context, name, snapshot, occasion, reopen=reopen)
    context.apply(SettingsApplied(name))


def _apply_settings_across(context: Context, name: str, gap: Gap) -> None:
    """The offset's commit is gone. If nothing has changed since, the settings are applied at a later one."""
    offset = context.checkpoint.offsets[name]
    if not offset.unfinished and (until := context.recovery.unchanged_until(name, offset.commit, gap)):
        context.apply(SkippedTo(name, until))
        return
    context.recovery.require_allowed(name, context.partitions[name].name, gap, offset.commit)
    context.apply(SettingsApplied(name, across_gap=True))
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.selected:
            context.recovery.lose(id, gap, offset.commit)


def store_rules(context: Context) -> None:
    if context.checkpoint.hash_key_id != context.rules.hash_key_id:  # After this, the old key is forgotten.
        # A branch's rows are never published again, and it takes its rules from its trunk.
        for name, offset in context.checkpoint.trunk_offsets.items():
            if name not in context.state.configured:
                context.schemas.tighten(name, offset.open_commit or offset.commit)
    context.apply(RulesStored(dict(context.rules.ignores_case), context.rules.hash_key_id))
    context.sequencer.write(always=True)


def list_commits(context: Context, name: str) -> None:
    offset = context.checkpoint.offsets[name]
    backlog = context.partitions[name].commits(offset.commit) if context.state.follow else ()
    context.apply(BacklogListed(name, backlog))


def seek_head(context: Context, name: str) -> None:
    partition, offset = context.partitions[name], context.checkpoint.offsets[name]
    anchor = partition.anchor()
    backlog = [commit for commit in partition.commits(offset.commit) if commit.version <= anchor.version]
    context.apply(WorkFound(Turn(name, Stage.TO_HEAD, backlog)))


def reconcile_stale(context: Context, name: str, *, dropped: bool = False) -> None:
    commit = context.checkpoint.offsets[name].commit
    snapshot = Snapshot(commit, {}) if dropped else context.partitions[name].snapshot(commit)
    reconcile_at(context, name, snapshot, context.recovery.reach_head(name))
    context.apply(HeadReached(name, dropped))


def reconcile_at(context: Context, name: str, snapshot: Snapshot, stale: Iterable[str]) -> None:
    """Gives every stream the columns of this snapshot. Of those that were `stale`, only the selected have work left."""
    _track_all(context, name, snapshot, Occasion.HEAD)
    for id in stale:
        stream = context.streams.get(id)
        if stream and not stream.selected and stream.phase is not Phase.STALE:
            context.apply(Triggered(id, Trigger.CANCELLED))


def replace_table(context: Context, name: str) -> None:
    commit, gap = context.checkpoint.offsets[name].commit, Replaced(context.state.turns[name].problem)
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.selected and context.follows(name):
            context.recovery.lose(id, gap, commit)
        else:
            context.apply(StreamDeselected(id))
    context.sequencer.end_transaction(name)
    head = _head_if_there(context, name)
    context.apply(PartitionFollowed(name, head or commit))
    reconcile_stale(context, name, dropped=head is None)


def _head_if_there(context: Context, name: str) -> Commit | None:
    partition = context.partitions.get(name)
    try:
        return partition.head() if partition else None
    except Replaced:
        if not context.source.fails_alone(name):
            raise  # With nothing else to follow, wait for the table to come back.
        return None


def _track_all(
    context: Context, name: str, snapshot: Snapshot, occasion: Occasion, *, reopen: bool = True
) -> None:
    known = [id for id, stream in context.checkpoint.streams_in(name).items() if stream.kind is not Kind.VIEW]
    ids = dict.fromkeys([*snapshot.pins, *known])
    context.schemas.track(name, context.partitions.get(name), snapshot, ids, occasion, reopen=reopen)
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.selected:
            context.metrics.expect(stream.type(id))
