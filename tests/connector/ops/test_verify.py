"""`omnifeed verify` finds what was done to the topics behind the connector's back, and mends it."""

import threading
from contextlib import nullcontext
from itertools import count

import lance
import pyarrow as pa
import pytest

from omnifeed.feed.sort import sorter
from tests.support.cli import Connector
from tests.support.graphs import Player
from tests.support.kafka import admin, producer, read_topic
from tests.support.processes import wait_until
from tests.support.topics import Published
from tests.support.writer import GraphWriter

VIEWS = {"views": {"friends": {"path": ["Knows"]}}}


def produce(brokers, topic, records):
    stranger = producer(brokers, {"partitioner": "murmur2_random"})
    for key, value in records:
        stranger.produce(topic, value, key)
    assert stranger.flush(60) == 0


def damage(connector, topic, old, new):
    """Makes a row differ, another go missing, and a third appear."""
    topic = f"{connector.name}.{topic}"
    rows = {record.key: record.value for record in read_topic(connector.brokers, topic) if record.value}
    changed = next(key for key, value in rows.items() if old in value)
    lost = next(key for key in rows if key != changed)
    extra = changed.replace(b'"id":"', b'"id":"ghost-')
    records = [(changed, rows[changed].replace(old, new)), (lost, None), (extra, rows[changed])]
    produce(connector.brokers, topic, records)


def differences(connector, *arguments, status):
    (report,) = connector("verify", "--json", *arguments, status=status).lines
    found = {t["type"]: (t["missing"], t["extra"], t["differing"]) for t in report["topics"]}
    assert not any(topic["skipped"] for topic in report["topics"])
    return {type: counts for type, counts in found.items() if any(counts)}


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "upsert", "omnigraph"])
def test_missing_extra_and_differing_rows_are_found_and_only_they_are_mended(recorded, kafka, name, format):
    graph = recorded("basics").graph
    Player(graph).play(until=3)
    connector = Connector(graph, kafka.brokers, name, VIEWS | {"format": format})
    connector.once()
    assert differences(connector, status=0) == {}
    damage(connector, "node.Person", b'"Ada"', b'"Eve"')
    damage(connector, "view.friends", b'"Ada"', b'"Eve"')
    before = Published(connector)
    wrong = {"Person": (1, 1, 1), "friends": (1, 1, 1)}
    assert differences(connector, status=1) == wrong
    assert Published(connector).topics == before.topics
    assert differences(connector, "--repair", status=0) == wrong
    assert differences(connector, status=0) == {}
    assert Published(connector).values("transaction")[-1]["event_count"] == 6


def test_it_sorts_on_disk_what_outgrows_its_memory_and_tells_its_progress(recorded, kafka, name, monkeypatch):
    connector = Connector(recorded("basics").graph, kafka.brokers, name, {"select.types": ["Person"]})
    connector.once()
    damage(connector, "node.Person", b'"name":"', b'"name":"x')
    gauges, shown, spill = [], [], sorter._spill
    monkeypatch.setattr("omnifeed.connector.resync.comparer._MEMORY", 1)
    monkeypatch.setattr(
        "omnifeed.connector.cli.verify.progress", lambda gauge: nullcontext(gauges.append(gauge))
    )
    monkeypatch.setattr(sorter, "_spill", lambda *arguments: shown.append(gauges[0]()) or spill(*arguments))
    assert differences(connector, status=1) == {"Person": (1, 1, 1)}
    assert len(shown) >= 2  # The topic, and the table.
    assert all("Person" in what and 0 <= done <= total > 0 for ((what, done, total),) in shown)


def test_a_record_of_someone_elses_is_a_difference_and_is_removed(recorded, kafka, name):
    connector = Connector(recorded("basics").graph, kafka.brokers, name)
    connector.once()
    produce(kafka.brokers, f"{name}.node.Person", [(b'{"id":"ada"}', b"\xff"), (b"\xfe", b"[1]")])
    result = connector("verify", status=1)
    assert '{"id":"ada"} is differing' in result.stdout
    assert "verify --repair" in result.stdout
    connector("verify", "--repair")
    connector("verify")
    assert read_topic(kafka.brokers, f"{name}.transaction")[-1].json()["event_count"] == 1


