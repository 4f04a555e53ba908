"""Tables in which several rows have one key, under each `on_duplicate_key`."""

from collections import Counter
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import open_source
from omnifeed.store.errors import Halt
from omnifeed.store.lance.batch_sizes import DECODE_BYTES
from omnifeed.store.lance.table import LanceTable
from omnifeed.store.model import Cost
from tests.connector.pipeline.plain_tables.test_keys import KEY_TYPES
from tests.support.cli import Connector, omnifeed
from tests.support.loose_tables import LooseTable, catch_up
from tests.support.memory import InMemory
from tests.support.tables import changes, restore, summary, write
from tests.support.topics import Published

KEEP_ONE = {"source.key": ["id"], "on_duplicate_key": "keep_one"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def repeated_then_one_deleted(path):
    write(path, {"id": [1], "text": ["first"]})
    write(path, {"id": [1], "text": ["second"]}).delete("text = 'first'")


def last_commit(path, key=("id",), **options):
    """The ops and keys of the last commit, and its cost."""
    source, cost = open_source(path, key=key), Cost()
    before, after = (source.snapshot(commit).pin("t").open() for commit in source.commits()[-2:])
    emits = diff_tables(before, after, ScanOptions(**options), cost).emits
    return [
        (row["op"], row["key"], row["after"]) for emit in emits for row in emit.to_table().to_pylist()
    ], cost


def test_a_key_that_is_appended_again_halts_there_or_replaces_the_row(path):
    write(path, {"id": [1], "v": ["a"]})
    write(path, {"id": [1], "v": ["b"]}).update({"v": "'c'"}, "v = 'a'")
    stopped = changes(path, status=3)
    assert summary(stopped.lines) == "c1"
    assert "t at version 2 has more than one row with the key 1" in stopped.messages
    kept = changes(path, settings=KEEP_ONE).lines
    assert summary(kept, "v") == "ca ub uc"
    assert [event["before"]["v"] for event in kept[1:]] == ["a", "b"]


def test_deleting_one_of_two_rows_halts_or_keeps_the_key(path):
    repeated_then_one_deleted(path)
    stopped = changes(path, "--start", "after:2", status=3)
    assert stopped.lines == []
    assert "t at version 3" in stopped.messages and "on_duplicate_key: keep_one" in stopped.messages
    kept = changes(path, settings=KEEP_ONE)
    assert summary(kept.lines, "text") == "cfirst usecond usecond" and "duplicate keys" in kept.messages
    assert summary(changes(path, settings={"on_duplicate_key": "unchecked"}).lines) == "c1 c1 d1"
    assert omnifeed("log", path, "--json", settings=KEEP_ONE).lines[0]["changes"]["t"]["update"] == 1
    assert summary(omnifeed("get", path, "t", 1, "--history", settings=KEEP_ONE).lines) == "c1 u1 u1"


def test_the_python_api_takes_the_policy(path):
    repeated_then_one_deleted(path)
    source = open_source(path, key=["id"])
    before, after = source.snapshot(2), source.snapshot(3)
    with pytest.raises(Halt, match="lost one row and kept another"):
        list(feed.changes(before, after))
    assert [e.ops.tolist() for e in feed.changes(before, after, on_duplicate_key="keep_one")] == [
        [feed.Op.UPDATE]
    ]
    assert [e.after["text"].to_pylist() for e in feed.rows(before, on_duplicate_key="keep_one")] == [
        ["second"]
    ]


@pytest.mark.parametrize(("ops", "wanted"), [(["insert", "delete"], "c1"), (["update"], "u1 u1")])
def test_a_key_that_lives_on_is_an_update_for_select_ops(path, ops, wanted):
    repeated_then_one_deleted(path)
    assert summary(changes(path, settings=KEEP_ONE | {"select.ops": ops}).lines) == wanted


def test_a_halted_connector_goes_on_under_keep_one_and_verify_accepts_any_live_row(path, kafka, name):
    repeated_then_one_deleted(path)
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], "start": "beginning"})
    connector.once(status=3)
    connector.settings |= KEEP_ONE
    connector.once()
    assert Published(connector).check().replay("table.t") == {1: {"id": 1, "text": "second"}}
    restore(path, 2)
    connector.once(settings={"on_duplicate_key": "unchecked"})
    assert Published(connector).check().replay("table.t") == {1: {"id": 1, "text": "first"}}
    connector("verify")


