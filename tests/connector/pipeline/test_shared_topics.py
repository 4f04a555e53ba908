"""Streams that share a topic: each has its own keys, and nothing that is done for one touches another."""

from collections import Counter
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.formats.corrections import Correction, Corrections
from omnifeed.connector.incremental.deletes import NewKeys
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.feed import Op
from tests.connector.catalog.test_topic_template import delete_topics
from tests.connector.ops.test_pause import ByHand
from tests.connector.ops.test_verify import differences, produce
from tests.support import tenants
from tests.support.cli import Connector
from tests.support.graphs import Player
from tests.support.kafka import read_topic, read_topics
from tests.support.memory import InMemory
from tests.support.processes import wait_until
from tests.support.registry import StandInRegistry, reader
from tests.support.tables import merge, write
from tests.support.topics import Published

SHARED = {"kafka.topic": "{name}.all"}
KEYED = SHARED | {"source.key": ["id"]}


def held(connector):
    """{`_type`: {id: last after image}}, by a plain replay."""
    rows = {}
    for record in read_topic(connector.brokers, f"{connector.name}.all"):
        key = record.key_json()
        assert next(iter(key)) == "_type"
        rows[key["_type"], key["id"]] = record.value and record.json()["after"]
    by_type = {}
    for (type, id), row in rows.items():
        if row:
            by_type.setdefault(type, {})[id] = row
    return by_type


def as_published(connector, state):
    """A recording's state, under the `_type` that the schema records give each type."""
    schemas = Published(connector).values("schema")
    types = {(s["kind"], s["type"]["name"]): s["key_prefix"]["_type"] for s in schemas}
    return {types[type]: rows for type, rows in state.items()}


def folder_of(path, **tables):
    for name, rows in tables.items():
        write(path / f"{name}.lance", rows)
    return path


@pytest.mark.real_kafka
@pytest.mark.parametrize("graph", ["basics", "cookbook-vc-os"])
def test_a_whole_graph_goes_to_one_topic_which_verify_reads_once(recorded, kafka, name, graph, monkeypatch):
    recording = recorded(graph)
    connector = Connector(recording.graph, kafka.brokers, name, SHARED)
    connector("check")
    connector.once()
    assert Published(connector).check().data.keys() == {"all"}
    assert held(connector) == {f"{kind}.{type}": rows for (kind, type), rows in recording.state().items()}
    reads, replay = Counter(), Topics.replay
    monkeypatch.setattr(Topics, "replay", lambda *args: reads.update([args[1]]) or replay(*args))
    monkeypatch.setattr("omnifeed.connector.resync.shares._MEMORY", 1)
    assert differences(connector, status=0) == {}
    assert reads[f"{name}.all"] == 1


def test_renamed_and_dropped_types_leave_no_keys_behind(recorded, kafka, name):
    recording = recorded("schema")
    connector = Connector(recording.graph, kafka.brokers, name, SHARED)
    player = Player(recording.graph)
    connector.once()
    player.play()
    connector.once()
    schemas = Published(connector).check().values("schema")
    assert any(s["renamed_from"] for s in schemas) and any(s["change"] == "dropped" for s in schemas)
    rows = held(connector)
    expected = as_published(connector, recording.state())
    assert {type: rows[type].keys() for type in rows} == {type: expected[type].keys() for type in expected}
    assert differences(connector, status=0) == {}

    delete_topics(kafka.brokers, f"{name}.checkpoint")
    connector("reset", "--to", "snapshot", "--yes")
    assert held(connector).keys() == rows.keys()
    assert differences(connector, status=0) == {}


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "upsert", "omnigraph"])
def test_each_difference_is_found_once_and_in_its_own_stream(tmp_path, kafka, name, format):
    folder = folder_of(
        tmp_path, **{table: {"id": ["1", "2"], "v": ["Ada", "Bo"]} for table in ("a", "ab", "b")}
    )
    connector = Connector(folder, kafka.brokers, name, KEYED | {"format": format})
    connector.once()
    rows = {record.key: record.value for record in read_topic(kafka.brokers, f"{name}.all")}
    first, second = sorted(key for key in rows if b'"table.ab"' in key)
    nobodys = first.replace(b"table.ab", b"table.later")
    records = [
        (first, rows[first].replace(b"Ada", b"Eve")),
        (second, None),
        (first.replace(b'"1"', b'"3"'), rows[first]),
        (b"junk", b"junk"),
        (nobodys, rows[first]),
    ]
    produce(kafka.brokers, f"{name}.all", records)
    assert f"{name}.all (ab)" in connector("verify", status=1).stdout
    assert differences(connector, "--repair", status=0) == {"a": (0, 1, 0), "ab": (1, 1, 1)}
    assert differences(connector, status=0) == {}
    last = {record.key: record.value for record in read_topic(kafka.brokers, f"{name}.all")}
    assert {key for key, value in last.items() if value} == {*rows, nobodys}


