"""Runs the connector's next commit, or its pending snapshot, as `run` would, and throws the records away."""

from collections.abc import Iterator, Sequence
from functools import cache

from ...store.model import Source
from ..formats.events import Message
from ..formats.refusals import Limit
from ..formats.registry_access import RegistryAccess
from ..pipeline.options import Options
from ..runtime.runner import ONE_POLL, Runner
from ..runtime.target import SinkTarget
from ..settings.model import Settings
from ..sinks.encoding import Encoder, EncodingSink
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Step
from ..sinks.topic_store import StoredColumns, TopicStore
from ..state.checkpoint import Checkpoint, Topic
from ..telemetry.metrics import Metrics, Tally


class _DryRunSink(EncodingSink, TopicStore):
    """Refuses the records that Kafka would, and reads the real topics. It creates and writes nothing."""

    committed: Checkpoint | None = None

    def __init__(self, settings: Settings, topics: Topics, metrics: Metrics) -> None:
        self._topics, self._metrics = topics, metrics
        self._limit = cache(self._limit_of)
        self.encoder = Encoder(settings, metrics, self._limit, RegistryAccess.TEST)

    def load(self) -> Checkpoint | None:
        return self.committed

    def write(self, step: Step) -> None:
        tally = Tally(step.commits)
        for encoded in (each for record in step.records for each in self.encoder.records(record)):
            if isinstance(encoded, Message):
                encoded.require_fits(self._limit(encoded.topic))
            tally.add(encoded)
        self.committed = step.checkpoint
        self._metrics.delivered(tally)

    def require_kept(self, topic: Topic) -> None:
        if self._find(topic.name):
            self._topics.require_kept(topic)

    def is_empty(self, topic: Topic) -> bool:
        return not self._topics.holds_records(topic.name)

    def open_topics(self, names: Sequence[str], *, keyless: bool = False) -> list[tuple[Topic, bool]]:
        found, partitions = self._topics.describe(names)(), self._topics.clients.settings.topic_partitions
        topics = [found.get(name) or Topic(name, None, partitions) for name in names]
        return [(topic, topic.name in found and not self.is_empty(topic)) for topic in topics]

    def read_back(self, topic: str) -> Iterator[StoredColumns]:
        return self._topics.replay(topic)

    def _find(self, name: str) -> Topic | None:
        return self._topics.describe([name])().get(name)

    def _limit_of(self, name: str) -> Limit:
        return self._topics.limit(name) if self._find(name) else self._topics.limit_once_created(name)


class Rehearsal:
    """Raises whatever would halt the connector. `metrics` counts what would have been published."""

    def __init__(
        self, settings: Settings, source: Source, checkpoint: Checkpoint | None, topics: Topics
    ) -> None:
        settings = settings.model_copy(update={"on_halt": "exit"})
        self.metrics = Metrics(settings.connector)
        self._sink = _DryRunSink(settings, topics, self.metrics)
        target = SinkTarget(source, self._sink, start=checkpoint)
        self._runner = Runner(settings, self.metrics, target, Options(one_commit_each=True), ONE_POLL)
        self._runner.open()
        self._steps = self._runner.running()

    def begin(self) -> Checkpoint:
        """Runs up to the first step, whose checkpoint names the topics."""
        for _ in self._steps:
            if self._sink.committed and not self._runner.failure:
                break
        return self._runner.open().state.checkpoint

    def finish(self) -> Checkpoint:
        for _ in self._steps:
            pass
        return self._runner.open().state.checkpoint

    def close(self) -> None:
        self._steps.close()
