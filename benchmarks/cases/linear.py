"""Costs that must grow no faster than the source. Each is the processor time at one size and at ten times that."""

import time
from functools import partial

from benchmarks.cases.folders import _folder
from benchmarks.results import Row
from benchmarks.timing import Sample, race
from omnifeed.connector import subscribe

_GROWTH = 10
_AT_MOST = 1.5 * _GROWTH
_KEY = {"source": {"key": ["id"]}}


def subscribe_many_tables(bench):
    """A subscriber's first pass over a folder of one-row tables, with an `ack` after each batch."""
    few, many = bench.sizes.wide_tables // (2 * _GROWTH), bench.sizes.wide_tables // 2
    seconds = {tables: _median(bench, _folder(bench, tables, 1), _KEY, tables) for tables in (few, many)}
    work = f"A subscriber's first pass over {many:,} tables, processor time"
    yield Row(work, "s", seconds[many], f"{few:,} tables", seconds[few], at_most=_AT_MOST)


def allow_list(bench):
    """A snapshot of one row, with all but one of its columns listed in `select.properties`."""
    few, many = bench.sizes.wide_tables // _GROWTH, bench.sizes.wide_tables
    seconds = {}
    for columns in (few, many):
        listed = [f"t0.column_{n}" for n in range(1, columns)]
        settings = _KEY | {"select": {"properties": listed}}
        seconds[columns] = _median(bench, _folder(bench, 1, columns), settings, 1)
    work = f"A first pass with an allow-list of {many:,} columns, processor time"
    yield Row(work, "s", seconds[many], f"{few:,} columns", seconds[few], at_most=_AT_MOST)


def _median(bench, folder, settings, rows):
    side = {"A subscriber": partial(_first_pass, bench, folder, settings)}
    return race(side, rows, bench.sizes)["A subscriber"]


def _first_pass(bench, folder, settings):
    started, rows = time.process_time(), 0
    with subscribe(folder, state=bench.folder() / "state", follow=False, settings=settings) as batches:
        for batch in batches:
            rows += len(batch.upserts)
            batch.ack()
    return Sample(time.process_time() - started, rows)
