"""A path view: a flat row for each walk, whose columns are named after their positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...feed.views.plan import Input, View, position_name
from ..state.checkpoint import Filter
from .view_kind import ID, Columns, Inputs, InputsAt, ViewKind, as_inputs_are, shown_as, with_id


class PathView(ViewKind):
    def columns(self, inputs: InputsAt, known: Columns | None) -> Columns:
        if known is not None and not all(inputs.streams):  # It has no rows, and keeps its schema.
            return known
        columns = [ID]
        for position, stream in enumerate(inputs.streams):
            shown = self._shown(stream, inputs.is_listed)
            if stream and not position % 2:
                shown = with_id(shown)
            columns += [shown_as(f"{position_name(position)}_{c.name}", position, c) for c in shown]
        return tuple(columns)

    def columns_at_head(self, inputs: InputsAt, known: Columns) -> Columns:
        return self.columns(replace(inputs, streams=inputs.at_head()), known)

    def tightened(self, columns: Columns, inputs: Inputs) -> Columns:
        return as_inputs_are(columns, inputs)

    def node_in(self, column: str) -> str | None:
        by_column = {f"{position_name(at)}_id": id for at, id in enumerate(self.path.types) if not at % 2}
        return by_column.get(column)

    def plan(self, columns: Columns, filters: Sequence[Filter]) -> View:
        inputs: list[Input] = []
        for position in range(len(self.path.types)):
            prefix = f"{position_name(position)}_"
            shown = [(c.name.removeprefix(prefix), c.name) for c in columns if c.name.startswith(prefix)]
            step = self.path.written[position // 2] if position % 2 else None
            inputs.append(self._input(position, step, shown, filters))
        return View(self.name, tuple(inputs))
