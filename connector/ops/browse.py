"""Reads a source's history under the settings' rules, for the commands that publish nothing to Kafka."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from ...feed.emit import Emit
from ...feed.snapshots import changed_types
from ...store.errors import Gap, NotServed, UsageError
from ...store.model import Commit, Partition, Snapshot, Source, Type
from ..catalog.evolution import Cause
from ..catalog.patterns import matches
from ..catalog.rules import TYPES, Rule, Rules, masks_key
from ..pipeline.pipeline import Pipeline
from ..pipeline.planner import in_order
from ..pipeline.tasks import read_rows
from ..pipeline.withholding import withholding_values
from ..settings.model import Settings
from ..sinks.sink import Sink
from ..state.advance import Configured, OffsetMoved, StreamChanged, TurnChanged
from ..state.checkpoint import Checkpoint, Offset, Phase, Stream
from ..state.state import Stage, Turn
from ..telemetry.metrics import Metrics


@contextmanager
def explaining_gaps() -> Iterator[None]:
    """Replaces a gap's advice, since `on_gap` cannot help a command that was asked for a specific commit."""
    try:
        yield
    except NotServed:
        raise
    except Gap as gap:
        cause = gap.__cause__ if isinstance(gap.__cause__, Gap) else gap
        raise Gap(f"{cause} Choose a later commit: `omnifeed log` shows which can be read.") from gap


def dry_run(settings: Settings, source: Source, checkpoint: Checkpoint | None) -> Checkpoint:
    """Runs the pipeline up to its first event or commit without publishing, and returns the resulting checkpoint."""
    pipeline = Pipeline(settings, source, checkpoint, sink := Sink(), Metrics(settings.connector))
    pipeline.run(lambda: sink.committed is not None)
    return pipeline.context.checkpoint


class Browser:
    """Looks at one partition of a source, at any of its commits."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        name: str,
        sink: Sink | None = None,
        metrics: Metrics | None = None,
        *,
        views_only: bool = False,
        without_views: bool = False,
    ) -> None:
        checkpoint = None
        # Mark the rules that select views as validated. Without the views, they would be refused for matching nothing.
        if without_views:
            named = {
                Rule(TYPES, p).key: False for p in settings.select.types if matches(p, settings.views, True)
            }
            rules = Rules(settings, {}).partition_by
            named |= {key: False for key, (type, _) in rules.items() if matches(type, settings.views, True)}
            checkpoint = Checkpoint(
                source.identity, source.route, settings.format, rules=named, follows_namespaces=True
            )
            settings = settings.model_copy(update={"views": {}})
        settings = settings.model_copy(update={"on_gap": "stop", "on_schema_change": "announce"})
        metrics = metrics or Metrics(settings.connector, exported=False)
        self._pipeline = Pipeline(
            settings, source, checkpoint, sink or Sink(), metrics, views_only=views_only
        )
        self.context, self._name = self._pipeline.context, name
        self.context.partitions = source.partitions()
        self.partition: Partition = self.context.partitions.get(name) or source.only_partition()

    @classmethod
    def of_partitions(
        cls, settings: Settings, source: Source, *, views_only: bool = False
    ) -> dict[str, Browser]:
        """A browser for each partition, except a folder's tables that are not selected."""
        browsers = {
            name: cls(settings, source, name, views_only=views_only, without_views=not views_only)
            for name in source.partitions()
        }
        return {name: browser for name, browser in browsers.items() if browser.context.follows(name)}

    def selects(self, type: Type) -> bool:
        """Rules are written with the names that types have at the head."""
        rules = self.context.rules
        head = self.partition.snapshot(self.partition.head()).pins.get(type.id) if rules.all else None
        return rules.selects_name(head.type.name if head else type.name)

    def withholding_values(self, commit: Commit) -> AbstractContextManager[None]:
        """The scanner keeps values out of its errors itself, so this is for the reads that bypass it."""
        hides = any(map(masks_key, self.context.streams.values()))
        return withholding_values(self.partition.name, commit, if_hidden=hides)

    def streams(self, snapshot: Snapshot, among: Collection[str] | None = None) -> dict[str, Stream]:
        """The selected streams as they are at this snapshot, in order. `among` limits the types, by id."""
        context = self.context
        context.apply(
            *(StreamChanged(id, None) for id in context.streams),
            OffsetMoved(self._name, Offset(snapshot.commit)),
        )
        ids = [
            id for id in snapshot.pins if context.only_type in (None, id) and (among is None or id in among)
        ]
        context.schemas.track(self._name, self.partition, snapshot, ids, Cause.START)
        context.write()
        selected = in_order(
            context.checkpoint, (id for id, stream in context.streams.items() if stream.selected)
        )
        return {id: context.streams[id] for id in selected}

    def rows(self, snapshot: Snapshot) -> Iterator[tuple[Stream, Emit]]:
        for id, stream in self.streams(snapshot).items():
            for batch in self.context.scanner.scan(
                read_rows(id, stream, snapshot.commit, self.context.scan_options), self.partition
            ):
                yield stream, batch

    def publish_diff(self, old: Commit, new: Commit) -> None:
        """Gives the sink the net changes, as one commit."""
        context, name, before = self.context, self._name, self.partition.snapshot(old)
        changed = {type.id for type in changed_types(before, self.partition.snapshot(new))}
        self.streams(before, None if context.rules.has_views else changed)
        context.apply(
            OffsetMoved(name, Offset(old, bridge=new)),
            Configured(name),
            TurnChanged(name, Turn(name, Stage.BACKLOG, ())),
        )
        while context.checkpoint.offsets[name].bridge:
            self._pipeline.step()
        if unmatched := [stream.name for stream in context.streams.values() if stream.phase is Phase.STALE]:
            raise UsageError(
                f"The key of {unmatched[0]} is not the same at {old.id} and {new.id}, so its rows cannot be "
                "matched. Choose two commits with the same key."
            )
