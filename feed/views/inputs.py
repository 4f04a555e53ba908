"""Looks up rows in a view's input tables. The join reads the pinned tables directly, and stores nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.lance.table import LanceTable
from ...store.lance.take import Addresses
from ...store.model import Column, Cost, Snapshot
from ..diff.filtering import matches_at
from ..diff.lookup import find_rows
from ..snapshots import open_rows
from .plan import View


class ViewInputs:
    """A view's input tables at one snapshot, by position in the path. With no snapshot, all are empty."""

    def __init__(self, view: View, snapshot: Snapshot | None, cost: Cost) -> None:
        self.view, self.cost = view, cost
        self._pins = snapshot.pins if snapshot else {}
        self._tables: dict[str, LanceTable | None] = {}

    def state(self, position: int) -> object:
        pin = self._pins.get(self.view.inputs[position].type_id)
        return pin and pin.state

    def table(self, position: int) -> LanceTable | None:
        """Opens the input, or returns None if it has no rows."""
        id = self.view.inputs[position].type_id
        if id not in self._tables:
            table = open_rows(self._pins.get(id))
            assert isinstance(table, LanceTable | None)
            self._tables[id] = table
        return self._tables[id]

    def columns(self, position: int, names: Sequence[str]) -> list[Column]:
        table = self.table(position)
        by_name = {column.name: column for column in table.columns} if table else {}
        return [by_name[name] for name in dict.fromkeys(names)] if table else []

    def keys(self, position: int) -> list[str]:
        input = self.view.inputs[position]
        return list(dict.fromkeys(["id", input.near, input.far]))

    def matching(self, position: int, by: str, values: pa.Array) -> Iterator[tuple[Addresses, pa.Table]]:
        """The keys and addresses of the rows whose `by` is among the distinct `values`."""
        if table := self.table(position):
            columns = self.columns(position, [by, *self.keys(position)])
            yield from find_rows(table, columns[:1], [values], columns, self.cost)

    def by_id(self, position: int, ids: pa.Array) -> tuple[NDArray[np.bool_], Addresses, pa.Table]:
        """For each id: whether it exists and passes the input's filter, and if so its address and keys."""
        found = list(self.matching(position, "id", pc.unique(ids).drop_null()))
        if not found:
            nothing = pa.table({name: pa.nulls(len(ids), pa.string()) for name in self.keys(position)})
            return np.zeros(len(ids), bool), np.zeros(len(ids), np.uint64), nothing
        keys = pa.concat_tables([rows for _, rows in found])
        at = pc.index_in(ids, value_set=keys["id"].combine_chunks())
        addresses = np.concatenate([addresses for addresses, _ in found])[at.fill_null(0).to_numpy()]
        exists = at.is_valid().to_numpy(zero_copy_only=False)
        if (where := self.view.inputs[position].where) and (table := self.table(position)):
            exists = exists & matches_at(table, where, addresses, self.cost)
        return exists, addresses, keys.take(at)
