"""The cost of one small commit to a connector that is running."""

import subprocess
import sys
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks import graphs
from benchmarks.authors import best_author, has_engine
from benchmarks.graphs import ONE_ROW
from benchmarks.peers import Delta, engine_feed
from benchmarks.product import OURS, Following, running
from benchmarks.results import DELTA, ENGINE, FULL, Row
from benchmarks.timing import expect, race, rotated, spread, timed
from omnifeed.connector.state.codec import decode_checkpoint, encode_checkpoint
from tests.support.cli import OMNIFEED
from tests.support.s3 import S3

_WORK = {**{kind: f"One-row {kind}" for kind in ONE_ROW}, "optimize": "Optimize"}
_IMPORT = '`python -c "import lance"`'
_OVER_ENGINE = {"insert": 4, "update": 4, "delete": 150, "optimize": 150}


class _Times(defaultdict):
    def __init__(self):
        super().__init__(list)

    def add(self, side, label, sample):
        expect(f"{side}, after the step `{label}`,", sample.changes, int(label != "optimize"))
        self[side, label].append(sample.seconds * 1000)

    def ms(self, side, label):
        return median(self[side, label]) if self[side, label] else None

    def control(self, side, label):
        return spread(self[side, label])


def one_row(bench):
    """Commits as they are written, against every peer.

    Times one poll of a running connector after each write, from looking for a new commit to having the
    encoded records. After a warm-up, there are 10 commits of each kind and 3 optimizes, on each of three
    graphs. The OmniGraph server that is timed also made the one-row writes, so its caches are warm.
    """
    for rows in bench.sizes.live_rows:
        times, largest = _Times(), rows == bench.sizes.live_rows[-1]
        for _ in range(bench.sizes.repeats):
            _live(bench, rows, times)
        for kind, work in _WORK.items():
            row = partial(Row, f"{work}, {rows:,} rows", "ms", times.ms(OURS, kind), listed=largest)
            row = partial(row, control=times.control(OURS, kind))
            yield row(ENGINE, times.ms(ENGINE, kind), at_least=_OVER_ENGINE[kind], plot=(work, rows))
            yield row(DELTA, times.ms(DELTA, kind), at_least=1 if kind in ONE_ROW else None)
            yield row(FULL, times.ms(FULL, kind))


def _live(bench, rows, times):
    """On a new graph each time, since the engine slows down with every commit."""
    with best_author()(bench.folder()) as author:
        author.load(rows)
        author.optimize()
        auto, full, delta = running(author.path), running(author.path, strategy="full"), Delta(author.path)
        sides = {OURS: partial(timed, auto.poll), FULL: partial(timed, full.poll)}
        if has_engine():
            sides[ENGINE] = author.enter_context(engine_feed(author.url())).drain
        writes = graphs.probes(rows, bench.sizes.rounds, bench.sizes.optimizes)
        for label, method, *arguments in writes:
            auto.poll()  # The idle polls between commits also do the periodic look at the whole history.
            getattr(author, method)(*arguments)
            sides[DELTA] = partial(timed, delta.between, *delta.pins()[-2:])
            for name, side in rotated(sides.items(), len(times[OURS, label])):
                times.add(name, label, side())


def scale(bench):
    """The same commits as the table grows.

    Times the poll of `one-row` on tables of 10,000 to 10 million rows, which advance one commit at a time
    together. This is repeated three times. The peers then get 3 commits of each kind. `strategy: full` is run
    only up to a million rows.
    """
    sizes = bench.sizes
    tables = {rows: graphs.sized(rows, sizes.rounds, sizes.optimizes) for rows in sizes.table_rows}
    times = _played(bench, tables, lambda graph: graph.index("loaded"))
    smallest, *_, second, largest = sizes.table_rows
    for rows, graph in tables.items():
        peers = _peers(bench, graph, with_full=rows != largest)
        for kind, work in _WORK.items():
            row = partial(
                Row, f"{work}, {rows:,} rows", "ms", times.ms(rows, kind), control=times.control(rows, kind)
            )
            both_strategies = kind in ("update", "delete") and rows in (smallest, second)
            if rows == largest or (rows == second and both_strategies):
                yield row(f"itself at {smallest:,} rows", times.ms(smallest, kind), at_most=1.5)
            if kind in ONE_ROW:
                place, target = (work, rows), 100 if rows == second else None
                yield row(DELTA, peers.ms(DELTA, kind), at_least=1, plot=place, listed=rows == largest)
                yield row(FULL, peers.ms(FULL, kind), at_least=target, plot=place, listed=both_strategies)


