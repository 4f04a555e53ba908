"""The running connector. Each poll publishes the backlog, and each kind of failure has one way to go on."""

import logging
import threading
from collections.abc import Callable, Collection
from contextlib import suppress

from ...store import clock
from ...store.errors import Halt, OmnifeedError, Unreachable
from ...store.model import Source
from ..formats.registry_access import RegistryUnreachable
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint
from ..sinks.kafka.clients import Clients, Fenced, KafkaUnreachable
from ..sinks.kafka.control import Control
from ..sinks.kafka.producer import Renew
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint, Offset
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers
from ..workers.worker import WorkersUnreachable
from .health import Health
from .lag import Lag, Unmerged, heads_of, measure_lag
from .ownership import Ownership
from .retry import Backoff
from .session import Scope, Session, open_followed, validate
from .vitals import Watchdog

log = logging.getLogger("omnifeed")

_ONCE_PATIENCE_SECONDS = 60.0
_STANDBY_SECONDS = 1.0
_BUSY_SECONDS = 0.2
_MEASURING_SHARE = 0.05  # The largest share of the time that goes to measuring the lag.
# What did not answer: as the label of `omnifeed_errors_total`, and in a message.
_UNREACHABLE = {
    KafkaUnreachable: ("kafka", "Kafka"),
    RegistryUnreachable: ("registry", "the Schema Registry"),
    WorkersUnreachable: ("workers", "the pool of workers"),
    Unreachable: ("source", "the source"),
}

Reset = Callable[[Source, Topics, Sink], None]


