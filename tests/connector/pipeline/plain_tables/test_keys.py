"""What identifies a row of a plain table, and what happens when Lance does not enforce it."""

import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import lance
import lancedb
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.store import UsageError
from tests.support.cli import Connector, omnifeed
from tests.support.memory import InMemory
from tests.support.tables import changes, merge, restore, summary, write
from tests.support.topics import Published

KEY_TYPES = {
    "string": (pa.string(), ["", "Z", "a", "é"], ""),
    "large_string": (pa.large_string(), ["a", "a\0", "ab", "b"], "a"),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), ["a", "b", "c", "d"], "a"),
    "int8": (pa.int8(), [-128, -1, 0, 127], -128),
    "int64": (pa.int64(), [-(2**63), -1, 256, 2**63 - 1], -(2**63)),
    "uint64": (pa.uint64(), [2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], 2**53 + 1),
    "binary": (pa.binary(), [b"\0", b"\0\0", b"\x7f", b"\xff"], "AA=="),
    "uuid": (pa.uuid(), [uuid.UUID(int=n).bytes for n in (0, 1, 256, 2**127)], "A" * 22 + "=="),
    "date32": (pa.date32(), [date(year, 1, 1) for year in (1, 1969, 1970, 9999)], "0001-01-01"),
    "date64": (pa.date64(), [date(year, 1, 1) for year in (1, 1969, 1970, 9999)], "0001-01-01T00:00:00.000Z"),
    "timestamp": (
        pa.timestamp("us", "UTC"),
        [datetime(year, 1, 1, tzinfo=UTC) for year in (1900, 1969, 1970, 2024)],
        "1900-01-01T00:00:00.000000Z",
    ),
    "timestamp in seconds": (pa.timestamp("s"), [-1, 0, 1, 2**32], "1969-12-31T23:59:59.000"),
    "float64": (pa.float64(), [-1e300, -0.5, 0.0, 5e-324], -1e300),
    "float32": (pa.float32(), [-0.1, 0.0, 0.1, 3e38], -0.1),
    "float16": (pa.float16(), [np.float16(n) for n in (-2.5, 0, 1, 2048)], -2.5),
    "decimal128": (pa.decimal128(5, 2), [Decimal(n) for n in ("-2.57", "-0.01", "0", "2.56")], "-2.57"),
    "decimal256": (pa.decimal256(60, 0), [Decimal(n) for n in (-(10**50), -1, 1, 10**50)], str(-(10**50))),
    "dictionary of integers": (pa.dictionary(pa.int8(), pa.int64()), [-5, 0, 5, 500], -5),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def declared(name, type, position=None):
    mark = "lance-schema:unenforced-primary-key"
    metadata = {mark: "true"} | ({f"{mark}:position": str(position)} if position else {})
    return pa.field(name, type, nullable=False, metadata=metadata)


def ids(path, key=()):
    """Each change's op and key."""
    return [(change["op"], change["id"]) for change in changes(path, "--format", "omnigraph", key=key).lines]


@pytest.mark.parametrize("kind", KEY_TYPES)
@pytest.mark.slow
def test_each_type_of_key_sorts_matches_and_is_looked_up_as_it_is_spelled(path, kind):
    type, rising, first = KEY_TYPES[kind]

    def rows(ranks, v):
        return {"k": pa.array([rising[rank] for rank in ranks], type), "rank": ranks, "v": v}

    write(path, rows([2, 0, 1], [0, 0, 0]))
    write(path, rows([3, 2, 0], [0, 0, 1]), "overwrite")
    for key in (["k"], ["k", "rank"]):
        events = changes(path, key=key).lines
        assert summary(events, "rank") == "c0 c1 c2 u0 d1 c3"
        assert events[0]["after"]["k"] == first
    (found,) = omnifeed("get", "--set", "source.key=[k]", "--", path, "t", first).lines
    assert found == {"k": first, "rank": 0, "v": 1}


def test_booleans_and_the_two_zeros_are_keys(path, tmp_path):
    write(path, {"id": [True, False]}).delete("id")
    assert summary(changes(path).lines) == "cFalse cTrue dTrue"
    assert omnifeed("get", path, "t", "false", settings={"source.key": ["id"]}).lines == [{"id": False}]
    write(tmp_path / "js.lance", {"id": [2.0, 0.0, -0.0, 1.0]}).delete("id = 1")
    assert summary(changes(tmp_path / "js.lance").lines) == "c-0.0 c0.0 c1.0 c2.0 d1.0"


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_float_that_records_write_as_null_is_no_key(path, value):
    write(path, {"id": [1.0, value]})
    assert "whose key is not finite" in changes(path, status=3).messages


