"""Finds the neighbours of some nodes along one edge type, in batches of bounded size.

A neighbour carries only what decides whether it is kept, and in which place. What it shows is fetched afterwards,
for those that are kept.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...store.batches import contiguous, release_memory
from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost, holds_blobs
from ..diff.filtering import filter_columns, matches
from ..diff.lookup import find_rows
from ..sort.merge import Indices, coalesce_batches
from .groups import BATCH_ROWS, Groups
from .plan import Input
from .recent import Recall
from .room import NoRoom, Room

#: The column that tells where `Rows.fetch` finds a row. No property can have this name.
PLACE = "(place)"

_RELEASE_BYTES = 8 << 20
_LEAST_VALUE_BYTES = 8  # A guess that spares the attempt to hold a table that is far too large.


class Rows:
    """The rows of one input that pass its filter. They are read with their keys and the `carried` columns."""

    def __init__(
        self, table: LanceTable, input: Input, carried: Iterable[str], recent: Recall, cost: Cost
    ) -> None:
        self.input, self._table, self._recent, self._cost = input, table, recent, cost
        self._carried = list(dict.fromkeys(["id", input.near, input.far, *carried]))

    def matching(self, by: str, values: pa.Array) -> Iterator[pa.Table]:
        """The rows whose `by` is among the distinct `values`."""
        question = (by, self.input.where, *self._carried)
        return self._recent(question, values, lambda: self._look_up(by, values))

    def _look_up(self, by: str, values: pa.Array) -> Iterator[pa.Table]:
        columns = self._columns_to_read(self._carried)
        found = find_rows(self._table, self._columns([by]), [values], columns, self._cost)
        return coalesce_batches(self._passing(found, self._carried), BATCH_ROWS)

    def by_id(self, ids: pa.Array) -> pa.Table | None:
        found = list(self.matching("id", ids))
        return pa.concat_tables(found).combine_chunks() if found else None

    def fetch(self, places: Addresses, names: Sequence[str], room: Room) -> tuple[pa.Table, Indices]:
        """These columns of some rows, and which of them is at each place. Each row is read once."""
        distinct, again = np.unique(places, return_inverse=True)
        columns = self._columns(names)

        def take() -> Iterator[pa.Table]:
            room.check(int(self._table.estimate_bytes(distinct, columns, self._cost).sum()))
            return (rows for _, rows in self._table.take_batches(distinct, columns, self._cost))

        return pa.concat_tables(self._recent((PLACE, *names), pa.array(distinct), take)), again

    def whole(self, shown: Iterable[str], room: Room) -> pa.Table:
        """Every row, with these columns too. A row's place is its number. Raises `NoRoom` if they do not fit."""
        names = list(dict.fromkeys([*self._carried, *shown]))
        columns = self._columns_to_read(names)
        if any(holds_blobs(column.type) for column in columns):
            raise NoRoom
        room.check(self._table.rows * len(names) * _LEAST_VALUE_BYTES)
        batches = []
        for rows in self._passing(self._table.scan(self._table.fragments, columns, self._cost), names):
            batches.append(rows.drop_columns(PLACE))
            self._cost.rows += rows.num_rows
            room.use(batches[-1].nbytes)
        held = pa.concat_tables(batches)
        del batches
        for at, name in enumerate(names):  # A column at a time, so that only one is ever held twice.
            held = held.set_column(at, name, contiguous(held[name]))
            if held.nbytes > _RELEASE_BYTES:
                release_memory()
        return held.append_column(PLACE, pa.array(np.arange(held.num_rows, dtype=np.uint64)))

    def _passing(
        self, batches: Iterable[tuple[Addresses, pa.Table]], names: Sequence[str]
    ) -> Iterator[pa.Table]:
        for addresses, rows in batches:
            kept = rows.select(names).append_column(PLACE, pa.array(addresses))
            yield kept.filter(matches(self._table, self.input.where, rows)) if self.input.where else kept

    def _columns_to_read(self, names: Sequence[str]) -> list[Column]:
        filtered_by = [column.name for column in filter_columns(self._table, self.input.where)]
        return self._columns([*names, *filtered_by])

    def _columns(self, names: Iterable[str]) -> list[Column]:
        by_name = {column.name: column for column in self._table.columns}
        return [by_name[name] for name in dict.fromkeys(names)]


