"""`snapshot.order: storage`, and the progress of a snapshot."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector.telemetry.metrics import Metrics, Tally
from omnifeed.feed import Op
from omnifeed.feed.diff.tables import table_rows
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import Halt, open_source
from omnifeed.store.model import Cost, Kind, Type
from tests.support import standin_graphs
from tests.support.cli import Connector, Samples
from tests.support.memory import InMemory
from tests.support.standin import StandIn
from tests.support.tables import write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

STORAGE, KEY = {"snapshot.order": "storage"}, {"snapshot.order": "key"}
SMALL_STEPS = {"kafka.max_transaction_events": 7}


def shuffled(path, ids, seed=0):
    """Several fragments, with some rows deleted. Returns the live rows as they are stored."""
    ids = random.Random(seed).sample(ids, len(ids))
    dataset = write(path, {"id": ids, "n": range(len(ids))}, max_rows_per_file=11)
    dataset.delete("n % 5 = 3 OR (n >= 11 AND n < 22)")
    return dataset.to_table().to_pylist()


def connector_for(path, settings=None):
    return InMemory(path, {"source.key": ["id"], **SMALL_STEPS, **STORAGE, **(settings or {})})


def afters(connector):
    return [event["after"] for event in connector.published.check().events()]


def one_step_at_a_time(connector):
    """A new process for each step."""
    while connector.run(steps=1):
        pass


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_rows_come_once_as_stored_whenever_it_restarts(tmp_path, seed):
    rows = shuffled(tmp_path / "t.lance", range(40 + 9 * seed), seed)
    one_step_at_a_time(connector := connector_for(tmp_path / "t.lance"))
    assert afters(connector) == rows
    marks = [event["source"]["snapshot"] for event in connector.published.events()]
    assert marks.index("last") == len(rows) - 1


def test_the_types_of_a_graph_come_one_after_the_other(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}, "Pet": {"age": pa.int64()}})
    ids = [f"p{n}" for n in random.Random(0).sample(range(20), 20)]
    graph.commit(append={name: [{"id": id, "age": 1} for id in ids] for name in ("Person", "Pet")})
    one_step_at_a_time(connector := InMemory(graph.path, SMALL_STEPS | STORAGE))
    assert [row["id"] for row in afters(connector)] == ids + ids


@pytest.mark.parametrize(("first", "then"), [(STORAGE, KEY), (KEY, STORAGE)])
def test_a_snapshot_ends_in_the_order_in_which_it_began(tmp_path, first, then):
    rows, connector = shuffled(tmp_path / "t.lance", range(50)), connector_for(tmp_path / "t.lance")
    for _ in connector.steps(first):
        if len(connector.topics.get("crm.table.t", ())) > 10:
            break
    assert len(connector.topics["crm.table.t"]) < len(rows)
    connector.run(then)
    assert afters(connector) == (rows if first is STORAGE else sorted(rows, key=lambda row: row["id"]))


def test_a_move_to_the_server_starts_the_table_again_and_loses_no_row(recorded):
    basics = recorded("basics")
    stayed, moved = (InMemory(basics.graph, {"kafka.max_transaction_events": 1, **STORAGE}) for _ in range(2))
    stayed.run()
    for step in moved.steps():
        if any(stream.resume_key for stream in step.checkpoint.streams.values()):
            break
    with StandIn(standin_graphs.recorded(basics)) as server:
        moved.run({"source.uri": server.url})
    assert len(afters(moved)) == len(afters(stayed)) + 1
    assert moved.published.state() == stayed.published.state()


@pytest.mark.parametrize("policy", ["stop", "unchecked"])
def test_a_repeated_key_halts_before_any_row_is_published(tmp_path, policy):
    write(tmp_path / "t.lance", {"id": [*range(40), 3]}, max_rows_per_file=11)
    connector = connector_for(tmp_path / "t.lance", {"on_duplicate_key": policy})
    with pytest.raises(Halt, match="more than one row with the key 3"):
        connector.run()
    assert not connector.published.events()


def test_keep_one_publishes_the_row_that_key_order_would(tmp_path):
    rows = shuffled(tmp_path / "t.lance", [n % 23 for n in range(70)])
    one_step_at_a_time(connector := connector_for(tmp_path / "t.lance", {"on_duplicate_key": "keep_one"}))
    newest = {row["id"]: row for row in rows}
    assert afters(connector) == [row for row in rows if newest[row["id"]] is row]


def test_a_null_key_halts_before_any_row_or_becomes_one_dead_letter(tmp_path):
    rows = shuffled(tmp_path / "t.lance", [None if n % 3 == 0 else n % 40 for n in range(60)])
    connector = connector_for(tmp_path / "t.lance", {"on_duplicate_key": "keep_one"})
    with pytest.raises(Halt, match="key is null"):
        connector.run()
    assert not connector.published.events()
    connector.settings["on_bad_row"] = "dead_letter"
    one_step_at_a_time(connector)
    newest = {row["id"]: row for row in rows if row["id"] is not None}
    assert afters(connector) == [row for row in rows if newest.get(row["id"]) is row]
    assert connector.published.events()[-1]["source"]["snapshot"] == "last"
    letters = connector.topics["crm.dead-letter"]
    assert len(letters) == sum(row["id"] is None for row in rows) > 7


def test_a_table_without_a_key_has_the_same_records_in_either_order(tmp_path):
    rows = {"text": [f"t{n % 9}" for n in range(30)], "secret": [f"s{n % 2}" for n in range(30)]}
    write(path := tmp_path / "t.lance", rows, max_rows_per_file=11)
    records = []
    for order in (STORAGE, KEY):
        settings = {"source.key": "none", "select.mask": ["t.secret"], **order}
        one_step_at_a_time(connector := connector_for(path, settings))
        records.append([(r.key, json.dumps(r.json()["after"])) for r in connector.topics["crm.table.t"]])
    assert [json.loads(row)["text"] for _, row in records[0]] == rows["text"]
    assert Counter(records[0]) == Counter(records[1])


def test_blobs_and_hidden_columns_are_as_in_key_order(tmp_path):
    blob = pa.field("photo", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    schema = pa.schema([blob, ("id", pa.int64()), ("secret", pa.string())])
    rows = pa.table([[b"%d" % n for n in range(20)], range(20, 0, -1), ["s"] * 20], schema=schema)
    write(tmp_path / "t.lance", rows, data_storage_version="2.1")
    found = []
    for order in (STORAGE, KEY):
        settings = {"select.exclude_properties": ["t.secret"], **order}
        one_step_at_a_time(connector := connector_for(tmp_path / "t.lance", settings))
        found.append(json.dumps(afters(connector)[:: 1 if order is KEY else -1]))
    assert found[0] == found[1] and "secret" not in found[0]


def test_the_first_rows_need_only_the_keys_and_a_restart_reads_no_finished_row(tmp_path):
    count, values = 20_000, np.random.default_rng(0)
    rows = {"id": values.permutation(count), "payload": [values.bytes(1000) for _ in range(count)]}
    write(tmp_path / "t.lance", rows, max_rows_per_file=3000)

    def read(after, cost):
        source = open_source(tmp_path / "t.lance", key=["id"])
        options = ScanOptions(snapshot_order="storage", after_key=after, max_rows=1000)
        return table_rows(source.snapshot(source.head()).pin("t").open(), options, cost)

    emits = read(None, cost := Cost())
    published = len(next(emits))
    assert cost.rows <= 6000 and cost.bytes < 0.5 * count * 1000
    while published < 16_000:
        published += len(emit := next(emits))
    cost = Cost()
    rest = pa.concat_tables(each.after for each in read(emit.continuation.key, cost))
    assert rest.equals(pa.table(rows)[published:])
    assert cost.rows == len(rest) and 0.9 * rest.nbytes < cost.bytes < 1.03 * rest.nbytes


def test_each_table_has_its_own_rows_left_and_estimate():
    metrics, tally = Metrics("crm"), Tally()
    metrics.start_snapshot(100, "a", published=40)
    metrics.start_snapshot(50, "b")
    tally.count(Type(Kind.TABLE, "a", "a"), np.full(10, Op.SNAPSHOT.value, np.int8))
    metrics.delivered(tally)
    sample = Samples(metrics.text().decode())
    assert [sample("snapshot_rows_left", type=name) for name in "ab"] == [50, 50]
    assert (sample("snapshot_rows_published"), sample("snapshot_rows_expected")) == (50, 150)
    assert sample("snapshot_seconds_left", type="a") > 0 and np.isnan(
        sample("snapshot_seconds_left", type="b")
    )
    assert metrics.work() == [("Snapshot a", 50, 100), ("Snapshot b", 0, 50)]


def test_status_shows_the_rows_left_and_the_snapshot_goes_on_from_there(tmp_path, kafka, name):
    """An oversized row stops the snapshot halfway."""
    texts = ["x" * (2_000_000 if n == 20 else 1) for n in range(30)]
    write(tmp_path / "t.lance", {"id": range(30, 0, -1), "text": texts})
    connector = Connector(
        tmp_path / "t.lance", kafka.brokers, name, {"source.key": ["id"], **SMALL_STEPS, **STORAGE}
    )
    connector.once(status=3)
    (snapshot,) = connector("status", "--json").lines[0]["snapshots"]
    assert snapshot.pop("seconds_left") >= 0
    assert snapshot.pop("incremental") is False
    assert snapshot == {"type": "t", "order": "storage", "rows_published": 20, "rows_left": 10}
    assert "20 rows published in storage order, 10 left, about 0:" in connector("status").stdout
    connector.once(settings={"on_oversized": "omit"})
    assert [event["after"]["id"] for event in Published(connector).check().events()] == list(range(30, 0, -1))
    assert connector("status", "--json").lines[0]["snapshots"] == []
