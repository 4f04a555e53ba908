"""What differs between the kinds of view, and what they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...feed.views.plan import Input, position_name
from ...feed.views.reading import AnyView
from ...store.model import Commit, Role
from ..state.checkpoint import Filter, Property, Stream, ViewPath, condition
from .columns import published
from .rules import SHOW
from .view_types import is_backwards

ID = Property("id", "string", False, Role.KEY, "id", True)

Columns = tuple[Property, ...]
#: The stream of the type at each position of a view, or None where there is no such type.
Inputs = Sequence[Stream | None]


@dataclass(frozen=True)
class InputsAt:
    """A view's inputs at one commit. `is_listed` is True if the settings list the view's properties."""

    commit: Commit
    streams: Inputs
    at_head: Callable[[], Inputs]
    is_listed: bool


@dataclass(frozen=True)
class ViewKind(ABC):
    name: str
    path: ViewPath

    @abstractmethod
    def columns(self, inputs: InputsAt, known: Columns | None) -> Columns:
        """`known` are those that the same definition had before. A column's id tells what it shows."""

    @abstractmethod
    def columns_at_head(self, inputs: InputsAt, known: Columns) -> Columns:
        """What will become of the `known` columns, for a filter that is written with their later names."""

    @abstractmethod
    def tightened(self, columns: Columns, inputs: Inputs) -> Columns:
        """The same columns, with the present redactions of the properties that they show."""

    @abstractmethod
    def plan(self, columns: Columns, filters: Sequence[Filter]) -> AnyView:
        """How to read these columns, from the rows of the inputs that pass the filters."""

    @abstractmethod
    def node_in(self, column: str) -> str | None:
        """The node type whose ids this column holds, if there is one."""

    def check_new(self, head: InputsAt) -> None:  # noqa: B027
        """Refuses a new definition that does not fit the head."""

    def check_known(self, columns: Columns, inputs: Inputs) -> None:  # noqa: B027
        """Refuses rules under which a view that is in use would reveal what they hide."""

    def _shown(self, stream: Stream | None, is_listed: bool) -> list[Property]:
        """The columns of an input that the view shows. A key is among them only if it is listed."""
        columns = [
            column for column in published(stream and stream.columns) if column.role is not Role.ENDPOINT
        ]
        if is_listed:
            return list(filter(self._is_asked_for, columns))
        return [c for c in columns if c.role is not Role.KEY and not c.type.startswith(("vector", "blob"))]

    def _is_asked_for(self, column: Property) -> bool:
        return any(rule.startswith(f"{SHOW}[{self.name}] ") for rule in column.rules)

    def _input(
        self, position: int, step: str | None, shown: Sequence[tuple[str, str]], filters: Sequence[Filter]
    ) -> Input:
        """`step` is an edge as it is written, or None for a node."""
        ends = ("id", "id") if step is None else ("dst", "src") if is_backwards(step) else ("src", "dst")
        return Input(self.path.types[position], tuple(shown), *ends, condition(filters, position))


def with_id(columns: Sequence[Property]) -> list[Property]:
    return [ID, *(column for column in columns if column.role is not Role.KEY)]


def shown_as(name: str, position: int, column: Property) -> Property:
    """An input's column as a column of the view."""
    return replace(column, name=name, id=_id(position, column), role=Role.PROPERTY, declared=None, rules=())


def as_inputs_are(columns: Columns, inputs: Inputs) -> Columns:
    """Gives each column that `shown_as` made the present redaction of the input's column."""
    redactions = {
        _id(position, column): column.redaction
        for position, stream in enumerate(inputs)
        for column in both_sides(stream)
    }
    redacted = [replace(c, redaction=redactions.get(c.id or "", c.redaction)) for c in columns]
    return tuple(published(redacted))


def both_sides(stream: Stream | None) -> Columns:
    """A stream's columns before its open commit, and then after it."""
    return (*(stream.former_columns or ()), *(stream.columns or ())) if stream else ()


def _id(position: int, column: Property) -> str:
    return f"{position_name(position)}:{column.id or column.name}"
