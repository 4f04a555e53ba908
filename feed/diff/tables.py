"""Reads the changes between two versions of a table, or all the rows of one version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...store.errors import UsageError
from ...store.lance.table import LanceTable
from ...store.model import Cost, ServedTable, Table
from ..emit import CHANGE_OPS, Emit, Op, ScanOptions
from ..sort.keys import is_numeric_key
from . import served
from .equality import ColumnPair
from .images import self_paired
from .keyed import KeyedDiff
from .keyless import keyless_emits, keyless_plan
from .plan import Plan, Why, plan
from .storage_order import rows_as_stored


@dataclass(frozen=True)
class TableDiff:
    """The plan of a diff, and its changes. No data file is read until `emits` is iterated."""

    plan: Plan
    emits: Iterator[Emit]


def diff_tables(before: Table | None, after: Table | None, options: ScanOptions, cost: Cost) -> TableDiff:
    """Plans the diff of two versions. None means that the table does not exist on that side.

    If `after` is behind a server, `before` must be the table at the parent commit.
    """
    if isinstance(after, ServedTable):
        return TableDiff(Plan(Why.SERVED), served.changes(after, options))
    if isinstance(before, ServedTable):
        return TableDiff(Plan(Why.SERVED), served.rows(before, options, Op.DELETE))
    assert isinstance(before, LanceTable | None) and isinstance(after, LanceTable | None)
    if (before or after) and not any(table.key for table in (before, after) if table):
        chosen = keyless_plan(before, after, options)
        return TableDiff(chosen, keyless_emits(chosen, before, after, options, cost))
    chosen = plan(before, after, options.strategy)
    return TableDiff(chosen, _emits(chosen, before, after, options, cost))


def table_rows(table: Table, options: ScanOptions, cost: Cost) -> Iterator[Emit]:
    """Yields every row with the operation `SNAPSHOT`. `options.ops` does not apply."""
    if isinstance(table, ServedTable):
        return served.rows(table, options, Op.SNAPSHOT)
    if options.snapshot_order == "storage":
        assert isinstance(table, LanceTable)
        return rows_as_stored(table, options, cost)
    emits = diff_tables(None, table, replace(options, ops=CHANGE_OPS), cost).emits
    return (replace(emit, ops=np.full(len(emit), Op.SNAPSHOT.value, np.int8)) for emit in emits)


def _emits(
    chosen: Plan, before: LanceTable | None, after: LanceTable | None, options: ScanOptions, cost: Cost
) -> Iterator[Emit]:
    table = after or before
    if table is None:
        return
    key = _key_pairs(before, after) if before and after else self_paired(table.key)
    yield from KeyedDiff(chosen, before, after, key, options, cost).emits()


def keys_agree(before: Table, after: Table) -> bool:
    """Whether a row has the same order key in both versions."""
    return len(before.key) == len(after.key) and all(
        _key_kind(old.type) == _key_kind(new.type) for old, new in zip(before.key, after.key, strict=True)
    )


def _key_kind(type: pa.DataType) -> object:
    if pa.types.is_decimal(type):
        return "decimal", type.precision, type.scale
    if pa.types.is_timestamp(type):
        return "timestamp", type.unit, bool(type.tz)
    return "integer" if pa.types.is_integer(type) else type if is_numeric_key(type) else "bytes"


def _key_pairs(before: Table, after: Table) -> list[ColumnPair]:
    if not keys_agree(before, after):
        raise UsageError(
            f"The key of {before.label} differs from the key of {after.label}, so their rows cannot be matched. "
            "Choose two versions with the same key."
        )
    return [ColumnPair(old, new) for old, new in zip(before.key, after.key, strict=True)]