def test_an_edge_is_in_the_partition_of_its_node(recorded, kafka, name):
    settings = SHARED | {"kafka.partitions": 16, "kafka.partition_by": {"Knows": ["src"]}}
    connector = Connector(recorded("basics").graph, kafka.brokers, name, settings)
    connector.once()
    keys = [(record.key_json(), record.partition) for record in read_topic(kafka.brokers, f"{name}.all")]
    people = {key["id"]: partition for key, partition in keys if key["_type"] == "node.Person"}
    edges = [(key["src"], partition) for key, partition in keys if key["_type"] == "edge.Knows"]
    assert edges and all(people[src] == partition for src, partition in edges)
    assert differences(connector, status=0) == {}


def test_a_new_table_is_not_compared_with_the_records_of_the_others(tmp_path, kafka, name):
    connector = Connector(
        folder_of(tmp_path, a={"id": [1]}), kafka.brokers, name, KEYED | {"start": "beginning"}
    )
    connector.once()
    merge(write(tmp_path / "b.lance", {"id": [1], "v": [1]}).uri, {"id": [1], "v": [2]})
    connector.once()
    events = Published(connector).check(interleaved=True).events()
    assert [event["op"] for event in events if event["source"]["table"] == "b"][-1] == "u"
    assert not any(event["source"].get("reason") for event in events)


def test_a_dead_letter_excuses_only_its_own_table(tmp_path, kafka, name):
    rows = {"id": [1, None], "v": ["x", "y"]}
    settings = KEYED | {"on_bad_row": "dead_letter"}
    connector = Connector(folder_of(tmp_path, a=rows), kafka.brokers, name, settings)
    connector.once()
    write(tmp_path / "b.lance", {"id": [1], "v": ["x"]})
    connector.once()
    write(tmp_path / "b.lance", pa.table(rows).slice(1))
    connector("reset", "--to", "now", "--yes")
    connector("resnapshot", "a")
    (report,) = connector("verify", "--json", status=None).lines
    assert {topic["type"]: topic["dead_lettered"] for topic in report["topics"]} == {"a": 1, "b": 0}


def test_a_resnapshot_of_one_type_excuses_no_gap_of_another(tmp_path, kafka, name):
    connector = Connector(folder_of(tmp_path, a={"id": [1]}, b={"id": [1]}), kafka.brokers, name, KEYED)
    connector.once()
    for id in (2, 3):
        table = write(tmp_path / "b.lance", {"id": [id]})
    table.cleanup_old_versions(timedelta(0), delete_unverified=True)
    connector("resnapshot", "a", status=None)
    connector.once(status=3)
    assert held(connector)["table.b"].keys() == {1}


def test_the_share_of_a_topic_takes_the_place_of_a_version_that_is_gone(tmp_path, kafka, name):
    rows = {"id": [1, 2], "v": [1, 2]}
    connector = Connector(folder_of(tmp_path, a=rows, b=rows), kafka.brokers, name, KEYED)
    connector.once()
    merge(tmp_path / "b.lance", {"id": [2], "v": [3]})
    lance.dataset(tmp_path / "b.lance").cleanup_old_versions(timedelta(0), delete_unverified=True)
    connector.once()
    (event,) = Published(connector).check(interleaved=True).events()[4:]
    assert (event["source"]["table"], event["before"]["v"], event["after"]["v"]) == ("b", 2, 3)


