"""Derives the types at each commit from those at its parent, and from what the feed says about the commit.

The feed refuses a commit that changes columns. But a commit that adds a type, renames one or drops an empty
one just appears to have no changes. Such a change is applied when an image first shows it, or at the latest
at the commit where the served schema was read. If a type's schema cannot be known for certain, reading its
changes raises `NotServed`, so that the connector takes a new snapshot of it.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache, partial
from typing import assert_never

from ..errors import Gap, NotServed
from ..model import Commit
from .changes import CommitChanges, Refusal, RefusalCause
from .replies import TypeRef
from .schema_history import SchemaHistory, ServedSchema
from .type_schema import PropertySchema, SchemaEvidence, TypeSchema

log = logging.getLogger(__name__)

_NEXT_STEP = "Start from a snapshot or a later commit, or read the graph's files."


@dataclass(eq=False)
class SchemaAtCommit:
    """The types at one commit, by id.

    `states` holds the last commit that may have changed each type, or None while it is known to be empty.
    `labels` holds the name under which the feed lists a type's changes in this commit, and `refusals` the
    error to raise in their place. Those two are filled only if this value was derived from its `parent`.
    `assumed` means that it was inferred from the served schema, and not restored from a bookmark.
    """

    schemas: dict[str, TypeSchema]
    states: dict[str, str | None]
    parent: weakref.ref[SchemaAtCommit] | None = None
    assumed: bool = False
    labels: dict[str, TypeRef] = field(default_factory=dict)
    refusals: dict[str, Callable[[], Gap]] = field(default_factory=dict)

    def child(self) -> SchemaAtCommit:
        return SchemaAtCommit(dict(self.schemas), dict(self.states), weakref.ref(self))

    def follows(self, at_commit: SchemaAtCommit) -> bool:
        return self.parent is not None and self.parent() is at_commit


def initial_schema(
    commit: Commit, saved: dict[str, TypeSchema] | None, schema_history: SchemaHistory
) -> SchemaAtCommit:
    """Returns the types at a commit whose parent's are unknown: from the `saved` bookmark, or else inferred."""
    schemas = (
        {id: schema_history.schema(commit, id, None) for id in schema_history.since(commit).schemas}
        if saved is None
        else saved
    )
    return SchemaAtCommit(
        schemas, dict.fromkeys(schemas, commit.id if commit.parent_id else None), assumed=saved is None
    )


def refused(commit: Commit, refusal: Refusal) -> Gap:
    match refusal.cause:
        case RefusalCause.GAP:
            return Gap(f"The server can no longer give commit {commit.id}: a cleanup has removed its data.")
        case RefusalCause.SCHEMA:
            return NotServed(f"The server gives no changes for the schema change {commit.id}. {_NEXT_STEP}")
        case RefusalCause.CLOSED:
            return NotServed(
                f"The server's feed cannot pass the schema change before {commit.id}. {_NEXT_STEP}"
            )
        case _:
            assert_never(refusal.cause)


def schema_unknown(commit: Commit, name: str) -> NotServed:
    return NotServed(
        f"The schema has changed, and the server does not tell what {name} looked like at commit "
        f"{commit.id}. {_NEXT_STEP}"
    )


class _Finding(Enum):
    """What a schema change is found to have done to the type that the server's refusal names."""

    CHANGED = auto()  # Or dropped. Either explains the refusal.
    LOOKS_UNCHANGED = auto()  # By the server's own schema, which may be out of date.
    IN_DOUBT = auto()


