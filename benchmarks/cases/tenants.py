"""The running service on many small sources under one `*`."""

import os
import random
import shutil
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import lance
import numpy as np
import pyarrow as pa

from benchmarks.cases.folders import _append, _delay, _rows, _wait_for
from benchmarks.cases.service import _consumer, _idle_share
from benchmarks.results import Row
from tests.support.cli import Connector
from tests.support.kafka import Cluster
from tests.support.writer import GraphWriter

_ROWS = 10  # Of each table. A graph has two, and a folder one.
_FEWER = 10  # The first start is compared with that of a tenth as many.


def many_sources(bench):
    """Small sources on a disk, half of them graphs and half folders: the first start, memory, idling and latency.

    Times `omnifeed run` from the start of its process until every row is in Kafka, including creating the
    topics, on a broker of its own. Threads and open files are counted once it is idle. One-row commits to
    one folder are then timed from the write to a `read_committed` consumer, by turns with the same commits
    to a connector that follows one such folder alone.
    """
    count = bench.sizes.sources
    few = max(count // _FEWER, 2)
    with Cluster() as kafka:
        alone = _tenants(bench, 2) / "t1"
        with _started(bench, kafka, "alone", alone, _ROWS) as (_, lone, _):  # The broker warms up too.
            with _started(bench, kafka, "few", _tenants(bench, few) / "*", _events(few)) as (child, _, quick):
                time.sleep(3)
                few_threads, few_files = _threads(child), _open_files(child)
            root = _tenants(bench, count)
            with _started(bench, kafka, "many", root / "*", _events(count)) as (child, chosen, seconds):
                what, fewer = f"{count:,} sources", f"{few:,} sources"
                yield Row(f"First start, {what}", "s", seconds, fewer, quick, at_most=12)
                time.sleep(3)
                yield Row(f"Threads, {what}", "threads", _threads(child), fewer, few_threads)
                yield Row(f"Open files, {what}", "files", _open_files(child), fewer, few_files)
                yield Row(f"Idle, {what}", "% of a core", _idle_share(bench, child), under=3)
                among, single = _delays(bench, (chosen, "t1.table.t", root / "t1"), (lone, "table.t", alone))
                work = f"A one-row commit to a consumer, {what}"
                p99 = partial(np.percentile, q=99)
                yield Row(f"{work}, p99", "s", float(p99(among)), "alone", float(p99(single)), at_most=2)
                yield Row(f"{work}, median", "s", median(among), "alone", median(single))
                yield Row(f"Peak memory, {what}", "MB", _status(child, "VmHWM") * 1024 / 1e6, under=600)


def _tenants(bench, count):
    """Those with an even number are graphs. Each is a copy of the first of its kind."""
    root = bench.folder()
    graph = GraphWriter(
        root / "t0.omni", {"Person": {"name": pa.string()}}, {"Knows": ("Person", "Person", {})}
    )
    ids = [str(id) for id in range(_ROWS)]
    people, edges = [{"id": id, "name": id} for id in ids], [{"id": id, "src": id, "dst": "0"} for id in ids]
    graph.commit(append={"Person": people, "Knows": edges})
    lance.write_dataset(_rows(list(range(_ROWS))), root / "t1/t.lance")
    for number in range(2, count):
        suffix = "" if number % 2 else ".omni"
        shutil.copytree(root / f"t{number % 2}{suffix}", root / f"t{number}{suffix}")
    return root


def _events(count):
    return sum(_ROWS if number % 2 else 2 * _ROWS for number in range(count))


@contextmanager
def _started(bench, kafka, name, uri, events):
    """The process, its settings, and how long it took to publish that many events."""
    connector = Connector(uri, kafka.brokers, name, {"kafka.partitions": 1})
    started = time.perf_counter()
    with connector.start(bench.folder()) as child:
        child.wait_ready()
        _wait_for(child, events)
        yield child, {"name": name, "kafka.brokers": kafka.brokers}, time.perf_counter() - started


def _delays(bench, first, second):
    """Each side is a connector's settings, a topic and the folder that fills it."""
    chance, delays = random.Random(0), ([], [])
    with _consumer(*first[:2]) as one, _consumer(*second[:2]) as other:
        for consumer in (one, other) * _ROWS:
            _delay(consumer, lambda: None)
        for id in range(_ROWS, _ROWS + bench.sizes.latency_commits):
            for consumer, folder, own in zip((one, other), (first[2], second[2]), delays, strict=True):
                time.sleep(chance.uniform(0, 0.05))
                own.append(_delay(consumer, partial(_append, folder / "t.lance", id)))
    return delays


def _status(child, field):
    lines = Path(f"/proc/{child.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _threads(child):
    return _status(child, "Threads")


def _open_files(child):
    return len(os.listdir(f"/proc/{child.process.pid}/fd"))
