"""The records that a producer has accepted and not yet sent, and how they are cut into batches."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from confluent_kafka import KafkaError

from tests.simulation.kafka.errors import failure
from tests.simulation.kafka.message import Message
from tests.simulation.kafka.topics import BATCH_HEADER


class Queued(NamedTuple):
    message: Message
    on_delivery: Callable | None
    size: int


class SendQueue:
    def __init__(self, config: dict) -> None:
        self._largest_record = int(config.get("message.max.bytes", 1_000_000))
        self._largest_batch = min(int(config.get("batch.size", 1_000_000)), self._largest_record)
        self._most_records = int(config.get("queue.buffering.max.messages", 100_000))
        self._most_bytes = int(config.get("queue.buffering.max.kbytes", 1 << 20)) * 1024
        self._queued: list[Queued] = []
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._queued)

    def put(self, message: Message, on_delivery: Callable | None) -> None:
        size = message.stored_bytes
        if size > self._largest_record:
            raise failure(KafkaError.MSG_SIZE_TOO_LARGE)
        if len(self._queued) >= self._most_records or self._bytes + len(message) > self._most_bytes:
            raise BufferError("Local: Queue full")
        self._queued.append(Queued(message, on_delivery, size))
        self._bytes += len(message)

    def take(self) -> list[Queued]:
        taken, self._queued, self._bytes = self._queued, [], 0
        return taken

    def batches(self, queued: list[Queued]) -> Iterator[list[Queued]]:
        """Cuts one partition's records. A record that is larger than a batch goes alone."""
        batch, size = [], BATCH_HEADER
        for each in queued:
            if batch and size + each.size > self._largest_batch:
                yield batch
                batch, size = [], BATCH_HEADER
            batch.append(each)
            size += each.size
        yield batch
