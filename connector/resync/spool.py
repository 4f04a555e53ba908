"""Keeps batches in the scratch folder, so that the few which matter can be read again.

Reading them again from Kafka or the source would not be safe: compaction can remove a record meanwhile, and a server
gives its tables only at its head.
"""

from __future__ import annotations

import io
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

import pyarrow as pa

from ...feed.diff.equality import Mask
from ...store.errors import scratch_full
from .suspects import Buckets, Suspects

_Batch = TypeVar("_Batch")

_CODEC = "lz4"
# Small rows are mostly envelope, which shrinks tenfold. Large ones are mostly vectors or blobs, which do not.
_SMALL_ROW_BYTES = 8192


class Spool(Generic[_Batch]):
    """The file has no name, so it disappears even if the process is killed."""

    def __init__(self, memory: int) -> None:
        """Up to `memory` bytes need no file."""
        self._file = tempfile.SpooledTemporaryFile(memory, prefix="omnifeed-")  # noqa: SIM115
        self._batches = 0

    def add(self, batch: _Batch, buckets: Buckets) -> int:
        """There is one bucket for each row. Returns the batch's position."""
        data = _pickled(batch)
        size, is_compressed = len(data), len(data) < _SMALL_ROW_BYTES * len(buckets)
        stored = pa.compress(data, _CODEC) if is_compressed else data
        try:
            position = self._file.seek(0, io.SEEK_END)
            self._file.write(pickle.dumps((buckets, len(stored), size, is_compressed)))
            self._file.write(stored)
            self._file.flush()
        except OSError as error:
            raise scratch_full(f"Cannot write to the scratch folder while comparing: {error}") from error
        self._batches += 1
        return position

    def at(self, position: int) -> _Batch:
        self._file.seek(position)
        _, *sizes = pickle.load(self._file)
        return self._read(*sizes)

    def with_suspects(self, suspects: Suspects) -> Iterator[tuple[_Batch, Mask]]:
        """In their order, the batches that have any suspects, each with a mask of those rows."""
        position = 0
        for _ in range(self._batches):
            self._file.seek(position)
            buckets, stored_size, size, is_compressed = pickle.load(self._file)
            position = self._file.tell() + stored_size
            mask = suspects.among(buckets)
            if mask.any():
                yield self._read(stored_size, size, is_compressed), mask

    def _read(self, stored_size: int, size: int, is_compressed: bool) -> _Batch:
        stored = self._file.read(stored_size)
        return pickle.loads(pa.decompress(stored, size, _CODEC) if is_compressed else stored)

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()


def _pickled(batch: object) -> memoryview:
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # A batch has no cycles, and remembering each of its values takes most of the time.
    pickler.dump(batch)
    return buffer.getbuffer()
