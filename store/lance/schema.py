"""The columns of a Lance version, and the Arrow types that they have in images."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ..model import BLOB, TIME
from . import protos

_PRIMARY_KEY = "lance-schema:unenforced-primary-key"


@dataclass(frozen=True)
class Field:
    """A top-level column as stored. `alias` names it in handles, so no name ever needs quoting.

    One of a column's `leaves` is read as if it were a column. Its `name` is its path, joined by dots, which Lance
    allows in no column's name. Its `ids` end with those of the structs around it, since a file may pack a struct whole.
    """

    name: str
    alias: str
    ids: tuple[int, ...]  # Its own field id, then those of everything nested in it.
    type: pa.DataType
    nullable: bool
    metadata: dict[str, str]
    key_position: int | None
    #: The fields without children that only required structs lead to. Those can be part of a key.
    leaves: tuple[Field, ...] = ()
    #: For such a leaf, the alias of its column and then the names that lead to it.
    route: tuple[str, ...] = ()


def aliased(raw_fields: Sequence[bytes]) -> list[bytes]:
    """The same schema with each top-level column renamed to its alias."""
    fields = [protos.Field.FromString(raw) for raw in raw_fields]
    for field in fields:
        if field.parent_id < 0:
            field.name = f"c{field.id}"
    return [field.SerializeToString() for field in fields]


def ids_by_path(raw_fields: Sequence[bytes]) -> dict[tuple[str, ...], int]:
    """The id of every field at any depth, by the names that lead to it."""
    paths: dict[int, tuple[str, ...]] = {}
    for field in map(protos.Field.FromString, raw_fields):  # Parents come before their children.
        parent = () if field.parent_id < 0 else paths[field.parent_id]
        paths[field.id] = (*parent, field.name)
    return {path: id for id, path in paths.items()}


def describe(raw_fields: Sequence[bytes], schema: pa.Schema) -> tuple[Field, ...]:
    """Joins the manifest's field ids to the Arrow schema that Lance makes of the aliased fields."""
    parsed = [protos.Field.FromString(raw) for raw in raw_fields]
    top: dict[int, int] = {}
    ids: dict[int, list[int]] = {}
    for field in parsed:  # Parents come before their children.
        top[field.id] = field.id if field.parent_id < 0 else top[field.parent_id]
        ids.setdefault(top[field.id], []).append(field.id)
    by_id = {field.id: field for field in parsed}
    return tuple(_column([by_id[id] for id in own], schema.field(f"c{own[0]}")) for own in ids.values())


def _column(stored: Sequence[Any], arrow: pa.Field) -> Field:
    """`stored` has the column's own field, and then everything nested in it."""
    own, ids = stored[0], tuple(field.id for field in stored)
    metadata = {entry.key: entry.value.decode(errors="replace") for entry in own.metadata}
    column = Field(own.name, arrow.name, ids, _plain(arrow), arrow.nullable, metadata, None)
    children = {(field.parent_id, field.name): field for field in stored}
    leaves = tuple(_leaves(replace(column, ids=ids[:1], route=(arrow.name,)), arrow, children))
    # Any other key field marks the whole column, so that no part of a declared key is ignored.
    leaf_ids = {leaf.ids[0] for leaf in leaves}
    positions = (_key_position(field) for field in stored if field.id not in leaf_ids)
    position = next((position for position in positions if position is not None), None)
    return replace(column, key_position=position, leaves=leaves)


def _leaves(parent: Field, arrow: pa.Field, children: Mapping[tuple[int, str], Any]) -> Iterator[Field]:
    if arrow.nullable or not pa.types.is_struct(arrow.type) or parent.type == BLOB:
        return
    for inner in arrow.type:
        stored = children.get((parent.ids[0], inner.name))
        if stored is None:
            continue
        quoted = inner.name.replace("`", "``")
        child = Field(
            name=f"{parent.name}.{inner.name}",
            alias=f"{parent.alias}.`{quoted}`",
            ids=(stored.id, *parent.ids),
            type=_plain(inner),
            nullable=inner.nullable,
            metadata={},
            key_position=_key_position(stored),
            route=(*parent.route, inner.name),
        )
        if child.type.num_fields:
            yield from _leaves(child, inner, children)
        else:
            yield child


def _key_position(field: Any) -> int | None:
    marks = [entry.value.lower() for entry in field.metadata if entry.key == _PRIMARY_KEY]
    is_key = (
        field.primary_key
        or field.primary_key_position
        or any(mark in (b"true", b"1", b"yes") for mark in marks)
    )
    return field.primary_key_position if is_key else None


def _plain(field: pa.Field) -> pa.DataType:
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    if name == "lance.blob.v2" or b"lance-encoding:blob" in metadata:  # Whatever its value.
        return BLOB
    return pa.float32() if name == "lance.bfloat16" else _plain_type(field.type)


def _plain_type(type: pa.DataType) -> pa.DataType:
    """The type without what only concerns storage: dictionaries, extensions and field metadata."""
    if pa.types.is_dictionary(type):
        return _plain_type(type.value_type)
    if isinstance(type, pa.BaseExtensionType):
        return _plain_type(type.storage_type)
    if pa.types.is_date64(type):
        return TIME  # OmniGraph keeps a time of day in it, which pyarrow would drop.
    if pa.types.is_string_view(type):
        return pa.string()
    if pa.types.is_binary_view(type):
        return pa.binary()
    if pa.types.is_map(type):
        return pa.map_(_plain(type.key_field), _plain(type.item_field))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(_plain(type.value_field), type.list_size)
    if pa.types.is_large_list(type):
        return pa.large_list(_plain(type.value_field))
    if pa.types.is_list(type):
        return pa.list_(_plain(type.value_field))
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _plain(field)) for field in type])
    return type
