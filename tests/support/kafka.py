"""Real Apache Kafka on loopback, and a way to read back everything that it holds.

The clients that are made here also reach the model of Kafka in tests/simulation/kafka, given its address.

Most tests want the shared `kafka` fixture. A test that harms or reconfigures a broker starts its own:

    with Cluster(nodes=3, properties={"message.max.bytes": 2000}) as cluster:
        cluster.kill(2); cluster.start(2); cluster.pause(1); cluster.resume(1)    # nodes count from 1
        records = read_topic(cluster.brokers, "crm.node.Person")

`brokers` is always plain, direct and all-powerful. Further listeners are named, and their own settings
(`listener.name.secure.…`, `ssl.…`, `sasl.…`) go in `properties`:

    Cluster(listeners={"SECURE": "SASL_SSL"}, scram_users={"feed": "secret"}, authorizer=True)

To put a proxy between clients and a broker, give it a listener and advertise the proxy's port there:

    cluster = Cluster(listeners={"PROXIED": "PLAINTEXT"})
    cluster.advertise(1, "PROXIED", proxy_port)     # the proxy forwards to cluster.port(1, "PROXIED")
    with cluster:
        connect(cluster.bootstrap("PROXIED"))
"""

import json
import logging
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from tests.support.processes import Server, free_port
from tests.support.tools import java, maven_jars

VERSION = "4.3.2"

_JVM_OPTIONS = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Xms192m",
    "-Xmx768m",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
]
_PROPERTIES = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    # Little to set up, and little to hold per partition.
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "log.index.size.max.bytes": 65536,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "num.network.threads": 2,
    "num.io.threads": 4,
    "background.threads": 2,
    # Quick to notice what a test has done to it.
    "group.initial.rebalance.delay.ms": 0,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}
_AUTHORIZER = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
}

# librdkafka would print each refused connection, and tests cause those on purpose.
_QUIET = {"logger": logging.getLogger("tests.kafka"), "log_level": 0}
# A new client waits half of this before it connects.
_QUICK = {"reconnect.backoff.ms": 20}


def classpath() -> str:
    jars = maven_jars(f"org.apache.kafka:kafka_2.13:{VERSION}", "org.slf4j:slf4j-simple:1.7.36")
    return os.pathsep.join(map(str, jars))


class Cluster:
    """Nodes that are both broker and controller. Three nodes replicate every topic and survive losing one."""

    def __init__(
        self,
        nodes: int = 1,
        properties: Mapping[str, object] | None = None,
        *,
        listeners: Mapping[str, str] | None = None,
        scram_users: Mapping[str, str] | None = None,
        authorizer: bool = False,
        plugins: Path | None = None,
    ):
        self._plugins = [str(plugins)] if plugins else []  # A folder of classes that `properties` name.
        self.nodes = list(range(1, nodes + 1))
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self._ports = {(node, name): free_port() for node in self.nodes for name in self._protocols}
        self._advertised = dict(self._ports)
        self._overrides = {**(_AUTHORIZER if authorizer else {}), **(properties or {})}
        self._scram_users = dict(scram_users or {})
        self._servers: dict[int, Server] = {}

    def __enter__(self) -> "Cluster":
        self._java = [str(java()), *_JVM_OPTIONS, "-cp", os.pathsep.join([classpath(), *self._plugins])]
        self._folder = Path(tempfile.mkdtemp(prefix="kafka-"))
        try:
            cluster_id = "A" + uuid.uuid4().hex[:20] + "A"
            for node in self.nodes:
                self._format(node, cluster_id)
            self.start(*self.nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_) -> None:
        for node in list(self._servers):
            self.kill(node)
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def brokers(self) -> str:
        return self.bootstrap("PLAINTEXT")

    def bootstrap(self, listener: str) -> str:
        """Where clients of a listener connect."""
        return ",".join(f"127.0.0.1:{self._advertised[node, listener]}" for node in self.nodes)

    def port(self, node: int = 1, listener: str = "PLAINTEXT") -> int:
        """Where the node really listens. Known before the cluster starts."""
        return self._ports[node, listener]

    def advertise(self, node: int, listener: str, port: int) -> None:
        """Send this listener's clients to another loopback port, from the node's next start."""
        self._advertised[node, listener] = port

    def start(self, *nodes: int, wait: bool = True) -> None:
        """Start nodes with the data that they had (default: node 1), and wait until they serve."""
        nodes = nodes or (1,)
        for node in nodes:
            assert node not in self._servers, f"node {node} is running"
            command = [*self._java, "kafka.Kafka", self._write_properties(node)]
            self._servers[node] = Server(command, self._folder / f"{node}.log")
        if wait:
            for node in nodes:
                self.wait_ready(node)

    def wait_ready(self, node: int = 1) -> None:
        server = self._servers[node]
        server.wait_until(lambda: "Kafka Server started" in server.output(), f"node {node} started", 240)

    def kill(self, node: int = 1) -> None:
        """SIGKILL."""
        self._servers.pop(node).kill()

    def pause(self, node: int = 1) -> None:
        """SIGSTOP: connections stay open and nothing answers."""
        self._servers[node].pause()

    def resume(self, node: int = 1) -> None:
        self._servers[node].resume()

    def log(self, node: int = 1) -> str:
        """The node's warnings and errors, over all its starts."""
        return (self._folder / f"{node}.log").read_text(errors="replace")

    def _format(self, node: int, cluster_id: str) -> None:
        command = [*self._java, "kafka.tools.StorageTool", "format", "-t", cluster_id]
        command += ["-c", self._write_properties(node)]
        for user, password in self._scram_users.items():
            for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
                command += ["--add-scram", f"{mechanism}=[name={user},password={password}]"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"Kafka refused to format node {node}:\n{result.stdout}{result.stderr}")

    def _write_properties(self, node: int) -> str:
        def addresses(ports: Mapping[tuple[int, str], int]) -> str:
            return ",".join(f"{name}://127.0.0.1:{ports[node, name]}" for name in self._protocols)

        replicas = min(3, len(self.nodes))
        majority = replicas // 2 + 1
        voters = (f"{each}@127.0.0.1:{self.port(each, 'CONTROLLER')}" for each in self.nodes)
        properties = {
            **_PROPERTIES,
            "node.id": node,
            "log.dirs": self._folder / str(node),
            "controller.quorum.voters": ",".join(voters),
            "listeners": addresses(self._ports),
            "advertised.listeners": addresses(self._advertised),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "default.replication.factor": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": majority,
            "min.insync.replicas": majority,
            **self._overrides,
        }
        path = self._folder / f"{node}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        return str(path)


