"""Documents by brute force, from plain dicts. It uses none of omnifeed's code.

A *state* has each type's rows by id. A `Field` has an include's settings, and the same thing in Python.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import pyarrow as pa

from tests.support.writer import GraphWriter

ENDS = {"WorksAt": ("Person", "Company"), "Knows": ("Person", "Person")}


@dataclass(frozen=True)
class Field:
    settings: dict
    passes: Callable[[dict, dict], bool] = lambda node, edge: True

    def value(self, root, state, shown):
        path = self.settings["path"]
        walks = [(edges, node) for edges, node in _walks(root, path, state) if self.passes(node, edges[-1])]
        walks.sort(key=lambda walk: [row["id"].encode() for row in (walk[1], *walk[0])])
        for term in reversed(self.settings.get("order_by", ())):
            name = term.removesuffix(" desc")
            known = [walk for walk in walks if _read(walk, name) is not None]
            known.sort(key=lambda walk, name=name: _read(walk, name), reverse=name != term)
            walks = known + [walk for walk in walks if _read(walk, name) is None]
        walks = walks[: self.settings.get("limit")]
        if aggregate := self.settings.get("aggregate"):
            return _aggregated(aggregate, walks)
        edge_type, node_type = _step(path[-1])[:2]
        return [shown(node_type, node) | {"edge": shown(edge_type, edges[-1])} for edges, node in walks]


def _step(step):
    """The edge type, the node type that it leads to, and the near and the far column."""
    name = step.removeprefix("~")
    return (name, ENDS[name][1], "src", "dst") if name == step else (name, ENDS[name][0], "dst", "src")


def _walks(root, path, state):
    walks = [((), root)]
    for edge_type, node_type, near, far in map(_step, path):
        nodes = state[node_type]
        walks = [
            ((*edges, edge), nodes[edge[far]])
            for edges, node in walks
            for edge in state[edge_type].values()
            if edge[near] == node["id"] and edge[far] in nodes
        ]
    return walks


def _read(walk, name):
    edges, node = walk
    return edges[-1][name.removeprefix("edge.")] if name.startswith("edge.") else node[name]


def _aggregated(aggregate, walks):
    if aggregate == "count":
        return len(walks)
    function, _, name = aggregate.removesuffix(")").partition("(")
    values = [value for walk in walks if (value := _read(walk, name)) is not None]
    if not values:
        return None
    if function in ("min", "max"):
        return min(values) if function == "min" else max(values)
    total = sum(map(Fraction, values))
    return type(values[0])(total) if function == "sum" else float(total / len(values))


@dataclass(frozen=True)
class Definition:
    root: str
    fields: dict[str, Field]
    properties: tuple[str, ...]

    @property
    def settings(self):
        include = {name: field.settings for name, field in self.fields.items()}
        return {"root": self.root, "properties": list(self.properties), "include": include}

    def documents(self, state):
        def shown(type, row):
            return {name: row[name] for name in row if name == "id" or f"{type}.{name}" in self.properties}

        return {
            id: shown(self.root, root)
            | {name: f.value(root, state, shown) for name, f in self.fields.items()}
            for id, root in state[self.root].items()
        }


def _is_adult(node, edge):
    return node["age"] is not None and node["age"] >= 18


COMPANY = Definition(
    "Company",
    {
        "people": Field({"path": ["~WorksAt"]}),
        "adults": Field(
            {"path": ["~WorksAt"], "where": "age >= 18", "order_by": ["name"], "limit": 2}, _is_adult
        ),
        "headcount": Field({"path": ["~WorksAt"], "aggregate": "count"}),
        "years": Field({"path": ["~WorksAt"], "aggregate": "sum(age)"}),
        "contacts": Field({"path": ["~WorksAt", "Knows"], "order_by": ["age desc"], "limit": 3}),
    },
    ("Company.name", "Person.name", "WorksAt.role"),
)
PERSON = Definition(
    "Person",
    {
        "friends": Field({"path": ["Knows"], "order_by": ["name desc", "age"]}),
        "colleagues": Field(
            {"path": ["WorksAt", "~WorksAt"], "where": "edge.role IS NOT NULL", "aggregate": "count"},
            lambda node, edge: edge["role"] is not None,
        ),
        "far": Field({"path": ["~Knows", "Knows", "WorksAt"], "order_by": ["edge.role"], "limit": 4}),
        "mean": Field({"path": ["~Knows"], "aggregate": "avg(age)"}),
        "least": Field({"path": ["Knows", "Knows"], "aggregate": "min(name)"}),
        "most": Field({"path": ["Knows"], "aggregate": "max(age)", "order_by": ["name"], "limit": 2}),
    },
    ("Person.name", "Company.name", "WorksAt.role"),
)
#: It reads `Knows.weight`, which only `RandomGraph` has.
WEIGHED = Definition(
    "Person",
    {
        "total": Field({"path": ["Knows"], "aggregate": "sum(edge.weight)"}),
        "mean": Field({"path": ["Knows", "~Knows"], "aggregate": "avg(edge.weight)"}),
    },
    ("Person.age",),
)


class RandomGraph:
    """Few nodes and many edges: self-loops, parallel and dangling edges, nulls, awkward ids and cascading deletes.

    `states` has the state after each commit, by its id, from the writes alone.
    """

    def __init__(self, path, seed):
        self._rng, text = random.Random(seed), pa.string()
        self.writer = GraphWriter(
            path,
            {"Person": {"name": text, "age": pa.int64()}, "Company": {"name": text}},
            {
                "WorksAt": ("Person", "Company", {"role": text}),
                "Knows": ("Person", "Person", {"weight": pa.float64()}),
            },
        )
        self._ids = {"Person": ["a", "b'", 'c"\\', "é\n", ""], "Company": ["a", "x", "y z"]}
        self._ids |= {"WorksAt": [f"w{n}" for n in range(7)], "Knows": [f"k{n}" for n in range(9)]}
        self.path, self.state = path, {type: {} for type in self._ids}
        self.states = {self.writer.head: self.state}

    def play(self, commits):
        for _ in range(commits):
            number, rng = len(self.states), self._rng
            types = list(self._ids) if number % 3 == 1 else rng.sample(list(self._ids), rng.randint(1, 2))
            rows = {type: [self._row(type, id) for id in self._some_ids(type)] for type in types}
            self.commit(rows, self._deletes(cascading=number % 2 == 0))
            if number == 6:
                self.states[self.writer.optimize()] = self.state
        return self

    def commit(self, upsert=None, delete=None):
        self.state = {type: dict(rows) for type, rows in self.state.items()}
        for type, rows in (upsert or {}).items():
            self.state[type] |= {row["id"]: row for row in rows}
        for type, ids in (delete or {}).items():
            self.state[type] = {id: row for id, row in self.state[type].items() if id not in ids}
        self.states[self.writer.commit(upsert=upsert, delete=delete)] = self.state

    def _some_ids(self, type):
        return self._rng.sample(self._ids[type], len(self._ids[type]) * 2 // 3)

    def _deletes(self, cascading):
        type = self._rng.choice(list(self._ids))
        id = self._rng.choice(self._ids[type])
        deletes = {type: [id]}
        for edge, ends in ENDS.items() if cascading else ():
            columns = [column for column, end in zip(("src", "dst"), ends, strict=True) if end == type]
            if ids := [row["id"] for row in self.state[edge].values() if id in map(row.get, columns)]:
                deletes[edge] = ids
        return deletes

    def _row(self, type, id):
        choose, word = self._rng.choice, self._rng.choice(["p", "q", "r", None])
        properties = {
            "Person": {"name": word, "age": choose([7, 18, 40, None])},
            "Company": {"name": word},
            "WorksAt": {"role": word},
            "Knows": {"weight": choose([0.1, 0.2, 1e16, -1e16, 5e-324, None])},
        }[type]
        ends = zip(("src", "dst"), ENDS.get(type, ()), strict=False)
        return {"id": id, **properties, **{column: choose(self._ids[end]) for column, end in ends}}


def check_events(events, states, documents_of):
    """Each commit of `states` after the first event's must have exactly one event for each document that it changed.

    `events` are a view's Debezium records in order, which start with a snapshot or from nothing. Returns the last documents.
    """
    by_commit, commits = {}, list(states)
    for event in events:
        by_commit.setdefault((event["source"]["commit_id"], event["op"] == "r"), []).append(event)
    start = next((commit for commit, is_snapshot in by_commit if is_snapshot), commits[0])
    held = documents_of(states[start])
    snapshot = by_commit.pop((start, True), [])
    assert [event["after"] for event in snapshot] == [held[id] for id in sorted(held, key=str.encode)]
    for commit in commits[commits.index(start) + 1 :]:
        now = documents_of(states[commit])
        changes = [(held.get(id), now.get(id)) for id in sorted({*held, *now}, key=str.encode)]
        found = [(event["before"], event["after"]) for event in by_commit.pop((commit, False), [])]
        assert found == [(before, after) for before, after in changes if before != after], f"commit {commit}"
        held = now
    assert not by_commit
    return held
