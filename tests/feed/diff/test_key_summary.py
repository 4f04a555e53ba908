"""What looking up keys costs, in reads and rows, and what its summaries hold."""

import random
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.feed.diff import key_summary, lookup
from omnifeed.feed.diff.key_hashes import hash_keys
from omnifeed.feed.diff.key_summary import KeySummary
from omnifeed.feed.diff.lookup import KeyFinder
from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.feed.sort.keys import encode_keys
from omnifeed.store import Halt, open_source
from omnifeed.store.errors import Unreachable
from omnifeed.store.model import Cost
from omnifeed.store.scratch import ScratchArrays
from tests.support.tables import write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def uuids(numbers):
    return [str(uuid.uuid5(uuid.NAMESPACE_OID, str(number))) for number in numbers]


def rows_of(numbers):
    return {"tenant": [0] * len(numbers), "id": uuids(numbers), "n": numbers}


def table_at(source, version):
    return source.snapshot(version).pin("t").open()


def cost_of(source, version, policy="stop"):
    cost, options = Cost(), ScanOptions(on_duplicate_key=policy)
    assert list(diff_tables(table_at(source, version - 1), table_at(source, version), options, cost).emits)
    return cost


def runs_of(table):
    return KeySummary.of(table, table.key).runs_for(table, set(table.fragments), (), Cost())


@pytest.mark.parametrize("policy", ["stop", "keep_one"])
@pytest.mark.parametrize("key", [["id"], ["tenant", "id"]])
def test_keys_are_read_once_and_later_commits_read_nothing_more(path, key, policy):
    write(path, rows_of(range(3000)), max_rows_per_file=100)
    write(path, rows_of([3000]))
    write(path, rows_of([3001])).delete("n = 1234")
    write(path, rows_of(range(4000, 5000)))
    write(path, rows_of([5000])).update({"n": "-1"}, "n = 77")
    checked, unchecked = (open_source(path, key=key) for _ in range(2))
    assert cost_of(checked, 2, policy).rows == 1 + 3000
    assert cost_of(unchecked, 2, "unchecked").rows == 1
    for version in range(3, 8):
        ours, least = cost_of(checked, version, policy), cost_of(unchecked, version, "unchecked")
        assert ours.rows == least.rows and ours.reads <= least.reads


def test_an_update_under_stop_reads_no_other_key(path):
    write(path, rows_of(range(100))).update({"n": "-1"}, "n = 7")
    assert cost_of(open_source(path, key=["id"]), 2).rows == 2


def test_a_repeated_key_costs_only_its_own_rows(path):
    write(path, rows_of(range(3000)))
    write(path, rows_of([3000]))
    write(path, rows_of([1234]))
    source = open_source(path, key=["id"])
    cost_of(source, 2, "keep_one")
    cost = cost_of(source, 3, "keep_one")
    assert cost.rows <= 4 and cost.duplicates == 1


def test_fragments_that_come_one_by_one_make_few_runs(path):
    write(path, {"id": range(300)}, max_rows_per_file=1)
    table = table_at(open_source(path, key=["id"]), 1)
    summary = KeySummary.of(table, table.key)
    for count in range(1, 301):
        assert len(summary.runs_for(table, set(table.fragments[:count]), (), Cost())) <= count.bit_length()
    found = KeyFinder(table, table.key, Cost()).possible_addresses(encode_keys([pa.array(range(0, 300, 7))]))
    assert found.tolist() == [id << 32 for id in range(0, 300, 7)]


def test_a_summary_does_not_grow_with_overwrites(path, monkeypatch):
    monkeypatch.setattr(key_summary, "_SPARE_ROWS", 0)
    for turn in range(10):
        write(path, {"id": range(turn, turn + 100)}, "overwrite")
    source = open_source(path, key=["id"])
    for turn in range(10):
        assert sum(run.rows for run in runs_of(table_at(source, turn + 1))) <= 400
        found = [feed.get(source.snapshot(turn + 1), "t", id).num_rows for id in (turn - 1, turn, turn + 99)]
        assert found == [0, 1, 1]


def test_a_fragment_larger_than_a_run_is_found_from_the_scratch_file_by_several_threads(path, monkeypatch):
    monkeypatch.setattr(key_summary, "RUN_ROWS", 40_000)
    ids = np.random.default_rng(0).permutation(100_000)
    write(path, {"id": ids})
    table, cost = table_at(open_source(path, key=["id"]), 1), Cost()
    table.version.dataset.storage.caches.scratch = ScratchArrays(memory=0)

    def addresses(start):
        wanted = encode_keys([pa.array(ids[start::10_000])])
        return KeyFinder(table, table.key, cost).possible_addresses(wanted).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(addresses, range(4))) == [list(range(n, 100_000, 10_000)) for n in range(4)]
    assert cost.rows == 100_000
    assert max(run.rows for run in runs_of(table)) <= 40_000


