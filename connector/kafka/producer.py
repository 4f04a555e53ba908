"""The transactional producer. After any failure it is thrown away, and a new one finds out what happened."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat

import orjson
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka import Message as Delivered

from ...feed.emit import Op
from ...store.errors import Halt, Reason
from ..follow.destination import OMITTED_HEADER, SEQ_HEADER
from ..records.events import OVERHEAD, Events, Message
from ..records.formats import FORMATS
from .clients import TIMEOUT, KafkaUnreachable
from .topics import Topics

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_LARGEST_BATCH = 1_000_000
_DEFAULTS = {
    "linger.ms": 20,  # A commit flushes, so this only fills batches.
    "compression.type": "lz4",
    "queue.buffering.max.kbytes": 65_536,
    "queue.buffering.max.messages": 200_000,
    "message.max.bytes": 1_000_000_000,  # Each topic's own limit is applied before a record gets here.
    "transaction.timeout.ms": 60_000,
    "partitioner": "murmur2_random",
}


class Renew(KafkaUnreachable):
    """Nothing is wrong, but going on takes a new producer."""


class Transactions:
    """Making one fences every earlier producer of this connector, and settles its last transaction."""

    def __init__(self, topics: Topics) -> None:
        self._topics, self._clients = topics, topics.clients
        settings = self._clients.settings
        self._tombstones, self._headers = settings.kafka.tombstones, FORMATS[settings.format].seq_in_header
        self._too_large: tuple[str, int] | None = None
        # A topic's limit is on whole batches, which must not grow past it however small their records.
        self._batch_bytes = min(
            int(settings.kafka.client.get("batch.size", _LARGEST_BATCH)), topics.smallest_limit()
        )
        fixed = {
            "transactional.id": f"{self._clients.name}.omnifeed",
            "batch.size": max(self._batch_bytes - OVERHEAD, 1),
            "delivery.report.only.error": True,
            "on_delivery": self._undelivered,
        }
        self._producer = self._clients.producer(_DEFAULTS, fixed)
        self.timeout = (
            int(settings.kafka.client.get("transaction.timeout.ms", _DEFAULTS["transaction.timeout.ms"]))
            / 1000
        )
        with self._clients.trying("start transactions"):
            self._producer.init_transactions(3 * TIMEOUT)

    def begin(self) -> None:
        with self._clients.trying("begin a transaction"):
            self._producer.begin_transaction()

    def send(self, record: Events | Message) -> None:
        limit = self._topics.limit(record.topic)
        if limit.bytes < self._batch_bytes:
            raise Renew(f"{record.topic} takes smaller batches than this producer makes.")
        try:
            if isinstance(record, Events):
                self._send_events(record)
                return
            if len(record.key) + len(record.value) + OVERHEAD > limit.bytes:
                raise Halt(
                    Reason.LIMIT,
                    f"A record of {len(record.value):,} bytes is due on {record.topic}, and {limit.setting} allows "
                    f"{limit.bytes:,}. Raise that limit, or select fewer types.",
                )
            self._put(record.topic, record.value, record.key, None, partition=0)
        except KafkaException as error:
            raise self._failure(error, f"write to {record.topic}") from error

    def commit(self, before_commit: Callable[[], None]) -> None:
        """`before_commit` runs when every record has been delivered, and may still raise."""
        deadline = time.monotonic() + self.timeout
        try:
            self._producer.flush(self.timeout)
            before_commit()
            while True:
                try:
                    return self._producer.commit_transaction()  # A timeout of our own could only add doubt.
                except KafkaException as error:
                    if not error.args[0].retriable() or time.monotonic() > deadline:
                        raise
        except KafkaException as error:
            raise self._failure(error, "commit a transaction") from error

    def abort(self) -> None:
        with self._clients.trying("abort a transaction"):
            self._producer.abort_transaction()

    def discard(self) -> None:
        """Drops what is queued. The next producer aborts an open transaction, or the broker does."""
        with suppress(KafkaException):
            self._producer.purge(blocking=False)

    def _send_events(self, events: Events) -> None:
        topic, produce = events.topic, self._producer.produce
        keys, values = events.keys.to_pylist(), events.values.to_pylist()
        if not self._headers and not (self._tombstones and (events.ops == Op.DELETE.value).any()):
            for key, value in zip(keys, values, strict=True):
                try:
                    produce(topic, value, key)
                except BufferError:
                    self._put(topic, value, key, None)
            return
        buries = (events.ops == Op.DELETE.value).tolist() if self._tombstones else repeat(False)
        for row, (key, value, bury) in enumerate(zip(keys, values, buries, strict=False)):
            headers = None
            if self._headers:
                headers = [(SEQ_HEADER, b"%d" % (events.seq + row))]
                if row in events.omitted:
                    headers.append((OMITTED_HEADER, orjson.dumps(events.omitted[row])))
            self._put(topic, value, key, headers)
            if bury and value is not None:
                self._put(topic, None, key, None)

    def _put(
        self, topic: str, value: bytes | None, key: bytes, headers: list | None, partition: int = -1
    ) -> None:
        while True:
            try:
                return self._producer.produce(topic, value, key, partition, headers=headers)
            except BufferError:  # The queue is full: let it drain, and send the same record again.
                if self._producer.flush(self.timeout) == 0 and len(value or b"") > self._queue_bytes():
                    raise Halt(
                        Reason.OVERSIZED,
                        f"The record for {key.decode(errors='replace')} on {topic} is {len(value or b''):,} bytes, more "
                        "than the producer's whole queue. Raise queue.buffering.max.kbytes in kafka.client.",
                    ) from None

    def _queue_bytes(self) -> int:
        name = "queue.buffering.max.kbytes"
        return int(self._clients.settings.kafka.client.get(name, _DEFAULTS[name])) * 1024

    def _undelivered(self, error: KafkaError | None, message: Delivered) -> None:
        if error and error.code() in _TOO_LARGE:
            size = len(message) + len(message.key() or b"") + OVERHEAD
            self._too_large = max(
                self._too_large or ("", 0), (message.topic() or "", size), key=lambda found: found[1]
            )

    def _failure(self, error: KafkaException, action: str) -> Exception:
        with suppress(KafkaException):
            self._producer.poll(0)
        if self._too_large:
            # The topic's limit has been lowered, or cannot be read. With it known, the record is named.
            topic, size = self._too_large
            was = self._topics.limit(topic)
            if not self._topics.configs([topic]):
                self._topics.lower_limit(topic, size)
            else:
                self._topics.learn_limits([topic])
            if self._topics.limit(topic).bytes < was.bytes:
                return Renew(f"{topic} refused a record of {size:,} bytes.")
            return Halt(
                Reason.OVERSIZED,
                f"The brokers refused a record of {size:,} bytes on {topic}, although {was.setting} allows "
                f"{was.bytes:,}. Set message.max.bytes in kafka.client to what they do take.",
            )
        return self._clients.translate(error, action)
