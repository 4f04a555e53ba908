"""Turns a manifest's entries into pins, and opens them as tables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Set
from functools import partial

from ..errors import Gap, Halt, Reason, corrupt
from ..lance import stand_in
from ..lance.dataset import Dataset, Version
from ..lance.schema import Field
from ..lance.table import LanceTable
from ..model import MAX_TYPES, Kind, Pin, Type
from ..storage import Storage
from .columns import TableColumns, table_columns
from .format_version import USE_THE_SERVER, decoding, unexpected_layout
from .schema_ir import GraphSchema, TableId, parse_schema_ir
from .state import Entry, ManifestState


class Pins:
    """Builds the pins of snapshots, and caches what they share: datasets, types, pins and columns.

    `check_fork` raises if the Lance branch of that name may belong to a recreated branch of the graph.
    """

    def __init__(self, storage: Storage, head: ManifestState, check_fork: Callable[[str], None]) -> None:
        self._storage = storage
        self._check_fork = check_fork
        graph_schema = head.schema.read() if head.schema else self._read_root_schema(head)
        if graph_schema is None:
            raise corrupt(f"The schema file {storage.root}/_schema.ir.json is missing")
        self.graph_schema = graph_schema  # Every type met so far, dropped ones included.
        self._schemas: set[Hashable] = {head.schema and head.schema.key}
        self._datasets: dict[tuple[str, str | None], Dataset] = {}
        self._latest: dict[TableId, tuple[Entry, Pin]] = {}
        self._columns: dict[TableId, tuple[tuple[Field, ...], object, TableColumns]] = {}

    def of(self, state: ManifestState) -> dict[str, Pin]:
        entries = state.entries
        if len(entries) > MAX_TYPES:
            raise Halt(
                Reason.LIMIT,
                f"The graph has {len(entries):,} types; the limit is {MAX_TYPES:,}. Split the graph.",
            )
        changed = {id: e for id, e in entries.items() if id not in self._latest or self._latest[id][0] != e}
        self._learn_types(state, changed.keys())
        for id, entry in changed.items():
            self._latest[id] = entry, self._pin(id, entry, state.verified)
        pins = [self._latest[id][1] for id in entries]
        pins.sort(key=lambda pin: (pin.type.kind is Kind.EDGE, pin.type.id))
        return {pin.type.id: pin for pin in pins}

    def clear_table_caches(self) -> None:
        for dataset in list(self._datasets.values()):
            dataset.clear_cache()

    def _learn_types(self, state: ManifestState, changed: Set[TableId]) -> None:
        """Reads the commit's schema, if it may describe a type that has not been met."""
        if state.schema and state.schema.key not in self._schemas:
            self._merge_schema(state.schema.read())
            self._schemas.add(state.schema.key)
        elif not state.schema and changed - self.graph_schema.key_properties.keys():
            # The schema files at the root are replaced after the commit, so a type that was missing may be
            # there now.
            self._merge_schema(self._read_root_schema(state))

    def _read_root_schema(self, state: ManifestState) -> GraphSchema | None:
        path = f"{self._storage.root}/_schema.ir.json"
        text = self._storage.read(path)
        with decoding(path, verified=state.verified):
            return None if text is None else parse_schema_ir(text)

    def _merge_schema(self, graph_schema: GraphSchema | None) -> None:
        if graph_schema is None:
            return
        if graph_schema.domain != self.graph_schema.domain:
            raise unexpected_layout(self._storage.root, "two schemas name different graphs")
        self.graph_schema = self.graph_schema.including(graph_schema)

    def _pin(self, id: TableId, entry: Entry, verified: bool) -> Pin:
        graph_schema = self.graph_schema
        ends = graph_schema.ends.get(id)
        ends = ends and (graph_schema.type_id(ends[0]), graph_schema.type_id(ends[1]))
        type = Type(entry.kind, graph_schema.type_id(id), entry.name, ends=ends)
        state = entry.path, entry.ref, entry.version
        return Pin(type, state, entry.rows, partial(self._open, id, entry, type, verified))

    def _open(self, id: TableId, entry: Entry, type: Type, verified: bool) -> LanceTable:
        version = self._version(id, entry)
        _check_pinned(version, entry, verified)
        known, keys = self._columns.get(id), self.graph_schema.key_properties.get(id, {})
        if known is None or known[0] is not version.fields or known[1] != keys:
            with decoding(version.label, verified=verified):
                found = table_columns(entry.kind, version.fields, keys, verified=verified)
            known = self._columns[id] = version.fields, keys, found
        columns, fields = known[2]
        return LanceTable(type, version, columns, columns[:1], fields)

    def _version(self, id: TableId, entry: Entry) -> Version:
        place = entry.path, entry.ref
        if place not in self._datasets:
            if ".." in f"{entry.path}/{entry.ref}".split("/"):
                raise corrupt(f"The manifest places {entry.name} outside the graph, at {entry.path}")
            self._datasets[place] = Dataset(self._storage, f"{self._storage.root}/{entry.path}", entry.ref)
        if entry.ref is None:
            return self._version_or_stand_in(self._datasets[place], id, entry)
        try:
            version = self._version_or_stand_in(self._datasets[place], id, entry)
        except Gap:
            self._check_fork(entry.ref)
            raise
        # Checked after the read, because a recreated branch reuses its tables' version numbers.
        self._check_fork(entry.ref)
        return version

    def _version_or_stand_in(self, dataset: Dataset, id: TableId, entry: Entry) -> Version:
        try:
            return dataset.version(entry.version)
        except Gap:
            later = self._latest.get(id, (entry,))[0].version
            if found := stand_in.by_transaction(dataset, entry.version, entry.rows, later):
                return found
            raise


def _check_pinned(version: Version, entry: Entry, verified: bool) -> None:
    """Halts unless the version is what the graph's manifest says. One that stands in has another transaction."""
    if entry.transaction and version.number == entry.version:
        made_by = version.transaction.uuid if version.transaction else None
        if made_by != entry.transaction:
            raise unexpected_layout(
                version.label, f"the transaction is not {entry.transaction}, which its pin names"
            )
    if version.rows != entry.rows:
        advice = (
            "Check the graph with the engine, or restore it from a backup." if verified else USE_THE_SERVER
        )
        raise Halt(
            Reason.AUDIT,
            f"The graph's manifest counts {entry.rows:,} rows of {entry.name}, but {version.label} holds "
            f"{version.rows:,}. {advice}",
        )
