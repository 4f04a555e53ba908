"""Sorted hashes of keys, which tell at which addresses a key may be. They never outlive the process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...store.lance.take import Addresses
from ...store.scratch import KeptArray, ScratchArrays

Hashes = NDArray[np.uint64]

#: The most rows in a run. An entry has a row's number in its low 22 bits, and 42 bits of its key's hash above them.
RUN_ROWS = 1 << 22
_ROW_BITS = np.uint64(RUN_ROWS - 1)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hash_keys(order: pa.Array) -> Hashes:
    """Hashes encoded keys, eight bytes at a time. The bits that number a row are zero."""
    _, offsets, data = order.buffers()
    bounds = np.frombuffer(offsets, np.int32)[order.offset : order.offset + len(order) + 1].astype(np.int64)
    padded = b"".join([memoryview(data or b"")[bounds[0] : bounds[-1]], bytes(8)])
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))

    lengths = bounds[1:] - bounds[:-1]
    counts = lengths // 8 + 1
    ends = counts.cumsum()
    positions = _ranges(bounds[:-1] - bounds[0], counts, step=8)
    words = word_at[positions]
    words[ends - 1] &= _LOW_BYTES[lengths % 8]
    # The distance from its key's end makes a word count differently in each place.
    distances = np.repeat(bounds[1:] - bounds[0], counts) - positions
    words += distances.view(np.uint64) * _ODD
    return np.add.reduceat(_scrambled(words), ends - counts) & ~_ROW_BITS


def _scrambled(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        words ^= words >> np.uint64(32)
        words *= _ODD
    words ^= words >> np.uint64(29)
    return words


def _ranges(starts: NDArray[np.int64], counts: NDArray[np.int64], step: int = 1) -> NDArray[np.int64]:
    """So many numbers from each start, one range after the other."""
    before = counts.cumsum() - counts
    return np.repeat(starts - step * before, counts) + np.arange(0, step * counts.sum(), step)


@dataclass(frozen=True)
class SortedRun:
    """The sorted entries of some rows. The rows lie in stretches of consecutive addresses, which spares storing those."""

    rows: int
    entries: KeptArray
    first_rows: NDArray[np.uint64]
    first_addresses: Addresses

    @classmethod
    def of(cls, addresses: Addresses, hashes: Hashes) -> SortedRun:
        """A run in memory, of at least one row."""
        entries = np.sort(hashes | np.arange(len(hashes), dtype=np.uint64))
        firsts = np.flatnonzero(np.append(True, addresses[1:] - addresses[:-1] != 1))
        return cls(len(entries), lambda: entries, firsts.astype(np.uint64), addresses[firsts])

    @classmethod
    def merged(cls, runs: Sequence[SortedRun], scratch: ScratchArrays) -> SortedRun:
        entries = np.empty(sum(run.rows for run in runs), np.uint64)
        first_rows, start = [], 0
        for run in runs:
            np.add(run.entries(), np.uint64(start), out=entries[start : start + run.rows])
            first_rows.append(run.first_rows + np.uint64(start))
            start += run.rows
        entries.sort()
        first_addresses = np.concatenate([run.first_addresses for run in runs])
        return cls(len(entries), scratch.keep(entries), np.concatenate(first_rows), first_addresses)

    def addresses(self, hashes: Hashes) -> Addresses:
        """Where the rows with these hashes are. The search is fastest if they rise."""
        entries = self.entries()
        starts = entries.searchsorted(hashes)
        present = (entries.take(starts, mode="clip") ^ hashes) <= _ROW_BITS
        if not present.any():
            return np.empty(0, np.uint64)
        starts = starts[present]
        stops = entries.searchsorted(hashes[present] | _ROW_BITS, "right")
        rows = entries[_ranges(starts, stops - starts)] & _ROW_BITS
        stretches = self.first_rows.searchsorted(rows, "right") - 1
        return self.first_addresses[stretches] + (rows - self.first_rows[stretches])