def test_an_incremental_snapshot_deletes_no_row_that_came_meanwhile(tmp_path):
    memory = InMemory(folder_of(tmp_path, a={"id": [1, 2]}, b={"id": [1]}), KEYED)
    memory.run()
    stream = memory.committed.streams["a"]
    new_keys = NewKeys(stream, memory.encoder.format)
    new_keys.add([SimpleNamespace(keys=pa.table({"id": [2]}), has_after=[True])])
    published = [record.key for record in memory.topics["crm.all"] if b"table.a" in record.key]
    deletes = Corrections([Correction(key, Op.DELETE, None) for key in published], [], stream.key)
    assert [delete.key for delete in new_keys.applied_to(deletes).events] == published[:1]


def test_a_table_that_is_left_out_does_not_hold_up_the_refill(tmp_path, kafka, name):
    connector = Connector(folder_of(tmp_path, a={"id": [1]}, b={"id": [1]}), kafka.brokers, name, KEYED)
    connector.once()
    connector.settings["select.exclude_types"] = ["b"]
    connector.once()
    delete_topics(kafka.brokers, f"{name}.all")
    connector("resnapshot", f"{name}.all")
    assert held(connector).keys() == {"table.a"}
    del connector.settings["select.exclude_types"]
    connector.once()
    assert held(connector).keys() == {"table.a", "table.b"}


def test_avro_is_refused_before_any_topic_is_made(recorded, kafka, name):
    settings = SHARED | {"format": "upsert-avro", "schema_registry": {"url": "http://127.0.0.1:1"}}
    connector = Connector(recorded("basics").graph, kafka.brokers, name, settings)
    assert "Add {type} to kafka.topic" in connector.once(status=2).messages
    assert not read_topics(kafka.brokers, f"{name}.")


def test_tables_without_a_key_share_only_with_one_another(tmp_path, kafka, name):
    folder = folder_of(tmp_path, a={"id": [1, 1]}, b={"id": [1]})
    mixed = Connector(folder, kafka.brokers, f"{name}m", SHARED | {"source.key": {"a": "none", "b": "id"}})
    assert "a has no key" in mixed.once(status=3).messages
    mixed.once(settings={"select.exclude_types": ["a"]})
    assert held(mixed).keys() == {"table.b"}

    keyless = Connector(folder, kafka.brokers, name, SHARED | {"source.key": "none"})
    keyless.once()
    keyless("resnapshot")
    types = [record.key_json()["_type"] for record in read_topic(kafka.brokers, f"{name}.all")]
    assert sorted(types) == ["table.a", "table.a", "table.b"]
    assert differences(keyless, status=0) == {}


def test_a_key_column_called_type_is_refused(tmp_path, kafka, name):
    connector = Connector(folder_of(tmp_path, a={"id": [1], "_type": ["x"]}), kafka.brokers, name, KEYED)
    connector.once()
    assert "has a column _type" in connector.once(settings={"source.key": ["_type"]}, status=3).messages


def test_ddl_is_refused(tmp_path, kafka, name):
    connector = Connector(folder_of(tmp_path, a={"id": [1]}), kafka.brokers, name, KEYED)
    assert "add {type} to kafka.topic" in connector("ddl", "--for", "flink", status=2).messages
    connector("ddl", "--for", "flink", settings={"kafka.topic": "{name}.all.{type}"})


def keys_by_topic(connector):
    """The keys that each data topic holds, as tuples of their names and values."""
    found = {}
    for topic, records in Published(connector).data.items():
        last = {tuple(record.key_json().items()): record.value for record in records}
        found[topic] = {key for key, value in last.items() if value}
    return found


