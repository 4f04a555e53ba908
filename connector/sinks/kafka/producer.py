"""The transactional producer. After any failure it is thrown away, and a new one finds out what happened."""

from __future__ import annotations

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any

import orjson
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka import Message as Delivered

from ....feed.emit import Op
from ....store import clock
from ....store.errors import Halt, Reason
from ...formats.by_name import FORMATS
from ...formats.events import OVERHEAD, Events, Message
from ..topic_store import OMITTED_HEADER, SEQ_HEADER
from .clients import TIMEOUT, library_log
from .errors import KafkaUnreachable
from .topics import Place, Topics
from .waiting import retried

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)
_FOLLOW_ON = (KafkaError._STATE, KafkaError._FATAL)
# The brokers forget a transactional id that has been idle for `transactional.id.expiration.ms`.
_FORGOTTEN = (KafkaError.INVALID_PRODUCER_ID_MAPPING, KafkaError.UNKNOWN_PRODUCER_ID)
FILLER_KEY = b"aborted"  # Of the records that are sent only to be aborted.
_BY_KEY = -1  # In place of a partition: the producer hashes the key.
_LARGEST_BATCH = 1_000_000
_SLOW_END_SECONDS = 5.0
_CONNECT_SECONDS = 0.5
_DEFAULTS: dict[str, Any] = {
    "linger.ms": 20,  # A commit flushes, so this only fills batches.
    "compression.type": "lz4",
    "queue.buffering.max.kbytes": 65_536,
    "queue.buffering.max.messages": 200_000,
    "message.max.bytes": 1_000_000_000,  # Each topic's own limit is applied before a record gets here.
    "partitioner": "murmur2_random",
}


class Renew(KafkaUnreachable):
    """The producer must be replaced before the next transaction. This is routine, and not an outage."""


class _CoordinatorWatch:
    """Acts as librdkafka's logger, because only the log shows that it lost the coordinator and repeated a request.

    When librdkafka drops a connection itself, after a timeout or when the coordinator moves, it logs that at debug
    level. It logs the same whenever a connection is set up, so a debug line counts only while a transaction is `ending`.
    """

    lost = ending = False

    def __init__(self, *, debugging: bool) -> None:
        self._debugging = debugging

    def log(self, level: int, format: str, facility: str, client: str, text: str) -> None:
        if facility == "FAIL" and "TxnCoordinator" in text:
            self.lost |= self.ending or level > logging.DEBUG
        if self._debugging or level > logging.DEBUG:
            library_log.log(level, format, facility, client, text)


