"""Reads the rows of a manifest in formats 6 to 9. They are cached by file, since versions share most files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from ..concurrently import for_each
from ..lance.dataset import Version
from ..lance.fragment import Fragment
from ..lance.gathering import Gathering
from ..lance.table import LanceTable
from ..lance.take import Addresses
from ..lance.whole_file import read_whole_file
from ..model import Cost, Kind, Type

MANIFEST = Type(Kind.TABLE, "__manifest", "__manifest")
_BATCH_ROWS = 32_768
_FEW_FILES = 128
_FEW_ROWS = 256


def read_rows(manifest: Version, fragments: Sequence[Fragment], names: Collection[str]) -> Iterator[pa.Table]:
    """Yields the live rows in order. Most fragments hold only a few, so they are combined into larger batches."""
    for group in _groups(fragments):
        if group[0].rows > _BATCH_ROWS:
            yield from (rows for _, rows in _scan(manifest, group, names))
        else:
            yield _read_cached(manifest, group, names)


def read_ahead(manifest: Version, fragments: Sequence[Fragment], names: Collection[str]) -> None:
    """Caches the rows of small fragments without deletions. Their versions must be read like this one."""
    cache, gathering = manifest.dataset.storage.caches.rows, Gathering()
    unread = [
        fragment for fragment in filter(_is_small_and_whole, fragments) if not cache.get(fragment.layout)
    ]
    addresses = [address for f in unread for address in gathering.addresses(f, range(f.rows))]
    if not addresses:
        return
    table = gathering.table(LanceTable.as_stored(MANIFEST, manifest))
    columns = [column for column in table.columns if column.name in names]
    rows, start = table.fetch(np.array(addresses, np.uint64), columns, Cost()).combine_chunks(), 0
    for fragment in unread:
        cache.put(fragment.layout, rows.slice(start, fragment.rows))
        start += fragment.rows


def _is_small_and_whole(fragment: Fragment) -> bool:
    return fragment.rows <= _FEW_ROWS and fragment.deletion_file is None


def _read_cached(manifest: Version, group: Sequence[Fragment], names: Collection[str]) -> pa.Table:
    """The live rows of small fragments as one batch. Only those that are not in the cache are read."""
    cache = manifest.dataset.storage.caches.rows
    layouts = {fragment: fragment.layout for fragment in group}
    found = {fragment: cache.get(layout) for fragment, layout in layouts.items()}
    if unread := [fragment for fragment in group if found[fragment] is None]:
        for fragment, rows in zip(unread, _read(manifest, unread, names), strict=True):
            found[fragment] = rows
            cache.put(layouts[fragment], rows)
    return found[group[0]] if len(group) == 1 else pa.concat_tables(found.values()).combine_chunks()


def _read(manifest: Version, fragments: Sequence[Fragment], names: Collection[str]) -> list[pa.Table]:
    """The live rows of each fragment.

    Each commit deletes the row that names the previous head. So the files of a few fragments are read whole, and
    cached, since the versions before that delete need them too.
    """
    if len(fragments) > _FEW_FILES or sum(f.physical_rows for f in fragments) > 2 * _BATCH_ROWS:
        return _scan_each(manifest, fragments, names)
    storage, found = manifest.dataset.storage, _physical_rows(manifest, fragments, names)
    if partly_deleted := [fragment for fragment in fragments if fragment.deletion_file]:
        read = partial(LanceTable.as_stored(MANIFEST, manifest).deleted, cost=Cost())
        for fragment, deleted in for_each(partly_deleted, read, remote=storage.remote).items():
            storage.caches.rows.put((fragment.contents, None), rows := found[fragment])
            found[fragment] = rows.take(np.frombuffer(deleted.flip(0, len(rows)).to_array(), np.uint32))
    return [found[fragment] for fragment in fragments]


def _physical_rows(
    manifest: Version, fragments: Sequence[Fragment], names: Collection[str]
) -> dict[Fragment, pa.Table]:
    cache = manifest.dataset.storage.caches.rows
    found = {
        f: rows
        for f in fragments
        if (rows := cache.get((f.contents, None)) or _from_file(manifest, f, names))
    }
    if unread := [fragment for fragment in fragments if fragment not in found]:
        found.update(zip(unread, _scan_each(manifest, [f.undeleted() for f in unread], names), strict=True))
    return found


def _from_file(manifest: Version, fragment: Fragment, names: Collection[str]) -> pa.Table | None:
    """On a disk, a few files are quicker to read one by one than with a scan."""
    if (whole := read_whole_file(manifest, fragment, Cost())) is None:
        return None
    columns = zip(manifest.fields, whole.columns, strict=True)
    return pa.table({field.name: values for field, values in columns if field.name in names})


def _scan_each(manifest: Version, fragments: Sequence[Fragment], names: Collection[str]) -> list[pa.Table]:
    """The live rows of each fragment, from one scan."""
    addresses, batches = zip(*_scan(manifest, fragments, names), strict=True)
    rows = pa.concat_tables(batches).combine_chunks()
    starts = np.concatenate(addresses).searchsorted(np.array([f.id << 32 for f in fragments], np.uint64))
    return [rows.slice(start, f.rows) for f, start in zip(fragments, starts.tolist(), strict=True)]


def _scan(
    manifest: Version, fragments: Sequence[Fragment], names: Collection[str]
) -> Iterator[tuple[Addresses, pa.Table]]:
    table = LanceTable.as_stored(MANIFEST, manifest)
    return table.scan(fragments, [column for column in table.columns if column.name in names], Cost())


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
