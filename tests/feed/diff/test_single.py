"""A one-row commit is compared without a sort, and gives what the general path would."""

import lance
import pytest

from omnifeed.feed.diff import keyed, tables, version_scan
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import open_source
from omnifeed.store.model import Cost
from tests.support.tables import merge, write


def row(id, text):
    return {"id": [id], "text": [text]}


@pytest.mark.parametrize("policy", ["unchecked", "stop", "keep_one"])
def test_single_changes_equal_those_of_the_general_path(tmp_path, monkeypatch, policy):
    write(path := tmp_path / "t.lance", {"id": ["a", "b", "c"], "text": ["x", None, "z"]})
    merge(path, row("d", "new"))
    merge(path, row("b", "changed"))
    merge(path, row("b", "changed"))
    lance.dataset(path).delete("id = 'a'")
    lance.dataset(path).update({"id": "'e'"}, "id = 'c'")
    source, sorts = open_source(path, key=["id"]), []
    versions = [source.snapshot(commit).pin("t").open() for commit in source.commits()]
    sort = version_scan.sort_batches
    monkeypatch.setattr(version_scan, "sort_batches", lambda *given: sorts.append(1) or sort(*given))

    def changes(at):
        sorts.clear()
        diff = tables.diff_tables(*versions[at : at + 2], ScanOptions(on_duplicate_key=policy), Cost())
        return [(emit.order, emit.to_table()) for emit in diff.emits], bool(sorts)

    quick, was_sorted = zip(*map(changes, range(5)), strict=True)
    assert was_sorted == (False, False, False, False, True)
    assert [[op for _, rows in emits for op in rows["op"].to_pylist()] for emits in quick] == [
        ["insert"],
        ["update"],
        [],
        ["delete"],
        ["delete", "insert"],
    ]
    monkeypatch.setattr(keyed, "single_change", lambda *_: None)
    assert [changes(at)[0] for at in range(5)] == list(quick)
