"""Chooses how many rows to decode and to fetch at once, so that no read takes more memory than planned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..model import Cost, holds_blobs
from ..storage import Storage
from .fragment import Fragment
from .schema import Field
from .widths import fixed_width

#: The most that one step decodes, if every row in it is as long as its pages allow.
DECODE_BYTES = 32 << 20
#: So many rows are decoded at once where nothing bounds them but Kafka's usual limit of 1 MB for a record.
UNBOUNDED_ROWS = 32

_FETCH_BYTES = 16 << 20
# In object storage, decoding this many rows in small steps is faster than a request for their pages.
_REMOTE_ROWS = 4096


def row_bound(
    fragment: Fragment, fields: Sequence[Field], storage: Storage, cost: Cost, *, scanning: bool = False
) -> int:
    """The most bytes that a row of these fields takes, at least on average over one step. Blobs are not counted.

    Unless the fragment is read by `scanning`, each step is a request of its own.
    """
    fixed = sum(fixed_width(field.type) or 0 for field in fields)
    varying = [f for f in fields if fixed_width(f.type) is None and not holds_blobs(f.type)]
    if not varying:
        return max(fixed, 1)
    longest = math.inf
    if _is_worth_reading_pages(fragment, storage, scanning=scanning):
        longest = sum(column.row_bytes for column in fragment.pages(_ids(varying), storage, cost))
    return int(min(fixed + max(longest, 1), DECODE_BYTES // UNBOUNDED_ROWS))


def _is_worth_reading_pages(fragment: Fragment, storage: Storage, *, scanning: bool) -> bool:
    few = _REMOTE_ROWS if storage.remote and scanning else UNBOUNDED_ROWS
    return fragment.physical_rows > few and not fragment.has_overlays


def fetch_ranges(fragment: Fragment, fields: Sequence[Field], storage: Storage, cost: Cost) -> list[range]:
    """Splits a fragment's offsets into ranges that are fetched one after the other. Small pages need no split."""
    count = fragment.physical_rows
    columns = fragment.pages(_ids(fields), storage, cost) if fragment.file_bytes > 2 * _FETCH_BYTES else []
    if sum(column.largest_page for column in columns) <= 2 * _FETCH_BYTES:
        return [range(count)]
    # In file format 2.0 the items of a list are a column with more rows than the fragment, hence the scaling.
    points = [(c.rows * (count / c.rows[-1]), c.stored) for c in columns if c.rows[-1]]
    offsets = np.unique(np.concatenate([rows for rows, _ in points]))
    stored = np.sum([np.interp(offsets, *column) for column in points], axis=0)
    cuts = np.interp(np.arange(0, stored[-1], _FETCH_BYTES), stored, offsets).astype(np.int64)
    return [range(*ends) for ends in pairwise(sorted({0, *cuts.clip(0, count).tolist(), count}))]


def _ids(fields: Sequence[Field]) -> list[int]:
    return [id for field in fields if not holds_blobs(field.type) for id in field.ids]
