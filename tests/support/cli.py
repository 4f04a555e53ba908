"""Runs the command line: in this process for speed, or as a child that can be killed."""

import io
import json
import sys
import urllib.error
import urllib.request
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from omnifeed.connector.cli.main import invoke
from tests.simulation.kafka import is_model
from tests.support.graphs import lines
from tests.support.processes import Server, free_port

OMNIFEED = Path(sys.executable).with_name("omnifeed")


@dataclass
class Result:
    status: int
    raw: bytes
    stderr: str

    @property
    def stdout(self):
        return self.raw.decode()

    @property
    def lines(self):
        return lines(self.stdout)

    @property
    def messages(self):
        """The log's sentences, without the JSON round them."""
        return "\n".join(
            json.loads(x)["message"] if x.startswith("{") else x for x in self.stderr.splitlines()
        )


def flags(settings):
    """{"kafka.partitions": 3} as --set arguments."""
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def invoked(*arguments, settings=None):
    """Runs a command in this process, however it ends."""
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = invoke([*map(str, arguments), *flags(settings or {})])
    out.flush()
    return Result(code, out.buffer.getvalue(), err.getvalue())


def omnifeed(*arguments, settings=None, status=0):
    """Runs a command in this process, and asserts its exit status unless `status` is None."""
    result = invoked(*arguments, settings=settings)
    assert status in (None, result.status), f"exit status {result.status}: {result.messages}"
    assert "Internal error in omnifeed" not in result.stderr, result.messages
    return result


class Samples:
    """Metrics in Prometheus's text format."""

    def __init__(self, text):
        self.all = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples of `omnifeed_<name>` that have these labels."""
        found = [
            s.value for s in self.all if s.name == f"omnifeed_{name}" and labels.items() <= s.labels.items()
        ]
        assert found, f"no sample of {name} with {labels}"
        return sum(found)


class Connector:
    """One connector's settings, and its commands. `settings` maps dotted keys to values."""

    def __init__(self, source, brokers, name, settings=None):
        self.source, self.brokers, self.name = source, brokers, name
        self.settings = {"kafka.partitions": 2, "metrics.listen": None, **(settings or {})}

    def __call__(self, command, *arguments, settings=None, status=0):
        return omnifeed(command, *arguments, settings=self._all(settings), status=status)

    def once(self, *arguments, settings=None, status=0):
        return self("run", "--once", *arguments, settings=settings, status=status)

    def start(self, folder, settings=None, env=None):
        """`omnifeed run` as a child process; use it as a context manager."""
        assert not is_model(self.brokers), "A child cannot reach the model. Mark the test `real_kafka`."
        port = free_port()
        chosen = self._all({"metrics.listen": f"127.0.0.1:{port}", **(settings or {})})
        return Running([OMNIFEED, "run", *flags(chosen)], Path(folder) / f"run-{port}.log", env, port)

    def _all(self, settings):
        own = {"source.uri": str(self.source), "kafka.brokers": self.brokers, "name": self.name}
        return {**own, **self.settings, **(settings or {})}


class Running(Server):
    def __init__(self, command, log, env, port):
        super().__init__(command, log, env)
        self.port = port

    def get(self, route):
        """The status and the body, or None while nothing listens."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{route}", timeout=10) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None

    def metric(self, name, **labels):
        """0 while nothing listens."""
        reply = self.get("/metrics")
        return Samples(reply[1])(name, **labels) if reply else 0

    def wait_ready(self):
        self.wait_until(lambda: (self.get("/readyz") or (0,))[0] == 200, "the connector is ready")
        return self