def test_one_part_of_a_key_may_be_null(path):
    key = ["a", "b"]
    write(path, {"a": [1, 1, None], "b": ["", None, ""], "v": [0, 1, 2]}).update({"v": "7"}, "b IS NULL")
    lance.dataset(path).delete("a IS NULL")
    assert summary(changes(path, key=key).lines, "v") == "c0 c2 c1 u7 d2"
    assert omnifeed("get", path, "t", "[1, null]", settings={"source.key": key}).lines[0]["v"] == 7
    with_schemas = changes(path, "--format", "debezium-schema", key=key).lines
    assert [line["schema"]["fields"][1]["fields"][1]["optional"] for line in with_schemas] == [
        False,
        *[True] * 4,
    ]
    write(path, {"a": pa.nulls(1, pa.int64()), "b": pa.nulls(1, pa.string()), "v": [3]})
    assert "whose key is null: null, null" in changes(path, key=key, status=3).messages


def test_a_key_of_several_columns_is_written_in_the_order_given(path, kafka, name):
    write(path, {"a": ["x", "x", "y"], "b": [2, 1, 1], "v": [0, 0, 0]})
    merge(path, {"a": ["x"], "b": [1], "v": [5]}, ["a", "b"])
    settings = {"source.key": ["b", "a"], "start": "beginning", "kafka.partitions": 1}
    connector = Connector(path, kafka.brokers, name, settings)
    connector.once()
    assert [record.key for record in Published(connector).check().data["table.t"]] == [
        *(b'{"b":1,"a":"x"}', b'{"b":1,"a":"y"}', b'{"b":2,"a":"x"}', b'{"b":1,"a":"x"}')
    ]
    for id in ('[1, "x"]', '{"b":1,"a":"x"}'):
        assert omnifeed("get", path, "t", id, settings=settings).lines == [{"a": "x", "b": 1, "v": 5}]


def test_the_setting_beats_the_declared_key_which_beats_the_row_id(path, tmp_path):
    schema = pa.schema([declared("a", pa.string(), 2), declared("b", pa.int64(), 1), ("c", pa.int64())])
    write(path, pa.table({"a": ["x"], "b": [7], "c": [9]}, schema), enable_stable_row_ids=True)
    assert ids(path, ["c"]) == ids(path, {"t": ["c"]}) == ids(path, "C") == [("insert", 9)]
    assert ids(path) == ids(path, {"other": ["c"]}) == [("insert", [7, "x"])]
    assert ids(path, ["_rowid"]) == [("insert", 0)]
    write(tmp_path / "bare.lance", {"a": ["x"]}, enable_stable_row_ids=True)
    assert ids(tmp_path / "bare.lance") == [("insert", 0)]


def test_a_stable_row_id_follows_its_row_through_updates_and_compaction(path):
    dataset = write(path, {"v": ["same", "same", "other"]}, enable_stable_row_ids=True, max_rows_per_file=2)
    dataset.update({"v": "'new'"}, "v = 'other'")
    dataset.optimize.compact_files()
    dataset.delete("v = 'same'")
    restore(path, 1)
    events = changes(path, key=[]).lines
    assert summary(events, "_rowid") == "c0 c1 c2 u2 d0 d1 c0 c1 u2"
    assert events[3]["after"] == {"_rowid": 2, "v": "new"}
    assert omnifeed("get", path, "t", 2, "--at", 2).lines == [{"_rowid": 2, "v": "new"}]


def test_without_any_key_the_error_lists_the_columns(path):
    write(path, {"title": ["a"], "vector": [[0.5]], "meta": [{"a": 1}], "body": ["b"]})
    with pytest.raises(UsageError) as refused:
        list(subscribe(path, follow=False))
    assert "declares no primary key" in (said := str(refused.value))
    assert "Set source.key to the columns that identify a row, from: title, body." in said
    assert "`source.key: none`" in said
    assert "has no column 'id'" in (said := changes(path, status=2).messages)
    assert "from: title, body." in said


@pytest.mark.parametrize("value", [[1.5], [True], [1], {"a": 1}])
def test_a_column_that_cannot_be_a_key_is_refused(path, value):
    write(path, {"id": [value]})
    assert "cannot be a key" in changes(path, status=2).messages


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ([3, None], "t at version 2 has a row whose key is null"),
        ([3, 3], "t at version 2 has more than one row with the key 3"),
    ],
)
def test_a_bad_key_stops_after_what_came_before_and_a_bridge_gets_past_it(path, kafka, name, bad, said):
    write(path, {"id": [1, 2], "v": [0, 0]})
    dataset = write(path, {"id": bad, "v": [0, 1]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], "start": "beginning"})
    assert said in connector.once(status=3).messages
    assert summary(Published(connector).check().events()) == "c1 c2"
    dataset.delete("v = 1")
    connector.once(status=3)
    connector("reset", "--to", "after:3", "--bridge", "--yes")
    connector.once()
    assert summary(Published(connector).check().events()) == "c1 c2 c3"
    connector("verify")


def test_a_repeat_of_a_row_that_is_not_read_passes_until_the_whole_table_is(path, kafka, name):
    write(path, {"id": [1], "v": ["old"]})
    dataset = write(path, {"id": [1], "v": ["new"]})
    settings = {"source.key": ["id"], "start": "beginning", "on_duplicate_key": "unchecked"}
    connector = Connector(path, kafka.brokers, name, settings)
    connector.once()
    assert "more than one row with the key 1" in connector("verify", status=3).messages
    assert "more than one row" in changes(path, settings={"strategy": "full"}, status=3).messages
    dataset.delete("v = 'old'")
    connector.once()
    assert summary(Published(connector).events()) == "c1 c1 d1"
    connector("verify", status=1)
    connector("verify", "--repair", status=None)
    connector.once()
    assert Published(connector).check().replay("table.t") == {1: {"id": 1, "v": "new"}}


