"""Histories for the stand-in server: a recording's, the recorded exchanges', or one that a test writes."""

import copy
import hashlib
import json
import re
from dataclasses import dataclass, field

from omnifeed.store import open_source
from omnifeed.store.model import Role
from tests.support.graphs import CHECKOUT, lines

EXCHANGES = lines((CHECKOUT / "tests/graphs/server-exchanges.jsonl").read_text())


@dataclass
class Step:
    """One commit, in the spelling of release 0.10.

    `tables` maps `node:Person` to its path, and `scalars` (type, property) to `Date`, `DateTime` or `F32`.
    `rows` is the export, where replaying the changes would not give it. `refused` is the type that a 409
    names; `gone` gives a 410, and `fails` a 500.
    """

    commit: dict
    schema: str
    tables: dict
    scalars: dict
    changes: list = field(default_factory=list)
    rows: list | None = None
    refused: str | None = None
    gone: bool = False
    fails: bool = False

    @property
    def id(self):
        return self.commit["graph_commit_id"]


def export_of(steps):
    """The lines of a baseline after these steps."""
    start = max((n for n, step in enumerate(steps) if step.rows is not None), default=0)
    rows = {_key(row): row for row in steps[start].rows or ()}
    for change in (change for step in steps[start + 1 :] for change in step.changes):
        key = change["kind"], change["type"]["name"], change["id"]
        rows.pop(key, None)
        if image := change.get("after"):
            head = {"edge": key[1], **image["endpoints"]} if key[0] == "edge" else {"type": key[1]}
            rows[key] = head | {"data": {"id": key[2], **dict(sorted(image["properties"].items()))}}
    return [rows[key] for key in sorted(rows)]


def _key(row):
    return "edge" if "edge" in row else "node", row.get("edge") or row["type"], row["data"]["id"]


def _commit(id, version, parent, created_at):
    return {
        "graph_commit_id": id,
        "manifest_branch": None,
        "manifest_version": version,
        "parent_commit_id": parent,
        "merged_parent_commit_id": None,
        "actor_id": None,
        "created_at": created_at,
    }


def _path(kind, id):
    return f"{kind}s/{hashlib.sha256(id.encode()).hexdigest()[:16]}"


def recorded(recording, branch="main", graph="graph.omni", answers=None):
    """A branch of a `Recording`, with the engine's own answers. `answers` names another list of them."""
    files = open_source(recording.folder / graph, branch=branch)
    genesis = files.commits()[0]
    text = (recording.folder / graph / "_schema.pg").read_text()
    first = _commit(genesis.id, genesis.version, None, genesis.created_at)
    answers_ = [{"commit": first}, *recording.steps(answers or branch)]
    steps, before = [], None
    for answer, commit in zip(answers_, files.commits(), strict=True):
        snapshot = files.snapshot(commit)
        tables = {f"{p.type.kind}:{p.type.name}": _path(p.type.kind, id) for id, p in snapshot.pins.items()}
        step = Step(answer["commit"], text, tables, recording._types, answer.get("changes", []))
        if recording.folder.name == "schema":
            # Only the last schema's text was recorded.
            step.schema, before = _schema_text(snapshot, before or snapshot), snapshot
        if (export := recording.folder / "exports" / f"{commit.id}.jsonl").exists():
            step.rows = lines(export.read_text())
        if named := re.search(r"at type '(\w+)'", answer.get("refused", "")):
            step.refused = named[1]
        step.gone = "gap" in answer.get("refused", "")
        steps.append(step)
    if any(step.gone for step in steps):
        steps[-1].rows = lines((recording.folder / "exports" / f"{branch}.jsonl").read_text())
    return steps


def _schema_text(snapshot, before):
    spelled = {"string": "String", "int32": "I32", "double": "F64", "date32[day]": "Date"}
    text = ""
    for id, pin in snapshot.pins.items():
        old = before.pins.get(id, pin)
        was = {column.id: column.name for column in old.open().columns}
        text += f"{pin.type.kind} {pin.type.name}"
        if pin.type.ends:
            text += ": " + " -> ".join(snapshot.pins[end].type.name for end in pin.type.ends)
        text += f' @rename_from("{old.type.name}") {{' if old.type.name != pin.type.name else " {"
        for c in pin.open().columns:
            if c.role in (Role.PROPERTY, Role.KEY_PROPERTY):
                text += f" {c.name}: {spelled[str(c.type)]}{'?' * c.nullable}"
                text += " @key" * (c.role is Role.KEY_PROPERTY)
                text += f' @rename_from("{was[c.id]}")' if was.get(c.id, c.name) != c.name else ""
        text += " }\n"
    return text


