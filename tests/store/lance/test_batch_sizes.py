"""No read decodes or fetches much at once, wherever the long values lie and however they are stored."""

import shutil

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector.scan import scanner
from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.feed.sort.merge import ORDER
from omnifeed.feed.sort.sorter import sort_batches
from omnifeed.store import open_source
from omnifeed.store.lance import batch_sizes
from omnifeed.store.lance.table import LanceTable
from omnifeed.store.model import Cost
from tests.support.memory import InMemory
from tests.support.tables import write

ROWS, LONG, LONG_BYTES = 3000, range(1001, 1101), 40_000
RANDOM = np.random.default_rng(0)
VALUES = {
    "random text": (lambda n: f"note {n}", lambda n: RANDOM.bytes(LONG_BYTES // 2).hex()),
    "compressible text": (lambda n: f"note {n}", lambda n: f"{n}".ljust(LONG_BYTES)),
    "one text repeated": (lambda n: "note", lambda n: "a" * LONG_BYTES),
    "binary": (lambda n: b"%d" % n, lambda n: RANDOM.bytes(LONG_BYTES)),
    "list of numbers": (lambda n: [n / 3], lambda n: RANDOM.random(LONG_BYTES // 8)),
    "list of texts": (lambda n: ["tag"], lambda n: ["t" * 196] * (LONG_BYTES // 200)),
    "struct": (lambda n: {"n": n, "text": f"{n}"}, lambda n: {"n": n, "text": f"{n}".ljust(LONG_BYTES)}),
}


def skewed(kind):
    short, long = VALUES[kind]
    return pa.table({"id": range(ROWS), "value": [(long if n in LONG else short)(n) for n in range(ROWS)]})


def opened(path, back=0):
    source = open_source(path, key=["id"])
    return source.snapshot(source.commits()[-1 - back]).pin("t").open()


def bound_of(table):
    return batch_sizes.row_bound(
        table.fragments[0], table.version.fields, table.version.dataset.storage, Cost()
    )


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.slow
def test_the_bound_covers_long_rows_that_no_sample_would_find(tmp_path, kind, version):
    write(tmp_path / "t.lance", skewed(kind), data_storage_version=version)
    assert bound_of(opened(tmp_path / "t.lance")) >= LONG_BYTES


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
@pytest.mark.slow
def test_short_values_are_known_to_be_short(tmp_path, version):
    """Otherwise they would be decoded in steps of a few rows, which is several times slower."""
    rows = {
        "id": range(20_000),
        "name": [f"person {n}" for n in range(20_000)],
        "city": [f"city {n % 50}" for n in range(20_000)],
        "country": ["one"] * 20_000,
    }
    if version != "2.0":
        rows |= {
            "tags": [["a", f"{n}"] for n in range(20_000)],
            "to": [f"p{n % 3000}" for n in range(20_000)],
        }
    write(tmp_path / "t.lance", rows, data_storage_version=version)
    assert bound_of(opened(tmp_path / "t.lance")) < 8192


@pytest.mark.parametrize(
    ("kind", "version"),
    [("random text", "2.0"), ("binary", "2.1"), ("binary", "2.2"), ("list of numbers", "2.2")],
)
def test_a_large_page_is_fetched_in_parts_of_equal_bytes(tmp_path, monkeypatch, kind, version):
    monkeypatch.setattr(batch_sizes, "_FETCH_BYTES", 1 << 20)
    rows = skewed(kind)
    write(tmp_path / "t.lance", rows, data_storage_version=version).delete("id % 7 = 0 OR id > 2900")
    table, cost, batches, fetched = opened(tmp_path / "t.lance"), Cost(), [], [0]
    for addresses, batch in table.scan(table.fragments, table.columns, cost):
        assert addresses.tolist() == batch["id"].to_pylist()
        batches.append(batch)
        fetched.append(cost.bytes)
    assert pa.concat_tables(batches).equals(lance.dataset(tmp_path / "t.lance").to_table())
    assert cost.bytes > 3 << 20 and np.diff(fetched).max() < 2 << 20


@pytest.mark.parametrize("fetch", ["scan", "take"])
@pytest.mark.parametrize("kind", ["compressible text", "one text repeated", "list of texts", "struct"])
def test_a_delete_of_long_rows_decodes_a_few_at_a_time(tmp_path, monkeypatch, kind, fetch):
    for module in ("batch_sizes", "table"):
        monkeypatch.setattr(f"omnifeed.store.lance.{module}.DECODE_BYTES", 32 * 50_000)
    decoded, to_batches, take = [], lance.LanceScanner.to_batches, LanceTable.take

    def noted(rows):
        decoded.append(rows.nbytes)
        return rows

    monkeypatch.setattr(lance.LanceScanner, "to_batches", lambda scanner: map(noted, to_batches(scanner)))
    monkeypatch.setattr(LanceTable, "take", lambda *arguments: noted(take(*arguments)))
    write(tmp_path / "t.lance", rows := skewed(kind)).delete("id >= 1000 AND id < 1200")
    before, after = opened(tmp_path / "t.lance", 1), opened(tmp_path / "t.lance")
    emits = diff_tables(before, after, ScanOptions(fetch=fetch), Cost()).emits
    assert pa.concat_tables(emit.before for emit in emits).equals(rows[1000:1200])
    assert max(decoded) < sum(decoded) / 2


def test_a_sort_on_disk_merges_long_rows_a_few_at_a_time():
    """Each run has its long rows at the same keys, so the merge meets them all together."""

    def run(number):
        keys = [b"%05d-%02d" % (n, number) for n in range(2000)]
        return pa.table(
            {ORDER: keys, "value": [b"x" * (10_000 if 500 <= n < 600 else 1) for n in range(2000)]}
        )

    batches = list(sort_batches(map(run, range(12)), 1 << 20))
    assert sum(batch.num_rows for batch in batches) == 24_000
    assert max(batch.nbytes for batch in batches) < 1 << 20


def test_a_damaged_footer_is_left_for_lance_to_report(tmp_path):
    write(tmp_path / "t.lance", {"id": range(100), "text": [f"{n}" for n in range(100)]})
    (file,) = (tmp_path / "t.lance/data").iterdir()
    file.write_bytes(file.read_bytes()[:-40] + b"\xff" * 36 + b"LANC")
    assert bound_of(opened(tmp_path / "t.lance")) == 1 << 20


def test_the_deletes_of_a_reconciling_come_in_batches_of_bounded_bytes(tmp_path):
    write(path := tmp_path / "t.lance", {"id": range(40), "text": ["a" * 400_000] * 40})
    connector = InMemory(path, {"source.key": ["id"], "on_gap": "resnapshot"})
    connector.run()
    shutil.rmtree(path)
    write(path, {"id": [40], "text": ["a"]})
    counts = [len(connector.topics["crm.table.t"]) for _ in connector.steps()]
    assert list(connector.published.replay("table.t")) == [40]
    assert np.diff([40, *counts]).max() <= 2 * 11  # A delete and a tombstone for each row, up to 4 MiB.


def test_memory_is_given_back_after_a_large_read_and_not_after_a_small_one(tmp_path, monkeypatch):
    released, path = [], tmp_path / "t.lance"
    monkeypatch.setattr(scanner, "release_memory", lambda: released.append(True))
    write(path, {"id": range(20)})
    connector = InMemory(path, {"source.key": ["id"], "kafka.max_transaction_events": 2})
    connector.run()
    assert len(released) == 1
    write(path, {"id": [20]})
    connector.run()
    assert len(released) == 1