def test_a_column_that_takes_the_name_of_the_key_is_read_anew(path):
    dataset = write(path, {"id": [1], "other": [2]})
    dataset.drop_columns(["id"])
    dataset.alter_columns({"path": "other", "name": "id"})
    source = open_source(path, key=["id"])
    found = [feed.get(source.snapshot(version), "t", id).num_rows for version in (1, 3) for id in (1, 2)]
    assert found == [1, 0, 0, 1]


def test_a_warm_check_makes_no_request_to_object_storage(path, s3, name):
    write(path, rows_of(range(300)), max_rows_per_file=100)
    write(path, rows_of([300]))
    write(path, rows_of([301])).delete("n = 7")
    uri, requests = s3.upload(path, f"{name}/t.lance"), {}
    with s3.proxy() as proxy:
        for policy in ("stop", "unchecked"):
            source = open_source(uri, key=["id"], storage_options=proxy.reader.storage_options)
            cost_of(source, 2, policy)
            proxy.requests.clear()
            for version in (3, 4):
                cost_of(source, version, policy)
            requests[policy] = len(proxy.requests)
    assert 0 < requests["stop"] <= requests["unchecked"]


def test_keys_with_equal_hashes_are_told_apart(path, monkeypatch):
    for module in (key_summary, lookup):
        monkeypatch.setattr(module, "hash_keys", lambda order: np.zeros(len(order), np.uint64))
    write(path, {"id": range(1000)})
    write(path, {"id": [1000]})
    write(path, {"id": [7]})
    source = open_source(path, key=["id"])
    cost_of(source, 2)
    with pytest.raises(Halt, match="more than one row with the key 7"):
        cost_of(source, 3)


def test_a_read_that_was_cancelled_is_made_again(path):
    write(path, {"id": range(1000), "n": range(1000)})
    table = table_at(open_source(path, key=["id"]), 1)
    wanted = encode_keys([pa.array([7])])
    with pytest.raises(Unreachable, match="ended before it had finished"):
        KeyFinder(table, table.key, Cost(is_cancelled=lambda: True)).possible_addresses(wanted)
    assert KeyFinder(table, table.key, Cost()).possible_addresses(wanted).tolist() == [7]


def test_a_compaction_without_repeats_reads_only_keys_and_only_under_keep_one(path):
    texts = [random.Random(n).randbytes(500).hex() for n in range(1000)]
    write(path, {"id": range(1000), "text": texts}, max_rows_per_file=500).optimize.compact_files()
    source, costs = open_source(path, key=["id"]), {"stop": Cost(), "keep_one": Cost()}
    tables = table_at(source, 1), table_at(source, lance.dataset(path).version)
    for policy, cost in costs.items():
        assert list(diff_tables(*tables, ScanOptions(on_duplicate_key=policy), cost).emits) == []
    assert costs["stop"].bytes == 0 < costs["keep_one"].bytes < 100_000


def test_a_hash_depends_on_its_key_alone_and_similar_keys_differ():
    keys = [bytes(length) for length in range(40)] + [b"a" * 8 + b"b" * 8, b"b" * 8 + b"a" * 8]
    keys += [b"tenant/%d/item/%d" % (n % 300, n // 300) for n in range(90_000)]
    array = pa.array(keys)
    hashes = hash_keys(array)
    assert len(set(hashes.tolist())) == len(keys)
    assert [hash_keys(array[at : at + 1])[0] for at in range(50)] == hashes[:50].tolist()


def test_scratch_arrays_use_freed_room_again_and_keep_the_others_intact(tmp_path, monkeypatch):
    with open(tmp_path / "scratch", "w+b") as file:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
        scratch, kept = ScratchArrays(memory=10_000), {}
        for turn in range(100):
            values = np.arange(1000 + turn, dtype=np.uint64) + turn
            kept[turn % 4] = scratch.keep(values), values
            assert all(np.array_equal(read(), wanted) for read, wanted in kept.values())
        assert 0 < (tmp_path / "scratch").stat().st_size < 200_000


def test_a_scratch_folder_that_cannot_be_written_halts_with_advice(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(Halt, match="set TMPDIR"):
        ScratchArrays(memory=0).keep(np.zeros(1000, np.uint64))


def test_branches_share_the_summary_of_their_table_and_still_have_their_own_keys(path, monkeypatch):
    monkeypatch.setattr(key_summary, "_SPARE_ROWS", 0)
    main = write(path, rows_of(range(3000)))
    for name, mode, first in [("a", "append", 3000), ("b", "append", 3000), ("small", "overwrite", 7)]:
        branch = lance.write_dataset(pa.table(rows_of([first])), main.create_branch(name), mode=mode)
        lance.write_dataset(pa.table(rows_of([3000])), branch, mode="append")
    write(path, rows_of([5000]))
    write(path, rows_of([3000]))
    source = open_source(path, key=["id"])
    branches = source.only_partition().branch_list()
    branches.names()
    a, b, small = (branches.open(name).partition for name in ("a", "b", "small"))

    assert cost_of(source, 2).rows == 1 + 3000
    assert max(cost_of(a, 2).rows, cost_of(b, 2).rows, cost_of(small, 3).rows, cost_of(source, 3).rows) <= 2
    with pytest.raises(Halt, match="more than one row with the key"):
        cost_of(a, 3)
