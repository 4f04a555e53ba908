"""Writes graphs of any size in the layout and with the Lance operations of storage format 6.

    graph = GraphWriter(path, nodes={"Person": {"name": pa.string()}},
                        edges={"Knows": ("Person", "Person", {"since": pa.date32()})})
    graph.commit(upsert={"Person": [{"id": "ada", "name": "Ada"}]}, delete={"Knows": ["k1"]})
    graph.optimize()

Rows are lists of dicts or Arrow tables. Unlike the engine, it neither cascades nor checks edges.
"""

import json
import random
import time
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.compute as pc

_KEY = {"lance-schema:unenforced-primary-key": "true"}
_LAYOUT = {"enable_stable_row_ids": True, "data_storage_version": "2.2"}
_MANIFEST = pa.schema(
    [
        pa.field("object_id", pa.string(), False, _KEY),
        pa.field("object_type", pa.string(), False),
        ("location", pa.string()),
        ("metadata", pa.string()),
        ("base_objects", pa.list_(pa.string())),
        pa.field("table_key", pa.string(), False),
        ("stable_table_id", pa.uint64()),
        ("table_incarnation_id", pa.uint64()),
        ("table_version", pa.uint64()),
        ("table_branch", pa.string()),
        ("row_count", pa.uint64()),
    ],
    {"omnigraph:internal_schema_version": "6"},
)


def ulid():
    number = (time.time_ns() // 1_000_000) << 80 | random.SystemRandom().getrandbits(80)
    return "".join("0123456789ABCDEFGHJKMNPQRSTVWXYZ"[number >> shift & 31] for shift in range(125, -1, -5))


class GraphWriter:
    """`datasets` holds each type's Lance dataset, for writes of other kinds; `publish` then pins them."""

    def __init__(self, path, nodes, edges=None):
        self.path, self.datasets, self.head, self._manifest = Path(path), {}, None, None
        edges = edges or {}
        self._ids = {name: number for number, name in enumerate([*nodes, *edges], 1)}
        self._kinds = dict.fromkeys(nodes, "node") | dict.fromkeys(edges, "edge")
        ir = {"ir_version": 2, "schema_identity_domain": ulid(), "nodes": [], "edges": []}
        for name, id in self._ids.items():
            *ends, properties = edges.get(name) or [nodes[name]]
            fields = [pa.field("id", pa.string(), False, _KEY)]
            fields += [pa.field(end, pa.string(), False) for end in ("src", "dst") if ends]
            for number, (prop, type) in enumerate(sorted(properties.items()), 1000 * id):
                fields.append(pa.field(prop, type, True, {"omnigraph.stable_property_id": str(number)}))
            reader = pa.RecordBatchReader.from_batches(pa.schema(fields), [])
            self.datasets[name] = lance.write_dataset(reader, self.path / self._location(name), **_LAYOUT)
            entry = {
                "name": name,
                "type_id": id,
                "table_incarnation_id": id,
                "properties": [],
                "constraints": [],
            }
            for side, end in zip(("from_type", "to_type"), ends, strict=False):
                entry[side] = {"type_id": self._ids[end], "type_name": end}
            ir[f"{self._kinds[name]}s"].append(entry)
        (self.path / "_schema.ir.json").write_text(json.dumps(ir))
        self.publish(
            list(self._ids), [self._row(name, "table", location=self._location(name)) for name in self._ids]
        )

    def commit(self, *, append=None, upsert=None, delete=None, overwrite=None, publish=True, **write_options):
        """One graph commit. `delete` gives ids, or a filter. Returns the commit's id."""
        for mode, tables in (("append", append), ("overwrite", overwrite)):
            for name, rows in (tables or {}).items():
                dataset = self.datasets[name]
                options = _LAYOUT | write_options
                self.datasets[name] = lance.write_dataset(
                    self._rows(name, rows), dataset.uri, dataset.schema, mode, **options
                )
        for name, rows in (upsert or {}).items():
            _upsert(self.datasets[name], "id", self._rows(name, rows))
        for name, ids in (delete or {}).items():
            quoted = (
                ids if isinstance(ids, str) else ", ".join("'" + id.replace("'", "''") + "'" for id in ids)
            )
            self.datasets[name].delete(ids if isinstance(ids, str | pc.Expression) else f"id IN ({quoted})")
        touched = [name for tables in (append, upsert, delete, overwrite) for name in tables or ()]
        return self.publish(touched) if publish else None

    def optimize(self, *, index=True):
        """Compacts and indexes every table in one commit, then compacts the manifest."""
        for name, dataset in self.datasets.items():
            dataset.optimize.compact_files()
            for column in ("id", "src", "dst")[: 3 if self._kinds[name] == "edge" else 1]:
                if index and dataset.count_rows():
                    dataset.create_scalar_index(column, "BTREE", replace=True)
        commit = self.publish(list(self.datasets))
        self._manifest.optimize.compact_files()
        return commit

    def publish(self, names, rows=()):
        id, rows = ulid(), list(rows)
        for name in dict.fromkeys(names):
            dataset = self.datasets[name]
            pin = {"table_version": dataset.version, "row_count": dataset.count_rows(), "metadata": "{}"}
            rows.append(self._row(name, "table_version", f":{dataset.version:020}", **pin))
        parent = {"parent_commit_id": self.head} if self.head else {}
        version = self._manifest.version + 1 if self._manifest else 1
        details = json.dumps(parent | {"created_at": time.time_ns() // 1000})
        rows.append(
            {"object_id": id, "object_type": "graph_commit", "metadata": details, "table_version": version}
        )
        details = json.dumps({"head_commit_id": id} | parent)
        rows.append({"object_id": "graph_head:main", "object_type": "graph_head", "metadata": details})
        table = pa.Table.from_pylist([{"table_key": ""} | row for row in rows], _MANIFEST)
        if self._manifest is None:
            self._manifest = lance.write_dataset(table, self.path / "__manifest", **_LAYOUT)
        else:
            _upsert(self._manifest, "object_id", table)
        self.head = id
        return id

    def _rows(self, name, rows):
        return pa.Table.from_pylist(rows, self.datasets[name].schema) if isinstance(rows, list) else rows

    def _location(self, name):
        return f"{self._kinds[name]}s/{self._ids[name]:016x}-{self._ids[name]:016x}"

    def _row(self, name, type, suffix="", **more):
        id = self._ids[name]
        ids = {"stable_table_id": id, "table_incarnation_id": id, "table_key": f"{self._kinds[name]}:{name}"}
        return {"object_id": f"{type}:{id:016x}:{id:016x}{suffix}", "object_type": type, **ids, **more}


def _upsert(dataset, key, rows):
    dataset.merge_insert(key).when_matched_update_all().when_not_matched_insert_all().execute(rows)
