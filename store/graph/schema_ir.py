"""Parses a graph's schema IR for what its tables do not record: its identity, edge endpoints and key properties."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import orjson

from ..lance.refs import digest

#: A type's stable table id and its incarnation id.
TableId = tuple[int, int]

_IR_VERSIONS = (2, 4, 5)
# The last two say how a property is searched, and change no stored row.
_FEATURES = {"system-columns", "edge-keys", "vector-distance", "full-text-analysis"}


@dataclass(frozen=True)
class GraphSchema:
    domain: str
    ends: dict[TableId, tuple[TableId, TableId]]
    key_properties: dict[TableId, dict[str, str]]  # Property id -> name.

    def type_id(self, table: TableId) -> str:
        """The id that the engine's own feed gives the type."""
        return digest(b"\x1f".join([self.domain.encode(), *(struct.pack("<Q", part) for part in table)]))

    def including(self, other: GraphSchema) -> GraphSchema:
        """Merges two schemas of one graph. Ids are never reused, so they cannot conflict."""
        return GraphSchema(self.domain, self.ends | other.ends, self.key_properties | other.key_properties)


def parse_schema_ir(text: bytes | str) -> GraphSchema:
    """Reads the schema's intermediate representation. Call it within `decoding`."""
    ir = orjson.loads(text)
    _require_known(ir)
    types = ir["nodes"] + ir["edges"]
    ids = {each["type_id"]: (each["type_id"], each["table_incarnation_id"]) for each in types}
    if not all(type(part) is int and 0 <= part < 1 << 64 for id in ids.values() for part in id):
        raise ValueError("a type's id is not a number")
    ends = {
        ids[edge["type_id"]]: (ids[edge["from_type"]["type_id"]], ids[edge["to_type"]["type_id"]])
        for edge in ir["edges"]
    }
    keys = {ids[each["type_id"]]: _key_properties(each["constraints"]) for each in types}
    return GraphSchema(ir["schema_identity_domain"].upper(), ends, keys)


def _require_known(ir: dict[str, Any]) -> None:
    if ir["ir_version"] not in _IR_VERSIONS:
        raise ValueError(f"the schema has the unknown version {ir['ir_version']}")
    # The engine extends the schema language by adding a named feature, without changing the format number.
    if unknown := set(ir.get("features", ())) - _FEATURES:
        raise ValueError(f"the schema uses the unknown feature {min(unknown)}")


def _key_properties(constraints: list[dict[str, Any]]) -> dict[str, str]:
    return {
        str(field["property_id"]): field["property_name"]
        for constraint in constraints
        if constraint["kind"] == "key"
        for field in constraint["fields"]
        if "property_id" in field
    }
