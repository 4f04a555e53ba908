"""Decodes a manifest file. Only the needed parts are kept, because stable row ids make manifests large."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from ..errors import corrupt
from . import protos
from .wire import split

# By their field numbers in Lance's transaction.proto.
_OPERATIONS = {
    100: "append",
    101: "delete",
    102: "overwrite",
    103: "index",
    104: "rewrite",
    105: "merge",
    106: "restore",
    107: "reserve",
    108: "update",
    109: "project",
    110: "config",
    111: "data_replacement",
    112: "mem_wal_state",
    113: "clone",
    114: "bases",
    115: "data_overlay",
    116: "acquire_lease",
    117: "renew_lease",
    118: "release_lease",
}
_MEM_WAL = "__lance_mem_wal"
_UNREADABLE = (struct.error, DecodeError, ValueError)


@dataclass(frozen=True)
class Transaction:
    """How a version was made. `operation` is one of `_OPERATIONS`, or `other`."""

    uuid: str
    read_version: int
    operation: str


def parse_manifest(data: bytes, number: int, label: str) -> tuple[Any, list[bytes], Transaction | None]:
    """Returns the manifest without its fragments, the unparsed fragments, and the inline transaction if any."""
    try:
        start, magic = struct.unpack("<q4x4s", data[-16:])
        if magic != b"LANC":
            raise ValueError("it does not end as a manifest does")
        proto = protos.Manifest.FromString(_section(data, start))
        if proto.version != number or not proto.fields:
            raise ValueError("it describes another version")
        _copy_mem_wal(data, proto)
    except _UNREADABLE as error:
        raise corrupt(f"Cannot decode the manifest of {label}: {error}") from error
    fragments = proto.fragments[:]
    proto.ClearField("fragments")
    # Clearing a field frees no memory, so the message is copied.
    header = protos.Manifest.FromString(proto.SerializeToString())
    for name in ("transaction_section", "former_transaction_section"):
        if header.HasField(name):
            return header, fragments, parse_transaction(data, getattr(header, name))
    return header, fragments, None


def parse_transaction(data: bytes, start: int | None = None) -> Transaction | None:
    """Parses a transaction file, or the section of a manifest at `start`. Returns None if it is unreadable."""
    try:
        rest, operations = split(data if start is None else _section(data, start), _OPERATIONS)
        parsed = protos.Transaction.FromString(rest)
    except _UNREADABLE:
        return None
    operation = next((_OPERATIONS[number] for number in operations), "other")
    return Transaction(parsed.uuid, parsed.read_version, operation)


def operation_details(data: bytes, start: int | None = None) -> bytes | None:
    """The unparsed operation in a transaction file, or in the section of a manifest at `start`."""
    try:
        _, operations = split(data if start is None else _section(data, start), _OPERATIONS)
    except _UNREADABLE:
        return None
    return next(map(bytes, operations.values()), None)


def _copy_mem_wal(data: bytes, proto: Any) -> None:
    """Keeps the details of the table's MemWAL, if it has one. Lance lists it among the indexes."""
    if not proto.HasField("index_section") or data.find(_MEM_WAL.encode(), proto.index_section) < 0:
        return
    for index in protos.IndexSection.FromString(_section(data, proto.index_section)).indexes:
        if index.name == _MEM_WAL:
            proto.mem_wal = index.details.value


def _section(data: bytes, start: int) -> memoryview:
    if not 0 <= start < len(data):
        raise ValueError("it is cut short")
    (length,) = struct.unpack_from("<I", data, start)
    section = memoryview(data)[start + 4 : start + 4 + length]
    if len(section) != length:
        raise ValueError("it is cut short")
    return section
