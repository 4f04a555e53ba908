"""Two writers of one graph of people: the real engine, and a generator that writes the same layout.

Every write is one commit.
"""

import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import lance
import numpy as np
import pyarrow as pa

from benchmarks import people
from tests.support.engine import Engine
from tests.support.writer import _MANIFEST, GraphWriter, ulid

GRAPH = "graphs/crm.omni"
_BATCH_ROWS = {None: 250_000, "embedding": 10_000, "photo": 100}


def has_engine():
    return bool(os.environ.get("OMNIGRAPH_BIN") and os.environ.get("OMNIGRAPH_SERVER_BIN"))


def best_author():
    return EngineAuthor if has_engine() else Generator


class ExistingCluster(Engine):
    """The engine, on a folder that an `EngineAuthor` has written."""

    def __init__(self, folder, env=None):
        self.folder, self._more_env = Path(folder), env or {}

    @classmethod
    def in_s3(cls, folder, root, env):
        """On a copy of such a folder at the URI `root`. `folder` takes only the settings and the log."""
        config = {"version": 1, "storage": root, "graphs": {"crm": {"schema": "crm.pg"}}}
        (folder / "cluster.yaml").write_text(json.dumps(config))
        (folder / "crm.pg").write_text(people.SCHEMA)
        s3 = {"AWS_ENDPOINT_URL_S3": env["AWS_ENDPOINT_URL"], "AWS_S3_FORCE_PATH_STYLE": "true"}
        return cls(folder, env | s3)

    def _env(self):
        return super()._env() | self._more_env


class Author(ExitStack):
    name: str
    path: Path

    def version(self):
        """Of the graph's manifest."""
        return lance.dataset(self.path / "__manifest").version


class EngineAuthor(Author):
    """Loads and optimizes with the command line, and writes single rows through a server."""

    name = "engine"

    def __init__(self, folder):
        super().__init__()
        self._engine = Engine(folder, people.SCHEMA)
        self.path, self._url = self._engine.path, None
        self._http = self.enter_context(httpx.Client(trust_env=False, timeout=600))

    def url(self):
        self._url = self._url or self.enter_context(self._engine.serve())
        return self._url

    def load(self, count):
        self._engine.load(_lines(people.rows(range(count))), "overwrite")

    def merge(self, numbers, edition=1):
        self._engine.load(_lines(people.rows(numbers, edition)), "merge")

    def insert(self, number):
        row = _lines(people.rows([number]))[0]["data"]
        values = (f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in row.items() if v is not None)
        self._mutate(f"insert Person {{ {', '.join(values)} }}")

    def update(self, number):
        self._mutate(f'update Person set {{ age: 7 }} where handle = "{people.key(number)}"')

    def delete(self, number):
        self._mutate(f'delete Person where handle = "{people.key(number)}"')

    def optimize(self):
        self._engine.optimize()

    def _mutate(self, statement):
        reply = self._http.post(f"{self.url()}/mutate", json={"query": f"query q() {{ {statement} }}"})
        if not reply.is_success or reply.json()["affected_nodes"] != 1:
            raise RuntimeError(f"The engine did not carry out `{statement}`: {reply.text}")


def _lines(rows):
    return [{"type": "Person", "data": row} for row in rows.drop_columns("id").to_pylist()]


class Generator(Author):
    name = "generator"

    def __init__(self, folder, extra=None):
        super().__init__()
        self.path, self._extra = Path(folder, GRAPH), extra
        columns = people.NARROW | ({extra: people.EXTRAS[extra]} if extra else {})
        self._graph = _DirectWriter(self.path, {"Person": columns})

    def version(self):
        return self._graph._manifest.version

    def load(self, count, edition=0):
        self._graph.commit(overwrite={"Person": self._rows(np.arange(count), edition)})

    def merge(self, numbers, edition=1):
        self._graph.commit(upsert={"Person": self._rows(np.asarray(numbers), edition)})

    def insert(self, number):
        self._graph.put("Person", self._rows([number], 0).read_all())

    def update(self, number):
        self._graph.put("Person", self._rows([number], 1).read_all(), replacing=people.key(number))

    def delete(self, number):
        self._graph.commit(delete={"Person": [people.key(number)]})

    def delete_where(self, condition):
        self._graph.commit(delete={"Person": condition})

    def optimize(self):
        self._graph.optimize()

    def _rows(self, numbers, edition):
        schema, step = self._graph.datasets["Person"].schema, _BATCH_ROWS[self._extra]
        tables = (
            people.rows(numbers[at : at + step], edition, self._extra) for at in range(0, len(numbers), step)
        )
        batches = (
            pa.record_batch(batch.select(schema.names).columns, schema=schema)
            for table in tables
            for batch in table.to_batches()
        )
        return pa.RecordBatchReader.from_batches(schema, batches)


class _DirectWriter(GraphWriter):
    """Commits the `Update` that a merge-insert would, without the join over every fragment."""

    def put(self, name, rows, replacing=None):
        dataset = self.datasets[name]
        self.datasets[name] = _update(
            dataset, rows, replacing and f"id = '{replacing}'", dataset.get_fragments()
        )
        self.publish([name])

    def optimize(self):
        """As the engine does: an index is made once, and from then on extended."""
        for dataset in self.datasets.values():
            dataset.optimize.compact_files()
            if dataset.describe_indices():
                dataset.optimize.optimize_indices()
            else:
                dataset.create_scalar_index("id", "BTREE")
        self.publish(list(self.datasets))
        self._manifest.optimize.compact_files()

    def publish(self, names, rows=()):
        if self._manifest is None:
            return super().publish(names, rows)
        id, parent, rows = ulid(), {"parent_commit_id": self.head}, []
        for name in names:
            dataset = self.datasets[name]
            pin = {"table_version": dataset.version, "row_count": dataset.count_rows(), "metadata": "{}"}
            rows.append(self._row(name, "table_version", f":{dataset.version:020}", **pin))
        commit = {
            "object_id": id,
            "object_type": "graph_commit",
            "metadata": json.dumps(parent | {"created_at": time.time_ns() // 1000}),
            "table_version": self._manifest.version + 1,
        }
        head = {
            "object_id": "graph_head:main",
            "object_type": "graph_head",
            "metadata": json.dumps({"head_commit_id": id} | parent),
        }
        table = pa.Table.from_pylist([{"table_key": ""} | row for row in (*rows, commit, head)], _MANIFEST)
        newest_first = self._manifest.get_fragments()[::-1]
        self._manifest = _update(self._manifest, table, "object_id = 'graph_head:main'", newest_first)
        self.head = id
        return id


def _update(dataset, rows, condition, fragments):
    """Adds `rows`, and deletes the one row that meets `condition`, looking in `fragments` in turn."""
    removed, updated = [], []
    if condition:
        for fragment in fragments:
            left = fragment.delete(condition)
            if left is None or left.num_deletions != fragment.num_deletions:
                removed, updated = ([fragment.fragment_id], []) if left is None else ([], [left])
                break
        else:
            raise RuntimeError(f"No row has {condition}.")
    added = lance.fragment.write_fragments(rows, dataset)
    operation = lance.LanceOperation.Update(removed, updated, added, [], update_mode="rewrite_rows")
    return lance.LanceDataset.commit(dataset, operation, read_version=dataset.version)
