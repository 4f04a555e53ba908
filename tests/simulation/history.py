"""Seeded histories of a graph or a folder of real Lance tables, which can be played to a connector again and again.

Writing a history costs more than publishing it, so it is written once. Each *act* is a copy of the folder after some
commits. Lance names its files at random and stamps its own time, so a seed fixes the rows and not the bytes.
"""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import lance
import pyarrow as pa

from omnifeed.connector.state.phases import Trigger
from tests.faults.sources import LiveGraph
from tests.support.documents import RandomGraph
from tests.support.tables import merge, write

WRITES = ("insert", "upsert", "update", "delete", "compact")
SECRET = "secret-"
LONG = "x" * 6000
_PEOPLE = 6
_SCHEMA = pa.schema({"id": pa.int64(), "tag": pa.string(), "n": pa.int64(), "secret": pa.string()})


class Table:
    """Each public method is an operation. `versions` has the rows of each version as pylance read them."""

    def __init__(self, path: Path, rng: random.Random) -> None:
        self._path, self._rng = path, rng
        self._ids, self._numbers = count(), count()
        self.versions: dict[int, list[dict]] = {}
        write(path, self._rows([next(self._ids) for _ in range(6)], _SCHEMA), max_rows_per_file=4)
        self._note_versions()

    def play(self, operation: str) -> None:
        if len(self.versions[max(self.versions)]) < 4:
            self.insert()
        getattr(self, operation)()
        self._note_versions()

    def insert(self):
        write(self._path, self._rows([next(self._ids) for _ in range(self._rng.randint(3, 5))]))

    def upsert(self):
        merge(self._path, self._rows([*self._some_ids(), next(self._ids)]))

    def update(self):
        self._dataset.update({"tag": f"'{self._rng.choice('abc')}'"}, self._some())

    def delete(self):
        self._dataset.delete(self._some())

    def compact(self):
        self._dataset.optimize.compact_files(num_threads=1)

    def repeat_rows(self):
        write(self._path, self._dataset.to_table(filter=self._some()))

    def insert_null_key(self):
        write(self._path, self._rows([None]))

    def oversize(self):
        merge(self._path, self._rows(self._some_ids(), secret=LONG))

    def clean_up(self):
        """Removes versions that no connector has seen, and the one that it stands at."""
        for operation in ("upsert", "delete"):
            self.play(operation)
        self._keep(1)

    def write_and_clean_up(self):
        """Leaves only the version that follows the connector's."""
        self.play("upsert")
        self._keep(1)

    def clean_up_the_oldest(self):
        """Leaves a commit after the first version that survives."""
        for _ in range(3):
            self.play("upsert")
        self._keep(2)

    def clean_up_past_a_tag(self):
        version = self._dataset.version
        self._dataset.tags.create(f"v{version}", version)
        self.clean_up_the_oldest()

    def _keep(self, versions):
        self._dataset.cleanup_old_versions(
            timedelta(0), retain_versions=versions, delete_unverified=True, error_if_tagged_old_versions=False
        )

    def add_null_column(self):
        self._dataset.add_columns(pa.field(f"c{next(self._numbers)}", pa.int64()))

    def add_computed_column(self):
        self._dataset.add_columns({f"c{next(self._numbers)}": "n + 1"})

    def rename_column(self):
        """The new name starts with the old one, by which `oracle.canonical` knows the column."""
        name = self._added_column()
        self._dataset.alter_columns({"path": name, "name": f"{name}_renamed"})

    def drop_column(self):
        name = self._added_column()
        self._dataset.drop_columns([name])

    @property
    def _dataset(self):
        return lance.dataset(self._path)

    def _note_versions(self):
        dataset = self._dataset
        for version in range(len(self.versions) + 1, dataset.version + 1):
            self.versions[version] = dataset.checkout_version(version).to_table().to_pylist()

    def _added_column(self):
        if self._dataset.schema.names == _SCHEMA.names:
            self.add_computed_column()
        return self._rng.choice(self._dataset.schema.names[len(_SCHEMA) :])

    def _rows(self, ids, schema=None, **fixed):
        """`n` is new in each row, so no write repeats an earlier row by chance."""
        schema, rows = schema or self._dataset.schema, []
        for id in ids:
            n = next(self._numbers)
            row = {"id": id, "tag": self._rng.choice("abc"), "secret": f"{SECRET}{n}", **fixed}
            rows.append(dict.fromkeys(schema.names, n) | row)
        return pa.Table.from_pylist(rows, schema)

    def _some_ids(self):
        ids = sorted({row["id"] for row in self.versions[max(self.versions)]} - {None})
        return self._rng.sample(ids, min(len(ids), self._rng.randint(1, 3)))

    def _some(self):
        return f"id IN ({', '.join(map(str, self._some_ids()))})"


class Ask(NamedTuple):
    """In place of an operation: a request to the connector, about a table or a type."""

    trigger: Trigger
    name: str
    where: str | None = None


@dataclass
class History:
    """The first act has the rows to snapshot. Any kind of source fits, as long as it is a folder."""

    root: Path
    versions: dict  # What the source held at each commit, for the checks.
    requests: list[list[Ask]] = field(default_factory=list)  # By act. They follow its commits.
    troubled: set[int] = field(default_factory=set)  # The acts in which a part of the source must be held.

    @property
    def folder(self) -> Path:
        return self.root / "db"

    def __len__(self) -> int:
        return len(self.requests)

    def end_act(self, written: Path, requests: Sequence[Ask] = ()) -> None:
        shutil.copytree(written, self.root / f"act-{len(self)}")
        self.requests.append(list(requests))

    @contextmanager
    def act(self, number: int) -> Iterator[None]:
        """Meanwhile, `folder` holds the source as it was at the end of that act."""
        stored = self.root / f"act-{number}"
        stored.rename(self.folder)
        try:
            yield
        finally:
            self.folder.rename(stored)


def table_history(root: Path, seed: int, operations: Sequence[str | Ask], names="ab", acts=3) -> History:
    """Each act but the first deals every operation once, in a seeded order. `versions` is by table."""
    rng, written = random.Random(seed), root / "written"
    tables = {name: Table(written / f"{name}.lance", rng) for name in names}
    history = History(root, {name: table.versions for name, table in tables.items()})
    history.end_act(written)
    writes = [each for each in operations if not isinstance(each, Ask)]
    for _ in range(1, acts):
        for operation in rng.sample(writes, len(writes)):
            tables[rng.choice(names)].play(operation)
        history.end_act(written, [each for each in operations if isinstance(each, Ask)])
    return history


class _SmallGraph(LiveGraph):
    def _change(self, inserts, updates, deletes):
        super()._change(min(inserts, _PEOPLE), updates, deletes)


def graph_history(root: Path, seed: int, requests: Sequence[Ask] = (), commits=3, acts=3) -> History:
    """`versions` has the `Moment` of each commit, with the head last."""
    with closing(_SmallGraph(root / "written", seed)) as graph:
        history = History(root, graph.history)
        history.end_act(graph.path)
        for _ in range(1, acts):
            for _ in range(commits):
                graph.write()
            graph.finish()
            history.end_act(graph.path, requests)
    return history


def linked_history(root: Path, seed: int, acts=3) -> History:
    """A graph of several types. `versions` has its state after each commit."""
    graph = RandomGraph(root / "written", seed)
    history = History(root, graph.states)
    for _ in range(acts):
        history.end_act(graph.play(2).path)
    return history
