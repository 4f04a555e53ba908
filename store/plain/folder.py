"""A LanceDB folder as a source."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from .. import clock
from ..concurrently import for_each
from ..errors import Halt, NoBranch, NoSource
from ..lance.dataset import Dataset
from ..model import Commit, Identity, Source
from ..storage import Storage, is_empty_folder, is_openable
from .catalog import CATALOG, Catalog
from .keys import Keys
from .table import PlainTable

log = logging.getLogger("omnifeed")

SUFFIX = ".lance"
_SETTLE_NS = 2_000_000_000
_RELIST_SECONDS = 2.0  # A network volume may report an old modification time.


class Folder(Source):
    """A LanceDB folder. Each table, in a namespace or not, is a partition with a history of its own."""

    def __init__(
        self, storage: Storage, name: str, branch: str, keys: Keys, *, was_empty: bool = False
    ) -> None:
        self.name, self.remote = name, storage.remote
        self.identity, self.location = Identity("folder", name, branch), storage.location
        self._storage, self._branch, self._keys = storage, branch, keys
        self._was_empty = was_empty
        self._tables: dict[str, PlainTable] = {}
        self._paths: dict[str, str] = {}
        self._catalog = Catalog(storage)
        self._admits: Callable[[str], bool] | None = None
        self._not_admitted: set[str] = set()
        self._warned_of: set[str] = set()
        # The folder's modification time when it was last listed, and until when that listing may be reused.
        self._listed: tuple[int | None, float] = None, 0.0

    def partitions(self) -> Mapping[str, PlainTable]:
        modified, known = self._settled_time(), self._tables
        if self._is_listing_current(modified):
            return known
        paths = self._list()
        unknown = [name for name, path in paths.items() if not self._is_open(known.get(name), path)]
        if not unknown and len(paths) == len(known):
            self._listed = modified, clock.monotonic() + _RELIST_SECONDS if modified else 0.0
            return known
        opened = known | for_each(unknown, lambda name: self._table(name, paths[name]), remote=self.remote)
        tables = {name: table for name in paths if (table := opened[name])}
        if known.keys() - tables.keys():
            self._storage.caches.reset(self._storage.root)
        self._tables, self._paths = tables, paths
        return tables

    def admit_from_namespaces(self, admits: Callable[[str], bool] | None) -> None:
        self._admits, self._listed = admits, (None, 0.0)

    def not_admitted(self) -> Collection[str]:
        self.partitions()
        return self._not_admitted

    def forget(self, partition: str) -> None:
        self._tables = {name: table for name, table in self._tables.items() if name != partition}
        self._listed = None, 0.0

    def location_of(self, partition: str) -> str:
        return f"{self._storage.root}/{self._paths.get(partition, partition + SUFFIX)}"

    def is_in_place(self, location: str | None, partitions: Collection[str]) -> bool:
        """Without a location, only a folder that has none of those tables can be told apart."""
        if location:
            return location == self.location
        tables = self.partitions().keys()
        return not (tables and partitions and tables.isdisjoint(partitions))

    def is_moved_from(self, offsets: Mapping[str, Commit]) -> bool:
        """One known table is not enough, since it may have been copied into a folder of other tables."""
        tables = self.partitions()
        known = {name for name in offsets.keys() & tables.keys() if tables[name].has_version(offsets[name])}
        others = [
            name
            for name in offsets.keys() - known
            if name not in tables or tables[name].rules_out(offsets[name])
        ]
        return len(known) > len(others)

    def is_keyed_by_settings(self) -> bool:
        return True

    def is_cleaned_up_routinely(self) -> bool:
        return True

    def may_be_unmounted(self) -> bool:
        return self._was_empty and not self.partitions()

    def _settled_time(self) -> int | None:
        """The modification time of a folder on a disk. None while it is so recent that a change might not move it."""
        with suppress(OSError):
            if (
                not self.remote
                and clock.time_ns() - (modified := os.stat(self._storage.root).st_mtime_ns) > _SETTLE_NS
            ):
                return modified
        return None

    def _is_listing_current(self, modified: int | None) -> bool:
        listed_at, until = self._listed
        if modified != listed_at or clock.monotonic() >= until:
            return False
        return not any(table.dropped for table in self._tables.values())

    def _is_open(self, table: PlainTable | None, path: str) -> bool:
        """A table of a namespace that is made again gets another path."""
        return table is not None and not table.dropped and self._paths.get(table.name) == path

    def _list(self) -> dict[str, str]:
        """The path of each table from the folder, by the table's name."""
        storage = self._storage
        entries = storage.list(storage.root)
        if not entries and not storage.remote and not storage.exists(storage.root):
            storage.require_root()
        paths = {entry.removesuffix(SUFFIX): entry for entry in entries if entry.endswith(SUFFIX)}
        paths |= self._in_namespaces(paths) if CATALOG in entries else {}
        return {name: path for name, path in paths.items() if self._can_follow(name, path)}

    def _in_namespaces(self, own: Mapping[str, str]) -> dict[str, str]:
        """The catalog can list the folder's `own` tables too. They keep the names of their directories."""
        taken, admits = set(own.values()), self._admits
        listed = self._catalog.tables()
        found = {name: path for name, path in listed.items() if name not in own and path not in taken}
        admitted = {name: path for name, path in found.items() if admits is None or admits(name)}
        self._not_admitted = found.keys() - admitted.keys()
        return admitted

    def _can_follow(self, name: str, path: str) -> bool:
        problem = _problem_with(name, path)
        if problem and path not in self._warned_of:
            self._warned_of.add(path)
            log.warning("%a in %s is left out, since %s.", path, self._storage.root, problem)
        return problem is None

    def _table(self, name: str, path: str) -> PlainTable | None:
        storage = self._storage.under(path)
        with suppress(Halt):  # The table meets the same error when it is read, and then halts alone.
            if not storage.remote and not storage.exists(f"{storage.root}/_versions"):
                return None  # A file, or a folder that is no table.
            if Dataset(storage, storage.root).latest() is None:
                return None  # Its first version is still being written.
        try:
            return PlainTable(storage, name, self._branch, self._keys, in_folder=True)
        except NoBranch:
            return None


