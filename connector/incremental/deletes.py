"""Keeps the deletes that a comparison finds at a pinned commit from removing rows that have come since."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa

from ...feed.emit import Emit
from ..catalog.partitioners import partitioner_of
from ..formats.corrections import Correction, Corrections
from ..formats.events import BYTES
from ..formats.format import Format
from ..formats.key_prefix import with_prefix
from ..state.checkpoint import Stream

_MOST_KEYS = 4_000_000


class NewKeys:
    """The records' keys that have been inserted since the pin, each with its partition, as 64-bit hashes.

    Should two have one hash, an extra key stays in the topic. No row can be lost by it.
    """

    def __init__(self, stream: Stream, format: Format) -> None:
        assert stream.topic
        self._format, self._topic, self._partitioner = format, stream.topic.name, partitioner_of(stream)
        self._prefix = stream.key_prefix
        self._hashes = np.empty(0, np.int64)
        format.serializer.pin_key_schema(self._topic, stream.key_schema_id)

    @property
    def is_full(self) -> bool:
        return len(self._hashes) > _MOST_KEYS

    def add(self, changes: Iterable[Emit]) -> None:
        parts, count = [self._hashes], len(self._hashes)
        for batch in changes:
            parts.append(np.array(self._hashes_of(batch.keys.filter(batch.has_after)), np.int64))
            count += len(parts[-1])
            if count > _MOST_KEYS:
                break
        self._hashes = np.concatenate(parts)

    def applied_to(self, deletes: Corrections) -> Corrections:
        return replace(
            deletes, events=self._still_due(deletes.events), uncounted=self._still_due(deletes.uncounted)
        )

    def _still_due(self, deletes: Sequence[Correction]) -> list[Correction]:
        hashes = np.array([hash((delete.key, delete.partition)) for delete in deletes], np.int64)
        is_new = np.isin(hashes, self._hashes[np.isin(self._hashes, hashes)])
        return list(compress(deletes, ~is_new))

    def _hashes_of(self, keys: pa.Table) -> list[int]:
        """A key that cannot be encoded is in no record."""
        if not keys.num_rows:
            return []
        with suppress(ValueError):
            return self._encoded_hashes(keys)
        half = keys.num_rows // 2
        return self._hashes_of(keys[:half]) + self._hashes_of(keys[half:]) if half else []

    def _encoded_hashes(self, keys: pa.Table) -> list[int]:
        encoded = self._format.keys(with_prefix(keys, self._prefix), self._topic).view(BYTES).to_pylist()
        if self._partitioner is None:
            return [hash((key, None)) for key in encoded]
        partitions = self._partitioner.of(keys, self._format.serializer).tolist()
        return list(map(hash, zip(encoded, partitions, strict=True)))
