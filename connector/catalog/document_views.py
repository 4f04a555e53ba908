"""A document view: a row for each node of its root type, with a column for each include.

A list's column has the whole shape of its items in its type, and their redactions in its `fields`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import orjson

from ...feed.views import document_plan as plan
from ...feed.views.document_plan import EDGE
from ...store.errors import UsageError
from ...store.model import Column
from ..settings.include_values import aggregate_parts, order_parts
from ..state.checkpoint import Filter, Include, Operand, Property, Redaction, Stream, StructField
from .operands import Binder, Item, alias, with_aliases
from .struct_fields import fields_of
from .type_names import graph_type, struct_name
from .view_kind import ID, Columns, Inputs, InputsAt, ViewKind, as_inputs_are, both_sides, shown_as, with_id


@dataclass(frozen=True)
class _Placed:
    """An include, and the positions of its edges and nodes among the view's types."""

    include: Include
    positions: range

    def item(self, inputs: Inputs) -> Item:
        return Item(inputs[self.positions[-2]], inputs[self.positions[-1]])


class DocumentView(ViewKind):
    def columns(self, inputs: InputsAt, known: Columns | None) -> Columns:
        if known is not None and inputs.streams[0] is None:  # It has no rows, and keeps its schema.
            return known
        old = {column.name: column for column in known or ()}
        includes = [self._include_column(each, inputs, old.get(each.include.name)) for each in self._includes]
        return (*self._root_columns(inputs.streams[0], inputs.is_listed), *includes)

    def columns_at_head(self, inputs: InputsAt, known: Columns) -> Columns:
        includes = [column for column in known if column.name in self._include_names]
        return (*self._root_columns(inputs.at_head()[0], inputs.is_listed), *includes)

    def check_new(self, head: InputsAt) -> None:
        root = head.streams[0]
        for column in self._shown(root, head.is_listed):
            if root and column.name in self._include_names:
                raise UsageError(
                    f"views.{self.name}.include has {column.name!r}, and the document shows {root.name}.{column.name} "
                    "under that name. Give the include another."
                )
        self.columns(head, None)

    def check_known(self, columns: Columns, inputs: Inputs) -> None:
        operands = {column.name: column.operands for column in columns}
        for each in self._includes:
            Binder(self.name, each.include).check_not_hidden(
                operands.get(each.include.name, ()), each.item(inputs)
            )

    def tightened(self, columns: Columns, inputs: Inputs) -> Columns:
        lists = {
            each.include.name: each.item(inputs) for each in self._includes if not each.include.aggregate
        }
        nested = [_with_redactions(c, lists[c.name]) if c.name in lists else c for c in columns]
        return as_inputs_are(tuple(nested), inputs[:1])

    def node_in(self, column: str) -> str | None:
        return self.path.types[0] if column == ID.name else None

    def plan(self, columns: Columns, filters: Sequence[Filter]) -> plan.Document:
        """A read of keys alone leaves some columns out, and those includes are not computed."""
        columns = columns if any(column.name == ID.name for column in columns) else (ID, *columns)
        by_name, reserved = {column.name: column for column in columns}, self._include_names
        shown = [(_stored_name(name, reserved), name) for name in by_name if name not in reserved]
        includes = tuple(
            self._include_plan(each, by_name[each.include.name], filters)
            for each in self._includes
            if each.include.name in by_name
        )
        typed = tuple(Column(c.name, graph_type(c.type), c.nullable, c.role, c.id, c.stable) for c in columns)
        return plan.Document(self.name, self._input(0, None, shown, filters), includes, typed)

    @property
    def _includes(self) -> Iterator[_Placed]:
        return (_Placed(*each) for each in self.path.placed_includes())

    @property
    def _include_names(self) -> set[str]:
        return {include.name for include in self.path.includes}

    def _root_columns(self, root: Stream | None, is_listed: bool) -> list[Property]:
        _, *shown = with_id(self._shown(root, is_listed))
        return [ID, *(shown_as(_shown_name(c.name, self._include_names), 0, c) for c in shown)]

    def _include_column(self, placed: _Placed, inputs: InputsAt, known: Property | None) -> Property:
        if known and not all(inputs.streams[position] for position in placed.positions):
            return known  # It has no items, and keeps their schema.
        include, item = placed.include, placed.item(inputs.streams)

        def head() -> Item:
            return placed.item(inputs.at_head())

        binder = Binder(self.name, include)
        bound = known.operands if known else binder.first_bound(head())
        operands = tuple(binder.followed(operand, item, head, inputs.commit) for operand in bound)
        if include.aggregate:
            type, fields = _aggregate_type(include.aggregate, operands), ()
        else:
            type, fields = self._list_type(item, inputs.is_listed)
        return Property(
            include.name, type, id=self._id(include), stable=True, fields=fields, operands=operands
        )

    def _id(self, include: Include) -> str:
        """An include that is given another meaning is another column, so the old values are never repeated under it."""
        meaning = orjson.dumps([self.path.root, include.path, include.aggregate])
        return f"{include.name}:{hashlib.sha256(meaning).hexdigest()[:8]}"

    def _list_type(self, item: Item, is_listed: bool) -> tuple[str, tuple[StructField, ...]]:
        of_node = {_shown_name(c.name, [EDGE]): c for c in with_id(self._shown(item.node, is_listed))}
        of_edge = {c.name: c for c in with_id(self._shown(item.edge, is_listed))}
        edge_type = struct_name({name: column.type for name, column in of_edge.items()})
        item_type = struct_name({name: column.type for name, column in of_node.items()} | {EDGE: edge_type})
        by_path = {(name,): c for name, c in of_node.items()} | {
            (EDGE, name): c for name, c in of_edge.items()
        }
        fields = tuple(StructField(path, (), c.redaction) for path, c in by_path.items() if c.redaction)
        return f"list<{item_type}>", fields

    def _include_plan(self, placed: _Placed, column: Property, filters: Sequence[Filter]) -> plan.IncludePlan:
        include = placed.include
        of_edge, of_node = _item_columns(column.type)
        shown = {placed.positions[-2]: of_edge, placed.positions[-1]: of_node}
        written = [each for step in include.path for each in (step, None)]
        steps = tuple(
            self._input(position, step, shown.get(position, ()), filters)
            for position, step in zip(placed.positions, written, strict=True)
        )
        return plan.IncludePlan(
            include.name,
            steps,
            tuple(map(_operand_plan, column.operands)),
            include.where and with_aliases(include.where, column.operands),
            tuple(plan.Order(alias(name), descends) for name, descends in map(order_parts, include.order_by)),
            include.limit,
            _aggregate_plan(include.aggregate) if include.aggregate else None,
        )


