"""The model's `Producer`. With no thread to send its queue, it does so in `poll`, `flush` and a commit."""

import logging
from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaError, KafkaException

from tests.simulation.kafka.client import Client
from tests.simulation.kafka.coordinator import Lease, Place
from tests.simulation.kafka.errors import failure
from tests.simulation.kafka.faults import Kind
from tests.simulation.kafka.message import Message
from tests.simulation.kafka.partitioners import HASHES
from tests.simulation.kafka.send_queue import Queued, SendQueue

_BY_KEY = -1


class Producer(Client):
    def __init__(self, model, config) -> None:
        super().__init__(model, config)
        self._id = config.get("transactional.id")
        self._hash = HASHES[config.get("partitioner", "consistent_random")]
        self._on_delivery = config.get("on_delivery")
        self._reports_success = not self._flag("delivery.report.only.error")
        self._queue = SendQueue(config)
        self._reports: list[Callable[[], None]] = []
        self._lease: Lease | None = None
        self._in_transaction = False
        self._has_sent = False  # Whether the coordinator has heard of the transaction.
        self._error: KafkaError | None = None  # It is fatal, or else the transaction must be aborted.

    def produce(
        self, topic, value=None, key=None, partition=_BY_KEY, *, on_delivery=None, headers=None, timestamp=0
    ) -> None:
        with self._model.changed:
            self._process.require_alive()
            if self._error:
                raise failure(KafkaError._FATAL if self._is_fatal else KafkaError._STATE)
            if self._id and not self._in_transaction:
                raise failure(KafkaError._STATE)
            if headers:
                headers = [(name, _bytes(text)) for name, text in dict(headers).items()]
            ms = timestamp or self._model.now_ms
            message = Message(topic, partition, _bytes(key), _bytes(value), headers, ms)
            self._queue.put(message, on_delivery or self._on_delivery)

    def poll(self, timeout=0) -> int:
        with self._model.changed:
            was_fatal = self._is_fatal
            if self._process.alive:
                self._send_queue()
            if self._is_fatal and not was_fatal:
                raise KafkaException(self._error)
            if not self._reports:
                self._wait(timeout)
            reports, self._reports = self._reports, []
        for report in reports:
            report()
        return len(reports)

    def flush(self, timeout=None) -> int:
        """Returns how many records are left, which are those whose topic is missing. It does not wait for them."""
        self._process.require_alive()
        self.poll()
        return len(self._queue)

    def purge(self, in_queue=True, in_flight=True, blocking=True) -> None:
        with self._model.changed:
            self._report_failed(self._queue.take(), KafkaError(KafkaError._PURGE_QUEUE))

    def init_transactions(self, timeout=None) -> None:
        seconds = int(self._settings.get("transaction.timeout.ms", 60_000)) / 1000
        with self._request():
            self._lease = self._write(
                partial(self._model.coordinator.init, self._id, seconds), Kind.INIT, self._id
            )

    def begin_transaction(self) -> None:
        with self._request():
            if self._error:
                raise KafkaException(self._error)
            if self._lease is None or self._in_transaction:
                raise failure(KafkaError._STATE)
            self._in_transaction, self._has_sent = True, False

    def commit_transaction(self, timeout=None) -> None:
        left = self.flush()
        with self._request():
            if left:
                self._fail(KafkaError(KafkaError._MSG_TIMED_OUT))
            if self._error:
                raise KafkaException(self._error)
            self._end(Kind.COMMIT)

    def abort_transaction(self, timeout=None) -> None:
        self.purge()
        self.poll()
        with self._request():
            if self._is_fatal:
                raise KafkaException(self._error)
            self._end(Kind.ABORT)
            self._error = None

    @property
    def _is_fatal(self) -> bool:
        return self._error is not None and self._error.fatal()

    def _end(self, kind: Kind) -> None:
        if not self._in_transaction:
            raise failure(KafkaError._STATE)
        end = partial(self._model.coordinator.end, self._lease, commit=kind is Kind.COMMIT)
        try:
            if self._has_sent:
                self._write(end, kind, self._id)
        except KafkaException as error:
            if error.args[0].retriable():
                self._log_lost_coordinator()
            else:
                self._fail(error.args[0])
            raise
        self._in_transaction = False

    def _log_lost_coordinator(self) -> None:
        """librdkafka's log is the only sign that a request may have been sent twice."""
        if logger := self._settings.get("logger"):
            logger.log(logging.DEBUG, "%s [%s] %s", "FAIL", "model", "TxnCoordinator/1: request timed out")

    def _send_queue(self) -> None:
        by_place: dict[Place, list[Queued]] = {}
        for queued in self._queue.take():
            topic = queued.message.topic()
            if topic in self._model.topics:
                by_place.setdefault((topic, self._partition_of(queued.message)), []).append(queued)
            else:
                self._queue.put(queued.message, queued.on_delivery)
        for place, queued in by_place.items():
            for batch in self._queue.batches(queued):
                self._send(place, batch)

    def _partition_of(self, message: Message) -> int:
        count = len(self._model.topics[message.topic()].logs)
        if message.partition() != _BY_KEY:
            return message.partition()
        if message.key() is None:
            return self._model.rng.randrange(count)
        return self._hash(message.key()) % count

    def _send(self, place: Place, batch: list[Queued]) -> None:
        if self._error:
            self._report_failed(batch, KafkaError(KafkaError._PURGE_QUEUE))
            return
        try:
            if self._lease:
                self._model.coordinator.add(self._lease, place)
                self._has_sent = True
            append = partial(self._append, place, [queued.message for queued in batch])
            stored = self._write(append, Kind.APPEND, *place)
        except KafkaException as error:
            self._report_failed(batch, error.args[0])
            self._fail(error.args[0])
            return
        for queued, message in zip(batch, stored, strict=True):
            if self._reports_success and queued.on_delivery:
                self._reports.append(partial(queued.on_delivery, None, message))

    def _append(self, place: Place, messages: list[Message]) -> list[Message]:
        """The broker's side. It may run late, when the topic or the transaction has gone."""
        name, partition = place
        if self._model.topics.log(name, partition) is None:
            raise failure(KafkaError._UNKNOWN_PARTITION)
        if self._lease:
            self._model.coordinator.require_added(self._lease, place)
        producer_id = self._lease.producer_id if self._lease else None
        return self._model.topics[name].append(partition, messages, producer_id, self._model.now_ms)

    def _fail(self, error: KafkaError) -> None:
        """Any failure spoils a transaction. Outside one, it concerns its own records only."""
        if error.fatal():
            self._error = error
        elif self._id and not self._error:
            self._error = KafkaError(error.code(), error.str(), txn_requires_abort=True)

    def _report_failed(self, batch: list[Queued], error: KafkaError) -> None:
        self._reports += [
            partial(each.on_delivery, error, each.message) for each in batch if each.on_delivery
        ]


def _bytes(text: str | bytes | None) -> bytes | None:
    return text.encode() if isinstance(text, str) else text
