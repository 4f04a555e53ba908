"""Encoded records, ready to be handed over, and what is done about those that are too large."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.emit import Emit
from ...feed.sort.keys import HIDDEN_KEY, show_key
from ...store.errors import Halt, Reason
from ...store.model import BLOB, Type
from .format import Format, SourceInfo
from .key_prefix import with_prefix
from .refusals import OMIT, REFERENCE_BLOBS, Limit, Oversized, Refused, Unencodable

BYTES = pa.large_binary()
# A record's framing, its batch's header and omnifeed's headers, all of which count against the limit.
OVERHEAD = 160
# An encoder's own words can quote the value, so they are not used for a table that hides something.
_CAUSE_LEFT_OUT = "one of its values is outside what the format can hold"
_REFERENCE_BYTES = 100  # At most, of a blob's digest and size.


@dataclass(frozen=True)
class Message:
    """A record on one of the connector's own topics."""

    topic: str
    key: bytes
    value: bytes | None

    def require_fits(self, limit: Limit) -> None:
        if len(self.key) + (size := len(self.value or b"")) + OVERHEAD > limit.bytes:
            raise Halt(
                Reason.LIMIT,
                f"A record of {size:,} bytes is due on {self.topic}, and {limit.setting} allows "
                f"{limit.bytes:,}. Raise that limit, or leave out the table whose columns make it so large.",
            )


@dataclass(frozen=True)
class DeadLetterMessage(Message):
    """`type` and `cause` label its metric, and so does `source` where there are many."""

    type: str
    cause: str
    in_snapshot: bool
    source: str | None = None


@dataclass(frozen=True)
class Events:
    """A batch of one type's events. `omitted` names, by row, the properties that were nulled."""

    topic: str
    type: Type
    ops: NDArray[np.int8]
    keys: pa.Array
    values: pa.Array
    seq: int
    omitted: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    keyless: bool = False  # Then no tombstone follows a delete, since an equal row may remain.
    partitions: NDArray[np.int32] | None = None  # None leaves them to the producer.

    def __len__(self) -> int:
        return len(self.ops)

    def with_values(self, values: Mapping[int, bytes]) -> Events:
        pieces: list[pa.Array] = []
        start = 0
        for row in sorted(values):
            pieces += [self.values[start:row], pa.array([values[row]], BYTES)]
            start = row + 1
        return replace(self, values=pa.concat_arrays([*pieces, self.values[start:]]))


def encode(
    format: Format,
    emit: Emit,
    info: SourceInfo,
    limit: Limit | None,
    *,
    omit: bool,
    bodies: pa.Array | None = None,
) -> Events:
    """Raises `Refused` for the first row that cannot be encoded, or does not fit. A worker may have made the `bodies`."""
    events = next(_encoded(format, emit, info, limit, omit, bodies=bodies))
    if isinstance(events, Refused):
        raise events
    return events


def refusals(
    format: Format, emit: Emit, info: SourceInfo, limit: Limit | None, *, omit: bool
) -> dict[int, Refused]:
    """Every row for which `encode` would raise."""
    return {
        found.row: found for found in _encoded(format, emit, info, limit, omit) if isinstance(found, Refused)
    }


def _encoded(
    format: Format,
    emit: Emit,
    info: SourceInfo,
    limit: Limit | None,
    omit: bool,
    start: int = 0,
    bodies: pa.Array | None = None,
) -> Iterator[Events | Refused]:
    """Yields the whole batch's events, or else each refusal in order. Its rows are counted from `start`."""
    keys = None
    try:
        keys = format.keys(with_prefix(emit.keys, info.key_prefix), info.topic).view(BYTES)
        values = format.values(emit, info) if bodies is None else format.complete(bodies, emit, info)
        partitions = info.partitioner and info.partitioner.of(emit.keys, format.serializer)
    except ValueError as error:
        if len(emit) == 1:
            cause = _CAUSE_LEFT_OUT if info.hide_key else str(error)
            yield Unencodable(emit.type.name, _shown_key(emit, info), cause, start, in_key=keys is None)
        else:
            yield from _refusals_by_halves(format, emit, info, limit, omit, start)
        return
    values = values.view(BYTES)
    events = Events(
        info.topic, info.type, emit.ops, keys, values, info.seq, keyless=emit.keyless, partitions=partitions
    )
    if limit is None or keys.nbytes + values.nbytes + OVERHEAD <= limit.bytes:
        yield events
    else:
        yield from _within_limit(format, emit, events, info, limit, omit, start)


def _refusals_by_halves(
    format: Format, emit: Emit, info: SourceInfo, limit: Limit | None, omit: bool, start: int
) -> Iterator[Refused]:
    """A column is encoded whole, so a batch that fails is halved to find the rows."""
    middle = len(emit) // 2
    for first, stop in ((0, middle), (middle, len(emit))):
        half = emit.slice(first, stop)
        for found in _encoded(format, half, info.advanced(first), limit, omit, start + first):
            if isinstance(found, Refused):
                yield found


