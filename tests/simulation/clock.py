"""The time that the model of Kafka goes by, and in a simulation the connector too."""

import threading
import time

from omnifeed.store import clock


class Clock:
    """The system's time, which a test can put forward. It suits code that runs on several threads."""

    def __init__(self) -> None:
        self._ahead = 0.0

    def time(self) -> float:
        return time.time() + self._ahead

    def advance(self, seconds: float) -> None:
        self._ahead += seconds

    def wait(self, changed: threading.Condition, seconds: float) -> None:
        """Waits until another thread changes something, or for that long. The caller holds the condition."""
        changed.wait(seconds)


class ManualClock(Clock, clock.Clock):
    """Stands still until it is advanced. No other thread can end a wait, so a wait only advances it."""

    _START = 4_000_000_000.0  # Long after any file's real time, with which the connector compares it.

    def time(self) -> float:
        return self._START + self._ahead

    def time_ns(self) -> int:
        return int(self.time() * 1e9)

    def monotonic(self) -> float:
        return 1000 + self._ahead

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)

    def wait(self, changed: threading.Condition, seconds: float) -> None:
        self.advance(seconds)
