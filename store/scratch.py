"""Arrays that are kept for long: in memory within a budget, and beyond it in one file of the scratch folder."""

import mmap
import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import IO

import numpy as np
from numpy.typing import NDArray

from .errors import scratch_full

#: Gives a kept array. Hold the result only while it is needed, since the pages that were read count as memory.
KeptArray = Callable[[], NDArray[np.uint64]]

_ALWAYS_IN_MEMORY = 4096


class ScratchArrays:
    """The file has no name, so it disappears even if the process is killed."""

    def __init__(self, memory: int) -> None:
        self._memory_left = memory
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free_slots = defaultdict[int, list[int]](list)  # Where they start, by their size.
        self._lock = threading.RLock()  # An array gives its room back when it is collected, at any moment.

    def keep(self, values: NDArray[np.uint64]) -> KeptArray:
        """The array's room is used again once the result has been collected."""
        with self._lock:
            if values.nbytes <= max(self._memory_left, _ALWAYS_IN_MEMORY):
                return self._in_memory(values)
            try:
                return self._in_file(values)
            except OSError as error:
                raise scratch_full(
                    f"Cannot write a summary of a table's keys to the scratch folder: {error}"
                ) from error

    def _in_memory(self, values: NDArray[np.uint64]) -> KeptArray:
        def read() -> NDArray[np.uint64]:
            return values

        self._spend(values.nbytes)
        weakref.finalize(read, self._spend, -values.nbytes)
        return read

    def _spend(self, size: int) -> None:
        with self._lock:
            self._memory_left -= size

    def _in_file(self, values: NDArray[np.uint64]) -> KeptArray:
        size = values.nbytes
        # Slots come in powers of two, so that a freed one fits later arrays. What is never written takes no space.
        slot = max(1 << (size - 1).bit_length(), mmap.ALLOCATIONGRANULARITY)
        free = self._free_slots[slot]
        start = free.pop() if free else self._grow(slot)
        descriptor = self._descriptor()

        def read() -> NDArray[np.uint64]:
            mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=start)
            return np.frombuffer(mapped, np.uint64)

        weakref.finalize(read, self._release, slot, start)  # This also keeps the file open.
        data, written = values.data.cast("B"), 0
        while written < size:
            written += os.pwrite(descriptor, data[written:], start + written)
        return read

    def _grow(self, slot: int) -> int:
        self._end += slot
        return self._end - slot

    def _release(self, slot: int, start: int) -> None:
        with self._lock:
            self._free_slots[slot].append(start)

    def _descriptor(self) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="omnifeed-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file.fileno()
