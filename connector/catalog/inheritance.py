"""Keeps a trunk's rules with its values on a branch. Rules are written for the trunk, whose columns may have other names."""

from collections.abc import Collection
from dataclasses import replace

from ..state.checkpoint import Property, Stream
from .fields import Fields, with_rules
from .rules import hides


def inherited(parent: Stream, partition: str) -> Stream:
    """What is known of a type's columns, for a branch that has yet to publish it."""
    return Stream(
        parent.kind,
        parent.name,
        partition,
        parent.public_id,
        rules=parent.rules,
        key=parent.key,
        columns=parent.columns,
        filters=parent.filters,
        evidence=parent.evidence,
    )


def with_new_rules(stream: Stream, trunk: Stream) -> Stream:
    """Adds the rules that the trunk has got since, and binds those that hide a column to the one of the same id."""
    new = {key: pattern for key, pattern in trunk.rules.items() if key not in stream.rules}
    if not new or stream.columns is None:
        return replace(stream, rules=stream.rules | new)
    on_trunk, hiding = trunk.columns or (), set(filter(hides, new))
    columns = _with_hiding_rules(stream.columns, on_trunk, hiding)
    former = stream.former_columns and _with_hiding_rules(stream.former_columns, on_trunk, hiding)
    return replace(stream, rules=stream.rules | new, columns=columns, former_columns=former)


def _with_hiding_rules(
    columns: tuple[Property, ...], on_trunk: tuple[Property, ...], hiding: Collection[str]
) -> tuple[Property, ...]:
    """Gives each of a branch's columns and fields those of the `hiding` rules that it has on the trunk."""
    names_by_id = {column.id: column.name for column in columns}
    own_names = {column.name: names_by_id.get(column.id) for column in on_trunk}
    rules = dict(Fields(columns).rules)
    for (name, *inside), keys in Fields(on_trunk).rules.items():
        path = (own_names[name] or name, *inside)
        if path in rules:
            rules[path] = (*rules[path], *(key for key in keys if key in hiding))
    return with_rules(columns, rules)
