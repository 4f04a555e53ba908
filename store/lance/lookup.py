"""Finds rows by value through a table's own index."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import Halt
from ..model import Cost
from ..storage_errors import Missing
from .dataset import Version
from .handles import record_io
from .schema import Field
from .take import Addresses

_FILTER_VALUES = 2048
_ROWS_PER_PROBE = 200  # Scanning about this many keys costs as much as looking one up.
# The others, such as a full-text index, cannot find equal values.
_INDEX_TYPES = frozenset({"BTree", "Bitmap", "BloomFilter", "ZoneMap"})


def look_up(version: Version, field: Field, values: pa.Array, cost: Cost) -> Addresses:
    """The addresses that an index gives for these values. None are given if no index works, or a scan is faster."""
    nothing = np.empty(0, np.uint64)
    if len(values) > max(_FILTER_VALUES, version.rows // _ROWS_PER_PROBE) or not field.name.isidentifier():
        return nothing
    found: list[Addresses] = []
    try:
        with version.dataset.storage.translating(version.label):
            handle = version.full_handle
            indexed = _rows_indexed(version, field)
            if not indexed:
                return nothing
            for start in range(0, len(values), _FILTER_VALUES):
                # An expression, not SQL: the values are users' text.
                among = pc.field(field.name).isin(values[start : start + _FILTER_VALUES])
                found.append(handle.to_table(columns=[], filter=among, with_row_address=True)[0].to_numpy())
                cost.rows += max(version.rows - max(indexed), 0)
    except (Halt, Missing):
        return nothing  # An index can break while the data is sound, as after compacting a branch.
    record_io(handle, cost)
    return np.concatenate(found)


def _rows_indexed(version: Version, field: Field) -> list[int]:
    """How many rows each of the column's usable indexes covers."""
    return [
        index.num_rows_indexed
        for index in version.full_handle.describe_indices()
        if index.fields == [field.ids[0]] and index.index_type in _INDEX_TYPES
    ]
