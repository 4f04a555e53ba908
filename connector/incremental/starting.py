"""Decides which snapshots are incremental."""

from collections.abc import Iterable, Mapping

from ...store.model import Source
from ..catalog.evolution import is_starting
from ..publishing.sequencer import Sequencer
from ..state.checkpoint import Incremental, Phase, ResyncReason, Stream
from ..state.updates.incremental import IncrementalBegan


def is_possible(source: Source, stream: Stream) -> bool:
    """A server gives rows only at its head. Without a key, a row that is sent again would count twice."""
    return source.can_compare_any_commits() and bool(stream.key) and not stream.dropped


def is_chosen(sequencer: Sequencer, source: Source, stream: Stream) -> bool:
    """A sink without topics has a consumer that builds on a whole snapshot, so it gets none in chunks."""
    is_wanted = sequencer.settings.snapshot.incremental and sequencer.topics is not None
    return is_wanted and is_possible(source, stream)


def resnapshot(id: str) -> IncrementalBegan:
    return IncrementalBegan(id, Incremental(ResyncReason.RESNAPSHOT, deletes=True))


def for_newly_selected(
    sequencer: Sequencer, source: Source, partition: str, before: Mapping[str, Stream]
) -> list[IncrementalBegan]:
    """In place of the snapshots of the streams that were not selected `before` the settings were applied."""
    streams = sequencer.checkpoint.streams_in(partition)
    return for_pending(sequencer, source, [id for id in streams if is_starting(before.get(id), streams[id])])


def for_pending(sequencer: Sequencer, source: Source, ids: Iterable[str]) -> list[IncrementalBegan]:
    """In place of the snapshots that these streams have pending."""
    streams = {id: sequencer.streams[id] for id in ids}
    return [
        IncrementalBegan(id, Incremental(stream.reason, deletes=stream.phase is Phase.RECONCILE))
        for id, stream in streams.items()
        if stream.phase in (Phase.SNAPSHOT, Phase.RECONCILE) and is_chosen(sequencer, source, stream)
    ]
