"""A document view at one version of the graph, as values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from ...store.model import Column, Kind, Type
from .plan import Input, view_id

#: The field of an item that holds the last edge of its path.
EDGE = "edge"

Function = Literal["count", "sum", "min", "max", "avg"]


@dataclass(frozen=True)
class OperandPlan:
    """A property of an item's node or edge that a condition, an order or an aggregate reads.

    They call it `name`. `column` is its name in the table, or None where this version lacks it, and it is null.
    """

    name: str
    type: pa.DataType
    column: str | None
    on_edge: bool = False


@dataclass(frozen=True)
class Order:
    operand: str
    descending: bool = False


@dataclass(frozen=True)
class Aggregate:
    function: Function
    operand: str | None = None


@dataclass(frozen=True)
class IncludePlan:
    """One field of a document: a list with an item for each walk along `steps`, or an aggregate of those items.

    `steps` alternates edges and nodes, and starts with the edge that leaves the root. An item has the `columns` of the
    last node, and under `EDGE` those of the last edge. Both include `id`.
    """

    name: str
    steps: tuple[Input, ...]
    operands: tuple[OperandPlan, ...] = ()
    where: str | None = None
    order_by: tuple[Order, ...] = ()
    limit: int | None = None
    aggregate: Aggregate | None = None

    def steps_with_operands(self) -> tuple[Input, ...]:
        """The steps, each with all the columns on which the field's value depends."""
        *earlier, edge, node = self.steps
        return (*earlier, self._with_operands(edge, on_edge=True), self._with_operands(node, on_edge=False))

    def columns_read(self, *, on_edge: bool) -> list[str]:
        return [each.column for each in self.operands if each.column and each.on_edge == on_edge]

    def _with_operands(self, step: Input, *, on_edge: bool) -> Input:
        read = [(name, name) for name in self.columns_read(on_edge=on_edge)]
        return replace(step, columns=(*step.columns, *read))


@dataclass(frozen=True)
class Document:
    """`columns` describes the finished row: the `columns` of the root, and then a column for each include.

    So documents have the same types whichever of their tables are empty or missing.
    """

    name: str
    root: Input
    includes: tuple[IncludePlan, ...]
    columns: tuple[Column, ...]

    @property
    def type(self) -> Type:
        return Type(Kind.VIEW, view_id(self.name), self.name)

    def type_of(self, name: str) -> pa.DataType:
        return next(column.type for column in self.columns if column.name == name)
