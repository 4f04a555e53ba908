"""The rows of a manifest and of `__history`, in each storage format. Nothing is shared with the readers."""

import hashlib
import json
import struct
from itertools import groupby
from pathlib import Path

import pyarrow as pa
from lance.file import LanceFileWriter

STAMP = "omnigraph:internal_schema_version"
PENDING = "omnigraph:storage_upgrade_pending"

TABLE = [
    *("location", "metadata", "table_key", "stable_table_id", "table_incarnation_id", "table_version"),
    *("table_branch", "row_count", "manifest_version", "dropped_at"),
]
COMMIT = [
    *("graph_branch", "native_branch", "graph_manifest_version", "generation", "parent_commit_id"),
    *("merged_parent_commit_id", "actor_id", "created_at", "schema_ir_hash", "schema_identity_version"),
    *("schema_identity_domain", "schema_content_hash"),
]
_NUMBERS = ("_table_id", "_incarnation_id", "_version", "_count", "_at", "_slot", "generation")
_KEY = pa.field("object_id", pa.string(), False, {"lance-schema:unenforced-primary-key": "true"})
_TYPE = pa.field("object_type", pa.string(), False)


def _type(name):
    return pa.int64() if name == "created_at" else pa.uint64() if name.endswith(_NUMBERS) else pa.string()


def flat_table(rows, format):
    names = ["location", "metadata", "base_objects", *TABLE[2:8]]
    fields = [
        pa.field(name, pa.list_(pa.string()) if name == "base_objects" else _type(name), name != "table_key")
        for name in names
    ]
    return pa.Table.from_pylist(rows, pa.schema([_KEY, _TYPE, *fields], {STAMP: str(format)}))


def flat_rows(format, before, after, record):
    """What one publish adds or replaces."""
    rows = []
    for id, table in after.items():
        base = {"table_key": table.key, "stable_table_id": id[0], "table_incarnation_id": id[1]}
        if id not in before or before[id].key != table.key:
            rows.append(base | _row("table", table.label) | {"location": table.path})
        if table.dropped_at and not before[id].dropped_at:
            clock = table.number + 1 if format == 6 else table.dropped_at
            rows.append(base | _row("table_tombstone", f"{table.label}:{clock:020}", table.number + 1))
        elif id not in before or before[id].clock != table.clock:
            clock = table.number if format == 6 else table.clock
            pin = {"table_branch": table.ref, "row_count": table.dataset.count_rows()}
            row = _row("table_version", f"{table.label}:{clock:020}", table.number)
            rows.append(base | pin | row | {"metadata": json.dumps(table.metadata)})
    about = {name: record[name] for name in COMMIT[4:8] if record[name] is not None}
    commit = _row("graph_commit", "", record["graph_manifest_version"]) | {"object_id": record["id"]}
    commit |= {"metadata": json.dumps(about), "table_branch": record["graph_branch"]}
    head = _row("graph_head", record["graph_branch"] or "main")
    head |= {"metadata": json.dumps({"head_commit_id": record["id"]})}
    return [*rows, commit | {"table_key": ""}, head | {"table_key": ""}]


def _row(type, id, version=None):
    return {"object_id": f"{type}:{id}", "object_type": type, "table_version": version}


def table_row(table):
    row = dict(zip(TABLE[3:5], table.id, strict=True)) | {"location": table.path, "table_key": table.key}
    if table.dropped_at:
        return row | {"table_version": table.number + 1, "dropped_at": table.dropped_at}
    return row | {
        "metadata": json.dumps(table.metadata),
        "table_version": table.number,
        "table_branch": table.ref,
        "row_count": table.dataset.count_rows(),
        "manifest_version": table.clock,
    }


