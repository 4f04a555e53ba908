"""Computes one field for a batch of documents.

The walks from the roots pass through in batches, so an aggregate holds none of them, and a limit only the best so far.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...store.batches import contiguous
from ...store.errors import Halt, Reason
from ...store.filters import matching
from ..sort.merge import Indices
from .document_plan import EDGE, Aggregate, IncludePlan, OperandPlan, Order
from .groups import BATCH_ROWS, Groups
from .hops import PLACE, Hop, Neighbours
from .room import Room
from .totals import Totals

# A batch of walks has the number of each walk's root, the id of each edge and of the last node, the places of the
# last edge and node, and the operands.
_ROOT, _NODE, _EDGE_PLACE, _NODE_PLACE = "(root)", "(node)", "(edge place)", "(node place)"


def _edge(number: int) -> str:
    return f"(edge {number})"


class IncludeAtSnapshot:
    """One include at one snapshot. `hops` is None if a table on its path has no rows."""

    def __init__(
        self, view: str, include: IncludePlan, type: pa.DataType, hops: Sequence[Hop] | None
    ) -> None:
        self._include, self._type, self._hops = include, type, hops
        self._label = f"views.{view}.include.{include.name}"

    def values(self, roots: pa.Array, room: Room) -> pa.Array:
        """The value for each of these distinct ids."""
        include, count = self._include, len(roots)
        walks = self._passing(self._walks(roots))
        if include.aggregate is None:
            return self._lists(self._first(walks, include.order_by, include.limit, room), count, room)
        if include.limit is not None:
            first = self._first(walks, include.order_by, include.limit, room)
            walks = iter([] if first is None else [first])
        return self._aggregated(include.aggregate, walks, count, room)

    def _walks(self, roots: pa.Array) -> Iterator[pa.Table]:
        if self._hops is None:
            return iter(())
        first = self._hops[0].follow(roots)
        walks = (self._extended(pa.table({_ROOT: found.origins}), found, 0) for found in first)
        for number in range(1, len(self._hops)):
            walks = self._onward(walks, self._hops[number], number)
        return walks

    def _onward(self, batches: Iterator[pa.Table], hop: Hop, number: int) -> Iterator[pa.Table]:
        for walks in batches:
            ends = contiguous(walks[_NODE]).dictionary_encode()
            groups = Groups(ends.indices.to_numpy(), len(ends.dictionary))
            for found in hop.follow(ends.dictionary):
                for rows, at in groups.pairs(found.origins):
                    yield self._extended(walks.drop_columns(_NODE).take(rows), found.take(at), number)

    def _extended(self, walks: pa.Table, found: Neighbours, number: int) -> pa.Table:
        include = self._include
        is_last = 2 * (number + 1) == len(include.steps)
        added: dict[str, pa.Array] = {}
        if self._is_ordered:
            added[_edge(number)] = found.column("id", on_edge=True)
        if self._is_ordered or not is_last:
            added[_NODE] = found.column("id", on_edge=False)
        if is_last and include.aggregate is None:
            added[_EDGE_PLACE] = found.column(PLACE, on_edge=True)
            added[_NODE_PLACE] = found.column(PLACE, on_edge=False)
        if is_last:
            added |= {operand.name: _operand_values(operand, found) for operand in include.operands}
        return pa.table(dict(zip(walks.column_names, walks.columns, strict=True)) | added)

    @property
    def _is_ordered(self) -> bool:
        """Whether the walks are ever sorted, for which they need their ids."""
        aggregate = self._include.aggregate
        return aggregate is None or aggregate.function in ("min", "max") or self._include.limit is not None

    def _passing(self, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        where, names = self._include.where, [operand.name for operand in self._include.operands]
        for walks in batches:
            if where and walks.num_rows:
                walks = walks.filter(self._matching(where, walks.select(names), walks.num_rows))
            if walks.num_rows:
                yield walks

    def _matching(self, where: str, operands: pa.Table, count: int) -> np.ndarray:
        try:
            return matching(where, operands, count, self._label)
        except Halt:
            raise Halt(
                Reason.SETTINGS,
                f"{self._label}.where fails on an item. Usual causes are a CAST of a value that does not fit, and a "
                "division by zero. Change it, such as to TRY_CAST, which gives null for such a value, and restart.",
            ) from None

    def _first(
        self, batches: Iterator[pa.Table], order_by: Sequence[Order], limit: int | None, room: Room
    ) -> pa.Table | None:
        """The walks by root and then in order, up to `limit` of each root. None if there are none."""
        keys = [(_ROOT, "ascending")]
        keys += [(order.operand, "descending" if order.descending else "ascending") for order in order_by]
        keys += [(name, "ascending") for name in (_NODE, *map(_edge, range(len(self._include.steps) // 2)))]
        held: list[pa.Table] = []
        kept = 0
        for walks in batches:
            held.append(walks)
            if limit is not None and sum(map(len, held)) >= 2 * kept + BATCH_ROWS:
                held = [_sorted(held, keys, limit)]
                kept = len(held[0])
            room.check(sum(each.nbytes for each in held))
        return _sorted(held, keys, limit) if held else None

    def _lists(self, walks: pa.Table | None, count: int, room: Room) -> pa.Array:
        item = self._type.value_type
        if walks is None:
            return pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), pa.array([], item), self._type)
        fields = self._shown(walks, room, on_edge=False)
        fields[EDGE] = _struct(self._shown(walks, room, on_edge=True), item.field(EDGE).type)
        offsets = np.append(0, np.cumsum(np.bincount(_roots(walks), minlength=count))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, _struct(fields, item), self._type)

    def _shown(self, walks: pa.Table, room: Room, *, on_edge: bool) -> dict[str, pa.Array]:
        """The fields of each walk's last edge or node. Its id is known already."""
        steps = self._include.steps
        step, place, id = (
            (steps[-2], _EDGE_PLACE, _edge(len(steps) // 2 - 1))
            if on_edge
            else (steps[-1], _NODE_PLACE, _NODE)
        )
        fields, others = {"id": contiguous(walks[id])}, dict(step.columns)
        del others["id"]
        room.use(fields["id"].nbytes)
        if others and self._hops:
            rows, at = self._hops[-1].fetch(walks[place].to_numpy(), list(others), room, on_edge=on_edge)
            room.use(sum(_bytes_at(column, at) for column in rows.columns))
            fields |= {name: contiguous(rows[stored].take(at)) for stored, name in others.items()}
        return fields

    def _aggregated(
        self, aggregate: Aggregate, batches: Iterator[pa.Table], count: int, room: Room
    ) -> pa.Array:
        if aggregate.operand is None:
            counts = np.zeros(count, np.int64)
            for walks in batches:
                counts += np.bincount(_roots(walks), minlength=count)
            return pa.array(counts)
        if aggregate.function in ("min", "max"):
            best = self._first(batches, [Order(aggregate.operand, aggregate.function == "max")], 1, room)
            if best is None:
                return pa.nulls(count, self._type)
            at = pc.index_in(np.arange(count), value_set=contiguous(best[_ROOT]))
            return contiguous(best[aggregate.operand].take(at))
        operand = next(each for each in self._include.operands if each.name == aggregate.operand)
        totals = Totals(count, operand.type)
        for walks in batches:
            totals.add(_roots(walks), contiguous(walks[operand.name]))
        return self._numbers(totals.sums() if aggregate.function == "sum" else totals.averages())

    def _numbers(self, values: list[int | float | None]) -> pa.Array:
        try:
            return pa.array(values, self._type)
        except OverflowError:
            raise Halt(
                Reason.LIMIT,
                f"A sum of {self._label} does not fit in 64 bits. Use avg and count instead, or leave the largest "
                "values out with `where`, and restart.",
            ) from None


def _operand_values(operand: OperandPlan, found: Neighbours) -> pa.Array:
    if operand.column is None:
        return pa.nulls(len(found), operand.type)
    return found.column(operand.column, on_edge=operand.on_edge).cast(operand.type)


def _roots(walks: pa.Table) -> Indices:
    return walks[_ROOT].to_numpy()


def _sorted(batches: list[pa.Table], keys: Sequence[tuple[str, str]], limit: int | None) -> pa.Table:
    """Nulls come last in both directions, after the NaNs."""
    walks = pa.concat_tables(batches).combine_chunks()
    order = pc.sort_indices(walks, keys).to_numpy()
    if limit is not None:
        roots = _roots(walks)[order]
        rank = np.arange(len(roots)) - np.searchsorted(roots, roots)
        order = order[rank < limit]
    return walks.take(order)


def _struct(fields: dict[str, pa.Array], type: pa.DataType) -> pa.Array:
    return pa.StructArray.from_arrays([fields[each.name].cast(each.type) for each in type], fields=list(type))


def _bytes_at(column: pa.ChunkedArray, at: Indices) -> int:
    """About the size of `column.take(at)`, in which one long text may be repeated many times."""
    if pa.types.is_string(column.type):
        return pc.sum(pc.binary_length(column).take(at), min_count=0).as_py() + 4 * len(at)
    return column.nbytes * len(at) // len(column)
