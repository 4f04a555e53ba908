"""Chooses the partitions of a topic under `kafka.partition_by`. The choice must be the same in every release."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...feed.text import concat
from .json_encoder import JsonEncoder
from .key_prefix import with_prefix

_SEED, _MULTIPLIER = np.uint32(0x9747B28C), np.uint32(0x5BD1E995)


class KeySerializer(Protocol):
    def keys(self, keys: pa.Table, topic: str) -> pa.Array: ...


@dataclass(frozen=True)
class Partitioner:
    """`columns` are among those of the keys, and `added` are those of them that the table's own key lacks.

    With a `node_topic`, the one column holds ids of that topic's nodes.
    """

    columns: tuple[str, ...]
    added: tuple[str, ...]
    partitions: int
    node_topic: str | None = None
    node_key_prefix: tuple[tuple[str, str], ...] = ()

    def of(self, keys: pa.Table, serializer: KeySerializer) -> NDArray[np.int32]:
        """Each key's partition."""
        if self.node_topic:  # A node's key can hold its topic's name or a schema id, so it is built in full.
            ids = pa.table({"id": keys[self.columns[0]]})
            hashed = serializer.keys(with_prefix(ids, self.node_key_prefix), self.node_topic)
        else:
            values = [JsonEncoder().value(keys[name].combine_chunks()) for name in self.columns]
            hashed = concat(["[", *[part for value in values for part in (",", *value)][1:], "]"], len(keys))
        return ((murmur2(hashed) & 0x7FFFFFFF) % self.partitions).astype(np.int32)


def murmur2(values: pa.Array) -> NDArray[np.uint32]:
    """The hash of Kafka's default partitioner, for a whole array. librdkafka does not expose its own."""
    values = values.cast(pa.large_binary())
    offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1]
    padded = values.buffers()[2][offsets[0] : offsets[-1]].to_pybytes() + bytes(4)
    word_at = np.ndarray(len(padded) - 3, "<u4", padded, strides=(1,))
    # With the longest first, the values that still have a word at some position are a prefix.
    order = np.argsort(-np.diff(offsets))
    starts, lengths = (offsets[:-1] - offsets[0])[order], np.diff(offsets)[order]
    words, rest = np.divmod(lengths, 4)
    hashes = _SEED ^ lengths.astype(np.uint32)
    for at, count in enumerate(np.searchsorted(-words, -np.arange(words.max(initial=0))).tolist()):
        word = word_at[starts[:count] + 4 * at] * _MULTIPLIER
        hashes[:count] = (hashes[:count] * _MULTIPLIER) ^ ((word ^ (word >> 24)) * _MULTIPLIER)
    tail = word_at[starts + 4 * words] & ((1 << 8 * rest) - 1).astype(np.uint32)
    hashes = np.where(rest, (hashes ^ tail) * _MULTIPLIER, hashes)
    hashes = (hashes ^ (hashes >> 13)) * _MULTIPLIER
    return (hashes ^ (hashes >> 15))[np.argsort(order)].astype(np.uint32)
