"""Binds the views in the settings to a graph's types and properties."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...feed.views.plan import Input, View, position_name, view_id
from ...store.errors import UsageError
from ...store.model import Kind, Role, Snapshot, Source, Type
from ..settings.model import Settings, ViewSettings
from ..state.checkpoint import Filter, Property, Redaction, Stream, ViewPath, condition
from .columns import properties_of, published
from .rules import SHOW, Rule, Rules

_ID = Property("id", "string", False, Role.KEY, "id", True)


def require_graph_files(settings: Settings, source: Source) -> None:
    if settings.views and (obstacle := source.obstacle_to_joins()):
        raise UsageError(
            f"Views are joined from a graph's files, and {source.name} is "
            f"{obstacle}. Remove `views`, or use a graph's path."
        )


def bind_paths(
    settings: Settings, source: Source, streams: Mapping[str, Stream], rules: Rules
) -> dict[str, ViewPath]:
    """Each view's path. An unchanged path stays bound to the same types, even if they were renamed."""
    if not settings.views:
        return {}
    head = source.snapshot(source.head())
    paths: dict[str, ViewPath] = {}
    for name, view in settings.views.items():
        known = streams.get(view_id(name))
        path = known.path if known and known.path and known.path.written == view.path else None
        if path is None or not all(id in head.pins for id in path.types):
            try:
                path = _resolve(name, view.path, head)
            except UsageError:
                if path is None:  # Otherwise one of its types was dropped, and the view is empty.
                    raise
        _check(name, view, path, head, streams, rules)
        paths[name] = path
    return paths


def rebound(name: str, path: ViewPath, snapshot: Snapshot) -> ViewPath:
    """Resolves the path again if one of its types was dropped and a new type has taken that name."""
    if all(id in snapshot.pins for id in path.types):
        return path
    try:
        return _resolve(name, path.written, snapshot)
    except UsageError:
        return path


def _resolve(view: str, written: Sequence[str], head: Snapshot) -> ViewPath:
    types: list[str] = []
    for step in written:
        edge = _edge(view, step.removeprefix("~").strip(), head)
        assert edge.ends
        near, far = reversed(edge.ends) if step.startswith("~") else edge.ends
        if types and types[-1] != near:
            at, start = (head.pins[id].type.name for id in (types[-1], near))
            other = step.removeprefix("~") if step.startswith("~") else f"~{step}"
            advice = (
                f"Write {other} to walk it the other way." if far == types[-1] else f"Choose an edge of {at}."
            )
            raise UsageError(
                f"The path of view {view} does not connect: it reaches {at}, but {step} starts at {start}. {advice}"
            )
        types += [edge.id, far] if types else [near, edge.id, far]
    return ViewPath(tuple(written), tuple(types))


def _edge(view: str, name: str, head: Snapshot) -> Type:
    edges = Snapshot(head.commit, {id: pin for id, pin in head.pins.items() if pin.type.kind is Kind.EDGE})
    try:
        edge = edges.pin(name).type
    except UsageError:
        names = ", ".join(sorted(pin.type.name for pin in edges.pins.values())) or "none"
        raise UsageError(
            f"The path of view {view} has {name!r}, which is no edge type. Choose from: {names}."
        ) from None
    if edge.ends is None:
        raise UsageError(f"The graph's schema does not yet say what {edge.name} connects. Try again.")
    return edge


def _check(
    name: str, view: ViewSettings, path: ViewPath, head: Snapshot, streams: Mapping[str, Stream], rules: Rules
) -> None:
    if not all(id in head.pins for id in path.types):
        return
    names = {id: head.pins[id].type.name for id in path.types}
    bound = {
        id: rules.bind_type(streams[id].rules if id in streams else {}, type) for id, type in names.items()
    }
    for id, type in names.items():
        if rules.excludes(bound[id]):
            raise UsageError(
                f"View {name} passes through {type}, which select.exclude_types excludes. Remove one of them."
            )
    for pattern in view.properties or ():
        key = Rule(SHOW, pattern, name).key
        about = [id for id in names if key in bound[id]]
        if not about:
            on_path = ", ".join(dict.fromkeys(names.values()))
            raise UsageError(
                f"views.{name}.properties has {pattern!r}, but its path has only these types: {on_path}."
            )
        if any(key in streams[id].rules for id in about if id in streams):
            continue  # It has been checked, and follows its property through renames and drops.
        columns = [
            (names[id], column)
            for id in about
            for column in rules.bind_columns(
                names[id], {key: bound[id][key]}, properties_of(head.pins[id].open())
            )
            if column.role is not Role.ENDPOINT
        ]
        if not any(column.rules for _, column in columns):
            choices = ", ".join(f"{type}.{column.name}" for type, column in columns)
            raise UsageError(
                f"views.{name}.properties has {pattern!r}, which is no property on its path. Choose from: {choices}."
            )


def _shown(view: str, listed: bool, position: int, columns: Sequence[Property] | None) -> list[Property]:
    def shows(column: Property) -> bool:
        if column.role is Role.KEY and not position % 2:
            return True
        if listed:
            asked = any(rule.startswith(f"{SHOW}[{view}] ") for rule in column.rules)
            return asked and column.role is not Role.ENDPOINT
        return column.role in (Role.PROPERTY, Role.KEY_PROPERTY) and not column.type.startswith(
            ("vector", "blob")
        )

    return [column for column in published(columns) if shows(column)]


def view_columns(
    name: str, listed: bool, path: ViewPath, streams: Mapping[str, Stream]
) -> tuple[Property, ...]:
    """A view's columns.

    `listed` is True if the settings list its properties. Each column's id names the input column that it shows.
    """
    columns = [_ID]
    for position, id in enumerate(path.types):
        prefix, stream = position_name(position), streams.get(id)
        for column in _shown(
            name, listed, position, stream.columns if stream and not stream.dropped else None
        ):
            own = {"name": f"{prefix}_{column.name}", "id": f"{prefix}:{column.id or column.name}"}
            columns.append(replace(column, **own, role=Role.PROPERTY, declared=None, rules=()))
    return tuple(columns)


def view_of(stream: Stream, columns: Sequence[Property] | None, filters: Sequence[Filter]) -> View:
    """The stream as a `feed.views` value, limited to `columns` and `filters`."""
    assert stream.path
    inputs: list[Input] = []
    for position, id in enumerate(stream.path.types):
        prefix = f"{position_name(position)}_"
        shown = tuple(
            (c.name.removeprefix(prefix), c.name) for c in columns or () if c.name.startswith(prefix)
        )
        backwards = position % 2 and stream.path.written[position // 2].startswith("~")
        ends = ("id", "id") if not position % 2 else ("dst", "src") if backwards else ("src", "dst")
        inputs.append(Input(id, shown, *ends, condition(filters, position)))
    return View(stream.name, tuple(inputs))


def as_inputs_are(
    columns: tuple[Property, ...], path: ViewPath, streams: Mapping[str, Stream]
) -> tuple[Property, ...]:
    """A view's columns with the current redactions of the input columns that they show."""
    redactions = {
        f"{position_name(position)}:{column.id or column.name}": column.redaction
        for position, id in enumerate(path.types)
        if id in streams
        for column in (*(streams[id].former_columns or ()), *(streams[id].columns or ()))
    }
    treated = (
        replace(column, redaction=redactions.get(column.id or "", column.redaction)) for column in columns
    )
    return tuple(column for column in treated if column.redaction is not Redaction.EXCLUDE)
