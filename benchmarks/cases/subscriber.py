"""`subscribe`, up to the consumer's hands."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import lance
import numpy as np

from benchmarks import graphs, people
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.cases.service import paced
from benchmarks.peers import Delta
from benchmarks.product import OURS
from benchmarks.results import DELTA, Row
from benchmarks.timing import expect, race, rates, timed
from omnifeed.connector import subscribe
from omnifeed.store import open_source

_WARM_UP_COMMITS = 10
_LIMIT_MS = 15

# VmHWM starts afresh in a new program, where `ru_maxrss` would start at this large process's.
_CONSUMER = """
import re, sys
from omnifeed.connector import subscribe
batches = subscribe(sys.argv[1], follow=False, settings={"start": sys.argv[2]})
print(sum(len(batch.upserts) + len(batch.deletes) for batch in batches))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def subscribe_bulk(bench):
    """A load and an update of every row, as Arrow.

    Times `subscribe` over the commits of `stdout`, from the call to having each batch's `upserts`, `deletes`
    and `position`. It reads them as a graph, and as the plain table inside that graph. Here `delta()` stops
    at Arrow too.
    """
    graph, changes = graphs.bulk(bench.sizes.bulk_rows), 2 * bench.sizes.bulk_rows
    graph.warm()
    delta, (table,) = Delta(graph.path, encode=False), (graph.path / "nodes").iterdir()
    sides = {
        "a graph": partial(timed, _consume, graph.path),
        "a table": partial(timed, _consume, table),
        DELTA: partial(timed, delta.along, delta.pins()),
    }
    rate = rates(race(sides, changes, bench.sizes.repeated()), changes)
    for source in ("a graph", "a table"):
        work = f"Bulk changes from {source} to a subscriber"
        yield Row(
            work,
            "changes/s",
            rate[source],
            f"{DELTA}, as Arrow",
            rate[DELTA],
            at_least=1,
            control=rate.spreads[source],
        )


def _consume(path):
    batches = subscribe(path, follow=False, settings={"start": "beginning"})
    return sum(len(batch.upserts) + len(batch.deletes) for batch in batches if batch.position)


def subscribe_latency(bench):
    """From a one-row commit on a disk to its batch, with an `ack` after each.

    Times 150 one-row commits to a graph and 150 to a table, at the pace of `latency`, with an `ack()` after
    each batch. The graph's clock starts when a manifest appears. The table is written by another process, and
    its clock starts at the time in the manifest.
    """
    sizes = bench.sizes
    graph, count = (
        graphs.aged(sizes, sizes.history_commits[-1]),
        _WARM_UP_COMMITS + sizes.latency_commits // 2,
    )
    playback, table = bench.play(graph, graph.index("loaded")), bench.folder() / "people.lance"
    lance.write_dataset(people.rows(range(sizes.history_rows)), table)

    def play():
        shown = []
        for _ in paced(count):
            while playback.upcoming != "history":
                playback.advance()
            shown.append(time.time())
            playback.advance()
        return shown

    with ThreadPoolExecutor(1) as pool:
        yield _latency(bench, "a graph", playback.path, {}, partial(pool.submit, play), count)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        write = partial(pool.submit, _write, table, sizes.history_rows, count)
        yield _latency(bench, "a table", table, {"source": {"key": ["id"]}}, write, count)


def _write(table, rows, count):
    """Inserts and updates by turns. A commit's time is the one in its manifest, which is taken before that is written."""
    dataset = lance.dataset(table)
    for number in paced(count):
        row = people.rows([number if number % 2 else rows + number], 1)
        dataset.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(row)
    return [commit.created_at / 1e6 for commit in open_source(table).commits()[1:]]


def _latency(bench, source, path, settings, start_writing, count):
    arrived = []
    with subscribe(path, state=bench.folder() / "state", settings=settings | {"start": "now"}) as batches:
        writing = start_writing()
        writing.add_done_callback(lambda done: done.exception() and batches.close())
        for batch in batches:
            expect(OURS, len(batch.upserts), 1)
            arrived.append(time.time())
            batch.ack()
            if len(arrived) == count:
                break
    delays = 1000 * np.subtract(arrived, writing.result())[_WARM_UP_COMMITS:]
    return Row(
        f"One-row commit from {source} to a subscriber, median", "ms", np.median(delays), under=_LIMIT_MS
    )


def subscribe_memory(bench):
    """A subscriber's peak memory in a snapshot and an overwrite of narrow rows.

    Measures the peak resident size of a Python process that only iterates over `subscribe`, on the graphs of
    `rows-memory`.
    """
    rows = bench.sizes.memory_rows
    for work, step in (("a snapshot", "load"), ("an overwrite", "overwrite")):
        yield _peak(bench, f"{work} of {rows:,} rows", graphs.churned(rows), step, rows)


def subscribe_vectors_memory(bench):
    """A subscriber's peak memory in a snapshot of rows with vectors.

    Measured as `subscribe-memory` is, on the graph of `vectors-memory`.
    """
    rows = bench.sizes.memory_vectors
    yield _peak(
        bench, f"a snapshot of {rows:,} rows with vectors", graphs.heavy(rows, "embedding"), "load", rows
    )


def _peak(bench, work, graph, step, rows):
    path = bench.play(graph, graph.index(step)).path
    start = "snapshot" if step == "load" else f"after:{open_source(path).head().parent_id}"
    changes, kibibytes = map(
        int, subprocess.check_output([sys.executable, "-c", _CONSUMER, path, start]).split()
    )
    expect(work, changes, rows)
    return Row(f"Subscriber, {work}, peak memory", "MB", kibibytes * 1024 / 1e6, under=LIMIT_MB)
