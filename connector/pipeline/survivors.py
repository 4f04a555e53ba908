"""After a gap, brings stale streams up to date at the first version that survives, so that they follow each later commit.

That is done just before the first commit that they could follow. A stream that no such commit changes waits for the head.
"""

from collections.abc import Collection, Mapping

from ...store.model import Partition, Snapshot
from ..catalog.evolution import Occasion
from ..state.checkpoint import Phase, Stream
from ..state.updates.offsets import SettingsApplied
from .context import Context
from .partitions import reconcile_at


def reconcile_before_commit(context: Context, name: str, before: Snapshot, changed: Collection[str]) -> bool:
    """Whether streams are now to be reconciled at the offset, whose tables are `before`. The commit then waits."""
    partition, stale = context.partitions[name], context.checkpoint.streams_in(name, Phase.STALE)
    if not stale or not partition.can_compare_any_commits() or context.checkpoint.offsets[name].bridge:
        return False
    ready = [id for id in stale if _could_follow(context, id, before, changed)]
    if not ready:
        return False
    if not _go_together(context, name, stale):
        context.recovery.reach_survivor(name, ready)
        context.schemas.track(name, partition, before, ready, Occasion.HEAD)
        return True
    may_all_go = all(context.recovery.goes_on_from_survivor(id, before.commit) for id in stale)
    if not may_all_go or not _can_be_read(partition, before, before.pins):
        return False
    context.recovery.reach_survivor(name, stale)
    reconcile_at(context, name, before, stale)
    context.apply(SettingsApplied(name))
    return True


def _could_follow(context: Context, id: str, before: Snapshot, changed: Collection[str]) -> bool:
    stream = context.streams[id]
    inputs = stream.inputs(id)
    if set(inputs).isdisjoint(changed) or not context.recovery.goes_on_from_survivor(id, before.commit):
        return False
    return _can_be_read(context.partitions[stream.partition], before, inputs)


def _go_together(context: Context, name: str, stale: Mapping[str, Stream]) -> bool:
    """A view's columns are those of its inputs, and after lost commits any type may have come or gone."""
    has_view = any(stream.path or not stream.selected for stream in stale.values())
    return has_view or context.checkpoint.offsets[name].recheck


def _can_be_read(partition: Partition, snapshot: Snapshot, types: Collection[str]) -> bool:
    pins = [snapshot.pins.get(type) for type in types]
    return all(pins) and partition.gap_in(pins) is None
