"""Fixtures that every test may use: `kafka`, `s3` and `name`. Servers start on first use.

TEST_KAFKA_BROKERS names a broker that is running already, which spares each short run its start. The tests'
topics stay on that broker, where you can look at them.
"""

import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener

import pytest

from tests.support.kafka import Cluster, delete_topics


@dataclass(frozen=True)
class SharedKafka:
    """A one-node cluster that other tests are using too. To harm a broker, start a `Cluster`."""

    brokers: str


class _KafkaHost:
    """Owns the cluster of an xdist run. It lives in the main process, which outlasts every worker."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.address = self._stack.enter_context(tempfile.TemporaryDirectory()) + "/kafka"
        self._listener = self._stack.enter_context(Listener(self.address, backlog=64))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        answer: str | Exception | None = None
        while True:
            with self._listener.accept() as worker:
                try:
                    answer = answer or self._stack.enter_context(Cluster()).brokers
                except Exception as error:
                    answer = RuntimeError(str(error))
                worker.send(answer)

    def close(self) -> None:
        self._stack.close()


_HOST = pytest.StashKey[_KafkaHost]()


def pytest_addoption(parser) -> None:
    parser.addoption("--real-kafka", action="store_true", help="use a broker in place of the model of Kafka")


def pytest_configure() -> None:
    # A shell's background job ignores SIGINT, and its children would too. Some tests press Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node) -> None:
    config = node.config
    if _HOST not in config.stash:
        config.stash[_HOST] = _KafkaHost()
        config.add_cleanup(config.stash[_HOST].close)
    node.workerinput["kafka_host"] = config.stash[_HOST].address


@pytest.fixture(scope="session")
def kafka(request) -> Iterator[SharedKafka]:
    if brokers := os.environ.get("TEST_KAFKA_BROKERS"):
        yield SharedKafka(brokers)
    elif address := getattr(request.config, "workerinput", {}).get("kafka_host"):
        with Client(address) as host:
            answer = host.recv()
        if isinstance(answer, Exception):
            raise answer
        yield SharedKafka(answer)
    else:
        with Cluster() as cluster:
            yield SharedKafka(cluster.brokers)


@pytest.fixture(scope="session")
def s3():
    """An `S3` server with one bucket. Use `name` as the key prefix."""
    from tests.support.s3 import S3

    with S3() as server:
        yield server


@pytest.fixture
def name(request) -> Iterator[str]:
    """A connector name that is no other test's name, nor a prefix of one."""
    name = f"t{uuid.uuid4().hex[:10]}"
    shared = request.getfixturevalue("kafka") if "kafka" in request.fixturenames else None
    yield name
    # Every topic that stays on the shared broker slows the tests that come later.
    if shared and not os.environ.get("TEST_KAFKA_BROKERS"):
        delete_topics(shared.brokers, name)