class Transactions:
    """Creating an instance fences every earlier producer with its `id`, and commits or aborts its last transaction.

    Without an `id` it is the connector's own producer.
    """

    def __init__(self, topics: Topics, id: str | None = None) -> None:
        self._topics, self._clients = topics, topics.clients
        settings = self._clients.settings
        self._tombstones = settings.kafka.tombstones
        self._headers = FORMATS[settings.format].envelope.seq_in_header
        self._too_large = Counter[str]()  # By topic, the bytes that were refused for their size.
        self._refusal: KafkaError | None = None  # The error with which a delivery failed.
        debug = settings.kafka.client.get("debug")
        self._must_renew, self._coordinator = False, _CoordinatorWatch(debugging=bool(debug))
        # A topic's size limit applies to a whole batch, so batches must stay below the smallest limit.
        self._batch_bytes = min(
            int(settings.kafka.client.get("batch.size", _LARGEST_BATCH)), topics.smallest_limit()
        )
        fixed = {
            "transactional.id": id or f"{self._clients.name}.omnifeed",
            "transaction.timeout.ms": self._clients.transaction_ms,
            "batch.size": max(self._batch_bytes - OVERHEAD, 1),
            "delivery.report.only.error": True,
            "on_delivery": self._undelivered,
            "logger": self._coordinator,
            "log_level": 7,
            "debug": f"{debug},broker" if debug else "broker",
            "log.connection.close": True,
        }
        self._renewals = self._clients.renewals
        self._producer = self._clients.producer(_DEFAULTS, fixed)
        self.timeout = self._clients.transaction_ms / 1000
        try:
            # Connect first. Otherwise librdkafka often finds no broker up yet, and waits half a second to look again.
            with suppress(KafkaException):
                self._producer.list_topics(topics.own("checkpoint"), _CONNECT_SECONDS)
            with self._trying("start transactions"):
                self._producer.init_transactions(3 * TIMEOUT)
        except BaseException:
            # Otherwise the client keeps retrying, and would later fence whichever instance is running.
            self.discard()
            raise

    @property
    def lost_coordinator(self) -> bool:
        return self._coordinator.lost

    def begin(self) -> None:
        if self._renewals != self._clients.renewals:
            raise Renew("The login has been replaced.")
        if self._must_renew:
            raise Renew("The last transaction was slow to end, or the connection to its coordinator broke.")
        with self._trying("begin a transaction"):
            self._producer.begin_transaction()

    def send(self, record: Events | Message) -> None:
        limit = self._topics.limit(record.topic)
        if limit.bytes < self._batch_bytes:
            raise Renew(f"{record.topic} takes smaller batches than this producer makes.")
        with self._trying(f"write to {record.topic}"):
            if isinstance(record, Events):
                self._send_events(record)
                self._producer.poll(0)  # Frees the delivered records while the next are being read.
                return
            record.require_fits(limit)
            self._put(record.topic, record.value, record.key, None, partition=0)

    def send_copy(self, record: Delivered) -> None:
        """Sends a stored record to its partition again, with its headers and its timestamp."""
        topic, (_, timestamp) = record.topic() or "", record.timestamp()
        with self._trying(f"write to {topic}"):
            self._put(
                topic, record.value(), record.key(), record.headers(), record.partition() or 0, timestamp
            )

    def flush(self, seconds: float) -> None:
        """Waits up to `seconds` for each record to be delivered or to fail."""
        with self._trying("deliver a transaction's records"):
            self._producer.flush(seconds)

    def require_delivered(self) -> None:
        """Raises unless every record was delivered.

        An empty queue does not prove it, since a failed transaction empties it too.
        """
        with self._trying("deliver a transaction's records"):
            waiting = self._producer.flush(self.timeout)
            if self._refusal:
                raise KafkaException(self._refusal)
        if waiting:
            raise KafkaUnreachable("Kafka did not take a transaction's records in time. Check the brokers.")

    def commit(self) -> None:
        self._end(lambda seconds: self._producer.commit_transaction(seconds), "commit a transaction")

    def abort(self) -> None:
        self._end(lambda seconds: self._producer.abort_transaction(seconds), "abort a transaction")

    def abort_on(self, places: Sequence[Place]) -> None:
        """Makes Kafka write an abort marker to each partition, by sending a record there and aborting it."""
        self.begin()
        with self._trying("abort what an earlier transaction left"):
            for topic, partition in places:
                self._put(topic, None, FILLER_KEY, None, partition)
        self.require_delivered()
        self.abort()

    def listen(self) -> None:
        """Drains the client's log queue, which grows until it is polled. After a fatal error, the next `begin` raises."""
        try:
            self._producer.poll(0)
        except (KafkaException, SystemError):
            self._must_renew = True

    def discard(self) -> None:
        """Drops what is queued. The next producer aborts an open transaction, or the broker does."""
        with suppress(KafkaException, SystemError):
            self._producer.purge(blocking=False)  # confluent-kafka inverts this flag, so the call blocks.
            self._producer.poll(0)
        # Its callbacks form a reference cycle, which would keep its threads alive until garbage collection.
        del self._producer

    def _end(self, end: Callable[[float], None], action: str) -> None:
        """Commits or aborts, with a timeout, since librdkafka would retry for ever.

        After any failure the outcome is unknown. `end` is no bound method, for the reason that `_trying` gives.
        """
        started = clock.monotonic()
        with self._trying(action):
            self._producer.poll(0)
            self._coordinator.ending = True
            retried(
                lambda: end(max(started + self.timeout - clock.monotonic(), 0.1)),
                self.timeout,
                KafkaError.retriable,
            )
        self.listen()
        self._coordinator.ending = False
        # librdkafka lacks KIP-890. If it sent the request twice, the first may still be on its way, and
        # would end the next transaction half done. A new producer's epoch shuts that out.
        self._must_renew |= self._coordinator.lost or clock.monotonic() - started > _SLOW_END_SECONDS

    def _send_events(self, events: Events) -> None:
        topic = events.topic
        keys, values = events.keys.to_pylist(), events.values.to_pylist()
        tombstones = self._tombstones and not events.keyless
        partitions = repeat(_BY_KEY) if events.partitions is None else events.partitions.tolist()
        if not self._headers and not (tombstones and (events.ops == Op.DELETE.value).any()):
            self._send_bare(topic, zip(keys, values, partitions, strict=False))
            return
        tombstoned = (events.ops == Op.DELETE.value).tolist() if tombstones else repeat(False)
        for row, (key, value, partition, add_tombstone) in enumerate(
            zip(keys, values, partitions, tombstoned, strict=False)
        ):
            headers = _headers_of(events, row) if self._headers else None
            self._put(topic, value, key, headers, partition)
            if add_tombstone and value is not None:
                self._put(topic, None, key, None, partition)

    def _send_bare(self, topic: str, records: Iterable[tuple[bytes | None, bytes | None, int]]) -> None:
        """Without headers or tombstones, as most events go. It makes no call for a record but the client's own."""
        produce = self._producer.produce
        for key, value, partition in records:
            try:
                produce(topic, value, key, partition)
            except BufferError:
                self._put(topic, value, key, None, partition)

    def _put(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None,
        headers: Any,
        partition: int,
        timestamp: int = 0,  # The present time.
    ) -> None:
        while True:
            try:
                return self._producer.produce(
                    topic, value, key, partition, headers=headers, timestamp=timestamp
                )
            except BufferError:  # The queue is full: let it drain, and send the same record again.
                if self._producer.flush(self.timeout) == 0 and len(value or b"") > self._queue_bytes():
                    raise Halt(
                        Reason.OVERSIZED,
                        f"A record for {topic} is {len(value or b''):,} bytes, more "
                        "than the producer's whole queue. Raise queue.buffering.max.kbytes in kafka.client.",
                    ) from None

    def _queue_bytes(self) -> int:
        name = "queue.buffering.max.kbytes"
        return int(self._clients.settings.kafka.client.get(name) or _DEFAULTS[name]) * 1024

    def _undelivered(self, error: KafkaError | None, message: Delivered) -> None:
        if error is None:
            return
        if self._refusal is None or self._refusal.code() in _PURGED:
            self._refusal = error
        # The limit applies to a batch, and every record in it gets this error.
        if error.code() in _TOO_LARGE:
            self._too_large[message.topic() or ""] += len(message) + len(message.key() or b"") + OVERHEAD

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            # A frame that refers to the producer would keep its threads and connections after `discard`.
            traceback.clear_frames(error.__traceback__)
            raise self._failure(error, action) from error
        except SystemError:
            # The client runs the remaining callbacks with a fatal error pending, which breaks them.
            raise self._failure(KafkaException(KafkaError(KafkaError._FATAL)), action) from None

    def _failure(self, error: KafkaException, action: str) -> Exception:
        with suppress(KafkaException, SystemError):
            self._producer.poll(0)
        if error.args[0].code() in (*_FOLLOW_ON, *_PURGED):
            try:
                self._producer.begin_transaction()  # Unlike `produce`, it raises the original error.
            except KafkaException as cause:
                error = cause
        if error.args[0].code() in _FORGOTTEN:
            return Renew("Kafka has forgotten the producer, as it does one that has long been idle.")
        if self._too_large:
            # The topic's limit was lowered, or cannot be read. Once it is known, the retry can name the oversized record.
            ((topic, size),) = self._too_large.most_common(1)
            was = self._topics.limit(topic)
            if not self._topics.learn_limits([topic]):
                self._topics.lower_limit(topic, size)
            if self._topics.limit(topic).bytes < was.bytes:
                return Renew(f"{topic} refused {size:,} bytes of records.")
            return Halt(
                Reason.OVERSIZED,
                f"The brokers refused {size:,} bytes of records on {topic}, although {was.setting} allows "
                f"{was.bytes:,}. Set message.max.bytes in kafka.client to the size that they accept.",
            )
        return self._clients.translate(error, action)


def _headers_of(events: Events, row: int) -> list[tuple[str, bytes]]:
    headers = [(SEQ_HEADER, b"%d" % (events.seq + row))]
    if row in events.omitted:
        headers.append((OMITTED_HEADER, orjson.dumps(events.omitted[row])))
    return headers
