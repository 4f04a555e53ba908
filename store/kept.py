"""What was read or opened lately. Data files never change, so it never goes out of date."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import pyarrow as pa
from cachetools import LRUCache

_ROWS_BYTES = 32 << 20
_COLUMN_BYTES = 2048  # What Arrow needs for a column, however short.
_READERS = 8

_Item = TypeVar("_Item")


class Kept(Generic[_Item]):
    """A key must name the files that its item came from. The items unused for longest make room."""

    def __init__(self, budget: int, size: Callable[[_Item], int]) -> None:
        self._items = LRUCache[Hashable, _Item](budget, size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Item | None:
        with self._lock:
            return self._items.get(key)

    def pop(self, key: Hashable) -> _Item | None:
        with self._lock:
            return self._items.pop(key, None)

    def put(self, key: Hashable, item: _Item) -> None:
        with self._lock, suppress(ValueError):  # It is larger than the whole budget.
            self._items[key] = item


def kept_rows() -> Kept[pa.Table]:
    return Kept(_ROWS_BYTES, lambda rows: rows.nbytes + _COLUMN_BYTES * rows.num_columns)


def kept_readers() -> Kept[Any]:
    return Kept(_READERS, lambda _: 1)
