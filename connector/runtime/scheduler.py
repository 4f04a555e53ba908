"""Runs a runner's polls on a schedule until it is done or told to stop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from ...store import clock
from ..turns.watcher import Watcher
from .runner import Runner
from .signals import stopping_on_signals

log = logging.getLogger("omnifeed")

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 1.0
_CLOCK_SECONDS = 0.5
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


@contextmanager
def scheduled(*jobs: tuple[Callable[[], None], float]) -> Iterator[None]:
    """One run of a job at a time; the runs that it missed meanwhile become one."""
    defaults = {"max_instances": 1, "coalesce": True, "misfire_grace_time": None}
    threads = ThreadPoolExecutor(pool_kwargs={"thread_name_prefix": "reader"})
    scheduler = BackgroundScheduler(timezone=UTC, job_defaults=defaults, executors={"default": threads})
    for job, seconds in jobs:
        trigger = _Every(seconds=seconds, timezone=UTC)  # pyright: ignore[reportArgumentType]
        scheduler.add_job(job, trigger, next_run_time=datetime.now(UTC))
    scheduler.start()
    ended = threading.Event()
    follower = threading.Thread(target=_follow_the_clock, args=(scheduler, ended), name="clock", daemon=True)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()
        scheduler.shutdown(wait=False)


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


def serve(runner: Runner, poll_seconds: float, *, once: bool = False) -> None:
    turn = threading.Lock()

    def poll() -> None:
        with turn:
            runner.poll()

    interval = min(poll_seconds, 0.05) if once else poll_seconds
    with stopping_on_signals(runner.ask_to_stop):
        try:
            with scheduled((poll, interval), (runner.watch, _WATCH_SECONDS)):
                if runner.watcher:
                    call_on_commits(poll, runner.watcher, poll_seconds / _EARLY_POLLS, runner.stop)
                runner.stop.wait()
        finally:
            runner.ask_to_stop()
            _wait_for_poll(runner, turn)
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
