"""How a session begins. That is one period as the owner: from fencing the last one to the first failure in Kafka."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ...store.errors import NoBranch, Unreachable, branch_deleted
from ...store.model import Source
from ..formats.by_name import open_format
from ..pipeline.identity import check_source
from ..pipeline.pipeline import check_start
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint, require_no_history
from ..sinks.kafka.sink import KafkaSink
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from ..workers.ray_cluster import require_usable


def open_followed(settings: Settings, connect: Callable[[], Topics]) -> Source:
    """Opens the source. If its branch is missing but has a checkpoint, the error says that the branch was deleted."""
    try:
        return settings.open_source()
    except NoBranch as error:
        with suppress(Unreachable):
            checkpoint = read_checkpoint(connect(), settled=False)
            if checkpoint and checkpoint.source.branch == settings.source.branch:
                raise branch_deleted(settings.source.branch, settings.uri) from error
        raise


def validate(
    settings: Settings, source: Source, checkpoint: Checkpoint | None, topics: Topics | None = None
) -> None:
    """Refuses what cannot work. It comes before fencing, so that a mistake cannot stop the running connector."""
    if checkpoint:
        check_source(checkpoint, settings, source)
    open_format(settings)
    if settings.ray.address:
        require_usable(settings)
    check_start(settings, source, checkpoint, topics.holds_records if topics else None)


@dataclass(frozen=True)
class Scope:
    """How much a service is to do. The commands that stand in for a connector do less than it does."""

    once: bool = False  # It stops when it has caught up.
    follow: bool = True  # False finishes what the checkpoint has begun, and takes no new commit.
    partitions: frozenset[str] | None = None  # None means all.


def open_session(settings: Settings, source: Source, topics: Topics, sink: KafkaSink) -> None:
    """Loads the checkpoint, which fences the last owner, and refuses topics that do not fit it."""
    if checkpoint := sink.load():
        check_source(checkpoint, settings, source)
        sink.lost_topics.look(checkpoint)
    else:
        require_no_history(topics)
