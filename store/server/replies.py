"""Parses the server's replies, in the field names of release 0.10 and of later releases.

The parsers do no I/O, raise only `OmnifeedError`, and never quote a property's value.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from ..errors import Halt, Reason
from ..model import MAIN, Commit, Kind

T = TypeVar("T")
Json = dict[str, Any]

_KINDS = {"node": Kind.NODE, "edge": Kind.EDGE}
_SIDES = {"insert": (False, True), "update": (True, True), "delete": (True, False)}
_CHECKSUM_BYTES = 32

#: An entity: its id, its two ends (None for a node) and its properties as the server spells them.
Row = tuple[str, str | None, str | None, Json]


def malformed_reply(what: str) -> Halt:
    return Halt(
        Reason.CORRUPT,
        f"The server's reply is malformed: {what}. Check that the address is a graph of OmniGraph 0.10 or "
        "later, and that no proxy rewrites replies; the position has not moved.",
    )


@dataclass(frozen=True)
class ErrorReply:
    """An error reply. `commit` and `type_name` come with a refused diff, `resource` with a limit."""

    status: int
    message: str = ""
    code: str = ""
    commit: str = ""
    type_name: str = ""
    resource: str = ""
    limit: int = 0

    @property
    def is_missing(self) -> bool:
        """Whether the graph, branch or commit is gone. A branch whose deletion has only begun answers 409."""
        return self.status == 404 or self.code == "branch_deleted"


@dataclass(frozen=True)
class TypeRef:
    """A type as a change names it."""

    kind: Kind
    id: str
    name: str


@dataclass(frozen=True)
class Page:
    """Each commit's id and changes. With a `token`, the last commit goes on in the next page."""

    blocks: list[tuple[str, list[Any]]]
    token: str | None
    cursor: str | None


@dataclass(frozen=True)
class CommitPage:
    """Part of a branch's commits, by id, and the id of its head. With a `token`, older commits follow."""

    commits: dict[str, Commit]
    head: str
    token: str | None


@dataclass(frozen=True)
class BaselineEnd:
    """A baseline's last line."""

    commit: str
    cursor: str


def parse_problem(status: int, data: bytes) -> ErrorReply:
    """Parses an error reply. For one that is not the server's JSON, such as a proxy's, only the status is kept."""
    try:
        reply = _object(data)
        refusal = _optional(reply, dict, "change_diff_refusal") or {}
        gap = _optional(reply, dict, "change_feed_gap") or {}
        limit = _optional(reply, dict, "resource_limit") or {}
        return ErrorReply(
            status,
            _text_or_empty(reply, "error"),
            _text_or_empty(reply, "code"),
            _text_or_empty(refusal, "graph_commit_id") or _text_or_empty(gap, "first_unreadable_commit_id"),
            _text_or_empty(refusal, "type_name"),
            _text_or_empty(limit, "resource"),
            _optional(limit, int, "limit") or 0,
        )
    except Halt:
        return ErrorReply(status)


def _text_or_empty(parent: Any, name: str) -> str:
    return _optional(parent, str, name) or ""


def parse_commit(data: bytes) -> Commit:
    return _commit(_object(data))


def parse_commit_page(data: bytes) -> CommitPage:
    """A page of the list of commits. A server that does not page it sends them all, and names no head."""
    reply = _object(data)
    commits = {commit.id: commit for commit in map(_commit, _required(reply, list, "commits"))}
    head = _optional(reply, str, "head_commit_id")
    if not head:
        parents = {parent for c in commits.values() for parent in (c.parent_id, c.merged_parent_id)}
        heads = [commit for commit in commits.values() if commit.id not in parents]
        if not heads:
            raise malformed_reply("its commits do not lead back to a first one")
        head = max(heads, key=lambda c: (c.version, c.created_at, c.id)).id
    return CommitPage(commits, head, _optional(reply, str, "next_page_token"))


def parse_branches(data: bytes) -> list[str]:
    names = _required(_object(data), list, "branches")
    if not all(isinstance(name, str) for name in names):
        raise malformed_reply("a branch's name is not text")
    return names


def parse_schema_reply(data: bytes) -> str:
    return _required(_object(data), str, "schema_source")


def parse_tables(data: bytes) -> dict[tuple[Kind, str], str]:
    """Returns an id for each type: its table's path, which survives a rename and is new if a name is reused."""
    ids: dict[tuple[Kind, str], str] = {}
    for table in _required(_object(data), list, "tables", "datasets"):
        if key := _optional(table, str, "table_key"):
            kind, _, name = key.partition(":")
        else:
            kind, name = _required(table, str, "entity_kind"), _required(table, str, "type_name")
        ids[_kind(kind), name] = _optional(table, str, "table_path", "dataset_path") or f"{kind}:{name}"
    if len(set(ids.values())) != len(ids):
        raise malformed_reply("two types share a table")
    return ids


