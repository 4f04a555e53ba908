"""Constant columns at the front of a record's key. They tell apart the streams that share a topic."""

from collections.abc import Iterable

import pyarrow as pa


def with_prefix(keys: pa.Table, prefix: Iterable[tuple[str, str]]) -> pa.Table:
    """`prefix` has each column's name and value."""
    for at, (name, value) in enumerate(prefix):
        keys = keys.add_column(at, name, pa.repeat(pa.scalar(value, pa.string()), keys.num_rows))
    return keys
