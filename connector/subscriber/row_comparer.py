"""Compares the rows that a consumer showed with a table's, in bounded memory and only in the columns that it showed.

Its values are cast to the table's types first. A column or a field that the table lacks counts as null there: it was
dropped, renamed or excluded, and the rows that have a value in it must be replaced.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.diff.equality import Mask, differs
from ...feed.diff.keyless import hash_keys
from ...feed.diff.row_hashes import row_hashes
from ...feed.emit import Emit, Op, ScanOptions
from ...feed.sort.keys import encode_keys
from ...feed.sort.merge import ORDER, Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from ...store.batches import contiguous
from ...store.model import ROW_HASH, Type
from .blobs import with_lance_blobs
from .shown_rows import BadKeys

log = logging.getLogger("omnifeed")

# While rows are sorted, they have these columns before their own, which are named by their positions.
_COPIES, _OUTDATED = "copies", "outdated"
_OWN = 3


def corrections(
    type: Type, key: Sequence[str], shown: Iterator[pa.Table], rows: Iterable[Emit], size: int
) -> Iterator[Emit]:
    """The changes that lead from `shown` to `rows`. If there are none, one empty batch has the table's columns."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        yield from deletes(type, key, shown, size)
        return
    assert first.after is not None
    comparer = _RowComparer(type, key, with_lance_blobs(first.after).schema)
    changes = comparer.changes(shown, chain([first], rows), size)
    yield next(changes, first.slice(0, 0))
    yield from changes


def deletes(type: Type, key: Sequence[str], shown: Iterable[pa.Table], size: int) -> Iterator[Emit]:
    """For a table that is empty or gone. Nothing is known of its types, so the rows keep the consumer's."""
    for table in shown:
        _require_columns(type, key, table)
        for start in range(0, len(table), size):
            rows = table.slice(start, size)
            keys = rows.select(key) if key else pa.table({ROW_HASH: pa.nulls(len(rows), pa.string())})
            ops = np.full(len(rows), Op.DELETE.value, np.int8)
            yield Emit(type, ops, pa.repeat(b"", len(rows)), keys, rows, None)


