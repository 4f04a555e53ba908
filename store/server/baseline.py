"""Downloads a baseline: the server's export of every row at one commit, which is named in its last line.

While it sends one, the server holds the graph's only export slot, and refuses other exports, branch changes, schema
changes and maintenance. So the reply is first stored as it arrives, and is parsed only after the slot is free again.
"""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator

import pyarrow as pa

from ..model import Kind
from .http import Retryable, check_size
from .replies import BaselineEnd, Row, malformed_reply, parse_line
from .spool import KeyedSpool
from .type_schema import TypeSchema
from .values import SchemaMismatch, batch_rows, to_table

_BATCH_BYTES = 2 << 20
# A download is kept in parts, and each is freed once it is parsed, so that the disk never holds the graph twice.
PART_BYTES = 256 << 20

log = logging.getLogger(__name__)


class Download:
    """A complete reply, as the server sent it. A truncated one raises `Retryable`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._parts = deque([KeyedSpool()])
        started = time.monotonic()
        last = deque(_lines(self._keep(chunks)), maxlen=1)
        if not last or not isinstance(parse_line(last[0]), BaselineEnd):
            raise Retryable("the baseline ended before its last line")
        log.info(
            "Downloaded a baseline in %.1f s. The graph's export slot is free again.",
            time.monotonic() - started,
        )

    def take_lines(self) -> Iterator[bytes]:
        """The lines of the reply, which can be taken only once."""
        return _lines(self._take())

    def _keep(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self._parts[-1].size >= PART_BYTES:
                self._parts.append(KeyedSpool())
            self._parts[-1].add(None, chunk)
            yield chunk

    def _take(self) -> Iterator[bytes]:
        while self._parts:
            yield from self._parts.popleft().read(None)


class Baseline:
    """The rows of a download, spooled as Arrow by type id."""

    def __init__(self, schemas: Iterable[TypeSchema], download: Download) -> None:
        self.rows: Counter[str] = Counter()
        self._spool = KeyedSpool()
        self.end = self._read(
            {(schema.kind, schema.name): schema for schema in schemas}, download.take_lines()
        )
        self.used_at = time.monotonic()

    def scan(self, type_id: str) -> Iterator[pa.Table]:
        for data in self._spool.read(type_id):
            self.used_at = time.monotonic()
            yield pa.ipc.open_stream(data).read_all()

    def _read(self, schemas: dict[tuple[Kind, str], TypeSchema], lines: Iterator[bytes]) -> BaselineEnd:
        schema, rows, size, most = None, list[Row](), 0, 0
        for line in lines:
            record = parse_line(line)
            if isinstance(record, BaselineEnd):
                if next(lines, None):
                    raise malformed_reply("a baseline goes on after its last line")
                self._keep(schema, rows)
                return record
            kind, name, row = record
            if (found := schemas.get((kind, name))) is None:
                raise SchemaMismatch(f"there is no type {name[:80]!r}")
            if found is not schema or size >= _BATCH_BYTES or len(rows) >= most:
                self._keep(schema, rows)
                schema, rows, size, most = found, [], 0, batch_rows(found)
            rows.append(row)
            size += len(line)
        raise AssertionError("A download ends with its last line, and is taken once.")

    def _keep(self, schema: TypeSchema | None, rows: list[Row]) -> None:
        if schema is None:
            return
        table, sink = to_table(schema, rows), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self._spool.add(schema.id, sink.getvalue().to_pybytes())
        self.rows[schema.id] += len(rows)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits at line feeds only: a value may hold any other kind of line break."""
    started = bytearray()
    for chunk in chunks:
        *whole, rest = chunk.split(b"\n")
        for part in whole:
            line = bytes(started + part) if started else part
            started.clear()
            if line.strip():
                yield line
        started += rest
        check_size(len(started))
    # A final line without a line feed may be truncated. It is accepted only if it is a complete end marker.
    if started.lstrip().startswith(b'{"baseline"') and started.rstrip().endswith(b"}}"):
        yield bytes(started)