@dataclass(frozen=True, slots=True)
class Record:
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes]
    timestamp_ms: int

    def json(self) -> Any:
        """The value, parsed. None for a tombstone."""
        return None if self.value is None else json.loads(self.value)

    def key_json(self) -> Any:
        return None if self.key is None else json.loads(self.key)


def admin(brokers: str) -> AdminClient:
    """Keep it in a variable while its futures are pending: they fail once it is collected."""
    return AdminClient({"bootstrap.servers": brokers, **_QUIET, **_QUICK})


def producer(brokers: str, config: Mapping[str, Any] | None = None) -> Producer:
    """Unlike a `Producer` that a test makes itself, it reaches the model of Kafka too."""
    return Producer({"bootstrap.servers": brokers, **_QUIET, **_QUICK, **(config or {})})


def consumer(brokers: str, config: Mapping[str, Any] | None = None) -> Consumer:
    """A `read_committed` consumer for `assign`, which reports the end of each partition."""
    defaults = {
        "group.id": "never-joined",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "isolation.level": "read_committed",
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 10,
        "fetch.error.backoff.ms": 50,
    }
    return Consumer({"bootstrap.servers": brokers, **defaults, **_QUIET, **_QUICK, **(config or {})})


def delete_topics(brokers: str, prefix: str) -> None:
    client = admin(brokers)
    names = [name for name in client.list_topics(timeout=30).topics if name.startswith(prefix)]
    wait(client.delete_topics(names).values() if names else ())


def read_topic(brokers: str, topic: str, *, timeout: float = 90, wait_open: bool = True) -> list[Record]:
    """As `read_topics`, for one topic. Raises KeyError if there is no such topic."""
    return _read(brokers, lambda name: name == topic, timeout, wait_open)[topic]


def read_topics(
    brokers: str, prefix: str, *, timeout: float = 90, wait_open: bool = True
) -> dict[str, list[Record]]:
    """All that a read_committed consumer sees in the topics whose names start with `prefix`.

    Records are ordered by partition, then offset. A transaction that is open at the call is waited
    for. With `wait_open=False` reading stops in front of it instead, which suits a producer that was
    killed, but may miss a transaction that was committed a moment ago.
    """
    return _read(brokers, lambda name: name.startswith(prefix), timeout, wait_open)


def _read(brokers: str, wanted, timeout: float, wait_open: bool) -> dict[str, list[Record]]:
    deadline = time.monotonic() + timeout
    isolation = IsolationLevel.READ_UNCOMMITTED if wait_open else IsolationLevel.READ_COMMITTED
    ends = _end_offsets(brokers, wanted, isolation, deadline)
    records: dict[str, list[Record]] = {topic: [] for topic, _ in sorted(ends)}
    unread = {place: end for place, end in ends.items() if end > 0}
    if not unread:
        return records
    reader = consumer(brokers)
    try:
        # librdkafka waits half a second if it has to look up an offset before it knows the partition's leader.
        reader.assign([TopicPartition(*place, 0) for place in unread])
        while unread:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Did not reach these ends; is a transaction open? {unread}")
            for message in reader.consume(10_000, 0.01):
                place, error = (message.topic(), message.partition()), message.error()
                if error is None:
                    body = message.key(), message.value(), dict(message.headers() or ())
                    records[place[0]].append(Record(*place, message.offset(), *body, message.timestamp()[1]))
                elif error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                # This "end" is the last stable offset, which an open transaction holds back.
                elif place in unread and message.offset() >= unread[place]:
                    del unread[place]
    finally:
        reader.close()
    for each in records.values():
        each.sort(key=lambda record: (record.partition, record.offset))
    return records


def _end_offsets(brokers: str, wanted, isolation, deadline: float) -> dict[tuple[str, int], int]:
    client = admin(brokers)
    while True:
        try:
            topics = client.list_topics(timeout=10).topics.values()
            query = {
                TopicPartition(topic.topic, partition): OffsetSpec.latest()
                for topic in topics
                if wanted(topic.topic)
                for partition in topic.partitions
            }
            if not query:
                return {}
            answers = client.list_offsets(query, isolation_level=isolation, request_timeout=10)
            return {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}
        except KafkaException:
            # A partition that is new, or whose broker has just restarted, has no leader yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
