"""The runner, on one thread and under a clock that the test moves, and its watcher."""

import os
import sys
import threading
from contextlib import closing
from itertools import pairwise

import pytest

from omnifeed.connector.pipeline.options import Options
from omnifeed.connector.runtime.runner import CATCH_UP, FOLLOW, Runner
from omnifeed.connector.runtime.target import SinkTarget
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.sinks.sink import DiscardingSink, SinkUnreachable
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import Request
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.turns.watcher import Watcher
from omnifeed.store import clock
from omnifeed.store.address import WHOLE
from tests.support.tables import write


class Stepped(clock.Clock):
    now = 0.0

    def monotonic(self):
        return self.now


class Failing(DiscardingSink):
    def __init__(self, failures):
        self.failures, self.failed_at = failures, []

    def write(self, step):
        if len(self.failed_at) < self.failures:
            self.failed_at.append(clock.monotonic())
            raise SinkUnreachable("Down.")
        super().write(step)


class Commanded(SinkTarget):
    pauses, asked = Pauses(), ()

    def requests(self):
        return self.asked


@pytest.fixture
def runner_for(tmp_path):
    write(tmp_path / "t.lance", {"id": [1, 2]})
    settings = Settings.model_validate({"source": {"uri": str(tmp_path / "t.lance"), "key": ["id"]}})

    def make(sink, policy=FOLLOW):
        target = Commanded(settings.open_source(), sink)
        return Runner(settings, Metrics("t", exported=False), target, Options(), policy)

    return make


def test_it_backs_off_and_then_goes_on_from_the_sinks_checkpoint(runner_for):
    sink, time = Failing(8), Stepped()
    with clock.using(time):
        runner = runner_for(sink)
        while time.now < 60:
            runner.poll()
            assert runner.health.unready == (None if sink.committed else "the sink is unreachable")
            time.now += 0.25
    assert [b - a for a, b in pairwise(sink.failed_at)] == [0.25, 0.5, 1, 2, 4, 8, 10]
    assert sink.committed.seq == 2


def test_without_patience_the_first_failure_is_raised(runner_for):
    with pytest.raises(SinkUnreachable):
        runner_for(Failing(1), CATCH_UP).run()


def test_pauses_and_requests_come_from_the_target_and_a_pause_holds_between_two_steps(runner_for):
    runner = runner_for(sink := DiscardingSink())
    steps = runner.steps()
    next(steps)
    runner.target.pauses = paused = Pauses().changed(WHOLE, 0, is_paused=True)
    list(steps)
    assert (runner.pauses, sink.committed.seq) == (paused, 0)

    runner.target.pauses = paused.changed(WHOLE, 1, is_paused=False)
    runner.poll()
    assert sink.committed.seq == 2

    runner.target.asked = [Request("again", Trigger.RESNAPSHOT_ASKED, tuple(sink.committed.streams))]
    runner.poll()
    assert "again" in sink.committed.requests
    assert sink.committed.seq > 2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of new files.")
def test_the_watcher_names_what_changed_and_needs_no_thread_or_file_for_a_partition(tmp_path):
    folders = {f"t{n}": [str(tmp_path / str(n))] for n in range(1000)}
    for (folder,) in folders.values():
        os.mkdir(folder)
    with closing(Watcher()) as watcher:
        threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
        watcher.follow({**folders, "twin": folders["t7"]})
        assert threading.active_count() <= threads
        assert len(os.listdir("/proc/self/fd")) <= files
        assert not watcher.wait(0)
        (tmp_path / "7/1.manifest").touch()
        assert watcher.take_changed() == {"t7", "twin"}
        assert watcher.wait(0), "The poller's reading must not take the wake from the waiting thread."
        watcher.follow({"twin": folders["t7"]})
        watcher.take_changed()
        (tmp_path / "7/2.manifest").touch()
        (tmp_path / "8/1.manifest").touch()
        assert watcher.take_changed() == {"twin"}
