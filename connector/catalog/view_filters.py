"""Binds a condition of `select.where` to the view that it names. It sees the view's finished rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ...feed.views.plan import view_id
from ...store.columns import match_columns
from ...store.model import Column, Commit, Kind, Snapshot, Table, Type
from ..state.checkpoint import FINISHED_ROW, Filter, Stream
from .filters import bind_filter, check_at_head
from .rules import WHERE, Rule, Rules
from .type_names import graph_type
from .view_kind import Columns


class _Rows(Table):
    """A view's columns, as the table that a condition is checked against."""

    def __init__(self, view: str, columns: Columns) -> None:
        self.type = Type(Kind.VIEW, view_id(view), view)
        self.columns = tuple(Column(c.name, graph_type(c.type), id=c.id, stable=c.stable) for c in columns)


def own_filter(view: Stream) -> Filter | None:
    return next((filter for filter in view.filters if filter.input == FINISHED_ROW), None)


def own_condition(
    view: Stream, streams: Iterable[Stream], rules: Rules, head: Callable[[], Snapshot]
) -> str | None:
    """A type of the view's name gets the condition instead, unless the view had it first."""
    sql = rules.where_named(view.name)
    if sql is None or own_filter(view):
        return sql
    key = Rule(WHERE, view.name).key
    is_bound = any(key in stream.rules for stream in streams)
    return None if is_bound or any(pin.type.name == view.name for pin in head().pins.values()) else sql


def has_same_condition(view: Stream, streams: Iterable[Stream], rules: Rules) -> bool:
    """Whether the settings filter the view's own rows as they were. It reads nothing but the checkpoint."""
    sql, filter = rules.where_named(view.name), own_filter(view)
    if filter:
        return filter.written == sql
    return sql is None or any(Rule(WHERE, view.name).key in stream.rules for stream in streams)


def check_condition(view: str, sql: str, at_head: Columns) -> None:
    check_at_head(sql, _Rows(view, at_head))


def bind_condition(
    view: Stream, sql: str, columns: Columns, at_head: Callable[[], Columns], commit: Commit
) -> Filter:
    """`columns` are those that the view is about to have."""

    def later() -> tuple[Table, Mapping[str, str]]:
        head = at_head()
        earlier = {name: was.name for name, was in match_columns(columns, head).items() if was.name != name}
        return _Rows(view.name, head), earlier

    in_use = [filter for filter in view.filters if filter.input == FINISHED_ROW]
    return replace(bind_filter(sql, _Rows(view.name, columns), later, commit, in_use), input=FINISHED_ROW)
