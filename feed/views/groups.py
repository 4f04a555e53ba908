"""The many-to-many step of a join, on integers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..sort.merge import Indices

BATCH_ROWS = 65_536


class Groups:
    """Some rows, grouped by their codes, which are below `count`."""

    def __init__(self, codes: NDArray[np.integer], count: int) -> None:
        self._rows = np.argsort(codes, kind="stable")
        self._counts = np.bincount(codes, minlength=count)
        self._starts = np.cumsum(self._counts) - self._counts

    def pairs(self, wanted: NDArray[np.integer]) -> Iterator[tuple[Indices, Indices]]:
        """Yields the rows that have each wanted code, and beside each row the place of that code in `wanted`.

        Many rows can meet many codes, so their product is built in batches.
        """
        counts = self._counts[wanted]
        stops, total = np.cumsum(counts), int(counts.sum())
        for first in range(0, total, BATCH_ROWS):
            pair = np.arange(first, min(first + BATCH_ROWS, total))
            place = np.searchsorted(stops, pair, "right")
            yield self._rows[self._starts[wanted[place]] + stops[place] - 1 - pair], place