@pytest.mark.parametrize(
    ("template", "topics"),
    [
        ("{name}.all", {"all": [("_source", "_type", "id")] * 3}),
        ("{name}.{source}", {"acme": [("_type", "id")] * 2, "bolt": [("_type", "id")]}),
        ("{name}.{kind}.{type}", {"node.Person": [("_source", "id")] * 3}),
    ],
)
def test_sources_with_the_same_ids_stay_apart(tmp_path, kafka, name, template, topics):
    tenants.graph(tmp_path, "acme", ["ada", "bo"])
    connector = Connector(tmp_path / "*", kafka.brokers, name, {"kafka.topic": template})
    connector.once()
    bolt = tenants.graph(tmp_path, "bolt", ["ada", "cy"])
    connector.once()
    bolt.commit(delete={"Person": ["ada"]})
    connector.once()
    keys = keys_by_topic(connector)
    assert {topic: [tuple(dict(key)) for key in keys[topic]] for topic in keys} == topics
    assert differences(connector, status=0) == {}
    connector("resnapshot")
    assert keys_by_topic(connector) == keys
    delete_topics(kafka.brokers, f"{name}.checkpoint")
    bolt.commit(delete={"Person": ["cy"]})
    connector("reset", "--to", "snapshot", "--yes")
    left = [dict(key)["id"] for each in keys_by_topic(connector).values() for key in each]
    assert sorted(left) == ["ada", "bo"]
    assert differences(connector, status=0) == {}


@pytest.mark.parametrize("on_gap", ["stop", "resnapshot"])
@pytest.mark.parametrize("template", ["{name}.all", "{name}.{kind}.{type}"])
def test_a_source_goes_and_returns_while_the_connector_runs(tmp_path, kafka, name, template, on_gap):
    root = tmp_path / "tenants"
    for source in ("acme", "bolt"):
        tenants.graph(root, source, ["ada"])
        tenants.folder(root, f"{source}-db", [1, 2])
    connector = Connector(root / "*", kafka.brokers, name, {"kafka.topic": template, "on_gap": on_gap})

    def keys():
        running.poll()
        return {
            (dict(key)["_source"], dict(key)["id"])
            for each in keys_by_topic(connector).values()
            for key in each
        }

    staying = {("acme", "ada"), ("acme-db", 1), ("acme-db", 2)}
    leaving = {("bolt", "ada"), ("bolt-db", 1), ("bolt-db", 2)}
    with closing(ByHand(connector)) as running:
        assert keys() == staying | leaving
        for entry in ("bolt.omni", "bolt-db"):
            (root / entry).rename(tmp_path / entry)
        assert keys() == (staying | leaving if on_gap == "stop" else staying)
        lance.dataset(tmp_path / "bolt-db/users.lance").delete("id = 1")
        for entry in ("bolt.omni", "bolt-db"):
            (tmp_path / entry).rename(root / entry)
        wait_until(lambda: keys() == staying | leaving - {("bolt-db", 1)}, "it went on")
        wait_until(lambda: keys() and not running.metric("halted"), "nothing was held")
    assert differences(connector, status=0) == {}


def test_sources_of_one_table_each_share_a_topic_in_avro(tmp_path, kafka, name):
    folder_of(tmp_path, acme={"id": [1, 2]}, bolt={"id": [1, 3]})
    with StandInRegistry() as registry, reader(registry.url) as decode:
        settings = KEYED | {"format": "upsert-avro", "schema_registry": {"url": registry.url}}
        connector = Connector(tmp_path / "*.lance", kafka.brokers, name, settings)
        connector.once()
        connector("resnapshot")
        assert differences(connector, status=0) == {}
        write(tmp_path / "core.lance", {"id": ["text"]})
        assert "other key columns" in connector.once(status=3).messages
        records = read_topic(kafka.brokers, f"{name}.all")
        assert all(record.value for record in records)
        keys = {tuple(decode(record.key).values()) for record in records}
        assert keys == {("acme", 1), ("acme", 2), ("bolt", 1), ("bolt", 3)}
