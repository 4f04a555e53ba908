"""The time that the model of Kafka goes by."""

import threading
import time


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


class ManualClock(Clock):
    """Stands still until it is advanced. No other thread can end a wait, so a wait only advances it."""

    _START = 1_800_000_000.0

    def time(self) -> float:
        return self._START + self._ahead

    def wait(self, changed: threading.Condition, seconds: float) -> None:
        self.advance(seconds)
