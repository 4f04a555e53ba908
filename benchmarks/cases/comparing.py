"""Comparing a topic with its table, against publishing that table whole. The `debezium` format, into Kafka."""

import gc
from collections import defaultdict
from contextlib import contextmanager
from datetime import timedelta

import lance
import numpy as np

from benchmarks import people
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.product import command, serving, settings_of
from benchmarks.results import Row
from benchmarks.timing import Figures, expect, timed
from omnifeed.connector.ops.verify import Verifier
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.topics import Topics

_SETTINGS = {"source.key": ["id"], "on_gap": "diff"}
_PEER = "the table's snapshot"
_CHANGED = 3
_ROWS_PER_FILE = 100_000


def gap_narrow(bench):
    """Three changed rows across a gap, in a table of narrow rows.

    A new connector publishes a plain table. Three commits then change one row each, and a cleanup leaves only the last
    version. Times the first poll and the one after the cleanup, each until Kafka has committed its events.
    """
    rows = bench.sizes.compared_rows
    yield _against_snapshot(bench, f"Three changed rows across a gap, {rows:,} narrow rows", _gap, rows)


def gap_vectors(bench):
    """The same as `gap-narrow`, in a table with vectors."""
    rows = bench.sizes.compared_vectors
    work = f"Three changed rows across a gap, {rows:,} rows with a {people.DIMENSIONS}-float vector"
    yield _against_snapshot(bench, work, _gap, rows, "embedding")


def verify(bench):
    """`verify` of the tables of `gap-narrow` and `gap-vectors`. Like the snapshot, it is timed inside the process."""
    rows, vectors = bench.sizes.compared_rows, bench.sizes.compared_vectors
    yield _against_snapshot(bench, f"`verify`, {rows:,} narrow rows", _verify, rows)
    work = f"`verify`, {vectors:,} rows with a {people.DIMENSIONS}-float vector"
    yield _against_snapshot(bench, work, _verify, vectors, "embedding")


def gap_growth(bench):
    """`gap-narrow` at `gap_growth_rows` rows and at a tenth of that, once each.

    The memory is that of `omnifeed run --once` across one more such gap.
    """
    many = bench.sizes.gap_growth_rows
    few, work = many // 10, f"Three changed rows across a gap, {many:,} narrow rows"
    with _published(bench, few) as published:
        seconds_for_few = _gap(published)
    with _published(bench, many) as published:
        yield Row(work, "s", _gap(published), f"itself at {few:,} rows", seconds_for_few, at_most=12)
    with bench.connector() as own:
        path, chosen = published.path, own | _SETTINGS
        command("run", path, "--once", settings=chosen)
        _change_and_clean_up(path, many)
        finished = command("run", path, "--once", settings=chosen)
        command("verify", path, settings=chosen)
    yield Row(f"{work}, peak memory", "MB", finished.peak_mb, under=LIMIT_MB)


class _Published:
    """A table, and a running connector that has taken `seconds` to publish it."""

    def __init__(self, path, rows, chosen, poll):
        self.path, self.rows, self.chosen, self.poll = path, rows, chosen, poll
        self.seconds, events = timed(poll)
        expect("The snapshot", events, rows)


@contextmanager
def _published(bench, rows, extra=None):
    path = bench.folder() / "t.lance"
    for start in range(0, rows, _ROWS_PER_FILE):
        numbers = np.arange(start, min(start + _ROWS_PER_FILE, rows))
        lance.write_dataset(people.rows(numbers, extra=extra), path, mode="append" if start else "create")
    with bench.connector() as own, serving(path, own | _SETTINGS) as (_, poll):
        gc.freeze()  # As the command does, so that collections skip the imported modules.
        try:
            yield _Published(path, rows, own | _SETTINGS, poll)
        finally:
            gc.unfreeze()


def _against_snapshot(bench, work, compare, rows, extra=None):
    seconds = defaultdict(list)
    for _ in range(bench.sizes.repeats):
        with _published(bench, rows, extra) as published:
            seconds["snapshot"].append(published.seconds)
            seconds["comparison"].append(compare(published))
    medians = Figures.medians_of(seconds)
    control = medians.spreads["comparison"]
    return Row(work, "s", medians["comparison"], _PEER, medians["snapshot"], at_most=1.5, control=control)


def _change_and_clean_up(path, rows):
    for number in range(0, rows, rows // _CHANGED)[:_CHANGED]:
        lance.dataset(path).update({"age": "age + 1"}, f"id = '{people.key(number)}'")
    lance.dataset(path).cleanup_old_versions(timedelta(0), retain_versions=1, delete_unverified=True)


def _gap(published):
    _change_and_clean_up(published.path, published.rows)
    seconds, events = timed(published.poll)
    expect("The comparison", events, _CHANGED)
    return seconds


def _verify(published):
    def agreeing_rows():
        settings = settings_of(published.path, published.chosen)
        (finding,) = Verifier(settings, settings.open_source(), Topics(Clients(settings))).findings()
        return finding.rows if finding.agrees else 0

    seconds, rows = timed(agreeing_rows)
    expect("`verify`", rows, published.rows)
    return seconds
