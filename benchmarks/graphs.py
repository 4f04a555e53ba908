"""The graphs that are measured. Each is written once into the cache folder, and only read from then on."""

import fcntl
import json
import os
import shutil
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from benchmarks import people
from benchmarks.authors import GRAPH, Generator, best_author
from tests.support.writer import GraphWriter

TABLE = "people.lance"
ONE_ROW = ("insert", "update", "delete")
MERGE_ROWS = 8_000  # The engine takes at most 8,192 rows in one keyed load.


def cache_folder():
    folder = Path(os.environ.get("BENCH_DIR") or Path(tempfile.gettempdir(), "omnifeed-bench")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class Graph:
    """`steps` has, for each write in turn, its label and the version of the manifest after it."""

    folder: Path
    steps: list[tuple[str, int]]

    @property
    def path(self):
        return self.folder / GRAPH

    def warm(self):
        """Brings its files into the page cache, which would otherwise favour a small graph or a later side."""
        for path in self.path.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    while file.read(1 << 20):
                        pass

    def index(self, label):
        return [name for name, _ in self.steps].index(label)


class Table(Graph):
    """A plain table, whose `steps` have its own versions."""

    @property
    def path(self):
        return self.folder / TABLE


def _cached(name, write):
    """`write(folder)` yields the steps. A folder without steps.json was interrupted, and is made again."""
    folder = cache_folder() / name
    done = folder / "steps.json"
    with open(cache_folder() / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"Writing {folder} ...", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            done.write_text(json.dumps(list(write(folder))))
    return Graph(folder, [tuple(step) for step in json.loads(done.read_text())])


def _authored(name, author, writes, *options):
    """`writes` are tuples of a label, a method of the author and its arguments."""

    def write(folder):
        with author(folder, *options) as writer:
            for label, method, *arguments in writes:
                getattr(writer, method)(*arguments)
                yield label, writer.version()

    return _cached(f"{author.name}-{name}", write)


def probes(rows, rounds, optimizes):
    """The one-row commits and optimizes that are timed, after a round that only warms up.

    They touch the upper half of a table of `rows`, which nothing else here does.
    """
    chosen = iter((rows // 2 + np.random.default_rng(0).permutation(rows // 2)[:1000]).tolist())
    for round in range(rounds + 1):
        for kind in ONE_ROW:
            yield kind if round else "warm-up", kind, 2 * rows + round if kind == "insert" else next(chosen)
    for _ in range(optimizes):
        yield "before an optimize", "update", next(chosen)
        yield "optimize", "optimize"


def _loaded(rows):
    return [("load", "load", rows), ("loaded", "optimize")]


def _history(rows, commits, every, offset=0):
    """Inserts and updates by turns, with an optimize whenever the count plus `offset` divides by `every`."""
    for number in range(1, commits + 1):
        yield ("history", "insert", rows + number) if number % 2 else ("history", "update", number // 2 - 1)
        if (number + offset) % every == 0:
            yield "maintenance", "optimize"


def sized(rows, rounds, optimizes):
    writes = [*_loaded(rows), *probes(rows, rounds, optimizes)]
    return _authored(f"sized-{rows}-{rounds}-{optimizes}", Generator, writes)


def aged(sizes, commits):
    """Every history ends as many commits after an optimize as the shortest has in all."""
    rows, every, since = sizes.history_rows, sizes.optimize_every, sizes.history_commits[0]
    rounds, optimizes = sizes.rounds, sizes.optimizes
    history = _history(rows, commits, every, (since - commits) % every)
    writes = [*_loaded(rows), *history, *probes(rows, rounds, optimizes)]
    return _authored(f"aged-{rows}-{commits}-{every}-{since}-{rounds}-{optimizes}", Generator, writes)


def backlog(rows, commits, every):
    writes = [*_loaded(rows), *_history(rows, commits, every)]
    return _authored(f"backlog-{rows}-{commits}-{every}", best_author(), writes)


def plain_backlog(rows, commits, every):
    """The same commits in a plain table. It has stable row ids, without which `delta()` does not work."""

    def write(folder):
        table = lance.write_dataset(people.rows(range(rows)), folder / TABLE, enable_stable_row_ids=True)
        yield "loaded", table.version
        for label, method, *numbers in _history(rows, commits, every):
            if method == "insert":
                table.insert(people.rows(numbers))
            elif method == "update":
                table.update({"age": "7"}, f"id = '{people.key(*numbers)}'")
            else:
                table.optimize.compact_files()
            yield label, table.version

    return Table(*astuple(_cached(f"plain-backlog-{rows}-{commits}-{every}", write)))


def bulk(rows):
    """Inserts, then an update of every row, in commits as large as the engine's keyed loads.

    There is no optimize between them: after one, the engine's feed fails on these updates with a resource limit.
    """
    count = -(-rows // MERGE_ROWS)
    inserts = [("load", "merge", part, 0) for part in np.array_split(np.arange(rows), count)]
    updates = [
        ("merge", "merge", part) for part in np.array_split(np.random.default_rng(0).permutation(rows), count)
    ]
    return _authored(f"unindexed-{rows}", best_author(), [*inserts, *updates])


def churned(rows):
    """A load, an overwrite that changes every row, and a delete of them all."""
    writes = [("load", "load", rows), ("overwrite", "load", rows, 1), ("delete", "delete_where", "true")]
    return _authored(f"churned-{rows}", Generator, writes)


def heavy(rows, extra):
    return _authored(f"{extra}-{rows}", Generator, [("load", "load", rows)], extra)


def wide(rows, changed):
    numbers = np.random.default_rng(0).permutation(rows)[:changed]
    writes = [("load", "load", rows), ("merge", "merge", numbers)]
    return _authored(f"wide-{rows}-{changed}", Generator, writes, "embedding")


def _employers(folder, persons, companies, sources, targets):
    """An indexed graph, in which each person in `sources` works at that company in `targets`."""
    named = {"name": pa.string()}
    graph = GraphWriter(
        folder / GRAPH,
        {"Person": named, "Company": named},
        {"WorksAt": ("Person", "Company", {"role": pa.string()})},
    )
    jobs = people.rows(range(len(sources)))
    tables = {
        "Person": people.rows(range(persons)),
        "Company": people.rows(range(companies)),
        "WorksAt": pa.table(
            {"id": jobs["id"], "src": people.keys(sources), "dst": people.keys(targets), "role": jobs["name"]}
        ),
    }
    schemas = {name: dataset.schema for name, dataset in graph.datasets.items()}
    graph.commit(append={n: t.select(schemas[n].names).cast(schemas[n]) for n, t in tables.items()})
    graph.optimize()
    return graph


def employment(persons, companies, edges):
    def write(folder):
        random = np.random.default_rng(0)
        sources, targets = random.integers(persons, size=edges), random.integers(companies, size=edges)
        yield "loaded", _employers(folder, persons, companies, sources, targets)._manifest.version

    return _cached(f"generator-employment-{persons}-{companies}-{edges}", write)


def staffed(rows, commits, staff=10):
    """About so many rows in all, with one job for each person. Each commit gives one a name that sorts first."""

    def write(folder):
        companies, random = rows // (2 * staff + 1), np.random.default_rng(0)
        persons = companies * staff
        graph = _employers(
            folder, persons, companies, np.arange(persons), random.permutation(persons) // staff
        )
        yield "loaded", graph._manifest.version
        for number in random.choice(persons, commits, replace=False):
            graph.commit(upsert={"Person": [{"id": people.key(number), "name": "A new name"}]})
            yield "rename", graph._manifest.version

    return _cached(f"generator-staffed-{rows}-{commits}-{staff}", write)


class Playback:
    """A view of a cached graph in `folder`, whose commits appear one at a time as they did when written.

    A commit is visible once its manifest is, so only the manifests are held back.
    """

    def __init__(self, graph, folder, through):
        self.path = folder / "crm.omni"
        self._steps, self._at, self._shown = graph.steps, -1, 0
        self._versions = self.path / "__manifest/_versions"
        self._versions.mkdir(parents=True)
        for entry in (*graph.path.iterdir(), *(graph.path / "__manifest").iterdir()):
            if not (link := self.path / entry.relative_to(graph.path)).exists():
                link.symlink_to(entry)
        self._manifests = sorted((graph.path / "__manifest/_versions").glob("*.manifest"), reverse=True)
        while self._at < through:
            self.advance()

    @property
    def remaining(self):
        return len(self._steps) - 1 - self._at

    @property
    def upcoming(self):
        return self._steps[self._at + 1][0]

    def advance(self):
        """Publishes the next step, and returns its label."""
        self._at += 1
        label, version = self._steps[self._at]
        for manifest in self._manifests[self._shown : version]:
            os.link(manifest, self._versions / manifest.name)
        self._shown = version
        return label
