"""The peak memory of `omnifeed changes` on the largest commits, and its time against a tenth of the size."""

from statistics import median

from benchmarks import graphs, people
from benchmarks.product import command
from benchmarks.results import Row
from benchmarks.timing import expect
from omnifeed.store import open_source

LIMIT_MB = 600


def rows_memory(bench):
    """A snapshot, an overwrite and a delete of a table of narrow rows.

    Measures the peak resident size of `omnifeed changes`, in one run. The overwrite changes every row, and
    the delete removes every row. The tenth-size case runs before and after the full-size one, and startup
    time is subtracted from both.
    """
    rows = bench.sizes.memory_rows
    for work, step in (("Snapshot", "load"), ("Overwrite", "overwrite"), ("Delete", "delete")):
        yield from _measure(bench, f"{work} of {rows:,} rows", graphs.churned, rows, step)


def vectors_memory(bench):
    """A snapshot of rows with vectors.

    Measured as `rows-memory` is.
    """
    rows = bench.sizes.memory_vectors
    work = f"Snapshot of {rows:,} rows with vectors"
    return _measure(bench, work, lambda count: graphs.heavy(count, "embedding"), rows, "load")


def blobs_memory(bench):
    """A snapshot of rows with blobs.

    Measured as `rows-memory` is. Each blob is 500 kB of random bytes.
    """
    rows = bench.sizes.memory_blobs
    work = f"Snapshot of {rows * people.BLOB_BYTES / 1e9:g} GB of blobs"
    return _measure(bench, work, lambda count: graphs.heavy(count, "photo"), rows, "load")


def _measure(bench, work, make, rows, step):
    def run(count, start=None):
        graph = make(count)
        path = bench.play(graph, graph.index(step)).path
        own = "snapshot" if step == "load" else f"after:{open_source(str(path)).head().parent_id}"
        graph.warm()
        finished = command("changes", path, "--start", start or own)
        expect(work, finished.changes, 0 if start else count)
        return finished

    before, whole, after = run(rows // 10), run(rows), run(rows // 10)
    # Starting Python would be a large share of the smaller time, and flatter the ratio.
    starting = min(run(rows // 10, "now").seconds for _ in range(2))
    seconds, tenth = (
        max(s - starting, 0.001) for s in (whole.seconds, median([before.seconds, after.seconds]))
    )
    yield Row(f"{work}, peak memory", "MB", whole.peak_mb, under=LIMIT_MB)
    yield Row(f"{work}, time", "s", seconds, "itself at a tenth of the size", tenth, at_most=12)
