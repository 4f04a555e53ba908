"""The topic's side of a comparison: it digests the records as they pass, and keeps them for a closer look.

It is handed the records, and does not know where they come from.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...feed.diff.equality import Mask
from ..formats.images import ImageFinder
from ..sinks.topic_store import OMITTED_HEADER, SEQ_HEADER, Headers, StoredColumns, StoredRecord
from .digests import ABSENT, UNKNOWN, Digests, digest_table, digests_of, repeated
from .record_reader import StoredRow
from .spool import Spool
from .suspects import Suspects, buckets_of
from .table_records import PARTITION_BYTES

_MAX_SEQ_DIGITS = 18


class _Batch(NamedTuple):
    """Records by column. The keys are as they are compared."""

    keys: Sequence[bytes]
    values: Sequence[bytes | None]
    headers: Sequence[Headers]


class TopicSide:
    def __init__(
        self,
        finder: ImageFinder,
        suspects: Suspects,
        memory: int,
        *,
        with_partitions: bool,
        names_hold_from: int,
        later: range,
    ) -> None:
        """Before the event `names_hold_from`, a name may have meant another column. `later` events are to be ignored."""
        self._finder, self._suspects = finder, suspects
        self._with_partitions, self._names_hold_from, self._later = with_partitions, names_hold_from, later
        self._spool = Spool[_Batch](memory)

    def digests(self, stored: Iterable[Iterable[StoredRecord]]) -> Iterator[pa.Table]:
        for records in stored:
            columns = StoredColumns.of(records)
            if None in columns.keys:
                columns = StoredColumns.of(record for record in columns if record.key is not None)
            if columns:
                yield self._digest_batch(self._as_compared(columns))

    def suspect_rows(self) -> Iterator[list[StoredRow]]:
        """Every record of the suspects, in the topic's order."""
        for batch, mask in self._spool.with_suspects(self._suspects):
            yield [
                StoredRow(batch.keys[at], batch.values[at], *_seq_and_omitted(batch.headers[at]))
                for at in np.flatnonzero(mask).tolist()
            ]

    def close(self) -> None:
        self._spool.close()

    def _as_compared(self, records: StoredColumns) -> _Batch:
        keys = [key or b"" for key in records.keys]
        if self._with_partitions:
            partitions = (partition.to_bytes(PARTITION_BYTES) for partition in records.partitions)
            keys = list(map(bytes.__add__, keys, partitions))
        return _Batch(keys, records.values, records.headers)

    def _digest_batch(self, batch: _Batch) -> pa.Table:
        buckets = buckets_of(batch.keys)
        self._spool.add(batch, buckets)
        digests, is_unknown = self._digests(batch)
        if self._later:
            # An unknown record may be one to ignore, so that its key's last record is not the one that counts.
            self._suspects.add(buckets[is_unknown])
        return digest_table(pa.array(batch.keys, pa.binary()), digests)

    def _digests(self, batch: _Batch) -> tuple[Digests, Mask]:
        """Also marks the records that only parsing can tell anything about."""
        has_value = np.array([value is not None for value in batch.values])
        images, own_seqs = self._finder.find_all([value for value in batch.values if value is not None])
        seqs, is_unknown = _seqs_and_omissions(batch.headers)
        seqs[has_value] = np.where(own_seqs > 0, own_seqs, seqs[has_value])
        is_unknown[has_value] |= np.array([image is None for image in images], bool)
        is_unknown |= has_value & (seqs > 0) & (seqs < self._names_hold_from)
        is_unknown |= (seqs >= self._later.start) & (seqs < self._later.stop)
        digests = repeated(ABSENT, len(has_value))
        digests[has_value] = digests_of([image or b"" for image in images])
        digests[is_unknown] = UNKNOWN
        return digests, is_unknown


def _seqs_and_omissions(headers: Sequence[Headers]) -> tuple[NDArray[np.int64], Mask]:
    """Each record's `seq` or 0, and whether it names omitted values."""
    seqs, omits = np.zeros(len(headers), np.int64), np.zeros(len(headers), bool)
    if any(headers):
        for at, (seq, omitted) in enumerate(map(_seq_and_omitted, headers)):
            seqs[at], omits[at] = seq or 0, bool(omitted)
    return seqs, omits


def _seq_and_omitted(headers: Headers) -> tuple[int | None, bytes | None]:
    by_name = dict(headers or ())
    seq = by_name.get(SEQ_HEADER) or b""
    is_number = seq.isdigit() and len(seq) <= _MAX_SEQ_DIGITS
    return int(seq) if is_number else None, by_name.get(OMITTED_HEADER)
