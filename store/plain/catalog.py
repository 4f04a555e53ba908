"""Lance's own catalog of a folder, which says where the tables of its namespaces are."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from ..errors import Gap, Unreachable, corrupt
from ..lance.dataset import Dataset, Version
from ..lance.latest_version import LatestVersionPoller
from ..lance.table import LanceTable
from ..model import Cost, Kind, Type
from ..storage import Storage

CATALOG = "__manifest"
_COLUMNS = ("object_id", "object_type", "location")
# A graph's `__manifest` began as a copy of Lance's. Each of its formats adds one of these columns.
_GRAPH_COLUMNS = ("table_key", "record")


class Catalog:
    """The Lance table `__manifest`, with a row for each namespace and each table that was made through it."""

    def __init__(self, storage: Storage) -> None:
        self._dataset = Dataset(storage, f"{storage.root}/{CATALOG}")
        self._poller = LatestVersionPoller(self._dataset)
        self._lock = threading.Lock()
        self._fingerprint: str | None = None  # Of the version that was read last.
        self._tables: Mapping[str, str] | None = None

    def is_lances(self) -> bool:
        """False for a graph's `__manifest`, and for one that has no version."""
        number = self._dataset.latest()
        return number is not None and _is_catalog(self._dataset.version(number))

    def tables(self) -> Mapping[str, str]:
        """Each table's path from the folder, by its whole name, such as `shop$orders`."""
        with self._lock:
            if self._tables is None or not self._poller.is_unchanged():
                self._refresh()
            return self._tables or {}

    def _refresh(self) -> None:
        # If a read fails, the next call must not take the old tables for those of the new version.
        known, self._tables = self._tables, None
        version, _ = self._poller.advance()
        if version is None and self._fingerprint is not None:
            raise Unreachable(
                f"{self._dataset.root} has no version any more. Check the volume or the bucket."
            )
        fingerprint = version.fingerprint if version else None
        if known is None or fingerprint != self._fingerprint:
            known = _tables_in(version) if version else {}
        self._fingerprint, self._tables = fingerprint, known


def _is_catalog(version: Version) -> bool:
    names = {field.name for field in version.fields}
    return names.issuperset(_COLUMNS) and names.isdisjoint(_GRAPH_COLUMNS)


def _tables_in(version: Version) -> dict[str, str]:
    tables: dict[str, str] = {}
    try:
        if not _is_catalog(version):
            raise corrupt(f"{version.dataset.root} is not a catalog of Lance namespaces")
        catalog = LanceTable.as_stored(Type(Kind.TABLE, CATALOG, CATALOG), version)
        columns = [column for column in catalog.columns if column.name in _COLUMNS]
        for _, rows in catalog.scan(catalog.fragments, columns, Cost()):
            for row in rows.to_pylist():
                if row["object_type"] == "table" and row["location"]:
                    tables[row["object_id"]] = row["location"].rstrip("/")
    except Gap as gap:  # No change is lost: the next version lists every table too.
        raise Unreachable(f"{gap} Try again.") from gap
    return tables
