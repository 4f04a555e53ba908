"""A view, and the delta join that maintains it, as values."""

from __future__ import annotations

from dataclasses import dataclass

from ...store.model import Kind, Type


@dataclass(frozen=True)
class Input:
    """A table at one position. `columns` pairs the names of its shown columns with the view's for them.

    An edge is entered by its `near` column and left by its `far` one. A node has `id` for both.
    """

    type_id: str
    columns: tuple[tuple[str, str], ...]
    near: str = "id"
    far: str = "id"


@dataclass(frozen=True)
class View:
    """Nodes are at the even positions of `inputs`, and edges between them."""

    name: str
    inputs: tuple[Input, ...]

    @property
    def type(self) -> Type:
        return Type(Kind.VIEW, view_id(self.name), self.name)


def view_id(name: str) -> str:
    return f"view:{name}"


def position_name(position: int) -> str:
    """n0, e0, n1, e1 and so on."""
    return f"{'e' if position % 2 else 'n'}{position // 2}"


@dataclass(frozen=True)
class HalfJoin:
    """A strict half join sees its input as it was before the commit; a non-strict one, after."""

    input: int
    strict: bool


@dataclass(frozen=True)
class UpdatePath:
    """Joins one input's changes to every other input."""

    input: int
    joins: tuple[HalfJoin, ...]


@dataclass(frozen=True)
class DeltaPlan:
    paths: tuple[UpdatePath, ...]
    dropped: tuple[UpdatePath, ...] = ()


def delta_plan(inputs: int) -> DeltaPlan:
    """Each path sees later inputs as they were and earlier ones as they are, so that the paths add up
    to the whole change: it is as if the commit changed one input at a time, in order.
    """
    paths = []
    for own in range(inputs):
        later = [HalfJoin(other, strict=True) for other in range(own + 1, inputs)]
        earlier = [HalfJoin(other, strict=False) for other in reversed(range(own))]
        paths.append(UpdatePath(own, (*later, *earlier)))
    return DeltaPlan(tuple(paths))


def drop_as_of(plan: DeltaPlan) -> DeltaPlan:
    """The plan for installing a view. Before that commit every input is empty, so a path with a strict
    half join yields nothing and need not read its input. This drops paths, not tables: another path
    may read the same table at another position.
    """
    kept = tuple(path for path in plan.paths if not any(join.strict for join in path.joins))
    return DeltaPlan(kept, tuple(path for path in plan.paths if path not in kept))
