"""The commits that formats 14 to 18 have moved out of the manifest, into files under `__history`."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from lance.file import LanceFileReader

from ..model import Commit
from ..storage import Storage
from ..storage_errors import Missing
from . import packed
from .format_version import decoding, unexpected_layout
from .schema_ir import GraphSchema, parse_schema_ir
from .state import ManifestState, SchemaRef

_BLOCK_ID = re.compile(r"hb1\.([0-9A-Z]{26})\.(\d{1,5})\.[0-9A-Z]{26}")
_RANGE = re.compile(r"(\d+)-(\d+)\.lance")
_SCHEMA_HEADER = struct.Struct("<8s3Q")


@dataclass(frozen=True)
class _Record:
    commit: Commit
    schema_hash: str | None
    path: str
    row: int


class CommitArchive:
    """Finds archived commits. The files never change, so the last one read and all legacy ones are cached."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._root = f"{storage.root}/__history"
        self._last: dict[str, _Record] = {}
        self._legacy: dict[str, _Record] = {}
        self._legacy_read: set[str] = set()
        self._tables: tuple[str, pa.Table] | None = None

    def commit(self, id: str) -> Commit | None:
        record = self._find(id)
        return record and record.commit

    def state(self, id: str) -> ManifestState | None:
        record = self._find(id)
        if record is None:
            return None
        with decoding(record.path):
            if self._tables is None or self._tables[0] != record.path:
                self._tables = record.path, self._read(record.path, None)
            tables = self._tables[1]["tables"]
            if [(f.name, f.type) for f in tables.type.value_type] != list(packed.TABLE_FIELDS.items()):
                raise ValueError("the column tables has other fields than this format has")
            entries = packed.entries(tables[record.row].as_py())
        return ManifestState(record.commit, entries, schema=self.schema(record.schema_hash))

    def schema(self, hash: str | None) -> SchemaRef | None:
        return SchemaRef(hash, partial(self._read_schema, hash)) if hash else None

    def _find(self, id: str) -> _Record | None:
        if record := self._last.get(id) or self._legacy.get(id):
            return record
        for path in self._candidate_files(id):
            self._last = self._records(path)
            if id in self._last:
                return self._last[id]
        if not _BLOCK_ID.fullmatch(id):
            # An upgrade writes each branch's commits in order, so recent ones are in the later files.
            names = [n for n in self._storage.list(f"{self._root}/legacy/data") if n.endswith(".lance")]
            for name in sorted(set(names) - self._legacy_read, key=lambda n: (len(n), n), reverse=True):
                self._legacy |= self._records(f"{self._root}/legacy/data/{name}")
                self._legacy_read.add(name)
                if id in self._legacy:
                    return self._legacy[id]
        return None

    def _candidate_files(self, id: str) -> Iterator[str]:
        """The files that can hold the commit. A block is stored whole, or as ranges that may overlap."""
        address = _BLOCK_ID.fullmatch(id)
        if address is None:
            path = f"{self._root}/singletons/{hashlib.sha256(id.encode()).hexdigest()}.lance"
            if self._storage.exists(path):
                yield path
            return
        folder, slot = f"{self._root}/blocks/{address[1]}", int(address[2])
        if self._storage.exists(f"{folder}/all.lance"):
            yield f"{folder}/all.lance"
        ranges = [
            (int(m[1]), int(m[2]), m[0]) for m in map(_RANGE.fullmatch, self._storage.list(folder)) if m
        ]
        yield from (f"{folder}/{name}" for first, last, name in sorted(ranges) if first <= slot <= last)

    def _records(self, path: str) -> dict[str, _Record]:
        with decoding(path):
            stored = self._read(path, ["graph_commit_id", "record"])
            packed.check_record(stored["record"].type, packed.COMMIT_FIELDS)
            return {
                row["id"]: _Record(packed.commit(row), row["schema_content_hash"], path, index)
                for index, row in enumerate(packed.unpack(stored, "graph_commit_id"))
            }

    def _read(self, path: str, columns: list[str] | None) -> pa.Table:
        try:
            with self._storage.translating(path):
                reader = LanceFileReader(path, self._storage.options, columns)
                stored = reader.read_all().to_table()
                stored.validate(full=True)
                return stored
        except Missing as missing:
            self._storage.require_root()
            raise unexpected_layout(self._root, f"the file {path} has gone") from missing

    def _read_schema(self, hash: str) -> GraphSchema:
        if not re.fullmatch("[0-9a-f]{64}", hash):
            raise unexpected_layout(self._root, "a commit names its schema by something other than a digest")
        path = f"{self._root}/schemas/{hash}.schema"
        data = self._storage.read(path) or b""
        with decoding(path):
            if hashlib.sha256(data).hexdigest() != hash or len(data) < _SCHEMA_HEADER.size:
                raise ValueError("the schema is missing or does not match its digest")
            magic, *lengths = _SCHEMA_HEADER.unpack_from(data)
            if magic != b"OGSC0001" or _SCHEMA_HEADER.size + sum(lengths) != len(data):
                raise ValueError("the header is unknown")
            return parse_schema_ir(data[len(data) - lengths[2] :])
