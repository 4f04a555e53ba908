"""One connector under test, with its graph, the proxies round it, and what a fault needs to strike it."""

import json
import signal
from collections import Counter
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from random import Random

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from tests.faults.checker import judge
from tests.faults.kafka_proxy import FETCH, KafkaProxy
from tests.faults.nursery import Forked, Installed
from tests.faults.sources import LiveGraph
from tests.support.checkpoints import Checkpoints
from tests.support.cli import flags
from tests.support.kafka import _QUIET, admin, read_topics
from tests.support.processes import free_port, wait_until
from tests.support.topics import OWN

TRANSACTION_SECONDS = 2
TRANSACTION_EVENTS = 20
PATIENCE = 180


class Rig(ExitStack):
    """`cluster` is a `Cluster` if faults may harm it. With `s3` the connector reads the graph from there.

    While `program` is set, the commands are that installed `omnifeed`'s, and not this checkout's.
    """

    program = sabotage = None

    def __init__(self, nursery, cluster, name, folder, seed, *, s3=None, source=None):
        super().__init__()
        self.cluster, self.name, self.folder, self.s3, self.source = cluster, name, folder, s3, source
        self.random, self._seed, self._nursery = Random(f"faults {seed}"), seed, nursery
        self.struck = Counter()
        self.connector, self.children = None, []
        self.erased, self.retired, self.excused = {}, set(), set()
        self._tail, self._checkpoints = None, Checkpoints()

    def __enter__(self):
        self.proxy = self.enter_context(KafkaProxy(self.cluster.brokers))
        self.admin = admin(self.cluster.brokers)
        self.source = self.source or self.make_source()
        self.callback(self.source.close)
        self.callback(self.forget_checkpoint)
        self.callback(lambda: [child.kill() for child in self.children])
        self.settings = {
            "name": self.name,
            "source.uri": str(self.source.path),
            "poll_interval": "50ms",
            "takeover_after": "1s",
            "kafka.brokers": self.proxy.brokers,
            "kafka.partitions": 2,
            "kafka.max_transaction_events": TRANSACTION_EVENTS,
            # Without compression, traps can tell from a request what is being published.
            "kafka.client": {
                "transaction.timeout.ms": TRANSACTION_SECONDS * 1000,
                "compression.type": "none",
            },
        }
        if self.s3:
            self.storage = self.enter_context(self.s3.proxy())
            options = self.storage.reader.storage_options | {"timeout": "2s"}
            self.settings |= {"source.uri": self.upload(), "source.storage_options": options}
            self.settings["poll_interval"] = "100ms"
        return self

    def make_source(self):
        return LiveGraph(self.folder / "graph.omni", self._seed, self.upload)

    def upload(self):
        return self.s3 and self.s3.upload(self.folder / "graph.omni", f"{self.name}/graph.omni")

    def topic(self, suffix):
        return f"{self.name}.{suffix}"

    def fork(self, *arguments, settings=None, sabotage=None):
        port = free_port()
        chosen = self.settings | {"metrics.listen": f"127.0.0.1:{port}"} | (settings or {})
        log = self.folder / f"{len(self.children):03}-{arguments[0]}.log"
        arguments = [*arguments, *flags(chosen)]
        self.children.append(
            Installed([self.program, *arguments], log, None, port)
            if self.program
            else Forked(self._nursery, arguments, log, port, sabotage or self.sabotage)
        )
        return self.children[-1]

    def fork_subscriber(self, **arguments):
        """They are those of `subscriber.follow`."""
        log = self.folder / f"{len(self.children):03}-subscriber.log"
        self.children.append(Forked(self._nursery, ["subscriber", json.dumps(arguments)], log))
        return self.children[-1]

    def start(self, **how):
        """Starts the connector unless it is running."""
        self.connector = self.connector or self.fork("run", **how)
        return self.connector

    def kill(self):
        if self.connector:
            assert self.connector.process.poll() in (None, -signal.SIGKILL), self.connector.output()
            self.connector.kill()
        self.connector = None

    def wait(self, condition, what):
        """Fails if the connector ends meanwhile."""
        connector = self.start()

        def holds():
            alive = connector.process.poll() in (None, -signal.SIGKILL)
            value = condition()
            assert value or alive, f"It ended before {what}:\n{connector.output()[-3000:]}"
            return value

        try:
            return wait_until(holds, what, PATIENCE, 0.025)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{connector.output()[-3000:]}") from None

    def caught_up(self):
        checkpoint = self.source.idle and self.checkpoint()
        if not checkpoint or checkpoint["open"]:
            return False
        line, streams = checkpoint["lines"][""], checkpoint["streams"].values()
        views = {stream["name"] for stream in streams if stream["kind"] == "view" and stream["selected"]}
        return (
            (line["commit"]["id"], line["recheck"]) == (self.source.head, False)
            and all(stream["phase"] == "live" for stream in streams)
            and views == set(self.settings.get("views", ()))
        )

    def catch_up(self):
        self.wait(self.caught_up, "it caught up")

    def at_rest(self):
        """Caught up, and done with starting."""
        self.catch_up()
        self.wait(lambda: self.connector.get("/readyz") == (200, "ok\n"), "it was ready")

    def strike(self, when, act, *, cause=None, over=None):
        """Arms a trap, calls `cause` (default: a commit), and waits. False if the work was `over` first."""
        trap = self.proxy.trap(when, act)
        self.start()
        (cause or self.source.write)()
        over = over or self.caught_up
        self.wait(lambda: trap.sprung.is_set() or over(), "the trap was sprung")
        return not self.proxy.disarm(trap) and trap.sprung.wait(PATIENCE)

    def nth(self, most, *apis):
        """Chooses one of the next `most` requests to these APIs, or to any but Fetch."""
        left = self.random.randrange(most)

        def when(request):
            nonlocal left
            if request.api in apis or (not apis and request.api != FETCH):
                left -= 1
            return left < 0

        return when

    def halts(self, *words):
        """The connector must exit for an operator, and name the cause."""
        connector, self.connector = self.start(), None
        status, output = connector.wait(PATIENCE), connector.output()
        assert status == 3, f"exit status {status}:\n{output}"
        message = json.loads(output.splitlines()[-1])["message"]
        assert all(word in message for word in words), message
        assert "Internal error in omnifeed" not in message, message

    def reset(self):
        """What the halt's message tells the operator to do."""
        self.source.finish()
        self.excused.add("reset")
        command = self.fork("reset", "--to", "snapshot", "--yes")
        assert command.wait(PATIENCE) == 0, command.output()

    def checkpoint(self):
        """The last one that a `read_committed` consumer has seen."""
        if self._tail is None:
            if self.topic("checkpoint") not in self.admin.list_topics(timeout=PATIENCE).topics:
                return None
            client = {"bootstrap.servers": self.cluster.brokers, "group.id": "never-joined", **_QUIET}
            quick = {"fetch.error.backoff.ms": 20, "fetch.wait.max.ms": 500, "reconnect.backoff.max.ms": 500}
            self._tail = Consumer(client | quick | {"enable.auto.commit": False, "socket.timeout.ms": 5000})
            self._tail.assign([TopicPartition(self.topic("checkpoint"), 0, OFFSET_BEGINNING)])
        for message in self._tail.consume(1000, 0):
            if not message.error() and (message.value() or b'{"format_version"').startswith(
                b'{"format_version"'
            ):
                with suppress(ValueError, KeyError):  # A fault wrote it.
                    self._checkpoints.add(message.key(), message.value())
        return self._checkpoints.all[-1] if self._checkpoints.all else None

    def forget_checkpoint(self):
        if self._tail:
            with closing(self._tail):
                self._tail, self._checkpoints = None, Checkpoints()

    def read(self, timeout=PATIENCE):
        """{topic: committed records}, with the topics that a fault has deleted."""
        found = read_topics(self.cluster.brokers, self.topic(""), timeout=timeout)
        return {topic.removeprefix(self.topic("")): records for topic, records in found.items()} | self.erased

    def judge(self):
        """Lets the connector finish, and returns the number of events."""
        self.catch_up()
        topics = self.read()
        return judge(
            {topic: records for topic, records in topics.items() if topic not in OWN},
            [record.json() for record in topics["transaction"]],
            self.source.history,
            self.source.head,
            retired={*self.retired, *self.erased},
            excused=self.excused,
        )

    def inflict(self, fault):
        """Tries until the fault has struck: a trap can miss, when the work ends before its moment."""
        for _ in range(20):
            with (self.folder / "faults.log").open("a") as log:
                print(datetime.now(UTC).isoformat(), fault.__name__, file=log)
            if (times := fault(self)) is not False:
                self.struck[fault.__name__] += 1 if times is None else times
                return
        raise AssertionError(f"{fault.__name__} never struck")
