"""What each operation on a plain table publishes, and what it reads."""

import shutil
import struct
from itertools import pairwise

import lance
import numpy as np
import pyarrow as pa
import pytest
from lance import LanceOperation as Operation

from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import open_source
from omnifeed.store.lance import protos
from omnifeed.store.model import Cost
from tests.support.cli import Connector, Samples
from tests.support.tables import (
    OVERLAYS,
    Polled,
    changes,
    data_file,
    merge,
    overlay,
    replace_file,
    restore,
    summary,
    write,
)
from tests.support.topics import Published


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def measured(path, after):
    """The events that follow a version, and the metrics."""
    stats = path.with_name("stats")
    events = changes(path, "--start", f"after:{after}", "--stats", stats).lines
    return events, Samples(stats.read_text())


def test_an_append_reads_the_same_whether_the_table_has_20_fragments_or_2000(tmp_path):
    costs = []
    for count in (20, 2000):
        path = tmp_path / f"t{count}.lance"
        write(path, {"id": range(count)}, max_rows_per_file=1)
        write(path, {"id": [-1]})
        assert len(write(path, {"id": [-2]}).get_fragments()) == count + 2
        source = open_source(path, key=["id"])
        tables = [source.snapshot(commit).pin(path.stem).open() for commit in source.commits()]
        for before, after in pairwise(tables):  # The first append reads the table's keys.
            cost = Cost()
            (emit,) = diff_tables(before, after, ScanOptions(on_duplicate_key="stop"), cost).emits
        assert emit.after.to_pylist() == [{"id": -2}]
        costs.append([cost.reads, cost.bytes, cost.rows])
    assert costs[0] == costs[1]
    assert all(costs[0])


def test_one_merge_updates_deletes_and_adds(path):
    dataset = write(path, {"id": [1, 2, 3], "v": ["a", "b", "c"]})
    builder = dataset.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    builder.when_not_matched_by_source_delete().execute(pa.table({"id": [1, 3, 5], "v": ["A", "c", "e"]}))
    events = changes(path).lines
    assert [(e["source"]["commit_id"], e["op"], e["before"], e["after"]) for e in events[3:]] == [
        ("2", "u", {"id": 1, "v": "a"}, {"id": 1, "v": "A"}),
        ("2", "d", {"id": 2, "v": "b"}, None),
        ("2", "c", None, {"id": 5, "v": "e"}),
    ]
    assert {
        "schema": "table",
        "table": "t",
        "manifest_version": 2,
        "parent_commit_id": "1",
    }.items() <= events[-1]["source"].items()


def test_a_column_rewritten_in_place_costs_the_other_columns_of_one_row(path):
    size = 100_000
    bodies = [np.random.default_rng(seed).bytes(size) for seed in range(3)]
    dataset = write(path, {"id": [1, 2, 3], "v": [0, 0, 0], "body": bodies})
    builder = dataset.merge_insert("id").when_matched_update_all().write_mode("rewrite_columns")
    builder.execute(pa.table({"id": [2], "v": [7]}))
    assert [len(fragment.data_files()) for fragment in lance.dataset(path).get_fragments()] == [2]
    (event,), stats = measured(path, 1)
    assert (event["op"], event["before"]["v"]) == ("u", 0)
    assert event["after"] == event["before"] | {"id": 2, "v": 7}
    assert stats("rows_scanned_total") == 2
    assert size <= stats("data_read_bytes_total") < 2.5 * size  # That row's body, for each image at most.


def test_a_replaced_column_with_one_real_change(path):
    dataset = write(path, {"id": range(100)})
    dataset.add_columns({"v": "id"})
    replace_file(dataset, 0, {"v": [-1 if id == 42 else id for id in range(100)]})
    events, stats = measured(path, 2)
    assert summary(events) == "u42"
    assert stats("rows_scanned_total") == 2


def test_an_overlay_on_a_key_cell(path, monkeypatch):
    monkeypatch.setenv(OVERLAYS, "1")
    overlay(write(path, {"id": [1, 2], "v": ["a", "b"]}), 0, [0], {"id": [9]})
    monkeypatch.delenv(OVERLAYS)  # Readers need not know of it.
    events, _ = measured(path, 1)
    assert summary(events) == "d1 c9"
    assert events[1]["after"] == {"id": 9, "v": "a"}


def test_a_column_dropped_and_added_again_empty_replays_as_nulls(path, kafka, name):
    dataset = write(path, {"id": [1, 2], "v": ["a", "b"]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"]})
    connector.once()
    dataset.drop_columns(["v"])
    dataset.add_columns(pa.field("v", pa.string()))
    connector.once()
    rows = Published(connector).check().replay("table.t")
    assert {id: row.get("v") for id, row in rows.items()} == {1: None, 2: None}
    connector("verify")


def test_a_restore_between_appends(path):
    write(path, {"id": ["A"]})
    write(path, {"id": ["B"]})
    restore(path, 1)
    write(path, {"id": ["C"]})
    assert summary(changes(path).lines) == "cA cB dB cC"


def test_a_restore_revives_deleted_rows(path):
    dataset = write(path, {"id": [1, 2, 3]})
    dataset.delete("id = 1")
    dataset.delete("id = 2")
    restore(path, 1)
    assert summary(changes(path, "--start", "after:1").lines) == "d1 d2 c1 c2"


def test_deleting_a_whole_fragment_and_then_every_row_gives_before_images(path):
    dataset = write(path, {"id": [1, 2, 3, 4], "v": list("abcd")}, max_rows_per_file=2)
    dataset.delete("id < 3")
    dataset.delete("true")
    events = changes(path, "--start", "after:1").lines
    assert [(e["source"]["commit_id"], e["op"], e["before"]) for e in events] == [
        (version, "d", {"id": id, "v": v})
        for version, id, v in zip("2233", [1, 2, 3, 4], "abcd", strict=True)
    ]


@pytest.mark.parametrize(("start", "op"), [("beginning", "c"), ("snapshot", "r")])
def test_a_table_with_a_single_version_gives_its_rows_and_then_idles(path, kafka, name, start, op):
    write(path, {"id": [2, 1]})
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], "start": start})
    connector.once()
    first = Published(connector).check()
    assert summary(first.events()) == f"{op}1 {op}2"
    connector.once()
    assert Published(connector).topics | {"control": None} == first.topics | {"control": None}


