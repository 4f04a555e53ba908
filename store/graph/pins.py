"""Turns a manifest's entries into pins, and opens them as tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from ..columns import image_names
from ..errors import Halt, Reason, corrupt
from ..model import Column, Kind, Pin, Role, Type
from ..storage import Storage
from ..tables.dataset import Dataset
from ..tables.schema import Field
from ..tables.table import LanceTable
from .contract import Contract
from .state import Entry, TableId

MAX_TYPES = 2000
_PROPERTY_ID = "omnigraph.stable_property_id"

_Shape = tuple[tuple[Column, ...], dict[str, Field]]


class Pins:
    """Keeps what consecutive snapshots share: datasets, types, pins and columns."""

    def __init__(self, storage: Storage, read_contract: Callable[[], Contract]) -> None:
        self._storage = storage
        self._read_contract = read_contract
        self.contract = read_contract()
        self._datasets: dict[tuple[str, str | None], Dataset] = {}
        self._latest: dict[TableId, tuple[Entry, Pin]] = {}
        self._shapes: dict[TableId, tuple[tuple[Field, ...], _Shape]] = {}
        self._unknown: set[TableId] = set()

    def of(self, entries: Mapping[TableId, Entry]) -> dict[str, Pin]:
        if len(entries) > MAX_TYPES:
            raise Halt(Reason.LIMIT, f"The graph has {len(entries):,} types; the limit is {MAX_TYPES:,}.")
        if unknown := entries.keys() - self.contract.key_properties.keys() - self._unknown:
            # The schema files hold the current types only, so one that is missing may be new.
            self.contract = self._read_contract()
            self._unknown |= unknown
        pins = [self._pin(id, entry) for id, entry in entries.items()]
        pins.sort(key=lambda pin: (pin.type.kind is Kind.EDGE, pin.type.id))
        return {pin.type.id: pin for pin in pins}

    def _pin(self, id: TableId, entry: Entry) -> Pin:
        known = self._latest.get(id)
        if known and known[0] == entry:
            return known[1]
        if id in self._unknown and id not in self.contract.key_properties:
            self.contract = self._read_contract()  # The schema files are replaced after the publish.
        contract = self.contract
        ends = contract.ends.get(id)
        ends = ends and (contract.type_id(ends[0]), contract.type_id(ends[1]))
        type = Type(entry.kind, contract.type_id(id), entry.name, ends=ends)
        pin = Pin(
            type, (entry.path, entry.ref, entry.version), entry.rows, partial(self._open, id, entry, type)
        )
        self._latest[id] = entry, pin
        return pin

    def _open(self, id: TableId, entry: Entry, type: Type) -> LanceTable:
        place = entry.path, entry.ref
        if place not in self._datasets:
            if ".." in f"{entry.path}/{entry.ref}".split("/"):
                raise corrupt(f"The manifest places {entry.name} outside the graph, at {entry.path}")
            self._datasets[place] = Dataset(self._storage, f"{self._storage.root}/{entry.path}", entry.ref)
        version = self._datasets[place].version(entry.version)
        if version.rows != entry.rows:
            raise Halt(
                Reason.AUDIT,
                f"The graph's manifest counts {entry.rows:,} rows of {entry.name}, but {version.label} holds "
                f"{version.rows:,}. Check the graph with the engine, or restore it from a backup.",
            )
        known = self._shapes.get(id)
        if known is None or known[0] is not version.fields:
            keys = self.contract.key_properties.get(id, {})
            known = self._shapes[id] = version.fields, _shape(entry.kind, version.fields, keys, version.label)
        columns, fields = known[1]
        return LanceTable(type, version, columns, columns[:1], fields)


def _shape(kind: Kind, stored: tuple[Field, ...], keys: Mapping[str, str], label: str) -> _Shape:
    by_name = {field.name: field for field in stored}
    system = ("id", "src", "dst") if kind is Kind.EDGE else ("id",)
    if not by_name.keys() >= set(system):
        raise corrupt(f"The columns {', '.join(system)} are not all in {label}")
    fields = {name: by_name.pop(name) for name in system}
    columns = [
        Column(name, field.type, False, Role.KEY if name == "id" else Role.ENDPOINT, name, True)
        for name, field in fields.items()
    ]
    for name, field in zip(image_names(list(by_name)), by_name.values(), strict=True):
        id = field.metadata.get(_PROPERTY_ID)  # Release 0.9 wrote none.
        role = Role.KEY_PROPERTY if (id in keys if id else field.name in keys.values()) else Role.PROPERTY
        declared = field.name if name != field.name else None
        columns.append(Column(name, field.type, field.nullable, role, id, id is not None, declared))
        fields[name] = field
    return tuple(columns), fields
