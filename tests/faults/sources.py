"""Graphs that are written while the connector runs, each with a model of what its topics should hold."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import Random

import lance
import pyarrow as pa

from tests.support.graphs import Player
from tests.support.writer import GraphWriter

VIEW = {"path": ["Knows"], "properties": ["Person.age", "Knows.weight"]}
PERSON, KNOWS = "node.Person", "edge.Knows"


@dataclass(frozen=True)
class Moment:
    """A commit's parent, and {topic: {id: row}} after it. Every view's rows are under "view"."""

    parent: str | None
    rows: dict


class LiveGraph:
    """Commits on a thread of its own. The seed and the calls fix what the commits hold."""

    def __init__(self, path, seed, after_commit=lambda: None):
        self.path, self._random, self._after_commit = path, Random(seed), after_commit
        self.graph = GraphWriter(
            path,
            {"Person": {"age": pa.int32(), "note": pa.string()}},
            {"Knows": ("Person", "Person", {"weight": pa.int32()})},
        )
        self.head = self.graph.head
        self.history = {self.head: Moment(None, {PERSON: {}, KNOWS: {}, "view": {}})}
        self._thread, self._pending, self._serial = ThreadPoolExecutor(1), [], 0
        self._change(150, 0, 0)

    @property
    def idle(self):
        """Raises what the writing thread raised."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        return not self._pending

    def write(self, size=None):
        """Starts a commit that touches about `size` people, or else a few, and returns at once."""
        self._later(self._write, size)

    def optimize(self):
        self._later(lambda: self._record(self.graph.optimize(index=False), self.history[self.head].rows))

    def finish(self):
        while self._pending:
            self._pending.pop(0).result()

    def go_back_to(self, commit):
        """After the files were put back as they were at that commit."""
        graph = self.graph
        graph.datasets = {name: lance.dataset(dataset.uri) for name, dataset in graph.datasets.items()}
        graph._manifest = lance.dataset(graph._manifest.uri)
        self.head = graph.head = commit

    def close(self):
        self._thread.shutdown(cancel_futures=True)

    def _later(self, job, *arguments):
        self._pending.append(self._thread.submit(job, *arguments))

    def _write(self, size):
        size = size or self._random.randint(1, 6)
        if self._random.random() < 0.5 and size < 10:
            self._change(0, size, 0)
        else:
            self._change(size // 4 + 1, size // 2 + 1, size // 4 + 1)

    def _change(self, inserts, updates, deletes):
        random, rows = self._random, self.history[self.head].rows
        people, knows = dict(rows[PERSON]), dict(rows[KNOWS])
        chosen = random.sample(sorted(people), updates + deletes)
        # From a small range, so that keys come back after they were deleted.
        new = random.sample([id for n in range(220) if (id := f"p{n:03}") not in people], inserts)
        gone = chosen[:deletes]
        upserts = [self._person(id) for id in (*chosen[deletes:], *new)]
        people = {id: row for id, row in people.items() if id not in gone} | {r["id"]: r for r in upserts}
        cut = [id for id, edge in knows.items() if edge["src"] in gone or edge["dst"] in gone]
        edges = [
            {"id": f"k{id}", "src": id, "dst": random.choice(sorted(people)), "weight": random.randrange(99)}
            for id in new
            if random.random() < 0.7
        ]
        knows = {id: row for id, row in knows.items() if id not in cut} | {r["id"]: r for r in edges}
        commit = self.graph.commit(
            upsert={name: some for name, some in (("Person", upserts), ("Knows", edges)) if some},
            delete={name: some for name, some in (("Person", gone), ("Knows", cut)) if some},
        )
        view = {
            id: {"id": id, "n0_id": e["src"], "n0_age": people[e["src"]]["age"], "e0_weight": e["weight"]}
            | {"n1_id": e["dst"], "n1_age": people[e["dst"]]["age"]}
            for id, e in knows.items()
        }
        self._record(commit, {PERSON: people, KNOWS: knows, "view": view})

    def _person(self, id):
        self._serial += 1
        return {"id": id, "age": self._random.randrange(4), "note": f"written {self._serial}"}

    def _record(self, commit, rows):
        self.history[commit] = Moment(self.head, rows)
        self._after_commit()
        self.head = commit


class PlayedGraph:
    """A recording, published again commit by commit. Its model is the engine's own answers."""

    idle = True

    def __init__(self, recording):
        self.path, self._player, self._lock = recording.graph, Player(recording.graph), threading.Lock()
        self._commits, self.history, rows = {}, {}, {}
        changes = recording.changes()
        for step in recording.steps():
            commit = step["cause"]
            rows = {topic: dict(some) for topic, some in rows.items()}
            for change in changes:
                if change["cause"] == commit:
                    _apply(
                        recording, change, rows.setdefault(f"{change['kind']}.{change['type']['name']}", {})
                    )
            self.history.setdefault(commit.get("parent_commit_id"), Moment(None, {}))
            self.history[commit["graph_commit_id"]] = Moment(commit.get("parent_commit_id"), rows)
            self._commits[step["commit"]["manifest_version"]] = commit["graph_commit_id"]
        self.head = None

    @property
    def ended(self):
        return not self._commits

    def write(self, size=None):
        if self._commits:
            version = min(self._commits)
            self._player.play(until=version)
            self.head = self._commits.pop(version)

    def finish(self):
        pass

    close = finish


def _apply(recording, change, rows):
    if after := change.get("after"):
        type, ends = change["type"]["name"], after.get("endpoints")
        row = {name: recording._zoned(type, name, value) for name, value in after["properties"].items()}
        rows[change["id"]] = {"id": change["id"], **row} | (
            {"src": ends["from"], "dst": ends["to"]} if ends else {}
        )
    else:
        del rows[change["id"]]
