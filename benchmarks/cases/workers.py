"""Bulk work in several processes, and a snapshot through several producers."""

import re
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import graphs, people
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.cases.service import count_events
from benchmarks.product import Following, command, settings_of
from benchmarks.results import Row
from benchmarks.timing import expect, race, rates, timed
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.workers.pool import Workers

_ONE = "itself with `workers: 1`"


def workers(bench):
    """Encoding vectors as JSON with two workers against one, and the workers' memory.

    Times opening, reading and encoding a snapshot of 100,000 wide rows, with two workers that are already
    running, and with none.
    """
    rows = bench.sizes.worker_vectors
    path, metrics = graphs.heavy(rows, "embedding").path, Metrics("bench")
    with closing(Workers(settings_of(path, {"workers": 2}), metrics)) as two:
        for order in ("key", "storage"):
            sides = {count: partial(_encode, path, order, pool) for count, pool in ((2, two), (1, None))}
            sides[2]()  # By its end, the workers have loaded their libraries.
            expect("The workers", metrics.batches > 0, True)
            rate = rates(race(sides, rows, bench.sizes), rows)
            work = f"Rows with a {people.DIMENSIONS}-float vector, in {order} order, 2 workers"
            yield Row(work, "rows/s", rate[2], _ONE, rate[1], at_least=1.6, control=rate.spreads[2])
        peaks = [_peak_mb(child.process.pid) for child in two._runner._children]
    yield Row("Those workers, peak memory of the larger", "MB", max(peaks), under=LIMIT_MB)


def _encode(path, order, pool):
    return timed(Following(path, workers=pool, **{"snapshot.order": order}).poll)


def _peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def shards(bench):
    """A snapshot of vectors into Kafka in two shards against one producer, and `verify` with two workers.

    Times `omnifeed run --once` on the rows of `workers`, and `omnifeed verify` on the rows of the `kafka`
    case. Starting Python and the workers is included, and the broker shares the two cores.
    """
    rows = bench.sizes.worker_vectors
    path, sharded = graphs.heavy(rows, "embedding").path, {"workers": 2, "snapshot.shards": 2}
    sides = {count: partial(_publish, bench, path, rows, how) for count, how in ((2, sharded), (1, {}))}
    rate = rates(race(sides, rows, bench.sizes), rows)
    yield Row(
        "Those rows into Kafka, 2 workers and 2 shards",
        "rows/s",
        rate[2],
        _ONE,
        rate[1],
        control=rate.spreads[2],
    )
    narrow, rows = bench.play(graphs.churned(bench.sizes.snapshot_rows), 0).path, bench.sizes.snapshot_rows
    with bench.connector() as chosen:
        command("run", narrow, "--once", settings=chosen | {"metrics.listen": None})
        two, one = (command("verify", narrow, settings=chosen | {"workers": n}).seconds for n in (2, 1))
    yield Row(f"Verifying {rows:,} narrow rows, 2 workers", "s", two, _ONE, one)


def _publish(bench, path, rows, how):
    with bench.connector() as chosen:
        settings = chosen | {"metrics.listen": None, "snapshot.order": "storage"} | how
        finished = command("run", path, "--once", settings=settings)
        expect("omnifeed run", count_events(chosen), rows)
    return finished._replace(changes=rows)
