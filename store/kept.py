"""Rows that were read lately. Data files never change, so these never go out of date."""

import threading
from collections.abc import Hashable

import pyarrow as pa
from cachetools import LRUCache

_BYTES = 32 << 20
_COLUMN_BYTES = 2048  # What Arrow needs for a column, however short.


class Kept:
    """A key must name the files that the rows came from. The rows unused for longest make room."""

    def __init__(self) -> None:
        self._tables = LRUCache[Hashable, pa.Table](_BYTES, _size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> pa.Table | None:
        with self._lock:
            return self._tables.get(key)

    def put(self, key: Hashable, rows: pa.Table) -> None:
        if _size(rows) <= _BYTES // 4:
            with self._lock:
                self._tables[key] = rows


def _size(rows: pa.Table) -> int:
    return rows.nbytes + _COLUMN_BYTES * rows.num_columns
