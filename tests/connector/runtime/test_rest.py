"""An idle runner is polled seldom, for as long as its watcher hears of every commit."""

import queue
import sys
import threading
from contextlib import closing

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.pipeline.options import Options
from omnifeed.connector.runtime import rest, scheduler
from omnifeed.connector.runtime.runner import FOLLOW, Runner
from omnifeed.connector.runtime.target import SinkTarget
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.turns.watcher import Watcher
from tests.support.memory import Collecting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of new files.")


def write(folder, id, table="t"):
    lance.write_dataset(pa.table({"id": [id]}), folder / f"{table}.lance", mode="append")


class Pausable(SinkTarget):
    pauses = Pauses()


@pytest.fixture
def published():
    return queue.SimpleQueue()


@pytest.fixture
def runner(tmp_path, published, monkeypatch):
    monkeypatch.setattr(rest, "_SETTLE_SECONDS", 1e-9)
    write(tmp_path, 0)
    settings = load_settings(flags={"source.uri": str(tmp_path), "source.key": ["id"], "start": "now"})
    target = Pausable(settings.open_source(), Collecting(settings, published.put))
    with closing(Runner(settings, Metrics("t"), target, Options(), FOLLOW, watcher=Watcher())) as runner:
        yield runner


def rests_after_polls(runner, resting, count):
    for _ in range(count):
        runner.poll()
        resting.polled()
    assert runner.failure is None
    return resting.is_resting


@pytest.mark.parametrize("table", ["t", "new"])
def test_it_rests_again_after_a_reported_commit_or_a_new_table(runner, tmp_path, table):
    resting = rest.Rest(runner, runner.watcher)
    assert rests_after_polls(runner, resting, 3)
    write(tmp_path, 1, table)
    assert not rests_after_polls(runner, resting, 1)
    assert rests_after_polls(runner, resting, 3)


def test_it_rests_no_more_after_a_commit_that_was_not_reported(runner, tmp_path, published):
    resting = rest.Rest(runner, runner.watcher)
    assert rests_after_polls(runner, resting, 3)
    write(tmp_path, 1)
    assert runner.watcher._inotify.read(0)  # As on a network volume, the watcher gets no event.
    assert not rests_after_polls(runner, resting, 5)
    assert published.qsize() == 1


def test_catching_up_after_a_pause_is_no_missed_commit(runner, tmp_path, published):
    resting = rest.Rest(runner, runner.watcher)
    assert rests_after_polls(runner, resting, 3)
    runner.target.pauses = Pauses().changed("t", 0, is_paused=True)
    write(tmp_path, 1)
    assert rests_after_polls(runner, resting, 4) and published.empty()
    runner.target.pauses = runner.pauses.changed("t", 1, is_paused=False)
    assert rests_after_polls(runner, resting, 4) and published.qsize() == 1


def test_a_commit_ends_the_rest_at_once(runner, tmp_path, published, monkeypatch):
    monkeypatch.setattr(scheduler, "_RESTING_POLL_SECONDS", 3600)
    intervals, every = queue.SimpleQueue(), scheduler.Schedule.every

    def noting(schedule, seconds, call):
        every(schedule, seconds, call)
        if call.__name__ == "poll":
            intervals.put(seconds)

    def commit_while_it_rests():
        try:
            seen.extend(intervals.get(timeout=30) for _ in range(2))
            write(tmp_path, 1)
            seen.extend([len(published.get(timeout=30)), intervals.get(timeout=30)])
        finally:
            runner.ask_to_stop()

    seen = []
    monkeypatch.setattr(scheduler.Schedule, "every", noting)
    threading.Thread(target=commit_while_it_rests).start()
    scheduler.serve(runner, 0.01, may_rest=True)
    assert seen == [0.01, 3600, 1, 0.01]


def test_a_request_wakes_a_resting_runner(runner, monkeypatch):
    resting = rest.Rest(runner, runner.watcher)
    assert rests_after_polls(runner, resting, 3)
    resting.watched()
    assert not runner.watcher.wait(0)
    monkeypatch.setattr(runner.target, "requests", lambda: ["a request"])
    resting.watched()
    assert runner.watcher.wait(0)


@pytest.mark.parametrize(
    ("chosen", "rests"),
    [({}, True), ({"poll_interval": "100ms"}, False), ({"source.branches": ["*"]}, False)],
)
def test_a_chosen_interval_is_kept_and_branches_are_polled(chosen, rests):
    assert rest.may_rest(load_settings(flags=chosen)) is rests
