"""Rows that wait in a table's MemWAL are lag until they are merged and published."""

import uuid

import lance
import pyarrow as pa
import pytest
from lance.mem_wal import CompactedSsTable

from omnifeed.connector.ops.caught_up import HeadsToReach
from omnifeed.connector.runtime.lag import Lag, Unmerged
from omnifeed.connector.settings.model import Settings
from omnifeed.store import open_source
from tests.support.cli import Connector, Samples
from tests.support.memory import InMemory
from tests.support.reading import Spy
from tests.support.s3 import BUCKET
from tests.support.tables import summary, write

KEY = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})
SCHEMA = pa.schema([KEY, ("v", pa.string())])
SHARD, OTHER_SHARD = str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=2, version=4))


def rows(*ids):
    return pa.table({"id": ids, "v": ["new"] * len(ids)}, SCHEMA)


def put(path, *ids, shard=SHARD):
    with lance.dataset(path).mem_wal_writer(shard) as writer:
        writer.put(rows(*ids))


def merge(path, generation, *ids, shard=SHARD):
    table = lance.dataset(path)
    builder = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    # Lance 14 has one folder for the log, and 15 gives each log an id.
    log = {name: value for name, value in table.mem_wal_index_details().items() if name == "dir_id"}
    builder.mark_sstables_as_compacted([CompactedSsTable(shard, generation)], **log).execute(rows(*ids))


def waiting(source):
    source.head()
    return source.only_partition().unmerged_writes()


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "t.lance", rows(1)).initialize_mem_wal()
    return tmp_path / "t.lance"


def test_rows_wait_from_the_log_until_their_merge(path):
    source = open_source(path)
    with lance.dataset(path).mem_wal_writer(SHARD) as writer:
        assert not waiting(source)
        writer.put(rows(2))
        assert waiting(source) == {(SHARD, 1)}
    assert waiting(source) == {(SHARD, 1)}
    put(path, 3)
    put(path, 4, shard=OTHER_SHARD)
    for hint in path.glob("*mem_wal/*/manifest/version_hint.json"):
        hint.unlink()
    assert waiting(source) == {(SHARD, 1), (SHARD, 2), (OTHER_SHARD, 1)}
    merge(path, 1, 2)
    merge(path, 1, 4, shard=OTHER_SHARD)
    assert waiting(source) == {(SHARD, 2)}
    merge(path, 2, 3)
    with lance.dataset(path).mem_wal_writer(SHARD):  # It leaves an entry without rows.
        assert not waiting(source)


def test_a_table_without_a_log_costs_no_read(tmp_path, monkeypatch):
    write(tmp_path / "t.lance", rows(1)).create_scalar_index("id", "BTREE")
    source = open_source(tmp_path / "t.lance")
    source.head()
    spy = Spy(monkeypatch)
    assert not source.only_partition().unmerged_writes()
    assert not spy.calls


def test_a_damaged_log_counts_as_lag(path):
    put(path, 2)
    merge(path, 1, 2)
    for manifest in path.glob("*mem_wal/*/manifest/*.binpb"):
        manifest.write_bytes(b"\xff")
    assert Unmerged.in_source(open_source(path), None).added_to(Lag(0, None)).commits == 1


def test_a_wait_ends_when_the_rows_that_it_began_with_are_published(path):
    connector = InMemory(path)
    connector.run()
    put(path, 2)
    target = HeadsToReach(Settings.model_validate({"source": {"uri": str(path)}}), open_source(path))
    assert not target.is_reached_by(connector.committed)
    merge(path, 1, 2)
    put(path, 3)
    assert not target.is_reached_by(connector.committed)
    connector.run()
    assert target.is_reached_by(connector.committed)
    assert summary(connector.published.events()) == "r1 c2"


def test_a_table_that_is_left_out_is_not_waited_for(path):
    put(path, 2)
    write(path.with_name("other.lance"), rows(1))
    for settings, is_behind in (({}, True), ({"select.types": ["other"]}, False)):
        connector = InMemory(path.parent, settings)
        connector.run()
        assert bool(Unmerged.in_source(open_source(path.parent), connector.committed).message) == is_behind


def test_no_command_says_that_all_is_published(path, kafka, name, tmp_path):
    connector, stats = Connector(path, kafka.brokers, name), tmp_path / "stats"
    put(path, 2)
    assert "MemWAL" in connector.once("--stats", stats, status=4).messages
    assert Samples(stats.read_text())("lag_commits") == 1
    assert "MemWAL" in connector("status", "--wait", "--timeout", 0, status=4).messages
    assert connector("status", "--json").lines[0]["commits_behind"] == 1
    assert "MemWAL" in connector("check").stdout
    assert not connector("verify", "--json", status=4).lines[0]["ok"]
    merge(path, 1, 2)
    connector.once()
    connector("status", "--wait", "--timeout", 0)
    connector("verify")


def test_the_log_is_read_in_object_storage(s3, name):
    uri = f"s3://{BUCKET}/{name}/t.lance"
    table = lance.write_dataset(rows(1), uri, storage_options=s3.writer.storage_options)
    table.initialize_mem_wal()
    source = open_source(uri, storage_options=s3.reader.storage_options)
    with table.mem_wal_writer(SHARD):
        pass
    with table.mem_wal_writer(SHARD) as writer:
        assert not waiting(source)
        writer.put(rows(2))
        assert waiting(source) == {(SHARD, 1)}
