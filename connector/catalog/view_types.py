"""Finds the types that a view's definition passes through, and says what would fit where it is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...store.errors import UsageError
from ...store.model import Kind, Snapshot, Type
from ..settings.model import ViewSettings
from ..state.checkpoint import Include, ViewPath


def definition_of(view: ViewSettings) -> ViewPath:
    """The view as a checkpoint has it, but with no types."""
    includes = tuple(
        Include(name, each.path, each.where, each.order_by, each.limit, each.aggregate)
        for name, each in view.include.items()
    )
    return ViewPath(view.path, (), view.root, includes)


def is_defined_as(path: ViewPath, view: ViewSettings) -> bool:
    return replace(path, types=()) == definition_of(view)


def resolve(view: str, path: ViewPath, head: Snapshot) -> ViewPath:
    """The definition with the types that have its names."""
    if path.root is None:
        what = f"The path of view {view}"
        first = _edge(what, path.written[0], head, None)
        start = _ends(first, path.written[0])[0]
        return replace(path, types=(start, *_walk(what, start, path.written, head)))
    types = [_root(view, path.root, head).id]
    for include in path.includes:
        types += _walk(f"The path of views.{view}.include.{include.name}", types[0], include.path, head)
    return replace(path, types=tuple(types))


def is_backwards(step: str) -> bool:
    return step.startswith("~")


def _walk(what: str, start: str, steps: Sequence[str], head: Snapshot) -> list[str]:
    """The id of each step's edge type, and of the node type that it leads to."""
    types, at = list[str](), start
    for step in steps:
        edge = _edge(what, step, head, at)
        near, far = _ends(edge, step)
        if near != at:
            reached, needed = (head.pins[id].type.name for id in (at, near))
            other = step.removeprefix("~") if is_backwards(step) else f"~{step}"
            advice = f"Write {other} to walk it the other way. " if far == at else ""
            raise UsageError(
                f"{what} does not connect: it reaches {reached}, but {step} starts at {needed}. "
                f"{advice}{_fitting(at, head)}"
            )
        types += [edge.id, far]
        at = far
    return types


def _ends(edge: Type, step: str) -> tuple[str, str]:
    if edge.ends is None:
        raise UsageError(f"The graph's schema does not yet say what {edge.name} connects. Try again.")
    src, dst = edge.ends
    return (dst, src) if is_backwards(step) else (src, dst)


def _fitting(node: str, head: Snapshot) -> str:
    edges = [pin.type for pin in head.pins.values() if pin.type.ends]
    steps = sorted(edge.name for edge in edges if edge.ends and edge.ends[0] == node)
    steps += sorted(f"~{edge.name}" for edge in edges if edge.ends and edge.ends[1] == node)
    return f"The edges that fit {head.pins[node].type.name} are: {', '.join(steps) or 'none'}."


def _edge(what: str, step: str, head: Snapshot, at: str | None) -> Type:
    name, edges = step.removeprefix("~").strip(), _of_kind(Kind.EDGE, head)
    try:
        return edges.pin(name).type
    except UsageError:
        advice = _fitting(at, head) if at else _choices(edges)
        raise UsageError(f"{what} has {name!r}, which is no edge type. {advice}") from None


def _root(view: str, name: str, head: Snapshot) -> Type:
    nodes = _of_kind(Kind.NODE, head)
    try:
        return nodes.pin(name).type
    except UsageError:
        raise UsageError(f"views.{view}.root is {name!r}, which is no node type. {_choices(nodes)}") from None


def _of_kind(kind: Kind, head: Snapshot) -> Snapshot:
    return Snapshot(head.commit, {id: pin for id, pin in head.pins.items() if pin.type.kind is kind})


def _choices(types: Snapshot) -> str:
    return f"Choose from: {', '.join(sorted(pin.type.name for pin in types.pins.values())) or 'none'}."
