"""Reads a view of either kind. Its rows come out finished: redacted, and then filtered.

`ScanOptions.redact_*` and `where_*` apply in that order, so a view's filter can tell no more than its rows show.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...store.filters import columns_in, matching
from ...store.model import Column, Cost, Snapshot
from ..absent import leave_out
from ..diff.equality import Mask
from ..emit import Emit, ScanOptions
from .document_plan import Document
from .documents import document_changes, document_rows, redacted
from .plan import View
from .rows import view_changes, view_rows

AnyView = View | Document


def changes_of(
    before: tuple[AnyView, Snapshot], after: tuple[AnyView, Snapshot], options: ScanOptions, cost: Cost
) -> Iterator[Emit]:
    """Both sides have the same definition, but a schema change can alter their columns."""
    (old, old_snapshot), (new, new_snapshot) = before, after
    if isinstance(old, Document) and isinstance(new, Document):
        emits = document_changes((old, old_snapshot), (new, new_snapshot), options, cost)
    else:
        assert isinstance(old, View) and isinstance(new, View)
        emits = _redacted(view_changes((old, old_snapshot), (new, new_snapshot), options, cost), options)
    return _filtered(emits, options)


def rows_of(view: AnyView, snapshot: Snapshot, options: ScanOptions, cost: Cost) -> Iterator[Emit]:
    if isinstance(view, Document):
        return _filtered(document_rows(view, snapshot, options, cost), options)
    return _filtered(_redacted(view_rows(view, snapshot, options, cost), options), options)


def _redacted(emits: Iterator[Emit], options: ScanOptions) -> Iterator[Emit]:
    for emit in emits:
        before = redacted(emit.before, options.redact_before)
        yield replace(emit, before=before, after=redacted(emit.after, options.redact_after))


def _filtered(emits: Iterator[Emit], options: ScanOptions) -> Iterator[Emit]:
    if options.where_before is None and options.where_after is None:
        yield from emits
        return
    for emit in emits:
        label = f"the view {emit.type.name}"
        before = _failing(emit.before, emit.has_before, options.where_before, label)
        after = _failing(emit.after, emit.has_after, options.where_after, label)
        if kept := leave_out(emit, before, after):
            yield kept


def _failing(images: pa.Table | None, present: Mask, where: str | None, label: str) -> Mask:
    fails = np.zeros(len(present), bool)
    if images is not None and where is not None:
        read = columns_in(where, [Column(field.name, field.type) for field in images.schema])
        rows = images.select([column.name for column in read]).filter(present)
        fails[present] = ~matching(where, rows, int(present.sum()), label)
    return fails
