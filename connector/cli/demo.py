"""`omnifeed demo`."""

from __future__ import annotations

import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import orjson

from ..ops.demo import MockTopics, Player, Stages, in_process_broker, unpack
from ..runtime.service import Service
from ..settings.load import load_settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.control import new_instance
from ..sinks.kafka.topics import Topics
from ..telemetry.metrics import Metrics
from .output import print_table, print_text

Record = dict[str, Any]

_BRANCH = "agent/80"
_STAGES = (1, 2, 3, 4)  # In these it is made, written, merged and deleted.
_SHOWN_PER_COMMIT = 4
_WORDS = {"c": "insert", "u": "update", "d": "delete", "r": "snapshot"}
_COUNTERS = (
    "commits_total",
    "events_total",
    "intervals_total",
    "rows_scanned_total",
    "data_reads_total",
    "transactions_total",
)


@click.command("demo")
@click.option(
    "--brokers", metavar="HOST:PORT", help="Use this Kafka cluster instead of the in-process broker."
)
@click.option("--name", help="The prefix of the topics. By default an unused one is chosen.")
@click.option("-v", "--verbose", is_flag=True, expose_value=False, help="Log more.")
def command(brokers: str | None, name: str | None) -> None:
    """Play a bundled graph commit by commit through the connector, and show the records and counters.

    Then show a branch that is made, written and merged.
    """
    if not (log := logging.getLogger("omnifeed")).isEnabledFor(logging.DEBUG):
        log.setLevel(logging.WARNING)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omnifeed-demo-")))
        name = name or (f"demo-{new_instance()[:6]}" if brokers else "demo")
        address = brokers or stack.enter_context(in_process_broker())
        connect = partial(_Connector, brokers=address, is_mock=not brokers)
        graph, steps = unpack(folder)
        player = Player(graph)
        with closing(connect(graph, name, {"start": "beginning"})) as connector:
            _show_commits(connector, player, steps)
        stages = Stages(folder)
        flags = {"start": "now", "source.branches": [_BRANCH]}
        with closing(connect(stages.graph, f"{name}-agents", flags)) as connector:
            _show_a_branch(connector, stages)
    print_text("\nNext: omnifeed run YOUR.omni --brokers localhost:9092")


class _Connector:
    """A connector, and a reader of its topics."""

    def __init__(self, graph: Path, name: str, flags: Record, *, brokers: str, is_mock: bool) -> None:
        own = {"source.uri": str(graph), "name": name, "kafka.brokers": brokers}
        flags = flags | own | {"format": "debezium", "on_halt": "exit"}
        settings = load_settings(flags=flags, defaults={"kafka.partitions": 1}, variables=not is_mock)
        kind = MockTopics if is_mock else Topics
        self.name, self.metrics = settings.connector, Metrics(settings.connector)
        self._topics = kind(Clients(settings))
        self._service = Service(settings, self.metrics, topics=kind)
        self._read: dict[str, dict[int, int]] = {}

    def publish(self) -> None:
        """Polls until one poll succeeds, which publishes all that the graph has."""
        service = self._service
        service.poll()
        while service.health.unready and not service.failure:
            time.sleep(0.01)
            service.poll()
        if service.failure:
            raise service.failure

    def new_events(self) -> list[Record]:
        events = self._new_records(lambda topic: topic.split(".")[0] in ("node", "edge", "branch"))
        return sorted(events, key=lambda event: event["source"]["seq"])

    def new_lives(self) -> list[Record]:
        return list(self._new_records(lambda topic: topic == "branches"))

    def close(self) -> None:
        self._service.close()

    def _new_records(self, is_wanted: Callable[[str], bool]) -> Iterator[Record]:
        topics, prefix = self._topics, f"{self.name}."
        names = [name for name in topics.names() if is_wanted(name.removeprefix(prefix))]
        for name, topic in topics.describe(names)().items():
            ends = topics.ends(topic)
            for messages in topics.read(name, self._read.get(name) or dict.fromkeys(ends, 0), ends):
                yield from (orjson.loads(value) for message in messages if (value := message.value()))
            self._read[name] = ends


def _show_commits(connector: _Connector, player: Player, steps: dict[int, str]) -> None:
    print_text(f"Following a small graph of people and companies into the topics {connector.name}.*")
    connector.publish()
    last: Record = {}
    for count, (version, step) in enumerate(steps.items(), 1):
        player.play(version)
        connector.publish()
        events = connector.new_events()
        _show(f"Commit {count}: {step}", events)
        last = next((event for event in events if event["op"] == "u"), last)
    print_text("\nA whole record, as read back from the broker:")
    print_text(orjson.dumps(last, option=orjson.OPT_INDENT_2).decode())
    print_text("\nCounters:")
    print_table((), _counters(connector.metrics))


def _show_a_branch(connector: _Connector, stages: Stages) -> None:
    print_text(f"\nFollowing another graph and its branch {_BRANCH} into the topics {connector.name}.*")
    connector.publish()
    for stage in _STAGES:
        stages.go_to(stage)
        connector.publish()
        lives = connector.new_lives()
        _show_lives(life for life in lives if life["event"] == "created")
        for _, commit in groupby(connector.new_events(), lambda event: event["source"]["commit_id"]):
            events = list(commit)
            source = events[0]["source"]
            if source["merged_parent_commit_id"]:
                _show("A merge brought these to main", events)
            elif source["branch"] == _BRANCH:
                _show(f"{source['actor']} wrote on {_BRANCH}, which main's topics do not show", events)
        _show_lives(life for life in lives if life["event"] != "created")


def _show_lives(lives: Iterable[Record]) -> None:
    for life in lives:
        into = f" into {life['into']}" if life["into"] else ""
        print_text(f"\nThe branch {life['branch']} was {life['event']}{into}, at commit {life['commit_id']}")


def _show(heading: str, events: list[Record]) -> None:
    print_text(f"\n{heading} ({len(events) or 'no'} change{'s' * (len(events) != 1)})")
    for event in events[:_SHOWN_PER_COMMIT]:
        before, after = event["before"], event["after"]
        id, detail = (after or before)["id"], _detail(before, after)
        print_text(f"  {_WORDS[event['op']]}  {event['source']['table']:<8} {id:<8} {detail}")
    if len(events) > _SHOWN_PER_COMMIT:
        print_text(f"  and {len(events) - _SHOWN_PER_COMMIT} more")
    sys.stdout.flush()


def _detail(before: dict[str, Any] | None, after: dict[str, Any] | None) -> str:
    if before and after:
        return ", ".join(f"{k}: {_json(before[k])} -> {_json(v)}" for k, v in after.items() if before[k] != v)
    image = after or before or {}
    return _json({key: value for key, value in image.items() if key != "id"})


def _json(value: object) -> str:
    return orjson.dumps(value).decode()


def _counters(metrics: Metrics) -> Iterator[tuple[str, int]]:
    for family in metrics.registry.collect():
        for sample in family.samples:
            if sample.value and sample.name.removeprefix("omnifeed_") in _COUNTERS:
                labels = ",".join(
                    f'{key}="{value}"' for key, value in sample.labels.items() if key != "connector"
                )
                yield f"  {sample.name}{f'{{{labels}}}' if labels else ''}", int(sample.value)
