"""The keys that digests cannot settle, in a fixed amount of memory."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...feed.diff.equality import Mask

Buckets = NDArray[np.uint32]

_BUCKETS = 1 << 24


def buckets_of(keys: Sequence[bytes]) -> Buckets:
    return np.fromiter(map(crc32, keys), np.uint32, len(keys)) % np.uint32(_BUCKETS)


def as_bytes(column: pa.Array | pa.ChunkedArray) -> list[bytes]:
    """Several times as fast as `to_pylist`."""
    return column.to_numpy(zero_copy_only=False).tolist()


class Suspects:
    """Marks buckets of keys. A key that shares a suspect's bucket is compared by value too, which only takes time."""

    def __init__(self) -> None:
        self._marked = np.zeros(_BUCKETS, bool)  # The system gives it memory only where it is written to.
        #: About how many keys there are.
        self.count = 0

    def add(self, buckets: Buckets) -> None:
        new = np.unique(buckets[~self._marked[buckets]])
        self._marked[new] = True
        self.count += len(new)

    def add_keys(self, keys: pa.Array | pa.ChunkedArray) -> None:
        self.add(buckets_of(as_bytes(keys)))

    def among(self, buckets: Buckets) -> Mask:
        return self._marked[buckets]
