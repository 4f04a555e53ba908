"""The planner decides from the state alone, and its tasks can be sent to another process."""

import pickle
from dataclasses import replace

import pytest

from omnifeed.connector.pipeline import tasks
from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.pipeline.planner import plan
from omnifeed.connector.scan.scanner import Scanner
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.sink import DiscardingSink
from omnifeed.connector.state.checkpoint import Checkpoint, Offset, OpenTransaction, Phase, Stream
from omnifeed.connector.state.state import Stage, State, Turn
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import Commit, Kind, open_source
from omnifeed.store.model import Identity

FIRST, SECOND, THIRD = (Commit(str(n), n, n) for n in (1, 2, 3))


def planned(offset=None, stream=None, configured=True, **turn):
    stream = Stream(Kind.TABLE, "t", "t", selected=True, **(stream or {}))
    checkpoint = Checkpoint(
        Identity("folder", "db"),
        "files",
        "debezium",
        offsets={"t": offset or Offset(FIRST)},
        streams={"t": stream},
    )
    turns = {"t": replace(Turn("t", Stage.BACKLOG, [SECOND]), **turn)}
    return plan(State(checkpoint, turns, configured=frozenset({"t"} if configured else ())), ScanOptions())


def test_an_unfinished_commit_comes_before_new_settings_and_resumes_after_its_last_key():
    offset = Offset(FIRST, transaction=OpenTransaction("x", SECOND))
    assert planned(offset, configured=False) == tasks.BeginCommit("t", SECOND)
    read = planned(offset, {"resume_key": b"k"}, configured=False, due=("t",)).changes
    assert (read.before.commit, read.after.commit, read.options.after_key) == (FIRST, SECOND, b"k")


@pytest.mark.parametrize(
    ("given", "task"),
    [
        ({"configured": False}, tasks.ApplySettings("t")),
        ({"stream": {"phase": Phase.SNAPSHOT}}, tasks.BeginSnapshot("t")),
        ({"offset": Offset(FIRST, bridge=THIRD)}, tasks.BeginCommit("t", THIRD)),
        ({"stream": {"phase": Phase.STALE}}, tasks.BeginCommit("t", SECOND)),
        ({"stream": {"phase": Phase.STALE}, "published": 1}, tasks.SeekHead("t")),
        ({"stream": {"phase": Phase.STALE}, "published": 1, "stage": Stage.AT_HEAD}, tasks.EndTurn("t")),
        ({"stage": Stage.EXCLUDED}, tasks.Unfollow("t")),
        ({"published": 1}, tasks.EndTurn("t")),
    ],
)
def test_what_comes_next(given, task):
    assert planned(**given) == task


@pytest.mark.slow
def test_a_pickled_read_gives_the_same_rows_from_a_source_opened_anew(recorded):
    graph = recorded("basics").graph
    flags = {
        "source.uri": str(graph),
        "start": "beginning",
        "select.mask": ["Company.name"],
        "views": {"jobs": {"path": ["WorksAt"]}},
    }
    settings = load_settings(flags=flags, variables=False)
    pipeline = Pipeline(settings, settings.open_source(), None, DiscardingSink(), Metrics("crm"))
    pipeline.poll()
    rows = 0
    while task := plan(pipeline.state, ScanOptions()):
        data = pickle.dumps(task)
        assert pickle.loads(data) == task
        assert len(data) < 4000
        if isinstance(task, tasks.ReadChanges):
            scanner = Scanner(b"", Metrics("crm"), open_source(graph).partitions())
            rows += len(next(scanner.scan(pickle.loads(data).changes), ()))
        pipeline.step()
    assert rows == pipeline.state.checkpoint.seq > 50
