"""`status` tells a connector that was killed or is stuck from one that is idle."""

import json
import time
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer

from omnifeed.connector.runtime import vitals
from tests.faults.kafka_proxy import INIT_PRODUCER, Request
from tests.support.cli import omnifeed
from tests.support.kafka import read_topic


def status(rig, *arguments, **more):
    direct = rig.settings | {"kafka.brokers": rig.cluster.brokers}
    return omnifeed("status", *arguments, settings=direct, **more)


def state(rig):
    (found,) = status(rig, "--json").lines
    return found["state"], found["activity"]


@pytest.fixture
def impatient(monkeypatch):
    def shorten():
        for module in ("runtime.vitals", "cli.status"):
            monkeypatch.setattr(f"omnifeed.connector.{module}.ANSWER_SECONDS", 0.2)

    return shorten


def test_an_idle_connector_writes_nothing_and_one_that_was_killed_is_unresponsive(rig, impatient):
    rig.at_rest()
    rig.wait(lambda: state(rig) == ("running", "idle"), "it was idle")
    written = len(read_topic(rig.cluster.brokers, rig.topic("control")))
    time.sleep(1.2)  # Longer than `takeover_after`.
    later = read_topic(rig.cluster.brokers, rig.topic("control"))[written:]
    assert {record.key for record in later} <= {b"owner"} and len(later) <= 1  # After a slow poll.
    rig.kill()
    impatient()
    assert state(rig) == ("unresponsive", None)
    assert "It was killed, is frozen" in status(rig, "--wait").stdout  # All is published.
    rig.source.write()
    rig.source.finish()
    assert "since it is unresponsive" in status(rig, "--wait", status=4).messages

    released = next(
        r for r in read_topic(rig.cluster.brokers, rig.topic("control")) if r.key == b"owner"
    ).json()
    del released["answers_probes"]
    producer = Producer({"bootstrap.servers": rig.cluster.brokers})
    producer.produce(rig.topic("control"), json.dumps(released), b"owner")
    assert producer.flush(60) == 0
    assert state(rig) == ("running", "unknown, since its release answers no probe")


def test_a_connector_that_keeps_failing_is_stuck(rig):
    trap = rig.proxy.trap(lambda request: request.api == INIT_PRODUCER, Request.hang_up, once=False)
    rig.start(sabotage="impatient")
    rig.wait(lambda: "omnifeed keeps trying" in rig.connector.output(), "it failed")
    rig.wait(lambda: state(rig) == ("stuck", "retrying"), "it was stuck")
    assert "Kafka is unreachable" in status(rig, "--wait", "--timeout", 0, status=4).messages
    rig.proxy.disarm(trap)
    rig.at_rest()
    assert state(rig)[0] == "running"


def test_a_poll_is_stuck_only_while_it_gets_nothing_done(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(vitals, "clock", SimpleNamespace(monotonic=lambda: clock.now))
    watchdog = vitals.Watchdog(60)

    def trouble(now, progress):
        clock.now = now
        watchdog.note(progress)
        return watchdog.pulse(busy=True, outage=None, outage_seconds=0).trouble

    assert not (trouble(0, 1) or trouble(290, 1) or trouble(1000, 2))
    assert "nothing for 310 s" in trouble(1310, 2)
    assert not trouble(1311, 3)
