"""What a version's manifest says about its transaction, its fields and their files."""

import shutil

import lance
import pyarrow as pa

from store.lance.dataset import Dataset
from store.storage import Storage


def latest(path):
    dataset = Dataset(Storage(str(path)), str(path))
    return dataset.version(dataset.latest())


def test_operations_have_their_names(tmp_path):
    path, rows = tmp_path / "t.lance", pa.table({"id": [1, 2]})
    table = lance.write_dataset(rows, path, max_rows_per_file=1)
    steps = {
        "append": lambda: table.insert(rows),
        "delete": lambda: table.delete("id = 1"),
        "update": lambda: table.update({"id": "3"}, "id = 2"),
        "merge": lambda: table.add_columns({"twice": "id * 2"}),
        "project": lambda: table.drop_columns(["twice"]),
        "config": lambda: table.update_config({"a": "b"}),
        "rewrite": lambda: (table.insert(pa.table({"id": [4]})), table.optimize.compact_files()),
        "restore": lambda: table.checkout_version(1).restore(),
        "overwrite": lambda: lance.write_dataset(rows, path, mode="overwrite"),
    }
    for name, step in steps.items():
        step()
        assert latest(path).transaction.operation == name


def test_nested_fields_have_ids_and_places_that_survive_a_move(tmp_path):
    roles = pa.array([[("editor", 1)]], pa.map_(pa.string(), pa.int64()))
    rows = pa.table({"id": [1], "people": [[{"email": "x"}]], "roles": roles})
    table = lance.write_dataset(rows, tmp_path / "t.lance", data_storage_version="2.2")
    table.add_columns(pa.field("empty", pa.int64()))
    (file,) = table.get_fragments()[0].data_files()
    shutil.move(tmp_path / "t.lance", tmp_path / "moved.lance")
    version = latest(tmp_path / "moved.lance")
    places = {path: version.fragments[0].place_of(id) for path, id in version.field_ids.items()}
    assert places == {
        ("id",): (file.path, 0),
        ("people",): None,
        ("people", "item"): None,
        ("people", "item", "email"): (file.path, 1),
        ("roles",): None,
        ("roles", "entries"): None,
        ("roles", "entries", "key"): (file.path, 2),
        ("roles", "entries", "value"): (file.path, 3),
        ("empty",): None,
    }