def _problem_with(name: str, path: str) -> str | None:
    if not name or not is_openable(path):
        return "a table's name must be UTF-8 text without control characters. Rename it to have it published"
    if "://" in path or not {"", ".."}.isdisjoint(path.split("/")):
        return "it is outside the folder. Follow it with a connector of its own"
    return None


def open_plain(storage: Storage, name: str, entries: Sequence[str], branch: str, keys: Keys) -> Source:
    source = _table_or_folder(storage, name, entries, branch, keys)
    source.default_keys = keys.defaults
    return source


def _table_or_folder(storage: Storage, name: str, entries: Sequence[str], branch: str, keys: Keys) -> Source:
    if "_versions" in entries and Dataset(storage, storage.root).latest() is not None:
        return PlainTable(storage, name, branch, keys)
    named_as_tables = any(entry.endswith(SUFFIX) for entry in entries)
    if named_as_tables or CATALOG in entries or _may_gain_tables(storage, entries, keys):
        folder = Folder(storage, name, branch, keys, was_empty=not named_as_tables)
        if not folder.partitions():
            log.warning(
                "The folder %s has no tables yet. If you expected some, check the path.", storage.root
            )
        return folder
    raise _no_source(storage, entries)


def _no_source(storage: Storage, entries: Sequence[str]) -> NoSource:
    graphs = [entry for entry in entries if entry.endswith(".omni")]
    hint = f"Did you mean {storage.root}/{graphs[0]}?" if graphs else "Check the path."
    found = (
        "is not an OmniGraph graph, a Lance table or a LanceDB folder"
        if entries
        else "is missing, empty or not a folder"
    )
    return NoSource(f"{storage.root} {found}. {hint}")


def _may_gain_tables(storage: Storage, entries: Sequence[str], keys: Keys) -> bool:
    """Whether this is an empty folder, and not a graph or a table that is missing."""
    if storage.root.lower().endswith((SUFFIX, ".omni")):
        return False
    if not is_empty_folder(entries):
        return False
    # Object storage has no empty folders, so only a key shows that tables are expected at a path with nothing in it.
    return bool(keys.named) if storage.remote else os.path.isdir(storage.root)
