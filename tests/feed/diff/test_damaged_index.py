"""An index that has lost entries changes no answer.

`damaged-index.tar.xz` holds a table whose index pylance 3.0.0 damaged, in these steps:

    rows = pa.table({"id": [f"k{n}" for n in range(20)], "n": range(20)})
    table = lance.write_dataset(rows, "t.lance", enable_stable_row_ids=True, max_rows_per_file=5)
    table.create_scalar_index("id", "BTREE")
    table.insert(pa.table({"id": ["other"], "n": [100]}))
    table.insert(pa.table({"id": ["k7"], "n": [107]}))
    table.optimize.optimize_indices()
    table.insert(pa.table({"id": ["another"], "n": [101]}))
    table.optimize.compact_files()
    table = lance.dataset("t.lance")
    table.insert(pa.table({"id": ["last"], "n": [102]}))
    table.optimize.optimize_indices()
"""

import tarfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.feed.emit import ScanOptions
from omnifeed.feed.views.rows import view_changes
from omnifeed.store import Halt, open_source
from omnifeed.store.lance import table as table_module
from omnifeed.store.model import Cost
from tests.feed.views.test_views import make_view
from tests.support.writer import GraphWriter


@pytest.fixture
def damaged(tmp_path):
    with tarfile.open(Path(__file__).with_name("damaged-index.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = lance.dataset(tmp_path / "t.lance")
    assert dataset.to_table(filter="id = 'k3'").num_rows == 0
    return dataset


def last_changes(dataset, policy):
    source = open_source(dataset.uri, key=["id"])
    emits = feed.changes(*map(source.snapshot, source.commits()[-2:]), on_duplicate_key=policy)
    return [(row["op"], row["after"]) for emit in emits for row in emit.to_table().to_pylist()]


def test_get_finds_every_row(damaged):
    source = open_source(damaged.uri, key=["id"])
    for id, row in {row["id"]: row for row in damaged.to_table().to_pylist()}.items():
        assert feed.get(source.snapshot(source.head()), "t", id).to_pylist() == [row]


def test_a_key_that_still_has_a_row_is_not_deleted(damaged):
    damaged.delete("n = 7")
    assert last_changes(damaged, "keep_one") == [("update", {"id": "k7", "n": 107})]
    with pytest.raises(Halt, match="lost one row and kept another"):
        last_changes(damaged, "stop")


def test_a_key_that_is_appended_again_is_found(damaged):
    damaged.insert(pa.table({"id": ["k3"], "n": [103]}))
    assert last_changes(damaged, "keep_one") == [("update", {"id": "k3", "n": 103})]
    with pytest.raises(Halt, match="more than one row with the key 'k3'"):
        last_changes(damaged, "stop")


DAMAGE = {
    "all lost": lambda found: found[:0],
    "one lost": lambda found: found[1:],
    "one twice": lambda found: np.append(found[1:], found[-1:]),
    "other rows": lambda found: found + np.uint64(1),
    "no such rows": lambda found: np.append(found + np.uint64(1000), found + np.uint64(1000 << 32)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_graph_gives_the_same_rows_and_views_whatever_its_index_says(tmp_path, monkeypatch, damage):
    names = {"name": pa.string()}
    edges = {"WorksAt": ("Person", "Company", {"role": pa.string()})}
    graph = GraphWriter(tmp_path / "g.omni", {"Person": names, "Company": names}, edges)
    people = [{"id": f"p{n}", "name": f"name {n}"} for n in range(5)]
    jobs = [{"id": f"w{n}", "src": f"p{n}", "dst": "c"} for n in range(4)]
    graph.commit(append={"Person": people, "Company": [{"id": "c", "name": "old"}], "WorksAt": jobs})
    graph.optimize()
    graph.commit(upsert={"Company": [{"id": "c", "name": "new"}]})
    look_up = table_module.look_up
    monkeypatch.setattr(table_module, "look_up", lambda *given: DAMAGE[damage](look_up(*given)))

    source = open_source(graph.path)
    before, after = map(source.snapshot, source.commits()[-2:])
    view = make_view(["WorksAt"], after)
    emits = view_changes((view, before), (view, after), ScanOptions(), Cost())
    changes = [(row["op"], row["key"]["id"]) for emit in emits for row in emit.to_table().to_pylist()]
    assert changes == [("update", job["id"]) for job in jobs]
    source = open_source(graph.path)
    assert feed.get(source.snapshot(source.head()), "Person", "p2").to_pylist() == [people[2]]