def packed_rows(format, tables, head, buffer, replaced, ir):
    """Every row of a version. `replaced` holds (manifest version, table id, the table before or None)."""
    rows = [table_row(table) | {"id": f"table:{table.label}", "type": "table"} for table in tables.values()]
    rows.append(head | {"type": "graph_commit"})
    for index, (record, child) in enumerate(zip(buffer, [*buffer[1:], head], strict=False)):
        row = record | {"type": "settled_commit"} | ({"parent_commit_id": None} if index else {})
        if record["schema_content_hash"] == child["schema_content_hash"]:
            row |= dict.fromkeys(COMMIT[8:]) | {"schema_identity_version": 0}
        rows.append(row)
    for version, id, table in replaced:
        now = tables[id]
        row = (
            table_row(table) if table else dict(zip(TABLE[3:5], id, strict=True)) | {"registered_at": version}
        )
        if table and not now.dropped_at:
            row["metadata"] = json.dumps(_patch(table.metadata, now.metadata))
        row |= {"location": None, "table_key": table.key if table and table.key != now.key else None}
        rows.append(
            row | {"id": f"table:{now.label}@{version}", "type": "replaced_table", "replaced_at": version}
        )
    about = json.dumps({name: head[name] for name in COMMIT[8:11]})
    rows.append({"id": "schema_contract", "type": "schema_contract", "metadata": about, "schema_ir": ir})
    if format >= 17:
        rows.append({"id": "writer_epoch", "type": "writer_epoch", "metadata": '{"epoch":1}'})
    return rows[::-1]  # No order is promised.


def _patch(before, now):
    patch = {key: before.get(key) for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
    if "manifest_path" in patch:
        patch["manifest_file"] = patch.pop("manifest_path").rpartition("/")[2]
    return patch


def packed_table(rows, format):
    registry = ["block_id", "first_slot", "last_slot"] if format >= 15 else []
    field, records = _pack(rows, [*TABLE, *COMMIT, "replaced_at", "registered_at", *registry])
    texts = [pa.field(name, pa.large_string()) for name in ("schema_source", "schema_ir")]
    columns = [
        [row["id"] for row in rows],
        [row["type"] for row in rows],
        records,
        [row.get("schema_ir") and "" for row in rows],
        [row.get("schema_ir") for row in rows],
    ]
    return pa.table(columns, schema=pa.schema([_KEY, _TYPE, field, *texts], {STAMP: str(format)}))


def _pack(rows, names):
    children = [
        *(pa.field(name, _type(name), False) for name in names),
        pa.field("present", pa.uint32(), False),
    ]
    records = [
        {name: row.get(name) or ("" if _type(name) == pa.string() else 0) for name in names}
        | {"present": sum(1 << bit for bit, name in enumerate(names) if row.get(name) is None)}
        for row in rows
    ]
    field = pa.field("record", pa.struct(children), False, {"lance-encoding:packed": "true"})
    return field, pa.array(records, field.type)


def settle(root, records, *, whole=None):
    """Writes commits to `__history`. `whole` is a block that ends with these records."""
    for block, run in groupby(records, key=lambda record: address(record["id"])[0] or record["id"]):
        run = list(run)
        first, last = address(run[0]["id"])[1], address(run[-1]["id"])[1]
        if first is None:
            name = f"singletons/{hashlib.sha256(block.encode()).hexdigest()}"
        else:
            name = f"blocks/{block}/{'all' if block == whole else f'{first}-{last}'}"
        write_history(Path(root, "__history", f"{name}.lance"), run)


def address(id):
    """The block and the slot that a commit id names, if it does."""
    parts = id.split(".")
    return (parts[1], int(parts[2])) if parts[0] == "hb1" else (None, None)


def write_history(path, records):
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    field, packed = _pack(records, COMMIT)
    item = pa.field("item", pa.struct([(name, _type(name)) for name in TABLE]), False)
    fields = [
        pa.field("tables", pa.list_(item), False),
        pa.field("graph_commit_id", pa.string(), False),
        field,
    ]
    tables = [[table_row(table) for table in record["tables"].values()] for record in records]
    with LanceFileWriter(str(path), pa.schema(fields), version="2.2") as writer:
        writer.write_batch(pa.table([tables, [r["id"] for r in records], packed], schema=pa.schema(fields)))


def archive_schema(root, ir):
    """Stores the schema under its digest, and gives the fields by which a commit names it."""
    about = {
        "schema_ir_hash": f"sha256:{hashlib.sha256(ir.encode()).hexdigest()}",
        "schema_identity_version": 2,
        "schema_identity_domain": json.loads(ir)["schema_identity_domain"],
    }
    parts = [json.dumps(about).encode(), b"// the source", ir.encode()]
    data = b"OGSC0001" + struct.pack("<3Q", *map(len, parts)) + b"".join(parts)
    digest = hashlib.sha256(data).hexdigest()
    path = Path(root, "__history/schemas", f"{digest}.schema")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return about | {"schema_content_hash": digest}