@pytest.mark.real_kafka
def test_a_topic_that_kafka_has_compacted_agrees(tmp_path, kafka, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    graph.commit(append={"Person": [{"id": id, "age": 1} for id in "abc"]})
    graph.commit(delete={"Person": ["c"]})
    graph.commit(upsert={"Person": [{"id": id, "age": 2} for id in "ab"]})
    eager = {"min.compaction.lag.ms": 0, "max.compaction.lag.ms": 100, "min.cleanable.dirty.ratio": 0}
    settings = {"start": "beginning", "kafka.partitions": 1, "kafka.topic_config": eager}
    connector = Connector(graph.path, kafka.brokers, name, settings)
    connector.once()
    numbers = count()

    def compacted():
        # Only a later write closes the segment, and only closed segments are compacted.
        graph.commit(upsert={"Person": [{"id": "z", "age": next(numbers)}]})
        connector.once()
        records = read_topic(kafka.brokers, f"{name}.node.Person")
        return [r.value and r.json()["op"] for r in records if b"z" not in r.key] == [None, "u", "u"]

    wait_until(compacted, "compaction", 120, step=0.5)
    assert differences(connector, status=0) == {}


def test_masks_hashes_exclusions_and_omissions_are_no_differences(recorded, kafka, name):
    select = {"mask": ["Person.name"], "hash": ["Person.city"], "exclude_properties": ["Person.age"]}
    settings = VIEWS | {"select": select | {"hash_key": "a long key"}}
    connector = Connector(recorded("basics").graph, kafka.brokers, name, settings)
    connector.once()
    assert differences(connector, status=0) == {}
    connector.settings.pop("select")
    assert "select.hash_key" in connector("verify", status=2).messages
    blobs = Connector(recorded("blobs").graph, kafka.brokers, f"{name}b", {"on_oversized": "omit"})
    blobs.once("--start", "beginning")
    assert any(event["source"].get("omitted") for event in Published(blobs).events())
    assert differences(blobs, status=0) == {}


def test_rows_from_before_a_schema_change_are_read_through_the_schema_records(recorded, kafka, name):
    schema = recorded("schema")
    player = Player(schema.graph)
    connector = Connector(schema.graph, kafka.brokers, name, {"on_schema_change": "announce"})
    for version in (2, None):
        player.play(until=version)
        connector.once()
    assert Published(connector).state() != schema.state()
    assert differences(connector, status=0) == {}


def test_it_compares_at_the_checkpoint_and_not_at_the_head(recorded, kafka, name):
    basics = recorded("basics")
    player, connector = Player(basics.graph), Connector(basics.graph, kafka.brokers, name)
    player.play(until=4)
    connector.once()
    player.play()
    (report,) = connector("verify", "--json").lines
    assert report["commit_id"] == basics.steps()[2]["commit"]["graph_commit_id"]


def test_a_partial_topic_may_lack_rows_and_says_so(recorded, kafka, name):
    connector = Connector(recorded("basics").graph, kafka.brokers, name, {"start": "now"})
    connector.once()
    assert "partial" in connector("verify").stdout
    produce(kafka.brokers, f"{name}.node.Person", [(b'{"id":"ghost"}', b"{}")])
    assert "`omnifeed resnapshot Person`" in connector("verify", "--repair", status=1).stdout


def test_a_topic_that_was_not_compared_is_no_success(recorded, kafka, name, monkeypatch):
    monkeypatch.setattr("omnifeed.connector.ops.verify._QUIET_SECONDS", 0)
    connector = Connector(recorded("blobs").graph, kafka.brokers, name)
    connector.once(settings={"kafka.topic_config": {"max.message.bytes": 600}}, status=3)  # In mid-snapshot.
    result = connector("verify", "--json", status=4)
    assert result.lines[0]["ok"] is False
    assert "was not compared: a snapshot is unfinished" in result.messages


@pytest.mark.real_kafka
def test_a_deleted_topic_and_a_cleaned_up_version_are_named_with_the_way_on(recorded, kafka, name):
    cleanup, client = recorded("cleanup"), admin(kafka.brokers)
    connector = Connector(cleanup.folder / "early.omni", kafka.brokers, name)
    connector.once()
    client.delete_topics([f"{name}.node.Person"])[f"{name}.node.Person"].result()
    wait_until(lambda: f"{name}.node.Person" not in client.list_topics(timeout=30).topics, "the deletion")
    assert "node.Person was deleted or repartitioned" in connector("verify", "--repair", status=1).stdout
    connector.source = cleanup.graph
    assert "on_gap: resnapshot" in connector("verify", status=3).messages


def test_without_the_connectors_key_it_refuses_and_does_not_mend_a_sound_topic(tmp_path, kafka, name):
    table = lance.write_dataset(pa.table({"id": [7, 8]}), tmp_path / "t.lance", enable_stable_row_ids=True)
    connector = Connector(table.uri, kafka.brokers, name)
    connector.once(settings={"source.key": ["id"]})
    assert "keyed by id" in connector("verify", "--repair", status=2).messages
    connector("verify", settings={"source.key": ["id"]})


@pytest.mark.real_kafka
def test_it_verifies_and_repairs_beside_a_running_connector_without_fencing_it(tmp_path, kafka, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"name": pa.string()}, "Busy": {"n": pa.int64()}})
    graph.commit(append={"Person": [{"id": "a", "name": "Ada"}, {"id": "b", "name": "Bo"}]})
    connector, stop = Connector(graph.path, kafka.brokers, name), threading.Event()

    def write():
        for n in count():
            graph.commit(upsert={"Busy": [{"id": f"k{n % 5}", "n": n}]}, delete={"Busy": [f"k{(n + 2) % 5}"]})
            if stop.wait(0.05):
                return

    writer = threading.Thread(target=write)
    with connector.start(tmp_path) as running:
        running.wait_until(lambda: running.metric("snapshot_rows_published") == 2, "the snapshot")
        writer.start()
        try:
            running.wait_until(lambda: running.metric("commits_total") > 5, "some commits")
            assert differences(connector, status=0) == {}
            damage(connector, "node.Person", b'"Ada"', b'"Eve"')
            assert differences(connector, "--repair", status=0) == {"Person": (1, 1, 1)}
            assert differences(connector, status=0) == {}
        finally:
            stop.set()
            writer.join()
        assert (running.metric("transactions_total", outcome="fenced"), running.metric("standby")) == (0, 0)


def test_without_a_checkpoint_it_says_so(recorded, kafka, name):
    assert (
        "no checkpoint"
        in Connector(recorded("basics").graph, kafka.brokers, name)("verify", status=3).messages
    )