def _played(bench, cached, through):
    """Plays the graphs' last steps in lockstep, each to a connector of its own."""
    times = _Times()
    for _ in range(bench.sizes.repeats):
        playbacks = {name: bench.play(graph, through(graph)) for name, graph in cached.items()}
        connectors = {name: running(playback.path) for name, playback in playbacks.items()}
        for turn in range(min(playback.remaining for playback in playbacks.values())):
            # Rounds have three steps, so with three graphs each kind would keep its place in the order.
            for name, playback in rotated(playbacks.items(), turn // len(ONE_ROW)):
                connectors[name].poll()
                label = playback.advance()
                times.add(name, label, timed(connectors[name].poll))
    return times


def _peers(bench, graph, with_full):
    """These read whole tables, so they get fewer rounds."""
    times, playback = _Times(), bench.play(graph, graph.index("insert") - 1)
    delta, full = Delta(playback.path), running(playback.path, strategy="full")
    for _ in range(len(ONE_ROW) * min(bench.sizes.repeats, bench.sizes.rounds)):
        label = playback.advance()
        times.add(DELTA, label, timed(delta.between, *delta.pins()[-2:]))
        if with_full:
            times.add(FULL, label, timed(full.poll))
    return times


def s3_requests(bench):
    """The requests of the poll that finds a one-row commit in object storage.

    Counts the requests of the poll that finds a one-row commit, through the proxy of `s3`, for 3 commits of
    each kind after a warm-up. The smaller table's data file is read in one request. In the larger, a before
    image takes a request for each column.
    """
    sizes = bench.sizes
    with S3() as server, server.proxy() as proxy:
        for rows in sizes.s3_rows:
            counts = _requests(bench, server, proxy, rows)
            for kind in ONE_ROW:
                work = f"{_WORK[kind]} in S3, {rows:,} rows"
                yield Row(work, "requests", median(counts[kind]), up_to=8)


def _requests(bench, server, proxy, rows):
    counts, prefix = defaultdict(list), f"requests-{rows}/crm.omni"
    with best_author()(bench.folder()) as author:
        author.load(rows)
        author.optimize()
        uri = server.upload(author.path, prefix)
        connector = running(uri, **{"source.storage_options": proxy.reader.storage_options})
        for label, method, *arguments in graphs.probes(rows, bench.sizes.repeats, 0):
            getattr(author, method)(*arguments)
            connector.poll()  # As in `one_row`, an idle poll does the periodic look at the whole history.
            server.upload(author.path, prefix)
            proxy.requests.clear()
            expect(f"{OURS}, after the step `{label}`,", connector.poll(), 1)
            counts[label].append(len(proxy.requests))
    return counts


def log_start(bench):
    """A short command, which is mostly imports, against importing Lance alone.

    Times both commands from the start of their processes, on a graph of 10,000 rows and about 140 commits.
    """
    path = graphs.aged(bench.sizes, bench.sizes.history_commits[0]).path
    lines = {OURS: [OMNIFEED, "log", "-n", "1", path], _IMPORT: [sys.executable, "-c", "import lance"]}

    def ran(line):
        subprocess.run(line, check=True, capture_output=True)
        return 1

    seconds = race(
        {name: partial(timed, ran, line) for name, line in lines.items()}, 1, bench.sizes.repeated()
    )
    ours, theirs = 1000 * seconds[OURS], 1000 * seconds[_IMPORT]
    yield Row("`omnifeed log -n 1`", "ms", ours, _IMPORT, theirs, at_most=1.4, control=seconds.spreads[OURS])


def history(bench):
    """The same commits, and a restart, as the history grows.

    Times the poll of `one-row` on a short and a long history, optimized every 500 commits. Both end 100
    commits after an optimize. "Start" means opening the source, checking a stored checkpoint and encoding one
    new commit. It excludes Kafka and starting Python.
    """
    sizes = bench.sizes
    few, many = sizes.history_commits
    aged = {commits: graphs.aged(sizes, commits) for commits in (few, many)}
    times = _played(bench, aged, lambda graph: graph.index("warm-up") - 1)
    for turn in range(3 * sizes.repeats):
        for commits, graph in rotated(aged.items(), turn):
            playback = bench.play(graph, graph.index("warm-up") - 1)
            stored = encode_checkpoint(running(playback.path).sink.committed)
            playback.advance()
            times.add(commits, "start", timed(_restart, playback.path, stored))
    for kind, work in (_WORK | {"start": "Start from a checkpoint"}).items():
        ours, theirs = times.ms(many, kind), times.ms(few, kind)
        yield Row(
            f"{work}, after {many:,} commits",
            "ms",
            ours,
            f"itself after {few:,}",
            theirs,
            at_most=1.5,
            control=times.control(many, kind),
        )


def _restart(path, stored):
    return Following(path, decode_checkpoint(stored)).poll()
