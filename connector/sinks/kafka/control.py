"""The control topic: who owns the connector and why it has stopped, and requests to it."""

from __future__ import annotations

import os
import socket
import threading
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from pydantic import BaseModel, ConfigDict, ValidationError

from ....store import clock
from ....store.errors import Halt, Reason
from ....store.remedies import Relayed
from ...settings.model import Settings
from ...state.halted import Halted
from ...state.pauses import Pauses
from ...state.phases import Trigger
from ...state.state import Request
from .clients import TIMEOUT
from .errors import KafkaUnreachable
from .topics import Place, Topics
from .waiting import eventually

_OWNER = b"owner"
_REQUEST = b"request:"
_PAUSE = b"pause:"
_LEFTOVERS = b"leftovers"
_PROBE = b"probe"
_PULSE = b"pulse"
# The Kafka settings that affect records and topics, but are not stored in the checkpoint.
_TOPIC_SETTINGS = {"tombstones", "partitions", "replication_factor", "topic_config"}


class Owner(BaseModel):
    """The instance that last took the connector over. `seen` lists the requests that it knows of."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    instance: str
    host: str
    pid: int
    state: Literal["running", "halted", "stopped"]
    reason: str | None = None
    message: str | None = None
    seen: tuple[str, ...] = ()
    ts_ms: int
    # The reason and the message of each table that has halted on its own.
    tables: dict[str, dict[str, str]] = {}
    sources: dict[str, dict[str, str]] = {}  # The same for each of many sources.
    kafka: dict[str, Any] = {}  # The owner's values of `_TOPIC_SETTINGS`.
    answers_probes: bool = False  # Releases up to 0.2 do not.
    pauses_as_of: int | None = None  # The `as_of` of the pauses that hold. None from a release without them.

    def lend_settings(self, settings: Settings) -> Settings:
        """Fills in the owner's topic settings, so that a command such as `reset` writes as the connector did.

        Settings that the command was given take precedence.
        """
        lent = {k: v for k, v in self.kafka.items() if k in _TOPIC_SETTINGS - settings.kafka.model_fields_set}
        return settings.model_copy(update={"kafka": settings.kafka.model_copy(update=lent)})

    def reasons_of(self, partitions: Collection[str]) -> set[str]:
        """Why these partitions have halted, if they have."""
        if self.tables:
            return {halt["reason"] for name, halt in self.tables.items() if name in partitions}
        return {self.reason} if self.reason else set()

    def halt(self, consequence: str) -> Halt:
        reason = Reason(self.reason) if self.reason in list(Reason) else Reason.SETTINGS
        return Halt(reason, f"{consequence}, since it has halted:", Relayed(self.message or ""))


class Pulse(BaseModel):
    """The owner's answer to a probe. It is no claim, so it neither displaces a newer owner nor keeps a standby waiting."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    activity: str
    trouble: str | None = None  # Why it gets nowhere, if it is stuck.
    comparisons: tuple[dict[str, str | int], ...] = ()  # Those that are running, as `status` lists them.