def test_a_gap_leaves_the_row_that_the_next_change_starts_from(path):
    write(path, {"id": [1], "text": ["first"]})
    (connector := InMemory(path, KEEP_ONE | {"on_gap": "diff"})).run()
    write(path, {"id": [1], "text": ["second"]})
    write(path, {"id": [2], "text": ["other"]}).cleanup_old_versions(timedelta(0))
    connector.run()
    write(path, {"id": [1], "text": ["third"]})
    connector.run()
    events = [event for event in connector.published.events("table.t") if event["after"]["id"] == 1]
    assert [event["after"]["text"] for event in events] == ["first", "second", "third"]
    assert [event["before"] for event in events[1:]] == [event["after"] for event in events[:-1]]


@pytest.mark.parametrize("kind", [*KEY_TYPES, "boolean", "zeros"])
@pytest.mark.slow
def test_each_type_of_key_is_looked_up(path, kind):
    others = {"boolean": (pa.bool_(), [False, True]), "zeros": (pa.float64(), [0.0, -0.0])}
    type, values = (KEY_TYPES | others)[kind][:2]
    keys = pa.array([*values, *values[1:]], type)
    write(path, {"id": keys, "old": [at < len(values) for at in range(len(keys))]}).delete("old")
    found, _ = last_commit(path, on_duplicate_key="keep_one")
    assert Counter(op for op, _, _ in found) == {"delete": 1, "update": len(values) - 1}


def test_a_key_with_a_null_part_is_looked_up(path):
    write(path, {"a": [None, 1, None], "b": ["x", None, "x"], "v": [0, 0, 1]}).delete("v = 0")
    found, _ = last_commit(path, ("a", "b"), on_duplicate_key="keep_one")
    assert [(op, key["a"]) for op, key, _ in found] == [("update", None), ("delete", 1)]


@pytest.mark.slow
def test_long_rows_that_outlive_short_ones_are_fetched_in_bounded_batches(path, monkeypatch):
    count, sizes, take = 400, [], LanceTable.take
    write(path, {"id": range(count), "text": [f"{n:03}" * 80_000 for n in range(count)]})
    write(path, {"id": range(count), "text": ["short"] * count})
    dataset = lance.dataset(path)  # One commit deletes the short rows and inserts another.
    merging = dataset.merge_insert("id").when_not_matched_insert_all()
    merging.when_not_matched_by_source_delete("text = 'short'").execute(
        pa.table({"id": [count], "text": ["new"]})
    )

    def measured(*arguments):
        sizes.append((rows := take(*arguments)).nbytes)
        return rows

    monkeypatch.setattr(LanceTable, "take", measured)
    found, cost = last_commit(path, on_duplicate_key="keep_one")
    assert [(op, key["id"]) for op, key, _ in found] == [
        *(("update", n) for n in range(count)),
        ("insert", count),
    ]
    assert all(after["text"][:3] == f"{key['id']:03}" for _, key, after in found[:-1])
    assert cost.duplicates == count
    assert sum(sizes) > 2 * DECODE_BYTES and max(sizes) <= 1.1 * DECODE_BYTES


@pytest.mark.slow
def test_a_large_delete_reads_the_keys_once(path):
    count = 60_000
    write(path, {"id": range(count), "v": [0] * count})
    write(path, {"id": [*range(0, count, 1000)] * 2, "v": [1] * 60 + [2] * 60}).delete(
        "v = 0 AND id % 4 != 1"
    )
    found, cost = last_commit(path, on_duplicate_key="keep_one", sort_bytes=1 << 18)
    assert [(key["id"], after["v"]) for op, key, after in found if op == "update"] == [
        (n, 2) for n in range(0, count, 1000)
    ]
    assert len(found) == 45_000 and cost.duplicates == 60
    # The candidates, every stored key, and in both versions the rows that share a deleted key.
    assert cost.rows == 45_000 + (count + 120) + 2 * 120


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_the_topic_holds_one_live_row_of_each_key(path, seed):
    table = LooseTable(path, seed)
    masks = {"select.mask": ["t.secret"]} if seed % 2 else {}
    strategy = "full" if seed == 2 else "auto"
    connector = InMemory(
        path, KEEP_ONE | masks | {"kafka.max_transaction_events": 2, "strategy": strategy, "on_gap": "diff"}
    )

    def shown(row):
        return {name: value for name, value in row.items() if value is not None} | (
            {"secret": "****"} if masks else {}
        )

    for turn in range(12):
        catch_up(connector, table.random, str(turn))
        held, rows = connector.published.check().replay("table.t"), table.rows()
        assert held.keys() == {row["id"] for row in rows}
        assert all(shown(row) in map(shown, rows) for row in held.values())
        assert not masks or {row["secret"] for row in held.values()} <= {"****"}
        for _ in range(table.random.randrange(1, 4)):
            table.change()
        if table.random.randrange(6) == 0:
            lance.dataset(path).cleanup_old_versions(timedelta(0))
