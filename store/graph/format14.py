"""Storage formats 14 to 18 (OmniGraph 0.12 to 0.17): each publish rewrites the current state.

A version holds one row per table, the head commit, the schema, and a buffer of recent ancestors with
the table rows that they replaced. Older commits are in `__history`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..lance.dataset import Version
from ..lance.table import LanceTable
from ..lance.take import Addresses
from ..model import Commit, Cost
from . import packed
from .archive import CommitArchive
from .format_version import decoding, format_of
from .manifest_rows import MANIFEST
from .packed import Row
from .schema_ir import GraphSchema, parse_schema_ir
from .state import ManifestState, SchemaRef

FIRST = 14
INCREMENTAL: bool = False

_COLUMNS = ["object_id", "object_type", "record", "schema_source", "schema_ir"]
_FIELDS = (
    packed.TABLE_FIELDS | packed.COMMIT_FIELDS | dict.fromkeys(["replaced_at", "registered_at"], pa.uint64())
)
# These came with format 15, but a new format number does not rewrite the rows that have none.
_REGISTRY_FIELDS = ("block_id", "first_slot", "last_slot")
_ROW_TYPES_SINCE = {
    **dict.fromkeys(["table", "graph_commit", "settled_commit", "replaced_table", "schema_contract"], 14),
    **dict.fromkeys(["history_block", "history_merge"], 15),
    "writer_epoch": 17,
}
_SAME_SCHEMA_AS_NEXT = 0


@dataclass
class _Rows:
    """The fragment that a publish rewrites. The buffer stays in Arrow until it is asked for."""

    manifest: Version
    stored: pa.Table

    def of(self, type: str) -> list[Row]:
        return packed.unpack(self.stored.filter(pc.equal(self.stored["object_type"], type)), "object_id")

    def one(self, type: str) -> Row:
        rows = self.of(type)
        if len(rows) != 1:
            raise ValueError(f"there are {len(rows)} rows of the type {type} and not one")
        return rows[0]

    @cached_property
    def archive(self) -> CommitArchive:
        return CommitArchive(self.manifest.dataset.storage)

    @cached_property
    def lineage(self) -> list[Row]:
        """The buffered commits and the head, oldest first, with the fields that the buffer omits filled in."""
        buffer = sorted(self.of("settled_commit"), key=lambda row: row["graph_manifest_version"])
        for parent, child in pairwise(buffer):
            child["parent_commit_id"] = child["parent_commit_id"] or parent["id"]
        rows = [*buffer, self.one("graph_commit")]
        for child, parent in pairwise(reversed(rows)):
            if child["parent_commit_id"] != parent["id"]:
                raise ValueError(
                    f"commit {parent['id']} is followed by {child['id']}, which is not its child"
                )
            if parent["schema_identity_version"] == _SAME_SCHEMA_AS_NEXT:
                parent["schema_content_hash"] = child["schema_content_hash"]
        return rows

    def tables_at(self, version: int) -> list[Row]:
        """Returns the table rows as of `version`, by undoing the replacements that later commits made."""
        current = {packed.table_id(row): row for row in self.of("table")}
        later = [row for row in self.of("replaced_table") if row["replaced_at"] > version]
        later.sort(key=lambda row: row["replaced_at"], reverse=True)
        first = {packed.table_id(row): row for row in later}
        restored = {id: _restore(row, current[id]) for id, row in first.items()}
        return [row for row in (current | restored).values() if row["registered_at"] is None]


def state(manifest: Version, previous: tuple[Version, ManifestState] | None) -> ManifestState:
    with decoding(manifest.label):
        table = LanceTable.as_stored(MANIFEST, manifest)
        if [column.name for column in table.columns] != _COLUMNS:
            raise ValueError(f"the columns are not {', '.join(_COLUMNS)}")
        packed.check_record(table.columns[2].type, _FIELDS, _REGISTRY_FIELDS)
        # The other fragments hold only an index of the history, for merges.
        newest = max(manifest.fragments, key=lambda fragment: fragment.id)
        addresses, batches = zip(*table.scan([newest], table.columns[:3], Cost()), strict=True)
        rows = _Rows(manifest, pa.concat_tables(batches))
        types, number = rows.stored["object_type"], format_of(manifest)
        if unknown := [t for t in types.unique().to_pylist() if _ROW_TYPES_SINCE.get(t, number + 1) > number]:
            raise ValueError(f"the row type {unknown[0]} is not one of format {number}")
        head, tables = packed.commit(rows.one("graph_commit")), rows.of("table")
        clocks = [row["manifest_version"] or row["dropped_at"] or 0 for row in tables]
        if max([head.version, *clocks]) > manifest.number:
            raise ValueError("a row claims to come from a later version")
        about = orjson.loads(rows.one("schema_contract")["metadata"])
        address = np.concatenate(addresses)[pc.equal(types, "schema_contract").to_numpy()]
        read = partial(_read_schema, table, address, about["schema_identity_domain"])
        return ManifestState(
            head, packed.entries(tables), schema=SchemaRef(about["schema_ir_hash"], read), decoder_data=rows
        )


def history(manifest: Version, state: ManifestState, since: int) -> list[Commit]:
    rows = _rows(state)
    with decoding(manifest.label):
        chain = [packed.commit(row) for row in reversed(rows.lineage)]
        while chain[-1].version > since and (id := chain[-1].parent_id):
            parent = rows.archive.commit(id)
            if parent is None:
                raise ValueError(f"commit {chain[-1].id} has the parent {id}, which is not in __history")
            if parent.version >= chain[-1].version:
                raise ValueError(f"commit {chain[-1].id} is no younger than its parent")
            chain.append(parent)
        if len({commit.version for commit in chain}) != len(chain):
            raise ValueError("two commits claim the same version")
    return chain


def archived_state(state: ManifestState, id: str) -> ManifestState | None:
    rows = _rows(state)
    with decoding(rows.manifest.label):
        row = next((row for row in rows.lineage if row["id"] == id), None)
        if row:
            entries = packed.entries(rows.tables_at(row["graph_manifest_version"]))
            return ManifestState(
                packed.commit(row), entries, schema=rows.archive.schema(row["schema_content_hash"])
            )
    return rows.archive.state(id)


def _rows(state: ManifestState) -> _Rows:
    assert isinstance(state.decoder_data, _Rows)
    return state.decoder_data


def _restore(replaced: Row, current: Row) -> Row:
    """Rebuilds a replaced row, which stores only its differences from the current row."""
    row = replaced | {
        "location": current["location"],
        "table_key": replaced["table_key"] or current["table_key"],
    }
    if replaced["metadata"] and current["metadata"]:
        pin = orjson.loads(current["metadata"]) | orjson.loads(replaced["metadata"])
        pin.pop("manifest_file", None)  # The path is the writer's, and is never used.
        row["metadata"] = orjson.dumps(pin)
    return row


def _read_schema(table: LanceTable, address: Addresses, domain: str) -> GraphSchema:
    with decoding(table.version.label):
        graph_schema = parse_schema_ir(
            table.take(address, table.columns[-1:], Cost())["schema_ir"][0].as_py()
        )
        if graph_schema.domain != domain:
            raise ValueError("the schema and its row name different graphs")
        return graph_schema
