"""Binds the views in the settings to a graph's types and properties, and describes their streams.

What differs between a path view and a document is in their `ViewKind`s. Nothing outside the catalog tells them apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from ...feed.views.plan import view_id
from ...feed.views.reading import AnyView
from ...store.address import WHOLE, scoped_id
from ...store.errors import UsageError
from ...store.model import Kind, Pin, Role, Snapshot, Source
from ..settings.model import Settings
from ..state.checkpoint import Filter, Stream, ViewPath
from .columns import carry_rules, properties_of
from .document_views import DocumentView
from .filters import for_view
from .path_views import PathView
from .rules import SHOW, Rule, Rules
from .view_filters import bind_condition, check_condition, own_condition, own_filter
from .view_kind import Columns, Inputs, InputsAt, ViewKind
from .view_types import definition_of, is_defined_as, resolve


def require_graph_files(settings: Settings, source: Source) -> None:
    if settings.views and (obstacle := source.obstacle_to_joins()):
        raise UsageError(
            f"Views are joined from a graph's files, and {source.name} is "
            f"{obstacle}. Remove `views`, or use a graph's path."
        )


def bind_paths(
    settings: Settings, source: Source, streams: Mapping[str, Stream], rules: Rules, partition: str = WHOLE
) -> dict[str, ViewPath]:
    """Each view's path. An unchanged one stays bound to the same types, even if they were renamed."""
    if not settings.views:
        return {}
    views = ViewDescriber(settings, rules, streams, lambda: source.snapshot(source.head()))
    ids = {name: scoped_id(partition, view_id(name)) for name in settings.views}
    known = (streams.get(id) or Stream(Kind.VIEW, name, "") for name, id in ids.items())
    return {view.name: views.bound(view) for view in known}


def rebound(name: str, path: ViewPath, snapshot: Snapshot) -> ViewPath:
    """Resolves the path again if one of its types was dropped and a new type has taken that name."""
    if _has_types(snapshot, path):
        return path
    try:
        return resolve(name, path, snapshot)
    except UsageError:  # Its rows, or that include's items, are gone with the type.
        return path


def kind_of(name: str, path: ViewPath) -> ViewKind:
    return PathView(name, path) if path.root is None else DocumentView(name, path)


@lru_cache(maxsize=1024)
def plan_of(name: str, path: ViewPath, columns: Columns, filters: tuple[Filter, ...]) -> AnyView:
    """The view as a `feed.views` value, limited to `columns` and `filters`."""
    return kind_of(name, path).plan(columns, filters)


