"""A graph with many branches, under `source.branches`."""

import json
import multiprocessing
import os
import shutil
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import pyarrow as pa

from benchmarks.cases.folders import _delay
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.cases.service import _consumer, _idle_share
from benchmarks.product import running
from benchmarks.results import Row
from benchmarks.timing import expect
from omnifeed.connector.state.codec import encode_checkpoint
from tests.support.branch_writer import BranchWriter
from tests.support.cli import Connector
from tests.support.writer import GraphWriter

_AGENTS = {"source.branches": ["agent-*"]}
_TEMPLATE = "template"
_FEW_ROWS = 10_000
_FEW_BRANCHES = 50
_AT_ONCE = 10
_QUIET_SECONDS = 3


def _person(id):
    return [{"id": id, "name": "Someone"}]


def _graph(bench, rows):
    """It has a branch with one commit, which is not followed itself."""
    graph = GraphWriter(bench.folder() / "crm.omni", {"Person": {"name": pa.string()}})
    ids = pa.arange(0, rows).cast(pa.string())
    graph.commit(append={"Person": pa.table([ids, ids], schema=graph.datasets["Person"].schema)})
    BranchWriter(graph, _TEMPLATE).append("Person", _person("proposed"))
    return graph


def _copy_branch(path, name):
    """Much quicker than writing a branch. The copy has the template's fork and commit, and an identifier of its own."""
    tree, refs = path / "__manifest/tree", path / "__manifest/_refs/branches"
    shutil.copytree(tree / _TEMPLATE, tree / name)
    ref = json.loads((refs / f"{_TEMPLATE}.json").read_text())
    ref["identifier"]["version_mapping"][-1][1] = uuid.uuid4().hex
    (refs / "new").write_text(json.dumps(ref))
    (refs / "new").rename(refs / f"{name}.json")


def _delete_branch(path, name):
    (path / f"__manifest/_refs/branches/{name}.json").unlink()
    shutil.rmtree(path / "__manifest/tree" / name)


@contextmanager
def _run(bench, graph, branches):
    """`omnifeed run` with its default settings, once it has published that many branches."""
    with bench.connector() as chosen:
        settings = _AGENTS | {"start": "now", "kafka.partitions": 6}
        with Connector(graph.path, bench.brokers, chosen["name"], settings).start(bench.folder()) as child:
            child.wait_ready()
            deadline = time.monotonic() + 600
            while child.metric("commits_total") < branches:
                expect("A connector that is still at work", time.monotonic() < deadline, True)
                time.sleep(0.5)
            time.sleep(_QUIET_SECONDS)
            yield chosen, child


def _resident_mb(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _delay_on_main(bench, graph, chosen):
    delays = []
    with _consumer(chosen) as consumer:
        for _ in range(bench.sizes.branch_commits):
            delays.append(
                _delay(consumer, partial(graph.commit, append={"Person": _person(uuid.uuid4().hex)}))
            )
            time.sleep(0.1)
    return 1000 * median(delays)


def idle_branches(bench):
    """A thousand idle branches of one graph on a disk.

    Each has had one commit, which `omnifeed run` has published. Measures its processor time and resident memory
    while nothing happens. Then times one-row commits on main, from the end of the write to a `read_committed`
    consumer, against the same without any followed branch.
    """
    count, graph = bench.sizes.branches, _graph(bench, _FEW_ROWS)
    with _run(bench, graph, 0) as (chosen, _):
        alone = _delay_on_main(bench, graph, chosen)
    for number in range(count):
        _copy_branch(graph.path, f"agent-{number}")
    with _run(bench, graph, count) as (chosen, child):
        share = _idle_share(bench, child)
        memory, beside = _resident_mb(child.process.pid), _delay_on_main(bench, graph, chosen)
    work = f"{count:,} idle branches"
    yield Row(f"{work}, memory", "MB", memory, under=LIMIT_MB)
    yield Row(f"{work}, processor", "% of a core", share, under=3)
    yield Row(f"{work}, a commit on main, median", "ms", beside, "no branch", alone, at_most=1.5)


def new_branch(bench):
    """A new branch's first commit, on a graph of 10,000 rows and on one of 10 million.

    Makes branches while `omnifeed run` follows the graph, and writes one row on each. Times it from the end of the
    write to a `read_committed` consumer, and counts the bytes of data that were read for it.
    """
    read = {}
    for rows in (_FEW_ROWS, bench.sizes.branch_rows):
        graph = _graph(bench, rows)
        _copy_branch(graph.path, "agent-first")  # So that there is a topic for the consumer.
        with _run(bench, graph, 1) as (chosen, child), _consumer(chosen, "branch.node.Person") as consumer:
            _delay(consumer, lambda: None)
            before = child.metric("data_read_bytes_total", path="pruned")
            delays = [_delay(consumer, partial(_branch_off, graph, f"agent-{n}")) for n in range(_AT_ONCE)]
            read[rows] = (child.metric("data_read_bytes_total", path="pruned") - before) / _AT_ONCE
        yield Row(f"A new branch's first commit, {rows:,} rows, longest", "s", max(delays), under=1)
    work = f"Data read for it, {bench.sizes.branch_rows:,} rows against {_FEW_ROWS:,}"
    yield Row(work, "bytes", read[bench.sizes.branch_rows], up_to=read[_FEW_ROWS])


def _branch_off(graph, name):
    BranchWriter(graph, name).append("Person", _person("proposed"))


def passing_branches(bench):
    """5,000 branches that come and go, ten at a time, each with one commit.

    A new process follows them, up to encoded records. Compares its checkpoint and resident memory at the end with
    those after 50 branches. The checkpoint's two counters gain digits, so they are allowed 8 bytes.
    """
    count, graph = bench.sizes.passing_branches, _graph(bench, _FEW_ROWS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (few_bytes, few_mb), (bytes, mb) = pool.submit(_come_and_go, graph.path, count).result()
    work = f"After {count:,} branches have come and gone, against {_FEW_BRANCHES}"
    yield Row(f"{work}, checkpoint", "bytes", bytes, up_to=few_bytes + 8)
    yield Row(f"{work}, memory", "MB", mb, up_to=1.05 * few_mb)


def _come_and_go(path, count):
    following, sizes = running(path, **_AGENTS), []
    for first in range(0, count, _AT_ONCE):
        names = [f"agent-{number}" for number in range(first, first + _AT_ONCE)]
        for name in names:
            _copy_branch(path, name)
        expect("The new branches", following.poll(), _AT_ONCE)
        for name in names:
            _delete_branch(path, name)
        following.poll()
        if first + _AT_ONCE in (_FEW_BRANCHES, count):
            sizes.append((len(encode_checkpoint(following.sink.committed)), _resident_mb()))
    return sizes
