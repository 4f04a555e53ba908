"""Compares a stream's columns between two versions, and builds the schema record that announces the difference."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    continued = {column.name for column in matched.values()}
    # Without stable ids, a rename can look like a drop and an addition. Hide the new column, since a leak cannot be undone.
    vanished = [
        column for column in old if column.name not in continued and column.redaction and not column.stable
    ]
    orphans = tuple(dict.fromkeys(rule for column in vanished for rule in column.rules if hides(rule)))
    carried = []
    for column in new:
        before = matched.get(column.name)
        if before is None and orphans and column.role is Role.PROPERTY:
            log.warning(
                "%s.%s may be a renamed %s, so it gets the same rules. To lift them, restate those in the settings.",
                *(type, column.name, vanished[0].name),
            )
        carried.append(
            replace(column, rules=before.rules, fields=before.fields)
            if before
            else replace(column, rules=orphans)
        )
    return tuple(carried)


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
        old, new = published(before and before.columns), published(after.columns)
        matched = match_columns(old, new)
        pairs = [(matched[column.name], column) for column in new if column.name in matched]
        continued = {was.name for was, _ in pairs}
        return cls(
            is_first=before is None,
            renamed_from=before.name if before and before.name != after.name else None,
            added=[column for column in new if column.name not in matched],
            renamed=[(was.name, now.name) for was, now in pairs if was.name != now.name],
            dropped=[column.name for column in old if column.name not in continued],
            retyped=[now.name for was, now in pairs if was.type != now.type],
            redaction_changed=[
                now.name for was, now in pairs if (was.redaction, was.fields) != (now.redaction, now.fields)
            ],
            nullability_changed=[now.name for was, now in pairs if was.nullable != now.nullable],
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


def schema_record(
    id: str, new: Stream, change: SchemaChange, commit: Commit, seq: int, now_ms: int
) -> dict[str, Any]:
    """`seq` is the number of the connector's next event, which is the first that can have these columns."""
    assert new.topic
    return {
        "change": "dropped" if new.dropped else "created" if change.is_first else "altered",
        "kind": new.kind,
        "type": {"id": new.public_id or unscoped_id(id), "name": new.name},
        "renamed_from": change.renamed_from,
        "topic": new.topic.name,
        "key": (*dict(new.key_prefix), *new.record_key),
        **({"key_prefix": dict(new.key_prefix)} if new.key_prefix and not is_branch(new.partition) else {}),
        **({"partition_by": new.partition_by} if new.partitioning else {}),
        "columns": [column_record(column) for column in published(None if new.dropped else new.columns)],
        "added": [] if change.is_first else [column.name for column in change.added],
        "renamed": [{"from": was, "to": now} for was, now in change.renamed],
        "dropped": change.dropped,
        "retyped": change.retyped,
        "commit_id": commit.id,
        "seq": seq,
        "ts_ms": now_ms,
    }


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