def test_an_unchanged_nan_is_no_update(path):
    def rows(last):
        odd = [float("nan"), float("inf"), float("-inf")]
        vectors = pa.array([odd, odd, [*odd[:2], last]], pa.list_(pa.float32(), 3))
        return {"id": [1, 2, 3], "x": odd, "vector": vectors}

    write(path, rows(float("nan")))
    merge(path, rows(1.0))
    result = changes(path)
    assert summary(result.lines) == "c1 c2 c3 u3"
    assert result.lines[-1]["after"] == {"id": 3, "x": None, "vector": [None, None, 1.0]}
    assert "NaN" not in result.stdout and "Infinity" not in result.stdout


def test_a_commit_that_lands_between_the_head_and_the_diff_arrives_on_the_next_poll(path):
    write(path, {"id": [1], "v": ["a"]})
    follower = Polled(path, start="now")
    assert follower.events() == []
    merge(path, {"id": [1], "v": ["b"]})
    assert follower.poll()  # It has read the head, and no row yet.
    merge(path, {"id": [1], "v": ["c"]})
    assert [(event["before"]["v"], event["after"]["v"]) for event in follower.events(poll=False)] == [
        ("a", "b")
    ]
    assert [(event["before"]["v"], event["after"]["v"]) for event in follower.events()] == [("b", "c")]
    assert not follower.poll()


def test_compaction_indexes_tags_and_settings_publish_nothing_and_read_nothing(path):
    dataset = write(path, {"id": range(40)}, max_rows_per_file=10)
    dataset.delete("id = 3")
    dataset.create_scalar_index("id", "BTREE")
    dataset.optimize.compact_files()
    dataset.tags.create("release", 2)
    dataset.update_config({"a": "b"})
    events, stats = measured(path, 2)
    assert (events, stats("data_reads_total")) == ([], 0)
    assert stats("intervals_total", path="pruned", reason="compaction") == 1


def test_a_detached_commit_is_no_part_of_the_history(path):
    dataset = write(path, {"id": [1]})
    fragment = lance.FragmentMetadata(0, [data_file(dataset, {"id": [7]})], 1)
    lance.LanceDataset.commit(dataset, Operation.Append([fragment]), read_version=1, detached=True)
    write(path, {"id": [2]})
    assert summary(changes(path).lines) == "c1 c2"


def test_fields_inside_a_struct_are_added_renamed_and_dropped(path, kafka, name):
    dataset = write(path, {"id": [1, 2], "s": [{"a": 1, "b": "x"}, {"a": 2, "b": None}]})
    dataset.add_columns(pa.table({"s": [{"c": 1.5}, {"c": None}]}))
    dataset.alter_columns({"path": "s.a", "name": "z"})
    dataset.drop_columns(["s.b"])
    connector = Connector(path, kafka.brokers, name, {"source.key": ["id"], "start": "beginning"})
    connector.once()
    assert list(Published(connector).check().replay("table.t").values()) == dataset.to_table().to_pylist()


def test_the_oldest_file_format_and_manifest_names(path):
    dataset = write(path, {"id": [1, 2]}, data_storage_version="legacy", enable_v2_manifest_paths=False)
    dataset.delete("id = 1")
    follower = Polled(path, start="beginning")
    assert summary(follower.events()) == "c1 c2 d1"
    dataset.migrate_manifest_paths_v2()
    write(path, {"id": [3]})
    assert summary(follower.events()) == "c3"


def test_a_table_from_a_newer_lance_is_refused(path):
    write(path, {"id": [1]})
    (file,) = path.glob("_versions/*.manifest")
    data = file.read_bytes()
    (start,) = struct.unpack("<q", data[-16:-8])
    manifest = protos.Manifest.FromString(data[start + 4 : -16])
    manifest.reader_flags |= 1 << 40
    raw = manifest.SerializeToString()
    file.write_bytes(data[:start] + struct.pack("<I", len(raw)) + raw + data[-16:])
    assert "Upgrade omnifeed" in changes(path, status=3).messages


def test_a_branch_and_a_clone_begin_with_the_rows_that_they_inherit(path, tmp_path):
    write(path, {"id": [1]})
    main = write(path, {"id": [2]})
    main.create_branch("team/fix").delete("id = 1")
    main.shallow_clone(tmp_path / "clone.lance", 2).delete("id = 2")
    write(path, {"id": [3]})
    on_branch = changes(path, "--branch", "team/fix").lines
    assert summary(on_branch) == "c1 c2 d1"
    assert {event["source"]["branch"] for event in on_branch} == {"team/fix"}
    assert summary(changes(tmp_path / "clone.lance").lines) == "c1 c2 d2"
    assert summary(changes(path).lines) == "c1 c2 c3"
    assert "Choose from: main, team/fix" in changes(path, "--branch", "other", status=2).messages
    moved = shutil.move(path, tmp_path / "moved.lance")
    assert summary(changes(moved, "--branch", "team/fix").lines) == "c1 c2 d1"
