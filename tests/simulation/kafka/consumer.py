"""The model's `Consumer`. It reads the partitions that it is assigned, and knows no groups."""

from dataclasses import dataclass

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, TopicPartition

from tests.simulation.kafka.client import Client
from tests.simulation.kafka.message import Message

# Time alone can end a transaction, so a long wait looks again now and then.
_LONGEST_WAIT = 0.1


@dataclass
class _Cursor:
    topic: str
    partition: int
    offset: int
    reported: tuple[int, int] | None = None  # The last event's code and offset.

    def event(self, code: int) -> list[Message]:
        """An event is reported once for each offset."""
        if self.reported == (code, self.offset):
            return []
        self.reported = code, self.offset
        return [Message(self.topic, self.partition, offset=self.offset, error=KafkaError(code))]


class Consumer(Client):
    def __init__(self, model, config) -> None:
        super().__init__(model, config)
        self._committed = config.get("isolation.level", "read_committed") == "read_committed"
        self._reports_ends = self._flag("enable.partition.eof")
        self._cursors: list[_Cursor] = []

    def assign(self, partitions) -> None:
        if any(at.offset < 0 and at.offset != OFFSET_BEGINNING for at in partitions):
            raise NotImplementedError("The model reads from a given offset, or from the beginning.")
        with self._request():
            self._cursors = [_Cursor(at.topic, at.partition, max(at.offset, 0)) for at in partitions]

    def consume(self, num_messages=1, timeout=-1) -> list[Message]:
        """Returns as soon as it has anything."""
        with self._request():
            clock = self._model.clock
            deadline = clock.time() + (timeout if timeout >= 0 else float("inf"))
            while not (messages := self._fetch(num_messages)) and (left := deadline - clock.time()) > 1e-6:
                self._wait(min(left, _LONGEST_WAIT))
                self._model.coordinator.expire()
            return messages

    def poll(self, timeout=-1) -> Message | None:
        return next(iter(self.consume(1, timeout)), None)

    def offsets_for_times(self, partitions, timeout=None) -> list[TopicPartition]:
        with self._request():
            return [TopicPartition(at.topic, at.partition, self._offset_for_time(at)) for at in partitions]

    def close(self) -> None:
        self._cursors = []

    def _offset_for_time(self, at) -> int:
        log = self._model.topics[at.topic].logs[at.partition]
        offset = log.first_offset_since(at.offset, self._committed)
        return OFFSET_END if offset is None else offset

    def _fetch(self, count: int) -> list[Message]:
        messages = []
        for cursor in self._cursors:
            if len(messages) < count:
                messages += self._fetch_from(cursor, count - len(messages))
        return messages

    def _fetch_from(self, cursor: _Cursor, count: int) -> list[Message]:
        log = self._model.topics.log(cursor.topic, cursor.partition)
        if log is None:
            return cursor.event(KafkaError.UNKNOWN_TOPIC_OR_PART)
        if cursor.offset > log.end:
            cursor.offset = 0  # As under `auto.offset.reset=earliest`.
        messages, cursor.offset = log.read(cursor.offset, count, self._committed)
        if self._reports_ends and len(messages) < count:
            messages += cursor.event(KafkaError._PARTITION_EOF)
        return messages
