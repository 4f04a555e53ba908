"""What the model's three clients have in common."""

from collections.abc import Callable
from types import SimpleNamespace

from confluent_kafka import KafkaError

from tests.simulation.kafka.faults import Kind
from tests.simulation.kafka.model import Model


class Client:
    def __init__(self, model: Model, config: dict) -> None:
        self._model, self._settings, self._process = model, config, model.process

    def list_topics(self, topic=None, timeout=None):
        with self._request():
            names = [topic] if topic else list(self._model.topics)
            return SimpleNamespace(topics={name: self._metadata(name) for name in names})

    def _metadata(self, name: str):
        if name not in self._model.topics:
            return SimpleNamespace(
                topic=name, partitions={}, error=KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART)
            )
        partitions = {id: SimpleNamespace(id=id) for id in range(len(self._model.topics[name].logs))}
        return SimpleNamespace(topic=name, partitions=partitions, error=None)

    def _request(self):
        return self._model.request(self._process)

    def _write(self, apply: Callable, kind: Kind, subject: str, partition: int | None = None):
        try:
            return self._model.writes.make(self._process, apply, kind, subject, partition)
        finally:
            self._model.changed.notify_all()

    def _wait(self, seconds: float) -> None:
        if seconds > 0:
            self._model.clock.wait(self._model.changed, seconds)

    def _flag(self, name: str) -> bool:
        return str(self._settings.get(name)).lower() == "true"
