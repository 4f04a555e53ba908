"""The last step of every diff: turns aligned before and after images into `Emit`s of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.errors import Halt, Reason
from ...store.lance.table import LanceTable
from ...store.model import Column, Table, Type
from ..emit import CHANGE_OPS, Emit, Op, ScanOptions
from ..sort.merge import Indices
from .equality import ColumnPair, Mask, rows_differ


@dataclass(frozen=True)
class Images:
    """A batch of possible changes. An `undecided` row has both images, and they may turn out to be equal."""

    order: pa.Array
    ops: NDArray[np.int8]
    before: pa.Table | None
    after: pa.Table | None
    undecided: Mask

    def filter(self, keep: Mask) -> Images:
        before = None if self.before is None else self.before.filter(keep)
        after = None if self.after is None else self.after.filter(keep)
        return Images(self.order.filter(keep), self.ops[keep], before, after, self.undecided[keep])


def ops_of(has_before: Mask, has_after: Mask) -> NDArray[np.int8]:
    ops = np.where(has_before, np.where(has_after, Op.UPDATE.value, Op.DELETE.value), Op.INSERT.value)
    return ops.astype(np.int8)


def has_selected_op(ops: NDArray[np.int8], options: ScanOptions) -> Mask:
    if options.ops == CHANGE_OPS:
        return np.ones(len(ops), bool)
    return np.isin(ops, [op.value for op in (*options.ops, Op.SNAPSHOT)])


def split_by_budget(rows: Indices, sizes: NDArray[np.int64], options: ScanOptions) -> Iterator[Indices]:
    """Splits `rows` into batches whose estimated `sizes` fit `max_bytes` and `max_rows`."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(rows):
        fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + options.max_bytes * 0.9, "right"))
        stop = min(max(fitting, start + 1), start + options.max_rows)
        yield rows[start:stop]
        start = stop


def to_emits(
    type: Type,
    images: Images,
    key: Sequence[ColumnPair],
    compared: Sequence[ColumnPair],
    options: ScanOptions,
    keep: Mask | None = None,
) -> Iterator[Emit]:
    """Drops the rows that are not in `keep` or whose images are equal, and yields the rest as `Emit`s."""
    if keep is None:
        keep = np.ones(len(images.ops), bool)
    if images.before is not None and images.after is not None and images.undecided.any():
        differ = rows_differ(images.before, images.after, compared, images.undecided)
        keep = keep & (~images.undecided | differ)
    if not keep.any():
        return
    if not keep.all():
        images = images.filter(keep)
    yield from within_budget(emit_of(type, images, key), options)


def emit_of(type: Type, images: Images, key: Sequence[ColumnPair]) -> Emit:
    """Leaves out a side that none of the changes has."""
    deleted = images.ops == Op.DELETE.value
    keys = pa.table({pair.after.name: _key(pair, images.before, images.after, deleted) for pair in key})
    has_before = deleted.any() or (images.ops == Op.UPDATE.value).any()
    before = images.before if has_before else None
    after = None if deleted.all() else images.after
    return Emit(type, images.ops, images.order, keys, before, after)


def self_paired(columns: Sequence[Column]) -> list[ColumnPair]:
    """Pairs each column with itself, for a key that is the same in both versions."""
    return [ColumnPair(column, column) for column in columns]


def _key(pair: ColumnPair, before: pa.Table | None, after: pa.Table | None, deleted: Mask) -> pa.ChunkedArray:
    if after is not None and not deleted.any():
        return after[pair.after.name]
    assert before is not None and pair.before is not None
    old = before[pair.before.name]
    if after is None or deleted.all():
        return old
    return pc.if_else(deleted, old.cast(pair.after.type), after[pair.after.name])


def within_budget(emit: Emit, options: ScanOptions) -> Iterator[Emit]:
    count = len(emit)
    if count > options.max_rows:
        for start in range(0, count, options.max_rows):
            yield from within_budget(emit.slice(start, start + options.max_rows), options)
    elif count > 1 and sum(t.nbytes for t in (emit.before, emit.after) if t is not None) > options.max_bytes:
        yield from within_budget(emit.slice(0, count // 2), options)
        yield from within_budget(emit.slice(count // 2, count), options)
    else:
        yield emit


def row_count(table: LanceTable | None) -> int:
    return table.rows if table else 0


def check_row_count(table: Table, found: int, expected: int) -> None:
    """Halts unless inserts minus deletes equals the change in the row count."""
    if found != expected:
        raise Halt(
            Reason.AUDIT,
            f"The rows of {table.label} do not add up: inserts minus deletes is {found:,}, but the count "
            f"changed by {expected:,}. Check the table, then try `strategy: full`, which compares every row.",
        )
