"""Holds a commit's changes or a baseline: in memory while small, then in a temporary file."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import IO

from ..errors import scratch_full

MEMORY_BYTES = 8 << 20


class KeyedSpool:
    """Stores chunks of bytes by key, and reads each key's chunks back in the order in which they were added."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES, prefix="omnifeed-")  # noqa: SIM115
        self._pieces: dict[Hashable, list[tuple[int, int]]] = {}
        self.size = 0
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._file)

    def add(self, key: Hashable, data: bytes) -> None:
        with self._using():
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
            self._pieces.setdefault(key, []).append((self.size, len(data)))
            self.size += len(data)

    def read(self, key: Hashable) -> Iterator[bytes]:
        for start, size in self._pieces.get(key, ()):
            with self._using():
                self._file.seek(start)
                data = self._file.read(size)
            yield data

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise scratch_full(f"Cannot keep the server's reply in the temporary folder: {error}") from error


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()
