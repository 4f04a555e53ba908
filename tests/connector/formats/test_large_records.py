"""Records that Kafka would refuse, and type names that it would."""

import base64
import hashlib
import json
import os

import lance
import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from omnifeed.connector.catalog.topic_names import topic_name
from omnifeed.store import Kind
from tests.support.cli import Connector, Samples, omnifeed
from tests.support.kafka import admin
from tests.support.processes import wait_until
from tests.support.topics import Published
from tests.support.writer import GraphWriter

SMALL_TOPICS = {"kafka.topic_config": {"max.message.bytes": 20_000}}


def noise(size):
    """Text that compression cannot shrink below half."""
    return os.urandom(size // 2).hex()


def set_limit(brokers, topic, size):
    client = admin(brokers)
    entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
    for future in client.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[entry])]
    ).values():
        future.result()

    def applied():
        (future,) = client.describe_configs([ConfigResource("topic", topic)]).values()
        return future.result()["max.message.bytes"].value == str(size)

    wait_until(applied, "the topic's new limit")


@pytest.fixture
def docs(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": dict.fromkeys(("body", "notes", "title"), pa.string())})
    graph.commit(append={"Doc": [{"id": "a", "title": "A"}]})
    return graph


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        (SMALL_TOPICS, "max.message.bytes of the topic"),
        ({"kafka.client": {"message.max.bytes": 20_000}}, "message.max.bytes in kafka.client"),
    ],
)
def test_stop_names_the_record_and_whose_limit_it_is(docs, kafka, name, settings, limit):
    docs.commit(append={"Doc": [{"id": "b", "body": noise(60_000)}, {"id": "c"}]})
    connector = Connector(docs.path, kafka.brokers, name, settings)
    message = connector.once(status=3).messages
    assert all(part in message for part in ("Doc 'b' is 60,", limit, "allows 20,000"))
    assert set(Published(connector).replay("node.Doc")) == {"a"}
    connector.once(settings={"select.exclude_properties": ["Doc.body"]})
    assert Published(connector).check().replay("node.Doc") == {
        id: {"id": id, "notes": None, "title": title} for id, title in (("a", "A"), ("b", None), ("c", None))
    }


@pytest.mark.real_kafka
def test_a_limit_lowered_under_a_running_connector_holds_it_until_it_is_raised(docs, kafka, name, tmp_path):
    connector, topic = Connector(docs.path, kafka.brokers, name, {"on_halt": "hold"}), f"{name}.node.Doc"
    with connector.start(tmp_path) as running:
        running.wait_until(lambda: running.metric("transactions_total") >= 2, "the snapshot")
        set_limit(kafka.brokers, topic, 20_000)
        docs.commit(append={"Doc": [{"id": "b", "body": noise(100_000)}]})
        running.wait_until(lambda: running.metric("halted", reason="oversized"), "the halt")
        assert (running.get("/healthz")[0], running.get("/readyz")[0]) == (200, 503)
        status = running.wait_until(
            lambda: (found := connector("status", "--json").lines[0])["reason"] and found, "the reason"
        )
        assert (status["state"], status["reason"], status["commits_behind"]) == ("halted", "oversized", 1)
        assert all(part in status["message"] for part in ("Doc 'b' is 100,", topic, "allows 20,000"))
        assert "it has halted" in connector("status", "--wait", status=3).messages
        set_limit(kafka.brokers, topic, 1_000_000)
        running.wait_ready()
        assert running.metric("halted") == 0
    assert [event["after"]["id"] for event in Published(connector).check().events()] == ["a", "b"]


@pytest.mark.real_kafka
def test_omit_nulls_the_largest_until_it_fits_and_get_fetches_them(docs, kafka, name, tmp_path):
    row = {"id": "b", "body": noise(60_000), "notes": noise(15_000), "title": "B"}
    docs.commit(append={"Doc": [row]})
    docs.commit(upsert={"Doc": [row | {"title": "Bee"}]})
    settings = {"start": "beginning", "on_oversized": "omit", **SMALL_TOPICS}
    connector = Connector(docs.path, kafka.brokers, name, settings)
    connector.once("--stats", tmp_path / "stats")
    small, insert, update = Published(connector).check().events()
    assert "omitted" not in small["source"]
    assert (insert["source"]["omitted"], insert["after"]) == (["body"], row | {"body": None})
    assert update["source"]["omitted"] == ["body", "notes"]
    assert update["before"] == row | {"body": None, "notes": None}
    assert update["after"] == row | {"body": None, "title": "Bee"}
    assert Samples((tmp_path / "stats").read_text())("values_omitted_total", type="Doc") == 3
    assert omnifeed("get", docs.path, "Doc", "b", "--at", insert["source"]["commit_id"]).lines == [row]
    connector("verify")


