"""Applies new settings to streams that cannot be described afresh just now, as far as they hide more than the old ones."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...feed.structs import Path
from ...store.errors import Gap
from ...store.model import Partition, Snapshot
from ..state.checkpoint import Stream
from .describer import TypeAt
from .rules import Rules, allows
from .view_filters import has_same_condition
from .views import kind_of


@dataclass(frozen=True)
class LaterNames:
    """What a type, and its columns on either side of an open commit, are called at the head. Rules use those names."""

    type: str
    before: Mapping[Path, Path] = field(default_factory=dict)
    after: Mapping[Path, Path] = field(default_factory=dict)


def later_names_in(
    streams: Mapping[str, Stream], rules: Rules, partition: Partition, before: Snapshot, after: Snapshot
) -> dict[str, LaterNames]:
    """For the types of a partition whose open commit lies between these snapshots."""
    if not rules.restrict:
        return {}
    found: dict[str, LaterNames] = {}
    for id, pin in partition.snapshot(partition.head()).pins.items():
        stream, name = streams.get(id), pin.type.name
        if stream is None or not stream.columns:
            continue
        found[id] = LaterNames(name)
        if any(rules.bind_type(stream.rules, name, former=stream.name).values()):
            former = _paths_at_head(partition, before, id) if stream.former_columns else {}
            found[id] = LaterNames(name, former, _paths_at_head(partition, after, id))
    return found


def _paths_at_head(partition: Partition, snapshot: Snapshot, id: str) -> Mapping[Path, Path]:
    with suppress(Gap):  # No row of that version can be read either.
        if pin := snapshot.pins.get(id):
            return TypeAt(partition, snapshot, pin).names_at_head()
    return {}


def tightened(
    streams: Mapping[str, Stream], rules: Rules, later: Mapping[str, LaterNames] | None
) -> dict[str, Stream]:
    """Those of one partition's streams that have columns, the views last. `later` is None if the head was not read."""
    known = {id: stream for id, stream in streams.items() if stream.columns}
    types: dict[str, Stream] = {}
    for id, stream in known.items():
        if not stream.path:
            names = None if later is None else later.get(id, LaterNames(stream.name))
            types[id] = _tightened_type(stream, rules, names)
    return types | {id: _tightened_view(stream, types) for id, stream in known.items() if stream.path}


def has_another_filter(id: str, streams: Mapping[str, Stream], rules: Rules) -> bool:
    """Whether the settings filter the stream's rows otherwise than it was."""
    if streams[id].path and not has_same_condition(streams[id], streams.values(), rules):
        return True
    inputs = [streams[type] for type in streams[id].inputs(id) if type in streams]
    return any(rules.where(input.rules) != _written_filter(input) for input in inputs if not input.dropped)


def _written_filter(stream: Stream) -> str | None:
    return stream.filters[0].written if stream.filters else None


def _tightened_type(stream: Stream, rules: Rules, later: LaterNames | None) -> Stream:
    names = later or LaterNames(stream.name)
    bound = rules.bind_type(stream.rules, names.type, former=stream.name, keep=True)
    in_use = {key: pattern for key, pattern in stream.rules.items() if allows(key)}
    if later is None:  # A new entry of the allow-list would stay with whichever column had its name then.
        bound = {key: pattern for key, pattern in bound.items() if not allows(key)} | in_use
    former = stream.former_columns and rules.bind_again(
        stream.name, bound, stream.former_columns, names.before, in_use
    )
    columns = rules.bind_again(stream.name, bound, stream.columns or (), names.after, in_use)
    return replace(stream, rules=bound, columns=columns, former_columns=former)


def _tightened_view(view: Stream, types: Mapping[str, Stream]) -> Stream:
    assert view.path and view.columns
    kind, inputs = kind_of(view.name, view.path), [types.get(id) for id in view.path.types]
    former = view.former_columns and kind.tightened(view.former_columns, inputs)
    return replace(view, columns=kind.tightened(view.columns, inputs), former_columns=former)
