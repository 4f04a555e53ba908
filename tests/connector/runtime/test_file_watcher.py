"""A commit on a disk is published without waiting for the next poll."""

import queue
import shutil
import sys
import threading
from contextlib import closing

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.runtime.scheduler import call_on_commits
from omnifeed.connector.turns.watcher import Watcher
from tests.support.cli import Connector
from tests.support.writer import GraphWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of new files.")


def graph(folder):
    writer = GraphWriter(folder / "crm.omni", {"Person": {"age": pa.int32()}})
    return writer.path, lambda id: writer.commit(append={"Person": [{"id": id}]})


def table(folder):
    path = folder / "docs.lance"
    return path, lambda id: lance.write_dataset(pa.table({"id": [id]}), path, mode="append")


def tables(folder):
    return folder, table(folder)[1]


@pytest.mark.parametrize("make", [graph, table, tables])
def test_a_commit_is_published_before_the_next_poll(make, tmp_path, kafka, name):
    (tmp_path / "source").mkdir()
    path, write = make(tmp_path / "source")
    write("first")
    settings = {"poll_interval": "1h"} | ({} if make is graph else {"source.key": ["id"]})
    with Connector(path, kafka.brokers, name, settings).start(tmp_path) as running:
        running.wait_ready()
        running.wait_until(lambda: running.metric("transactions_total", outcome="committed"), "it started")
        written = iter(range(1000))

        def heard():
            write(f"n{next(written)}")  # Until the folder is watched.
            return running.metric("events_total", op="insert")

        running.wait_until(heard, "a commit is published")


@pytest.fixture
def listening(tmp_path):
    """Gives a function that makes manifests in a watched folder, and says whether a call came of one."""
    folder, calls, stop = tmp_path / "_versions", queue.SimpleQueue(), threading.Event()
    watcher = Watcher()

    def listen(spacing):
        watcher.follow({"t": [str(folder)]})
        call_on_commits(lambda: calls.put(True), watcher, spacing, stop)

        def heard(tries=30):
            for _ in range(tries):
                (folder / f"{len(list(folder.iterdir()))}.manifest").touch()
                try:
                    return calls.get(timeout=0.3)
                except queue.Empty:
                    pass
            return False

        return folder, heard

    yield listen
    stop.set()
    watcher.close()


def test_a_folder_is_watched_once_it_exists_and_again_when_it_is_made_again(tmp_path):
    folder = tmp_path / "_versions"
    with closing(Watcher()) as watcher:
        watcher.follow({"t": [str(folder)]})
        for _ in range(2):
            assert not watcher.wait(0)
            folder.mkdir()
            assert watcher.wait(0)  # A commit may have come before the watch.
            (folder / "1.json").touch()
            assert not watcher.wait(0)
            (folder / "1.manifest").touch()
            assert watcher.wait(0)
            shutil.rmtree(folder)


def test_calls_keep_their_distance(listening):
    folder, heard = listening(3600)
    folder.mkdir()
    assert heard()
    heard(tries=2)  # The first call may have come of the new watch, and not of a manifest.
    assert not heard(tries=2)
