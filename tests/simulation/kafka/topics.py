"""The topics of the model: their ids, settings and partitions, and what each refuses."""

import random
import re
from dataclasses import dataclass

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, KafkaError, Uuid

from tests.simulation.kafka.errors import failure
from tests.simulation.kafka.log import Log
from tests.simulation.kafka.message import Message

DEFAULTS = {
    "cleanup.policy": "delete",
    "delete.retention.ms": "86400000",
    "max.message.bytes": "1048588",
    "message.timestamp.type": "CreateTime",
    "min.compaction.lag.ms": "0",
    "min.insync.replicas": "1",
    "retention.bytes": "-1",
    "retention.ms": "604800000",
}
BATCH_HEADER = 61
_LEGAL_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")


@dataclass
class Topic:
    id: Uuid
    config: dict[str, str]
    logs: list[Log]

    @property
    def is_compacted(self) -> bool:
        return "compact" in self.config["cleanup.policy"]

    def append(self, partition: int, batch: list[Message], producer_id: int | None, ms: int) -> list[Message]:
        size = BATCH_HEADER + sum(message.stored_bytes for message in batch)
        if size > int(self.config["max.message.bytes"]):
            raise failure(KafkaError.MSG_SIZE_TOO_LARGE)
        if self.is_compacted and any(message.key() is None for message in batch):
            raise failure(KafkaError.INVALID_RECORD)
        stamps = self.config["message.timestamp.type"] == "LogAppendTime"
        return self.logs[partition].append(
            batch, producer_id, (TIMESTAMP_LOG_APPEND_TIME, ms) if stamps else None
        )


class Topics(dict[str, Topic]):
    """By name. Asking for a missing one raises what a broker would answer."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def __missing__(self, name: str) -> Topic:
        raise failure(KafkaError.UNKNOWN_TOPIC_OR_PART)

    def log(self, name: str, partition: int) -> Log | None:
        logs = self[name].logs if name in self else ()
        return logs[partition] if partition < len(logs) else None

    def require_creatable(self, name: str, replicas: int) -> None:
        if name in self:
            raise failure(KafkaError.TOPIC_ALREADY_EXISTS, f"Topic '{name}' already exists.")
        if not _LEGAL_NAME.fullmatch(name):
            raise failure(KafkaError.TOPIC_EXCEPTION, f"Topic name is invalid: '{name}'")
        unified = name.replace(".", "_")
        for other in self:
            if other.replace(".", "_") == unified:
                raise failure(
                    KafkaError.TOPIC_EXCEPTION, f"Topic '{name}' collides with existing topic: {other}"
                )
        if replicas > 1:
            raise failure(
                KafkaError.INVALID_REPLICATION_FACTOR, "The replication factor exceeds the number of brokers."
            )

    def create(self, name: str, partitions: int, config: dict) -> None:
        """A request that arrives late may find the topic there, and then changes nothing."""
        id = Uuid(self._rng.getrandbits(63), self._rng.getrandbits(63))
        chosen = {key: str(value) for key, value in config.items()}
        self.setdefault(name, Topic(id, DEFAULTS | chosen, [Log(at) for at in range(max(partitions, 1))]))
