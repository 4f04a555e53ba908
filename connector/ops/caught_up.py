"""Decides whether a checkpoint covers all that a source held at one moment, for `status --wait`."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from ...store.address import address_of
from ...store.concurrently import for_each
from ...store.errors import Replaced
from ...store.model import Commit, Source
from ..catalog.rules import Rules, selected_by
from ..catalog.source_rules import check_against_source
from ..runtime.lag import describe_unmerged, heads_of, measure_lag, unmerged_writes
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint, Offset
from .branch_status import BranchHeads

log = logging.getLogger("omnifeed")


class HeadsToReach:
    """The source's heads at the time this is created. They stay fixed, since a busy source's head keeps moving."""

    def __init__(self, settings: Settings, source: Source) -> None:
        self._settings, self._source = settings, source
        partitions = source.partitions()
        if source.has_arrivals():  # One that cannot be read may still be arriving, so it is waited for.
            self._heads = heads_of(source)
        else:
            self._heads = for_each(partitions, lambda name: partitions[name].head(), remote=source.remote)
        self._partitions, self._unmerged = partitions, unmerged_writes(partitions, None)
        self._has_named_unmerged = False
        self._rules: Rules | None = None
        self._branches = BranchHeads(settings, source)

    def is_reached_by(self, checkpoint: Checkpoint) -> bool:
        if _has_pending_work(checkpoint):
            return False
        if not self._branches.are_reached_by(checkpoint):
            return False
        if any(self.not_followed(checkpoint)) or self._waits_for_merge(checkpoint):
            return False
        if not measure_lag(self._source, checkpoint).commits:
            return True
        offsets = checkpoint.trunk_offsets
        dropped = offsets.keys() - self._heads.keys() - self._source.partitions().keys()
        is_unreadable = not self._heads.keys() >= self._partitions.keys() & offsets.keys()
        return not (dropped or is_unreadable) and all(
            _has_reached(offsets[name], head) for name, head in self._heads.items() if name in offsets
        )

    def not_followed(self, checkpoint: Checkpoint) -> Iterator[str]:
        """The selected tables, types and views that the connector has not begun to publish."""
        streams = checkpoint.trunk_streams.values()
        published = {stream.name for stream in streams if stream.selected}
        yield from (view for view in self._settings.views if view not in published)
        if self._source.has_arrivals():
            yield from self._not_started(checkpoint)
            return
        for name, rules in self._candidates(checkpoint).items():
            if name not in published and self._selects(checkpoint, name, rules):
                yield name

    def _not_started(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Of many sources, and of their tables."""
        for name in (self._partitions.keys() & self._source.partitions().keys()) - checkpoint.offsets.keys():
            address = address_of(name)
            if address.table is None or self._selects(checkpoint, address.table, {}):
                yield str(address)

    def _candidates(self, checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
        """The tables or types that the settings might select, each with the rules that are bound to it."""
        streams = checkpoint.trunk_streams.values()
        if not self._source.is_one_history():
            bound = {stream.name: stream.rules for stream in streams}
            return {name: bound.get(name, {}) for name in self._source.partitions() if name in self._heads}
        if self._chooses_types:
            return {stream.name: stream.rules for stream in streams if not (stream.dropped or stream.path)}
        return {}

    def _waits_for_merge(self, checkpoint: Checkpoint) -> bool:
        """Whether some of the rows that were in a MemWAL still are. The commit that merges them must be published too."""
        waiting = {name: self._partitions[name] for name in self._unmerged}
        for name, partition in waiting.items():
            with suppress(Replaced):
                self._heads[name] = partition.head()
        still = unmerged_writes(waiting, checkpoint)
        self._unmerged = {name: left for name in still if (left := still[name] & self._unmerged[name])}
        if self._unmerged and not self._has_named_unmerged:
            self._has_named_unmerged = True
            log.info("%s", describe_unmerged(sorted(waiting[name].name for name in self._unmerged)))
        return bool(self._unmerged)

    @property
    def _chooses_types(self) -> bool:
        return bool(self._settings.select.types or self._settings.select.exclude_types)

    def _selects(self, checkpoint: Checkpoint, name: str, bound: dict[str, str]) -> bool:
        """If the settings select no types, the command may lack the settings file, so the checkpoint's rules decide."""
        if not self._chooses_types:
            return selected_by(checkpoint.rules, name)
        if self._rules is None:
            self._rules = Rules(self._settings, checkpoint.rules)
            check_against_source(self._rules, self._source, self._settings.views, checkpoint.streams)
        return self._rules.selects(self._rules.bind_type(bound, name))


def _has_pending_work(checkpoint: Checkpoint) -> bool:
    if not all(stream.is_settled for stream in checkpoint.streams.values()):
        return True
    return any(offset.bridge or offset.recheck for offset in checkpoint.offsets.values())


def _has_reached(offset: Offset, head: Commit) -> bool:
    """Compares times too, since a recreated table has lower version numbers but later times."""
    return offset.commit.version >= head.version and offset.commit.created_at >= head.created_at
