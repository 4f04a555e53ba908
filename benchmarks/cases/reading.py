"""The feed's own choices, each against the alternative, up to Arrow batches."""

from functools import partial

import pyarrow as pa

from benchmarks import graphs
from benchmarks.results import Row
from benchmarks.timing import Mismatch, race, timed
from omnifeed.feed.diff.tables import diff_tables
from omnifeed.feed.emit import ScanOptions
from omnifeed.feed.views.plan import Input, View
from omnifeed.feed.views.rows import view_rows
from omnifeed.store import open_source
from omnifeed.store.model import Cost

_SHARES = (0.001, 0.01, 0.1, 0.5, 1)


def wide(bench):
    """The selectivity gate, against always taking rows and always scanning fragments.

    Times one update of a random share of 40,000 wide rows, as far as Arrow batches, in up to nine runs.
    omnifeed normally chooses between fetching the changed rows by their addresses (*take*) and scanning the
    column (*scan*). The peers are omnifeed forced to use each.
    """
    rows = bench.sizes.wide_rows
    for share in _SHARES:
        changed = round(rows * share)
        graph = graphs.wide(rows, changed)
        sides = {fetch: partial(_diff, graph, fetch) for fetch in ("auto", "take", "scan")}
        sides["scan"]()  # Brings the files into the page cache.
        seconds = race(sides, changed, bench.sizes.thorough())
        best = min(("take", "scan"), key=seconds.get)
        ours, theirs = 1000 * seconds["auto"], 1000 * seconds[best]
        yield Row(
            f"Wide rows, {share * 100:g}% changed",
            "ms",
            ours,
            f"always {best}",
            theirs,
            at_most=1.25,
            control=seconds.spreads["auto"],
        )


def _diff(graph, fetch):
    source = open_source(str(graph.path))
    before, after = (source.snapshot(commit).pin("Person").open() for commit in source.commits()[-2:])
    return timed(lambda: sum(map(len, diff_tables(before, after, ScanOptions(fetch=fetch), Cost()).emits)))


def views(bench):
    """Installing a one-edge view, with and without the as-of drop.

    Times the first snapshot of the view `Person -WorksAt-> Company`, as far as Arrow batches, with and
    without the as-of drop. The two outputs must be equal. The published gains for this technique are 1.1
    times (dense) and 2 times (sparse). In omnifeed, the update paths that it drops would read only keys.
    """
    for density, (persons, companies, edges) in (
        ("dense", bench.sizes.dense),
        ("sparse", bench.sizes.sparse),
    ):
        graph = graphs.employment(persons, companies, edges)
        dropped, kept = (
            pa.concat_tables(e.to_table() for e in _install(graph, drop)) for drop in (True, False)
        )
        if not dropped.equals(kept):
            raise Mismatch(f"The as-of drop changes the rows of the view on the {density} graph.")
        sides = {drop: partial(_timed_install, graph, drop) for drop in (True, False)}
        seconds = race(sides, edges, bench.sizes)
        work = f"Installing a view, {density}: {persons + companies:,} nodes and {edges:,} edges"
        yield Row(
            work,
            "ms",
            1000 * seconds[True],
            "without the as-of drop",
            1000 * seconds[False],
            control=seconds.spreads[True],
        )


def _install(graph, drop):
    source = open_source(str(graph.path))
    snapshot = source.snapshot(source.head())
    person, job, company = (snapshot.pin(name).type.id for name in ("Person", "WorksAt", "Company"))
    inputs = (
        Input(person, (("id", "n0_id"), ("name", "n0_name"))),
        Input(job, (("role", "e0_role"),), "src", "dst"),
        Input(company, (("id", "n1_id"), ("name", "n1_name"))),
    )
    return view_rows(View("employment", inputs), snapshot, ScanOptions(), Cost(), drop=drop)


def _timed_install(graph, drop):
    return timed(sum, map(len, _install(graph, drop)))