class SchemaEvolution:
    """Updates `at_commit` in place, from the types of the parent commit to those of `commit`."""

    def __init__(self, at_commit: SchemaAtCommit, commit: Commit, schema_history: SchemaHistory) -> None:
        self.at_commit, self._commit, self._schema_history = at_commit, commit, schema_history

    def apply(self, block: CommitChanges | Refusal) -> None:
        if isinstance(block, CommitChanges):
            for label, names in block.touched.items():
                self._apply_changes(label, names)
            if not block.touched:
                # Only a commit without changes can change the schema, so read the schema again.
                self._schema_history.since(self._commit)
        elif block.cause is RefusalCause.SCHEMA:
            self._apply_schema_change(block)
        else:
            self._refuse_all(block)

    def adopt(self, served: ServedSchema) -> None:
        """Replaces what was inferred with the served schema, which is known to hold at this commit."""
        self._adopt_types(served)
        for id, new in served.schemas.items():
            self._set_properties(id, new)

    def _apply_changes(self, label: TypeRef, names: frozenset[str]) -> None:
        at_commit = self.at_commit
        schema = self._identify(label)
        if schema is None:
            self._mark_unidentified(label)
            return
        if (schema.name, schema.public_id) != (label.name, label.id):
            self._put(replace(schema, name=label.name, public_id=label.id))
        if schema.evidence is SchemaEvidence.GUESS or schema.names != names:
            self._set_properties(
                schema.id, self._schema_history.schema(self._commit, schema.id, at_commit.schemas[schema.id])
            )
        schema = at_commit.schemas[schema.id]
        at_commit.states[schema.id], at_commit.labels[schema.id] = self._commit.id, label
        if schema.evidence is SchemaEvidence.GUESS or schema.names != names:
            self._refuse(schema.id)

    def _identify(self, label: TypeRef) -> TypeSchema | None:
        """Returns the type that the feed calls `label`, which may be new or renamed, or None if it is in doubt."""
        known = self.at_commit.schemas
        same = _find_by_public_id(known, label)
        if same and same.name == label.name:
            return same
        served = self._schema_history.since(self._commit).schemas
        namesake = _find_by_name(known, label)
        if same:
            is_renamed = namesake is None and _server_agrees(served, label, same)
            return same if is_renamed else None
        if namesake:
            is_first_seen = namesake.public_id is None and _server_agrees(served, label, namesake)
            return namesake if is_first_seen else None
        return self._identify_in_served(label, served)

    def _identify_in_served(self, label: TypeRef, served: Mapping[str, TypeSchema]) -> TypeSchema | None:
        """For a label whose id and name are both unknown: a new type, or one renamed before its first change."""
        in_served = _find_by_name(served, label) or _find_by_former_name(served, label)
        if in_served is None:
            return None
        if known := self.at_commit.schemas.get(in_served.id):
            return known if known.public_id is None else None
        self.at_commit.states[in_served.id] = None
        return self._schema_history.schema(self._commit, in_served.id, None)

    def _mark_unidentified(self, label: TypeRef) -> None:
        """Handles changes of a dropped or unidentifiable type, by refusing every type that they might belong to."""
        _warn_once(label)
        self._adopt_types(self._schema_history.since(self._commit))
        for id, schema in self.at_commit.schemas.items():
            if schema.kind is label.kind and (
                schema.public_id in (None, label.id) or schema.name == label.name
            ):
                self._put(replace(schema, public_id=None, evidence=SchemaEvidence.GUESS))
                self._refuse(id)

    def _apply_schema_change(self, refusal: Refusal) -> None:
        """Applies a commit that changes columns. Such a commit changes no rows, unless it drops a type."""
        served = self._schema_history.since(self._commit)
        findings: set[_Finding] = set()
        for old in list(self.at_commit.schemas.values()):
            now = served.schemas.get(old.id)
            if refusal.type_name in (old.name, now and now.name):
                findings.add(self._change_named_type(old, now))
            else:
                self._change_other_type(old)
        if _Finding.CHANGED in findings:
            return
        if _Finding.LOOKS_UNCHANGED in findings:
            self._schema_history.raise_if_restart_pending(self._commit)
        self._refuse_all(refusal)

    def _change_named_type(self, old: TypeSchema, now: TypeSchema | None) -> _Finding:
        """Updates a type that the server's refusal names. `now` is that type in the served schema."""
        at_commit = self.at_commit
        new = self._schema_history.schema(self._commit, old.id, old)
        if new.evidence is SchemaEvidence.GUESS:
            if now is None:
                del at_commit.schemas[old.id], at_commit.states[old.id]
                return _Finding.CHANGED
            new = replace(now, evidence=SchemaEvidence.GUESS)  # So that `on_schema_change` sees it in time.
        held_rows = at_commit.states[old.id] is not None
        self._set_properties(old.id, new)
        changed = at_commit.schemas[old.id].properties != old.properties
        if held_rows and (old.evidence is SchemaEvidence.GUESS or not changed):
            self._refuse(old.id)
        if changed or new.evidence is SchemaEvidence.GUESS:
            return _Finding.CHANGED
        if old.evidence is new.evidence is SchemaEvidence.SCHEMA:
            return _Finding.LOOKS_UNCHANGED
        return _Finding.IN_DOUBT

    def _change_other_type(self, old: TypeSchema) -> None:
        """A refusal names one type, but its commit may change others too."""
        held_rows = self.at_commit.states[old.id] is not None
        self._set_properties(old.id, self._schema_history.schema(self._commit, old.id, old))
        if held_rows and old.evidence is SchemaEvidence.GUESS:
            self._refuse(old.id)

    def _refuse_all(self, refusal: Refusal) -> None:
        """Refuses every type, because the commit may have done anything, even added a type and filled it."""
        self._adopt_types(self._schema_history.since(self._commit))
        for id, schema in self.at_commit.schemas.items():
            self._put(replace(schema, evidence=SchemaEvidence.GUESS))
            self.at_commit.states[id] = self._commit.id
            self.at_commit.refusals[id] = partial(refused, self._commit, refusal)

    def _adopt_types(self, served: ServedSchema) -> None:
        """Adds, renames and drops types. A new one is empty, or its changes would have been seen."""
        at_commit = self.at_commit
        for id in at_commit.schemas.keys() - served.schemas.keys():
            del at_commit.schemas[id], at_commit.states[id]
        for id, new in served.schemas.items():
            if old := at_commit.schemas.get(id):
                self._put(replace(old, name=new.name, ends=new.ends))
            else:
                at_commit.states[id] = None
                self._put(
                    new if served.at == self._commit.id else replace(new, evidence=SchemaEvidence.GUESS)
                )

    def _set_properties(self, id: str, new: TypeSchema) -> None:
        old = self.at_commit.schemas[id]
        properties, certain = match_properties(old.properties, new.properties)
        self._put(replace(old, properties=properties, evidence=new.evidence))
        if not certain and self.at_commit.states[id] is not None:
            self._refuse(id)

    def _put(self, schema: TypeSchema) -> None:
        old = self.at_commit.schemas.get(schema.id)
        if old != schema:
            self.at_commit.schemas[schema.id] = schema
            if old and old.properties != schema.properties and self.at_commit.states[schema.id] is not None:
                self.at_commit.states[schema.id] = self._commit.id

    def _refuse(self, id: str) -> None:
        self.at_commit.states[id] = self._commit.id
        self.at_commit.refusals.setdefault(
            id, partial(schema_unknown, self._commit, self.at_commit.schemas[id].name)
        )