@dataclass(frozen=True)
class ViewDescriber:
    """For the views of one partition, whose types are in `streams`. It reads the head only if it has to."""

    settings: Settings
    rules: Rules
    streams: Mapping[str, Stream]
    read_head: Callable[[], Snapshot]

    @cached_property
    def _head(self) -> Snapshot:
        return self.read_head()

    def bound(self, view: Stream) -> ViewPath:
        """The path of a view's definition in the settings. Refuses one that cannot work."""
        name, definition = view.name, self.settings.views[view.name]
        if view.path and is_defined_as(view.path, definition):
            path = rebound(name, view.path, self._head)
        else:
            path = resolve(name, definition_of(definition), self._head)
        kind, known = kind_of(name, path), _known_columns(view, path)
        if known is not None:
            kind.check_known(known, [self._under_the_rules(id) for id in path.types])
        if _has_types(self._head, path):
            self._check_types(name, path)
            self._check_at_head(view, kind, known)
        return path

    def described(self, view: Stream, path: ViewPath, snapshot: Snapshot) -> Stream:
        """The view with the columns and filters that its inputs give it at this snapshot."""
        kind = kind_of(view.name, path)
        present = [self.streams.get(id) if id in snapshot.pins else None for id in path.types]
        inputs = self._inputs(kind, snapshot, present)
        columns = kind.columns(inputs, _known_columns(view, path))
        filters = for_view([self.streams.get(id) for id in path.types])
        if sql := self._condition(view):
            at_head = partial(kind.columns_at_head, inputs, columns)
            filters = (*filters, bind_condition(view, sql, columns, at_head, snapshot.commit))
        return replace(view, path=path, columns=columns, filters=filters)

    def _condition(self, view: Stream) -> str | None:
        return own_condition(view, self.streams.values(), self.rules, lambda: self._head)

    def _inputs(self, kind: ViewKind, snapshot: Snapshot, streams: Inputs) -> InputsAt:
        is_listed = self.settings.views[kind.name].properties is not None
        return InputsAt(snapshot.commit, streams, partial(self._inputs_at_head, kind.path), is_listed)

    def _inputs_at_head(self, path: ViewPath) -> Inputs:
        found = {id: self._at_head(id) for id in set(path.types)}
        return [found[id] for id in path.types]

    def _at_head(self, id: str) -> Stream | None:
        """A type that has been dropped since is as it was last seen."""
        known, pin = self.streams.get(id), self._head.pins.get(id)
        if pin is None:
            return known
        name, bound = pin.type.name, self._rules_at_head(id)
        columns = carry_rules(name, (known and known.columns) or (), properties_of(pin.open()))
        return Stream(pin.type.kind, name, "", columns=self.rules.bind_columns(name, bound, columns))

    def _rules_at_head(self, id: str) -> dict[str, str]:
        known = self.streams[id].rules if id in self.streams else {}
        return self.rules.bind_type(known, self._head.pins[id].type.name)

    def _under_the_rules(self, id: str) -> Stream | None:
        """A type as the checkpoint has it, with the redactions that these settings give it."""
        stream = self.streams.get(id)
        if stream is None or stream.dropped:
            return None
        bound = self.rules.bind_type(stream.rules, stream.name)
        former, columns = (
            each and self.rules.bind_again(stream.name, bound, each)
            for each in (stream.former_columns, stream.columns)
        )
        return replace(stream, former_columns=former, columns=columns)

    def _check_at_head(self, view: Stream, kind: ViewKind, known: Columns | None) -> None:
        """What is in use is left alone, so that the commits before the one that breaks it are still published."""
        sql, in_use = self._condition(view), own_filter(view)
        is_same_condition = sql is None or (in_use is not None and in_use.written == sql)
        if known is not None and is_same_condition:
            return
        head = self._inputs(kind, self._head, self._inputs_at_head(kind.path))
        if known is None:
            kind.check_new(head)
        if sql:
            check_condition(view.name, sql, kind.columns_at_head(head, known or kind.columns(head, None)))

    def _check_types(self, view: str, path: ViewPath) -> None:
        bound = {id: self._rules_at_head(id) for id in path.types}
        for id, rules in bound.items():
            if self.rules.excludes(rules):
                raise UsageError(
                    f"View {view} passes through {self._head.pins[id].type.name}, which select.exclude_types "
                    "excludes. Remove one of them."
                )
        for pattern in self.settings.views[view].properties or ():
            self._check_property(Rule(SHOW, pattern, view), bound)

    def _check_property(self, rule: Rule, bound: Mapping[str, Mapping[str, str]]) -> None:
        has, pins = f"{rule.place} has {rule.pattern!r}", self._head.pins
        about = [id for id in bound if rule.key in bound[id]]
        if not about:
            on_path = ", ".join(pins[id].type.name for id in bound)
            raise UsageError(f"{has}, but its path has only these types: {on_path}.")
        if any(rule.key in self.streams[id].rules for id in about if id in self.streams):
            return  # It has been checked, and follows its property through renames and drops.
        is_named: dict[str, bool] = {}
        for id in about:
            is_named |= self._named_by(rule.key, bound[id][rule.key], pins[id])
        if not any(is_named.values()):
            raise UsageError(f"{has}, which is no property on its path. Choose from: {', '.join(is_named)}.")

    def _named_by(self, key: str, pattern: str, pin: Pin) -> dict[str, bool]:
        """For each `Type.property` of this type, whether the rule names it."""
        type = pin.type.name
        columns = self.rules.bind_columns(type, {key: pattern}, properties_of(pin.open()))
        return {f"{type}.{c.name}": bool(c.rules) for c in columns if c.role is not Role.ENDPOINT}


def _has_types(snapshot: Snapshot, path: ViewPath) -> bool:
    return all(id in snapshot.pins for id in path.types)


def _known_columns(view: Stream, path: ViewPath) -> Columns | None:
    return view.columns if view.path == path else None
