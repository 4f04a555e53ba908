"""What a poll of a large folder costs, and that it misses nothing."""

import os
import shutil
from contextlib import closing

import pytest

from omnifeed.connector.runtime.lag import measure_lag
from omnifeed.connector.state.codec import decode_checkpoint
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from omnifeed.connector.turns import holds, quiet_tables
from omnifeed.connector.turns.watcher import Watcher
from omnifeed.store import Halt, open_source
from omnifeed.store.lance.dataset import Dataset
from omnifeed.store.plain.table import PlainTable
from tests.support.memory import InMemory, catch_up
from tests.support.tables import Polled, summary, write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(quiet_tables, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(quiet_tables, "_SWEEP_SECONDS", 1e9)
    write(tmp_path / "t0.lance", {"id": [0]})
    for n in range(1, 20):
        shutil.copytree(tmp_path / "t0.lance", tmp_path / f"t{n}.lance")
    return tmp_path


@pytest.fixture
def watcher():
    with closing(Watcher()) as watcher:
        yield watcher


@pytest.fixture
def looked_at(monkeypatch):
    names, commits = [], PlainTable.commits
    monkeypatch.setattr(
        PlainTable, "commits", lambda table, *after: names.append(table.name) or commits(table, *after)
    )
    return names


def test_only_the_tables_that_changed_are_looked_at(folder, looked_at, watcher):
    follower = Polled(folder, watcher, start="now", on_gap="resnapshot")
    assert follower.events() == follower.events() == []
    looked_at.clear()
    assert not follower.poll()
    assert looked_at == []
    write(folder / "t7.lance", {"id": [7]})
    write(folder / "new.lance", {"id": [8]})
    shutil.rmtree(folder / "t3.lance")
    assert summary(follower.events()) == "c8 c7"
    assert set(looked_at) == {"new", "t7"}


def test_a_commit_that_inotify_does_not_report_is_found_and_then_every_table_is_polled(
    folder, looked_at, watcher, monkeypatch
):
    follower = Polled(folder, watcher, start="now")
    assert follower.events() == follower.events() == []
    with monkeypatch.context() as patch:
        patch.setattr(Watcher, "_read", lambda _: None)  # As on a network volume.
        write(folder / "t7.lance", {"id": [7]})
        assert follower.events() == []
        patch.setattr(quiet_tables, "_SWEEP_SECONDS", 1e-9)
        assert summary(follower.events()) == "c7"
    looked_at.clear()
    follower.poll()
    assert len(set(looked_at)) == 20


def test_a_held_table_is_tried_again_although_it_is_quiet(folder, watcher, monkeypatch):
    monkeypatch.setattr(holds, "_FIRST_RETRY_SECONDS", 0)
    connector = InMemory(folder, {"source.key": ["id"], "start": "now"})
    list(connector.steps(watcher=watcher, hold_partitions=True))
    pipeline = connector.pipeline
    assert not pipeline.poll()
    (data,) = (folder / "t7.lance/data").iterdir()
    content = data.read_bytes()
    data.write_bytes(b"")
    connector.operator.asked = [Request("r", Trigger.RESNAPSHOT_ASKED, ("t7",))]
    catch_up(pipeline)
    connector.operator.asked = []
    assert pipeline.state.held.keys() == {"t7"}
    data.write_bytes(content)
    catch_up(pipeline)
    assert not pipeline.state.held
    assert connector.published.replay("table.t7") == {0: {"id": 0}}


def test_lag_is_measured_without_reading_the_backlog(tmp_path, monkeypatch):
    path = tmp_path / "t.lance"
    write(path, {"id": [0]})
    connector = InMemory(path, {"source.key": ["id"]})
    connector.run()
    for id in range(1, 21):
        write(path, {"id": [id]})
    source, reads, read = open_source(path, key="id"), [], Dataset.read
    monkeypatch.setattr(
        Dataset, "read", lambda dataset, number: reads.append(number) or read(dataset, number)
    )
    checkpoint = decode_checkpoint(connector.topics["crm.checkpoint"][-1].value)
    lags = [measure_lag(source, checkpoint) for _ in range(3)]
    assert set(reads) == {1, 2, 21}
    assert {(lag.commits, lag.oldest) for lag in lags} == {(20, source.find(2).created_at / 1e6)}


def test_more_tables_than_the_limit_are_refused_unless_they_are_left_out(folder, monkeypatch):
    monkeypatch.setattr("omnifeed.connector.pipeline.context.MAX_TABLES", 15)
    connector = InMemory(folder, {"source.key": ["id"]})
    with pytest.raises(Halt, match=r"select 20 tables .* at most 15. Divide them"):
        connector.run()
    assert not connector.topics
    assert connector.run({"select.types": ["t1*"]})


def test_a_folder_of_more_than_5000_tables_is_refused(folder):
    for n in range(20, 5001):
        (folder / f"t{n}.lance").symlink_to(folder / "t0.lance")
    connector = InMemory(folder, {"source.key": ["id"]})
    with pytest.raises(Halt, match=r"select 5,001 tables .* at most 5,000. Divide them"):
        connector.run()
    assert not connector.topics


def test_an_unchanged_folder_is_not_listed_at_each_poll_and_a_new_table_is_still_found(folder, monkeypatch):
    source, listings, listdir = open_source(folder, key=["id"]), [], os.listdir
    os.utime(folder, (1, 1))
    for _ in range(2):
        source.partitions()
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    assert len(source.partitions()) == 20 and not listings
    write(folder / "new.lance", {"id": [0]})
    assert "new" in source.partitions()
