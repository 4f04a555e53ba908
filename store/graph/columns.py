"""The columns of a node or edge table as images show them, however the system columns are stored."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from ..columns import image_names
from ..lance.schema import Field
from ..model import Column, Kind, Role

_PROPERTY_ID = "omnigraph.stable_property_id"
_PREFIXES = {"id": "", "__id": "__"}

#: The columns, the key first, and the stored field of each by name.
TableColumns = tuple[tuple[Column, ...], dict[str, Field]]


def table_columns(
    kind: Kind, stored: tuple[Field, ...], key_properties: Mapping[str, str], *, verified: bool
) -> TableColumns:
    """Maps a table's stored fields to image columns. Call it within `decoding`, which handles its errors."""
    prefix = _system_prefix(stored, verified=verified)
    unmapped = {field.name: field for field in stored}
    fields: dict[str, Field] = {}
    columns: list[Column] = []
    system_names = ("id", "src", "dst") if kind is Kind.EDGE else ("id",)
    for name in system_names:
        field = unmapped.pop(prefix + name, None)
        if field is None or field.type != pa.string():
            raise ValueError(f"the column {prefix}{name} is missing or not text")
        role = Role.KEY if name == "id" else Role.ENDPOINT
        columns.append(Column(name, field.type, False, role, name, True))
        fields[name] = field
    for name, field in zip(image_names(list(unmapped)), unmapped.values(), strict=True):
        if prefix and field.name.startswith(prefix):
            # With this naming, the engine reserves every name that starts with `__`, and may add more.
            raise ValueError(f"the system column {field.name} is unknown")
        columns.append(_property_column(name, field, key_properties))
        fields[name] = field
    return tuple(columns), fields


def _system_prefix(stored: tuple[Field, ...], *, verified: bool) -> str:
    """What the names of the system columns start with.

    They are `id` or `__id` (and so on) in any format, and `id` can also be a property. The primary key shows which
    naming is used.
    """
    primary_key = [field.name for field in stored if field.key_position is not None]
    if verified and not primary_key:
        primary_key = ["id"]
    if len(primary_key) != 1 or primary_key[0] not in _PREFIXES:
        raise ValueError("the primary key is neither id nor __id")
    return _PREFIXES[primary_key[0]]


def _property_column(name: str, field: Field, key_properties: Mapping[str, str]) -> Column:
    id = field.metadata.get(_PROPERTY_ID)  # Release 0.9 wrote none.
    in_key = id in key_properties if id else field.name in key_properties.values()
    role = Role.KEY_PROPERTY if in_key else Role.PROPERTY
    declared = field.name if name != field.name else None
    return Column(name, field.type, field.nullable, role, id, id is not None, declared)
