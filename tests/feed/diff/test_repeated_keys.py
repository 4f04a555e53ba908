"""Random histories with repeated keys, against brute force: a key's row is the last that pylance reads of it."""

import random
import uuid
from collections import Counter
from itertools import pairwise

import lance
import pyarrow as pa
import pytest

from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import Halt, open_source
from omnifeed.store.model import Cost
from tests.support.memory import InMemory
from tests.support.tables import restore, write

KEYS = {"number": ["id"], "text": ["name"], "composite": ["tenant", "name"]}


class History:
    """Each row has a `v` of its own, so a before image from the wrong row of a key shows."""

    def __init__(self, path, seed, keys=12):
        self.path, self.random, self._written = path, random.Random(seed), 0
        self._names = [str(uuid.UUID(int=self.random.getrandbits(128))) for _ in range(keys)]
        write(path, self._rows(range(6)), max_rows_per_file=4)

    def change(self):
        dataset, pick = lance.dataset(self.path), self.random.randrange
        some = f"v % 5 = {pick(5)}"
        match pick(10):
            case 0 | 1 | 2:
                ids = [pick(len(self._names)) for _ in range(self.random.choice([1, 1, 2, 5]))]
                write(self.path, self._rows(ids), max_rows_per_file=4)
            case 3 | 4:
                dataset.delete(some)
            case 5:
                dataset.update({"v": "v + 1001"}, some)
            case 6:
                self._patch(dataset, pick(len(self._names)))
            case 7 | 8:
                dataset.optimize.compact_files(target_rows_per_fragment=pick(2, 6), num_threads=1)
            case _:
                restore(self.path, pick(dataset.version) + 1)

    def _patch(self, dataset, id):
        """Writes one column in place, so the rows keep their addresses."""
        self._written += 1
        dataset.merge_insert("id").when_matched_update_all().execute(
            pa.table({"id": [id], "v": [self._written]})
        )

    def _rows(self, ids):
        self._written += len(ids)
        return {
            "id": list(ids),
            "tenant": [id % 2 for id in ids],
            "name": [self._names[id // 2 * 2 if id % 4 == 1 else id] for id in ids],
            "v": range(self._written - len(ids), self._written),
        }


def stored(path, version, key, where):
    """(key, row) for each row that passes the filter, by rising address."""
    dataset = lance.dataset(path, version=version)
    rows = dataset.to_table(filter=where, with_row_address=True).sort_by("_rowaddr").drop_columns("_rowaddr")
    return [(tuple(row[name] for name in key), row) for row in rows.to_pylist()]


def changes_between(before, after, policy, where):
    options = ScanOptions(on_duplicate_key=policy, where_before=where, where_after=where)
    emits = diff_tables(before, after, options, Cost()).emits
    return [row for emit in emits for row in emit.to_table().to_pylist()]


def replayed(rows, changes):
    rows = dict(rows)
    for change in changes:
        key = tuple(change["key"].values())
        assert change["before"] == rows.pop(key, None)
        if change["after"]:
            rows[key] = change["after"]
    return rows


def versions(path, key):
    source = open_source(path, key=key)
    return {int(commit.id): source.snapshot(commit).pin("t").open() for commit in source.commits()}


@pytest.mark.parametrize("where", [None, "v % 3 != 0"])
@pytest.mark.parametrize("kind", KEYS)
def test_keep_one_leads_from_each_version_to_any_other(tmp_path, kind, where):
    history, key = History(path := tmp_path / "t.lance", f"{kind} {where}"), KEYS[kind]
    for _ in range(25):
        history.change()
    tables = versions(path, key)
    rows = {number: stored(path, number, key, where) for number in tables}
    assert any(len(dict(each)) < len(each) for each in rows.values())
    far_apart = [history.random.sample(list(tables), 2) for _ in range(5)]
    for old, new in [*pairwise(tables), *far_apart]:
        changes = changes_between(tables[old], tables[new], "keep_one", where)
        assert replayed(rows[old], changes) == dict(rows[new]), (old, new)


@pytest.mark.parametrize(("kind", "where"), [("number", None), ("text", "v % 3 != 0"), ("composite", None)])
def test_stop_halts_at_exactly_the_commits_that_repeat_a_key(tmp_path, kind, where):
    history, key = History(path := tmp_path / "t.lance", kind, keys=24), KEYS[kind]
    lance.dataset(path).delete("id % 4 = 1")
    source, outcomes = open_source(path, key=key), Counter()
    for _ in range(30):
        old = lance.dataset(path).version
        history.change()
        new = lance.dataset(path).version
        before, after = (source.snapshot(number).pin("t").open() for number in (old, new))
        rows = stored(path, new, key, where)
        is_unique = len(dict(rows)) == len(rows)
        outcomes[is_unique] += 1
        if is_unique:
            changes = changes_between(before, after, "stop", where)
            assert replayed(stored(path, old, key, where), changes) == dict(rows)
        else:
            with pytest.raises(Halt, match="has more than one row with the key"):
                changes_between(before, after, "stop", where)
            restore(path, old)
    assert len(outcomes) == 2


@pytest.mark.parametrize("seed", range(2))
def test_before_images_add_up_across_restarts(tmp_path, seed):
    history = History(path := tmp_path / "t.lance", seed)
    settings = {"source.key": ["id"], "on_duplicate_key": "keep_one", "kafka.max_transaction_events": 2}
    connector = InMemory(path, settings)
    for _ in range(5):
        connector.run(steps=history.random.randrange(1, 6))
        for _ in range(4):
            history.change()
    connector.run()
    events = connector.published.events("table.t")
    changes = [event | {"key": {"id": (event["after"] or event["before"])["id"]}} for event in events]
    assert replayed({}, changes) == dict(stored(path, None, ["id"], None))


def test_a_compaction_publishes_only_the_keys_whose_rows_it_moves_past_each_other(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1, 2], "v": ["old", "old"]})
    write(path, {"id": [2], "v": ["new"]})
    dataset = write(path, {"id": [1, 3, 4, 5], "v": ["new"] * 4})
    dataset.optimize.compact_files(target_rows_per_fragment=3)
    tables = versions(path, ["id"])
    (change,) = changes_between(tables[3], tables[dataset.version], "keep_one", None)
    assert (change["before"], change["after"]) == ({"id": 1, "v": "new"}, {"id": 1, "v": "old"})
