"""The condition of `resnapshot --where`. It is about the rows as they are published."""

from dataclasses import replace

import numpy as np

from ...feed.absent import leave_out
from ...feed.emit import Emit
from ...store.filters import (
    BadFilter,
    check_filter,
    check_syntax,
    columns_in,
    matching,
    references,
    resolve,
)
from ...store.model import Column, Snapshot
from ..catalog.type_names import graph_type
from ..scan.reads import Read
from ..state.checkpoint import Stream

MAX_CONDITION_BYTES = 100_000  # It is stored again with each checkpoint.


def check_condition(sql: str, id: str, stream: Stream, snapshot: Snapshot) -> None:
    """Raises `BadFilter` unless the condition fits the stream. Which rows are sent must tell nothing of hidden values."""
    if "\0" in sql or sql.encode(errors="replace").decode() != sql:
        raise BadFilter("it has bytes that are no text")
    if len(sql.encode()) > MAX_CONDITION_BYTES:
        raise BadFilter(f"it has over {MAX_CONDITION_BYTES:,} bytes. Divide it among several commands")
    check_syntax(sql)
    known = {column.name: column for column in stream.columns or ()}
    for reference in references(sql):
        name = resolve(reference.path[0], known)
        if name and known[name].hides:
            raise BadFilter(f"it reads {name}, which the connector's rules hide")
    check_filter(sql, _columns(id, stream, snapshot))


def narrowed(read: Read, sql: str) -> Read:
    """Spares reading the other columns of rows that do not match, where the scan can be trusted with the condition.

    Under `keep_one` it cannot: of a repeated key, it would choose the newest row that matches, and not the newest.
    Nor is the text ever joined with that of `select.where`, which it must have no way to undo.
    """
    options = read.options
    if read.after.view or options.where_after or options.on_duplicate_key == "keep_one":
        return read
    return replace(read, options=replace(options, where_after=sql))


def only_matching(rows: Emit, sql: str) -> Emit | None:
    assert rows.after is not None
    columns = [Column(field.name, field.type) for field in rows.after.schema]
    values = rows.after.select([column.name for column in columns_in(sql, columns)])
    fails = np.logical_not(matching(sql, values, len(rows), rows.type.name))
    return leave_out(rows, fails, fails)


def _columns(id: str, stream: Stream, snapshot: Snapshot) -> list[Column]:
    if not snapshot.pins.keys() >= set(stream.inputs(id)):
        raise BadFilter("its table is gone")
    if not stream.path:
        return list(snapshot.pins[id].open().columns)
    return [Column(column.name, graph_type(column.type)) for column in stream.columns or ()]
