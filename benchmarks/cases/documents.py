"""Document views: one commit, an install, and a hub."""

from functools import partial
from statistics import median

import duckdb
import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import graphs
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.product import command, running, settings_of
from benchmarks.results import Row
from benchmarks.timing import Mismatch, expect, race, rotated, spread, timed
from omnifeed.connector.ops.browse import histories
from omnifeed.store import open_source

_STAFF = {"path": ["~WorksAt"]}
_COUNT = _STAFF | {"aggregate": "count"}
_FIRST = _STAFF | {"order_by": "name", "limit": 100}

_JOIN = """
SELECT c.id, c.name, coalesce(
    list({{'id': p.id, 'name': p.name, 'edge': {{'id': w.id, 'role': w.role}}}} {order}) FILTER (p.id IS NOT NULL), []
) AS staff
FROM Company c LEFT JOIN (WorksAt w JOIN Person p ON p.id = w.src) ON w.dst = c.id
GROUP BY c.id, c.name {outer_order}
"""
_ORDERED = _JOIN.format(order="ORDER BY p.id, w.id", outer_order="ORDER BY c.id")
_UNORDERED = _JOIN.format(order="", outer_order="")


def _settings(**include):
    return {"views": {"company": {"root": "Company", "include": include}}, "select.types": ["company"]}


def document_commit(bench):
    """A one-row commit that changes one document, as the graph grows.

    Times the poll that finds the commit and encodes its event, on indexed graphs that advance together. Each
    commit renames a person who works at one company of ten people, whose document has a list and a count. The
    first commit is reported apart, since a process reads the `src` and `dst` that it joins by once.
    """
    sizes, settings = bench.sizes, _settings(staff=_STAFF, headcount=_COUNT)
    small, large = sizes.table_rows[0], sizes.table_rows[-1]
    cached = {rows: graphs.staffed(rows, 3 * sizes.rounds) for rows in (small, large)}
    playbacks = {rows: bench.play(graph, graph.index("loaded")) for rows, graph in cached.items()}
    connectors = {rows: running(playback.path, **settings) for rows, playback in playbacks.items()}
    times = {rows: [] for rows in cached}
    for turn in range(playbacks[small].remaining):
        for rows, playback in rotated(playbacks.items(), turn):
            playback.advance()
            sample = timed(connectors[rows].poll)
            expect(f"A commit on {rows:,} rows", sample.changes, 1)
            times[rows].append(1000 * sample.seconds)
    work = f"One-row commit to a document, {large:,} rows"
    ours, theirs = median(times[large][1:]), median(times[small][1:])
    yield Row(
        work, "ms", ours, f"itself at {small:,} rows", theirs, at_most=1.5, control=spread(times[large][1:])
    )
    yield Row(f"{work}, a process's first", "ms", times[large][0])


def document_install(bench):
    """Installing a document view, against DuckDB.

    Times the first snapshot of each company with its people, as far as Arrow batches, from opening the graph.
    DuckDB reads the same Lance tables as Arrow, and runs `LEFT JOIN` and `list()` on all cores. Its output must
    equal omnifeed's, so it sorts the documents and their items. It is also timed without either sort.
    """
    edges = bench.sizes.document_edges
    graph = graphs.employment(edges // 2, edges // 10, edges)
    ours, theirs = pa.concat_tables(_documents(graph)), _joined(graph, _ORDERED)
    if not ours.equals(theirs.cast(ours.schema)):
        raise Mismatch("DuckDB's documents differ from omnifeed's.")
    del ours, theirs
    sides = {
        "ours": partial(timed, lambda: sum(map(_items, _documents(graph)))),
        "DuckDB": partial(timed, lambda: _items(_joined(graph, _ORDERED))),
        "DuckDB, unsorted": partial(timed, lambda: _items(_joined(graph, _UNORDERED))),
    }
    seconds = race(sides, edges, bench.sizes)
    row = partial(
        Row,
        f"Installing documents over {edges:,} edges",
        "s",
        seconds["ours"],
        control=seconds.spreads["ours"],
    )
    yield row("DuckDB", seconds["DuckDB"], at_most=2)
    yield row("DuckDB, unsorted", seconds["DuckDB, unsorted"])


def _documents(graph):
    settings = settings_of(graph.path, _settings(staff=_STAFF))
    (history,) = histories(settings, settings.open_source(), views_only=True).values()
    head = history.partition.snapshot(history.partition.head())
    return (batch.after for _, batch in history.rows(head))


def _joined(graph, sql):
    source = open_source(str(graph.path))
    with duckdb.connect() as db:
        for pin in source.snapshot(source.head()).pins.values():
            version = pin.open().version
            db.register(pin.type.name, lance.dataset(version.dataset.location, version.number).to_table())
        return pa.table(db.sql(sql))


def _items(documents):
    return int(np.sum(pc.list_value_length(documents["staff"])))


def document_hub_memory(bench):
    """A document whose root has a million neighbours.

    Measures the peak resident size of `omnifeed changes`, in one run each. The document has a count of its
    people, and the first 100 by name. The commit renames one of those.
    """
    edges = bench.sizes.document_edges
    path = graphs.staffed(2 * edges + 1, 1, staff=edges).path
    last_commit = f"after:{open_source(str(path)).head().parent_id}"
    for work, start in (("Snapshot", "snapshot"), ("Commit", last_commit)):
        finished = command(
            "changes", path, "--start", start, settings=_settings(staff=_FIRST, headcount=_COUNT)
        )
        expect(work, finished.changes, 1)
        yield Row(
            f"{work} of a document with {edges:,} neighbours, peak memory",
            "MB",
            finished.peak_mb,
            under=LIMIT_MB,
        )
