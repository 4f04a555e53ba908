"""Gives incremental snapshots their place between a partition's commits."""

from ...store.errors import Gap
from ..incremental.starting import for_newly_selected
from ..state.phases import Trigger
from ..state.state import Stage, Turn
from ..state.updates.streams import Triggered
from ..state.updates.turns import WorkFound
from . import partitions
from .context import Context


def apply_settings(context: Context, name: str) -> None:
    """Unless a reset has asked for them, the snapshots of the streams that start here may be incremental."""
    before, is_reset = context.checkpoint.streams_in(name), context.checkpoint.offsets[name].recheck
    partitions.apply_settings(context, name)
    if not is_reset:
        context.apply(*for_newly_selected(context.sequencer, context.source, name, before))


def publish(context: Context, name: str, id: str) -> None:
    """Publishes a chunk, and has the commits listed that have come meanwhile."""
    try:
        context.snapshotter.publish_next(id)
    except Gap as gap:
        _pass_gap(context, name, id, gap)
        context.apply(WorkFound(Turn(name, Stage.BACKLOG, None)))
        return
    is_time = context.listing_pace.is_due(name)
    context.apply(WorkFound(Turn(name, Stage.BACKLOG, None if is_time else ())))


def _pass_gap(context: Context, name: str, id: str, gap: Gap) -> None:
    """A cleanup has removed the offset's own version. The commits that follow it find out whether anything was lost."""
    commit, snapshot = context.checkpoint.offsets[name].commit, context.streams[id].incremental
    assert snapshot
    if context.state.follow and context.partitions[name].commits(commit):
        return
    if snapshot.is_whole:  # An ordinary snapshot knows the way on, and a resnapshot is allowed to take it.
        context.apply(Triggered(id, Trigger.KEYS_OUTDATED, snapshot.reason))
    else:
        context.recovery.lose(id, gap, commit)
