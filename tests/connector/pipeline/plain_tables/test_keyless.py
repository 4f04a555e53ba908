"""Tables without a key, whose events must add up to their rows."""

import json
from collections import Counter
from datetime import timedelta

import lance
import lancedb
import pyarrow as pa
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from omnifeed import feed
from omnifeed.connector import subscribe
from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import open_source
from omnifeed.store.model import Cost
from tests.support.cli import Connector, omnifeed
from tests.support.kafka import admin
from tests.support.loose_tables import LooseTable, catch_up
from tests.support.memory import InMemory
from tests.support.tables import changes, summary, write
from tests.support.topics import Published

NONE = {"source.key": "none"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def counted(rows):
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def test_the_commands_that_only_read_need_no_key(path):
    table = lancedb.connect(path.parent).create_table("t", [{"text": "a", "vector": [0.5, 1.0]}] * 2)
    table.add([{"text": "b", "vector": [1.0, 1.0]}])
    table.delete("text = 'a'")
    assert summary(omnifeed("changes", path.parent).lines, "text") == "ca ca cb da da"
    records = omnifeed("changes", path, "--keys").lines
    assert all(record["value"] for record in records)
    assert [record["key"] == records[0]["key"] for record in records] == [True, True, False, True, True]
    logged = [entry["changes"]["t"] for entry in omnifeed("log", path, "--json").lines]
    assert [(ops["insert"], ops["delete"]) for ops in logged] == [(0, 2), (1, 0), (2, 0)]
    assert sorted(summary(omnifeed("diff", path, 1, 3).lines, "text").split()) == ["cb", "da", "da"]
    assert [line["data"]["text"] for line in omnifeed("export", path, "--at", 1).lines] == ["a", "a"]
    assert "has no key to find" in omnifeed("get", path, "t", "a", settings=NONE, status=2).messages
    assert "format: debezium" in omnifeed("changes", path, "--format", "upsert", status=2).messages


def test_none_is_chosen_for_each_table_and_yields_to_a_column_of_that_name(path):
    write(path, {"id": [1, 1]}, enable_stable_row_ids=True)
    write(path.with_name("u.lance"), {"none": [7]})
    records = changes(path.parent, "--keys", key={"t": "None", "u": "none"}).lines
    assert sorted(next(iter(record["key"])) for record in records) == ["_rowhash", "_rowhash", "none"]


def test_the_advice_for_one_table_of_a_folder_leaves_the_other_keys_as_they_are(path):
    write(path, {"text": ["a"]})
    write(path.with_name("u.lance"), {"id": [7]})
    advice = changes(path.parent, key=["id"], status=2).messages.split("`source.key: ")[-1].rstrip("`.")
    assert advice == '{"t": none, "*": ["id"]}'
    records = omnifeed("changes", path.parent, "--keys", "--set", f"source.key={advice}").lines
    assert [list(record["key"]) for record in records] == [["_rowhash"], ["id"]]


def test_a_name_in_the_map_of_keys_beats_a_glob_and_the_first_glob_beats_later_ones(path):
    for name in ("t", "t2", "u"):
        write(path.with_name(f"{name}.lance"), {"a": [1], "b": [1], "c": [1]})
    records = changes(path.parent, "--keys", key={"t*": ["a"], "*": ["b"], "t2": ["c"]}).lines
    assert [list(record["key"]) for record in records] == [["a"], ["c"], ["b"]]


def test_a_new_mask_warns_that_the_old_values_stay_for_ever(path, kafka, name):
    write(path, {"v": [1], "secret": ["s"]})
    connector = Connector(path, kafka.brokers, name, {"source.key": "none"})
    connector.once()
    assert "which is never compacted" in connector.once(settings={"select.mask": ["t.secret"]}).messages


def test_a_small_change_reads_only_its_rows_and_resumes_between_equal_rows(path):
    write(path, {"v": [0, 0, 0, *range(1, 5000)]}).delete("v < 2")
    source, cost = open_source(path, key="none"), Cost()
    before, after = source.snapshot(1), source.snapshot(2)
    emits = list(
        diff_tables(before.pin("t").open(), after.pin("t").open(), ScanOptions(max_rows=1), cost).emits
    )
    assert sorted(emit.before["v"][0].as_py() for emit in emits) == [0, 0, 0, 1] and cost.rows == 4
    left = [sum(map(len, feed.changes(before, after, resume=emit.continuation))) for emit in emits]
    assert left == [3, 2, 1, 0]


@pytest.mark.parametrize("others", [{}, {"n": [1, 1, 1]}])
def test_blobs_count_by_their_bytes(path, others):
    blob = pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    schema = pa.schema([blob, *((name, pa.int64()) for name in others)])
    write(path, pa.table({"blob": [b"a", b"a", b"b"], **others}, schema), data_storage_version="2.1")
    write(
        path,
        pa.table({"blob": [b"b", b"a", b"c"], **others}, schema),
        "overwrite",
        data_storage_version="2.1",
    )
    assert len(omnifeed("export", path, "--at", 1).lines) == 3
    assert sorted(summary(omnifeed("diff", path, 1, 2).lines, "blob").split()) == [
        "cbase64:Yw==",
        "dbase64:YQ==",
    ]


def test_wide_rows_that_spill_add_up(path):
    def rows(numbers):
        return {"n": numbers, "text": [f"{n:0600}" for n in numbers]}

    write(path, rows([n % 300 for n in range(900)]))
    write(path, rows([n % 400 for n in range(800)]), "overwrite")
    source = open_source(path, key="none")
    tables = [source.snapshot(version).pin("t").open() for version in (1, 2)]
    emits = diff_tables(*tables, ScanOptions(fetch="take", sort_bytes=4096, max_rows=64), Cost()).emits
    found = [row for emit in emits for row in emit.to_table().to_pylist()]
    assert Counter((row["op"], int((row["after"] or row["before"])["text"])) for row in found) == (
        {("delete", n): 1 for n in range(300)} | {("insert", n): 2 for n in range(300, 400)}
    )


def test_a_key_does_not_depend_on_hidden_values_and_a_new_mask_repeats_none(path):
    write(path, {"v": [1, 1], "secret": ["a", "b"]})
    connector = InMemory(path, NONE)
    connector.run()
    connector.run({"select.mask": ["t.secret"]})
    records = connector.published.check().data["table.t"]
    later = [record.json() for record in records[2:]]
    assert Counter((e["op"], (e["after"] or e["before"])["secret"]) for e in later) == {
        ("d", None): 2,
        ("r", "****"): 2,
    }
    by_key = Counter()
    for record in records:
        by_key[record.key] += -1 if record.json()["op"] == "d" else 1
    assert sorted(by_key.values()) == [0, 0, 2]


def test_a_delete_of_a_row_that_was_never_published_counts_for_nothing(path):
    dataset = write(path, {"v": [1, 2]})
    connector = InMemory(path, NONE | {"start": "now", "select.ops": ["insert", "delete"]})
    connector.run()
    dataset.delete("v = 1")
    write(path, {"v": [1]})
    connector.run()
    connector.run({"select.ops": ["insert", "update", "delete"]})
    assert summary(connector.published.check().events(), "v") == "d1 c1 r2"


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "omnigraph"])
def test_kafka_keeps_every_record_and_no_command_counts_a_row_twice(path, kafka, name, format):
    write(path, {"v": [1, 1, 2]}).delete("v = 2")
    settings = NONE | {
        "format": format,
        "start": "beginning",
        "kafka.topic_config": {"cleanup.policy": "compact"},
    }
    connector = Connector(path, kafka.brokers, name, settings)
    connector.once()
    resource = ConfigResource("topic", f"{name}.table.t")
    client = admin(kafka.brokers)
    config = client.describe_configs([resource])[resource].result()
    assert (config["cleanup.policy"].value, config["retention.ms"].value) == ("delete", "-1")
    write(path, {"v": [3, 1]}, "overwrite")
    connector("reset", "--to", "now", "--yes")
    connector.once()
    records = Published(connector).data["table.t"]
    assert len(records) == 6 and all(record.value for record in records)
    connector("verify")
    if format == "debezium":
        for start in ("beginning", "after:1"):
            connector("reset", "--to", start, "--yes")
            connector.once()
            assert Published(connector).check().copies("table.t") == counted([{"v": 1}, {"v": 3}])
        assert "PRIMARY KEY" not in connector("ddl", "--for", "flink").stdout