class Service:
    """`poll` and `watch` are called again and again, each on a thread of its own, until `stop` is set."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        scope: Scope | None = None,
        *,
        reset: Reset | None = None,
        topics: Callable[[Clients], Topics] = Topics,
    ) -> None:
        """`reset` writes a checkpoint to start from."""
        self._settings, self._metrics, self._make_topics = settings, metrics, topics
        self._scope, self._reset = scope or Scope(), reset
        self.stop = threading.Event()
        self.failure: BaseException | None = None
        self.health, self._backoff = Health(metrics), Backoff()
        self._watchdog = Watchdog(settings.takeover_after)
        self.unmerged = Unmerged()
        self._source: Source | None = None
        self._kafka: tuple[Topics, Ownership] | None = None
        self._session: Session | None = None
        self._workers: Workers | None = None  # They are kept from one session to the next.
        self._known: Checkpoint | None = None  # The last checkpoint seen outside a session.
        self._measure_at = 0.0
        self._delivered = 0  # Delivered by the sessions that have ended.
        self._last_error: Unreachable | None = None
        # When this poll began, and how far publishing had come.
        self._polling: tuple[float, int] | None = None
        self._outcome_lock, self._closing_lock = threading.Lock(), threading.Lock()

    @property
    def checkpoint(self) -> Checkpoint | None:
        session = self._session
        return (session and session.sink.committed) or self._known

    @property
    def is_in_pipeline(self) -> bool:
        """Whether a poll is reading the source, which can take long and cannot be interrupted."""
        session = self._session
        return bool(session and session.is_running)

    def poll(self) -> None:
        if self.stop.is_set() or not self._backoff.is_due:
            return
        started, progress = self._polling = clock.monotonic(), self._progress()
        try:
            try:
                self._publish()
            finally:
                with self._outcome_lock:  # From here on, `watch` leaves the outcome to this thread.
                    self._polling = None
            self._recovered()
        except Renew as renew:
            log.info("Renewing the producer. %s", renew)
            self._end_session()
        except Unreachable as error:
            since = (
                clock.monotonic() if progress != self._progress() else self._backoff.outage_since or started
            )
            self._retry(error, since)
        except OmnifeedError as error:
            self._halt(error)
        except BaseException as error:  # The scheduler would swallow it and poll again, in an unknown state.
            self._metrics.error("internal")
            self._finish(error)

    def watch(self) -> None:
        """What must go on while a poll is long or failing: lag, readiness, requests, probes and renewing the claim."""
        polling, failing = self._polling, self._backoff.outage_since is not None
        busy = polling is not None and clock.monotonic() - polling[0] > _BUSY_SECONDS
        self._watchdog.note((polling, self._metrics.batches, self._progress()))
        with suppress(OmnifeedError):  # The poll reports it.
            if (busy or failing or self.health.is_halted_whole) and clock.monotonic() >= self._measure_at:
                self._measure_lag()
        with suppress(OmnifeedError), self._outcome_lock:
            # A poll can last for hours, so its progress and its halted tables are reported meanwhile.
            state = (session := self._session) and session.state
            if self._polling and (self._polling[1] != self._progress() or (state and state.held)):
                self._recovered()
        with suppress(OmnifeedError), self._closing_lock:
            if self._kafka and (ownership := self._kafka[1]).claimed_at and not self.stop.is_set():
                ownership.control.listen()
                self._answer_probe(ownership, busy=busy)
                if self._backoff.outage_since is None:
                    ownership.renew(self.health.halt, busy=busy)
                    if busy and self._session:
                        self._withdraw_requests(ownership)

    def commit_folders(self) -> list[str]:
        return source.commit_folders() if (source := self._source) else []

    def close(self) -> None:
        self._end_session()
        if self._workers:
            self._workers.close()
        # The lock keeps `watch` from renewing the claim after this instance has announced that it stopped.
        with self._closing_lock:
            if self._kafka:
                _, ownership = self._kafka
                if not isinstance(self.failure, KafkaUnreachable):
                    ownership.release(self.health.halt)
                ownership.control.close()

    def _answer_probe(self, ownership: Ownership, *, busy: bool) -> None:
        if not (ownership.control.is_probed and ownership.is_owner):
            return
        outage = None if self._backoff.outage_since is None else self.health.unready
        pulse = self._watchdog.pulse(busy=busy, outage=outage, outage_seconds=self._backoff.outage_seconds)
        ownership.control.answer(pulse)

    def _publish(self) -> None:
        source = self._open_source()
        topics, ownership = self._connect()
        if ownership.claimed_at and self._session is None:
            ownership.control.catch_up()  # A new producer would fence whoever has taken over meanwhile.
        if ownership.claimed_at and not (ownership.is_owner or ownership.standby):
            self._stand_by(ownership)
        if ownership.standby and not self._should_take_over(topics, ownership):
            return
        session = self._session or self._take_over(source, topics, ownership)
        known = {request.id for request in ownership.control.requests}
        worked = session.run(self.stop.is_set, lambda: ownership.control.requests)
        held = session.state.held if session.state else {}
        if held or (worked and source.is_one_history()):
            self._measure_lag()
        else:  # Looking at every table of a folder again would cost as much as the poll did.
            self._report(Lag(0, None), source)
        self._withdraw_requests(ownership)
        if self._scope.once and not self._has_pending_work(held) and not _has_new_request(ownership, known):
            self.stop.set()
            if held:
                errors = [hold.error for hold in held.values()]
                # A halt comes first, so that the exit status is 3 whenever a table has halted.
                self._finish(next((error for error in errors if isinstance(error, Halt)), errors[0]))

    def _has_pending_work(self, held: Collection[str]) -> bool:
        checkpoint = self.checkpoint
        names = (self._scope.partitions or checkpoint.offsets) if checkpoint else ()
        return any(checkpoint and checkpoint.is_unfinished(name) for name in names if name not in held)

    def _withdraw_requests(self, ownership: Ownership) -> None:
        for request in ownership.control.requests:
            if (checkpoint := self.checkpoint) and request.id in checkpoint.requests:
                ownership.control.withdraw(request.id)

    def _open_source(self) -> Source:
        if self._source is None:
            self._source = source = open_followed(self._settings, lambda: self._connect()[0])
            self._metrics.following(source)
            # Until the checkpoint can be read, the lag is at least what has come since the start.
            heads = {name: Offset(head) for name, head in heads_of(source).items()}
            self._known = self._known or Checkpoint(
                source.identity, source.route, self._settings.format, offsets=heads
            )
        return self._source

    def _connect(self) -> tuple[Topics, Ownership]:
        if self._kafka is None:
            topics = self._make_topics(Clients(self._settings))
            self._kafka = topics, Ownership(Control(topics), self._settings.takeover_after, self._metrics)
        self._kafka[0].reconnect_if_failed()
        return self._kafka

    def _take_over(self, source: Source, topics: Topics, ownership: Ownership) -> Session:
        if not self._reset:
            checkpoint = read_checkpoint(topics, settled=False)
            validate(self._settings, source, checkpoint, topics)
            self._known = checkpoint or self._known
        topics.prepare()
        ownership.take_over(self.health.halt)
        self._workers = self._workers or Workers(self._settings, self._metrics)
        self._session = session = Session(
            self._settings, source, topics, self._metrics, self._scope, self._workers
        )
        try:
            if self._reset:
                self._reset(source, topics, session.sink)
                self._reset = None
            session.load()
        except BaseException:
            self._end_session()
            raise
        if not self.health.halt:
            self.health.unready = None
            log.info("Following %s into the topics %s", self._settings.uri, self._settings.topic_template)
        return session

    def _stand_by(self, ownership: Ownership) -> None:
        owner = ownership.control.owner
        other = f"Another instance{f' (process {owner.pid} on {owner.host})' if owner else ''}"
        if self._session:  # It was idle, so Kafka has refused none of its transactions.
            self._metrics.transaction("fenced")
        self._end_session()
        if self._scope.once:
            self._finish(Fenced(f"{other} has taken over. Try again if it does not finish the work."))
        log.warning(
            "%s has taken over, such as a newer connector or a reset. Standing by until it ends.",
            other,
        )
        ownership.stand_by()

    def _should_take_over(self, topics: Topics, ownership: Ownership) -> bool:
        self._backoff.wait(min(_STANDBY_SECONDS, self._settings.takeover_after / 4))
        if self.stop.is_set():
            return False
        checkpoint = read_checkpoint(topics, settled=False)
        if ownership.is_vacant:
            return True
        self._known = checkpoint or self._known
        return ownership.owner_is_stuck(checkpoint, self._measure_lag().commits)

    def _progress(self) -> int:
        """How many events and commits this process has delivered."""
        return self._delivered + (session.sink.delivered if (session := self._session) else 0)

    def _measure_lag(self) -> Lag:
        source, checkpoint = self._source, self.checkpoint
        if not (source and checkpoint):
            return Lag(0, None)
        started, state = clock.monotonic(), (session := self._session) and session.state
        # While the pipeline keeps polling, a table without a turn is known to have nothing new.
        lag = measure_lag(
            source, checkpoint, {*state.turns, *state.held} if state and not source.is_one_history() else None
        )
        self._measure_at = started + (clock.monotonic() - started) / _MEASURING_SHARE
        self._report(lag, source)
        return lag

    def _report(self, lag: Lag, source: Source) -> None:
        session = self._session
        self.unmerged.look(session.partitions if session else source.partitions(), self.checkpoint)
        whole = self.unmerged.added_to(lag)
        self._metrics.lagging(whole.commits, whole.oldest)

    def _recovered(self) -> None:
        self._last_error, state = None, (session := self._session) and session.state
        self._backoff.succeeded()
        changed = self.health.working(
            state.held if state else {}, standby=bool(self._kafka and self._kafka[1].standby)
        )
        if changed and session and self._kafka:
            self._kafka[1].claim(self.health.halt)

    def _retry(self, error: Unreachable, since: float) -> None:
        self._backoff.outage_since, last_error, self._last_error = since, self._last_error, error
        if in_kafka := isinstance(error, KafkaUnreachable):
            self._end_session()
        if isinstance(error, Fenced):
            self._metrics.transaction("fenced")
            # The next poll finds out whether someone else is the owner.
            if not isinstance(last_error, Fenced):
                log.info("%s", error)
                return
        kind, name = next(names for cause, names in _UNREACHABLE.items() if isinstance(error, cause))
        self._metrics.error(kind)
        if in_kafka and self._kafka:
            self._kafka[0].failed = True
        if self._scope.once and self._backoff.outage_seconds >= _ONCE_PATIENCE_SECONDS:
            self._finish(error)
            return
        self.health.unreachable(name)
        self.health.log_retry(logging.WARNING, error)
        self._backoff.failed()

    def _halt(self, error: OmnifeedError) -> None:
        self.health.halted(error)
        self._backoff.outage_since = None
        with suppress(OmnifeedError):
            self._measure_lag()
        if self._settings.on_halt == "exit" or self._scope.once:
            self._finish(error)
            return
        with suppress(OmnifeedError):
            if self._session and self._kafka and self._kafka[1].is_owner:
                self._kafka[1].claim(self.health.halt)
        # Drop the caches, so that the retry sees what the operator has fixed.
        self._end_session()
        self._source = None
        if self._kafka:
            self._kafka[0].forget_limits()
        self.health.log_retry(logging.ERROR, error)
        self._backoff.failed()

    def _end_session(self) -> None:
        if session := self._session:
            session.close()
        self._known, self._delivered, self._session = self.checkpoint, self._progress(), None

    def _finish(self, failure: BaseException) -> None:
        self.failure = failure
        self.stop.set()


def _has_new_request(ownership: Ownership, known: Collection[str]) -> bool:
    """The connector asks itself for a repair after a broker's crash, and must not exit before it."""
    ownership.control.catch_up()
    return any(request.id not in known for request in ownership.control.requests)
