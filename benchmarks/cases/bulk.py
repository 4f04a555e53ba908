"""Many changes at once, up to JSON."""

import os
from contextlib import ExitStack
from functools import partial

import lance
import orjson

from benchmarks import graphs, people
from benchmarks.authors import GRAPH, ExistingCluster, has_engine
from benchmarks.peers import Delta, PlainDelta, changes_in, engine_feed
from benchmarks.product import OURS, Following, command
from benchmarks.results import DELTA, ENGINE, FULL, Row
from benchmarks.timing import expect, race, rates, timed
from omnifeed.store import open_source
from tests.support.s3 import S3

_S3_LATENCY = 0.02
_KEY = {"source.key": ["id"]}


def stdout(bench):
    """A load and an update of every row, through `omnifeed changes`.

    Times `omnifeed changes` piped to `wc -l`, including starting Python. There are 200,000 inserts and then
    an update of every row, in commits of 8,000. The table is not optimized, because OmniGraph's feed would
    then answer these updates with an error. The rows fit in omnifeed's 32 MiB cache of recently written rows.
    In a larger table, before images have to be read again.
    """
    graph, changes = graphs.bulk(bench.sizes.bulk_rows), 2 * bench.sizes.bulk_rows
    delta = Delta(graph.path)
    sides = {
        OURS: partial(command, "changes", graph.path),
        FULL: partial(command, "changes", graph.path, settings={"strategy": "full"}),
        DELTA: partial(timed, delta.along, delta.pins()),
    }
    with ExitStack() as stack:
        if has_engine():
            feed = _feed(stack, ExistingCluster(graph.folder))
            sides[ENGINE] = partial(_drain, feed, "beginning")
        rate = rates(race(sides, changes, bench.sizes), changes)
    targets = {ENGINE: 6, DELTA: 1.3, FULL: None}
    yield from _against_peers("Bulk changes to standard output", "changes/s", rate, targets)


def _against_peers(work, unit, rate, targets):
    row = partial(Row, work, unit, rate[OURS], plot=(work, None), control=rate.spreads[OURS])
    for peer, target in targets.items():
        yield row(peer, rate.get(peer), at_least=target)


def vectors(bench):
    """Reading and encoding rows with vectors, against encoding the vectors alone.

    Times opening, reading and encoding 20,000 wide rows. The peer encodes only the vectors, which it already
    has in memory.
    """
    rows = bench.sizes.vector_rows
    graph = graphs.heavy(rows, "embedding")
    (table,) = (graph.path / "nodes").iterdir()
    column = lance.dataset(table).to_table(["embedding"])["embedding"].combine_chunks()
    arrays = list(column.values.to_numpy().reshape(rows, people.DIMENSIONS))

    def bare():
        return sum(bool(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)) for array in arrays)

    sides = {
        OURS: lambda: timed(Following(graph.path, start="beginning").poll),
        "orjson": partial(timed, bare),
    }
    rate = rates(race(sides, rows, bench.sizes.repeated()), rows)
    work, control = f"Rows with a {people.DIMENSIONS}-float vector", rate.spreads[OURS]
    yield Row(
        work, "rows/s", rate[OURS], "orjson on NumPy arrays", rate["orjson"], at_least=0.8, control=control
    )


def catch_up(bench):
    """A backlog of one-row commits, through `omnifeed changes`.

    Times `omnifeed changes` over alternating inserts and updates, optimized every 100 commits. The peers
    would take minutes, so their rates come from 5 samples spread evenly over that history. A sample is one
    whole poll for OmniGraph, and 16 commits for `delta()`. A plain table then gets the same commits.
    """
    sizes, count = bench.sizes, bench.sizes.backlog_commits
    graph = graphs.backlog(sizes.history_rows, count, sizes.backlog_optimize_every)
    graph.warm()
    backlog, delta = _backlog(graph), Delta(graph.path)
    sides = {OURS: partial(command, "changes", graph.path, "--start", f"after:{backlog[0].parent_id}")}
    rate = rates(race(sides, count, sizes), count)
    # The peers would take minutes, so they read stretches that are spread evenly over the backlog.
    written = [label == "history" for label, _ in graph.steps[graph.index("history") :]]
    starts = [round((at + 0.5) * len(backlog) / sizes.engine_polls) for at in range(sizes.engine_polls)]
    pins = delta.pins()[-len(backlog) - 1 :]
    rate[DELTA] = _rate_of(DELTA, written, (_delta_stretch(delta, pins, at) for at in starts))
    if has_engine():
        with ExitStack() as stack:
            feed = _feed(stack, ExistingCluster(graph.folder))
            rate[ENGINE] = _rate_of(ENGINE, written, (_engine_poll(feed, backlog, at) for at in starts))
    work = f"Catching up on {count:,} one-row commits"
    yield from _against_peers(work, "commits/s", rate, {ENGINE: 5, DELTA: 3})
    yield _plain_catch_up(sizes)