def replayed(connector):
    connector.once()
    connector("verify")
    return Published(connector).check().replay("table.t")


@pytest.mark.parametrize("commits", [0, 1])
def test_another_key_in_the_settings_moves_the_topic_over(path, kafka, name, commits):
    write(path, {"id": [1, 2], "slug": ["a", "b"]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once()
    connector.settings["source.key"] = ["slug"]
    if commits:
        write(path, {"id": [3], "slug": ["c"]})
    assert sorted(replayed(connector), key=str) == ["a", "b", "c"][: 2 + commits]


def test_a_key_that_changes_its_type_moves_the_topic_over(path, kafka, name):
    write(path, {"id": [1, 2]})
    write(path, {"id": ["1", "3"]}, "overwrite")
    write(path, {"id": ["4"]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], "start": "beginning"})
    assert replayed(connector).keys() == {"1", "3", "4"}
    assert [
        entry["commit_id"] for entry in omnifeed("log", path, "--json", settings=connector.settings).lines
    ] == [*"321"]


def test_a_key_column_that_is_renamed_stops_until_the_setting_follows(path, kafka, name):
    dataset = write(path, {"id": [1, 2]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once()
    dataset.alter_columns({"path": "id", "name": "doc"})
    lance.dataset(path).delete("doc = 1")
    assert "Version 2 of t has no column 'id'" in connector.once(status=2).messages
    connector.settings["source.key"] = ["doc"]
    connector("reset", "--to", "snapshot", "--yes")
    assert replayed(connector) == {2: {"doc": 2}}


def keyed_later(path):
    write(path, {"n": [1]})
    write(path, {"n": [2]}).add_columns({"id": "n * 10"})
    lance.dataset(path).delete("n = 1")


def test_history_starts_as_a_snapshot_at_the_version_that_adds_the_key(path):
    keyed_later(path)
    printed, settings = changes(path), {"source.key": ["id"]}
    assert summary(printed.lines) == "r10 r20 d10" and "only from version 3 on" in printed.messages
    logged = omnifeed("log", path, "--json", settings=settings).lines
    assert [(entry["commit_id"], entry["changes"]["t"]["insert"]) for entry in logged] == [("4", 0), ("3", 2)]
    assert summary(omnifeed("get", path, "t", 10, "--history", settings=settings).lines) == "c10 d10"


def test_a_new_table_of_a_folder_starts_at_the_version_that_adds_the_key(path):
    write(path.with_name("first.lance"), {"id": [1]})
    connector = InMemory(path.parent, {"source.key": ["id"]})
    connector.run()
    keyed_later(path)
    connector.run()
    assert summary(connector.published.check().events("table.t")) == "r10 r20 d10"


def test_a_reset_to_the_beginning_starts_at_the_version_that_adds_the_key(path, kafka, name):
    keyed_later(path)
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once()
    connector("reset", "--to", "beginning", "--yes")
    connector.once()
    assert summary(Published(connector).check().events()) == "r20 r10 r20 d10"


def test_changes_deletes_the_old_keys_when_their_type_changes(path):
    db = lancedb.connect(path.parent)
    db.create_table("t", [{"id": 1, "secret": "x"}, {"id": 2, "secret": "y"}])
    db.create_table("t", [{"id": "1", "secret": "x"}, {"id": "2", "secret": "y"}], mode="overwrite").delete(
        "id = '1'"
    )
    printed = changes(path.parent, "--keys", settings={"select.mask": ["t.secret"]})
    assert [(line["key"]["id"], line["value"] and line["value"]["op"]) for line in printed.lines] == [
        *(
            (1, "c"),
            (2, "c"),
            (1, "d"),
            (1, None),
            (2, "d"),
            (2, None),
            ("1", "r"),
            ("2", "r"),
            ("1", "d"),
            ("1", None),
        )
    ]
    assert printed.lines[2]["value"]["before"] == {"id": 1, "secret": "****"} and not printed.messages
    refused = omnifeed("diff", path, 1, 2, settings={"source.key": ["id"]}, status=2)
    assert not refused.lines and "Choose two commits with the same key" in refused.messages


def test_changes_follows_a_table_that_gains_and_loses_its_key(path):
    write(path, {"v": [1, 1]})
    write(path, pa.table({"v": [2]}, pa.schema([declared("v", pa.int64())])), "overwrite")
    write(path, {"v": [3, 3]}, "overwrite")
    assert summary(changes(path, key=[]).lines, "v") == "c1 c1 d1 d1 r2 d2 r3 r3"
    assert [entry["changes"]["t"]["delete"] for entry in omnifeed("log", path, "--json").lines] == [1, 2, 0]
