"""Walks sorted streams of batches side by side. Every batch has the binary column `ORDER`."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.batches import contiguous
from .order import argsort_keys

ORDER = "order"

Indices = NDArray[np.int64]


class _StreamBuffer:
    """The rows of one stream that have been read and not yet passed on."""

    def __init__(self, batches: Iterable[pa.Table]) -> None:
        self._batches = (batch for batch in batches if batch.num_rows)
        self.rows: pa.Table | None = None
        self.more = True
        self._batch_rows = 1

    def fill(self) -> None:
        # Refilling at half a batch keeps windows large, however the streams' batches line up.
        while self.more and (self.rows is None or 2 * self.rows.num_rows <= self._batch_rows):
            batch = next(self._batches, None)
            if batch is None:
                self.more = False
            else:
                self._batch_rows = batch.num_rows
                self.rows = batch if self.rows is None else pa.concat_tables([self.rows, batch])

    def up_to(self, bound: bytes | None) -> pa.Table | None:
        rows = self.rows
        if rows is None:
            return None
        count = len(rows) if bound is None else bisect_right(rows[ORDER], bound, key=lambda key: key.as_py())
        self.rows = rows[count:] if count < len(rows) else None
        return rows[:count] if count else None


def windows(streams: Sequence[Iterable[pa.Table]]) -> Iterator[list[pa.Table | None]]:
    """Splits the streams into ascending key ranges, and yields each stream's rows for one range at a time.

    Keys must be strictly ascending within a stream. All the rows of one key are then in the same window.
    """
    heads = [_StreamBuffer(stream) for stream in streams]
    while True:
        for head in heads:
            head.fill()
        holding = [head for head in heads if head.rows is not None]
        if not holding:
            return
        bound = _window_end(holding)
        yield [head.up_to(bound) for head in heads]


def _window_end(holding: Sequence[_StreamBuffer]) -> bytes | None:
    """The highest key up to which every stream has been read. None if all the buffered rows can go."""
    if len(holding) == 1:
        return None
    last_keys = [head.rows[ORDER][-1].as_py() for head in holding if head.more and head.rows is not None]
    return min(last_keys, default=None)


def coalesce_batches(batches: Iterable[pa.Table], rows: int, size: float = math.inf) -> Iterator[pa.Table]:
    """Concatenates small batches until they reach `rows` rows or `size` bytes, to save per-batch overhead."""
    held: list[pa.Table] = []
    count = total = 0
    for batch in batches:
        held.append(batch)
        count, total = count + batch.num_rows, total + batch.nbytes
        if count >= rows or total >= size:
            yield pa.concat_tables(held).combine_chunks()
            held, count, total = [], 0, 0
    if count:
        yield pa.concat_tables(held).combine_chunks()


@dataclass(frozen=True)
class Joined:
    """A full outer join: every key in order, with its row index in each batch, or -1 where it is absent."""

    order: pa.Array
    left: Indices
    right: Indices


def join(left: pa.Table | None, right: pa.Table | None) -> Joined:
    keys = [contiguous(side[ORDER]) for side in (left, right) if side is not None]
    every = np.arange(len(keys[0]))
    if len(keys) == 1:
        none = np.full(len(every), -1)
        return Joined(keys[0], none, every) if left is None else Joined(keys[0], every, none)
    if keys[0].equals(keys[1]):
        return Joined(keys[0], every, every)
    both = pa.concat_arrays(keys)
    rows = argsort_keys(both)  # Of equal keys the left comes first.
    ordered = both.take(rows)
    paired = np.append(pc.equal(ordered[:-1], ordered[1:]).to_numpy(zero_copy_only=False), False)
    first = np.flatnonzero(np.append(True, ~paired[:-1]))
    last = rows[first + paired[first]]
    count = len(keys[0])
    return Joined(
        ordered.take(first), np.where(rows[first] < count, rows[first], -1), np.maximum(last - count, -1)
    )


def pick(rows: pa.Table, indices: Indices) -> pa.Table:
    """The rows at these rising indices, with a row of nulls for each -1."""
    absent = indices < 0
    if absent.any():
        return rows.take(pa.array(indices, mask=absent))
    if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
        return rows.slice(indices[0], len(indices))
    return rows.take(indices)
