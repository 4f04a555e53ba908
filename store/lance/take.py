"""Reads stored values by row address: consecutive rows through a fragment's reader, others through a dataset."""

from __future__ import annotations

from collections.abc import Sequence

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import FragmentSession
from numpy.typing import NDArray

from ..model import holds_blobs
from .dataset import Version
from .fragment import Fragment
from .handles import take_addresses
from .schema import Field

#: A row's address is its fragment's id in the high half and its offset in the low half.
Addresses = NDArray[np.uint64]


def take_stored(
    version: Version, addresses: Addresses, fields: Sequence[Field]
) -> tuple[lance.LanceDataset, pa.Table]:
    """The values under their aliases, with descriptors for blobs, and the handle that read them."""
    fragments = [version.fragment(id) for id in fragment_ids(addresses)]
    is_run = len(addresses) == 1 or (np.diff(addresses) == 1).all()
    if fields and is_run and not any(holds_blobs(field.type) for field in fields):
        start = int(addresses[0]) & 0xFFFFFFFF
        handle, stored = _take_run(version, fragments[0], range(start, start + len(addresses)), fields)
        return handle, _with_leaves(stored, fields)
    handle = version.open_fragments(fragments, deletions=False)
    aliases = [field.alias for field in fields]
    stored = take_addresses(handle, addresses.tolist(), aliases) if aliases else pa.table({})
    return handle, _with_leaves(stored, fields)


def _with_leaves(stored: pa.Table, fields: Sequence[Field]) -> pa.Table:
    """A scan gives a field of a struct as a column of its own, but a take leaves it in the struct."""
    if not any(field.route for field in fields):
        return stored
    columns: dict[str, pa.ChunkedArray] = {}
    for field in fields:
        column, *path = field.route or (field.alias,)
        columns[field.alias] = pc.struct_field(stored[column], path) if path else stored[column]
    return pa.table(columns)


def fragment_ids(addresses: Addresses) -> list[int]:
    if len(addresses) == 1:
        return [int(addresses[0]) >> 32]
    ids = addresses >> np.uint64(32)
    # A fragment's rows usually come together, so the first of each run is enough.
    return sorted({*ids[:1].tolist(), *ids[1:][ids[1:] != ids[:-1]].tolist()})


def _take_run(
    version: Version, fragment: Fragment, offsets: range, fields: Sequence[Field]
) -> tuple[lance.LanceDataset, pa.Table]:
    """Reads consecutive rows. A fragment's reader is cheaper than a dataset, and is cached for later reads."""
    storage = version.dataset.storage
    readers = storage.caches.readers
    columns = ((field.alias, field.type, fragment.storage(field.ids)) for field in fields)
    key = storage.login.renewals, fragment.files, *columns  # A reader keeps the login that opened it.
    # The reader returns to the cache only after a successful read, because a file handle on a network volume
    # can become permanently stale.
    handle, reader = readers.pop(key) or _open(version, fragment, fields)
    stored = reader.take(list(offsets))
    if len(offsets) < fragment.physical_rows:
        readers.put(key, (handle, reader))
    return handle, stored


def _open(
    version: Version, fragment: Fragment, fields: Sequence[Field]
) -> tuple[lance.LanceDataset, FragmentSession]:
    handle = version.open_fragments([fragment], deletions=False)
    return handle, lance.LanceFragment(handle, fragment.id).open_session([field.alias for field in fields])
