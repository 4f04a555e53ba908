"""`omnifeed demo`."""

from __future__ import annotations

import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import orjson

from ..ops.demo import MockTopics, Player, in_process_broker, unpack
from ..runtime.service import Service
from ..settings.load import load_settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.control import new_instance
from ..sinks.kafka.topics import Topics
from ..telemetry.metrics import Metrics
from .output import print_table, print_text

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
    """Play a bundled graph commit by commit through the connector, and show the records and counters."""
    if not (log := logging.getLogger("omnifeed")).isEnabledFor(logging.DEBUG):
        log.setLevel(logging.WARNING)
    with ExitStack() as stack:
        graph, steps = unpack(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omnifeed-demo-"))))
        player, kind = Player(graph), Topics if brokers else MockTopics
        flags = {
            "source.uri": str(graph),
            "name": name or (f"demo-{new_instance()[:6]}" if brokers else "demo"),
            "kafka.brokers": brokers or stack.enter_context(in_process_broker()),
            "format": "debezium",
            "start": "beginning",
            "on_halt": "exit",
        }
        settings = load_settings(flags=flags, defaults={"kafka.partitions": 1}, variables=bool(brokers))
        topics, metrics = kind(Clients(settings)), Metrics(settings.connector)
        service = Service(settings, metrics, topics=kind)
        stack.callback(service.close)
        print_text(f"Following a small graph of people and companies into the topics {settings.connector}.*")
        _publish(service)
        read: dict[str, dict[int, int]] = {}
        last: dict[str, Any] = {}
        for count, (version, step) in enumerate(steps.items(), 1):
            player.play(version)
            _publish(service)
            events = sorted(_new_events(topics, read), key=lambda event: event["source"]["seq"])
            _show(count, step, events)
            last = next((event for event in events if event["op"] == "u"), last)
        print_text("\nA whole record, as read back from the broker:")
        print_text(orjson.dumps(last, option=orjson.OPT_INDENT_2).decode())
        print_text("\nCounters:")
        print_table((), _counters(metrics))
        print_text("\nNext: omnifeed run YOUR.omni --brokers localhost:9092")


def _publish(service: Service) -> None:
    """Polls until one poll succeeds, which publishes all that the graph has."""
    service.poll()
    while service.health.unready and not service.failure:
        time.sleep(0.01)
        service.poll()
    if service.failure:
        raise service.failure


def _new_events(topics: Topics, read: dict[str, dict[int, int]]) -> Iterator[dict[str, Any]]:
    names = [name for name in topics.names() if name.count(".") == 2]
    for name, topic in topics.describe(names)().items():
        ends = topics.ends(topic)
        for messages in topics.read(name, read.get(name) or dict.fromkeys(ends, 0), ends):
            yield from (orjson.loads(value) for message in messages if (value := message.value()))
        read[name] = ends


def _show(number: int, step: str, events: list[dict[str, Any]]) -> None:
    print_text(f"\nCommit {number}: {step} ({len(events) or 'no'} change{'s' * (len(events) != 1)})")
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