class _RowComparer:
    """A row without a key is known by all its columns, and only the number of its copies can differ."""

    def __init__(self, type: Type, key: Sequence[str], schema: pa.Schema) -> None:
        self._type, self._key, self._schema = type, list(key), schema
        self._identifying = self._key or schema.names
        self._compared: list[str] = []  # The columns that both sides have. The first rows shown settle them.

    def changes(self, shown: Iterator[pa.Table], rows: Iterable[Emit], size: int) -> Iterator[Emit]:
        first = next(shown, None)
        if first is not None:
            self._choose_columns(first)
            shown = chain([first], shown)
        held, wanted = map(self._held, shown), map(self._wanted, rows)
        if self._key:
            held = sort_batches(held, ScanOptions.sort_bytes, self._refuse_repeat)
        else:
            held, wanted = (sort_batches(side, ScanOptions.sort_bytes, _COUNT) for side in (held, wanted))
        for old, new in windows([held, wanted]):
            yield from self._changes_between(old, new, size)

    def _choose_columns(self, shown: pa.Table) -> None:
        _require_columns(self._type, self._identifying, shown)
        self._compared = [name for name in self._schema.names if name in shown.column_names]
        if others := [name for name in shown.column_names if name not in self._compared]:
            log.warning(
                "`read_back` showed columns that %s does not have: %s. Each row with a value in them is sent again. "
                "If they are the consumer's own, leave them out.",
                *(self._type.name, ", ".join(others)),
            )

    def _held(self, shown: pa.Table) -> pa.Table:
        outdated, columns = np.zeros(len(shown), bool), dict[str, pa.Array]()
        for name in shown.column_names:
            type = self._schema.field(name).type if name in self._compared else pa.null()
            values = _cast(contiguous(shown[name]), type)
            if values is None and name in self._identifying:
                raise BadKeys(self._type.name, f"has values in {name} that are no {type}")
            if values is None:
                outdated |= shown[name].is_valid().to_numpy()
            columns[name] = pa.nulls(len(shown), type) if values is None else values
        if outdated.any() and not self._key:
            raise BadKeys(self._type.name, "has other columns than the table")
        rows = pa.table({name: columns[name] for name in self._compared})
        return _sortable(self._order_of_held(rows), outdated, rows)

    def _order_of_held(self, rows: pa.Table) -> pa.Array:
        order = encode_keys(rows.select(self._key).columns) if self._key else row_hashes(rows)
        if order.null_count:
            raise BadKeys(self._type.name, "has a row whose key is null")
        return order

    def _wanted(self, batch: Emit) -> pa.Table:
        assert batch.after is not None
        rows = with_lance_blobs(batch.after)
        return _sortable(batch.order if self._key else row_hashes(rows), np.zeros(len(rows), bool), rows)

    def _refuse_repeat(self, _: pa.Table) -> None:
        raise BadKeys(self._type.name, "has several rows with one key")

    def _changes_between(self, old: pa.Table | None, new: pa.Table | None, size: int) -> Iterator[Emit]:
        joined = join(old, new)
        surplus = _copies(new, joined.right) - _copies(old, joined.left)
        counts = np.abs(surplus)
        if self._key and old is not None and new is not None:
            both = np.flatnonzero(surplus == 0)
            counts[both] = self._differ(old.take(joined.left[both]), new.take(joined.right[both]))
        ends = np.cumsum(counts)
        for start in range(0, ends[-1], size):
            at = np.searchsorted(ends, np.arange(start, min(start + size, ends[-1])), "right")
            left = np.where(surplus[at] > 0, -1, joined.left[at])
            right = np.where(surplus[at] < 0, -1, joined.right[at])
            before, after = (
                self._images(old, left, self._compared),
                self._images(new, right, self._schema.names),
            )
            ops = np.select([surplus[at] > 0, surplus[at] < 0], [Op.INSERT, Op.DELETE], Op.UPDATE)
            order = joined.order.take(at)
            keys = self._keys(before, after, surplus[at] < 0) if self._key else hash_keys(order)
            yield Emit(self._type, ops.astype(np.int8), order, keys, before, after)

    def _differ(self, old: pa.Table, new: pa.Table) -> Mask:
        different = old[_OUTDATED].to_numpy().copy()
        wanted = dict(zip(self._schema.names, new.columns[_OWN:], strict=True))
        for name, held in zip(self._compared, old.columns[_OWN:], strict=True):
            different |= differs(contiguous(held), contiguous(wanted[name]))
        return different

    def _images(self, rows: pa.Table | None, at: Indices, names: Sequence[str]) -> pa.Table:
        """With every column of the table. Those that are not among `names` are null, and so is the row for each -1."""
        known = {}
        if rows is not None:
            known = dict(zip(names, rows.take(pa.array(at, mask=at < 0)).columns[_OWN:], strict=True))
        columns = [known[f.name] if f.name in known else pa.nulls(len(at), f.type) for f in self._schema]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _keys(self, before: pa.Table, after: pa.Table, is_deleted: Mask) -> pa.Table:
        both = pa.concat_tables([after.select(self._key), before.select(self._key)])
        return both.take(np.arange(len(after)) + len(after) * is_deleted)


def _require_columns(type: Type, names: Sequence[str], shown: pa.Table) -> None:
    if missing := [name for name in names if name not in shown.column_names]:
        raise BadKeys(type.name, f"lacks the column {missing[0]}, by which its rows are known")


def _cast(values: pa.Array, type: pa.DataType) -> pa.Array | None:
    """None if that would lose something."""
    if values.type == type:
        return values
    if not _field_paths(values.type) <= _field_paths(type):
        return None
    try:
        return values.cast(type)
    except pa.ArrowException:  # Its message may have a value, so it is not passed on.
        return None


def _field_paths(type: pa.DataType) -> set[tuple[str, ...]]:
    """Of the fields of structs, at any depth. Arrow's cast would leave out those that the other type lacks."""
    paths: set[tuple[str, ...]] = set()
    for field in map(type.field, range(type.num_fields)):
        name = (field.name,) if pa.types.is_struct(type) else ()
        paths |= {(*name, *inner) for inner in {(), *_field_paths(field.type)}}
    return paths - {()}


def _sortable(order: pa.Array, outdated: Mask, rows: pa.Table) -> pa.Table:
    columns = [pc.cast(order, pa.binary()), np.ones(len(rows), np.int64), outdated, *rows.columns]
    return pa.table(columns, [ORDER, _COPIES, _OUTDATED, *map(str, range(rows.num_columns))])


def _count_copies(rows: pa.Table, starts: Indices) -> pa.Table:
    return rows.take(starts).set_column(1, _COPIES, [np.add.reduceat(rows[_COPIES].to_numpy(), starts)])


_COUNT = Combine(_count_copies)


def _copies(rows: pa.Table | None, at: Indices) -> Indices:
    return np.zeros(len(at), np.int64) if rows is None else np.where(at < 0, 0, rows[_COPIES].to_numpy()[at])
