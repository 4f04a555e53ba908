"""Finds the writes that wait in a table's MemWAL, which is Lance's write-ahead log.

A writer appends to the log of a shard, and from time to time flushes those rows as the shard's next generation. A
separate job merges generations into the table, and records the last of each shard in the table's manifest. Until
then LanceDB's readers see the rows, but no version has them, so they cannot be published.
"""

from __future__ import annotations

import json
import uuid
from itertools import count
from typing import Any

import pyarrow as pa
from google.protobuf.message import DecodeError

from ..concurrently import for_each
from ..errors import corrupt
from ..storage import Storage
from ..storage_errors import Missing
from . import protos

#: A shard's id, and the number of one of its generations.
Generation = tuple[str, int]

_MARKER_BYTES = 1024  # An entry that only fences the previous writer takes 200.


def unmerged_generations(storage: Storage, location: str, raw_details: bytes) -> frozenset[Generation]:
    """The generations that hold rows, and are not merged into the version with these details of its MemWAL."""
    details = protos.MemWalDetails.FromString(raw_details)
    merged = {str(uuid.UUID(bytes=each.shard.uuid)): each.generation for each in details.merged}
    folder = f"{location}/_{details.dir_id}_mem_wal" if details.dir_id else f"{location}/_mem_wal"
    shards = [name for name in storage.list(folder) if _is_shard(name)]
    found = for_each(shards, lambda shard: _generations(storage, f"{folder}/{shard}"), remote=storage.remote)
    return frozenset(
        (shard, number)
        for shard, numbers in found.items()
        for number in numbers
        if number > merged.get(shard, 0)
    )


def _is_shard(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False


def _generations(storage: Storage, shard: str) -> list[int]:
    """Those that were flushed, and the next one if the log has rows for it."""
    manifest = _latest_manifest(storage, f"{shard}/manifest")
    numbers = [sstable.generation for sstable in manifest.sstables]
    if _has_rows(storage, f"{shard}/wal", manifest.flushed_position + 1):
        numbers.append(max(manifest.next_generation, 1))
    return numbers


def _latest_manifest(storage: Storage, folder: str) -> Any:
    """The hint may lag, so the versions after it are tried too."""
    latest, path = b"", folder
    for version in count(_hinted_version(storage, folder)):
        data = storage.read(f"{folder}/{_file_stem(version)}.binpb")
        if data is None:
            break
        latest, path = data, f"{folder}/{_file_stem(version)}.binpb"
    try:
        return protos.ShardManifest.FromString(latest)
    except DecodeError as error:
        raise corrupt(f"Cannot decode the MemWAL's manifest {path}") from error


def _hinted_version(storage: Storage, folder: str) -> int:
    try:
        return int(json.loads(storage.read(f"{folder}/version_hint.json") or b"")["version"])
    except (ValueError, LookupError, TypeError):  # A writer does not promise the hint.
        return 1


def _has_rows(storage: Storage, folder: str, position: int) -> bool:
    """Whether an entry from this position on is more than the marker of a new writer."""
    while True:
        try:
            start = storage.read_range(f"{folder}/{_file_stem(position)}.arrow", 0, _MARKER_BYTES)
        except Missing:
            return False
        if not _is_marker(start):
            return True
        position += 1


def _is_marker(start: bytes) -> bool:
    try:
        return len(start) < _MARKER_BYTES and not pa.ipc.open_stream(start).read_all().num_rows
    except (pa.ArrowException, OSError):
        return False


def _file_stem(number: int) -> str:
    """Lance reverses the bits, to spread the names over an object store."""
    return f"{number:064b}"[::-1]
