"""One period as the connector's owner: from fencing its predecessor to the first failure in Kafka."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...store.errors import NoBranch, Unreachable, branch_deleted
from ...store.model import Partition, Source
from ..formats.by_name import open_format
from ..pipeline.identity import check_source
from ..pipeline.options import Options
from ..pipeline.pipeline import Pipeline, check_start
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint, require_no_history
from ..sinks.kafka.sink import KafkaSink
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from ..state.state import Request, State
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers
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


class Session:
    """The pipeline runs on the caller's thread, and `close` ends the sink's, so no thread outlives the session."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        topics: Topics,
        metrics: Metrics,
        scope: Scope,
        workers: Workers,
    ) -> None:
        self._settings, self._source, self._topics, self._metrics = settings, source, topics, metrics
        self.sink, self._scope = KafkaSink(topics, metrics, workers), scope
        self._pipeline: Pipeline | None = None
        self.is_running = False

    @property
    def state(self) -> State | None:
        """The pipeline's state, which may be ahead of what is delivered."""
        return pipeline.state if (pipeline := self._pipeline) else None

    @property
    def partitions(self) -> Mapping[str, Partition]:
        """As of the last poll, which spares a listing of the folder."""
        pipeline = self._pipeline
        return pipeline.partitions if pipeline else self._source.partitions()

    def load(self) -> None:
        if checkpoint := self.sink.load():
            check_source(checkpoint, self._settings, self._source)
            expected = checkpoint.data_topics
            self._topics.require_same(expected, self._topics.describe([topic.name for topic in expected])())
        else:
            require_no_history(self._topics)

    def run(self, stopped: Callable[[], bool], requests: Callable[[], Sequence[Request]]) -> bool:
        """Publishes up to the head. False if there was nothing to do."""
        self.is_running = True
        try:
            self._pipeline = self._pipeline or self._new_pipeline()
            return self._pipeline.run(stopped, requests, follow=self._scope.follow)
        except BaseException:
            self._pipeline = None  # Its state may be ahead of what the sink has delivered.
            raise
        finally:
            self.is_running = False

    def _new_pipeline(self) -> Pipeline:
        options = Options(
            take_turns=not self._scope.once,
            hold_partitions=self._settings.holds_tables,
            only_partitions=self._scope.partitions,
        )
        return Pipeline(self._settings, self._source, self.sink.committed, self.sink, self._metrics, options)

    def close(self) -> None:
        self.sink.close()
