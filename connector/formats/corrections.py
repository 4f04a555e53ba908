"""Events that correct a topic. Their images were read back from it or compared with it, so they are not Arrow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...feed.emit import Op
from ...feed.sort.keys import HIDDEN_KEY, shorten
from ...store.model import Kind
from .dead_letters import BadRow
from .events import BYTES, OVERHEAD, Events
from .format import Format, Record, SourceInfo
from .refusals import OMIT, Limit, Oversized, Refused


@dataclass(frozen=True)
class Correction:
    """Deletes the row in `record`, or publishes it. With no record it is only a tombstone.

    An update has the topic's last record as `former`, whose row becomes its before image.
    """

    key: bytes
    op: Op
    record: Record | None
    omitted: tuple[str, ...] = ()
    former: Record | None = None
    partition: int | None = None  # Under `kafka.partition_by`.


@dataclass(frozen=True)
class Corrections:
    events: Sequence[Correction]
    #: Tombstones for other people's records. Without a header they name no transaction, so they are not counted.
    uncounted: Sequence[Correction]
    key_columns: tuple[str, ...]
    bad_rows: Sequence[BadRow] = ()  # The rows that cannot be published, and have no dead letter yet.

    def __len__(self) -> int:
        return len(self.events)


def encode_corrections(
    format: Format, batch: Corrections, source: SourceInfo, limit: Limit | None, *, omit: bool
) -> list[Events]:
    kept = {
        *batch.key_columns,
        *(source.partitioner.added if source.partitioner else ()),
        *(("src", "dst") if source.type.kind is Kind.EDGE else ()),
    }
    encoded: list[Events] = []
    for part in filter(None, (batch.events, batch.uncounted)):
        values, omitted = zip(
            *(
                _fitted(format, c, source.advanced(row), limit, kept if omit else None)
                for row, c in enumerate(part)
            ),
            strict=True,
        )
        keys, ops = pa.array([c.key for c in part], BYTES), np.array([c.op for c in part], np.int8)
        by_row = {row: names for row, names in enumerate(omitted) if names}
        encoded.append(
            Events(
                source.topic,
                source.type,
                ops,
                keys,
                pa.array(values, BYTES),
                source.seq,
                by_row,
                keyless=not batch.key_columns,
                partitions=source.partitioner and np.array([c.partition for c in part], np.int32),
            )
        )
    return encoded


def oversized_updates(
    format: Format, batch: Corrections, source: SourceInfo, limit: Limit | None
) -> dict[int, Refused]:
    """The updates, by row, that do not fit with both their images whole."""
    refused: dict[int, Refused] = {}
    for row, correction in enumerate(batch.events):
        try:
            if correction.op is Op.UPDATE:
                _fitted(format, correction, source.advanced(row), limit, None)
        except Oversized as oversized:
            refused[row] = oversized
    return refused


def _fitted(
    format: Format, correction: Correction, source: SourceInfo, limit: Limit | None, kept: set[str] | None
) -> tuple[bytes | None, tuple[str, ...]]:
    """The value, and the properties nulled to make it fit: the largest that are not `kept`. None keeps them all."""
    if correction.record is None:
        return None, ()
    images = [format.properties(record) or {} for record in (correction.record, correction.former) if record]
    omitted = correction.omitted
    while True:
        value = format.restate(
            correction.record, correction.op, replace(source, omitted=omitted), correction.former
        )
        size = (
            len(correction.key)
            + len(value or b"")
            + OVERHEAD
            + sum(len(name.encode()) + 3 for name in omitted)
        )
        if limit is None or size <= limit.bytes:
            return value, omitted
        left = [
            (len(format.serializer.comparable(item)), name)
            for properties in images
            for name, item in properties.items()
            if item is not None and kept is not None and name not in kept
        ]
        if not left:
            raise Oversized(
                source.type.name,
                HIDDEN_KEY
                if source.hide_key
                else shorten(format.serializer.show_key(correction.key, source.topic)),
                size,
                limit,
                remedies=[OMIT] if kept is None else [],
            )
        _, largest = max(left, key=lambda sized: sized[0])
        for properties in images:
            if largest in properties:
                properties[largest] = None
        omitted = tuple(dict.fromkeys((*omitted, largest)))
