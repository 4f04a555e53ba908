"""Changes or removes a field of a struct, at any depth.

A path passes through lists and maps, and then means that field of every item, key or value.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

#: A column's name and then the names of fields, or those alone where the column is given.
Path = tuple[str, ...]


def change_field(values: pa.Array, path: Path, change: Callable[[pa.Array], pa.Array | None]) -> pa.Array:
    """`change` gives the field's new values, or None to remove it. A path that leads nowhere changes nothing."""
    type = values.type
    if pa.types.is_struct(type):
        return _change_in_structs(values, path, change)
    if pa.types.is_fixed_size_list(type):
        size = type.list_size
        items = change_field(values.values.slice(values.offset * size, len(values) * size), path, change)
        return pa.FixedSizeListArray.from_arrays(items, size, mask=values.is_null())
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        offsets = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))
        lists = pa.ListArray if pa.types.is_list(type) else pa.LargeListArray
        return lists.from_arrays(offsets, change_field(values.flatten(), path, change), mask=values.is_null())
    if pa.types.is_map(type):
        return change_entries(values, lambda part: change_field(part, path, change))
    return values


def _change_in_structs(
    values: pa.Array, path: Path, change: Callable[[pa.Array], pa.Array | None]
) -> pa.Array:
    fields: list[pa.Field] = []
    arrays: list[pa.Array] = []
    for field, array in zip(values.type, values.flatten(), strict=True):
        if field.name == path[0]:
            array = change_field(array, path[1:], change) if path[1:] else change(array)
        if array is not None:
            fields.append(field.with_type(array.type))
            arrays.append(array)
    if not fields:  # A struct with no field would lose its length.
        return pa.nulls(len(values))
    return pa.StructArray.from_arrays(arrays, fields=fields, mask=values.is_null())


def change_entries(maps: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies `change` to all the keys of these maps, and to all their values."""
    entries = pa.ListArray.from_arrays(maps.offsets, maps.values)  # A map has no `flatten` of its own.
    offsets = np.append(0, np.cumsum(entries.value_lengths().to_numpy())).astype(np.int32)
    keys, items = entries.flatten().flatten()
    return pa.MapArray.from_arrays(offsets, change(keys), change(items), mask=maps.is_null())


def without_fields(values: pa.Array, paths: Iterable[Path]) -> pa.Array:
    for path in paths:
        values = change_field(values, path, lambda _: None)
    return values
