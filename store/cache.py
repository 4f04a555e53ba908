"""Caches of rows and open readers. Data files never change, so an entry is valid as long as its table exists."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary, ref

import lance
import pyarrow as pa
from cachetools import LRUCache
from pyroaring import FrozenBitMap

from .scratch import ScratchArrays

_BYTES = 32 << 20
_ARRAY_BYTES = 2048  # What Arrow needs for an array, however short.
_DELETION_BYTES = 1 << 20
_READERS = 8
_PAGED_FILES = 256
_KEY_SUMMARIES = 20_000
_PARSED_FRAGMENTS = 20_000  # One takes up to 8 kB.

_Item = TypeVar("_Item")


class SharedCache(Generic[_Item]):
    """A thread-safe LRU cache with a size budget. A key must name the files that its item was read from."""

    def __init__(self, budget: int, size: Callable[[_Item], int]) -> None:
        self._items = LRUCache[Hashable, _Item](budget, size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Item | None:
        with self._lock:
            return self._items.get(key)

    def pop(self, key: Hashable) -> _Item | None:
        with self._lock:
            return self._items.pop(key, None)

    def discard(self, is_unwanted: Callable[[Any], bool]) -> None:
        """By their keys."""
        with self._lock:
            for key in list(filter(is_unwanted, self._items)):
                del self._items[key]

    def put(self, key: Hashable, item: _Item) -> None:
        with self._lock, suppress(ValueError):  # It is larger than the whole budget.
            self._items[key] = item


class KeyLocks:
    """A lock for each key. Threads that want the same file take turns, so the second finds it in a cache."""

    def __init__(self) -> None:
        self._locks = WeakValueDictionary[Hashable, AbstractContextManager[bool]]()
        self._lock = threading.Lock()

    def __getitem__(self, key: Hashable) -> AbstractContextManager[bool]:
        with self._lock:
            return self._locks.setdefault(key, threading.Lock())


class Budget:
    """The bytes that several caches may still take between them."""

    def __init__(self, size: int) -> None:
        self.left = size
        self._lock = threading.RLock()  # A cache gives its share back when it is collected, at any moment.

    def spend(self, size: int) -> None:
        with self._lock:
            self.left -= size


class Holder(Protocol):
    def release(self) -> None:
        """Drops its references to what can be read again. Any thread may call it, so it changes none of that."""


class Allowance:
    """A limit on what many holders keep between them. Beyond it, those that were quiet longest release theirs."""

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        # One that has been collected counts until its turn comes.
        self._weights = OrderedDict[ref[Holder], int]()
        self._lock = threading.Lock()

    def use(self, holder: Holder, weight: int) -> None:
        """It now keeps this much. The last to call is never released, however much that is."""
        key, evicted = ref(holder), []
        with self._lock:
            self._total += weight - self._weights.pop(key, 0)
            self._weights[key] = weight
            while self._total > self._limit and len(self._weights) > 1:
                oldest, freed = self._weights.popitem(last=False)
                self._total -= freed
                evicted.append(oldest())
        for other in filter(None, evicted):
            other.release()


class Caches:
    """What the tables of one source share: Lance's own caches, small fragments' rows, deletions, readers, pages and keys."""

    def __init__(self) -> None:
        self.backlogs = Budget(2 * _BYTES)
        self.reading = KeyLocks()
        self.scratch = ScratchArrays(_BYTES)
        self.metadata = Allowance(_PARSED_FRAGMENTS)
        #: A key begins with the root of the table.
        self.key_summaries = SharedCache[Any](_KEY_SUMMARIES, lambda _: 1)
        self.empty()

    def reset(self, *roots: str) -> None:
        """Needed when a table in these folders is recreated, because its file names may be reused.

        The key summaries of tables elsewhere are kept, since making one again reads a whole column.
        """
        folders = tuple(f"{root}/" for root in roots)
        self.key_summaries.discard(lambda key: f"{key[0]}/".startswith(folders))
        self.empty()

    def empty(self) -> None:
        """Frees what is quick to read again."""
        self.session = lance.Session(index_cache_size_bytes=_BYTES, metadata_cache_size_bytes=_BYTES)
        self.rows = SharedCache[pa.Table](_BYTES, _size)
        self.deletions = SharedCache[FrozenBitMap](_DELETION_BYTES, _bitmap_size)
        self.readers = SharedCache[Any](_READERS, lambda _: 1)
        self.pages = SharedCache[Any](_PAGED_FILES, lambda _: 1)


def _size(rows: pa.Table) -> int:
    return rows.nbytes + _ARRAY_BYTES * sum(map(_arrays, rows.schema.types))


def _bitmap_size(offsets: FrozenBitMap) -> int:
    return sys.getsizeof(offsets) + _ARRAY_BYTES


def _arrays(type: pa.DataType) -> int:
    count = type.num_fields
    return 1 + sum(_arrays(type.field(at).type) for at in range(count)) if count else 1
