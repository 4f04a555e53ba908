"""Binds the properties that an include's `where`, `order_by` and `aggregate` name.

They are written for the head. Each is bound once, and then follows its property through renames. None may be hidden,
since which items there are, their order and their aggregates would all tell something of its values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...feed.views.document_plan import EDGE
from ...store.columns import match_columns
from ...store.errors import Halt, Reason, UsageError
from ...store.filters import BadFilter, Reference, check_filter, quoted, references, resolve, rewritten
from ...store.model import Column, Commit, Role
from ..settings.include_values import aggregate_parts, order_parts
from ..state.checkpoint import HIDING, Include, Operand, Property, Stream
from .type_names import graph_type
from .view_kind import both_sides

_NUMBERS = ("int", "uint", "float")
_UNORDERED = ("list", "vector", "blob")


@dataclass(frozen=True)
class Item:
    """The types at the end of an include's path, at one commit. Either is None if it does not exist there."""

    edge: Stream | None
    node: Stream | None

    def stream(self, *, on_edge: bool) -> Stream | None:
        return self.edge if on_edge else self.node

    def named(self, written: str) -> Operand | None:
        """A plain name is the node's property if it has one, and else the edge's. `edge.` or a type's name says which."""
        qualifier, _, name = written.rpartition(".")
        for on_edge in (False, True):
            stream = self.stream(on_edge=on_edge)
            if stream is None or qualifier.lower() not in ("", stream.name.lower(), EDGE if on_edge else ""):
                continue
            by_name = {column.name: column for column in stream.columns or ()}
            if found := resolve(name, by_name):
                return _operand(written, on_edge, by_name[found])
        return None

    def column_of(self, operand: Operand) -> Property | None:
        stream = self.stream(on_edge=operand.on_edge)
        return _same_in(operand, stream.columns or ()) if stream else None

    @property
    def choices(self) -> str:
        names = [
            f"{prefix}{column.name}"
            for prefix, stream in (("", self.node), (f"{EDGE}.", self.edge))
            for column in (stream and stream.columns) or ()
            if column.role is not Role.ENDPOINT and column.redaction not in HIDING
        ]
        return ", ".join(names)


@dataclass(frozen=True)
class Binder:
    view: str
    include: Include

    @property
    def _place(self) -> str:
        return f"views.{self.view}.include.{self.include.name}"

    def first_bound(self, head: Item) -> tuple[Operand, ...]:
        """The operands at the head, none of which is yet known to exist earlier. Refuses what cannot work."""
        include, found = self.include, dict[str, Operand]()
        for term in include.order_by:
            written, _ = order_parts(term)
            found[written] = self._fitting("order_by", written, head, is_added=False)
        function, written = aggregate_parts(include.aggregate or "count")
        if written:
            found[written] = self._fitting("aggregate", written, head, is_added=function in ("sum", "avg"))
        if include.where:
            named = (head.named(_written(reference)) for reference in references(include.where))
            found |= {operand.written: operand for operand in named if operand}
        for operand in found.values():
            self._refuse_hidden(operand, head.column_of(operand))
        self._check_where(list(found.values()), head)
        return tuple(replace(operand, exists=False) for operand in found.values())

    def followed(self, operand: Operand, item: Item, head: Callable[[], Item], commit: Commit) -> Operand:
        """The operand at the next version. It is null before its property was added."""
        column = item.column_of(operand)
        if column is None and operand.exists:
            operand = self._successor(operand, head(), commit)
            column = item.column_of(operand)
        if column is None:
            return replace(operand, exists=False)
        if column.redaction in HIDING:
            raise Halt(Reason.SETTINGS, f"At commit {commit.id}, {self._reveals(operand)}")
        return _operand(operand.written, operand.on_edge, column)

    def check_not_hidden(self, operands: Sequence[Operand], item: Item) -> None:
        for operand in operands:
            for column in both_sides(item.stream(on_edge=operand.on_edge)):
                self._refuse_hidden(operand, _same_in(operand, [column]))

    def _successor(self, operand: Operand, head: Item, commit: Commit) -> Operand:
        """For a property that was dropped: the one that has taken its name."""
        successor = head.named(operand.written)
        if successor is None or successor.type != operand.type:
            raise Halt(
                Reason.SCHEMA_CHANGE,
                f"At commit {commit.id}, {self._place} loses its property {operand.written}. Everything before it "
                f"was delivered. Change that include to use the properties that there are, and restart: {head.choices}.",
            )
        return successor

    def _fitting(self, setting: str, written: str, head: Item, *, is_added: bool) -> Operand:
        operand, has = head.named(written), f"{self._place}.{setting} has {written!r}"
        if operand is None:
            raise UsageError(f"{has}, which is no property of its items. Choose from: {head.choices}.")
        if is_added and not operand.type.startswith(_NUMBERS):
            raise UsageError(f"{has}, which is a {operand.type}. Only numbers have a sum or an average.")
        if operand.type.startswith(_UNORDERED):
            raise UsageError(f"{has}, which is a {operand.type} and has no order. Choose another property.")
        return operand

    def _check_where(self, operands: Sequence[Operand], head: Item) -> None:
        if self.include.where is None:
            return
        # The other columns are listed so that one in double quotes is noticed.
        types = {column.name: column.type for column in (head.node and head.node.columns) or ()}
        types |= {alias(operand.written): operand.type for operand in operands}
        columns = [Column(name, graph_type(type)) for name, type in types.items()]
        try:
            check_filter(with_aliases(self.include.where, operands), columns)
        except BadFilter as error:
            raise UsageError(
                f"{self._place}.where has {self.include.where!r}, which cannot be used: {error}. "
                f"Its items have: {head.choices}."
            ) from None

    def _refuse_hidden(self, operand: Operand, column: Property | None) -> None:
        if column and column.redaction in HIDING:
            raise UsageError(self._reveals(operand))

    def _reveals(self, operand: Operand) -> str:
        return (
            f"{self._place} reads {operand.written}, which `select` hides, and would reveal something of its values. "
            "Use another property there, or stop hiding it. To keep a property out of this view alone, leave it out "
            f"of views.{self.view}.properties."
        )


def alias(written: str) -> str:
    """What an operand's column is called. Lance allows no dot in that."""
    return written.replace(".", " ")


def with_aliases(where: str, operands: Sequence[Operand]) -> str:
    dotted = {operand.written for operand in operands if "." in operand.written}

    def replacement(reference: Reference) -> str | None:
        return quoted(alias(_written(reference))) if _written(reference) in dotted else None

    return rewritten(where, replacement)


def _written(reference: Reference) -> str:
    return ".".join(reference.path)


def _operand(written: str, on_edge: bool, column: Property) -> Operand:
    return Operand(written, on_edge, column.name, column.type, column.id, column.stable)


def _same_in(operand: Operand, columns: Sequence[Property]) -> Property | None:
    matched = match_columns([operand], columns)
    return next((column for column in columns if column.name in matched), None)