class Neighbours:
    """Edges, each with the node at its far end. `origins` tells from which of the given nodes each was reached."""

    def __init__(
        self, origins: Indices, edges: tuple[pa.Table, Indices], nodes: tuple[pa.Table, Indices]
    ) -> None:
        self.origins, self._edges, self._nodes = origins, edges, nodes

    def __len__(self) -> int:
        return len(self.origins)

    def column(self, name: str, *, on_edge: bool) -> pa.Array:
        rows, at = self._edges if on_edge else self._nodes
        return contiguous(rows[name].take(at))

    def take(self, which: Indices) -> Neighbours:
        (edges, edge_at), (nodes, node_at) = self._edges, self._nodes
        return Neighbours(self.origins[which], (edges, edge_at[which]), (nodes, node_at[which]))


class Hop(ABC):
    """One edge type in one direction, and the node type that it leads to. An edge whose node is absent leads nowhere."""

    @abstractmethod
    def follow(self, ids: pa.Array) -> Iterator[Neighbours]:
        """The neighbours of the nodes with these distinct ids."""

    @abstractmethod
    def fetch(
        self, places: Addresses, names: Sequence[str], room: Room, *, on_edge: bool
    ) -> tuple[pa.Table, Indices]:
        """As `Rows.fetch`, for values of the neighbours' `PLACE`."""


class LookedUpHop(Hop):
    """Reads only the rows that it is asked for."""

    def __init__(self, edges: Rows, nodes: Rows) -> None:
        self._edges, self._nodes = edges, nodes

    def follow(self, ids: pa.Array) -> Iterator[Neighbours]:
        near, far = self._edges.input.near, self._edges.input.far
        for edges in self._edges.matching(near, ids):
            nodes = self._nodes.by_id(pc.unique(edges[far]))
            if nodes is not None:
                edge_at, node_at = _join(edges[far], nodes["id"])
                _, origins = _join(edges[near].take(edge_at), ids)
                yield Neighbours(origins, (edges, edge_at), (nodes, node_at))

    def fetch(
        self, places: Addresses, names: Sequence[str], room: Room, *, on_edge: bool
    ) -> tuple[pa.Table, Indices]:
        return (self._edges if on_edge else self._nodes).fetch(places, names, room)


class HeldHop(Hop):
    """Joins two whole tables in memory, which is several times quicker when most of their rows are wanted."""

    def __init__(self, edge: Input, edges: pa.Table, nodes: pa.Table) -> None:
        self._edges, self._nodes = edges, nodes
        self._edge_at, self._node_at = _join(edges[edge.far], nodes["id"])
        near = contiguous(edges[edge.near]).dictionary_encode()
        self._origins = near.dictionary
        self._by_origin = Groups(near.indices.to_numpy()[self._edge_at], len(near.dictionary))

    def follow(self, ids: pa.Array) -> Iterator[Neighbours]:
        codes, origins = _join(self._origins, ids)
        for pairs, at in self._by_origin.pairs(codes):
            edges, nodes = (self._edges, self._edge_at[pairs]), (self._nodes, self._node_at[pairs])
            yield Neighbours(origins[at], edges, nodes)

    def fetch(
        self, places: Addresses, names: Sequence[str], room: Room, *, on_edge: bool
    ) -> tuple[pa.Table, Indices]:
        return (self._edges if on_edge else self._nodes).select(names), places.astype(np.int64)


def _join(
    values: pa.Array | pa.ChunkedArray, distinct: pa.Array | pa.ChunkedArray
) -> tuple[Indices, Indices]:
    """The places of the values that are among the distinct ones, and where each is among those."""
    found = pc.index_in(contiguous(values), value_set=contiguous(distinct)).fill_null(-1).to_numpy()
    present = np.flatnonzero(found >= 0)
    return present, found[present].astype(np.int64)
