"""A folder that is given no settings: each table's key is chosen once, and a table that halts does so alone."""

import logging
import shutil

import lance
import lancedb
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.store import UsageError
from tests.support.cli import Connector
from tests.support.memory import InMemory, catch_up
from tests.support.tables import summary, write
from tests.support.topics import Published


@pytest.fixture
def db(tmp_path):
    (tmp_path / "db").mkdir()
    return tmp_path / "db"


def key_of(published, table):
    return list(published.topics[f"table.{table}"][-1].key_json())


@pytest.mark.parametrize(
    ("columns", "key", "said"),
    [
        ({"id": [1, 2]}, "id", "is `id`, which is unique"),
        ({"ID": ["a", "b"]}, "ID", "is `ID`, which is unique"),
        ({"id": [1, 2, 1]}, "_rowhash", "`id` is repeated in 1 of its rows"),
        ({"id": [1, None]}, "_rowhash", "`id` is null or too long in 1 of"),
        ({"id": [1.0, float("nan")]}, "_rowhash", "`id` is null or too long in 1 of"),
        ({"id": [[1], [2]]}, "_rowhash", "no column `id` that can be one"),
        ({"title": ["a", "b"]}, "_rowhash", "no column `id` that can be one"),
    ],
)
def test_id_is_taken_only_if_it_identifies_the_rows(db, caplog, columns, key, said):
    rows = write(db / "t.lance", columns, max_rows_per_file=2).count_rows()
    memory = InMemory(db)
    with caplog.at_level(logging.INFO, "omnifeed"):
        memory.run()
        memory.run()
    assert key_of(memory.published.check(), "t") == [key]
    assert len(memory.published.events()) == rows
    assert caplog.text.count(said) == 1


@pytest.mark.parametrize("source", ["", "t.lance"])
def test_a_table_stays_without_a_key_when_its_ids_become_unique(db, source):
    table = write(db / "t.lance", {"id": [1, 1], "v": ["a", "b"]})
    memory = InMemory(db / source)
    memory.run()
    table.delete("v = 'b'")
    memory.run()
    assert summary(memory.published.events()) == "r1 r1 d1"
    assert key_of(memory.published, "t") == ["_rowhash"]


def test_a_held_table_keeps_its_key_when_an_id_is_repeated(db):
    write(db / "a.lance", {"id": [1]})
    write(db / "b.lance", {"id": [1]})
    memory = InMemory(db)
    memory.run()
    write(db / "a.lance", {"id": [2, 2]})
    write(db / "b.lance", {"id": [3]})
    list(memory.steps(hold_partitions=True))
    assert memory.pipeline.state.held["a"].error.reason == "bad_key"
    assert summary(memory.published.events("table.b")) == "r1 c3"
    memory.run({"on_duplicate_key": "keep_one"})
    assert summary(memory.published.events("table.a")) == "r1 c2"


@pytest.mark.parametrize(
    "rules",
    [
        {"select.mask": ["t.*"]},
        {"select.mask": ["T.ID"]},
        {"select.exclude_properties": ["*.id"]},
        {"select.hash": ["t.id"], "select.hash_key": "k" * 32},
        {"select.properties": ["t.v"]},
    ],
)
def test_an_id_that_the_rules_hide_is_not_made_the_key(db, rules):
    write(db / "t.lance", {"id": ["ada@example.org"], "v": [1]})
    memory = InMemory(db, rules)
    memory.run()
    assert key_of(memory.published, "t") == ["_rowhash"]
    assert "ada@" not in repr(memory.topics)


def test_a_table_that_returns_after_a_drop_gets_a_key_of_its_own(db):
    write(db / "other.lance", {"id": [1]})
    write(db / "t.lance", {"title": ["a"]})
    memory = InMemory(db, {"on_gap": "diff"})
    memory.run()
    shutil.rmtree(db / "t.lance")
    memory.run()
    write(db / "t.lance", {"id": [5]})
    catch_up(memory.pipeline)
    assert key_of(memory.published, "t") == ["id"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_key_that_is_declared_later_replaces_the_choice(db, restart):
    schema = pa.schema([pa.field("name", pa.string(), False), ("v", pa.int64())])
    table = lancedb.connect(db).create_table("t", schema=schema)
    table.add([{"name": "a", "v": 1}])
    memory = InMemory(db)
    memory.run()
    table.set_unenforced_primary_key("name")
    table.update("name = 'a'", {"v": 2})
    memory.run() if restart else catch_up(memory.pipeline)
    assert memory.published.replay("table.t") == {"a": {"name": "a", "v": 2}}


def test_a_subscriber_takes_a_unique_id_and_keeps_it(db):
    write(db / "t.lance", {"id": [1], "v": ["a"]})
    (batch,) = subscribe(db, follow=False)
    lance.dataset(db / "t.lance").delete("id = 1")
    (batch,) = subscribe(db, position=batch.position, follow=False)
    assert batch.deletes.to_pylist() == [{"id": 1}]
    write(db / "t.lance", {"id": [2, 2], "v": ["a", "b"]})
    with pytest.raises(UsageError, match="declares no primary key"):
        list(subscribe(db, follow=False))


def test_a_table_that_cannot_be_read_at_the_start_is_held_alone(db):
    write(db / "a.lance", {"id": [1]})
    write(db / "b.lance", {"id": [2]})
    (manifest,) = (db / "a.lance/_versions").glob("*.manifest")
    manifest.write_bytes(b"damaged")
    memory = InMemory(db)
    list(memory.steps(hold_partitions=True))
    assert list(memory.pipeline.state.held) == ["a"]
    assert summary(memory.published.events()) == "r2"


def test_every_command_uses_the_keys_that_run_chose(db, kafka, name):
    chunks = write(db / "chunks.lance", {"id": [1, 1], "v": ["a", "b"]})
    write(db / "docs.lance", {"id": [1]})
    connector = Connector(db, kafka.brokers, name, {"kafka.partitions": 1})
    connector.once()
    chunks.delete("v = 'b'")
    connector.once()
    for command in (["check"], ["verify"], ["reset", "--to", "snapshot", "--yes"]):
        assert "source.key" not in connector(*command).messages
    published = Published(connector)
    assert (key_of(published, "chunks"), key_of(published, "docs")) == (["_rowhash"], ["id"])


def test_once_publishes_the_other_tables_unless_exit_is_written_out(db, kafka, name):
    write(db / "a.lance", {"id": [1, 1]})
    write(db / "b.lance", {"id": [2]})
    connector = Connector(db, kafka.brokers, name, {"source.key": ["id"], "kafka.partitions": 1})
    connector.once(settings={"on_halt": "exit"}, status=3)
    assert Published(connector).events() == []
    assert "more than one row" in connector.once(status=3).messages
    assert summary(Published(connector).events()) == "r2"


@pytest.mark.slow
@pytest.mark.real_kafka
def test_the_workers_of_a_snapshot_use_the_chosen_key(db, kafka, name):
    write(db / "t.lance", {"id": range(900)}, max_rows_per_file=300)
    sharded = {"snapshot.shards": 2, "workers": 2, "kafka.max_transaction_events": 100}
    connector = Connector(db, kafka.brokers, name, sharded)
    connector.once()
    published = Published(connector)
    assert published.topics["shards"]
    assert sorted(published.replay("table.t")) == list(range(900))
