"""The one loop that drives a pipeline: wake, take steps up to the head, and back off after a failure.

A runner starts no thread, and takes its time from `store/clock.py`. Its caller sets the pace in one of three ways:

| Call                 | Does                                         | For                                  |
|----------------------|----------------------------------------------|--------------------------------------|
| `poll` and `watch`   | One poll, if one is due. It never waits      | A scheduler, as in `omnifeed run`    |
| `steps`              | The same, yielding between the steps         | A simulation                         |
| `running` or `run`   | Polls and waits until the policy says to end | `changes`, `subscribe` and `check`   |

An operator's pauses and requests come from the target, which is the pipeline's `Commands`.
"""

import logging
import math
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ...store import clock
from ...store.errors import Halt, NoSource, OmnifeedError, Unreachable
from ...store.login import LoginRenewed
from ..pipeline.options import Options
from ..pipeline.pipeline import Pipeline
from ..settings.model import Settings
from ..sinks.sink import Sink
from ..state.pauses import Pauses
from ..state.state import Hold
from ..telemetry.metrics import Metrics
from ..turns.backoff import Backoff
from ..turns.watcher import Watcher
from .health import Health
from .lag import Lag, LagMeter
from .signals import wait_heeding_signals
from .target import Activity, Ends, Setback, Standby, Target

log = logging.getLogger("omnifeed")

#: How long an outage a service sits out when it runs `once`.
ONCE_PATIENCE_SECONDS = 60.0
_BUSY_SECONDS = 0.2
_LOGIN_PATIENCE_SECONDS = 60.0


class Until(Enum):
    STOPPED = auto()
    CAUGHT_UP = auto()  # At the head, with nothing unfinished in the checkpoint.
    POLLED = auto()  # What one poll found is done.


@dataclass(frozen=True)
class Policy:
    """When a runner ends."""

    until: Until
    patience: float = math.inf  # How many seconds of an outage it sits out.
    retries_halts: bool = False
    takes_new_commits: bool = True  # False only finishes what the checkpoint has begun.


FOLLOW = Policy(Until.STOPPED)
CATCH_UP = Policy(Until.CAUGHT_UP, patience=0)
ONE_POLL = Policy(Until.POLLED, patience=0)


def take_steps(
    pipeline: Pipeline, stopped: Callable[[], bool], begin: Callable[[], bool] = lambda: True
) -> Generator[bool, None, None]:
    """Yields True before each step, if `begin` finds work. However it ends, the sink is flushed and the scans end."""
    try:
        more = begin()
        while more:
            yield True
            more = not stopped() and pipeline.step()
        pipeline.stop_shards()
    finally:
        try:
            pipeline.flush()
        finally:
            pipeline.end_scans()


class _Attempt(NamedTuple):
    """When a poll began, and how far publishing had come."""

    started: float
    progress: int


