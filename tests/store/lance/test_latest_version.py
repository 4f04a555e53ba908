"""An idle poll of a disk lists the versions only if their folder was touched, or after a long time."""

import shutil
from datetime import timedelta
from time import sleep

import lance
import pyarrow as pa
import pytest

from omnifeed.store import clock, open_source
from omnifeed.store.errors import Halt, Replaced, Unreachable
from omnifeed.store.lance.dataset import Dataset
from omnifeed.store.storage import Storage
from tests.simulation.clock import ManualClock
from tests.support.branch_writer import BranchWriter
from tests.support.writer import GraphWriter


class Followed:
    """A table of one version, and a source that has been idle on it for a few seconds."""

    def __init__(self, path, time):
        self.path, self._time = path, time
        self.append()
        self.source = open_source(path, key=["id"])
        self.position = self.source.head()
        self.idle(3)
        sleep(0.02)  # Until the file system's clock has ticked.

    def append(self):
        return lance.write_dataset(
            pa.table({"id": [1]}), self.path, mode="append" if self.path.exists() else "create"
        )

    def idle(self, seconds):
        """Polls once a second, and returns the last head's version."""
        for _ in range(seconds):
            self._time.advance(1)
            head = self.source.head()
        return head.version

    def hide_version_3_behind_a_cleanup(self):
        """The known version stays and the next is gone, so only a listing can show that there is a third."""
        lance.dataset(self.path).tags.create("kept", 1)
        self.append()
        self.append().cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)


@pytest.fixture
def follow(tmp_path):
    time = ManualClock()
    with clock.using(time):
        yield lambda: Followed(tmp_path / "people.lance", time)


def test_an_untouched_folder_is_listed_four_times_a_minute(follow, monkeypatch):
    table, listings, latest = follow(), [], Dataset.latest
    monkeypatch.setattr(Dataset, "latest", lambda dataset: listings.append(dataset) or latest(dataset))
    assert table.idle(60) == 1
    assert len(listings) == 4


def test_a_version_behind_a_cleanup_is_found_by_the_next_poll(follow):
    table = follow()
    table.hide_version_3_behind_a_cleanup()
    assert table.idle(1) == 3


def test_a_table_that_is_made_again_is_noticed_by_the_next_poll(follow):
    table = follow()
    shutil.rmtree(table.path)
    table.append()
    table.idle(1)
    with pytest.raises(Replaced):
        table.source.commits(table.position)


def test_a_mount_whose_folders_keep_their_time_only_delays_what_takes_a_listing(follow, monkeypatch):
    monkeypatch.setattr(Storage, "changed_at", lambda storage, folder: 1)
    table = follow()
    table.hide_version_3_behind_a_cleanup()
    assert (table.idle(1), table.idle(14)) == (1, 3)
    table.idle(3)
    table.append()
    assert table.idle(1) == 4


def test_a_poll_that_fails_after_its_listing_is_made_again(follow, monkeypatch):
    def fail(dataset, number):
        raise Unreachable("Down.")

    table = follow()
    table.hide_version_3_behind_a_cleanup()
    with monkeypatch.context() as patch:
        patch.setattr(Dataset, "read", fail)
        for _ in range(2):
            with pytest.raises(Unreachable):
                table.idle(1)
    assert table.idle(1) == 3


def test_the_deletion_of_a_graphs_followed_branch_is_noticed_by_the_next_poll(tmp_path):
    graph, time = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int32()}}), ManualClock()
    graph.commit(append={"Person": [{"id": "ada"}]})
    BranchWriter(graph, "dev")
    with clock.using(time):
        source = open_source(graph.path, branch="dev")
        for _ in range(3):
            time.advance(1)
            source.head()
        (graph.path / "__manifest/_refs/branches/dev.json").unlink()
        time.advance(1)
        with pytest.raises(Halt, match="deleted"):
            source.head()