def _within_limit(
    format: Format, emit: Emit, events: Events, info: SourceInfo, limit: Limit, omit: bool, start: int
) -> Iterator[Events | Refused]:
    """Yields the events if each record fits or can be shrunk to, or else a refusal for each of the others."""
    key_sizes = pc.binary_length(events.keys).to_numpy() + OVERHEAD
    sizes = key_sizes + pc.binary_length(events.values).fill_null(0).to_numpy()
    shrunk: dict[int, bytes] = {}
    omitted: dict[int, tuple[str, ...]] = {}
    too_large = np.flatnonzero(sizes > limit.bytes).tolist()
    for row in too_large:
        one = emit.slice(row, row + 1)
        room = limit.bytes - key_sizes[row]
        fitted = _shrink(format, one, info.advanced(row), room) if omit else None
        if fitted:
            shrunk[row], omitted[row] = fitted
        else:
            remedies = [] if omit else _remedies(format, one, info.advanced(row), room)
            remedies = _limits_for(one) + remedies
            yield Oversized(
                emit.type.name, _shown_key(one, info), int(sizes[row]), limit, start + row, remedies=remedies
            )
    if len(shrunk) == len(too_large):
        yield replace(events.with_values(shrunk), omitted=omitted) if shrunk else events


def _shown_key(one: Emit, info: SourceInfo) -> str:
    return HIDDEN_KEY if info.hide_key else show_key(one.keys.columns)


def _limits_for(one: Emit) -> list[str]:
    """For a document, advises a limit on its largest list. No other column of a view holds a list of structs."""
    sizes = {
        name: rows[name].nbytes
        for rows in (one.before, one.after)
        if rows is not None and one.type.kind == "view"
        for name, type in zip(rows.column_names, rows.schema.types, strict=True)
        if pa.types.is_list(type) and pa.types.is_struct(type.value_type)
    }
    if not sizes:
        return []
    return [f"set a lower `limit` in views.{one.type.name}.include.{max(sizes, key=sizes.__getitem__)}"]


def _remedies(format: Format, one: Emit, info: SourceInfo, room: int) -> list[str]:
    """Tries what each setting would do to the record, so that only those are advised under which it fits."""
    fitted = _shrink(format, one, info, room)
    if fitted is None:
        return []
    remedies = [OMIT, f"leave out {', '.join(fitted[1])} with select.exclude_properties"]
    return [REFERENCE_BLOBS, *remedies] if _fits_with_references(format, one, info, room) else remedies


def _fits_with_references(format: Format, one: Emit, info: SourceInfo, room: int) -> bool:
    """`blobs: reference` replaces only columns of blobs: no `binary` column, and no blob inside another value."""
    images, blobs = {"before": one.before, "after": one.after}, 0
    for side, rows in images.items():
        if rows is None:
            continue
        for at, column in enumerate(rows.columns):
            if column.type == BLOB and not pc.struct_field(column, "data").null_count:
                rows = rows.set_column(at, rows.column_names[at], pa.nulls(1, BLOB))
                blobs += 1
        images[side] = rows
    if not blobs:
        return False
    smaller = replace(one, before=images["before"], after=images["after"])
    value = format.values(smaller, info).view(BYTES)[0].as_py() or b""
    return len(value) + blobs * _REFERENCE_BYTES <= room


def _shrink(format: Format, one: Emit, info: SourceInfo, room: int) -> tuple[bytes, tuple[str, ...]] | None:
    """Nulls the largest values until the record fits. Of two equal ones, the before image's goes first."""
    images = {"before": one.before, "after": one.after}
    fixed = set(one.keys.column_names)
    if one.type.kind == "edge":
        fixed.update(("src", "dst"))
    sized = [
        (format.size(rows[name].combine_chunks()), side, name)
        for side, rows in images.items()
        if rows is not None
        for name in rows.column_names
        if name not in fixed and not rows[name].null_count
    ]
    names: dict[str, None] = {}
    for _, side, name in sorted(sized, reverse=True):
        rows = images[side]
        assert rows is not None
        at = rows.column_names.index(name)
        images[side] = rows.set_column(at, name, pa.nulls(1, rows.column(at).type))
        names[format.label(name, info.declared.get(name))] = None
        smaller = replace(one, before=images["before"], after=images["after"])
        value = format.values(smaller, replace(info, omitted=tuple(names))).view(BYTES)[0].as_py()
        if value is not None and len(value) + omitted_bytes(names) <= room:
            return value, tuple(names)
    return None


def omitted_bytes(names: Iterable[str]) -> int:
    """What the names of the nulled properties add to a record's headers, each with two quotes and a comma."""
    return sum(len(name.encode()) + 3 for name in names)
