"""A record as the clients hand it out."""

from confluent_kafka import TIMESTAMP_CREATE_TIME, KafkaError

# The most that a record's length, attributes, offset and time take in a batch.
_FRAMING = 21


class Message:
    """Has the methods of `confluent_kafka.Message`. The log keeps these very objects, so reading copies nothing."""

    __slots__ = ("_error", "_headers", "_key", "_offset", "_partition", "_timestamp", "_topic", "_value")

    def __init__(
        self, topic, partition, key=None, value=None, headers=None, ms=0, *, offset=None, error=None
    ):
        self._topic, self._partition, self._offset = topic, partition, offset
        self._key, self._value, self._headers = key, value, headers
        self._timestamp = TIMESTAMP_CREATE_TIME, ms
        self._error = error

    def stored_at(self, partition: int, offset: int, timestamp: tuple[int, int] | None = None) -> "Message":
        stored = Message(self._topic, partition, self._key, self._value, self._headers, offset=offset)
        stored._timestamp = timestamp or self._timestamp
        return stored

    @property
    def stored_bytes(self) -> int:
        size = _FRAMING + len(self._key or b"") + len(self._value or b"")
        for name, value in self._headers or ():
            size += len(name) + len(value or b"")
        return size

    def __len__(self) -> int:
        return len(self._value or b"")

    def topic(self) -> str:
        return self._topic

    def partition(self) -> int:
        return self._partition

    def offset(self) -> int | None:
        return self._offset

    def key(self) -> bytes | None:
        return self._key

    def value(self) -> bytes | None:
        return self._value

    def headers(self) -> list[tuple[str, bytes]] | None:
        return self._headers and list(self._headers)

    def timestamp(self) -> tuple[int, int]:
        return self._timestamp

    def error(self) -> KafkaError | None:
        return self._error