def _plain_catch_up(sizes):
    count = sizes.backlog_commits
    table = graphs.plain_backlog(sizes.history_rows, count, sizes.backlog_optimize_every)
    table.warm()
    ours = partial(command, "changes", table.path, "--start", "after:1", settings=_KEY)
    rate, delta = rates(race({OURS: ours}, count, sizes), count), PlainDelta(table.path)
    pins, changing = delta.pins(), {version for label, version in table.steps if label == "history"}
    written = [version in changing for version in pins[1:]]
    starts = [round((at + 0.5) * len(written) / sizes.engine_polls) for at in range(sizes.engine_polls)]
    theirs = _rate_of(DELTA, written, (_delta_stretch(delta, pins, at) for at in starts))
    work = f"Catching up on {count:,} one-row commits of a plain table"
    return Row(work, "commits/s", rate[OURS], DELTA, theirs, at_least=3, control=rate.spreads[OURS])


def _rate_of(peer, written, stretches):
    """A stretch is its first commit's place, its number of commits, its seconds and its changes."""
    total = count = 0
    for at, commits, seconds, changes in stretches:
        expect(peer, changes, sum(written[at : at + commits]))
        total, count = total + seconds, count + changes
    return count / total


def _delta_stretch(delta, pins, at):
    stretch = pins[at : at + 17]
    return at, len(stretch) - 1, *timed(delta.along, stretch)


def _engine_poll(feed, backlog, at):
    """One whole poll from a cursor, as each poll of a longer catch-up is."""
    feed.seek(f"after:{backlog[at - 1].parent_id}")
    _, page = feed.page(limit=1)
    while page.get("next_page_token"):
        _, page = feed.page()
    seconds, page = feed.page()
    ids = [block["cause"]["graph_commit_id"] for block in page["blocks"]]
    first = [commit.id for commit in backlog].index(ids[0]) if ids else at
    return first, len(ids), seconds, changes_in(page)


def s3(bench):
    """A backlog of one-row commits in object storage that is slow to answer.

    Times `omnifeed changes` on MinIO, behind a proxy that delays and counts requests. omnifeed's figures
    include its startup. OmniGraph's server is restarted for each run, and its startup is not counted.
    Starting takes most of the time of so short a backlog, so omnifeed also gets one that is ten times as long.
    """
    sizes, count = bench.sizes, bench.sizes.s3_commits
    graph = graphs.backlog(sizes.history_rows, count, sizes.backlog_optimize_every)
    start, requests = f"after:{_backlog(graph)[0].parent_id}", {}
    with S3() as server, server.proxy() as proxy:
        root = server.upload(graph.folder, "bench")

        def slowed(name, work):
            proxy.requests.clear()
            proxy.latency = _S3_LATENCY
            sample = work()
            proxy.latency, requests[name] = 0, len(proxy.requests) / count
            return sample

        def engine():
            # A new server each time, or its caches would answer for the storage.
            with ExitStack() as stack:
                feed = _feed(stack, ExistingCluster.in_s3(bench.folder(), root, proxy.writer.env))
                return slowed(ENGINE, partial(_drain, feed, start))

        ours = partial(
            command, "changes", f"{root}/{GRAPH}", "--start", start, env=os.environ | proxy.reader.env
        )
        sides = {OURS: partial(slowed, OURS, ours)} | ({ENGINE: engine} if has_engine() else {})
        rate = rates(race(sides, count, sizes), count)
    work = f"Catching up on {count:,} commits in S3, {_S3_LATENCY * 1000:.0f} ms added per request"
    peer = ENGINE if has_engine() else None
    yield Row(work, "commits/s", rate[OURS], peer, rate.get(ENGINE))
    yield Row(
        "The same, requests per commit", "requests", requests[OURS], peer, requests.get(ENGINE), up_to=8
    )
    yield from _long_backlogs_in_s3(sizes)


def _long_backlogs_in_s3(sizes):
    count = 10 * sizes.s3_commits
    shape = sizes.history_rows, count, sizes.backlog_optimize_every
    graph, table = graphs.backlog(*shape), graphs.plain_backlog(*shape)
    sources = {"a graph": (graph, _backlog(graph)[0].parent_id, {}), "a plain table": (table, 1, _KEY)}
    with S3() as server, server.proxy() as proxy:
        proxy.latency, env = _S3_LATENCY, os.environ | proxy.reader.env
        for kind, (source, start, settings) in sources.items():
            uri = server.upload(source.path, f"long/{source.path.name}")
            ours = partial(command, "changes", uri, "--start", f"after:{start}", settings=settings, env=env)
            seconds = race({OURS: ours}, count, sizes)[OURS]
            work = f"Catching up on {count:,} commits of {kind} in S3, for each commit"
            yield Row(work, "ms", 1000 * seconds / count, up_to=10)


def _backlog(graph):
    return open_source(str(graph.path)).commits()[graph.index("history") - len(graph.steps) :]


def _feed(stack, cluster):
    return stack.enter_context(engine_feed(stack.enter_context(cluster.serve())))


def _drain(feed, start):
    feed.seek(start)
    return feed.drain()
