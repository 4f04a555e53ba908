"""The quick ways to a few rows: that they are taken, and that they give what a dataset would."""

import shutil

import lance
import pyarrow as pa
import pytest
from lance import LanceOperation as Operation
from lance.fragment import DataFile, FragmentMetadata

from omnifeed import feed
from omnifeed.store import open_source
from omnifeed.store.cache import SharedCache
from omnifeed.store.lance import dataset as datasets
from omnifeed.store.lance.whole_file import read_whole_file
from omnifeed.store.model import Cost
from tests.support.reading import Spy
from tests.support.tables import commit, data_file, merge, write
from tests.support.writer import GraphWriter

ROWS = {"id": [1, 2], "a": [10, 20], "b": [30, 40]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def head(source):
    return source.snapshot(source.head())


def test_a_running_reader_opens_no_dataset_for_a_one_row_update(tmp_path, monkeypatch):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    graph.commit(append={"Person": [{"id": f"p{n}", "age": 0} for n in range(1000)]})
    source, opened = open_source(graph.path), []
    open_fragments = datasets.Version.open_fragments
    monkeypatch.setattr(
        datasets.Version, "open_fragments", lambda *a, **k: opened.append(1) or open_fragments(*a, **k)
    )
    counts, before = [], head(source)
    for n in range(1, 4):
        opened.clear()
        graph.commit(upsert={"Person": [{"id": f"p{n}", "age": n}]})
        (emit,) = feed.changes(before, before := head(source))
        assert (emit.before["age"].to_pylist(), emit.after["age"].to_pylist()) == ([0], [n])
        counts.append(len(opened))
    assert counts == [1, 0, 0]


def test_the_newest_fragment_of_a_graphs_manifest_is_cached_once(tmp_path, monkeypatch):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    source, cached = open_source(graph.path), []
    put = SharedCache.put
    monkeypatch.setattr(
        SharedCache, "put", lambda self, key, item: cached.append(item) or put(self, key, item)
    )
    graph.commit(append={"Person": [{"id": "p", "age": 0}]})
    head(source)
    assert len([item for item in cached if isinstance(item, pa.Table)]) == 1


def swap_names(dataset):
    for old, new in (("a", "c"), ("b", "a"), ("c", "b")):
        dataset.alter_columns({"path": old, "name": new})


def drop_and_add(dataset):
    dataset.drop_columns(["b"])
    dataset.add_columns(pa.field("b", pa.int64()))


def append_in_another_order(dataset):
    dataset.delete("true")
    file = data_file(dataset, {name: ROWS[name] for name in ("id", "b", "a")})
    commit(dataset, Operation.Append([FragmentMetadata(0, [file], 2)]))


def leave_a_column_unlisted(dataset):
    dataset.delete("true")
    file = data_file(dataset, ROWS)
    dataset.drop_columns(["b"])
    listed = DataFile(file.path, [0, 1], [0, 1], file.file_major_version, file.file_minor_version)
    commit(dataset, Operation.Append([FragmentMetadata(0, [listed], 2)])).add_columns(
        pa.field("c", pa.int64())
    )


@pytest.mark.parametrize(
    ("change", "direct"),
    [
        (swap_names, True),
        (drop_and_add, False),
        (append_in_another_order, False),
        (leave_a_column_unlisted, False),
    ],
)
def test_a_file_is_read_directly_only_if_its_columns_are_the_tables(path, change, direct):
    change(write(path, ROWS))
    snapshot = head(open_source(path, key=["id"]))
    table = snapshot.pin("t").open()
    (fragment,) = table.fragments
    assert (read_whole_file(table.version, fragment, Cost()) is not None) == direct
    (emit,) = feed.rows(snapshot)
    assert emit.after.to_pylist() == lance.dataset(path).to_table().to_pylist()


@pytest.mark.parametrize("count", [2, 50_000], ids=["kept rows", "an open reader"])
def test_what_is_kept_of_a_fragment_is_not_used_under_other_columns(path, count):
    write(path, {"id": range(count), "a": [10] * count, "b": [30] * count})
    source = open_source(path, key=["id"])
    list(feed.rows(head(source)))

    def before_image(id):
        before = head(source)
        merge(path, {name: [id if name == "id" else 0] for name in lance.dataset(path).schema.names})
        (emit,) = feed.changes(before, head(source))
        return emit.before.to_pylist()

    assert before_image(0) == [{"id": 0, "a": 10, "b": 30}]
    swap_names(lance.dataset(path))
    assert before_image(1) == [{"id": 1, "a": 30, "b": 10}]


@pytest.mark.parametrize("count", [5, 50_000], ids=["kept rows", "an open reader"])
@pytest.mark.parametrize("seen_gone", [False, True])
def test_a_table_made_again_with_the_same_file_names_gives_its_new_rows(path, count, seen_gone):
    folder = None
    for value in (111, 222):
        shutil.rmtree(path, ignore_errors=True)
        if folder and seen_gone:
            assert not folder.partitions()
        rows = pa.table({"id": range(count), "v": [value] * count})
        dataset = write(path, rows[:0])
        (path / "data").mkdir(exist_ok=True)
        (path / "data" / data_file(dataset, rows).path).rename(path / "data/part.lance")
        commit(
            dataset, Operation.Append([FragmentMetadata(0, [DataFile.create(dataset, "part.lance")], count)])
        )
        folder = folder or open_source(path.parent, key=["id"])
        table = folder.partitions()["t"]
        before = head(table)
        assert next(feed.rows(before)).after["v"][0].as_py() == value
        lance.dataset(path).delete("id = 3")
        (emit,) = feed.changes(before, head(table))
        assert emit.before.to_pylist() == [{"id": 3, "v": value}]


def test_fragments_that_begin_alike_are_told_apart(path, monkeypatch):
    monkeypatch.setattr(datasets, "_PREFIX_BYTES", 1)
    write(path, ROWS).delete("id = 1")
    source = open_source(path, key=["id"])
    assert [source.snapshot(c).pin("t").open().rows for c in source.commits()] == [2, 1]


def test_a_backlog_reads_each_file_of_a_graphs_manifest_once(tmp_path, monkeypatch):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    for age in range(12):
        graph.commit(append={"Person": [{"id": f"p{age}", "age": age}]})
    spy, source = Spy(monkeypatch), open_source(graph.path)
    assert [source.snapshot(commit).pin("Person").rows for commit in source.commits()] == list(range(13))
    assert spy.scans == [1] * len(list((graph.path / "__manifest/data").iterdir()))


def test_the_parent_of_a_graphs_head_is_read_without_the_versions_before_it(tmp_path, monkeypatch):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}})
    for age in range(12):
        graph.commit(append={"Person": [{"id": f"p{age}", "age": age}]})
    source = open_source(graph.path)
    parent, spy = source.commits()[-2], Spy(monkeypatch)
    assert source.snapshot(parent).pin("Person").rows == 11
    assert len([path for _, path in spy.calls if path.endswith(".manifest")]) == 1


@pytest.mark.parametrize(("condition", "count"), [("id < 1000", 999), ("id < 500", 499)])
def test_rows_that_were_read_lately_are_not_read_again_when_many_are_deleted(path, condition, count):
    write(path, {"id": range(1000), "a": range(1000)})
    source = open_source(path, key=["id"])
    list(feed.rows(head(source)))
    lance.dataset(path).delete("id = 0")
    before = head(source)
    lance.dataset(path).delete(condition)
    shutil.rmtree(path / "data")
    (emit,) = feed.changes(before, head(source), on_duplicate_key="unchecked")
    assert emit.before["a"].to_pylist() == list(range(1, count + 1))
