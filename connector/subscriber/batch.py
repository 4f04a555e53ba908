"""What a subscriber is given."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...feed.emit import Emit
from ...store.address import address_of
from ...store.model import ROW_HASH, Commit, Kind, Type
from ..sinks.position import Heading, encode_position
from ..sinks.subscriber import Delivery
from .blobs import with_lance_blobs


class Batch:
    """Changes to one type from one commit. Apply `truncate` first; no key is in both `upserts` and `deletes`."""

    #: The name of the type, table or view.
    type: str
    #: Whether it is a node type, an edge type, a table or a view. A node and an edge type can share a name.
    kind: Kind
    #: The commit that made the changes, or at which a snapshot's rows were read.
    commit: Commit
    #: The name of the graph, table or folder.
    source: str
    #: The branch that is followed. On one of `source.branches`, batches hold only the changes since its fork.
    branch: str
    #: Whether the consumer must first drop all that it holds of this type, from this source and branch.
    truncate: bool
    #: Whether this is the last batch of its commit, of any type.
    ends_commit: bool

    def __init__(self, delivery: Delivery, ack: Callable[[], None], source: str) -> None:
        heading = delivery.heading
        self.type, self.kind, self.commit = heading.type, heading.kind, heading.commit
        address = address_of(heading.partition)
        self.source = address.source or source
        self.branch = address.branch or delivery.position.checkpoint.source.branch
        self.truncate, self.ends_commit = delivery.truncate, bool(delivery.ends_commit)
        self._rows = _no_rows(heading) if delivery.rows is None else _as_given(delivery.rows)
        self._position, self._ack = delivery.position, ack

    @cached_property
    def upserts(self) -> pa.Table:
        """The rows that are new or changed, whole."""
        rows = self._rows
        images = rows.before if rows.after is None else rows.after
        return _where(images, rows.has_after)

    @cached_property
    def deletes(self) -> pa.Table:
        """The keys that are gone. For a table without a key, the whole rows: remove one copy for each."""
        rows = self._rows
        images = rows.after if rows.before is None else rows.before
        return _where(images if rows.keyless else rows.keys, ~rows.has_after)

    @cached_property
    def position(self) -> str:
        """Store this with the batch's changes, and pass it to `subscribe` to get each later change exactly once."""
        return encode_position(self._position)

    def to_table(self) -> pa.Table:
        """One row for each change, with the columns `op`, `key`, `before` and `after`."""
        return self._rows.to_table()

    def ack(self) -> None:
        """Stores `position` in the state file, which acknowledges this batch and every one before it."""
        self._ack()

    def __repr__(self) -> str:
        upserts = int(self._rows.has_after.sum())
        return (
            f"Batch(type={self.type!r}, commit={self.commit.id!r}, upserts={upserts}, "
            f"deletes={len(self._rows) - upserts}, truncate={self.truncate}, ends_commit={self.ends_commit})"
        )


def _as_given(rows: Emit) -> Emit:
    before, after = (None if side is None else with_lance_blobs(side) for side in (rows.before, rows.after))
    return replace(rows, before=before, after=after)


def _where(table: pa.Table, chosen: NDArray[np.bool_]) -> pa.Table:
    return table if chosen.all() else table.filter(chosen) if chosen.any() else table.slice(0, 0)


def _no_rows(heading: Heading) -> Emit:
    rows = pa.table({name: pa.nulls(0, _scalar_type(type)) for name, type in heading.columns})
    keys = rows.select([name for name in heading.key if name in rows.column_names])
    keys = keys if heading.key else pa.table({ROW_HASH: pa.nulls(0, pa.string())})
    type = Type(heading.kind, heading.type, heading.type)
    return Emit(type, np.empty(0, np.int8), pa.nulls(0), keys, rows, rows)


def _scalar_type(name: str) -> pa.DataType:
    """A dropped table leaves only the names of its columns' types. Arrow knows the simple ones, and the rest are null."""
    try:
        return pa.type_for_alias(name)
    except ValueError:
        return pa.null()
