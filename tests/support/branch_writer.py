"""Writes on a branch of a `GraphWriter`'s graph, as storage format 6 does: a table forks at its first write there."""

import json
import time

import lance
import pyarrow as pa

from tests.support.writer import _MANIFEST, _upsert, ulid


class BranchWriter:
    def __init__(self, graph, name):
        self.name, self.head, self._graph = name, graph.head, graph
        self._manifest = graph._manifest.create_branch(name)
        self._inherited = {
            type: lance.dataset(table.uri, table.version) for type, table in graph.datasets.items()
        }
        self._forks = {}

    def append(self, type, rows):
        """One commit. Returns its id."""
        fork = self._forks.get(type) or self._inherited[type].create_branch(self.name)
        fork = self._forks[type] = lance.write_dataset(self._graph._rows(type, rows), fork, mode="append")
        id, own = ulid(), {"table_key": "", "table_branch": self.name}
        pin = {"table_version": fork.version, "row_count": fork.count_rows(), "metadata": "{}"}
        commit = {"parent_commit_id": self.head, "created_at": time.time_ns() // 1000}
        head = {"head_commit_id": id, "parent_commit_id": self.head}
        rows = [
            own | self._graph._row(type, "table_version", f":{fork.version:020}", **pin),
            own
            | {
                "object_id": id,
                "object_type": "graph_commit",
                "metadata": json.dumps(commit),
                "table_version": self._manifest.version + 1,
            },
            own
            | {
                "object_id": f"graph_head:{self.name}",
                "object_type": "graph_head",
                "metadata": json.dumps(head),
            },
        ]
        _upsert(self._manifest, "object_id", pa.Table.from_pylist(rows, _MANIFEST))
        self.head = id
        return id