class Leftover(BaseModel):
    """The records of a transaction that Kafka has left open on a partition, from the offset `start` up to `end`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    topic: str
    partition: int
    start: int
    end: int
    committed: bool
    doubtful: bool  # Whether the topic is to be compared with the source afterwards.

    @property
    def place(self) -> Place:
        return self.topic, self.partition


class _StoredLeftovers(BaseModel):
    model_config = ConfigDict(defer_build=True)

    leftovers: tuple[Leftover, ...]


class _StoredRequest(BaseModel):
    model_config = ConfigDict(defer_build=True)

    action: Literal["resnapshot", "repair", "resnapshot_where"]
    streams: tuple[str, ...]
    where: str | None = None


# A release that does not know an action ignores the request, so none takes some rows for all.
_TRIGGERS = {
    "resnapshot": Trigger.RESNAPSHOT_ASKED,
    "repair": Trigger.REPAIR_ASKED,
    "resnapshot_where": Trigger.SOME_ROWS_ASKED,
}


def new_instance() -> str:
    return uuid.uuid4().hex[:12]


def _stored_halts(halts: Mapping[str, Halted]) -> dict[str, dict[str, str]]:
    return {name: {"reason": each.reason, "message": each.message} for name, each in halts.items()}


class Control:
    """Reads and writes the control topic. Threads may share it."""

    def __init__(self, topics: Topics) -> None:
        self._topics, self._clients = topics, topics.clients
        self._topic = topics.own("control")
        self._lock = threading.RLock()
        self._next = 0
        self._owner: Owner | None = None
        self._requests: dict[str, Request] = {}
        self._consumer = self._producer = None
        self._renewals = self._clients.renewals
        #: What an instance has begun to settle, and has not finished.
        self.leftovers: Sequence[Leftover] = ()
        #: The answer to the last probe. None while that is unanswered.
        self.pulse: Pulse | None = None
        self.is_probed = False
        self.pauses = Pauses()

    @property
    def owner(self) -> Owner | None:
        return self._owner

    @property
    def requests(self) -> list[Request]:
        with self._lock:
            return list(self._requests.values())

    def restart(self) -> None:
        """Reads the topic from its start, in case it was recreated."""
        with self._lock:
            self.close()
            self._next, self._owner, self._requests = 0, None, {}
            self.leftovers, self.pulse, self.is_probed = (), None, False
            self.pauses = Pauses()

    def catch_up(self) -> None:
        """Reads the topic to its end."""
        topic = self._topics.describe([self._topic])().get(self._topic)
        end = self._topics.ends(topic)[0] if topic else 0
        if end < self._next:
            self.restart()
        for messages in self._topics.read(self._topic, {0: self._next}, {0: end}):
            for message in messages:
                self._apply(message)

    def listen(self) -> None:
        """Applies the records that have arrived, without blocking."""
        with self._lock, suppress(KafkaException):
            self._drop_stale_clients()
            if self._consumer is None:
                self._consumer = self._clients.consumer({"fetch.wait.max.ms": 2000})
                self._consumer.assign([TopicPartition(self._topic, 0, self._next)])
            for message in self._consumer.consume(1000, 0):
                if (error := message.error()) is None:
                    self._apply(message)
                elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise self._clients.translate(KafkaException(error), f"read {self._topic}")

    def claim(
        self,
        instance: str,
        state: Literal["running", "halted", "stopped"],
        halt: Halted | None = None,
        timeout: float = TIMEOUT,
        pauses_as_of: int = Pauses.as_of,
    ) -> None:
        seen = tuple(request.id for request in self.requests)
        where = {"host": socket.gethostname(), "pid": os.getpid(), "ts_ms": clock.time_ns() // 1_000_000}
        kafka = self._clients.settings.kafka.model_dump(include=_TOPIC_SETTINGS)
        reason, message, tables, sources = halt or (None, None, {}, {})
        owner = Owner(
            instance=instance,
            state=state,
            reason=reason,
            message=message,
            tables=_stored_halts(tables),
            sources=_stored_halts(sources),
            pauses_as_of=pauses_as_of,
            seen=seen,
            kafka=kafka,
            answers_probes=True,
            **where,
        )
        self._write(_OWNER, owner.model_dump_json().encode(), timeout)

    def ask(self, trigger: Trigger, streams: list[str], where: str | None = None) -> str:
        id = new_instance()
        action = next(action for action, each in _TRIGGERS.items() if each is trigger)
        asked = _StoredRequest.model_validate({"action": action, "streams": tuple(streams), "where": where})
        self._write(_REQUEST + id.encode(), asked.model_dump_json(exclude_none=True).encode(), TIMEOUT)
        return id

    def withdraw(self, id: str) -> None:
        self._write(_REQUEST + id.encode(), None, TIMEOUT)
        with self._lock:
            self._requests.pop(id, None)

    def set_paused(self, place: str, *, is_paused: bool) -> None:
        self._write(_PAUSE + place.encode(), b"{}" if is_paused else None, TIMEOUT)

    def note_leftovers(self, leftovers: Sequence[Leftover]) -> None:
        stored = _StoredLeftovers(leftovers=tuple(leftovers)).model_dump_json().encode()
        self._write(_LEFTOVERS, stored if leftovers else None, TIMEOUT)

    def probe(self, seconds: float) -> Pulse | None:
        """Asks the owner how it is, and waits that long for its answer. Compaction keeps one probe and one answer."""
        self._write(_PROBE, b"{}", TIMEOUT)
        return eventually(lambda: self.listen() or self.pulse, seconds)

    def answer(self, pulse: Pulse) -> None:
        self._write(_PULSE, pulse.model_dump_json().encode(), TIMEOUT)

    def close(self) -> None:
        with self._lock:
            if self._consumer is not None:
                self._consumer.close()
            if self._producer is not None:
                self._producer.purge(blocking=False)
            self._consumer = self._producer = None

    def _drop_stale_clients(self) -> None:
        """A client keeps the login that it was made with."""
        if self._renewals != self._clients.renewals:
            self._renewals = self._clients.renewals
            self.close()

    def _write(self, key: bytes, value: bytes | None, timeout: float) -> None:
        """Writes outside any transaction, so that a halt can be reported even when transactions fail."""
        outcomes: list[tuple[KafkaError | None, Message]] = []
        with self._clients.trying(f"write to {self._topic}"):
            with self._lock:
                self._drop_stale_clients()
                if self._producer is None:
                    # The timeout is short, because a claim that is delivered late could displace a newer owner.
                    fixed = {
                        "linger.ms": 0,
                        "message.timeout.ms": int(TIMEOUT * 1000),
                        "enable.idempotence": False,
                    }
                    self._producer = self._clients.producer({}, fixed | {"delivery.report.only.error": False})
                producer = self._producer
            producer.produce(
                self._topic, value, key, 0, on_delivery=lambda *outcome: outcomes.append(outcome)
            )
            eventually(lambda: producer.poll(0.01), timeout, pause=0, accept=lambda _: outcomes)
            if not outcomes:
                raise KafkaUnreachable(
                    f"Kafka did not take a record on {self._topic} in time. Check the brokers."
                )
            if outcomes[0][0]:
                raise KafkaException(outcomes[0][0])
        # Read up to this record, so that an older claim is not mistaken for a newer one.
        offset = outcomes[0][1].offset() or 0
        if not eventually(lambda: self.listen() or self._next > offset, timeout, pause=0.005):
            raise KafkaUnreachable(f"Cannot read {self._topic} back. Check the brokers.")

    def _apply(self, message: Message) -> None:
        key, value, offset = message.key() or b"", message.value(), message.offset() or 0
        with self._lock, suppress(ValidationError):  # Records that omnifeed did not write are ignored.
            if offset < self._next:
                return
            self._next = offset + 1
            if key.startswith(_PAUSE):
                place = key.removeprefix(_PAUSE).decode(errors="replace")
                self.pauses = self.pauses.changed(place, offset, is_paused=bool(value))
            else:
                self._apply_value(key, value)

    def _apply_value(self, key: bytes, value: bytes | None) -> None:
        if key == _OWNER:
            self._owner = Owner.model_validate_json(value) if value else None
        elif key == _PROBE:
            self.pulse, self.is_probed = None, True
        elif key == _PULSE:
            self.pulse, self.is_probed = Pulse.model_validate_json(value or b""), False
        elif key == _LEFTOVERS:
            self.leftovers = _StoredLeftovers.model_validate_json(value).leftovers if value else ()
        elif key.startswith(_REQUEST):
            self._apply_request(key.removeprefix(_REQUEST).decode(errors="replace"), value)

    def _apply_request(self, id: str, value: bytes | None) -> None:
        self._requests.pop(id, None)
        if value:
            asked = _StoredRequest.model_validate_json(value)
            self._requests[id] = Request(id, _TRIGGERS[asked.action], asked.streams, asked.where)
