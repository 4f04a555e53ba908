"""The topic's side of a comparison: it digests the records as they pass, and keeps them for a closer look.

It is handed the records, and does not know where they come from.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..formats.format import FindImage
from ..sinks.topic_store import OMITTED_HEADER, SEQ_HEADER, StoredRecord
from .digests import ABSENT, DIGEST, UNKNOWN, digest, digest_table
from .record_reader import StoredRow
from .spool import Spool
from .suspects import Suspects, buckets_of
from .table_records import PARTITION_BYTES

_Headers = Sequence[tuple[str, bytes | None]] | None
_MAX_SEQ_DIGITS = 18


class _Batch(NamedTuple):
    """Records by column. The keys are as they are compared."""

    keys: Sequence[bytes]
    values: Sequence[bytes | None]
    headers: Sequence[_Headers]


class TopicSide:
    def __init__(
        self,
        find_image: FindImage,
        suspects: Suspects,
        memory: int,
        *,
        with_partitions: bool,
        names_hold_from: int,
        later: range,
    ) -> None:
        """Before the event `names_hold_from`, a name may have meant another column. `later` events are to be ignored."""
        self._find_image, self._suspects = find_image, suspects
        self._with_partitions, self._names_hold_from, self._later = with_partitions, names_hold_from, later
        self._spool = Spool[_Batch](memory)

    def digests(self, stored: Iterable[list[StoredRecord]]) -> Iterator[pa.Table]:
        for records in stored:
            keyed = [record for record in records if record.key is not None]
            if keyed:
                yield self._digest_batch(self._by_column(keyed))

    def suspect_rows(self) -> Iterator[list[StoredRow]]:
        """Every record of the suspects, in the topic's order."""
        for batch, mask in self._spool.with_suspects(self._suspects):
            yield [
                StoredRow(batch.keys[at], batch.values[at], *_seq_and_omitted(batch.headers[at]))
                for at in np.flatnonzero(mask).tolist()
            ]

    def close(self) -> None:
        self._spool.close()

    def _by_column(self, records: list[StoredRecord]) -> _Batch:
        keys = [record.key or b"" for record in records]
        if self._with_partitions:
            partitions = (record.partition.to_bytes(PARTITION_BYTES) for record in records)
            keys = list(map(bytes.__add__, keys, partitions))
        return _Batch(keys, [record.value for record in records], [record.headers for record in records])

    def _digest_batch(self, batch: _Batch) -> pa.Table:
        buckets = buckets_of(batch.keys)
        self._spool.add(batch, buckets)
        digests = list(map(self._digest, batch.values, batch.headers))
        if self._later:
            # An unknown record may be one to ignore, so that its key's last record is not the one that counts.
            self._suspects.add(buckets[[each is UNKNOWN for each in digests]])
        return digest_table(pa.array(batch.keys, pa.binary()), pa.array(digests, DIGEST))

    def _digest(self, value: bytes | None, headers: _Headers) -> bytes:
        seq, omitted = _seq_and_omitted(headers) if headers else (None, None)
        if value is None:
            return UNKNOWN if seq and seq in self._later else ABSENT
        found = self._find_image(value)
        if found is None or omitted:
            return UNKNOWN
        image, own_seq = found
        seq = own_seq or seq
        if seq and (seq < self._names_hold_from or seq in self._later):
            return UNKNOWN
        return digest(image)


def _seq_and_omitted(headers: _Headers) -> tuple[int | None, bytes | None]:
    by_name = dict(headers or ())
    seq = by_name.get(SEQ_HEADER) or b""
    is_number = seq.isdigit() and len(seq) <= _MAX_SEQ_DIGITS
    return int(seq) if is_number else None, by_name.get(OMITTED_HEADER)
