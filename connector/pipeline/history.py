"""Looks at one partition at any of its commits, under the settings' rules."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from ...feed.emit import Emit, ScanOptions
from ...feed.snapshots import changed_types
from ...store.model import Commit, Snapshot, Type
from ..catalog.evolution import Occasion
from ..catalog.rules import Rules, masks_key
from ..scan.reads import read_rows, scan_options
from ..scan.withholding import withholding_values
from ..state.checkpoint import Stream
from ..state.state import Stage, Turn
from ..state.updates.offsets import BridgeAsked, PartitionFollowed, SettingsApplied
from ..state.updates.streams import StreamForgotten
from ..state.updates.turns import WorkFound
from .context import Context
from .planner import in_order


class History:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        context.list_partitions()
        self.partition = context.partitions.get(name) or context.source.only_partition()

    @property
    def rules(self) -> Rules:
        return self._context.rules

    @property
    def scan_options(self) -> ScanOptions:
        return self._context.scan_options

    @property
    def is_followed(self) -> bool:
        return self._context.follows(self._name)

    def selects(self, type: Type) -> bool:
        """Rules are written with the names that types have at the head."""
        head = self.partition.snapshot(self.partition.head()).pins.get(type.id) if self.rules.all else None
        return self.rules.selects_name(head.type.name if head else type.name)

    def withholding_values(self, commit: Commit) -> AbstractContextManager[None]:
        """The scanner keeps values out of its errors itself, so this is for the reads that bypass it."""
        hides = any(map(masks_key, self._context.streams.values()))
        return withholding_values(self.partition.name, commit, if_hidden=hides)

    def streams(self, snapshot: Snapshot, among: Collection[str] | None = None) -> dict[str, Stream]:
        """The selected streams as they are at this snapshot, in order. `among` limits the types, by id."""
        context, only = self._context, self._context.options.only_type
        context.apply(*map(StreamForgotten, context.streams), PartitionFollowed(self._name, snapshot.commit))
        ids = [id for id in snapshot.pins if only in (None, id) and (among is None or id in among)]
        context.schemas.track(self._name, self.partition, snapshot, ids, Occasion.START)
        context.sequencer.write()
        selected = [id for id, stream in context.streams.items() if stream.selected]
        return {id: context.streams[id] for id in in_order(context.checkpoint, selected)}

    def options_between(self, before: Snapshot, after: Snapshot, id: str) -> ScanOptions | None:
        """For comparing a type at two snapshots under the rules. None if it is not selected."""
        was, now = self._options_at(before, id), self._options_at(after, id)
        if was is None or now is None:
            return None
        return replace(
            self.scan_options,
            hidden_before=was.hidden_after,
            hidden_after=now.hidden_after,
            ignored_before=was.ignored_after,
            ignored_after=now.ignored_after,
            where_before=was.where_after,
            where_after=now.where_after,
        )

    def rows(self, snapshot: Snapshot) -> Iterator[tuple[Stream, Emit]]:
        for id, stream in self.streams(snapshot).items():
            for batch in self._context.scanner.scan(
                read_rows(id, stream, snapshot.commit, self.scan_options)
            ):
                yield stream, batch

    def plan_diff(self, old: Commit, new: Commit) -> None:
        """The pipeline's next steps publish the net changes as one commit, and `is_diffing` until they have."""
        name, before = self._name, self.partition.snapshot(old)
        changed = {type.id for type in changed_types(before, self.partition.snapshot(new))}
        self.streams(before, None if self.rules.has_views else changed)
        self._context.apply(
            SettingsApplied(name), BridgeAsked(name, old, new), WorkFound(Turn(name, Stage.BACKLOG, ()))
        )

    @property
    def is_diffing(self) -> bool:
        return self._context.checkpoint.offsets[self._name].bridge is not None

    def _options_at(self, snapshot: Snapshot, id: str) -> ScanOptions | None:
        """What the rules leave out of the type at this snapshot, or None if it is not selected."""
        pin = snapshot.pins.get(id)
        if not (self.rules.all and pin and pin.rows != 0):
            return ScanOptions() if pin is None or self.selects(pin.type) else None
        stream = self.streams(snapshot, [id]).get(id)
        return stream and scan_options(stream, ScanOptions())
