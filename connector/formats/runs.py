"""Encodes one stream's events in a run of commits at once, and divides them among the commits again."""

from collections.abc import Sequence

import pyarrow.compute as pc

from ...feed.emit import Emit
from .events import BYTES, OVERHEAD, Events
from .format import Format, Share
from .key_prefix import with_prefix
from .refusals import Limit


def encode_run(
    format: Format, emit: Emit, shares: Sequence[Share], limit: Limit | None
) -> list[Events] | None:
    """Each share's events. None if a row cannot be encoded or is too large, which `encode` knows how to deal with."""
    info = shares[0].info
    try:
        keys = format.keys(with_prefix(emit.keys, info.key_prefix), info.topic).view(BYTES)
        values = format.values_in_run(emit, shares).view(BYTES)
        partitions = info.partitioner and info.partitioner.of(emit.keys, format.serializer)
    except ValueError:
        return None
    sizes = pc.add(pc.binary_length(keys), pc.binary_length(values).fill_null(0))
    if limit and pc.max(sizes).as_py() + OVERHEAD > limit.bytes:
        return None
    keyless = emit.keyless
    return [
        Events(
            info.topic,
            info.type,
            emit.ops[share.start : share.stop],
            keys.slice(share.start, len(share)),
            values.slice(share.start, len(share)),
            share.info.seq,
            keyless=keyless,
            partitions=None if partitions is None else partitions[share.start : share.stop],
        )
        for share in shares
    ]
