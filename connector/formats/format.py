"""What every record format does. A `Format` decides what a value holds, and its `Serializer` how that is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.emit import Emit, Op
from ...feed.text import TEXT, Part, concat, scalar
from ...store.model import Commit, Type
from .images import ImageFinder
from .partitioner import Partitioner

Record = dict[str, Any]


@dataclass(frozen=True)
class SourceInfo:
    """Where a batch of events comes from. The three counts are those of its first event.

    `declared` maps a column's name in images to its name in the source, where the two differ.
    """

    connector: str
    database: str
    branch: str
    commit: Commit
    type: Type
    topic: str
    transaction: str
    now_ms: int
    seq: int
    total_order: int
    collection_order: int
    reason: str | None = None
    omitted: tuple[str, ...] = ()
    declared: Mapping[str, str] = field(default_factory=dict)
    hide_key: bool = False  # Whether error messages must leave out the key.
    partitioner: Partitioner | None = (
        None  # None leaves the partition to the producer, which hashes the whole key.
    )
    #: Constant columns, as names and values, that come first in every key.
    key_prefix: tuple[tuple[str, str], ...] = ()
    incremental: bool = False  # Whether its rows are a chunk of an incremental snapshot.

    def unnumbered(self) -> SourceInfo:
        """Without what only the sequencer knows."""
        return replace(self, transaction="", now_ms=0, seq=0, total_order=0, collection_order=0)

    def advanced(self, events: int) -> SourceInfo:
        return replace(
            self,
            seq=self.seq + events,
            total_order=self.total_order + events,
            collection_order=self.collection_order + events,
        )


@dataclass(frozen=True)
class Share:
    """One commit's rows, in a batch that holds a stream's changes in a run of commits."""

    info: SourceInfo
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class WithSchema(Record):
    """A parsed value, and the schema with which its serializer can write it again."""

    def __init__(self, payload: Record, schema: Any) -> None:
        super().__init__(payload)
        self.schema = schema


class Serializer(ABC):
    """Writes batches of keys, rows and Debezium's envelopes by columns, and reads and writes single ones."""

    @abstractmethod
    def keys(self, keys: pa.Table, topic: str) -> pa.Array:
        """Bytes that must never change, since they decide partition and compaction."""

    @abstractmethod
    def rows(self, rows: pa.Table, topic: str) -> pa.Array: ...

    @abstractmethod
    def images(self, emit: Emit, topic: str) -> Sequence[Any]:
        """The parts of each envelope up to the end of its after image. They hold none of the event's numbers."""

    @abstractmethod
    def ending(self, ops: NDArray[np.int8], info: SourceInfo, source: Record) -> Sequence[Any]:
        """The parts that follow. `source` has the fields that are the same in every event, which are all but `seq`."""

    @abstractmethod
    def join(self, parts: Sequence[Any], rows: int) -> pa.Array:
        """Joins parts row by row. A part is a constant, or a column such as this returns."""

    @abstractmethod
    def after_images(self, emit: Emit, topic: str) -> pa.Array:
        """What `image_finder` finds in the envelopes of a snapshot's rows."""

    @abstractmethod
    def image_finder(self, topic: str) -> ImageFinder:
        """For a topic of envelopes."""

    @abstractmethod
    def parse(self, value: bytes, topic: str) -> Record:
        """A stored value, with its row under the columns' names. Someone else's may raise, or have any shape."""

    @abstractmethod
    def parse_key(self, key: bytes, topic: str) -> object:
        """A stored key as values that JSON can hold. Raises `ValueError` if it cannot be read."""

    @abstractmethod
    def key_has(self, key: bytes, topic: str, column: str) -> bool: ...

    @abstractmethod
    def show_key(self, key: bytes, topic: str) -> str:
        """Any stored key, for a message."""

    @abstractmethod
    def dump_row(self, row: Record, topic: str) -> bytes:
        """Writes a row that `parse` has read."""

    @abstractmethod
    def dump_envelope(self, envelope: Record, topic: str, before: Record, after: Record) -> bytes:
        """`before` and `after` are the parsed envelopes whose after images became this one's two images."""

    @abstractmethod
    def mark_last(self, value: bytes, topic: str) -> bytes:
        """The same envelope as the last event of a snapshot."""

    @abstractmethod
    def comparable(self, value: object) -> bytes:
        """Bytes that are equal exactly if parsed values are. Python itself takes -0.0 for 0.0, and 1 for true."""

    @abstractmethod
    def size(self, column: pa.Array) -> int:
        """About how many bytes the column takes in records."""

    def pin_key_schema(self, topic: str, pinned: int | None, keys: pa.Schema | None = None) -> int | None:
        """Where keys hold a schema id: keeps to the `pinned` one, and returns the one that such `keys` get."""
        return pinned

    def check(self) -> str | None:
        """Tries the Schema Registry, if it uses one, and returns its address."""
        return None


