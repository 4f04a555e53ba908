"""What it costs to check a plain table's inserts and deletes against repeated keys."""

from collections import defaultdict
from itertools import product

import lance
import numpy as np
import pyarrow as pa

from benchmarks.cases.memory import LIMIT_MB
from benchmarks.product import command, running
from benchmarks.results import Row
from benchmarks.timing import Figures, expect, rotated, timed

_KEY = {"source.key": ["id"]}
_CHANGES = ("insert", "delete")
_POLICIES = ("stop", "unchecked")
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def plain_delete(bench):
    """A plain table's one-row insert and delete as the table grows, without an index on its key.

    Times the poll after each of 30 inserts and 30 deletes, in tables of 10,000 to 10 million rows whose integer keys
    are in no order. The peer is the same poll without the check for repeated keys. The first insert reads the table's
    keys, and is listed apart. The memory is that of `omnifeed changes` over all those commits.
    """
    sizes, folder = bench.sizes, bench.folder()
    tables = {
        rows: lance.write_dataset(_rows(0, rows), folder / f"t{rows}.lance") for rows in sizes.table_rows
    }
    smallest, largest, turns = min(tables), max(tables), sizes.rounds * sizes.repeats + 1
    times = _times(tables, turns)
    warm = Figures.medians_of({side: samples[1:] for side, samples in times.items()})
    for change, rows in product(_CHANGES, tables):
        work, ms = (
            f"One-row {change}, plain table without an index, {rows:,} rows",
            warm[change, rows, "stop"],
        )
        control = warm.spreads[change, rows, "stop"]
        yield Row(
            work, "ms", ms, "`on_duplicate_key: unchecked`", warm[change, rows, "unchecked"], control=control
        )
        if rows == largest:
            yield Row(
                work,
                "ms",
                ms,
                f"itself at {smallest:,} rows",
                warm[change, smallest, "stop"],
                at_most=1.5,
                control=control,
            )
    work = f"First insert after a start, plain table of {largest:,} rows"
    yield Row(work, "ms", times["insert", largest, "stop"][0])
    finished = command("changes", tables[largest].uri, "--start", "after:1", settings=_KEY)
    expect(work, finished.changes, 2 * turns)
    yield Row(f"{work}, peak memory", "MB", finished.peak_mb, under=LIMIT_MB)


def _rows(start, stop):
    numbers = np.arange(start, stop)
    return pa.table({"id": (numbers.astype(np.uint64) * _SCRAMBLE).view(np.int64), "n": numbers})


def _times(tables, turns):
    """The milliseconds of each poll, by change, size and policy. The deleted keys are spread over each table."""
    connectors = {
        rows: {policy: running(table.uri, on_duplicate_key=policy, **_KEY) for policy in _POLICIES}
        for rows, table in tables.items()
    }
    times = defaultdict(list)
    for turn, change in product(range(turns), _CHANGES):
        for rows, table in rotated(tables.items(), turn):
            if change == "insert":
                table.insert(_rows(rows + turn, rows + turn + 1))
            else:
                table.delete(f"n = {turn * rows // turns}")
            for policy, connector in rotated(connectors[rows].items(), turn):
                sample = timed(connector.poll)
                expect(f"`{policy}` at {rows:,} rows", sample.changes, 1)
                times[change, rows, policy].append(sample.seconds * 1000)
    return times
