"""The model's `AdminClient`. Its futures are done by the time that they are returned."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from confluent_kafka import IsolationLevel, KafkaError, KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, OffsetSpec, ResourceType

from tests.simulation.kafka.client import Client
from tests.simulation.kafka.errors import failure
from tests.simulation.kafka.faults import Kind
from tests.simulation.kafka.log import Log
from tests.simulation.kafka.topics import DEFAULTS


class AdminClient(Client):
    def poll(self, timeout=None) -> int:
        return 0

    def describe_cluster(self, **_options) -> Future:
        return self._answer(lambda: SimpleNamespace(nodes=[SimpleNamespace(id=1)]))

    def describe_topics(self, topics, **_options) -> dict[str, Future]:
        return {name: self._answer(self._describe, name) for name in topics.topic_names}

    def create_topics(self, new_topics, *, validate_only=False, **_options) -> dict[str, Future]:
        return {new.topic: self._answer(self._create, new, validate_only) for new in new_topics}

    def delete_topics(self, names, **_options) -> dict[str, Future]:
        return {name: self._answer(self._delete, name) for name in names}

    def create_partitions(self, requests, **_options) -> dict[str, Future]:
        return {each.topic: self._answer(self._grow, each.topic, each.new_total_count) for each in requests}

    def describe_configs(self, resources, **_options) -> dict[object, Future]:
        return {resource: self._answer(self._config, resource) for resource in resources}

    def incremental_alter_configs(self, resources, **_options) -> dict[object, Future]:
        return {resource: self._answer(self._alter, resource) for resource in resources}

    def list_offsets(self, query, *, isolation_level=None, **_options) -> dict[object, Future]:
        committed = isolation_level == IsolationLevel.READ_COMMITTED
        return {at: self._answer(self._offset, at, spec, committed) for at, spec in query.items()}

    def _answer(self, work: Callable, *arguments) -> Future:
        future = Future()
        with self._request():
            try:
                future.set_result(work(*arguments))
            except KafkaException as error:
                future.set_exception(error)
        return future

    def _describe(self, name):
        topic = self._model.topics[name]
        partitions = [SimpleNamespace(id=partition) for partition in range(len(topic.logs))]
        return SimpleNamespace(
            name=name, topic_id=topic.id, partitions=partitions, authorized_operations=None
        )

    def _create(self, new, validate_only) -> None:
        topics = self._model.topics
        topics.require_creatable(new.topic, new.replication_factor)
        if not validate_only:
            create = partial(topics.create, new.topic, new.num_partitions, new.config or {})
            self._write(create, Kind.CREATE_TOPIC, new.topic)

    def _delete(self, name) -> None:
        if self._model.topics.pop(name, None) is None:
            raise failure(KafkaError.UNKNOWN_TOPIC_OR_PART)

    def _grow(self, name, count) -> None:
        logs = self._model.topics[name].logs
        if count <= len(logs):
            raise failure(KafkaError.INVALID_PARTITIONS)
        logs += [Log(at) for at in range(len(logs), count)]

    def _config(self, resource) -> dict[str, ConfigEntry]:
        if resource.restype == ResourceType.BROKER:
            config = {"message.max.bytes": DEFAULTS["max.message.bytes"]}
        else:
            config = self._model.topics[resource.name].config
        return {name: ConfigEntry(name, value) for name, value in config.items()}

    def _alter(self, resource) -> None:
        for entry in resource.incremental_configs:
            if entry.incremental_operation != AlterConfigOpType.SET:
                raise NotImplementedError("The model can only set a topic's settings.")
            self._model.topics[resource.name].config[entry.name] = entry.value

    def _offset(self, at, spec, committed):
        log = self._model.topics.log(at.topic, at.partition)
        if log is None:
            raise failure(KafkaError.UNKNOWN_TOPIC_OR_PART)
        if spec is not OffsetSpec.latest():
            raise NotImplementedError("The model lists only the latest offsets.")
        return SimpleNamespace(offset=log.visible_end(committed))
