"""Applies new settings to streams whose tables cannot be read just now, as far as they hide more than the old ones."""

from collections.abc import Mapping
from dataclasses import replace

from ..state.checkpoint import Stream
from .rules import Rules
from .view_filters import has_same_condition
from .views import kind_of


def tightened(streams: Mapping[str, Stream], rules: Rules) -> dict[str, Stream]:
    """Those of one partition's streams that have columns, the views last."""
    known = {id: stream for id, stream in streams.items() if stream.columns}
    types = {id: _tightened_type(stream, rules) for id, stream in known.items() if not stream.path}
    return types | {id: _tightened_view(stream, types) for id, stream in known.items() if stream.path}


def has_another_filter(id: str, streams: Mapping[str, Stream], rules: Rules) -> bool:
    """Whether the settings filter the stream's rows otherwise than it was."""
    if streams[id].path and not has_same_condition(streams[id], streams.values(), rules):
        return True
    inputs = [streams[type] for type in streams[id].inputs(id) if type in streams]
    return any(rules.where(input.rules) != _written_filter(input) for input in inputs if not input.dropped)


def _written_filter(stream: Stream) -> str | None:
    return stream.filters[0].written if stream.filters else None


def _tightened_type(stream: Stream, rules: Rules) -> Stream:
    bound = rules.bind_type(stream.rules, stream.name, keep=True)
    former = stream.former_columns and rules.bind_again(stream.name, bound, stream.former_columns)
    columns = rules.bind_again(stream.name, bound, stream.columns or ())
    return replace(stream, rules=bound, columns=columns, former_columns=former)


def _tightened_view(view: Stream, types: Mapping[str, Stream]) -> Stream:
    assert view.path and view.columns
    kind, inputs = kind_of(view.name, view.path), [types.get(id) for id in view.path.types]
    former = view.former_columns and kind.tightened(view.former_columns, inputs)
    return replace(view, columns=kind.tightened(view.columns, inputs), former_columns=former)
