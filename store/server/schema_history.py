"""Works out which columns a type had at a commit, although the server reports only its current schema.

The feed refuses every commit that changes a table's columns. So the columns are constant between two refused
commits, and the served schema holds after the last one. For an earlier period, the images of its changes give
the property names, and the schemas before and after it give their types.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import Unreachable
from ..model import Commit, Kind
from ..retry import retry_while_none
from .changes import ChangeFeed, CommitChanges, Refusal, RefusalCause
from .history import ServerHistory
from .http import Client, Failed
from .replies import TypeRef, malformed_reply, parse_schema_reply, parse_tables
from .schema_parser import parse_schema
from .type_schema import PropertySchema, SchemaEvidence, TypeSchema, by_name

#: Release 0.10 serves the old schema until it is restarted, which normally happens soon after `cluster apply`.
RESTART_SECONDS = 300
_OBSERVE_RETRY_WAITS = (0, 0, 0)

_SchemaReply = tuple[str, dict[tuple[Kind, str], str]]


@dataclass(frozen=True)
class ServedSchema:
    """The server's schema, and a commit at which it held."""

    at: str
    schemas: Mapping[str, TypeSchema]


@dataclass(frozen=True)
class _Lookahead:
    """The refused commits up to the commit `at`. It can be reused for any history index in `valid_for`."""

    at: str
    valid_for: range
    refusals: list[tuple[int, Commit, Refusal]]


class SchemaHistory:
    def __init__(self, client: Client, history: ServerHistory) -> None:
        self._client, self._history = client, history
        self._last_reply: _SchemaReply | None = None
        self.served: ServedSchema | None = None
        self._refusals: dict[str, Refusal | None] = {}
        self._lookahead: _Lookahead | None = None
        self._seen: tuple[str, int, dict[TypeRef, frozenset[str]]] | None = None

    def observe(self) -> ServedSchema:
        """Reads the current schema, and finds a commit at which it holds."""
        served = retry_while_none(self._try_observe, _OBSERVE_RETRY_WAITS)
        if served is None:
            raise Unreachable(
                f"The schema that {self._client.root} serves does not match its tables. Try again; if the "
                "schema was changed while the server was running, restart the server."
            )
        self.served = served
        return served

    def _try_observe(self) -> ServedSchema | None:
        """The schema holds at the head only if it is the same before and after the head is read."""
        before = self._last_reply or self._read()
        head = self._history.head()
        self._last_reply = self._read()
        if self._last_reply == before and (schemas := _join(*before)) is not None:
            return ServedSchema(head.id, schemas)
        return None

    def since(self, commit: Commit) -> ServedSchema:
        """Returns the served schema, read at this commit or a later one."""
        served, history = self.served, self._history
        if served and history.has(served.at) and history.index_of(served.at) >= history.index_of(commit.id):
            return served
        return self.observe()

    def raise_if_restart_pending(self, commit: Commit) -> None:
        """Called for a schema change that the served schema lacks. Raises while a restart may still reveal it."""
        if time.time() - commit.created_at / 1e6 < RESTART_SECONDS:
            self.served = None
            raise Unreachable(
                f"Commit {commit.id} changes the schema, but {self._client.root} still serves the old one. "
                "Restart the server."
            )

    def schema(self, commit: Commit, type_id: str, old: TypeSchema | None) -> TypeSchema:
        """Returns the type's columns at this commit. `old` holds its columns at the commit before, if known."""
        served = self.since(commit)
        new = served.schemas.get(type_id)
        ahead = self._refusals_after(commit, served)
        if new and not ahead:
            return new
        seen = self._properties_in_images(commit, ahead[0][0].parent_id if ahead else served.at)
        return infer(old, new, seen, [refusal for _, refusal in ahead])

    def _read(self) -> _SchemaReply:
        return parse_schema_reply(self._client.get("schema")), parse_tables(self._history.get("snapshot"))

    def _refusals_after(self, commit: Commit, served: ServedSchema) -> list[tuple[Commit, Refusal]]:
        """Returns the refusals after this commit, up to the served schema or the first that is no schema change."""
        start, lookahead = self._history.index_of(commit.id), self._lookahead
        if not lookahead or lookahead.at != served.at or start not in lookahead.valid_for:
            lookahead = self._lookahead = self._look_ahead(
                start, self._history.between(commit.id, served.at), served
            )
        return [(later, refusal) for index, later, refusal in lookahead.refusals if index > start]

    def _look_ahead(self, start: int, commits: list[Commit], served: ServedSchema) -> _Lookahead:
        # The server checks for schema changes before it filters. No change matches this filter, so only
        # refusals come back.
        node = next((s.name for s in served.schemas.values() if s.kind is Kind.NODE), None)
        feed = ChangeFeed(
            self._client, self._history, {"kind": "edge", "type": node} if node else {}, keep=False
        )
        alone = sum(commit.id not in self._refusals for commit in commits) == 1
        refusals: list[tuple[int, Commit, Refusal]] = []
        for index, commit in enumerate(commits, start + 1):
            if commit.id not in self._refusals:
                block = feed.block(commit, alone)
                self._refusals[commit.id] = block if isinstance(block, Refusal) else None
            if refusal := self._refusals[commit.id]:
                refusals.append((index, commit, refusal))
                if refusal.cause is not RefusalCause.SCHEMA:
                    return _Lookahead(served.at, range(start, index), refusals)
        return _Lookahead(served.at, range(start, start + len(commits) + 1), refusals)

    def _properties_in_images(self, commit: Commit, last: str | None) -> Mapping[TypeRef, frozenset[str]]:
        """Returns the property names in each type's images, over the commits from `commit` to `last`."""
        start, end = self._history.index_of(commit.id), last or commit.id
        if not self._seen or self._seen[0] != end:
            self._seen = end, self._history.index_of(end) + 1, {}
        _, known_from, seen = self._seen
        if start < known_from:
            commits = [commit, *self._history.between(commit.id, end)][: known_from - start]
            feed = ChangeFeed(self._client, self._history, keep=False)
            for each in commits:
                with contextlib.suppress(Failed):  # The error is reported when that commit is published.
                    if each.parent_id and isinstance(
                        block := feed.block(each, len(commits) == 1), CommitChanges
                    ):
                        seen.update(block.touched)
            self._seen = end, start, seen
        return seen


