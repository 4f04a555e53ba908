"""A consumer that shows what it holds gets only the rows that are wrong, in place of a truncation."""

import copy
import random
import shutil
import threading
from collections import Counter
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.subscriber.row_comparer import corrections
from omnifeed.feed.diff.tables import table_rows
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import UsageError, open_source
from omnifeed.store.model import Cost
from tests.support.subscriber import KEYED, SMALL_BATCHES, Replica, outline, tables_in
from tests.support.tables import merge, write
from tests.support.writer import GraphWriter

GO_ON = KEYED | {"on_gap": "diff"}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "db/t.lance"
    write(path, {"id": range(1, 7), "text": list("abcdef"), "n": [0] * 6})
    return path


def clean(path):
    lance.dataset(path).cleanup_old_versions(timedelta(0), delete_unverified=True)


def change_in_a_gap(path):
    merge(path, {"id": [2, 3, 7], "text": ["B", "c", "g"], "n": [0, 1, 0]})
    lance.dataset(path).delete("id IN (1, 6)")
    clean(path)


def changed(batches):
    """The upserts and the deletes of one commit, wherever its batches are cut. None may truncate."""
    assert not any(batch.truncate for batch in batches) and batches[-1].ends_commit
    words = [word for line in outline(batches) for word in line.split()]
    return " ".join(word for sign in "+-" for word in words if word.startswith(sign))


def showing(replica, columns=None):
    def read_back(type):
        rows = pa.Table.from_pylist(list(replica.types.get(type, {}).values()))
        return rows.select(columns) if columns else rows

    replica.read_back = read_back
    return replica


def caught_up(source, settings=None, columns=None, state=None):
    replica = showing(Replica(source, GO_ON | (settings or {}), state), columns)
    replica.pull()
    return replica


@pytest.mark.parametrize(
    ("columns", "wanted"), [(None, "+2 +3 +7"), (["text", "id"], "+2 +7"), (["id"], "+7")]
)
def test_only_the_columns_that_were_shown_are_compared(path, columns, wanted):
    replica = caught_up(path, columns=columns)
    change_in_a_gap(path)
    assert changed(replica.pull()) == f"{wanted} -1 -6"
    assert replica.types["t"][7,] == {"id": 7, "text": "g", "n": 0}
    assert replica.pull() == []


def test_an_update_has_what_was_shown_as_its_before_image(path):
    replica = caught_up(path, columns=["id", "text"])
    change_in_a_gap(path)
    changes = [change for batch in replica.pull() for change in batch.to_table().to_pylist()]
    assert [change["op"] for change in changes] == ["delete", "update", "delete", "insert"]
    assert changes[1]["before"] == {"id": 2, "text": "b", "n": None}


def test_a_comparison_that_finds_nothing_gives_one_empty_batch_with_its_position(path):
    replica = caught_up(path)
    for n in (1, 0):
        lance.dataset(path).update({"n": str(n)})
    clean(path)
    assert outline(replica.pull()) == ["t end"]
    assert replica.pull() == []


def test_a_consumer_that_cannot_say_is_asked_once_and_truncated(path):
    replica, asked = caught_up(path), []
    replica.read_back = asked.append
    change_in_a_gap(path)
    assert (outline(replica.pull()), asked) == (["t truncate +2 +3 +4 +5 +7 end"], ["t"])


@pytest.mark.parametrize("resume", ["position", "state", "state without an ack"])
@pytest.mark.parametrize("taken", [1, 2])
def test_a_crash_in_the_middle_loses_nothing(path, tmp_path, resume, taken):
    replica = caught_up(
        path.parent, SMALL_BATCHES, state=None if resume == "position" else tmp_path / "state"
    )
    change_in_a_gap(path)
    batches = replica.pull(taken, ack=lambda: resume == "state")
    batches += replica.pull()
    assert changed(batches) == "+2 +3 +7 -1 -6"
    assert replica.rows == tables_in(path.parent)


def test_deletes_that_were_not_acknowledged_are_made_good_under_other_settings(path, tmp_path):
    replica = caught_up(path.parent, state=tmp_path / "state")
    filtered = {"select": {"where": {"t": "id > 2"}}}
    assert outline(replica.pull(settings=filtered, ack=bool)) == ["t -1 -2 end"]
    assert outline(replica.pull()) == ["t +1 +2 end"]


@pytest.mark.parametrize("how", ["dropped", "excluded"])
def test_the_values_of_a_column_that_is_gone_are_replaced(path, how):
    lance.dataset(path).update({"text": "NULL"}, "id > 2")
    replica = caught_up(path)
    if how == "dropped":
        lance.dataset(path).drop_columns(["text"])
    settings = {"select": {"exclude_properties": ["t.text"]}} if how == "excluded" else {}
    assert outline(replica.pull(settings=settings)) == ["t +1 +2 end"]
    assert not any(row.get("text") for row in replica.types["t"].values())


def test_a_dropped_table_is_deleted_row_by_row_across_a_crash(path):
    write(path.with_name("other.lance"), {"id": [1]})
    replica = caught_up(path.parent)
    shutil.rmtree(path)
    unapplied = showing(copy.copy(replica))
    unapplied.types = copy.deepcopy(replica.types)
    assert outline(replica.pull(1)) == ["t -1 -2 -3 -4 -5 -6"]
    unapplied.position = replica.position
    assert not any(batch.truncate for batch in (*replica.pull(), *unapplied.pull()))
    assert replica.rows == unapplied.rows == tables_in(path.parent)


def test_a_table_that_was_made_again_or_emptied(path):
    replica = caught_up(path.parent)
    shutil.rmtree(path)
    write(path, {"id": [1, 2], "text": ["a", "B"], "n": [0, 0]})
    assert changed(replica.pull()) == "+2 -3 -4 -5 -6"
    for id in (1, 2):
        lance.dataset(path).delete(f"id = {id}")
    clean(path)
    assert outline(replica.pull()) == ["t -1 -2 end"]


