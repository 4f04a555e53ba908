"""Runs a runner's polls on a schedule until it is done or told to stop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.job import Job
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from ...store import clock
from ..turns.watcher import Watcher
from .rest import Rest
from .runner import Runner
from .signals import stopping_on_signals, wait_heeding_signals

log = logging.getLogger("omnifeed")
# APScheduler warns of each run that it skips, which is the rule while a poll is at work.
_scheduler_log = log.getChild("scheduler")
_scheduler_log.setLevel(logging.ERROR)

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 1.0
_RESTING_POLL_SECONDS = 2.0
_RESTING_WATCH_SECONDS = 1.0
_CLOCK_SECONDS = 2.0
_LISTEN_SECONDS = 1.0
_EARLY_POLLS = 4  # In one interval at most, so that a long one still gathers commits into few transactions.


class _Every(IntervalTrigger):
    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """Never in the past. After the clock has stepped ahead, APScheduler would list each run that it missed."""
        return max(previous_fire_time + self.interval, now) if previous_fire_time else now


def _follow_the_clock(scheduler: BackgroundScheduler, ended: threading.Event) -> None:
    """APScheduler plans by the wall clock. After that has stepped back an hour, every job would wait for an hour."""
    while not ended.wait(_CLOCK_SECONDS):
        for job in scheduler.get_jobs():
            now = datetime.now(UTC)
            if job.next_run_time > now + job.trigger.interval:
                job.modify(next_run_time=now)


class Schedule:
    """Runs jobs inside a `with` block. One run of a job at a time; the runs that it missed meanwhile become one."""

    def __init__(self) -> None:
        defaults = {"max_instances": 1, "coalesce": True, "misfire_grace_time": None}
        threads = ThreadPoolExecutor(pool_kwargs={"thread_name_prefix": "reader"})
        self._scheduler = BackgroundScheduler(
            timezone=UTC, job_defaults=defaults, executors={"default": threads}, logger=_scheduler_log
        )
        self._jobs: dict[Callable[[], None], Job] = {}
        self._ended = threading.Event()
        self._follower = threading.Thread(
            target=_follow_the_clock, args=(self._scheduler, self._ended), name="clock", daemon=True
        )

    def __enter__(self) -> None:
        self._scheduler.start()
        self._follower.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._follower.join()
        self._scheduler.shutdown(wait=False)

    def every(self, seconds: float, call: Callable[[], None]) -> None:
        """Adds a job, or gives it another interval. Its next run is at once."""
        trigger = _Every(seconds=seconds, timezone=UTC)  # pyright: ignore[reportArgumentType]
        if call in self._jobs:
            with suppress(JobLookupError):  # The schedule has ended.
                self._jobs[call].modify(trigger=trigger, next_run_time=datetime.now(UTC))
        else:
            self._jobs[call] = self._scheduler.add_job(call, trigger, next_run_time=datetime.now(UTC))


def call_on_commits(
    call: Callable[[], None], watcher: Watcher, spacing: float, stop: threading.Event
) -> None:
    """Calls whenever the watcher wakes, at least `spacing` apart, from a thread that ends soon after `stop`."""

    def listen() -> None:
        while not stop.is_set():
            if watcher.wait(_LISTEN_SECONDS):
                started = clock.monotonic()
                call()
                stop.wait(started + spacing - clock.monotonic())

    threading.Thread(target=listen, name="notices", daemon=True).start()


class _Jobs:
    """A runner's `poll` and `watch`, which come seldom while it rests."""

    def __init__(self, runner: Runner, poll_seconds: float, rest: Rest | None) -> None:
        self._runner, self._poll_seconds, self._rest = runner, poll_seconds, rest
        self.turn = threading.Lock()
        self.schedule = Schedule()
        self._set_pace(is_resting=False)

    def poll(self) -> None:
        with self.turn:
            self._runner.poll()
            if self._rest:
                was_resting = self._rest.is_resting
                self._rest.polled()
                if self._rest.is_resting != was_resting:
                    self._set_pace(is_resting=self._rest.is_resting)

    def watch(self) -> None:
        self._runner.watch()
        if self._rest:
            self._rest.watched()

    def _set_pace(self, *, is_resting: bool) -> None:
        self.schedule.every(_RESTING_POLL_SECONDS if is_resting else self._poll_seconds, self.poll)
        self.schedule.every(_RESTING_WATCH_SECONDS if is_resting else _WATCH_SECONDS, self.watch)


def serve(runner: Runner, poll_seconds: float, *, once: bool = False, may_rest: bool = False) -> None:
    rest = Rest(runner, runner.watcher) if may_rest and runner.watcher else None
    jobs = _Jobs(runner, min(poll_seconds, 0.05) if once else poll_seconds, rest)
    with stopping_on_signals(runner.ask_to_stop):
        try:
            with jobs.schedule:
                if runner.watcher:
                    call_on_commits(jobs.poll, runner.watcher, poll_seconds / _EARLY_POLLS, runner.stop)
                wait_heeding_signals(runner.stop.wait)
        finally:
            runner.ask_to_stop()
            _wait_for_poll(runner, jobs.turn)
            runner.close()
    if runner.failure:
        raise runner.failure
    if not once:
        log.info("Stopped.")
    elif runner.pauses.places:
        log.warning("Caught up, apart from what is paused.")
    elif not (runner.lag and runner.lag.unmerged.message):
        log.info("Caught up.")


def _wait_for_poll(runner: Runner, turn: threading.Lock) -> None:
    """A read of the source cannot be interrupted, and must not hold up the exit. Its sink is closed under it."""
    while not turn.acquire(timeout=_GRACE_SECONDS):
        if runner.is_in_pipeline:
            return
    turn.release()
