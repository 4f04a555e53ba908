"""`omnifeed changes` against the answers that the real engine gave."""

import signal
import subprocess
import time

import pytest

from tests.support.cli import OMNIFEED, Samples, omnifeed
from tests.support.graphs import COOKBOOK, UNBROKEN, Player, exactly, lines
from tests.support.processes import Server, signal_another_thread


@pytest.mark.parametrize("strategy", ["auto", "full"])
@pytest.mark.parametrize("graph", UNBROKEN + COOKBOOK)
@pytest.mark.slow
def test_changes_equal_the_engines_change_for_change(recorded, graph, strategy):
    recording = recorded(graph)
    result = omnifeed("changes", recording.graph, "--format", "omnigraph", settings={"strategy": strategy})
    assert exactly(result.lines) == exactly(recording.changes())


def after_the_loads(large, tmp_path, settings=None):
    start = f"after:{large.steps()[0]['commit']['parent_commit_id']}"
    arguments = ["--format", "omnigraph", "--start", start, "--stats", tmp_path / "stats"]
    result = omnifeed("changes", large.graph, *arguments, settings=settings)
    return result.lines, Samples((tmp_path / "stats").read_text())


@pytest.mark.slow
def test_the_large_graph_needs_no_fallback_and_scans_little_more_than_its_changes(recorded, tmp_path):
    large = recorded("large")
    changes, stats = after_the_loads(large, tmp_path)
    assert changes == large.changes()
    assert stats("intervals_total", path="fallback") == 0
    assert len(changes) <= stats("rows_scanned_total") <= 2.2 * len(changes)


@pytest.mark.slow
def test_the_large_graph_gives_the_same_under_the_full_strategy(recorded, tmp_path):
    large = recorded("large")
    changes, stats = after_the_loads(large, tmp_path, {"strategy": "full"})
    assert changes == large.changes()
    assert stats("intervals_total", path="pruned") == 0


def test_optimizing_the_large_graph_reads_no_data(recorded, tmp_path):
    large = recorded("large")
    player = Player(large.graph)
    for commit in (step["commit"] for step in large.steps() if step["step"] == "optimize"):
        player.play(until=commit["manifest_version"])
        omnifeed(
            "changes",
            large.graph,
            "--start",
            f"after:{commit['parent_commit_id']}",
            "--stats",
            tmp_path / "stats",
        )
        stats = Samples((tmp_path / "stats").read_text())
        assert stats("intervals_total") > 0
        assert (stats("data_reads_total"), stats("rows_scanned_total"), stats("events_total")) == (0, 0, 0)
    assert stats("intervals_total", reason="compaction") > 0


def test_the_debezium_envelope_has_the_documented_fields(recorded):
    basics = recorded("basics")
    first = omnifeed("changes", basics.graph, "--name", "crm").lines[0]
    commit = basics.steps()[0]["commit"]
    assert first.pop("ts_ms") >= commit["created_at"] // 1000
    assert first["source"].pop("version") == omnifeed("--version").stdout.split()[-1]
    assert first == {
        "before": None,
        "after": {"id": "acme", "name": "Acme", "slug": "acme", "staff": 120},
        "op": "c",
        "source": {
            "connector": "omnifeed",
            "name": "crm",
            "ts_ms": commit["created_at"] // 1000,
            "snapshot": "false",
            "db": "graph",
            "schema": "node",
            "table": "Company",
            "branch": "main",
            "commit_id": commit["graph_commit_id"],
            "parent_commit_id": commit["parent_commit_id"],
            "merged_parent_commit_id": None,
            "manifest_version": 2,
            "actor": "loader",
            "seq": 1,
        },
        "transaction": {"id": commit["graph_commit_id"], "total_order": 1, "data_collection_order": 1},
    }


def test_a_branch_may_be_written_with_a_trailing_slash_and_main_in_any_case(recorded):
    diffs = [
        omnifeed("diff", recorded("branches").graph, *ends, "--format", "omnigraph").lines
        for ends in (("main", "team/a"), ("MAIN", "team/a/"))
    ]
    assert diffs[0] == diffs[1] != []


def test_a_snapshot_in_the_omnigraph_format_says_so(recorded):
    basics = recorded("basics")
    rows = omnifeed("changes", basics.graph, "--format", "omnigraph", "--start", "snapshot").lines
    assert {row["op"] for row in rows} == {"snapshot"}
    assert sorted(row["id"] for row in rows) == sorted(row["data"]["id"] for row in basics.export())


def test_follow_goes_on_past_the_head_and_ends_cleanly_on_sigterm(recorded, tmp_path):
    basics = recorded("basics")
    player = Player(basics.graph)
    player.play(until=3)
    command = [OMNIFEED, "changes", basics.graph, "--follow", "--format", "omnigraph"]
    with Server(command, tmp_path / "output") as child:
        child.wait_until(lambda: child.output().count("\n") == 24, "the first two commits")
        player.play()
        child.wait_until(lambda: child.output().count("\n") == len(basics.changes()), "the rest")
        child.process.terminate()
        assert child.process.wait(30) == 0
        *printed, logged = lines(child.output())
        assert (printed, logged["message"]) == (basics.changes(), "Received SIGTERM. Stopping.")


def test_sigterm_ends_a_long_poll_interval_whichever_thread_receives_it(recorded, tmp_path):
    basics = recorded("basics")
    command = [OMNIFEED, "changes", basics.graph, "--follow", "--format", "omnigraph"]
    with Server([*command, "--set", "poll_interval=1h"], tmp_path / "output") as child:
        child.wait_until(lambda: child.output().count("\n") == len(basics.changes()), "every commit")
        time.sleep(0.5)  # For the main thread to fall asleep.
        signal_another_thread(child.process.pid, signal.SIGTERM)
        assert child.process.wait(30) == 0


def test_an_error_is_one_json_line_and_no_traceback(tmp_path):
    done = subprocess.run([OMNIFEED, "changes", tmp_path / "nothing.omni"], capture_output=True, text=True)
    (line,) = lines(done.stderr)
    assert (done.returncode, done.stdout, line["level"]) == (2, "", "error")
    assert "nothing.omni is missing" in line["message"]
