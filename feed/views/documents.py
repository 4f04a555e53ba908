"""A document view's changes between two snapshots, and its documents at one, as Emits.

A commit's changes are found by building, on both sides, the documents of the roots that it may have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...store.batches import contiguous
from ...store.errors import Halt, Reason
from ...store.lance.table import LanceTable
from ...store.model import Cost, Snapshot
from ..diff.equality import Mask, pair_columns
from ..diff.images import Images, ops_of, self_paired, to_emits
from ..diff.tables import table_rows
from ..emit import Emit, Op, Redact, ScanOptions
from ..snapshots import open_rows
from ..sort.merge import ORDER, pick
from ..sort.sorter import sort_batches
from .document_plan import Document, IncludePlan
from .hops import PLACE, HeldHop, Hop, LookedUpHop, Rows
from .includes import IncludeAtSnapshot
from .inputs import ViewInputs
from .paths import affected_starts
from .plan import Input, View
from .recent import RecentLookups
from .room import NoRoom, Room
from .rows import ID

#: A snapshot holds inputs in memory up to this many times `ScanOptions.sort_bytes`, and looks rows up in the rest.
_HELD_SHARES = 5
_FIRST_ROOTS = 8192
_MOST_ROOTS = 131_072
MAX_DOCUMENT_BYTES = 1 << 30


def document_changes(
    before: tuple[Document, Snapshot], after: tuple[Document, Snapshot], options: ScanOptions, cost: Cost
) -> Iterator[Emit]:
    """Documents are compared once they are redacted, so a change to a masked value is no change."""
    recent = RecentLookups()
    old, new = (_Builder(*side, cost, recent, may_hold=0) for side in (before, after))
    compared = pair_columns(old.document.columns, new.document.columns)

    def images(ids: pa.Table, room: Room) -> Images:
        order = contiguous(ids[ORDER])
        was, had = old.by_id(order.cast(ID.type), room)
        now, has = new.by_id(order.cast(ID.type), room)
        was, now = redacted(was, options.redact_before), redacted(now, options.redact_after)
        return Images(order, ops_of(had, has), was, now, had & has).filter(had | has)

    roots = sort_batches(_affected_roots(before, after, options, cost), options.sort_bytes)
    for batch in _in_fitting_batches(roots, images, new.document.name, options):
        yield from to_emits(new.document.type, batch, self_paired([ID]), compared, options)


def document_rows(document: Document, snapshot: Snapshot, options: ScanOptions, cost: Cost) -> Iterator[Emit]:
    builder = _Builder(document, snapshot, cost, RecentLookups(), may_hold=_HELD_SHARES * options.sort_bytes)

    def images(roots: pa.Table, room: Room) -> Images:
        count, order = roots.num_rows, contiguous(roots["id"]).cast(pa.binary())
        documents = redacted(builder.build(roots, room), options.redact_after)
        return Images(
            order, np.full(count, Op.SNAPSHOT.value, np.int8), None, documents, np.zeros(count, bool)
        )

    for batch in _in_fitting_batches(builder.roots(options), images, document.name, options):
        yield from to_emits(document.type, batch, self_paired([ID]), [], options)


def redacted(images: pa.Table | None, redact: Redact | None) -> pa.Table | None:
    return images if images is None or redact is None else redact(images)


def _affected_roots(
    before: tuple[Document, Snapshot], after: tuple[Document, Snapshot], options: ScanOptions, cost: Cost
) -> Iterator[pa.Table]:
    """Their ids as `ORDER`, in any order and with repeats."""
    for old, new in zip(_ways(before[0]), _ways(after[0]), strict=True):
        sides = ViewInputs(old, before[1], cost), ViewInputs(new, after[1], cost)
        for ids in affected_starts(len(new.inputs) - 1, *sides, options):
            order = ids.cast(pa.binary())
            if options.after_key is not None:
                order = order.filter(pc.greater(order, pa.scalar(options.after_key)))
            yield pa.table({ORDER: order})


def _ways(document: Document) -> list[View]:
    """The way from the root to each input, which has the columns that the document depends on.

    Includes that begin alike share their ways, so an input is compared once for all of them.
    """
    start: tuple[Input, ...] = (_bare(document.root),)
    columns = dict[tuple[Input, ...], tuple[tuple[str, str], ...]]({start: document.root.columns})
    for include in document.includes:
        way = start
        for step in include.steps_with_operands():
            way = (*way, _bare(step))
            columns[way] = (*columns.get(way, ()), *step.columns)
    return [View(document.name, (*way[:-1], replace(way[-1], columns=each))) for way, each in columns.items()]


def _bare(input: Input) -> Input:
    return replace(input, columns=())


def _in_fitting_batches(
    batches: Iterable[pa.Table], build: Callable[[pa.Table, Room], Images], view: str, options: ScanOptions
) -> Iterator[Images]:
    """Builds as many roots at once as there is room for, going by the last batch."""
    count = _FIRST_ROOTS
    for roots in batches:
        while roots.num_rows:
            some = roots.slice(0, count)
            room = Room(options.sort_bytes if some.num_rows > 1 else MAX_DOCUMENT_BYTES)
            try:
                images = build(some, room)
            except NoRoom:
                if some.num_rows == 1:
                    raise _too_large(view) from None
                count = max(1, some.num_rows // 4)
                continue
            yield images
            roots = roots.slice(some.num_rows)
            if some.num_rows == count and 3 * room.used < options.sort_bytes:
                count = min(2 * count, _MOST_ROOTS)


def _too_large(view: str) -> Halt:
    return Halt(
        Reason.LIMIT,
        f"A document of the view {view} takes more than {MAX_DOCUMENT_BYTES:,} bytes. "
        f"Give each list in views.{view}.include a `limit`, and restart.",
    )


class _Builder:
    """Builds documents at one snapshot. It holds whole inputs in memory while they take less than `may_hold` bytes."""

    def __init__(
        self, document: Document, snapshot: Snapshot, cost: Cost, recent: RecentLookups, may_hold: int
    ) -> None:
        self.document, self._pins, self._cost, self._may_hold = document, snapshot.pins, cost, may_hold
        self._recent = recent
        self._tables: dict[str, LanceTable | None] = {}
        self._hops: dict[tuple[Input, Input], Hop | None] = {}
        self._shown = [stored for stored, _ in document.root.columns]

    def roots(self, options: ScanOptions) -> Iterator[pa.Table]:
        """Every root after `options.after_key`, in order."""
        root = self.document.root
        if table := self._table(root):
            wanted = ScanOptions(
                hidden_after=frozenset(column.name for column in table.columns).difference(self._shown),
                after_key=options.after_key,
                where_after=root.where,
                max_rows=_MOST_ROOTS,
                max_bytes=options.sort_bytes // 2,
                sort_bytes=options.sort_bytes,
            )
            yield from (emit.after for emit in table_rows(table, wanted, self._cost) if emit.after)

    def by_id(self, ids: pa.Array, room: Room) -> tuple[pa.Table | None, Mask]:
        """The document of each id, with a row of nulls for one that has none, and which have one."""
        table = self._table(self.document.root)
        rows = table and self._rows(table, self.document.root, ())
        found = rows and rows.by_id(ids)
        if not rows or not found:
            return None, np.zeros(len(ids), bool)
        at = pc.index_in(ids, value_set=contiguous(found["id"]))
        exists = at.is_valid().to_numpy(zero_copy_only=False)
        roots, again = rows.fetch(found[PLACE].take(at.drop_null()).to_numpy(), self._shown, room)
        documents = self.build(roots.take(again), room)
        return pick(documents, np.where(exists, np.cumsum(exists) - 1, -1)), exists

    def build(self, roots: pa.Table, room: Room) -> pa.Table:
        document, ids = self.document, contiguous(roots["id"])
        room.use(roots.nbytes)
        columns = {name: roots[stored].cast(document.type_of(name)) for stored, name in document.root.columns}
        for include in document.includes:
            field = IncludeAtSnapshot(
                document.name, include, document.type_of(include.name), self._hops_of(include)
            )
            columns[include.name] = field.values(ids, room)
        return pa.table(columns)

    def _hops_of(self, include: IncludePlan) -> list[Hop] | None:
        hops: list[Hop] = []
        for pair in _pairs(include):
            if pair not in self._hops:
                self._hops[pair] = self._open(pair)
            if (hop := self._hops[pair]) is None:
                return None
            hops.append(hop)
        return hops

    def _open(self, pair: tuple[Input, Input]) -> Hop | None:
        """A hop serves every include that takes it, so it has the columns of all those that end with it."""
        edge_table, node_table = map(self._table, pair)
        if not (edge_table and node_table):
            return None
        ending = [
            each for each in self.document.includes if _pairs(each)[-1] == pair and self._has_rows(each)
        ]
        edges = self._rows(edge_table, pair[0], _read(ending, on_edge=True))
        nodes = self._rows(node_table, pair[1], _read(ending, on_edge=False))
        room = Room(self._may_hold)
        with suppress(NoRoom):
            held = HeldHop(
                pair[0], edges.whole(_shown(ending, -2), room), nodes.whole(_shown(ending, -1), room)
            )
            self._may_hold -= room.used
            return held
        return LookedUpHop(edges, nodes)

    def _rows(self, table: LanceTable, input: Input, carried: Iterable[str]) -> Rows:
        recent = self._recent.of(input.type_id, self._pins[input.type_id].state)
        return Rows(table, input, carried, recent, self._cost)

    def _has_rows(self, include: IncludePlan) -> bool:
        return all(map(self._table, include.steps))

    def _table(self, input: Input) -> LanceTable | None:
        """None if it has no rows."""
        if input.type_id not in self._tables:
            table = open_rows(self._pins.get(input.type_id))
            assert isinstance(table, LanceTable | None)
            self._tables[input.type_id] = table
        return self._tables[input.type_id]


def _pairs(include: IncludePlan) -> list[tuple[Input, Input]]:
    """Each edge of the path with the node after it, whatever they show."""
    steps = [_bare(step) for step in include.steps]
    return list(zip(steps[::2], steps[1::2], strict=True))


def _read(includes: list[IncludePlan], *, on_edge: bool) -> list[str]:
    return [name for include in includes for name in include.columns_read(on_edge=on_edge)]


def _shown(includes: list[IncludePlan], step: int) -> list[str]:
    return [stored for include in includes for stored, _ in include.steps[step].columns]
