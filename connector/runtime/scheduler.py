"""Runs a service's polls on a schedule until it is done or told to stop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from .file_watcher import call_on_commits
from .service import Service
from .signals import stopping_on_signals

log = logging.getLogger("omnifeed")

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 1.0
_CLOCK_SECONDS = 0.5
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
    clock = threading.Thread(target=_follow_the_clock, args=(scheduler, ended), name="clock", daemon=True)
    clock.start()
    try:
        yield
    finally:
        ended.set()
        clock.join()
        scheduler.shutdown(wait=False)


def serve(service: Service, poll_seconds: float, *, once: bool = False) -> None:
    turn = threading.Lock()

    def poll() -> None:
        with turn:
            service.poll()

    with stopping_on_signals(service.stop):
        try:
            with scheduled(
                (poll, min(poll_seconds, 0.05) if once else poll_seconds), (service.watch, _WATCH_SECONDS)
            ):
                if not once:
                    call_on_commits(poll, service.commit_folders, poll_seconds / _EARLY_POLLS, service.stop)
                service.stop.wait()
        finally:
            service.stop.set()
            # A read of the source cannot be interrupted, and must not hold up the exit. Its sink is closed under it.
            while not (is_idle := turn.acquire(timeout=_GRACE_SECONDS)) and not service.is_in_pipeline:
                pass
            if is_idle:
                turn.release()
            service.close()
    if service.failure:
        raise service.failure
    if not once:
        log.info("Stopped.")
    elif not service.unmerged.message:
        log.info("Caught up.")