def infer(
    old: TypeSchema | None,
    new: TypeSchema | None,
    seen: Mapping[TypeRef, frozenset[str]],
    ahead: Sequence[Refusal],
) -> TypeSchema:
    """Infers a type's columns at a commit between the schemas `old` and `new`, one of which may be unknown."""
    schema = old or new
    if schema is None:
        raise malformed_reply("a type is in none of its schemas")
    type_names = [schema.name, new.name, new.renamed_from] if new else [schema.name]
    known = _known_properties(old, new if _keeps_property_types(ahead, type_names) else None)
    names = _names_in_images(schema, type_names, seen)
    if names is not None and names <= known.keys():
        properties = by_name(known[name] for name in names)
        return replace(schema, properties=properties, evidence=SchemaEvidence.IMAGES)
    return replace(schema, evidence=SchemaEvidence.GUESS)


def _known_properties(old: TypeSchema | None, new: TypeSchema | None) -> dict[str, PropertySchema]:
    """By name, those whose types can be trusted. Where both schemas have one, the old one counts."""
    known = _by_present_and_former_name(new.properties) if new else {}
    if old and old.evidence is not SchemaEvidence.GUESS:
        known |= {p.name: p for p in old.properties}
    return known


def _names_in_images(
    schema: TypeSchema, type_names: Sequence[str | None], seen: Mapping[TypeRef, frozenset[str]]
) -> frozenset[str] | None:
    """The names of the type's properties, unless it has no images or they disagree."""

    def is_this_type(label: TypeRef) -> bool:
        if schema.public_id:
            return label.id == schema.public_id
        return label.kind is schema.kind and label.name in type_names

    found = {names for label, names in seen.items() if is_this_type(label)}
    return found.pop() if len(found) == 1 else None


def _keeps_property_types(ahead: Sequence[Refusal], type_names: Sequence[str | None]) -> bool:
    """A property takes another type only by being dropped and added again, in two refused commits."""
    if any(refusal.cause is not RefusalCause.SCHEMA for refusal in ahead):
        return False
    may_concern_type = [r for r in ahead if r.type_name in type_names or not r.type_name]
    return len(may_concern_type) < 2


def _by_present_and_former_name(properties: Sequence[PropertySchema]) -> dict[str, PropertySchema]:
    found = {p.name: p for p in properties}
    for p in properties:
        if p.renamed_from:
            found[p.renamed_from] = replace(p, name=p.renamed_from, id=p.renamed_from)
    return found


def _join(text: str, ids: Mapping[tuple[Kind, str], str]) -> dict[str, TypeSchema] | None:
    """Gives each declared type its table's id. Returns None if the schema and the list of tables disagree."""
    declared = parse_schema(text)
    if {(schema.kind, schema.name) for schema in declared} != ids.keys():
        return None
    schemas: dict[str, TypeSchema] = {}
    for schema in declared:
        src, dst = (ids.get((Kind.NODE, end)) for end in schema.ends or ("", ""))
        id = ids[schema.kind, schema.name]
        schemas[id] = replace(schema, id=id, ends=(src, dst) if src and dst else None)
    return schemas
