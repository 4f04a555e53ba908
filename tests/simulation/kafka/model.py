"""The cluster that the model's clients share, and what a test can do to it."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from confluent_kafka import KafkaException

from tests.simulation.clock import Clock
from tests.simulation.kafka.coordinator import Coordinator
from tests.simulation.kafka.faults import Process, Writes
from tests.simulation.kafka.topics import Topics


class Model:
    """One broker. With a `ManualClock` and one thread, the seed fixes all that it does."""

    brokers: str  # The address under which `connected` offers it.

    def __init__(self, seed: int = 0, clock: Clock | None = None) -> None:
        self.clock, self.rng = clock or Clock(), random.Random(seed)
        self.writes = Writes()
        self.topics = Topics(self.rng)
        self.coordinator = Coordinator(self.topics, self.writes, self.clock)
        self.process = Process()  # The one that new clients belong to.
        self.changed = threading.Condition()  # Its lock guards the whole model, clients included.

    @property
    def now_ms(self) -> int:
        return int(self.clock.time() * 1000)

    @contextmanager
    def request(self, process: Process) -> Iterator[None]:
        """Surrounds each call of a client. With no thread to do it, this is when transactions expire."""
        with self.changed:
            process.require_alive()
            self.coordinator.expire()
            yield

    @contextmanager
    def running(self, process: Process) -> Iterator[Process]:
        """The clients that are made meanwhile, on any thread, belong to `process` and die with it."""
        previous, self.process = self.process, process
        try:
            yield process
        finally:
            self.process = previous

    def deliver_late(self) -> None:
        """Lets the delayed requests arrive. Nobody waits for their answers."""
        with self.changed:
            while self.writes.delayed:
                with suppress(KafkaException):
                    self.writes.delayed.pop(0)()
            self.changed.notify_all()

    def compact(self, *, keep_tombstones: bool = True) -> None:
        """Compacts every compacted topic, as if its records were old enough."""
        with self.changed:
            for topic in self.topics.values():
                for log in topic.logs if topic.is_compacted else ():
                    log.compact(keep_tombstones)
