"""How librdkafka hashes a key. It shares no code with the connector's own partitioner, which it helps to check."""

import struct
import zlib
from functools import lru_cache

_SEED, _MULTIPLIER, _WORD = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


@lru_cache(maxsize=1 << 14)
def murmur2(key: bytes) -> int:
    """Without its sign bit, as Kafka uses it."""
    words = len(key) // 4
    hashed = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{words}I", key):
        word = word * _MULTIPLIER & _WORD
        hashed = (hashed * _MULTIPLIER ^ (word ^ word >> 24) * _MULTIPLIER) & _WORD
    if tail := key[4 * words :]:
        hashed = (hashed ^ int.from_bytes(tail, "little")) * _MULTIPLIER & _WORD
    hashed = (hashed ^ hashed >> 13) * _MULTIPLIER & _WORD
    return (hashed ^ hashed >> 15) & 0x7FFFFFFF


HASHES = {"murmur2_random": murmur2, "consistent_random": zlib.crc32}
