"""Events that correct a topic. Their images were read back from it or compared with it, so they are not Arrow."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ...feed.emit import Op
from ...feed.sort.keys import HIDDEN_KEY, shorten
from ...store.model import Kind
from .dead_letters import BadRow
from .events import BYTES, OVERHEAD, Events, omitted_bytes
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


@dataclass(frozen=True)
class _Room:
    """How large a record may be. With `omit`, the properties that are not `kept` may be nulled to make it fit."""

    limit: Limit | None
    kept: set[str]
    omit: bool


def encode_corrections(
    format: Format, batch: Corrections, source: SourceInfo, limit: Limit | None, *, omit: bool
) -> list[Events]:
    room = _Room(limit, _never_omitted(batch, source), omit)
    return [
        _encode(format, corrections, source, room, keyless=not batch.key_columns)
        for corrections in (batch.events, batch.uncounted)
        if corrections
    ]


def _never_omitted(batch: Corrections, source: SourceInfo) -> set[str]:
    kept = set(batch.key_columns)
    if source.partitioner:
        kept.update(source.partitioner.added)
    if source.type.kind is Kind.EDGE:
        kept.update(("src", "dst"))
    return kept


def _encode(
    format: Format,
    corrections: Sequence[Correction],
    source: SourceInfo,
    room: _Room,
    *,
    keyless: bool,
) -> Events:
    values: list[bytes | None] = []
    omitted: dict[int, tuple[str, ...]] = {}
    for row, correction in enumerate(corrections):
        value, names = _fitted(format, correction, source.advanced(row), room)
        values.append(value)
        if names:
            omitted[row] = names
    partitions = None
    if source.partitioner:
        partitions = np.array([correction.partition for correction in corrections], np.int32)
    return Events(
        source.topic,
        source.type,
        np.array([correction.op for correction in corrections], np.int8),
        pa.array([correction.key for correction in corrections], BYTES),
        pa.array(values, BYTES),
        source.seq,
        omitted,
        keyless=keyless,
        partitions=partitions,
    )


def oversized_updates(
    format: Format, batch: Corrections, source: SourceInfo, limit: Limit | None
) -> dict[int, Refused]:
    """The updates, by row, that do not fit with both their images whole."""
    refused: dict[int, Refused] = {}
    room = _Room(limit, _never_omitted(batch, source), omit=False)
    for row, correction in enumerate(batch.events):
        try:
            if correction.op is Op.UPDATE:
                _fitted(format, correction, source.advanced(row), room)
        except Oversized as oversized:
            refused[row] = oversized
    return refused


def _fitted(
    format: Format, correction: Correction, source: SourceInfo, room: _Room
) -> tuple[bytes | None, tuple[str, ...]]:
    """The value, and the properties nulled to make it fit: the largest that are not `kept`."""
    if correction.record is None:
        return None, ()
    omitted = correction.omitted
    while True:
        value = format.restate(
            correction.record, correction.op, replace(source, omitted=omitted), correction.former
        )
        size = len(correction.key) + len(value or b"") + OVERHEAD + omitted_bytes(omitted)
        if room.limit is None or size <= room.limit.bytes:
            return value, omitted
        largest = _null_largest(format, _images(format, correction), room.kept) if room.omit else None
        if largest is None:
            remedies = _remedies(format, correction, source, room)
            raise _oversized(format, correction, source, size, room.limit, remedies=remedies)
        omitted = tuple(dict.fromkeys((*omitted, largest)))


def _images(format: Format, correction: Correction) -> list[Record]:
    return [format.properties(record) or {} for record in (correction.record, correction.former) if record]


def _remedies(format: Format, correction: Correction, source: SourceInfo, room: _Room) -> list[str]:
    """Omitting is advised only if it is not in use, and would make this record fit."""
    if room.omit:
        return []
    try:
        _fitted(format, deepcopy(correction), source, replace(room, omit=True))  # It nulls in place.
    except Oversized:
        return []
    return [OMIT]


def _null_largest(format: Format, images: Sequence[Record], kept: set[str]) -> str | None:
    """Nulls the largest property that is not `kept`, in each image. Returns its name, or None if none is left."""
    sized = [
        (len(format.serializer.comparable(item)), name)
        for properties in images
        for name, item in properties.items()
        if item is not None and name not in kept
    ]
    if not sized:
        return None
    _, largest = max(sized, key=lambda entry: entry[0])
    for properties in images:
        if largest in properties:
            properties[largest] = None
    return largest


def _oversized(
    format: Format,
    correction: Correction,
    source: SourceInfo,
    size: int,
    limit: Limit,
    *,
    remedies: Sequence[str],
) -> Oversized:
    key = HIDDEN_KEY if source.hide_key else shorten(format.serializer.show_key(correction.key, source.topic))
    return Oversized(source.type.name, key, size, limit, remedies=remedies)
