"""A view, and the delta join that maintains it, as values."""

from __future__ import annotations

from dataclasses import dataclass

from ...store.model import Kind, Type


@dataclass(frozen=True)
class Input:
    """One table in a view's path. `columns` holds a (name in the table, name in the view) pair per column.

    The path enters an edge by its `near` column and leaves by its `far` column. For a node, both are `id`.
    """

    type_id: str
    columns: tuple[tuple[str, str], ...]
    near: str = "id"
    far: str = "id"
    where: str | None = None  # The rows that fail this condition are in no row of the view.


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


def edges_back_from(position: int) -> list[int]:
    """The positions of the edges between this input and the first node, the nearest first."""
    return list(reversed(range(1, position, 2)))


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
    """Returns one update path per input.

    Each path joins later inputs as they were before the commit, and earlier inputs as they are after it. That
    is as if the commit changed one input at a time, in order, so the paths add up to the whole change.
    """
    paths = []
    for own in range(inputs):
        later = [HalfJoin(other, strict=True) for other in range(own + 1, inputs)]
        earlier = [HalfJoin(other, strict=False) for other in reversed(range(own))]
        paths.append(UpdatePath(own, (*later, *earlier)))
    return DeltaPlan(tuple(paths))


def drop_as_of(plan: DeltaPlan) -> DeltaPlan:
    """Removes the paths that cannot yield rows during a view's first snapshot.

    Before that snapshot every input counts as empty, so a path with a strict half join yields nothing. This
    drops paths, not tables: another path may read the same table at another position.
    """
    kept = tuple(path for path in plan.paths if not any(join.strict for join in path.joins))
    return DeltaPlan(kept, tuple(path for path in plan.paths if path not in kept))
