"""Plays a history to the real runner, pipeline and `Publisher`, on one thread, over the model of Kafka.

The seed fixes the time, the ids, when each piece of background work runs, and what the scenario does.
"""

import random
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka import control
from omnifeed.connector.sinks.kafka.checkpoints import require_checkpoint
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store import clock
from tests.simulation.clock import ManualClock
from tests.simulation.features import BASE
from tests.simulation.history import Ask, History
from tests.simulation.instance import Instance
from tests.simulation.kafka import Fault, Kind, Model, Write, connected
from tests.support.cli import Connector, flags
from tests.support.topics import Published

# The connector has caught up once it has written nothing for longer than it ever backs off or stands by.
_TAKEOVER_SECONDS = 10
_QUIET_ROUNDS, _QUIET_ROUND_SECONDS = 3, 11
_PATIENCE_SECONDS = 1500
_MOST_STEPS = 30  # Of one instance, before the other goes on.
_LONGEST_PAUSE = 0.5
_LONGEST_WRITE = 0.01
_WATCH_CHANCE = 0.3


class Scenario:
    """Decides what befalls each durable write. This one lets them all through."""

    def befall(self, write: Write, run: "Simulation") -> Fault | None:
        """The writer waits meanwhile, so it may also run another instance, or advance the clock."""
        return None


class Simulation:
    """One run. As under a supervisor, an instance that crashes is replaced."""

    def __init__(self, history: History, settings: dict, scenario: Scenario, seed: int) -> None:
        self.rng, self.clock = random.Random(seed), ManualClock()
        self.model = Model(seed, self.clock)
        self.instances: list[Instance] = []
        self.starts, self.act = 0, -1
        self._stage = ExitStack()
        self._history, self._scenario = history, scenario
        self._chosen = BASE | {"takeover_after": _TAKEOVER_SECONDS} | settings

    def play(self) -> Published:
        """Has the connector catch up with each act in turn, and returns what a consumer then sees."""
        with connected(self.model), self._seeded(), ExitStack() as cleanup:
            connector = Connector(self._history.folder, self.model.brokers, "crm", self._chosen)
            self._settings = load_settings(None, flags(connector._all(None))[1::2], variables=False)
            # All instances share them, since making them is much of what a restart costs.
            self._metrics = Metrics(self._settings.connector)
            cleanup.callback(self._kill_all)
            self.model.writes.hook = self._before
            self.start()
            cleanup.enter_context(self._stage)
            while self.act + 1 < len(self._history):
                self._begin_next_act()
                self._catch_up()
            self._require_no_open_transaction()
            return Published(connector)

    def start(self) -> Instance:
        self.starts += 1
        self.instances.append(Instance(self.model, self._settings, self._metrics, self.rng))
        return self.instances[-1]

    def let_run(self, instance: Instance) -> None:
        instance.go_on(self.rng.randint(1, _MOST_STEPS))
        instance.watch()

    def stop(self, instance: Instance) -> None:
        self.instances.remove(instance)
        instance.close()

    def hasten_next_act(self) -> None:
        """Not one with requests, since the connector may answer two that overlap with one snapshot."""
        if self.act + 1 < len(self._history) and not self._history.requests[self.act + 1]:
            self._begin_next_act()

    def _begin_next_act(self) -> None:
        self.act += 1
        self._stage.close()
        self._stage.enter_context(self._history.act(self.act))
        for request in self._history.requests[self.act]:
            self._ask(request)

    def _catch_up(self) -> None:
        writes, quiet = self.model.writes.attempted, 0
        deadline = self.clock.monotonic() + _PATIENCE_SECONDS
        while quiet < _QUIET_ROUNDS:
            assert self.clock.monotonic() < deadline, "the connector never caught up"
            before = len(writes)
            self._round()
            is_quiet = not self._has_worked(writes[before:]) and not any(
                each.is_polling for each in self.instances
            )
            quiet = quiet + 1 if is_quiet else 0
            self.clock.advance(_QUIET_ROUND_SECONDS if is_quiet else self.rng.uniform(0, _LONGEST_PAUSE))

    def _has_worked(self, writes: list[Write]) -> bool:
        """While anything is held, the owner renews its claim without end."""
        if self.act in self._history.troubled:
            return any(write.subject != "crm.control" for write in writes)
        return bool(writes)

    def _round(self) -> None:
        for instance in self.rng.sample(self.instances, len(self.instances)):
            if instance in self.instances:
                self.let_run(instance)
        for instance in [each for each in self.instances if not each.process.alive]:
            self.stop(instance)
            self.start()

    def _before(self, write: Write) -> Fault | None:
        self.clock.advance(self.rng.uniform(0, _LONGEST_WRITE))
        writer = next((each for each in self.instances if each.process is self.model.process), None)
        # `watch` writes only to the control topic, so this never calls it from within itself.
        if writer and write.kind is Kind.COMMIT and self.rng.random() < _WATCH_CHANCE:
            writer.watch()
            writer.process.require_alive()
        return self._scenario.befall(write, self)

    @contextmanager
    def operating(self) -> Iterator[tuple[Topics, control.Control]]:
        """For an operator, whose own writes meet no fault."""
        topics = Topics(Clients(self._settings))
        with patch.object(self.model.writes, "hook", lambda _: None), closing(control.Control(topics)) as own:
            yield topics, own

    def _ask(self, request: Ask) -> None:
        with self.operating() as (topics, own):
            streams = require_checkpoint(topics).streams
            ids = [id for id, stream in streams.items() if stream.name == request.name]
            own.ask(request.trigger, ids, request.where)

    def _require_no_open_transaction(self) -> None:
        for name, topic in self.model.topics.items():
            assert all(log.last_stable == log.end for log in topic.logs), (
                f"a transaction stays open on {name}"
            )

    def _kill_all(self) -> None:
        for instance in list(self.instances):
            instance.process.alive = False
            self.stop(instance)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        own, start = threading.current_thread(), threading.Thread.start

        def start_elsewhere(thread):  # A stand-in server has threads of its own.
            assert threading.current_thread() is not own, f"{thread.name} must come from store/threads.py"
            start(thread)

        with (
            clock.using(self.clock),
            patch("uuid.uuid4", lambda: uuid.UUID(int=self.rng.getrandbits(128), version=4)),
            patch.object(control, "os", SimpleNamespace(getpid=lambda: 1)),
            patch.object(threading.Thread, "start", start_elsewhere),
        ):
            yield
