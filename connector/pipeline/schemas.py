"""Reads the tables' schemas, and keeps the streams in step with them. `catalog.evolution` decides what a change means."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...feed.views.plan import view_id
from ...store.errors import Gap, NotServed, Replaced
from ...store.model import Commit, Kind, Partition, Snapshot, Source
from ..catalog.columns import schema_record
from ..catalog.describer import Describer, TypeAt
from ..catalog.evolution import Cause, Situation, evolve, is_starting, started, started_again
from ..catalog.filters import for_view
from ..catalog.partitioning import repartitioned
from ..catalog.rules import Rules
from ..catalog.views import as_inputs_are, rebound, view_columns
from ..settings.model import Settings
from ..state.advance import StreamChanged, StreamDone
from ..state.checkpoint import Phase, Stream, ViewPath
from ..state.phases import Trigger, transition
from .sequencer import Sequencer, now_ms
from .topics import TopicAssigner

log = logging.getLogger("omnifeed")


class SchemaTracker:
    def __init__(
        self,
        settings: Settings,
        sequencer: Sequencer,
        rules: Rules,
        paths: dict[str, ViewPath],
        source: Source,
    ) -> None:
        self._settings, self._sequencer, self._rules, self._paths = settings, sequencer, rules, paths
        self.describer = Describer(settings, source, rules, lambda: sequencer.checkpoint)
        #: The requests, each with a stream, that were met by reconciling that stream after a gap.
        self.resnapshotted: set[tuple[str, str]] = set()
        self.topics = TopicAssigner(settings.topic_template, sequencer, rules)

    def track(
        self,
        name: str,
        partition: Partition | None,
        snapshot: Snapshot,
        ids: Iterable[str],
        cause: Cause,
        *,
        reopen: bool = True,
    ) -> None:
        """Looks at these types of a partition, and at every view. `reopen` reads columns that are known already."""
        streams = self._sequencer.streams
        found: dict[str, Stream] = {}
        for id in ids:
            old, pin = streams.get(id), snapshot.pins.get(id)
            stream = None
            if pin and partition:
                stream = self._described(name, TypeAt(partition, snapshot, pin), old, cause, reopen)
            if stream and stream is not old:
                found[id] = stream
            elif stream is None and old and not old.dropped:
                found[id] = replace(old, dropped=True)
        if partition and partition.has_edges and (found or cause is not Cause.COMMIT):
            found |= self._views(name, snapshot, {**streams, **found}, cause)
        # A dropped type comes first, since a new one may be about to take its topic.
        for id in sorted(found, key=lambda id: not found[id].dropped):
            self._change(
                id, self.topics.partitioned(id, found[id], partition, snapshot), snapshot.commit, cause
            )

    def tighten(self, partition: str, commit: Commit) -> None:
        """Applies the rules that hide more, and a new hash key, to a partition that cannot take its settings yet."""
        streams, rules = self._sequencer.checkpoint.streams_in(partition), self._rules
        found: dict[str, Stream] = {}
        rekeyed = dict(repartitioned(streams, rules))
        for id, stream in streams.items():
            if stream.columns and not stream.path:
                bound = rules.bind_type(stream.rules, stream.name, keep=True)
                former = stream.former_columns and rules.bind_again(stream.name, bound, stream.former_columns)
                columns = rules.bind_again(stream.name, bound, stream.columns)
                found[id] = replace(stream, rules=bound, columns=columns, former_columns=former)
        for id, stream in streams.items():
            if stream.path and stream.columns:
                former = stream.former_columns and as_inputs_are(stream.former_columns, stream.path, found)
                found[id] = replace(
                    stream, columns=as_inputs_are(stream.columns, stream.path, found), former_columns=former
                )
        for id, stream in found.items():
            if not stream.dropped:  # Of a dropped one, only deletes are left to publish.
                self._change(id, stream, commit, Cause.SETTINGS)
                changed, offset = self._sequencer.streams[id], self._sequencer.checkpoint.offsets[partition]
                stream = replace(changed, resume_key=stream.resume_key) if offset.open_commit else changed
            self._sequencer.apply(StreamChanged(id, stream))
            if stream.selected and not stream.dropped and (id in rekeyed or self._has_another_filter(stream)):
                self._leave_commit(id)

    def _has_another_filter(self, stream: Stream) -> bool:
        streams, rules = self._sequencer.streams, self._rules
        inputs = [streams.get(id) for id in stream.path.types] if stream.path else [stream]
        return any(
            rules.where(input.rules) != next((filter.written for filter in input.filters), None)
            for input in inputs
            if input and not input.dropped
        )

    def _leave_commit(self, id: str) -> None:
        """The rest of an open commit fits neither the old settings nor the new, so reconciling takes its place."""
        sequencer = self._sequencer
        open = sequencer.checkpoint.offsets[sequencer.streams[id].partition].transaction
        if open and open.commit and id not in open.done:
            sequencer.apply(StreamDone(id))
            sequencer.trigger(id, Trigger.KEYS_OUTDATED, "selection")

    def forget(self, id: str) -> None:
        self.describer.forget(id)
        self.resnapshotted = {met for met in self.resnapshotted if met[1] != id}

    def lose(self, id: str, gap: Gap, commit: Commit) -> None:
        """Applies `on_gap` to a stream that cannot be read at `commit`."""
        self._sequencer.apply(StreamChanged(id, self._lost(self._sequencer.streams[id], gap, commit)))

    def halt_unless_allowed(self, partition: str, what: str, gap: Gap, commit: Commit) -> None:
        """Raises `Gap`, unless nothing was lost, `on_gap` says to go on, or an operator has asked for a resnapshot."""
        streams = self._sequencer.checkpoint.streams_in(partition)
        if not any(s.reason == "resnapshot" or self._resnapshots_of(s) for s in streams.values()):
            self._halt_unless_allowed(what, gap, commit)

    def _resnapshots_of(self, stream: Stream) -> list[tuple[str, str]]:
        """The requests for a resnapshot that name this stream, each with the stream's id."""
        state = self._sequencer.state
        return [
            (request.id, id)
            for request in state.requests
            for id in request.streams
            if request.trigger is Trigger.RESNAPSHOT_ASKED
            and (named := state.checkpoint.streams.get(id))
            and named.topic
            and named.topic == stream.topic
        ]

    def _halt_unless_allowed(self, what: str, gap: Gap, commit: Commit) -> None:
        if not isinstance(gap, NotServed) and self._settings.on_gap == "stop":
            cause = (
                str(gap) if isinstance(gap, Replaced) else f"Cannot read {what} at commit {commit.id}. {gap}"
            )
            advice = (
                "Set `on_gap: resnapshot` to publish all current rows again, or `on_gap: diff` to publish "
                "only those that differ from the topic. To do that just once, run `omnifeed resnapshot`."
                if self._sequencer.sink.has_topics
                else "Set `on_gap: resnapshot` to go on from the current rows."
            )
            raise Gap(f"{cause} {advice} The single changes in between cannot be recovered.") from gap

    def _lost(self, stream: Stream, gap: Gap, commit: Commit) -> Stream:
        reason = stream.reason or "baseline"
        asked = self._resnapshots_of(stream) if self._settings.on_gap == "stop" else []
        if asked or (stream.reason == "resnapshot" and self._settings.on_gap == "stop"):
            self.resnapshotted.update(asked)
            reason = "resnapshot"
        elif stream.phase is not Phase.STALE and not isinstance(gap, NotServed):
            if stream.selected:
                self._halt_unless_allowed(stream.name, gap, commit)
            else:  # A view is read from it.
                self.halt_unless_allowed(stream.partition, stream.name, gap, commit)
            log.warning(
                "%s will be %s at the head, since commit %s is unreadable. %s",
                stream.name,
                "reconciled" if self._sequencer.sink.has_topics else "read again",
                commit.id,
                gap,
            )
            # A diff finds no difference in a renamed column, so a stream that needed a full snapshot still needs one.
            owed = self._settings.on_gap == "diff" and stream.phase in (Phase.SNAPSHOT, Phase.RECONCILE)
            reason = (owed and stream.reason) or "gap"
        offset = self._sequencer.checkpoint.offsets.get(stream.partition)
        since = stream.stale_since or (offset and offset.commit.id)
        return replace(transition(stream, Trigger.DIFF_IMPOSSIBLE, reason), stale_since=since)

    def _described(
        self, name: str, found: TypeAt, old: Stream | None, cause: Cause, reopen: bool
    ) -> Stream | None:
        """The stream as this table and the settings would have it, or `old` itself if nothing is new.

        None for a type that is not there yet.
        """
        type = found.pin.type
        known = old if old and not old.dropped else None
        stream = known or Stream(type.kind, type.name, name)
        if old and old.dropped:
            stream = replace(stream, public_id=old.public_id, topic=old.topic, evidence=old.evidence)
        in_view = any(type.id in rebound(*view, found.snapshot).types for view in self._paths.items())
        try:
            if cause is Cause.COMMIT and known and self.describer.is_unchanged(known, found):
                return known
            stream = self.describer.with_selection(stream, found)
            if not self.describer.needs_columns(stream, in_view=in_view):
                return replace(transition(stream, Trigger.CANCELLED), columns=None, filters=())
            if stream.phase is Phase.STALE and cause is not Cause.HEAD:
                return stream
            return self.describer.with_columns(stream, found, cause, in_view=in_view, reopen=reopen)
        except Gap as gap:
            if old is None and found.pin.rows == 0 and not in_view and cause is not Cause.HEAD:
                return None  # No row was lost, and the commit that replaced this version brings the type.
            return self._lost(stream, gap, found.commit)

    def _views(
        self, partition: str, snapshot: Snapshot, streams: Mapping[str, Stream], cause: Cause
    ) -> dict[str, Stream]:
        withdrawn = {
            id: s
            for id, s in streams.items()
            if s.kind is Kind.VIEW and s.selected and s.name not in self._paths
        }
        found = {
            id: replace(transition(view, Trigger.CANCELLED), selected=False) for id, view in withdrawn.items()
        }
        for name, path in self._paths.items():
            if cause is Cause.COMMIT:
                path = self._paths[name] = rebound(name, path, snapshot)
            view = replace(
                streams.get(view_id(name)) or Stream(Kind.VIEW, name, partition), selected=True, path=path
            )
            stale = [
                stream for id in path.types if (stream := streams.get(id)) and stream.phase is Phase.STALE
            ]
            if stale and cause is not Cause.HEAD:  # The columns of a stale input are not known.
                view = transition(view, Trigger.DIFF_IMPOSSIBLE, stale[0].reason)
            elif all(id in snapshot.pins for id in path.types) or view.columns is None:
                listed = self._settings.views[name].properties is not None
                filters = for_view([streams.get(id) for id in path.types])
                view = replace(view, columns=view_columns(name, listed, path, streams), filters=filters)
            found[view_id(name)] = view
        return found

    def _change(self, id: str, new: Stream, commit: Commit, cause: Cause) -> None:
        sequencer = self._sequencer
        checkpoint, old = sequencer.checkpoint, sequencer.streams.get(id)
        new_hash_key = checkpoint.hash_key_id != self._rules.hash_key_id
        situation = Situation(
            cause,
            commit,
            checkpoint.offsets.get(new.partition),
            self._settings,
            new_hash_key,
            sequencer.sink.deletes_old_keys,
            sequencer.sink.has_topics,
        )
        if is_starting(old, new):
            new = started(old, new, *self.topics.topic_for(id, new), situation)
        if (
            new.selected
            and new.topic
            and not new.key
            and (cause is not Cause.COMMIT or not old or old.key or old.dropped)
        ):
            sequencer.sink.require_kept(new.topic)
        new, change = evolve(old, new, situation)
        if sequencer.sink.truncates:
            new = started_again(old, new)
        if change:
            record = schema_record(id, new, change, commit, checkpoint.seq + 1, now_ms())
            sequencer.announce("schema", {"id": record["type"]["id"]}, record)
        sequencer.apply(StreamChanged(id, new))