def parse_page(data: bytes) -> Page:
    """A page of the feed, or of one commit's changes."""
    reply = _object(data)
    alone = "cause" in reply
    blocks = [
        (
            _required(_required(block, dict, "cause"), str, "graph_commit_id"),
            _required(block, list, "changes"),
        )
        for block in ([reply] if alone else _required(reply, list, "blocks"))
    ]
    token, cursor = _optional(reply, str, "next_page_token"), _optional(reply, str, "cursor")
    if not (token or cursor or alone):
        raise malformed_reply("a page has neither a cursor nor a token")
    return Page(blocks, token, cursor)


def parse_change(change: Any) -> tuple[TypeRef, Row | None, Row | None]:
    """The type, the row before and the row after."""
    type, id = _required(change, dict, "type"), _required(change, str, "id")
    label = TypeRef(
        _kind(_required(change, str, "kind")), _required(type, str, "id"), _required(type, str, "name")
    )
    before, after = _optional(change, dict, "before"), _optional(change, dict, "after")
    if _SIDES.get(_required(change, str, "op")) != (before is not None, after is not None):
        raise malformed_reply("a change's images do not fit its operation")
    return label, _image(label.kind, id, before), _image(label.kind, id, after)


def parse_line(line: bytes) -> tuple[Kind, str, Row] | BaselineEnd:
    """A line of a baseline. Release 0.10 puts the id among the properties."""
    record = _object(line)
    if end := _optional(record, dict, "baseline"):
        return BaselineEnd(_required(end, str, "snapshot_commit_id"), _required(end, str, "resume_cursor"))
    data = _required(record, dict, "data")
    if "id" in record:
        id = _required(record, str, "id")
    else:
        id = _required(data, str, "id")
        del data["id"]
    if "edge" in record:
        row = id, _required(record, str, "from"), _required(record, str, "to"), data
        return Kind.EDGE, _required(record, str, "edge"), row
    return Kind.NODE, _required(record, str, "type"), (id, None, None, data)


def peek_cursor(cursor: str, field: str) -> str | None:
    """Returns a field of a cursor, or None. Cursors are officially opaque, so callers must work without it."""
    try:
        return _optional(_object(base64.urlsafe_b64decode(cursor + "==")[:-_CHECKSUM_BYTES]), str, field)
    except (ValueError, Halt):
        return None


def _image(kind: Kind, id: str, image: Json | None) -> Row | None:
    if image is None:
        return None
    properties = _required(image, dict, "properties")
    if kind is Kind.NODE:
        return id, None, None, properties
    ends = _required(image, dict, "endpoints")
    return id, _required(ends, str, "from"), _required(ends, str, "to"), properties


def _commit(commit: Any) -> Commit:
    return Commit(
        _required(commit, str, "graph_commit_id"),
        _required(commit, int, "manifest_version", "graph_manifest_version"),
        _required(commit, int, "created_at"),
        _optional(commit, str, "parent_commit_id"),
        _optional(commit, str, "merged_parent_commit_id"),
        _optional(commit, str, "manifest_branch", "graph_branch") or MAIN,
        _optional(commit, str, "actor_id"),
        bookmark={},
    )


def _kind(text: str) -> Kind:
    if text not in _KINDS:
        raise malformed_reply("a type is neither a node nor an edge")
    return _KINDS[text]


def _object(data: bytes) -> Json:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        raise malformed_reply("it is not JSON") from None
    if not isinstance(value, dict):
        raise malformed_reply("it is not a JSON object")
    return value


def _optional(parent: Any, expected: type[T], *names: str) -> T | None:
    """The field of the first of these names that has a value."""
    if type(parent) is not dict:
        raise malformed_reply(f"what should hold `{names[0]}` is not an object")
    for name in names:
        value = parent.get(name)
        if type(value) is expected:
            return value
        if value is not None:
            raise malformed_reply(f"`{name}` is of the wrong type")
    return None


def _required(parent: Any, expected: type[T], *names: str) -> T:
    value = _optional(parent, expected, *names)
    if value is None:
        raise malformed_reply(f"`{names[0]}` is missing")
    return value


def parse_graph_list(data: bytes) -> list[str]:
    """The graphs' ids, in order."""
    try:
        ids = [graph["graph_id"] for graph in orjson.loads(data)["graphs"]]
    except (ValueError, KeyError, TypeError):
        raise malformed_reply("it is no list of graphs") from None
    if not all(isinstance(id, str) for id in ids):
        raise malformed_reply("a graph's id is not text")
    return sorted(ids)