def test_a_new_key_that_the_consumer_lacks_is_a_truncation(path):
    replica = caught_up(path, columns=["id"])
    (batch,) = replica.pull(settings={"source": {"key": ["text"]}})
    assert batch.truncate and len(batch.upserts) == 6


def test_a_graphs_types_and_views(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"A": {"n": pa.int32()}}, {"E": ("A", "A", {})})
    edges = [{"id": "e", "src": "a", "dst": "a"}, {"id": "f", "src": "b", "dst": "b"}]
    graph.commit(append={"A": [{"id": "a", "n": 0}, {"id": "b", "n": 0}], "E": edges})
    replica = showing(Replica(graph.path, {"on_gap": "diff", "views": {"v": {"path": ["E"]}}}))
    replica.pull()
    for n in (1, 2):
        graph.commit(upsert={"A": [{"id": "a", "n": n}]})
    clean(graph.datasets["A"].uri)
    assert outline(replica.pull()) == ["A +a", "v +e end"]


def test_while_following_a_folder_the_consumer_is_read_on_its_own_thread(path):
    replica, threads = caught_up(path.parent), set()
    change_in_a_gap(path)

    def read_back(type):
        rows = replica.read_back(type)
        batches = (threads.add(threading.current_thread()) or batch for batch in rows.to_batches(2))
        return pa.RecordBatchReader.from_batches(rows.schema, batches)

    with subscribe(path.parent, position=replica.position, settings=GO_ON, read_back=read_back) as batches:
        assert changed([next(batches), next(batches)]) == "+2 +3 +7 -1 -6"
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("shown", "complaint"),
    [
        ([{"id": 1}], "a list, which exports no Arrow stream"),
        (pa.chunked_array([[1]]), "stream has no columns"),
        (pa.table([[1], [1]], ["id", "id"]), "two columns of one name"),
        (pa.table({"text": ["a"]}), "lacks the column id"),
        (pa.table({"id": ["secret"]}), "values in id that are no int64"),
        (pa.table({"id": [1, None]}), "key is null"),
        (pa.table({"id": [1, 1]}), "several rows with one key"),
    ],
)
def test_a_bad_return_is_refused_and_nothing_is_lost(path, shown, complaint):
    replica = caught_up(path.parent)
    change_in_a_gap(path)
    replica.read_back = lambda _: shown
    with pytest.raises(UsageError, match=f"{complaint}.*or None") as refused:
        replica.pull()
    assert "secret" not in str(refused.value)
    showing(replica).pull()
    assert replica.rows == tables_in(path.parent)


def test_read_back_must_be_a_function(path):
    with pytest.raises(UsageError, match="`read_back` takes a function"):
        subscribe(path, read_back=pa.table({"id": [1]}))


def changes_between(path, shown, key):
    source = open_source(path, key=key or "none")
    (pin,) = source.snapshot(source.head()).pins.values()
    rows = table_rows(pin.open(), ScanOptions(max_rows=7), Cost())
    pieces = (pa.table(batch) for batch in shown.to_batches(5))
    return [
        row for emit in corrections(pin.type, key, pieces, rows, 3) for row in emit.to_table().to_pylist()
    ]


@pytest.mark.parametrize("key", [["id"], []], ids=["keyed", "keyless"])
@pytest.mark.parametrize("seed", range(3))
def test_random_rows_that_spill_to_disk_give_the_fewest_changes(tmp_path, monkeypatch, key, seed):
    monkeypatch.setattr(ScanOptions, "sort_bytes", 512)
    rng = random.Random(seed)

    def rows():
        ids = rng.sample(range(60), 40) if key else rng.choices(range(9), k=40)
        return [{"id": id, "vector": rng.choice([None, [0.5, 1.0], [1.0, 1.0]])} for id in ids]

    held, wanted = rows(), rows()
    schema = pa.schema({"id": pa.int32(), "vector": pa.list_(pa.float32(), 2)})
    write(tmp_path / "t.lance", pa.Table.from_pylist(wanted, schema))
    changes = changes_between(tmp_path / "t.lance", pa.Table.from_pylist(held), key)
    before, after = (Counter(repr(c[side]) for c in changes if c[side]) for side in ("before", "after"))
    held, wanted = Counter(map(repr, held)), Counter(map(repr, wanted))
    assert (before, after) == (held - wanted, wanted - held)


def test_a_field_that_the_table_lacks_is_a_difference(tmp_path):
    write(tmp_path / "t.lance", {"id": [1], "contact": [{"city": "Oslo"}]})
    shown = pa.table({"id": [1], "contact": [{"city": "Oslo", "email": "a@example.com"}]})
    assert [change["op"] for change in changes_between(tmp_path / "t.lance", shown, ["id"])] == ["update"]


def test_batches_shown_as_they_were_given_equal_the_table_whatever_its_types(tmp_path):
    columns = {
        "id": [1, 2],
        "image": lance.blob_array([b"pixels", None]),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "meta": pa.array(['{"a":1}', None], pa.json_()),
        "roles": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "score": [float("nan"), -0.0],
    }
    path = tmp_path / "t.lance"
    schema = pa.table(columns).schema.set(1, lance.blob_field("image"))
    write(path, pa.table(columns, schema), data_storage_version="2.2")
    replica = Replica(path, GO_ON)
    held = pa.concat_tables(batch.upserts for batch in replica.pull())
    replica.read_back = lambda _: held
    lance.dataset(path).update_config({"a": "1"})
    lance.dataset(path).delete("id = 2")
    clean(path)
    assert changed(replica.pull()) == "-2"
