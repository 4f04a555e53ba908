"""The time, for every decision and every record that depends on it. A simulation puts a clock of its own in its place."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """The system's."""

    def monotonic(self) -> float:
        return time.monotonic()

    def time_ns(self) -> int:
        return time.time_ns()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


_clock = Clock()


def monotonic() -> float:
    """Seconds since some moment, for durations."""
    return _clock.monotonic()


def time_ns() -> int:
    """Since 1970."""
    return _clock.time_ns()


def seconds() -> float:
    """Since 1970."""
    return _clock.time_ns() / 1e9


def sleep(seconds: float) -> None:
    _clock.sleep(seconds)


@contextmanager
def using(clock: Clock) -> Iterator[None]:
    """For the whole process."""
    global _clock
    previous, _clock = _clock, clock
    try:
        yield
    finally:
        _clock = previous