@pytest.mark.real_kafka
def test_a_topic_that_had_a_key_must_stop_compacting(path, kafka, name):
    write(path, {"id": [1]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once()
    connector.settings |= NONE
    assert "--add-config cleanup.policy=delete" in connector.once(status=3).messages
    kept = {"cleanup.policy": "delete", "retention.ms": "-1"}
    entries = [ConfigEntry(*entry, incremental_operation=AlterConfigOpType.SET) for entry in kept.items()]
    resource, client = (
        ConfigResource("topic", f"{name}.table.t", incremental_configs=entries),
        admin(kafka.brokers),
    )
    client.incremental_alter_configs([resource])[resource].result()
    connector.once()
    assert summary(Published(connector).events()) == "r1 r1 d1"
    connector("verify")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_events_add_up_to_the_table(path, seed):
    table = LooseTable(path, seed)
    chosen = [{}, {"select.mask": ["t.secret"]}, {"start": "beginning"}][seed % 3]
    on_gap = "resnapshot" if seed < 3 else "diff"
    connector = InMemory(path, NONE | chosen | {"kafka.max_transaction_events": 2, "on_gap": on_gap})
    masked = {"secret": "****"} if "select.mask" in chosen else {}
    for turn in range(12):
        catch_up(connector, table.random, str(turn))
        assert connector.published.check().copies("table.t") == counted(row | masked for row in table.rows())
        for _ in range(table.random.randrange(1, 4)):
            table.change()
        if table.random.randrange(5) == 0:
            lance.dataset(path).cleanup_old_versions(timedelta(0))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_subscriber_gets_whole_rows_that_add_up(path, seed):
    table, held, position = LooseTable(path, seed), Counter(), None
    for _ in range(10):
        with subscribe(
            path, position=position, follow=False, settings={"source": {"key": "none"}}
        ) as batches:
            for batch in batches:
                held, position = Counter() if batch.truncate else held, batch.position
                held.update(counted(batch.upserts.to_pylist()))
                held.subtract(counted(batch.deletes.to_pylist()))
                assert batch.deletes.column_names == batch.upserts.column_names
        assert held == counted(table.rows())
        for _ in range(3):
            table.change()
