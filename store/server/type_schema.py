"""The schema of one type on a server, and its stored form in a checkpoint's bookmark."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import pyarrow as pa

from ..columns import image_names
from ..errors import Halt, Reason
from ..model import BLOB, TIME, Column, Kind, Role, Type
from ..remedies import RESET, Advice

_SCALARS: dict[str, pa.DataType] = {
    "String": pa.string(),
    "Bool": pa.bool_(),
    "I32": pa.int32(),
    "I64": pa.int64(),
    "U32": pa.uint32(),
    "U64": pa.uint64(),
    "F32": pa.float32(),
    "F64": pa.float64(),
    "Date": pa.date32(),
    "DateTime": TIME,
}


def arrow_type(text: str) -> pa.DataType | None:
    """The Arrow type of `I32`, `[Date]`, `Vector(4)` and the like."""
    if text == "Blob":
        return BLOB
    if vector := re.fullmatch(r"Vector\(([1-9][0-9]{0,5})\)", text):
        return pa.list_(pa.float32(), int(vector[1]))
    if text[:1] + text[-1:] == "[]" and text[1:-1] in _SCALARS:
        return pa.list_(_SCALARS[text[1:-1]])
    return _SCALARS.get(text)


class SchemaEvidence(StrEnum):
    """How the properties of a `TypeSchema` are known."""

    SCHEMA = "schema"  # The server's schema said so.
    IMAGES = "images"  # Names from the commits' own images, types from the schemas before and after.
    GUESS = "guess"  # Unknown. No image is ever decoded with these properties.


@dataclass(frozen=True)
class PropertySchema:
    """A property of a type. `id` is the first name seen for it, which tells a rename from a drop."""

    name: str
    type: str
    nullable: bool
    key: bool
    id: str
    renamed_from: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TypeSchema:
    """A type at one commit. `properties` are sorted by name. `renamed_from` is the schema's `@rename_from`."""

    id: str
    kind: Kind
    name: str
    properties: tuple[PropertySchema, ...]
    ends: tuple[str, str] | None = None
    public_id: str | None = None
    evidence: SchemaEvidence = SchemaEvidence.SCHEMA
    renamed_from: str | None = field(default=None, compare=False)

    @cached_property
    def type(self) -> Type:
        return Type(self.kind, self.id, self.name, self.public_id, self.ends)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(p.name for p in self.properties)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        columns = [Column("id", pa.string(), False, Role.KEY, "id", True)]
        if self.kind is Kind.EDGE:
            columns += [Column(end, pa.string(), False, Role.ENDPOINT, end, True) for end in ("src", "dst")]
        for name, p in zip(image_names([p.name for p in self.properties]), self.properties, strict=True):
            role = Role.KEY_PROPERTY if p.key else Role.PROPERTY
            declared = p.name if name != p.name else None
            columns.append(Column(name, arrow_type(p.type), p.nullable, role, p.id, False, declared))
        return tuple(columns)

    @cached_property
    def saved(self) -> list[Any]:
        """The stored form, as JSON. A property is `name:Type`, then `?` if nullable, `!` if a key, and `=id`."""
        properties = " ".join(
            f"{p.name}:{p.type}{'?' * p.nullable}{'!' * p.key}" + (f"={p.id}" if p.id != p.name else "")
            for p in self.properties
        )
        ends = self.ends and list(self.ends)
        return [self.id, self.kind.value, self.name, properties, ends, self.public_id, self.evidence.value]


def by_name(properties: Iterable[PropertySchema]) -> tuple[PropertySchema, ...]:
    return tuple(sorted(properties, key=lambda p: p.name))


def restore(saved: Any) -> dict[str, TypeSchema]:
    """Parses the type schemas in a bookmark, and returns them by id."""
    try:
        return {schema.id: schema for schema in map(_restore, saved)}
    except (ValueError, TypeError) as error:
        raise Halt(
            Reason.CHECKPOINT,
            "The checkpoint's copy of the server's schema cannot be read.",
            Advice("Start from the graph as it is now with ", RESET, "."),
        ) from error


def _restore(saved: Any) -> TypeSchema:
    id, kind, name, text, ends, public_id, evidence = saved
    src, dst = ends or ("", "")
    if not all(isinstance(part, str) for part in (id, name, text, src, dst, public_id or "")):
        raise TypeError(name)
    properties: list[PropertySchema] = []
    for word in text.split():
        parts = re.fullmatch(r"(\w+):([^?!=]+)(\?)?(!)?(?:=(.+))?", word)
        if not parts or arrow_type(parts[2]) is None:
            raise ValueError(word)
        properties.append(
            PropertySchema(parts[1], parts[2], bool(parts[3]), bool(parts[4]), parts[5] or parts[1])
        )
    return TypeSchema(
        id,
        Kind(kind),
        name,
        by_name(properties),
        (src, dst) if ends else None,
        public_id,
        SchemaEvidence(evidence),
    )
