"""Adds the columns of `kafka.partition_by` to a batch's keys. A change to one of them is a delete and an insert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.absent import leave_out
from ...feed.diff.equality import differs
from ...feed.emit import CHANGE_OPS, Emit, Op
from ...feed.sort.merge import pick
from ...feed.structs import Path


@dataclass(frozen=True)
class PartitionKeys:
    """`select.ops` applies after an update is split, so the scan reads every change, and `ops` are kept here."""

    added: tuple[Path, ...]
    ops: frozenset[Op]

    def apply(self, emit: Emit, max_rows: int) -> Iterator[Emit]:
        emit = self._with_moves_split(emit)
        if self.ops != CHANGE_OPS:
            unwanted = ~np.isin(emit.ops, [op.value for op in (*self.ops, Op.SNAPSHOT)])
            if (wanted := leave_out(emit, unwanted, unwanted)) is None:
                return
            emit = wanted
        keys = emit.keys
        for path in self.added:
            values = [_values(rows, path) for rows in (emit.after, emit.before) if rows is not None]
            chosen = pc.if_else(emit.has_after, values[0], values[-1].cast(values[0].type))
            keys = keys.append_column(".".join(path), chosen)
        yield from _in_batches(replace(emit, keys=keys), max_rows)

    def _with_moves_split(self, emit: Emit) -> Emit:
        before, after, moved = emit.before, emit.after, np.zeros(len(emit), bool)
        if before is None or after is None:
            return emit
        for path in self.added:
            moved |= differs(_values(before, path), _values(after, path)) & (emit.ops == Op.UPDATE.value)
        if not moved.any():
            return emit
        rows = np.repeat(np.arange(len(emit)), 1 + moved)
        keys, order = pick(emit.keys, rows), emit.order.take(rows)
        doubled = Emit(emit.type, emit.ops[rows], order, keys, pick(before, rows), pick(after, rows))
        is_insert = np.append(False, rows[1:] == rows[:-1])
        split = leave_out(doubled, is_insert, np.roll(is_insert, -1))
        assert split
        return split


def _values(rows: pa.Table, path: Path) -> pa.Array:
    values = rows[path[0]].combine_chunks()
    for name in path[1:]:
        values = values.flatten()[values.type.get_field_index(name)]
    return values


def _in_batches(emit: Emit, max_rows: int) -> Iterator[Emit]:
    """A read resumes after a row, so that row's delete and insert stay in one batch."""
    start = 0
    while start < len(emit):
        stop = start + max_rows
        if stop < len(emit) and emit.order[stop - 1] == emit.order[stop]:
            stop += -1 if max_rows > 1 else 1
        yield emit.slice(start, stop)
        start = stop
