"""Keeps the benchmark running: its cases that need no child process, at tiny sizes, and its tables."""

import re
from dataclasses import replace

import pytest

from benchmarks import report
from benchmarks.__main__ import DOCS, run
from benchmarks.bench import Bench
from benchmarks.graphs import churned
from benchmarks.peers import BareLoop
from benchmarks.product import serving
from benchmarks.results import ENGINE, Results, Row
from benchmarks.sizes import QUICK
from benchmarks.timing import Mismatch, Sample, race, spread
from tests.support.kafka import read_topic

TINY = replace(
    QUICK, rounds=1, live_rows=(20,), history_commits=(2, 4), vector_rows=5, dense=(3, 2, 9), sparse=(9, 2, 3)
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_DIR", str(tmp_path))
    monkeypatch.delenv("OMNIGRAPH_BIN", raising=False)


def test_cases_run_and_their_merged_results_replace_the_table(tmp_path):
    results, page = Results(tmp_path / "results.json"), tmp_path / "performance.md"
    run(["one-row", "history"], TINY, results)
    run(["vectors", "views", "plain-delete"], TINY, results)
    page.write_text(manual := (DOCS / page.name).read_text())
    report.write_results(page, {"graphs": results.load(), "tables": {"turns": None}})

    text = page.read_text()
    for work in (
        "One-row delete, 20 rows",
        "Start from a checkpoint, after 4 commits",
        "5 nodes and 9 edges",
        "plain table without an index, 10,000 rows",
    ):
        assert work in text
    rewritten = text.partition("<!-- end of results -->")[0]
    assert f"{ENGINE}: " not in rewritten and "One-row insert, 200,000 rows" not in rewritten
    assert "### Tables" not in text and "These cases were not run: `turns`." in text
    assert re.search(r"768-float vector .* as fast \(±\d+%\)", text)
    assert text.partition("<!-- end of results -->")[2] == manual.partition("<!-- end of results -->")[2]


def test_the_bare_loop_and_the_service_deliver(kafka, monkeypatch):
    monkeypatch.setenv("TEST_KAFKA_BROKERS", kafka.brokers)
    with Bench(TINY) as bench, bench.connector() as chosen:
        path = bench.play(churned(3), 0).path
        with serving(path, chosen) as (_, poll):
            assert poll() == 3
        BareLoop(path, chosen).send([(b"key", b"value")])
        assert len(read_topic(kafka.brokers, f"{chosen['name']}.node.Person")) == 4


@pytest.mark.parametrize(
    ("row", "ratio", "result"),
    [
        (Row("", "ms", 5, "peer", 20, at_least=4), "4.00× as fast", "met"),
        (Row("", "rows/s", 5, "peer", 20, at_least=0.5), "0.250× as fast", "**missed**"),
        (Row("", "ms", 20, "peer", 10, at_most=1.5), "2.00× the time", "**missed**"),
        (Row("", "ms", 5, "peer", None, at_least=4), "", "not run"),
        (Row("", "MB", 600, under=600), "", "**missed**"),
        (Row("", "requests", 8, up_to=8), "", "met"),
        (Row("", "requests", 9, up_to=8), "", "**missed**"),
    ],
)
def test_a_verdict_follows_the_direction_of_its_unit(row, ratio, result):
    assert report.cells(row)[3::2] == (ratio, result)


def test_the_control_is_how_much_omnifeed_differs_from_itself():
    turns = iter([1.0, 1.2])
    sides = {"ours": lambda: Sample(next(turns), 3), "peer": lambda: Sample(2.0, 3)}
    seconds = race(sides, 3, TINY)
    assert seconds == {"ours": 1.1, "peer": 2.0}
    assert seconds.spreads == {"ours": pytest.approx(0.2), "peer": None}
    assert spread([1.0] * 9 + [50.0]) == 0


def test_sides_that_disagree_are_not_compared():
    with pytest.raises(Mismatch, match="peer gave 2 changes"):
        race({"ours": lambda: Sample(1, 3), "peer": lambda: Sample(1, 2)}, 3, TINY)
