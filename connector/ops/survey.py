"""Looks at a source's rows for `omnifeed init`. What it returns holds names and counts, and never a row's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...store.address import address_of
from ...store.errors import Halt, UsageError
from ...store.lance.key_columns import can_be_key, keyed_by, usual_key
from ...store.lance.table import LanceTable
from ...store.lance.widths import fixed_width
from ...store.model import Column, Cost, Pin, Source, holds_blobs
from ..catalog.default_keys import KeyCounts, is_hidden
from ..catalog.rules import Rules
from ..formats.json_encoder import JsonEncoder, concat

#: Rows are measured until their records would come to this, so that a huge table takes seconds and not hours.
MEASURED_BYTES = 1 << 30
_TEXT_PER_BYTE = 4  # A float32 takes up to 15 characters in JSON, with its comma.
_CANDIDATES = 4
_KEY_ENDINGS = ("id", "key", "uuid")


@dataclass(frozen=True)
class KeyFinding:
    """How well some columns identify a table's rows. They are its `own` key if it declares them, or has row ids."""

    columns: tuple[str, ...]
    own: bool = False
    repeats: int = 0
    unusable: int = 0

    @property
    def is_unique(self) -> bool:
        return not (self.repeats or self.unusable)

    @property
    def is_taken(self) -> bool:
        """Whether the table is keyed by these columns when the settings name none."""
        return self.own or self.is_unique


@dataclass(frozen=True)
class TableSurvey:
    name: str
    rows: int = 0
    takes_key: bool = False  # A graph's types have theirs.
    #: A plain table's own key or its `id`. None if it has neither.
    key: KeyFinding | None = None
    #: Other columns that are named like a key and are unique, where `key` will not do.
    candidates: tuple[str, ...] = ()
    largest_row: int = 0  # In bytes of JSON, roughly.
    measured_rows: int = 0
    #: Why it could not be read. The error's text is not kept, since it may quote a value.
    problem: str | None = None


def survey(source: Source, rules: Rules) -> Iterator[TableSurvey]:
    """The selected tables at the head. `source` must have been opened with optional keys."""
    for name, partition in sorted(source.partitions().items()):
        table = source.identity.table_in(name)
        if table and not rules.selects_name(table):
            continue
        try:
            pins = partition.snapshot(partition.head()).pins.values()
            for pin in pins:
                if rules.selects_name(pin.type.name):
                    yield _with_source(name, _survey(pin, rules, partition.is_keyed_by_settings()))
        except (Halt, UsageError) as error:
            if not source.fails_alone(name):
                raise
            problem = error.reason if isinstance(error, Halt) else "its key"
            yield TableSurvey(str(address_of(name)), problem=problem)


def _with_source(partition: str, table: TableSurvey) -> TableSurvey:
    source = address_of(partition).source
    return table if source is None else replace(table, name=f"{source}/{table.name}")


def _survey(pin: Pin, rules: Rules, takes_key: bool) -> TableSurvey:
    table = pin.open()
    assert isinstance(table, LanceTable)
    key = _key_of(table, rules) if takes_key else None
    needs_key = takes_key and not (key and key.is_taken)
    candidates = tuple(_candidates(table, rules)) if needs_key else ()
    largest, measured = _measure(table)
    return TableSurvey(pin.type.name, table.rows, takes_key, key, candidates, largest, measured)


def _key_of(table: LanceTable, rules: Rules) -> KeyFinding | None:
    if table.key and table.unique_keys:
        return KeyFinding(_names(table.key), own=True)
    if table.key:
        counts = KeyCounts(table)
        return KeyFinding(_names(table.key), True, counts.repeats, counts.unusable)
    names = usual_key(table.version)
    if not names or is_hidden(rules, table.type.name, names[0]):
        return None
    counts = KeyCounts(keyed_by(table.type.name, table.version, names))
    return KeyFinding(tuple(names), False, counts.repeats, counts.unusable)


def _candidates(table: LanceTable, rules: Rules) -> Iterator[str]:
    name, tried = table.type.name, usual_key(table.version)
    likely = [
        column.name
        for column in table.columns
        if column.name.casefold().endswith(_KEY_ENDINGS)
        and column.name not in tried
        and can_be_key(column.type)
    ]
    for column in likely[:_CANDIDATES]:
        if table.rows and not is_hidden(rules, name, column):
            counts = KeyCounts(keyed_by(name, table.version, [column]))
            if not (counts.repeats or counts.unusable):
                yield column


def _names(columns: Sequence[Column]) -> tuple[str, ...]:
    return tuple(column.name for column in columns)


def _measure(table: LanceTable) -> tuple[int, int]:
    """The size of the largest row, and how many rows were looked at."""
    names = sum(len(column.name.encode()) + len('"":,') for column in table.columns)
    fixed = names + _TEXT_PER_BYTE * sum(fixed_width(column.type) or 0 for column in table.columns)
    largest = measured = total = 0
    for sizes in _varying_sizes(table):
        largest = max(largest, fixed + int(sizes.max()))
        measured += len(sizes)
        total += int(sizes.sum()) + names * len(sizes)
        if total > MEASURED_BYTES:
            break
    return largest, measured


def _varying_sizes(table: LanceTable) -> Iterator[NDArray[np.int64]]:
    """What the columns of varying width add to each row. Blobs are measured without being fetched."""
    blobs = [column for column in table.columns if holds_blobs(column.type)]
    others = [c for c in table.columns if c not in blobs and fixed_width(c.type) is None]
    for addresses, rows in table.scan(table.fragments, others, Cost()):
        sizes = np.zeros(len(addresses), np.int64)
        if others:
            texts = concat(JsonEncoder().fields(rows.column_names, rows.columns), rows.num_rows)
            sizes += pc.binary_length(texts).to_numpy()
        if blobs:
            sizes += table.estimate_bytes(addresses, blobs, Cost()) * 4 // 3  # They are written in base64.
        if len(sizes):
            yield sizes
