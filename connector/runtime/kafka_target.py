"""Kafka as a runner's target: it gives the runner a sink for as long as this instance is the owner."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...store.errors import OmnifeedError, Unreachable
from ...store.model import Source
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.control import Control
from ..sinks.kafka.errors import Fenced, KafkaUnreachable
from ..sinks.kafka.producer import Renew
from ..sinks.kafka.sink import KafkaSink
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint, Offset
from ..state.pauses import Pauses
from ..state.state import Request
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers
from .health import Health
from .lag import LagMeter, heads_of
from .ownership import Ownership
from .session import open_followed, open_session, validate
from .target import Activity, Ends, Setback, Standby, Target
from .vitals import Watchdog

log = logging.getLogger("omnifeed")

_STANDBY_SECONDS = 1.0

#: Writes a checkpoint to start from.
Reset = Callable[[Source, Topics, Sink], None]


class _Connection(NamedTuple):
    topics: Topics
    ownership: Ownership


class KafkaTarget(Target):
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        health: Health,
        lag: LagMeter,
        *,
        takes_back: bool,
        reset: Reset | None,
        topics: Callable[[Clients], Topics],
    ) -> None:
        """`takes_back` says whether it takes over again from an instance that has left or is stuck."""
        self._settings, self._metrics, self._health, self._lag = settings, metrics, health, lag
        self._takes_back, self._reset, self._make_topics = takes_back, reset, topics
        self._watchdog = Watchdog(settings.takeover_after)
        self._kafka: _Connection | None = None
        #: That of the session, which is one period as the owner. None between sessions.
        self.sink: KafkaSink | None = None
        self._workers: Workers | None = None  # They are kept from one session to the next.
        self._known: Checkpoint | None = None  # The last checkpoint seen outside a session.
        self._known_requests: set[str] = set()
        # Keeps `on_watch` from renewing the claim after this instance has announced that it stopped.
        self._closing_lock, self._is_closed = threading.Lock(), False

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.load() or self._known

    @property
    def is_standby(self) -> bool:
        return self._kafka is not None and self._kafka.ownership.standby

    @property
    def pauses(self) -> Pauses:
        return self._ownership.control.pauses if self._kafka else super().pauses

    def open(self) -> Ends | Standby:
        source = self._open_source()
        topics, ownership = self._connect()
        if self._has_lost(ownership):
            self._stand_by(ownership)
        if ownership.standby and not self._should_take_over(topics, ownership):
            error = Fenced(f"{_other(ownership)} has taken over. Try again if it does not finish the work.")
            return Standby(min(_STANDBY_SECONDS, self._settings.takeover_after / 4), error)
        sink = self.sink or self._take_over(source, topics, ownership)
        self._known_requests = {request.id for request in self.requests()}
        return Ends(source, sink)

    def load(self) -> Checkpoint | None:
        sink = self.sink
        return sink.committed if sink else None

    def read_pauses(self) -> None:
        if "brokers" not in self._settings.kafka.model_fields_set:
            return  # A first try with a mistyped path must not wait for a broker that nobody has named.
        with suppress(OmnifeedError):
            ownership = self._connect().ownership
            if ownership.claimed_at is None:  # From its first claim on, it listens.
                ownership.control.catch_up()

    def requests(self) -> Sequence[Request]:
        return self._ownership.control.requests

    def has_new_request(self) -> bool:
        """The connector asks itself for a repair after a broker's crash, and must not exit before it."""
        self._ownership.control.catch_up()
        return any(request.id not in self._known_requests for request in self.requests())

    def judge(self, error: Unreachable, last_error: Unreachable | None) -> Setback:
        if isinstance(error, Renew):
            return Setback.ROUTINE
        if isinstance(error, Fenced) and not isinstance(last_error, Fenced):
            return Setback.IN_DOUBT  # Someone else may be the owner.
        return Setback.OUTAGE

    def name_of(self, error: Unreachable) -> tuple[str, str]:
        return ("kafka", "Kafka") if isinstance(error, KafkaUnreachable) else super().name_of(error)

    def on_head(self) -> None:
        self._withdraw_requests()

    def on_paused(self, pauses: Pauses) -> None:
        if self._kafka:
            self._ownership.obeyed = pauses

    def on_health_change(self) -> None:
        if self.sink:
            self._ownership.claim(self._health.halt)

    def on_setback(self, error: Unreachable, setback: Setback) -> None:
        if not isinstance(error, KafkaUnreachable):
            return
        self._end_session()
        if isinstance(error, Fenced):
            self._metrics.transaction("fenced")
        if setback is Setback.ROUTINE:
            log.info("Renewing the producer. %s", error)
        elif setback is Setback.IN_DOUBT:
            log.info("%s", error)
        elif self._kafka:
            self._kafka.topics.failed = True

    def on_halt(self) -> None:
        with suppress(OmnifeedError):
            if self.sink and self._ownership.is_owner:
                self._ownership.claim(self._health.halt)
        self._end_session()
        self.source = None
        if self._kafka:
            self._kafka.topics.forget_limits()

    def on_watch(self, activity: Activity) -> None:
        """Hears requests, answers probes and renews the claim."""
        self._watchdog.note((activity.work, self._metrics.comparisons.described()))
        with self._closing_lock:
            if self._is_closed or self._kafka is None or self._ownership.claimed_at is None:
                return
            self._ownership.control.listen()
            self._answer_probe(activity)
            if activity.outage_seconds is None or self._ownership.owes_confirmation:
                self._ownership.renew(self._health.halt, busy=activity.is_busy)
                if activity.is_busy and self.sink:
                    self._withdraw_requests()

    def close(self, failure: BaseException | None) -> None:
        self._end_session()
        if self._workers:
            self._workers.close()
        with self._closing_lock:
            self._is_closed = True
            if self._kafka:
                if not isinstance(failure, KafkaUnreachable):
                    self._ownership.release(self._health.halt)
                self._ownership.control.close()

    @property
    def _ownership(self) -> Ownership:
        assert self._kafka
        return self._kafka.ownership

    def _open_source(self) -> Source:
        if self.source is None:
            self.source = source = open_followed(self._settings, lambda: self._connect().topics)
            self._metrics.following(source)
            # Until the checkpoint can be read, the lag is at least what has come since the start.
            heads = {name: Offset(head) for name, head in heads_of(source).items()}
            if self._known is None:
                self._known = Checkpoint(source.identity, source.route, self._settings.format, offsets=heads)
        return self.source

    def _connect(self) -> _Connection:
        if self._kafka is None:
            topics = self._make_topics(Clients(self._settings))
            ownership = Ownership(Control(topics), self._settings.takeover_after, self._metrics)
            self._kafka = _Connection(topics, ownership)
        self._kafka.topics.reconnect_if_failed()
        return self._kafka

    def _has_lost(self, ownership: Ownership) -> bool:
        """Whether another instance has taken over since the last poll."""
        if ownership.claimed_at is None:
            return False
        if self.sink is None:
            ownership.control.catch_up()  # A new producer would fence whoever has taken over meanwhile.
        return not (ownership.is_owner or ownership.standby)

    def _stand_by(self, ownership: Ownership) -> None:
        if self.sink:  # It was idle, so Kafka has refused none of its transactions.
            self._metrics.transaction("fenced")
        self._end_session()
        log.warning(
            "%s has taken over, such as a newer connector or a reset. Standing by until it ends.",
            _other(ownership),
        )
        ownership.stand_by()

    def _should_take_over(self, topics: Topics, ownership: Ownership) -> bool:
        if not self._takes_back:
            return False
        checkpoint = read_checkpoint(topics, settled=False)
        if ownership.is_vacant:
            return True
        self._known = checkpoint or self._known
        return ownership.owner_is_stuck(checkpoint, self._lag.measure(self.source, self._known, None).commits)

    def _take_over(self, source: Source, topics: Topics, ownership: Ownership) -> KafkaSink:
        if not self._reset:
            checkpoint = read_checkpoint(topics, settled=False)
            validate(self._settings, source, checkpoint, topics)
            self._known = checkpoint or self._known
        topics.prepare()
        ownership.take_over(self._health.halt)
        self._workers = self._workers or Workers(self._settings, self._metrics)
        self.sink = sink = KafkaSink(topics, self._metrics, self._workers)
        try:
            if self._reset:
                self._reset(source, topics, sink)
                self._reset = None
            open_session(self._settings, source, topics, sink)
        except BaseException:
            self._end_session()
            raise
        if not self._health.halt:
            self._health.unready = None
            log.info("Following %s into the topics %s", self._settings.uri, self._settings.topic_template)
        return sink

    def _end_session(self) -> None:
        if sink := self.sink:
            sink.close()
        self._known, self.sink = self.checkpoint, None

    def _withdraw_requests(self) -> None:
        """Those that the checkpoint has taken."""
        checkpoint = self.checkpoint
        for request in self.requests():
            if checkpoint and request.id in checkpoint.requests:
                self._ownership.control.withdraw(request.id)

    def _answer_probe(self, activity: Activity) -> None:
        ownership = self._ownership
        if not (ownership.control.is_probed and ownership.is_owner):
            return
        outage = None if activity.outage_seconds is None else self._health.unready
        seconds = activity.outage_seconds or 0
        pulse = self._watchdog.pulse(busy=activity.is_busy, outage=outage, outage_seconds=seconds)
        comparisons = self._metrics.comparisons.described()
        ownership.control.answer(pulse.model_copy(update={"comparisons": comparisons}))


def _other(ownership: Ownership) -> str:
    owner = ownership.control.owner
    return f"Another instance (process {owner.pid} on {owner.host})" if owner else "Another instance"
