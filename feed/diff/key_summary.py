"""Remembers where a table's keys are, so that finding one reads only the rows that may have it.

A data file never changes, so its keys are read once, when they are first needed, and serve every version that lists
it. Deleted rows are included, since other versions may have them. A summary therefore gives every address at which a
version has a key, and perhaps others: of deleted rows, of other versions' fragments, or of a key with the same hash.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from ...store.lance.dataset import Version
from ...store.lance.fragment import Fragment
from ...store.lance.schema import Field
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost
from ...store.scratch import ScratchArrays
from ..sort.keys import encode_keys
from .key_hashes import RUN_ROWS, SortedRun, hash_keys

# A summary starts afresh when it has this many times the largest version's rows, as after some compactions or overwrites.
_MOST_GROWTH = 3
_SPARE_ROWS = 10_000
_FRAGMENTS_AT_ONCE = 256


class KeySummary:
    """The hashes of some columns of one table, over all its versions and branches. Threads share it."""

    def __init__(self, columns: Sequence[Column], scratch: ScratchArrays) -> None:
        self._columns, self._scratch = columns, scratch
        self._lock = threading.Lock()
        self._clear()

    @classmethod
    def of(cls, table: LanceTable, columns: Sequence[Column]) -> KeySummary:
        dataset = table.version.dataset
        caches = dataset.storage.caches
        key = dataset.root, *((column.name, column.type) for column in columns)
        with caches.reading[key]:
            if (summary := caches.key_summaries.get(key)) is None:
                summary = cls(columns, caches.scratch)
                caches.key_summaries.put(key, summary)
        return summary

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def runs_for(
        self, table: LanceTable, fragments: set[Fragment], cached: Sequence[Column], cost: Cost
    ) -> list[SortedRun]:
        """Runs that hold every row of these fragments. A fragment that is in memory with the columns `cached` is not read."""
        with self._lock:
            if self._is_outgrown(table):
                self._clear()
            self._most_rows = max(self._most_rows, table.rows)
            if table.version.fields != self._last_fields:  # Another column may have taken the key's name.
                self._last_fields = table.version.fields
                self._last_asked.clear()
            asked = next(iter(self._last_asked.values()), set[Fragment]())
            unread = [f for f in fragments - asked if self._identity(table, f) not in self._read]
            unread.sort(key=lambda fragment: fragment.id)
            for group in _groups(unread):
                self._add(self._batches(table, group, cached, cost))
                self._read.update(self._identity(table, fragment) for fragment in group)
            self._last_asked = WeakKeyDictionary({table.version: fragments})
            return list(self._runs)

    def _clear(self) -> None:
        self._runs: list[SortedRun] = []
        self._read: set[Hashable] = set()
        self._most_rows = 0  # Or a branch with few rows would discard what the others need.
        # Versions share the objects of their fragments, so these spare working out the identity of each.
        # They are kept only as long as the version that was asked about.
        self._last_asked = WeakKeyDictionary[Version, set[Fragment]]()
        self._last_fields: Sequence[Field] = ()

    def _is_outgrown(self, table: LanceTable) -> bool:
        allowed_for = (sum(run.rows for run in self._runs) - _SPARE_ROWS) // _MOST_GROWTH
        if allowed_for <= max(self._most_rows, table.rows):
            return False
        return allowed_for > sum(fragment.physical_rows for fragment in table.fragments)

    def _identity(self, table: LanceTable, fragment: Fragment) -> Hashable:
        return fragment.id, fragment.physical_rows, *(table.storage(fragment, c) for c in self._columns)

    def _batches(
        self, table: LanceTable, fragments: Sequence[Fragment], cached: Sequence[Column], cost: Cost
    ) -> Iterator[tuple[Addresses, pa.Table]]:
        on_storage = []
        for fragment in fragments:
            rows = table.cached_rows(fragment, cached) if cached else None
            if rows is None:
                on_storage.append(fragment.undeleted() if fragment.deletion_file else fragment)
            else:
                yield np.arange(len(rows), dtype=np.uint64) + np.uint64(fragment.id << 32), rows
        for addresses, rows in table.scan(on_storage, self._columns, cost):
            cost.rows += len(addresses)
            yield addresses, rows

    def _add(self, batches: Iterator[tuple[Addresses, pa.Table]]) -> None:
        held: list[SortedRun] = []
        count = 0
        for addresses, rows in batches:
            if count + len(addresses) > RUN_ROWS:
                self._push(held)
                held, count = [], 0
            order = encode_keys([rows[column.name] for column in self._columns])
            held.append(SortedRun.of(addresses, hash_keys(order)))
            count += len(addresses)
        if held:
            self._push(held)

    def _push(self, new: list[SortedRun]) -> None:
        """Merges these with the last runs of a like size, so that thousands of fragments make only a few runs."""
        kept = list(self._runs)
        count = sum(run.rows for run in new)
        while kept and kept[-1].rows <= min(2 * count, RUN_ROWS - count):
            count += kept[-1].rows
            new = [kept.pop(), *new]
        self._runs = [*kept, SortedRun.merged(new, self._scratch)]


def _groups(fragments: Sequence[Fragment]) -> Iterator[list[Fragment]]:
    """The fragments of each read. If one fails or is cancelled, the work of those before it is kept."""
    group: list[Fragment] = []
    count = 0
    for fragment in fragments:
        if group and (count + fragment.physical_rows > RUN_ROWS or len(group) == _FRAGMENTS_AT_ONCE):
            yield group
            group, count = [], 0
        group.append(fragment)
        count += fragment.physical_rows
    if group:
        yield group