class Format(ABC):
    """An envelope. It writes batches of records from Arrow, and reads single records back for reconciling."""

    #: Whether `seq` travels in the header `omnifeed.seq`, because the value has no field for it.
    seq_in_header: ClassVar[bool] = True

    def __init__(self, serializer: Serializer, name: str) -> None:
        self.serializer, self.name = serializer, name

    def keys(self, keys: pa.Table, topic: str) -> pa.Array:
        return self.serializer.keys(keys, topic)

    @abstractmethod
    def values(self, emit: Emit, info: SourceInfo) -> pa.Array:
        """One value for each change. It is null where the change is published as a tombstone alone."""

    @abstractmethod
    def values_in_run(self, emit: Emit, shares: Sequence[Share]) -> pa.Array:
        """The `values` of each share in turn. Their infos differ only in the commit, the transaction and the counts."""

    def bodies(self, emit: Emit, info: SourceInfo) -> pa.Array:
        """As much of `values` as can be written before the events have their numbers, which is what a worker does."""
        return self.values(emit, info)

    def complete(self, bodies: pa.Array, emit: Emit, info: SourceInfo) -> pa.Array:
        """The `values`, given their `bodies`."""
        return bodies

    def after_images(self, emit: Emit, info: SourceInfo) -> pa.Array:
        """What `image_finder` finds in the values of a snapshot's rows. Equal bytes must mean equal rows."""
        return self.values(emit, info)

    def image_finder(self, topic: str) -> ImageFinder:
        return ImageFinder()

    @abstractmethod
    def properties(self, record: Record) -> Record | None:
        """The part of a parsed value that holds the after image's properties. None for a delete."""

    @abstractmethod
    def restate(self, record: Record, op: Op, info: SourceInfo, former: Record | None = None) -> bytes | None:
        """A new event that publishes or deletes a record's after image.

        An update's before image is the after image of `former`.
        """

    def image(self, record: Record) -> Record:
        """The whole after image, flat."""
        return self.properties(record) or {}

    def label(self, name: str, declared: str | None) -> str:
        """The name under which `properties` holds a column."""
        return name

    def seq(self, record: Record) -> int | None:
        return None

    def omitted(self, record: Record) -> Sequence[str]:
        return ()

    def size(self, column: pa.Array) -> int:
        return self.serializer.size(column)

    def mark_last(self, value: bytes, topic: str) -> bytes:
        """The same value as the last event of a snapshot."""
        return value


@lru_cache(maxsize=4)  # An event's counts are often the same, and so are those of the next commit's.
def counting(first: int, rows: int) -> Part:
    return str(first) if rows == 1 else pc.cast(pa.array(np.arange(first, first + rows)), TEXT)


def by_op(ops: NDArray[np.int8], texts: Sequence[str]) -> Part:
    """The text for each row's op."""
    return texts[ops[0]] if len(ops) == 1 or (ops == ops[0]).all() else pa.array(texts, TEXT).take(ops)


def where(present: NDArray[np.bool_], parts: Sequence[Part], otherwise: str) -> list[Part]:
    if present.all():
        return list(parts)
    return [pc.if_else(present, concat(parts, len(present)), scalar(otherwise))]