@pytest.mark.parametrize("format", ["upsert", "omnigraph", "debezium-schema"])
def test_every_format_names_what_it_omits(docs, kafka, name, format):
    docs.commit(upsert={"Doc": [{"id": "a", "body": noise(60_000)}]})
    connector = Connector(
        docs.path, kafka.brokers, name, {"format": format, "on_oversized": "omit", **SMALL_TOPICS}
    )
    connector.once()
    (record,) = Published(connector).data["node.Doc"]
    named = {
        "upsert": lambda: json.loads(record.headers["omnifeed.omitted"]),
        "omnigraph": lambda: record.json()["omitted"],
        "debezium-schema": lambda: record.json()["payload"]["source"]["omitted"],
    }
    assert named[format]() == ["body"]


@pytest.mark.real_kafka
def test_a_repair_omits_a_tables_column_that_is_named_as_an_edges_end(tmp_path, kafka, name):
    lance.write_dataset(pa.table({"n": [1], "src": [noise(60_000)]}), tmp_path / "t.lance")
    settings = {"source.key": ["n"], "on_oversized": "omit", "kafka.partitions": 1, **SMALL_TOPICS}
    connector = Connector(tmp_path / "t.lance", kafka.brokers, name, settings)
    connector.once()
    stranger = Producer({"bootstrap.servers": kafka.brokers})
    stranger.produce(f"{name}.table.t", None, b'{"n":1}')
    assert stranger.flush(30) == 0
    del stranger
    connector("verify", "--repair")
    repair = Published(connector).data["table.t"][-1].json()
    assert (repair["after"], repair["source"]["omitted"]) == ({"n": 1, "src": None}, ["src"])


def test_a_key_too_large_stops_even_under_omit(docs, kafka, name):
    docs.commit(append={"Doc": [{"id": noise(30_000)}]})
    connector = Connector(docs.path, kafka.brokers, name, {"on_oversized": "omit", **SMALL_TOPICS})
    message = connector.once(status=3).messages
    assert "Raise that limit." in message
    assert len(message) < 1000


def test_blob_references_keep_the_bytes_out_and_get_fetches_them(recorded, kafka, name):
    blobs = recorded("blobs")
    connector = Connector(blobs.graph, kafka.brokers, name, {"start": "beginning"})
    assert "blobs: reference" in connector.once(status=3).messages
    connector.once(settings={"blobs": "reference"})
    published = Published(connector).check()
    assert not any(b"base64:" in (r.value or b"") for records in published.data.values() for r in records)
    sizes = set()
    for event, change in zip(published.events(), blobs.changes(), strict=True):
        text = change.get("after", {"properties": {}})["properties"].get("body")
        data = text and base64.b64decode(text.removeprefix("base64:"))
        if text and len(data) not in sizes:
            sizes.add(len(data))
            assert event["after"]["body"] == f"sha256:{hashlib.sha256(data).hexdigest()};size={len(data)}"
            at = ["--at", event["source"]["commit_id"], "--blob", "body", "--set", "blobs=reference"]
            assert omnifeed("get", blobs.graph, "Doc", change["id"], *at).raw == data
    assert min(sizes) == 0
    assert max(sizes) > 4_000_000


@pytest.mark.real_kafka
def test_names_that_would_collide_or_be_illegal_get_distinct_topics(tmp_path, kafka, name):
    names = ["a_b", "a.b", "A_B", "Größe", "Gr__e", "x" * 300, "x" * 301]
    graph = GraphWriter(tmp_path / "g.omni", {type: {} for type in names})
    graph.commit(append={type: [{"id": type}] for type in names})
    connector = Connector(graph.path, kafka.brokers, name, {"kafka.partitions": 1})
    connector.once()
    published = Published(connector).check()
    assert published.state() == {("node", type): {type: {"id": type}} for type in names}
    assert len(published.data) == len(names)


def test_a_dropped_types_topic_is_taken_only_under_its_exact_name():
    left = ["crm.node.a_b"]
    assert topic_name("crm.{kind}.{type}", Kind.NODE, "a_b", "7", [], left) == "crm.node.a_b"
    assert topic_name("crm.{kind}.{type}", Kind.NODE, "a.b", "7", [], left).startswith("crm.node.a.b-")
