"""Binds `select.where` to the versions of a table.

A condition is written for the table's head. For an earlier version it is rewritten: a column has the name that it had
then, and one that was added later is null, as it is in that version's records.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from ...store.errors import Halt, Reason, UsageError
from ...store.filters import BadFilter, Reference, check_filter, quoted, references, resolve, rewritten
from ...store.model import Column, Commit, Table
from ..state.checkpoint import Filter, Stream
from .struct_fields import paths_in
from .type_names import type_name

#: The table at the head, and the earlier name of each column that was renamed since, by its name at the head.
AtHead = Callable[[], tuple[Table, Mapping[str, str]] | None]


def written(stream: Stream) -> list[tuple[int, str]]:
    return [(filter.input, filter.written) for filter in stream.filters]


def loses_a_column(old: Stream, new: Stream) -> bool:
    """Whether a filter no longer reads a column that it did. Then rows that no commit touched may enter or leave."""
    return not _operands(old) <= _operands(new) or any(
        not set(was.reads) <= set(now.reads) for was, now in zip(old.filters, new.filters, strict=True)
    )


def _operands(stream: Stream) -> set[tuple[str, str, str | None]]:
    """The properties that a document's includes read."""
    return {
        (column.name, operand.written, operand.id)
        for column in stream.columns or ()
        for operand in column.operands
        if operand.exists
    }


def reads_another_column(old: Stream, new: Filter, table: Table, renamed: Mapping[str, str]) -> bool:
    """As `loses_a_column`, for a plain table in which one column has taken the name of another."""
    was, now = ([column.name for column in columns] for columns in (old.columns or (), table.columns))
    read = {renamed.get(name, name) for name in _columns_read(new.sql, now)}
    return any(f.written == new.written and not _columns_read(f.sql, was) <= read for f in old.filters)


def _columns_read(sql: str, names: Sequence[str]) -> set[str]:
    return {name for reference in references(sql) if (name := resolve(reference.path[0], names))}


def check_at_head(sql: str, table: Table) -> None:
    try:
        check_filter(sql, table.columns)
    except BadFilter as error:
        paths = [(c.name, *path) for c in table.columns for path in [(), *paths_in(type_name(c.type))]]
        raise UsageError(
            f"select.where has {sql!r} for {table.type.name}, which cannot be used: {error}. "
            f"Its columns are: {', '.join(map('.'.join, paths))}."
        ) from None


def bind_filter(sql: str, table: Table, at_head: AtHead, commit: Commit, bound: Sequence[Filter]) -> Filter:
    """Halts if the condition fits neither this version nor the head. `bound` are the stream's filters so far.

    A condition that is already in use as it is written keeps to its names. A new one follows renames even if it fits,
    since another column may have had the name.
    """
    problem = _problem(sql, table)
    is_in_use = any(filter.written == filter.sql == sql for filter in bound)
    head = at_head() if problem or not is_in_use else None
    if not problem and not _reads_a_renamed_column(sql, head):
        return Filter(sql, sql, _reads(sql, table.columns))
    if head is None or _problem(sql, head[0]):
        raise _does_not_fit(sql, problem, commit, table, head[0] if head else table)
    earlier = rewritten(sql, lambda reference: _in_earlier_version(reference, sql, table, *head))
    if _problem(earlier, table):  # A column had another type, so no row of this version can be said to match.
        return Filter(sql, "false", ("",))
    return Filter(sql, earlier, _reads(earlier, table.columns, _names_in(sql, head[1])))


def _reads_a_renamed_column(sql: str, head: tuple[Table, Mapping[str, str]] | None) -> bool:
    """Whether the condition fits the head, where it names a column that was called otherwise."""
    if head is None:
        return False
    table, earlier_names = head
    return bool(_names_in(sql, earlier_names)) and fits(sql, table)


def _does_not_fit(sql: str, problem: BadFilter | None, commit: Commit, table: Table, latest: Table) -> Halt:
    return Halt(
        Reason.SCHEMA_CHANGE,
        f"At commit {commit.id}, the filter {sql!r} no longer fits {table.type.name}: {problem}. Everything "
        f"before it was delivered. Change select.where to use the columns that it has now, and restart: "
        f"{', '.join(column.name for column in latest.columns)}.",
    )


def fits(sql: str, table: Table) -> bool:
    return _problem(sql, table) is None


def for_view(inputs: Sequence[Stream | None]) -> tuple[Filter, ...]:
    """A view joins only the rows that pass the filters of their types."""
    return tuple(
        replace(filter, input=position)
        for position, stream in enumerate(inputs)
        for filter in (stream.filters if stream else ())
    )


def _problem(sql: str, table: Table) -> BadFilter | None:
    try:
        check_filter(sql, table.columns)
    except BadFilter as error:
        return error
    return None


def _in_earlier_version(
    reference: Reference, sql: str, table: Table, head: Table, renamed: Mapping[str, str]
) -> str | None:
    types = {column.name: column.type for column in table.columns}
    at_head = resolve(reference.path[0], [column.name for column in head.columns])
    if at_head is None:  # It is a keyword.
        return None
    name = renamed.get(at_head) or resolve(reference.path[0], types)
    if name is None or not _has_fields(types[name], reference.path[1:]):
        return "NULL"
    return quoted(name) + sql[reference.ends[0] : reference.ends[-1]]


def _has_fields(type: pa.DataType, path: Sequence[str]) -> bool:
    if not (path and pa.types.is_struct(type)):
        return True
    name = resolve(path[0], [field.name for field in type])
    return name is not None and _has_fields(type.field(name).type, path[1:])


def _reads(
    sql: str, columns: Sequence[Column], later_names: Mapping[str, str] | None = None
) -> tuple[str, ...]:
    """Each column by its stable id, or else by the name that the settings use, with the fields read inside it."""
    by_name, found = {column.name: column for column in columns}, list[str]()
    for reference in references(sql):
        if column := by_name.get(resolve(reference.path[0], by_name) or ""):
            name = (
                column.id
                if column.stable and column.id
                else (later_names or {}).get(column.name, column.name)
            )
            found.append(".".join([name, *reference.path[1:]]))
    return tuple(dict.fromkeys(found))


def _names_in(sql: str, renamed: Mapping[str, str]) -> dict[str, str]:
    return {
        old: new for new, old in renamed.items() if any(resolve(r.path[0], [new]) for r in references(sql))
    }
