"""Polls come at their interval, whatever is done to the wall clock."""

import threading
from datetime import datetime, timedelta

import pytest
from apscheduler.events import EVENT_JOB_MAX_INSTANCES
from apscheduler.schedulers import base

from omnifeed.connector.runtime import scheduler


@pytest.mark.parametrize("step", [timedelta(hours=-1), timedelta(days=3650)], ids=["back", "ahead"])
def test_polling_goes_on_after_the_clock_has_stepped(step, monkeypatch):
    class Clock(datetime):
        offset = timedelta()

        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + cls.offset

    for module in (base, scheduler):
        monkeypatch.setattr(module, "datetime", Clock)
    monkeypatch.setattr(scheduler, "_CLOCK_SECONDS", 0.02)
    polls = threading.Semaphore(0)
    schedule = scheduler.Schedule()
    schedule.every(0.01, polls.release)
    with schedule:
        assert polls.acquire(timeout=10)
        Clock.offset = step
        while polls.acquire(blocking=False):
            pass
        assert all(polls.acquire(timeout=10) for _ in range(5))


def test_a_poll_that_outlasts_its_interval_gives_no_warning(caplog):
    """A program with a sink of its own sets up its logging itself, or not at all."""
    caplog.set_level("WARNING", "apscheduler")
    skipped = threading.Event()
    schedule = scheduler.Schedule()
    schedule._scheduler.add_listener(lambda _: skipped.set(), EVENT_JOB_MAX_INSTANCES)
    schedule.every(0.01, lambda: skipped.wait(10))
    with schedule:
        assert skipped.wait(10)
    assert caplog.messages == []
