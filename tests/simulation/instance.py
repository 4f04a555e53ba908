"""One `omnifeed run`, driven by hand. This is the only file of the simulation that knows the runner."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from unittest.mock import patch

from omnifeed.connector.resync import unchanged
from omnifeed.connector.runtime.service import Service
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store import threads
from tests.simulation.kafka import Crash, Model, Process
from tests.simulation.threads import SeededThreads


class Instance:
    def __init__(
        self, model: Model, settings: Settings, metrics: Metrics, rng: random.Random, **command
    ) -> None:
        """`command` has the `scope` and `reset` of a command that stands in for the connector."""
        self._model, self.process = model, Process()
        self._threads = SeededThreads(rng, model.clock)
        self._service = Service(settings, metrics, **command)
        self._found_different = {}  # The connector keeps this in a module, for as long as its process lives.
        self._steps: Iterator[None] | None = None
        self.is_busy = False  # It is somewhere up the stack, waiting for a write.

    @property
    def is_polling(self) -> bool:
        return self._steps is not None

    def go_on(self, steps: int) -> None:
        """Takes up to that many steps of a poll. It begins one, unless it is in the middle of one."""
        self._call(self._threads.go_on)
        self._call(lambda: self._take(steps))

    def watch(self) -> None:
        """What the runner does on a second thread, so it may come in the middle of a poll."""
        self._call(self._service.watch)

    def close(self) -> None:
        """As at SIGTERM. A process that has crashed only frees what it holds."""
        self._service.ask_to_stop()
        with self._running():
            for _ in self._steps or ():
                pass
        with self._running():
            self._service.close()

    def _take(self, count: int) -> None:
        self._steps = self._steps or self._service.steps()
        taken = sum(1 for _ in islice(self._steps, count))
        if taken < count:
            self._steps = None

    def _call(self, action: Callable[[], None]) -> None:
        if self.process.alive:
            with self._running():
                action()
        if self.process.alive and self._service.failure:
            raise AssertionError(f"The connector gave up: {self._service.failure}") from self._service.failure

    @contextmanager
    def _running(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            with (
                self._model.running(self.process),
                threads.using(self._threads),
                patch.object(unchanged, "_FOUND_DIFFERENT", self._found_different),
                suppress(Crash),
            ):
                yield
        finally:
            self.is_busy = was_busy
