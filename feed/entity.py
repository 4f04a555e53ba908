"""One entity: its row at a commit, and its changes over a history."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ..store.errors import Gap, UsageError
from ..store.lance.table import LanceTable
from ..store.model import Column, Commit, CommitLike, Cost, Pin, Snapshot, Source, Table
from .diff.filtering import matches_at
from .diff.lookup import find_rows
from .diff.tables import diff_tables
from .emit import Emit, OnDuplicateKey, ScanOptions
from .snapshots import open_rows, require_snapshots
from .sort.keys import order_keys

#: An id; for a plain table with several key columns, one value for each.
Key = object


def get(snapshot: Snapshot, type: str, key: Key, *, columns: Sequence[str] | None = None) -> pa.Table:
    """The entity as a table of one row, or of none if it does not exist."""
    require_snapshots(snapshot)
    return find_row(snapshot.pin(type).open(), key, columns, None)


def find_row(table: Table, key: Key, columns: Sequence[str] | None, where: str | None) -> pa.Table:
    """`get`, among the rows that pass a filter."""
    if not isinstance(table, LanceTable):
        raise _needs_files()
    values, cost = _key_values(table, key), Cost()
    wanted = _columns(table, columns)
    batches = find_rows(table, table.key, values, table.key, cost)
    found = np.concatenate([np.empty(0, np.uint64), *(addresses for addresses, _ in batches)])
    if where:
        found = found[matches_at(table, where, found, cost)]
    if len(found):
        return table.take(found.max(keepdims=True), wanted, cost)  # Of several, the last written.
    return pa.schema([(column.name, column.type) for column in wanted]).empty_table()


def history(
    source: Source,
    type: str,
    key: Key,
    *,
    until: CommitLike | None = None,
    on_gap: Callable[[Commit], None] | None = None,
    on_duplicate_key: OnDuplicateKey = "stop",
) -> Iterator[tuple[Commit, Emit]]:
    """Yields the entity's changes, oldest first, up to `until` or the head.

    `type` is the type's name at that last commit. A commit that a cleanup has made unreadable raises `Gap`,
    or is passed to `on_gap`.
    """
    if not source.can_compare_any_commits():
        raise _needs_files()
    last = source.head() if until is None else source.resolve(until)
    pin = source.snapshot(last).pin(type)
    table = pin.open()
    options = ScanOptions(only_key=order_key(table, key), on_duplicate_key=on_duplicate_key)
    first = source.only_partition().key_added_at()
    for parent, commit in pairwise(_commits_between(source, first, last)):
        try:
            old, new = (source.snapshot(each).pins.get(pin.type.id) for each in (parent, commit))
            if commit != first:
                _require_adjacent(parent, commit)
            if _state(old) != _state(new):
                diff = diff_tables(open_rows(old), open_rows(new), options, Cost())
                yield from ((commit, emit) for emit in diff.emits)
        except Gap:
            if on_gap is None:
                raise
            on_gap(commit)


def _commits_between(source: Source, first: Commit | None, last: Commit) -> list[Commit]:
    """The origin, and the commits up to `last`. If the key was added later, they start at `first`."""
    origin = source.only_partition().origin()
    commits = [origin, first, *source.commits(first)] if first else [origin, *source.commits(origin)]
    if last not in commits:
        raise UsageError(
            f"Commit {last.id} is not on branch {source.identity.branch}. Open the source on the commit's branch."
        )
    return commits[: commits.index(last) + 1]


def _require_adjacent(parent: Commit, commit: Commit) -> None:
    if commit.parent_id not in (None, parent.id):
        raise Gap(f"A cleanup removed the versions before {commit.id}.")


def _state(pin: Pin | None) -> object:
    return pin.state if pin else None


def order_key(table: Table, key: Key) -> bytes:
    return order_keys(_key_values(table, key), table.label)[0].as_py()


def _columns(table: Table, names: Sequence[str] | None) -> list[Column]:
    by_name = {column.name: column for column in table.columns}
    names = list(by_name) if names is None else [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in by_name]:
        raise UsageError(
            f"{table.type.name} has no column {unknown[0]!r}. Choose from: {', '.join(by_name)}."
        )
    return [by_name[name] for name in names]


def require_key(table: Table) -> None:
    if not table.key:
        raise UsageError(
            f"{table.type.name} has no key to find a row by. Set source.key to columns that identify one."
        )


def _key_values(table: Table, key: Key) -> list[pa.Array]:
    require_key(table)
    parts = list(key) if isinstance(key, list | tuple) else [key]
    names = ", ".join(column.name for column in table.key)
    if len(parts) != len(table.key) or all(part is None for part in parts):
        raise UsageError(f"The key of {table.type.name} is {names}. Give one value for each.")
    return [_value(column, part) for column, part in zip(table.key, parts, strict=True)]


def _value(column: Column, value: object) -> pa.Array:
    try:
        values, type = pa.array([value]), column.type
        if isinstance(value, str) and pa.types.is_timestamp(type) and type.unit == "s":
            # Records show even these with a fraction of a second.
            values = values.cast(pa.timestamp("ms", type.tz))
        if isinstance(value, int | float) and pa.types.is_decimal(type):
            values = pa.array([str(value)])
        return values.cast(type)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(
            f"{value!r} is not a valid value for the key column {column.name}. Give a value of type {column.type}."
        ) from error


def _needs_files() -> UsageError:
    return UsageError("A server's change feed cannot look up one entity. Use the path of the graph's files.")