def exchanged():
    """The graph that the recorded exchanges were had with."""
    replies = {exchange["what"]: exchange["response"] for exchange in EXCHANGES}
    changes = {}
    for exchange in EXCHANGES:
        if (
            exchange["what"] in ("first page, ends inside a commit", "next page")
            or "schema" in exchange["what"]
        ):
            for block in exchange["response"].get("blocks", ()):
                changes.setdefault(block["cause"]["graph_commit_id"], []).extend(block["changes"])
    refusal = replies["at the schema change"]["change_diff_refusal"]
    tables = {table["table_key"]: table["table_path"] for table in replies["snapshot"]["tables"]}
    steps, text = [], replies["schema"]["schema_source"]
    for commit in reversed(replies["commits after the schema change"]["commits"]):
        step = Step(commit, text, tables, {("Knows", "since"): "Date"})
        step.changes = changes.get(step.id, [])
        if step.id == refusal["graph_commit_id"]:
            step.refused = refusal["type_name"]
            step.schema = text = text.replace("  city: String?\n", "  city: String?\n  email: String?\n")
            rows = export_of(steps)
            step.rows = [
                r | {"data": r["data"] | {"email": None}} if r.get("type") == "Person" else r for r in rows
            ]
        steps.append(step)
    return steps


@dataclass
class _Type:
    id: str
    properties: dict
    rows: dict = field(default_factory=dict)


class Script:
    """A graph of node types that a test writes to. `steps` grows by a commit with each call.

    A type is given as {property: its type in the schema language}; every property is nullable.
    """

    def __init__(self, name="g", **types):
        self._name, self._made = name, 0
        self.types = {name: self._new(properties) for name, properties in types.items()}
        self.steps = []
        self._renames = {}
        self._commit()

    def write(self, **rows):
        """Person={"ada": {"age": 3}, "bo": None} upserts ada and deletes bo."""
        changes = []
        for name in sorted(rows, key=lambda name: self.types[name].id):
            type = self.types[name]
            for id, values in sorted(rows[name].items()):
                before = type.rows.pop(id, None)
                if values is not None:
                    type.rows[id] = dict.fromkeys(type.properties) | values
                images = {"before": before, "after": type.rows.get(id)}
                if images["before"] != images["after"]:
                    op = "insert" if before is None else "delete" if values is None else "update"
                    change = {"kind": "node", "type": {"id": type.id, "name": name}, "id": id, "op": op}
                    changes.append(
                        change | {s: {"properties": dict(v)} for s, v in images.items() if v is not None}
                    )
        return self._commit(changes)

    def alter(self, add=(), drop=(), rename=()):
        """Lists of (type, property, its type), (type, property) and (type, old name, new name)."""
        self._renames = {(name, new): old for name, old, new in rename}
        for name, old, new in rename:
            for values in (self.types[name].properties, *self.types[name].rows.values()):
                values[new] = values.pop(old)
        for name, property in drop:
            for values in (self.types[name].properties, *self.types[name].rows.values()):
                del values[property]
        for name, property, scalar in add:
            self.types[name].properties[property] = scalar
            for values in self.types[name].rows.values():
                values[property] = None
        return self._commit(refused=min(name for name, *_ in (*add, *drop, *rename)))

    def add_type(self, name, properties):
        self._renames = {}
        self.types[name] = self._new(properties)
        return self._commit()

    def rename_type(self, old, new):
        self._renames = {(new, None): old}
        self.types[new] = self.types.pop(old)
        return self._commit()

    def drop_type(self, name):
        self._renames = {}
        return self._commit(refused=name if self.types.pop(name).rows else None)

    def cleanup(self):
        """Leaves the head's data only."""
        for step in self.steps:
            step.gone = True

    def state(self):
        return {name: {id: {"id": id, **row} for id, row in t.rows.items()} for name, t in self.types.items()}

    def _new(self, properties):
        self._made += 1
        return _Type(hashlib.sha256(f"{self._name}{self._made}".encode()).hexdigest()[:43], dict(properties))

    def _commit(self, changes=(), refused=None):
        number = len(self.steps) + 1
        parent = self.steps[-1].id if self.steps else None
        step = Step(
            _commit(f"{self._name.upper()}{number:05}", number, parent, 1_700_000_000_000_000 + number),
            "\n".join(self._declare(name) for name in self.types),
            {f"node:{name}": _path("node", type.id) for name, type in self.types.items()},
            {(name, p): scalar for name, t in self.types.items() for p, scalar in t.properties.items()},
            list(changes),
            refused=refused,
        )
        if not changes:
            rows = [
                {"type": name, "data": row} for name, rows in self.state().items() for row in rows.values()
            ]
            step.rows = copy.deepcopy(rows)
        self.steps.append(step)
        return step

    def _declare(self, name):
        def formerly(property):
            old = self._renames.get((name, property))
            return f" @rename_from({json.dumps(old)})" if old else ""

        body = " ".join(f"{p}: {scalar}?{formerly(p)}" for p, scalar in self.types[name].properties.items())
        return f"node {name}{formerly(None)} {{ {body} }}"
