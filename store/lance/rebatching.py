"""Joins and cuts what Lance returns into batches of the usual size."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from ..batches import cut
from .take import Addresses

BATCH_ROWS = 32_768
BATCH_BYTES = 4 << 20


def cut_with_addresses(addresses: Addresses, rows: pa.Table) -> Iterator[tuple[Addresses, pa.Table]]:
    start = 0
    for piece in cut(rows, BATCH_BYTES):
        yield addresses[start : start + (piece.num_rows or len(addresses))], piece  # It may have no columns.
        start += piece.num_rows


def even_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Joins the batches of a scan in small steps, and cuts those that turn out too large."""
    held: list[pa.RecordBatch] = []
    count = size = 0
    for batch in batches:
        held.append(batch)
        count, size = count + batch.num_rows, size + batch.get_total_buffer_size()
        if count >= BATCH_ROWS // 4 or size >= BATCH_BYTES // 2:
            yield from _joined(held)
            held, count, size = [], 0, 0
    if count:
        yield from _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> Iterator[pa.Table]:
    return (piece.combine_chunks() for piece in cut(pa.Table.from_batches(batches), BATCH_BYTES))
