"""Compares a stream's columns between two versions, and builds the schema record that announces the difference."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ...feed.structs import Path
from ...store.address import is_branch, unscoped_id
from ...store.columns import match_columns
from ...store.model import Commit, Role, Table
from ..state.checkpoint import Property, Redaction, Stream
from .rules import hides
from .struct_fields import type_without
from .type_names import type_name

log = logging.getLogger("omnifeed")


def properties_of(table: Table) -> tuple[Property, ...]:
    return tuple(
        Property(c.name, type_name(c.type), c.nullable, c.role, c.id, c.stable, c.declared)
        for c in table.columns
    )


def carry_rules(type: str, old: Sequence[Property], new: Sequence[Property]) -> tuple[Property, ...]:
    """Gives each property of a graph's type the rules of the old one that it matches. `evidence` does so for plain tables."""
    matched = match_columns(old, new)
    # Without stable ids, a rename can look like a drop and an addition. Hide the new column, since a leak cannot be undone.
    vanished = _vanished_with_redactions(old, matched)
    orphans = tuple(dict.fromkeys(rule for column in vanished for rule in column.rules if hides(rule)))
    carried = []
    for column in new:
        if before := matched.get(column.name):
            carried.append(replace(column, rules=before.rules, fields=before.fields))
            continue
        if orphans and column.role is Role.PROPERTY:
            log.warning(
                "%s.%s may be a renamed %s, so it gets the same rules. To lift them, restate those in the settings.",
                *(type, column.name, vanished[0].name),
            )
        carried.append(replace(column, rules=orphans))
    return tuple(carried)


def _vanished_with_redactions(old: Sequence[Property], matched: Mapping[str, Property]) -> list[Property]:
    """Only those without a stable id, since the others are known to have been dropped."""
    return [column for column in _unmatched(old, matched) if column.redaction and not column.stable]


def _unmatched(old: Sequence[Property], matched: Mapping[str, Property]) -> list[Property]:
    continued = {column.name for column in matched.values()}
    return [column for column in old if column.name not in continued]


def later_names(columns: Sequence[Property], at_head: Sequence[Property]) -> dict[Path, Path]:
    """What each of a graph's properties is called at the head."""
    return {(was.name,): (name,) for name, was in match_columns(columns, at_head).items()}


def published(columns: Sequence[Property] | None) -> list[Property]:
    """The columns as records have them: without those that are excluded, and without excluded fields."""
    return [
        _without_excluded_fields(column) if column.fields else column
        for column in columns or ()
        if column.redaction is not Redaction.EXCLUDE
    ]


def _without_excluded_fields(column: Property) -> Property:
    excluded = [field.path for field in column.fields if field.redaction is Redaction.EXCLUDE]
    fields = [replace(f, rules=()) for f in column.fields if f.redaction and f.path not in excluded]
    return replace(column, type=type_without(column.type, excluded), fields=tuple(fields))


@dataclass(frozen=True)
class SchemaChange:
    """How a stream's name and published columns differ from what consumers were last told."""

    is_first: bool
    renamed_from: str | None
    added: Sequence[Property]
    renamed: Sequence[tuple[str, str]]
    dropped: Sequence[str]
    retyped: Sequence[str]
    redaction_changed: Sequence[str]
    nullability_changed: Sequence[str]

    @classmethod
    def between(cls, before: Stream | None, after: Stream) -> SchemaChange:
        old = published(before.columns) if before else []
        new = published(after.columns)
        matched = match_columns(old, new)
        return cls(
            is_first=before is None,
            renamed_from=before.name if before and before.name != after.name else None,
            added=[column for column in new if column.name not in matched],
            renamed=[(matched[name].name, name) for name in _differing(matched, new, attrgetter("name"))],
            dropped=[column.name for column in _unmatched(old, matched)],
            retyped=_differing(matched, new, attrgetter("type")),
            redaction_changed=_differing(matched, new, attrgetter("redaction", "fields")),
            nullability_changed=_differing(matched, new, attrgetter("nullable")),
        )

    @property
    def alters(self) -> bool:
        return self.alters_columns or self.renamed_from is not None

    @property
    def alters_columns(self) -> bool:
        return self.outdates_rows or bool(self.added or self.nullability_changed)

    @property
    def outdates_rows(self) -> bool:
        """Whether replaying the old records would now give wrong rows. Lacking a nullable column is not wrong."""
        required = any(not column.nullable for column in self.added)
        return required or bool(self.renamed or self.dropped or self.retyped or self.redaction_changed)

    @property
    def withdraws_values(self) -> bool:
        """Whether the old records have values that are no longer published like that."""
        return bool(self.dropped or self.retyped or self.redaction_changed)

    def __str__(self) -> str:
        parts = [f"{column.name} added" for column in self.added]
        parts += [f"{old} renamed to {new}" for old, new in self.renamed]
        parts += [f"{name} dropped" for name in self.dropped]
        return ", ".join(
            parts
            + [
                f"{name} changed"
                for name in (*self.retyped, *self.redaction_changed, *self.nullability_changed)
            ]
        )


def _differing(
    matched: Mapping[str, Property], new: Sequence[Property], trait: Callable[[Property], object]
) -> list[str]:
    """The names of the columns that were there before, but with another value of this trait."""
    continued = [column for column in new if column.name in matched]
    return [column.name for column in continued if trait(column) != trait(matched[column.name])]


def schema_record(
    id: str, new: Stream, change: SchemaChange, commit: Commit, seq: int, now_ms: int
) -> dict[str, Any]:
    """`seq` is the number of the connector's next event, which is the first that can have these columns."""
    assert new.topic
    return {
        "change": _word_for(new, change),
        "kind": new.kind,
        "type": {"id": new.public_id or unscoped_id(id), "name": new.name},
        "renamed_from": change.renamed_from,
        "topic": new.topic.name,
        "key": (*dict(new.key_prefix), *new.record_key),
        **_placement(new),
        "columns": [column_record(column) for column in published(None if new.dropped else new.columns)],
        "added": [] if change.is_first else [column.name for column in change.added],
        "renamed": [{"from": was, "to": now} for was, now in change.renamed],
        "dropped": change.dropped,
        "retyped": change.retyped,
        "commit_id": commit.id,
        "seq": seq,
        "ts_ms": now_ms,
    }


def _word_for(new: Stream, change: SchemaChange) -> str:
    if new.dropped:
        return "dropped"
    return "created" if change.is_first else "altered"


def _placement(stream: Stream) -> dict[str, Any]:
    """The fields that a schema record has only if its stream shares a topic, or is partitioned by columns."""
    fields: dict[str, Any] = {}
    if stream.key_prefix and not is_branch(stream.partition):
        fields["key_prefix"] = dict(stream.key_prefix)
    if stream.partitioning:
        fields["partition_by"] = stream.partition_by
    return fields


def column_record(column: Property) -> dict[str, Any]:
    """A published column, as a schema record describes it."""
    fields = [{"path": list(field.path), "treatment": field.redaction} for field in column.fields]
    details = {
        "id": column.id if column.stable else None,
        "declared": column.declared,
        "treatment": column.redaction,
        **({"fields": fields} if fields else {}),
    }
    return {"name": column.name, "type": column.type, "nullable": column.nullable, **details}
