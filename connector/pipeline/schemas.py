"""Keeps the streams in step with their tables' schemas, and announces each change.

The catalog decides: `describer` what a stream now is, and `evolution` what the difference means for its topic.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from ...feed.views.plan import view_id
from ...store.address import scoped_id
from ...store.errors import Gap
from ...store.model import Commit, Kind, Partition, Snapshot
from ..catalog.columns import SchemaChange, schema_record
from ..catalog.describer import Describer, TypeAt
from ..catalog.evolution import Consumer, Occasion, Situation, evolve, is_starting, started, started_again
from ..catalog.partitioning import repartitioned
from ..catalog.routes import route_of
from ..catalog.rules import Rules
from ..catalog.tightening import LaterNames, has_another_filter, later_names_in, tightened
from ..catalog.view_paths import ViewPaths
from ..catalog.views import ViewDescriber, rebound
from ..publishing.sequencer import Sequencer, now_ms
from ..resync.recovery import Recovery
from ..state.checkpoint import Phase, ResyncReason, Stream
from ..state.phases import Trigger, transition
from ..state.updates.offsets import RulesStored
from ..state.updates.streams import StreamDescribed, StreamDeselected, Triggered
from ..state.updates.transactions import StreamDone
from .topics import TopicAssigner, require_no_clash


class SchemaTracker:
    def __init__(
        self,
        sequencer: Sequencer,
        rules: Rules,
        describer: Describer,
        recovery: Recovery,
        paths: ViewPaths,
        consumer: Consumer,
    ) -> None:
        self._sequencer, self._settings, self._rules = sequencer, sequencer.settings, rules
        self._describer, self._recovery, self.paths, self._consumer = describer, recovery, paths, consumer
        self.topics = TopicAssigner(self._settings.topic_template, sequencer, rules)

    def track(
        self,
        name: str,
        partition: Partition | None,
        snapshot: Snapshot,
        ids: Iterable[str],
        occasion: Occasion,
        *,
        reopen: bool = True,
    ) -> None:
        """Looks at these types of a partition, and at every view. `reopen` reads columns that are known already."""
        if partition:
            self.admit(name)
        found = self._changed_types(name, partition, snapshot, ids, occasion, reopen)
        if partition is None:  # The views of a source that is gone have no rows either.
            streams = self._sequencer.checkpoint.streams_in(name)
            found |= {id: replace(view, dropped=True) for id, view in streams.items() if view.path}
        elif found or occasion is not Occasion.COMMIT:
            streams = self._sequencer.checkpoint.streams_in(name) | found
            describer = ViewDescriber(self._settings, self._rules, streams, partial(_head, partition))
            found |= self._views(name, snapshot, describer, occasion)
        # A dropped type comes first, since a new one may be about to take its topic.
        for id in sorted(found, key=lambda id: not found[id].dropped):
            self._change(
                id, self.topics.partitioned(id, found[id], partition, snapshot), snapshot.commit, occasion
            )

    def admit(self, partition: str) -> None:
        """Raises if the rules or the views do not fit the partition's source, where that is one of many."""
        sequencer, rules = self._sequencer, self._rules
        if route_of(partition).address.source is None:
            return
        self._describer.source_rules.admit(partition, sequencer.checkpoint)
        self.paths.of(partition)
        if sequencer.state.rules_stored and rules.ignores_case != sequencer.checkpoint.rules:
            sequencer.apply(RulesStored(dict(rules.ignores_case), rules.hash_key_id))

    def forget_admission(self, partition: str) -> None:
        """Has `admit` check the partition's source again."""
        if route_of(partition).address.source is None:
            return
        self._describer.source_rules.forget(partition)
        self.paths.forget(partition)

    def resume_commit(self, name: str, partition: Partition, before: Snapshot, after: Snapshot) -> None:
        """Has the rest of a commit that an earlier process began hide all that today's settings hide."""
        self.admit(name)
        later: dict[str, LaterNames] = {}
        if not route_of(name).is_log:  # Rules are not written with a branch's names.
            streams = self._sequencer.checkpoint.streams_in(name)
            later = later_names_in(streams, self._rules, partition, before, after)
        self.tighten(name, after.commit, later)
        for id, stream in self._sequencer.checkpoint.streams_in(name).items():
            if stream.selected and not self._is_still_selected(id, stream, partition):
                self._sequencer.apply(StreamDeselected(id))

    def _is_still_selected(self, id: str, stream: Stream, partition: Partition) -> bool:
        """The settings may call it by the name that it has at the head."""
        if self._rules.publishes(stream):
            return True
        pin = _head(partition).pins.get(id)
        if pin is None:
            return False
        return self._rules.selects(self._rules.bind_type(stream.rules, pin.type.name, former=stream.name))

    def tighten(self, partition: str, commit: Commit, later: Mapping[str, LaterNames] | None = None) -> None:
        """Applies the rules that hide more, and a new hash key, to a partition that cannot take its settings yet."""
        sequencer = self._sequencer
        streams = sequencer.checkpoint.streams_in(partition)
        rekeyed = dict(repartitioned(streams, self._rules))
        for id, stream in tightened(streams, self._rules, later).items():
            if stream.dropped:  # Only its deletes are left to publish.
                sequencer.apply(StreamDescribed(id, stream))
                continue
            self._change(id, stream, commit, Occasion.SETTINGS)
            offset = sequencer.checkpoint.offsets[partition]
            if offset.open_commit:  # It goes on with that commit where it was.
                sequencer.apply(
                    StreamDescribed(id, replace(sequencer.streams[id], resume_key=stream.resume_key))
                )
            if stream.selected and (id in rekeyed or has_another_filter(id, sequencer.streams, self._rules)):
                self._leave_commit(id)

    def _leave_commit(self, id: str) -> None:
        """The rest of an open commit fits neither the old settings nor the new, so reconciling takes its place."""
        sequencer = self._sequencer
        open = sequencer.checkpoint.transaction(sequencer.streams[id].partition)
        if open and open.commit and id not in open.done:
            sequencer.apply(StreamDone(id), Triggered(id, Trigger.KEYS_OUTDATED, ResyncReason.SELECTION))

    def _changed_types(
        self,
        name: str,
        partition: Partition | None,
        snapshot: Snapshot,
        ids: Iterable[str],
        occasion: Occasion,
        reopen: bool,
    ) -> dict[str, Stream]:
        found: dict[str, Stream] = {}
        for id in ids:
            old, pin = self._sequencer.streams.get(id), snapshot.pins.get(id)
            if partition and pin:
                stream = self._changed(name, old, TypeAt(partition, snapshot, pin), occasion, reopen)
            else:
                stream = _newly_dropped(old)
            if stream:
                found[id] = stream
        return found

    def _changed(
        self, name: str, old: Stream | None, type: TypeAt, occasion: Occasion, reopen: bool
    ) -> Stream | None:
        """The stream as its table and the settings would have it. None if nothing is new."""
        stream = _continued(old, name, type)
        try:
            if occasion is Occasion.COMMIT and stream is old and self._describer.is_unchanged(stream, type):
                return None
            stream = self._describer.with_selection(stream, type)
            if old is None and self._needs_no_topic_yet(stream, type):
                return None
            return self._with_columns(stream, type, occasion, reopen)
        except Gap as gap:
            if route_of(name).is_log:
                raise
            if old is None and self._is_harmless_to_miss(name, type, occasion):
                return None
            return self._recovery.lost(stream, gap, type.commit)

    def _with_columns(self, stream: Stream, type: TypeAt, occasion: Occasion, reopen: bool) -> Stream:
        in_view = self._is_in_a_view(stream.partition, type)
        if not self._describer.needs_columns(stream, in_view=in_view):
            return replace(transition(stream, Trigger.CANCELLED), columns=None, filters=())
        if stream.phase is Phase.STALE and occasion is not Occasion.HEAD:
            return stream
        return self._describer.with_columns(stream, type, occasion, in_view=in_view, reopen=reopen)

    def _needs_no_topic_yet(self, stream: Stream, type: TypeAt) -> bool:
        """Among many sources, an empty type waits for its first row, unless a rule has to follow its renames."""
        address = route_of(stream.partition).address
        if address.source is None or address.branch is not None or self._sequencer.topics is None:
            return False
        has_rules = bool(stream.rules or self._rules.partition_by)
        return type.pin.rows == 0 and not has_rules and not self._is_in_a_view(stream.partition, type)

    def _is_harmless_to_miss(self, name: str, type: TypeAt, occasion: Occasion) -> bool:
        """A new type that has no rows loses none, and the commit that replaced this version brings it."""
        return type.pin.rows == 0 and occasion is not Occasion.HEAD and not self._is_in_a_view(name, type)

    def _is_in_a_view(self, name: str, type: TypeAt) -> bool:
        views = self.paths.of(name).items()
        return any(type.pin.type.id in rebound(*view, type.snapshot).types for view in views)

    def _views(
        self, partition: str, snapshot: Snapshot, describer: ViewDescriber, occasion: Occasion
    ) -> dict[str, Stream]:
        found: dict[str, Stream] = {}
        streams = describer.streams
        paths = self.paths.of(partition)
        for id, view in streams.items():
            if view.kind is Kind.VIEW and view.selected and view.name not in paths:
                found[id] = replace(transition(view, Trigger.CANCELLED), selected=False)
        for name in paths:
            if occasion is Occasion.COMMIT:
                paths[name] = rebound(name, paths[name], snapshot)
            id = scoped_id(partition, view_id(name))
            view = streams.get(id) or Stream(Kind.VIEW, name, partition)
            found[id] = self._described_view(view, snapshot, describer, occasion)
        return found

    def _described_view(
        self, view: Stream, snapshot: Snapshot, describer: ViewDescriber, occasion: Occasion
    ) -> Stream:
        path = self.paths.of(view.partition)[view.name]
        # Its columns go with its definition, so it takes a new one only when it can be described.
        view = replace(view, selected=True, path=view.path if view.columns else path)
        inputs = [describer.streams.get(id) for id in path.types]
        stale = [stream for stream in inputs if stream and stream.phase is Phase.STALE]
        if stale and occasion is not Occasion.HEAD:  # The columns of a stale input are not known.
            return transition(view, Trigger.DIFF_IMPOSSIBLE, stale[0].reason)
        return describer.described(view, path, snapshot)

    def _change(self, id: str, new: Stream, commit: Commit, occasion: Occasion) -> None:
        sequencer = self._sequencer
        old, situation = sequencer.streams.get(id), self._situation(new, commit, occasion)
        route = route_of(new.partition)
        if route.is_log:
            new, change = self._evolved_log(id, old, new, situation)
        else:
            new, change = self._evolved(id, old, new, situation)
        if change:
            record = schema_record(id, new, change, commit, sequencer.checkpoint.seq + 1, now_ms())
            key = {**dict(route.key_prefix), "id": record["type"]["id"]}
            sequencer.announce(route.schemas, key, record | route.origin)
        sequencer.apply(StreamDescribed(id, new))

    def _evolved(
        self, id: str, old: Stream | None, new: Stream, situation: Situation
    ) -> tuple[Stream, SchemaChange | None]:
        sequencer, occasion = self._sequencer, situation.occasion
        if is_starting(old, new):
            new = self.topics.with_key_prefix(id, new)
            new = started(old, new, *self.topics.topic_for(id, new), situation)
        elif new.selected:
            require_no_clash(new)
        if sequencer.topics and new.topic and _is_to_be_checked_as_keyless(old, new, occasion):
            sequencer.topics.require_kept(new.topic)
        new, change = evolve(old, new, situation)
        if self._consumer is Consumer.TABLES:
            new = started_again(old, new)
        return new, change

    def _evolved_log(
        self, id: str, old: Stream | None, new: Stream, situation: Situation
    ) -> tuple[Stream, SchemaChange | None]:
        """A log gets no snapshot. It leaves the live phase only for the rest of a commit that it cannot follow."""
        if new.selected:
            new = replace(self.topics.with_key_prefix(id, new), topic=self.topics.log_for(id, new))
        new, change = evolve(old, new, replace(situation, has_topics=False))
        is_left_out = (situation.in_commit and new.phase is Phase.STALE) or (
            old and old.phase is not Phase.LIVE
        )
        if new.phase is not Phase.LIVE and not is_left_out:
            new = transition(new, Trigger.CANCELLED)
        return new, change

    def _situation(self, stream: Stream, commit: Commit, occasion: Occasion) -> Situation:
        checkpoint = self._sequencer.checkpoint
        return Situation(
            occasion,
            commit,
            checkpoint.offsets.get(stream.partition),
            self._settings,
            new_hash_key=checkpoint.hash_key_id != self._rules.hash_key_id,
            consumer=self._consumer,
            has_topics=self._sequencer.topics is not None,
        )


def _head(partition: Partition) -> Snapshot:
    return partition.snapshot(partition.head())


def _newly_dropped(old: Stream | None) -> Stream | None:
    return replace(old, dropped=True) if old and not old.dropped else None


def _continued(old: Stream | None, partition: str, found: TypeAt) -> Stream:
    """A type that returns after a drop starts afresh, but for its topic and what is known of its hidden values."""
    if old and not old.dropped:
        return old
    stream = Stream(found.pin.type.kind, found.pin.type.name, partition)
    if old is None:
        return stream
    return replace(
        stream, public_id=old.public_id, topic=old.topic, key_prefix=old.key_prefix, evidence=old.evidence
    )


def _is_to_be_checked_as_keyless(old: Stream | None, new: Stream, occasion: Occasion) -> bool:
    """At each start, and at the commit with which it becomes so."""
    if new.key or not new.selected:
        return False
    was_keyless = old is not None and not old.key and not old.dropped
    return occasion is not Occasion.COMMIT or not was_keyless
