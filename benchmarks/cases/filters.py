"""What a filter saves on a table of vectors."""

import lance
import numpy as np
import pyarrow as pa

from benchmarks.product import running
from benchmarks.results import Row
from benchmarks.timing import expect, timed

_FLOATS = 768
_FEWEST_ROWS = 5000  # In a smaller table, the files' metadata outweighs the rows that pass.


def filtered(bench):
    """The bytes that a commit of wide rows costs when a filter passes 1% of them, against those rows' vectors.

    Counts the bytes that Lance reads for one commit of rows with a 768-float vector, under a `select.where`
    that passes 1% of them. The peer is the size of the vectors that pass, plus the two integer columns of
    every row.
    """
    count, path = max(bench.sizes.vector_rows, _FEWEST_ROWS), bench.folder() / "docs.lance"
    floats = np.random.default_rng(0).random(count * _FLOATS, np.float32)
    ids = np.arange(count)
    rows = pa.table(
        {"id": ids, "tenant": ids % 100, "vector": pa.FixedSizeListArray.from_arrays(floats, _FLOATS)}
    )
    lance.write_dataset(rows[:0], path)
    connector = running(str(path), **{"source.key": ["id"], "select.where": {"docs": "tenant = 7"}})
    lance.write_dataset(rows, path, mode="append")
    before = lance.bytes_read_counter()
    expect("the filter", timed(connector.poll).changes, count // 100)
    read = lance.bytes_read_counter() - before
    yield Row(
        f"Read for a commit of {count:,} rows with vectors, of which a filter passes 1%",
        "MB",
        read / 1e6,
        "the vectors that pass, and the other columns",
        (count // 100 * _FLOATS * 4 + count * 16) / 1e6,
        at_most=1.2,
    )
