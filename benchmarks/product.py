"""omnifeed as it is measured: up to encoded records, as the service, and as a command."""

import json
import subprocess
import sys
import weakref
from contextlib import contextmanager
from typing import NamedTuple

from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.runtime.service import Service
from omnifeed.connector.runtime.session import validate
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.turns.watcher import Watcher
from tests.support.cli import OMNIFEED, flags
from tests.support.memory import Collecting, catch_up

OURS = "omnifeed"

# A child's peak memory starts at its parent's, so the command must not be a child of this large process.
_LAUNCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
command = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
lines = int(subprocess.check_output(["wc", "-l"], stdin=command.stdout))
if command.wait():
    sys.exit(command.returncode)
seconds = time.perf_counter() - started
print(json.dumps([seconds, lines, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6]))
"""


def settings_of(path, chosen):
    return load_settings(flags={"source.uri": str(path), **chosen}, variables=False)


class Following:
    """The connector's own loop, which stops short of the producer."""

    def __init__(self, path, checkpoint=None, workers=None, **chosen):
        settings = settings_of(path, chosen)
        source = settings.open_source()
        if checkpoint:
            validate(settings, source, checkpoint)
        self.sink = Collecting(settings, lambda events: self._receive(events), workers)
        watcher = None if source.is_one_history() else Watcher()
        if watcher:
            weakref.finalize(self, watcher.close)
        self._pipeline = Pipeline(
            settings, source, checkpoint, self.sink, Metrics(settings.connector), watcher=watcher
        )

    def events(self):
        batches = []
        self._receive = batches.append
        catch_up(self._pipeline)
        return batches

    def poll(self):
        """How many events it encoded."""
        counts = []
        self._receive = lambda events: counts.append(len(events))
        catch_up(self._pipeline)
        return sum(counts)


def running(path, **chosen):
    """One that has started at the head."""
    following = Following(path, start="now", **chosen)
    following.poll()
    return following


@contextmanager
def serving(path, chosen):
    """The service that `omnifeed run` schedules. Yields it, and a poll that counts what Kafka committed."""
    settings = settings_of(path, chosen)
    metrics = Metrics(settings.connector)
    service = Service(settings, metrics, watcher=Watcher())

    def poll():
        before = metrics.events
        service.poll()
        if service.failure or service.health.unready:
            raise service.failure or RuntimeError(f"The service is not ready: {service.health.unready}.")
        return metrics.events - before

    try:
        yield service, poll
    finally:
        service.close()


class Finished(NamedTuple):
    seconds: float
    changes: int
    peak_mb: float


def command(*arguments, settings=None, env=None, limit=None):
    """Runs `omnifeed`, with its output piped to `wc -l`. Beyond `limit` bytes of heap, its allocations fail."""
    limited = ["prlimit", f"--data={limit}"] if limit else []
    line = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        _LAUNCHER,
        *limited,
        OMNIFEED,
        *arguments,
        *flags(settings or {}),
    ]
    done = subprocess.run(line, capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(f"omnifeed {arguments[0]} ended with {done.returncode}:\n{done.stderr[-4000:]}")
    return Finished(*json.loads(done.stdout))