def match_properties(
    old: tuple[PropertySchema, ...], new: tuple[PropertySchema, ...]
) -> tuple[tuple[PropertySchema, ...], bool]:
    """Returns `new` with each property given its id in `old`, and whether the matching is certain.

    It is uncertain if one property disappears and another appears, which may be a rename that the schema no
    longer mentions. It is also uncertain if a name stays but its type changes, or it was given to another
    property.
    """
    unmatched = {p.name: p for p in old}
    old_ids = {p.id for p in old}
    new_names = {p.name for p in new}
    properties: list[PropertySchema] = []
    gained = uncertain = False
    for p in new:
        before = _pop_match(unmatched, p, new_names)
        if before is None:
            gained = True
            uncertain |= p.renamed_from in new_names
            properties.append(replace(p, id=_unused_id(p.name, old_ids)))
        else:
            uncertain |= before.type != p.type
            properties.append(replace(p, id=before.id))
    may_hide_rename = gained and bool(unmatched)
    return tuple(properties), not (uncertain or may_hide_rename)


def _pop_match(
    unmatched: dict[str, PropertySchema], new: PropertySchema, new_names: set[str]
) -> PropertySchema | None:
    """Takes the old property of the same name, or else of the former name, unless another has that now."""
    if new.name in unmatched:
        return unmatched.pop(new.name)
    if new.renamed_from and new.renamed_from not in new_names:
        return unmatched.pop(new.renamed_from, None)
    return None


def _unused_id(name: str, taken: set[str]) -> str:
    id = name
    while id in taken:
        id += "'"
    return id


@lru_cache(maxsize=1024)
def _warn_once(label: TypeRef) -> None:
    log.warning(
        "The feed has changes of a type called %r, which has since been dropped or renamed. They are not "
        "published; every type that they might belong to gets a new snapshot instead.",
        label.name,
    )


def _find_by_name(schemas: Mapping[str, TypeSchema], label: TypeRef) -> TypeSchema | None:
    return next((s for s in schemas.values() if (s.kind, s.name) == (label.kind, label.name)), None)


def _find_by_former_name(schemas: Mapping[str, TypeSchema], label: TypeRef) -> TypeSchema | None:
    return next((s for s in schemas.values() if (s.kind, s.renamed_from) == (label.kind, label.name)), None)


def _find_by_public_id(schemas: Mapping[str, TypeSchema], label: TypeRef) -> TypeSchema | None:
    return next((s for s in schemas.values() if s.public_id == label.id), None)


def _server_agrees(served: Mapping[str, TypeSchema], label: TypeRef, schema: TypeSchema) -> bool:
    """False if the served schema gives the label's name to another type than `schema`."""
    named = _find_by_name(served, label)
    return named is None or named.id == schema.id
