"""What the pipeline relies on, for every sink."""

import json
import threading
from contextlib import closing

import pyarrow as pa
import pytest

from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.sink import KafkaSink
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.sinks.stdout import StdoutSink
from omnifeed.connector.sinks.subscriber import SubscriberSink
from omnifeed.connector.telemetry.metrics import Metrics
from tests.support.cli import Samples
from tests.support.kafka import read_topic
from tests.support.memory import catch_up
from tests.support.writer import GraphWriter


class Rig:
    def __init__(self, graph, name, brokers, capture):
        self.graph, self._brokers, self._capture, self._printed = graph, brokers, capture, b""
        flags = {"source.uri": str(graph.path), "name": name, "start": "beginning", "kafka.brokers": brokers}
        self.settings = load_settings(flags=flags | {"kafka.max_transaction_events": 2}, variables=False)
        self.metrics = Metrics(name)

    def open(self):
        if not self._brokers:
            return closing(StdoutSink(self.settings, self.metrics))
        return closing(KafkaSink(Topics(Clients(self.settings)), self.metrics))

    def pipeline(self, sink):
        return Pipeline(self.settings, self.settings.open_source(), sink.committed, sink, self.metrics)

    def delivered(self):
        """The `seq` and the id of every event that a consumer can see."""
        if self._brokers:
            values = [record.value for record in read_topic(self._brokers, f"{self.settings.name}.node.Doc")]
        else:
            self._printed += self._capture.readouterr().out
            values = self._printed.splitlines()
        events = [json.loads(value) for value in values if value]
        return sorted((event["source"]["seq"], (event["after"] or event["before"])["id"]) for event in events)


class SubscriberRig(Rig):
    def open(self):
        self._sink, self._ids = SubscriberSink(self.settings, self.metrics), []
        return closing(self._sink)

    def delivered(self):
        """A batch has no `seq`, but its position has that of its last event."""
        while delivery := self._sink.take():
            ids = delivery.rows.keys["id"].to_pylist()
            self._ids += enumerate(ids, delivery.position.checkpoint.seq - len(ids) + 1)
        return self._ids


EXPECTED = list(enumerate("abcdeab", 1))


@pytest.fixture(params=["stdout", "subscriber", pytest.param("kafka", marks=pytest.mark.servers)])
def rig(request, tmp_path, name, capsysbinary):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": {"n": pa.int32()}})
    graph.commit(append={"Doc": [{"id": id, "n": 1} for id in "abcde"]})
    graph.commit(upsert={"Doc": [{"id": "a", "n": 2}]}, delete={"Doc": ["b"]})
    return (SubscriberRig if request.param == "subscriber" else Rig)(
        graph,
        name,
        request.getfixturevalue("kafka").brokers if request.param == "kafka" else None,
        capsysbinary,
    )


def test_after_a_flush_every_event_is_delivered_and_counted(rig):
    with rig.open() as sink:
        catch_up(rig.pipeline(sink))
        assert rig.delivered() == EXPECTED
        assert (sink.committed.seq, sink.committed.unfinished) == (7, False)
    samples = Samples(rig.metrics.text().decode())
    assert (samples("events_total"), samples("commits_total")) == (7, 2)


def test_wherever_the_pipeline_stops_the_checkpoint_matches_what_was_delivered(rig):
    with rig.open() as sink:
        for tasks in range(1, 9):
            left = iter(range(tasks))
            catch_up(rig.pipeline(sink), lambda: next(left, None) is None)  # noqa: B023
            assert rig.delivered() == EXPECTED[: sink.committed.seq]
        catch_up(rig.pipeline(sink))
        assert rig.delivered() == EXPECTED


def test_no_thread_outlives_it(rig):
    before = set(threading.enumerate())
    with rig.open() as sink:
        left = iter(range(3))
        catch_up(rig.pipeline(sink), lambda: next(left, None) is None)
    assert set(threading.enumerate()) <= before