def _operand_plan(operand: Operand) -> plan.OperandPlan:
    column = operand.name if operand.exists else None
    return plan.OperandPlan(alias(operand.written), graph_type(operand.type), column, operand.on_edge)


def _aggregate_plan(aggregate: str) -> plan.Aggregate:
    function, written = aggregate_parts(aggregate)
    return plan.Aggregate(cast(plan.Function, function), written and alias(written))


def _aggregate_type(aggregate: str, operands: Sequence[Operand]) -> str:
    function, written = aggregate_parts(aggregate)
    if written is None:
        return "int64"
    type = next(operand.type for operand in operands if operand.written == written)
    if function in ("min", "max"):
        return type
    if function == "avg" or type.startswith("float"):
        return "float64"
    return "uint64" if type == "uint64" else "int64"


def _item_columns(type: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The stored and the shown name of each field of a list's edge, and of its node. An aggregate has none."""
    fields = dict(fields_of(type))
    of_edge = [(name, name) for name, _ in fields_of(fields.pop(EDGE, ""))]
    return of_edge, [(_stored_name(name, [EDGE]), name) for name in fields]


def _with_redactions(column: Property, item: Item) -> Property:
    of_edge, of_node = _item_columns(column.type)
    now = {(name,): _strictest(item.node, stored) for stored, name in of_node}
    now |= {(EDGE, name): _strictest(item.edge, stored) for stored, name in of_edge}
    had = {field.path: field.redaction for field in column.fields}
    fields = (StructField(path, (), how or had.get(path)) for path, how in now.items())
    return replace(column, fields=tuple(field for field in fields if field.redaction))


def _strictest(stream: Stream | None, name: str) -> Redaction | None:
    """Of the properties that have this name on either side of the open commit, under any of their names."""
    columns = both_sides(stream)
    ids = {column.id or column.name for column in columns if column.name == name}
    found = {column.redaction for column in columns if (column.id or column.name) in ids}
    return next((how for how in Redaction if how in found), None)


def _shown_name(name: str, reserved: Collection[str]) -> str:
    """A property whose name is taken gets a trailing underscore, and so does one that has that name in turn."""
    return f"{name}_" if name.rstrip("_") in reserved else name


def _stored_name(name: str, reserved: Collection[str]) -> str:
    return name.removesuffix("_") if name.rstrip("_") in reserved else name