class Runner:
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        target: Target,
        options: Options,
        policy: Policy,
        *,
        watcher: Watcher | None = None,
        health: Health | None = None,
        lag: LagMeter | None = None,
    ) -> None:
        """It closes the `watcher`. Measuring the `lag` costs reads, so it is for those who serve their metrics."""
        self._settings, self._metrics, self._options, self._policy = settings, metrics, options, policy
        self.target, self.watcher, self.lag = target, watcher, lag
        self.health = health or Health(metrics)
        self.backoff = Backoff()
        self.stop = threading.Event()
        #: What ended it, if it did not end well.
        self.failure: BaseException | None = None
        self.pipeline: Pipeline | None = None
        #: Whether a poll is reading the source, which can take long.
        self.is_in_pipeline = False
        #: Whether the last poll has ended well, and no other has begun.
        self.is_at_head = False
        #: Those that hold.
        self.pauses = Pauses()
        self._sink: Sink | None = None  # The pipeline's.
        self._attempt: _Attempt | None = None
        self._last_error: Unreachable | None = None
        self._is_interrupted = False
        self._outcome_lock = threading.Lock()

    def run(self) -> None:
        for _ in self.running():
            pass

    def running(self) -> Generator[None, None, None]:
        """Yields between the steps and after each poll, even one that failed: what it delivered is still true."""
        while not self.stop.is_set():
            yield from self.steps()
            yield
            self._wait()
        if self.failure:
            raise self.failure

    def poll(self) -> None:
        try:
            for _ in self.steps():
                pass
        except BaseException as error:  # A scheduler would swallow it and poll again, in an unknown state.
            self._metrics.error("internal")
            self._finish(error)

    def steps(self) -> Generator[None, None, None]:
        """One poll, unless it is backing off. Each kind of failure has one way to go on."""
        if self.pipeline is None:  # Nothing is being published, even if the next attempt is far off.
            self._confirm(self.target.pauses)
        if self.stop.is_set() or not self.backoff.is_due:
            return
        attempt = self._attempt = _Attempt(clock.monotonic(), self._progress())
        self.is_at_head = False
        try:
            try:
                yield from self._publish()
            finally:
                with self._outcome_lock:  # From here on, `watch` leaves the outcome to this thread.
                    self._attempt = None
            self._recovered()
        except Unreachable as error:
            self._retry(error, attempt)
        except OmnifeedError as error:
            self._halt(error)

    def watch(self) -> None:
        """What must go on while a poll is long or failing, from another thread: lag, readiness and the target's own."""
        attempt = self._attempt
        is_busy = attempt is not None and clock.monotonic() - attempt.started > _BUSY_SECONDS
        is_behind = is_busy or self.backoff.outage_since is not None or self.health.is_halted_whole
        if is_behind and self.lag and self.lag.is_due:
            self._measure_lag_if_possible()
        with suppress(OmnifeedError), self._outcome_lock:  # The poll reports the error.
            # A poll can last for hours, so its progress and its halted tables are reported meanwhile.
            if self._has_news():
                self._recovered()
        outage = None if self.backoff.outage_since is None else self.backoff.outage_seconds
        with suppress(OmnifeedError):
            if not self.stop.is_set():
                self.target.on_watch(
                    Activity(is_busy, outage, (attempt, self._metrics.batches, self._progress()))
                )
        if self.target.pauses != self.pauses:
            self._wake()

    def ask_to_stop(self) -> None:
        """It ends after the step that is under way. For any thread."""
        self.stop.set()
        self._wake()

    def interrupt(self) -> None:
        """Stops it, and ends the scans that are under way after their next read. For any thread."""
        self._is_interrupted = True
        self.ask_to_stop()
        if pipeline := self.pipeline:
            pipeline.interrupt()

    def open(self) -> Pipeline:
        """The pipeline that the next poll uses, for a target that never stands by. It raises what is wrong at once."""
        ends = self.target.open()
        assert isinstance(ends, Ends)
        return self._pipeline_for(ends)

    def drop_pipeline(self) -> None:
        """The next poll starts again from the sink's checkpoint."""
        self.pipeline = self._sink = None

    def close(self) -> None:
        self.target.close(self.failure)
        self.drop_pipeline()
        if self.watcher:
            self.watcher.close()

    @property
    def _held(self) -> Mapping[str, Hold]:
        pipeline = self.pipeline
        return pipeline.state.held if pipeline else {}

    def _publish(self) -> Generator[None, None, None]:
        ends = self.target.open()
        if isinstance(ends, Standby):
            self._stand_by(ends)
            return
        if self.target.pauses.is_whole:
            self._rest()
            return
        worked = yield from self._up_to_head(ends)
        if self._must_start_over():
            self.drop_pipeline()
            self._confirm(self.target.pauses)
            return
        self._report_lag(ends, worked=worked)
        self.target.on_head()
        self.is_at_head = True
        if self._is_done():
            self._end()

    def _rest(self) -> None:
        """The whole connector is paused. It stays the owner, and reads the source only to measure the lag."""
        self.drop_pipeline()
        self._confirm(self.target.pauses)
        if self.lag and self.lag.is_due:
            self._measure_lag_if_possible()
        self.is_at_head = True
        if self._policy.until is not Until.STOPPED:
            self._end()

    def _must_start_over(self) -> bool:
        """A pipeline that takes no turns hears of a pause only at its next poll, so this one ends, as at a stop."""
        pipeline = self.pipeline
        return (
            pipeline is not None and not pipeline.takes_turns and pipeline.state.pauses != self.target.pauses
        )

    def _confirm(self, pauses: Pauses) -> None:
        if pauses != self.pauses:
            was, self.pauses = self.pauses, pauses
            self._metrics.sources.pauses = pauses
            _log_change(was, pauses)
            if pauses.is_whole or was.is_whole or self.pipeline:  # What is paused has not halted.
                with suppress(OmnifeedError), self._outcome_lock:
                    self._recovered()
        self.target.on_paused(pauses)

    def _up_to_head(self, ends: Ends) -> Generator[None, None, bool]:
        """Returns whether there was work."""
        self.is_in_pipeline, worked = True, False
        try:
            pipeline = self._pipeline_for(ends)

            def poll() -> bool:
                return pipeline.poll(follow=self._policy.takes_new_commits)

            def is_stopped() -> bool:
                return self.stop.is_set() or self._must_start_over()

            with closing(take_steps(pipeline, is_stopped, poll)) as steps:
                for _ in steps:
                    worked = True
                    self._confirm(pipeline.state.pauses)
                    yield
            self._confirm(pipeline.state.pauses)
        except BaseException:
            self.drop_pipeline()  # Its state may be ahead of what the sink has delivered.
            raise
        finally:
            self.is_in_pipeline = False
        return worked

    def _pipeline_for(self, ends: Ends) -> Pipeline:
        if self.pipeline is None or ends.sink is not self._sink:
            start, self._sink = self.target.load(), ends.sink
            options = replace(self._options, leave_slow_behind=self._policy.until is Until.STOPPED)
            self.pipeline = Pipeline(
                self._settings,
                ends.source,
                start,
                ends.sink,
                self._metrics,
                options,
                self.watcher,
                self.target,
            )
        return self.pipeline

    def _stand_by(self, standby: Standby) -> None:
        self.drop_pipeline()
        self.backoff.wait(standby.seconds)
        if self._policy.until is not Until.STOPPED:
            self._finish(standby.error)

    def _is_done(self) -> bool:
        if self._policy.until is Until.CAUGHT_UP:
            return not self._has_pending_work() and not self.target.has_new_request()
        return self._policy.until is Until.POLLED

    def _has_pending_work(self) -> bool:
        checkpoint, held = self.target.checkpoint, self._held
        if checkpoint is None:
            return False
        names = self._options.only_partitions or checkpoint.offsets
        going = [name for name in names if name not in held and not self.pauses.covers(name)]
        return any(map(checkpoint.is_unfinished, going))

    def _end(self) -> None:
        errors = [hold.error for hold in self._held.values()]
        if errors:  # A halt comes first, so that the exit status is 3 whenever a table has halted.
            self.failure = next((error for error in errors if isinstance(error, Halt)), errors[0])
        self.stop.set()

    def _finish(self, failure: BaseException) -> None:
        self.failure = failure
        self.stop.set()

    def _wait(self) -> None:
        if self.stop.is_set():
            return
        seconds = self.backoff.seconds_left
        if self.is_at_head and self._policy.until is Until.STOPPED:
            seconds = self._settings.poll_seconds
        wait = self.watcher.wait if self.watcher else self.stop.wait
        wait_heeding_signals(wait, seconds)

    def _wake(self) -> None:
        if self.watcher:
            self.watcher.wake()

    def _progress(self) -> int:
        """How much this process has delivered."""
        return self._metrics.events + self._metrics.dead_letters + self._metrics.commits

    def _has_news(self) -> bool:
        attempt = self._attempt
        return attempt is not None and (attempt.progress != self._progress() or bool(self._held))

    def _report_lag(self, ends: Ends, *, worked: bool) -> None:
        if self.lag is None or self.pipeline is None:
            return
        if self.pauses.places:
            if self.lag.is_due:
                self._measure_lag_if_possible()
        elif self._held or (worked and ends.source.is_one_history()):
            self.lag.measure(ends.source, self.target.checkpoint, self.pipeline)
        else:  # Looking at every table of a folder again would cost as much as the poll did.
            self.lag.report(Lag(0, None), self.pipeline.partitions, self.target.checkpoint)

    def _measure_lag_if_possible(self) -> None:
        with suppress(OmnifeedError):
            if self.lag:
                self.lag.measure(self.target.source, self.target.checkpoint, self.pipeline, self.pauses)

    def _recovered(self) -> None:
        self._last_error = None
        self.backoff.succeeded()
        if self.health.working(self._held, standby=self.target.is_standby):
            self.target.on_health_change()

    def _retry(self, error: Unreachable, attempt: _Attempt) -> None:
        self.is_at_head = False
        self.drop_pipeline()
        if self._is_interrupted:  # That is how an interrupted read ends.
            return
        setback = self.target.judge(error, self._last_error)
        if setback is not Setback.ROUTINE:
            self._last_error = error
            self.backoff.outage_since = self._outage_start(attempt)
        self.target.on_setback(error, setback)
        if setback is not Setback.OUTAGE:
            return
        kind, name = self.target.name_of(error)
        if self.target.source is None:
            self._hear_of_pauses()
        self._metrics.error(kind)
        if self.backoff.outage_seconds >= self._patience_for(error):
            self._finish(error)
            return
        self.health.unreachable(name)
        self.health.log_retry(logging.WARNING, error)
        self.backoff.failed()

    def _outage_start(self, attempt: _Attempt) -> float:
        if attempt.progress != self._progress():
            return clock.monotonic()
        since = self.backoff.outage_since
        return attempt.started if since is None else since

    def _patience_for(self, error: Unreachable) -> float:
        if isinstance(error, LoginRenewed):  # Even a command that sits out no outage tries the newer login.
            return max(self._policy.patience, _LOGIN_PATIENCE_SECONDS)
        return self._policy.patience

    def _hear_of_pauses(self) -> None:
        """A connector may be restarted while it is paused for work on its source, which is then away."""
        if self._policy.until is Until.STOPPED:
            self.target.read_pauses()
            self._confirm(self.target.pauses)

    def _halt(self, error: OmnifeedError) -> None:
        self.is_at_head = False
        self.drop_pipeline()
        if isinstance(error, NoSource):
            self._hear_of_pauses()
        if self.pauses.is_whole and self._policy.until is Until.STOPPED:
            self.health.log_retry(logging.WARNING, error)  # It is a halt only if it outlasts the pause.
            self.target.on_halt()
            self.backoff.failed()
            return
        self.health.halted(error)
        self.backoff.outage_since = None
        self._measure_lag_if_possible()
        if not self._policy.retries_halts:
            self._finish(error)
            return
        self.target.on_halt()
        self.health.log_retry(logging.ERROR, error)
        self.backoff.failed()


def _log_change(was: Pauses, now: Pauses) -> None:
    if now.places == was.places:
        return
    if now.is_whole:
        log.warning("The connector is paused, and publishes nothing until `omnifeed resume`.")
    elif now.places:
        log.warning("Paused until `omnifeed resume` names them: %s.", ", ".join(now.shown))
    else:
        log.info("Nothing is paused any more.")
