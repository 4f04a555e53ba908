"""Reads the rows of a flat manifest, and remembers them by file: its versions share nearly all of theirs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from ..model import Cost, Kind, Type
from ..tables.dataset import Dataset, Version
from ..tables.fragment import Fragment
from ..tables.table import LanceTable

_MANIFEST = Type(Kind.TABLE, "__manifest", "__manifest")
_BATCH_ROWS = 32_768
_KEPT_FRAGMENTS = 1024
_KEPT_ROWS = 2 * _BATCH_ROWS


class _Kept:
    def __init__(self) -> None:
        self.tables: OrderedDict[Hashable, pa.Table] = OrderedDict()
        self._rows, self._lock = 0, threading.Lock()

    def add(self, fragment: Fragment, rows: pa.Table) -> None:
        with self._lock:
            if self.tables.setdefault(_key(fragment), rows) is rows:
                self._rows += rows.num_rows
            while len(self.tables) > _KEPT_FRAGMENTS or self._rows > _KEPT_ROWS:
                self._rows -= self.tables.popitem(last=False)[1].num_rows


_kept: WeakKeyDictionary[Dataset, _Kept] = WeakKeyDictionary()


def read_rows(manifest: Version, fragments: Sequence[Fragment], names: Collection[str]) -> Iterator[pa.Table]:
    """The live rows, in order. Most fragments hold a few, so they are joined into batches worth a pass of Arrow's."""
    table, kept = LanceTable.as_stored(_MANIFEST, manifest), _kept.setdefault(manifest.dataset, _Kept())
    columns = [column for column in table.columns if column.name in names]
    for group in _groups(fragments):
        if group[0].rows > _BATCH_ROWS:
            yield from (rows for _, rows in table.scan(group, columns, Cost()))
            continue
        found = {fragment: kept.tables.get(_key(fragment)) for fragment in group}
        if unread := [fragment for fragment in group if found[fragment] is None]:
            addresses, batches = zip(*table.scan(unread, columns, Cost()), strict=True)
            rows = batches[0] if len(batches) == 1 else pa.concat_tables(batches).combine_chunks()
            starts = np.concatenate(addresses).searchsorted(np.array([f.id << 32 for f in unread], np.uint64))
            for fragment, start in zip(unread, starts.tolist(), strict=True):
                found[fragment] = own = rows if len(unread) == 1 else rows.slice(start, fragment.rows)
                kept.add(fragment, own)
        yield found[group[0]] if len(group) == 1 else pa.concat_tables(found.values()).combine_chunks()


def _groups(fragments: Sequence[Fragment]) -> Iterator[list[Fragment]]:
    """Runs of fragments that together fit a batch. A larger one stands alone."""
    group: list[Fragment] = []
    count = 0
    for fragment in sorted((f for f in fragments if f.rows), key=lambda f: f.id):
        if group and count + fragment.rows > _BATCH_ROWS:
            yield group
            group, count = [], 0
        group.append(fragment)
        count += fragment.rows
    if group:
        yield group


def _key(fragment: Fragment) -> Hashable:
    return fragment.layout
