"""A fragment: some rows of a table, the files that hold them, and which of them are deleted."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import FrozenBitMap

from ..errors import corrupt
from ..model import Cost
from ..storage import Storage
from ..storage_errors import Missing
from . import protos
from .pages import ColumnPages, FilePages

#: Where a version keeps its files: base id -> (path, whether it is a dataset's root). None is its own.
Bases = Mapping[int | None, tuple[str, bool]]

_BITMAP = 1
_ON_THIS_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_ROW_TRACKING = ("row_ids", "row_ids_file", "updated_at", "updated_at_file", "created_at", "created_at_file")


class Fragment:
    """Versions share the object for a fragment that did not change, so `is` is a cheap first test."""

    def __init__(self, raw: bytes, bases: Bases) -> None:
        self._proto = proto = protos.Fragment.FromString(raw)
        self.raw, self._bases = raw, bases
        self._deleted: FrozenBitMap | None = None
        self.id: int = proto.id
        self.physical_rows: int = proto.physical_rows
        self.rows: int = proto.physical_rows - proto.deletion_file.rows

    @cached_property
    def files(self) -> tuple[str, ...]:
        """The whole paths of the data files: two bases can hold the same relative name."""
        return tuple(self._path(file) for file in self._proto.files)

    @cached_property
    def deletion_file(self) -> str | None:
        """The path of the deleted offsets. Those that are inline, in the manifest, get such a name too."""
        if not self._proto.HasField("deletion_file"):
            return None
        file = self._proto.deletion_file
        suffix = "bin" if file.file_type == _BITMAP else "arrow"
        return f"{self._base(file)[0]}/_deletions/{self.id}-{file.read_version}-{file.id}.{suffix}"

    @property
    def file_bytes(self) -> int:
        return sum(file.size for file in self._proto.files)

    @property
    def row_ids(self) -> bytes:
        return self._proto.row_ids

    @property
    def has_overlays(self) -> bool:
        return bool(self._proto.overlays)

    def same_as(self, other: Fragment) -> bool:
        twins = self is other or (self.raw == other.raw and self._bases == other._bases)
        return twins or self.layout == other.layout

    def same_values_as(self, other: Fragment) -> bool:
        """A quick test that the two differ at most in which rows are deleted. False means unknown."""
        ours, theirs = self._proto, other._proto
        same_files = ours.files == theirs.files and self._bases == other._bases
        return same_files and ours.overlays == theirs.overlays and ours.row_ids == theirs.row_ids

    @property
    def layout(self) -> Hashable:
        """Equal for fragments that are the same in every file, whichever branch lists them."""
        return self.contents, self.deletion_file

    @cached_property
    def contents(self) -> Hashable:
        """Equal for fragments that differ at most in which rows are deleted."""
        fields = sorted({field for file in self._proto.files for field in file.fields})
        return self.storage(fields), self._overlays(None)

    def storage(self, fields: Sequence[int]) -> Hashable:
        """Identifies where these fields are stored. Data files never change, so equal storage means equal values."""
        places = self._places
        return tuple(places.get(field) for field in fields), self._overlays(fields)

    def place_of(self, field_id: int) -> tuple[str, int] | None:
        """The name of the data file that holds a leaf field, and the field's column in it. None if no file does.

        The name has no folder, so it stays the same when the table is copied or moved. Overlays are not considered.
        """
        if field_id not in self._places:
            return None
        path, column = self._places[field_id]
        return path.rpartition("/")[2], column

    def holds(self, fields: Sequence[int]) -> bool:
        return any(field in self._places for field in fields) or bool(self._overlays(fields))

    def file_of(self, fields: Sequence[int]) -> tuple[int, int]:
        """The size of the file that holds a column, and how many fields share it."""
        for file in self._proto.files:
            if not set(fields).isdisjoint(file.fields):
                return file.size, len(file.fields)
        return 0, 1

    def pages(self, fields: Sequence[int], storage: Storage, cost: Cost) -> list[ColumnPages]:
        """How these fields are stored. A field that no file holds is left out."""
        found: list[ColumnPages] = []
        places = [self._places[field] for field in fields if field in self._places]
        for path, file in zip(self.files, self._proto.files, strict=True):
            if indices := [index for holder, index in places if holder == path and index >= 0]:
                if path not in self._pages:  # Each delete makes a new fragment of the same files.
                    self._pages[path] = storage.caches.pages.get(path) or FilePages(storage, path, file.size)
                    storage.caches.pages.put(path, self._pages[path])
                found += self._pages[path].columns(indices, cost)
        return found

    def sole_file(self, columns: Sequence[Sequence[int]]) -> tuple[str, int] | None:
        """The path and size of the only file, if it holds just the columns with these field ids, in this order."""
        if len(self._proto.files) != 1 or self.has_overlays:
            return None
        file = self._proto.files[0]
        indices = [index for index in file.column_indices[:] if index >= 0]
        if not indices or indices != list(range(len(indices))):
            return None
        return (self.files[0], file.size) if _are_the_columns(file.fields[:], columns) else None

    def deleted(self, storage: Storage, cost: Cost) -> FrozenBitMap:
        """The offsets of the deleted rows."""
        if self._deleted is None:
            path = self.deletion_file
            self._deleted = self._cached_deleted(path, storage, cost) if path else FrozenBitMap()
        return self._deleted

    def undeleted(self) -> Fragment:
        """The fragment with all of its physical rows, and without stable row ids."""
        return Fragment(self.without_row_ids(deletions=False), self._bases)

    @property
    def undeleted_raw(self) -> bytes:
        """Equal for fragments of versions with the same bases only if they differ at most in which rows are deleted."""
        return self._without_deletions().SerializeToString() if self.deletion_file else self.raw

    def renumbered(self, id: int) -> Fragment:
        """The fragment with all of its physical rows, under another id."""
        proto = self._without_deletions()
        proto.id = id
        return Fragment(proto.SerializeToString(), self._bases)

    def _without_deletions(self) -> Any:
        proto = protos.Fragment.FromString(self.raw)
        proto.ClearField("deletion_file")
        return proto

    def without_row_ids(self, *, deletions: bool) -> bytes:
        """The fragment without stable row ids, so that Lance addresses its rows by offset."""
        proto = protos.Fragment()
        proto.CopyFrom(self._proto)
        for name in _ROW_TRACKING if deletions else (*_ROW_TRACKING, "deletion_file"):
            proto.ClearField(name)
        return proto.SerializeToString()

    def _cached_deleted(self, path: str, storage: Storage, cost: Cost) -> FrozenBitMap:
        """Versions that are read at the same time may each have an object of their own for this fragment."""
        caches = storage.caches
        with caches.reading[path]:
            if (deleted := caches.deletions.get(path)) is None:
                deleted = self._read_deleted(path, storage, cost)
            if len(deleted) != self.physical_rows - self.rows or (
                deleted and deleted.max() >= self.physical_rows
            ):
                raise corrupt(f"The deletion file {path} does not match its table's manifest")
            caches.deletions.put(path, deleted)
        return deleted

    def _read_deleted(self, path: str, storage: Storage, cost: Cost) -> FrozenBitMap:
        file = self._proto.deletion_file
        data = file.inline or _read_deletion_file(path, storage, cost)
        try:
            if file.inline or file.file_type == _BITMAP:
                deleted = FrozenBitMap.deserialize(data)
            else:
                offsets = pa.ipc.open_file(data, options=_ON_THIS_THREAD).read_all()
                offsets.validate(full=True)
                # A bitmap is built faster from sorted values.
                rising = np.sort(offsets.column(0).to_numpy().astype(np.uint32))
                deleted = FrozenBitMap(array("I", rising.tobytes()))
        except (pa.ArrowException, ValueError, OSError, IndexError) as error:
            raise corrupt(f"Cannot decode the deletion file {path}: {error}") from error
        return deleted

    @cached_property
    def _pages(self) -> dict[str, FilePages]:
        return {}

    @cached_property
    def _places(self) -> dict[int, tuple[str, int]]:
        places: dict[int, tuple[str, int]] = {}
        for path, file in zip(self.files, self._proto.files, strict=True):
            # The oldest file format has no column indices, and finds a column by its field id.
            for field, index in zip(file.fields[:], file.column_indices[:] or file.fields, strict=False):
                places[field] = (path, index)
        return places

    def _overlays(self, fields: Sequence[int] | None) -> Hashable:
        return tuple(
            (self._path(overlay.file), overlay.SerializeToString())
            for overlay in self._proto.overlays
            if fields is None or not set(fields).isdisjoint(overlay.file.fields)
        )

    def _path(self, file: Any) -> str:
        base, is_root = self._base(file)
        return f"{base}/data/{file.path}" if is_root else f"{base}/{file.path}"

    def _base(self, file: Any) -> tuple[str, bool]:
        base = self._bases.get(file.base_id if file.HasField("base_id") else None)
        if base is None:
            raise corrupt(f"A manifest of {self._bases[None][0]} names a base path that it does not list")
        return base


def _read_deletion_file(path: str, storage: Storage, cost: Cost) -> bytes:
    data = storage.read(path)
    if data is None:
        raise Missing(f"The deletion file {path} is missing")
    cost.reads += 1
    cost.bytes += len(data)
    return data


def _are_the_columns(held: Sequence[int], columns: Sequence[Sequence[int]]) -> bool:
    """Whether a file's field ids come in the order of the columns' ids, and include the last of each column."""
    ahead = chain.from_iterable(columns)
    in_order = all(id in ahead for id in held)  # Each test uses up the iterator as far as its match.
    return in_order and {ids[-1] for ids in columns}.issubset(held)
