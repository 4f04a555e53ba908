"""Encodes a table's rows as the keys and records that its topic should hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import Emit
from ...feed.sort.merge import ORDER
from ...store.model import Commit
from ..catalog.partitioners import partitioner_of
from ..formats.events import BYTES, encode
from ..formats.format import Format, SourceInfo
from ..formats.key_prefix import with_prefix
from ..publishing.screening import Problem, Refusals, bad_after_images, without_unencodable
from ..state.checkpoint import Stream
from ..workers.encoding import with_bodies
from ..workers.pool import Workers

#: Under `kafka.partition_by`, a key is compared with its partition appended in this many bytes.
PARTITION_BYTES = 4
_ENVELOPE_BYTES = 512  # More than the names and counts that `info` leaves empty.
# `bad` holds a `BadRow` as JSON, for a row that cannot be published.
_SCHEMA = pa.schema({ORDER: pa.binary(), "value": BYTES, "bad": pa.binary()})


class TableRecords:
    def __init__(
        self, format: Format, id: str, stream: Stream, commit: Commit, refusals: Refusals | None
    ) -> None:
        """Without a sink's `refusals`, a row that cannot be encoded raises."""
        assert stream.topic
        self.format, self._refusals = format, refusals
        declared = {column.name: column.declared for column in stream.columns or () if column.declared}
        info = SourceInfo("", "", "", commit, stream.type(id), stream.topic.name, "", 0, 0, 0, 0)
        self.info = replace(
            info, declared=declared, partitioner=partitioner_of(stream), key_prefix=stream.key_prefix
        )

    def keys(self, emit: Emit) -> pa.Array:
        """The keys as they are compared."""
        keys = self.format.keys(with_prefix(emit.keys, self.info.key_prefix), self.info.topic).view(BYTES)
        if self.info.partitioner is None:
            return keys
        partitions = self.info.partitioner.of(emit.keys, self.format.serializer)
        suffixes = pa.array(partitions.byteswap()).view(pa.binary(PARTITION_BYTES)).cast(BYTES)
        return pc.binary_join_element_wise(keys, suffixes, pa.scalar(b"", BYTES))

    def split_key(self, key: bytes) -> tuple[bytes, int | None]:
        """A key as it is stored, and its partition if that is compared too."""
        if self.info.partitioner is None:
            return key, None
        return key[:-PARTITION_BYTES], int.from_bytes(key[-PARTITION_BYTES:])

    def key_of(self, emit: Emit, row: int, problem: Problem) -> bytes:
        """A row that can have no key in the topic gets bytes that no record's key starts with."""
        one = emit.slice(row, row + 1)
        if problem.address is None:
            with suppress(ValueError):
                return self.keys(one)[0].as_py()
        return b"\xff" + one.continuation.key

    def problems(self, emit: Emit) -> dict[int, Problem]:
        """The envelope is padded, so that a row which was refused in a real one is refused here too."""
        if self._refusals is None:
            return {}
        return bad_after_images(self._refusals, replace(self.info, reason=" " * _ENVELOPE_BYTES), emit)

    def require_encodable(self, emit: Emit) -> None:
        encode(self.format, emit, self.info, None, omit=False)

    def records(self, rows: Iterable[Emit], workers: Workers | None) -> Iterator[pa.Table]:
        for emit, bodies in with_bodies(workers, self.format, rows, self.info):
            yield from self._as_records(emit, bodies)

    def _as_records(self, emit: Emit, bodies: pa.Array | None) -> Iterator[pa.Table]:
        """An oversized row keeps its record, since it is right for the topic to hold it from under a higher limit."""
        problems = self.problems(emit)
        bad = {row: orjson.dumps(problem.in_row(emit, row)) for row, problem in problems.items()}
        unencodable = {row: problem for row, problem in problems.items() if not problem.size}
        if good := without_unencodable(emit, problems):
            ready = None if unencodable else bodies
            events = encode(self.format, good, self.info, None, omit=False, bodies=ready)
            marks = [bad.get(row) for row in range(len(emit)) if row not in unencodable]
            yield pa.table([self.keys(good), events.values, marks], schema=_SCHEMA)
        if unencodable:
            yield table_of(
                [(self.key_of(emit, row, problems[row]), b"", bad[row]) for row in unencodable], _SCHEMA
            )


def table_of(rows: Sequence[tuple[object, ...]], schema: pa.Schema) -> pa.Table:
    return pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema)
