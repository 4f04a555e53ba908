"""Runs the delta join on keys alone, to find the rows of a view that a commit may have changed.

The outputs of all update paths add up to the view's change, so every changed row is in one of them. They can
also hold rows that exist in neither snapshot, which `rows` drops when it reads both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..diff.tables import diff_tables
from ..emit import CHANGE_OPS, ScanOptions
from ..sort.merge import coalesce_batches
from .groups import BATCH_ROWS, Groups
from .inputs import ViewInputs
from .plan import HalfJoin, UpdatePath, edges_back_from, position_name

# A partial row has the ids of the edges joined so far, and the node ids at its two open ends.
_LEFT, _RIGHT = "left", "right"


def affected_rows(
    path: UpdatePath, before: ViewInputs, after: ViewInputs, options: ScanOptions
) -> Iterator[pa.Table]:
    """Yields batches with a column of ids for each edge of the view. A row may occur more than once."""
    partial = coalesce_batches(_input_changes(path.input, before, after, options), BATCH_ROWS)
    for join in path.joins:
        partial = coalesce_batches(
            _half_join(partial, join, before if join.strict else after, join.input > path.input), BATCH_ROWS
        )
    edges = [position_name(position) for position in range(1, len(after.view.inputs), 2)]
    return (rows.select(edges) for rows in partial)


def affected_starts(
    position: int, before: ViewInputs, after: ViewInputs, options: ScanOptions
) -> Iterator[pa.Array]:
    """Yields the ids of the first nodes of the walks that one input's changes may be on, and perhaps some others.

    This is the input's update path without its later inputs. A walk that changed has a first input at which it did.
    Up to there it is the same in both snapshots, so it is enough to walk back from that input in the later one.
    """
    changes = coalesce_batches(_input_changes(position, before, after, options), BATCH_ROWS)
    starts = (pc.unique(rows[_LEFT]) for rows in changes)
    for edge in edges_back_from(position):
        starts = _walked_back(starts, edge, after)
    return starts


def _walked_back(batches: Iterator[pa.Array], position: int, side: ViewInputs) -> Iterator[pa.Array]:
    input = side.view.inputs[position]
    for ids in batches:
        found = (rows for _, rows in side.matching(position, input.far, ids))
        for edges in coalesce_batches(found, BATCH_ROWS):
            yield pc.unique(edges[input.near])


def _input_changes(
    position: int, before: ViewInputs, after: ViewInputs, options: ScanOptions
) -> Iterator[pa.Table]:
    if before.state(position) == after.state(position):
        return
    old, new = before.table(position), after.table(position)
    # Columns that the view does not select are hidden, so a change to one of them causes no lookup. If one side
    # is empty, every row is a change, and the keys are enough.
    hidden = [_hidden_columns(side, position, keys_only=not (old and new)) for side in (before, after)]
    key_options = replace(
        options,
        ops=CHANGE_OPS,
        hidden_before=hidden[0],
        hidden_after=hidden[1],
        after_key=None,
        where_before=before.view.inputs[position].where,
        where_after=after.view.inputs[position].where,
    )
    input = after.view.inputs[position]
    for emit in diff_tables(old, new, key_options, after.cost).emits:
        sides = [(emit.before, emit.has_before), (emit.after, emit.has_after)]
        if not position % 2:
            yield pa.table({_LEFT: emit.keys["id"], _RIGHT: emit.keys["id"]})
        for rows in (rows.filter(has) for rows, has in sides if rows is not None and position % 2):
            yield pa.table(
                {position_name(position): rows["id"], _LEFT: rows[input.near], _RIGHT: rows[input.far]}
            )


def _hidden_columns(side: ViewInputs, position: int, *, keys_only: bool) -> frozenset[str]:
    table = side.table(position)
    selected = [] if keys_only else [name for name, _ in side.view.inputs[position].columns]
    return (
        frozenset(column.name for column in table.columns).difference(side.keys(position), selected)
        if table
        else frozenset()
    )


def _half_join(
    batches: Iterator[pa.Table], join: HalfJoin, side: ViewInputs, rightwards: bool
) -> Iterator[pa.Table]:
    """Extends each partial row at one end with the matching rows of the next input."""
    input = side.view.inputs[join.input]
    end, by, onward = (_RIGHT, input.near, input.far) if rightwards else (_LEFT, input.far, input.near)
    for partial in batches:
        ends = partial[end].combine_chunks().dictionary_encode()
        groups = Groups(ends.indices.to_numpy(), len(ends.dictionary))
        for _, found in side.matching(join.input, by, ends.dictionary):
            codes = pc.index_in(found[by], value_set=ends.dictionary).to_numpy()
            for at, match in groups.pairs(codes):
                rows = partial.take(at)
                if join.input % 2:
                    edges = found.take(match)
                    rows = rows.set_column(rows.column_names.index(end), end, edges[onward])
                    rows = rows.append_column(position_name(join.input), edges["id"])
                yield rows
