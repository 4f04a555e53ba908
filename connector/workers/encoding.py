"""Has workers encode a scan's batches ahead of their turn.

A worker cannot know which numbers its events will get, so it writes only the `bodies` of the records. The connector
completes them, and the records are the same whoever wrote which part.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from ...feed.emit import Emit
from ..formats.format import Format, SourceInfo
from .pool import Workers, unshared
from .worker import Job, Worker

_Result = TypeVar("_Result")

# A smaller batch is encoded in about the time that it takes to send.
FEW_BYTES = 64 << 10


def with_bodies(
    workers: Workers | None, format: Format, batches: Iterable[Emit], source: SourceInfo
) -> Iterator[tuple[Emit, pa.Array | None]]:
    """Each batch with its bodies, or with None if it is left to the caller."""
    if workers is None:
        return ((batch, None) for batch in batches)
    return workers.ahead(batches, lambda batch: job_on(batch, partial(_bodies, format.name, source)))


def job_on(batch: Emit, work: Callable[[Emit, Worker], _Result]) -> Job[_Result] | None:
    """None if the batch is too small for a worker."""
    if sum(rows.nbytes for rows in (batch.before, batch.after) if rows is not None) < FEW_BYTES:
        return None
    before, after = (None if rows is None else unshared(rows) for rows in (batch.before, batch.after))
    return partial(
        work,
        replace(batch, order=pa.nulls(len(batch)), keys=unshared(batch.keys), before=before, after=after),
    )


def _bodies(format: str, source: SourceInfo, batch: Emit, worker: Worker) -> pa.Array:
    started = time.perf_counter()
    bodies = worker.format(format).bodies(batch, source)
    worker.metrics.spent("encode", time.perf_counter() - started)
    return bodies
