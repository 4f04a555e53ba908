"""The upsert envelope: the flat after image, and only a tombstone for a delete."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...feed.emit import Emit, Op
from ...feed.text import TEXT
from .format import Format, Record, Share, SourceInfo


class Upsert(Format):
    def values(self, emit: Emit, info: SourceInfo) -> pa.Array:
        if emit.after is None:
            return pa.nulls(len(emit), TEXT)
        images = self.serializer.rows(emit.after, info.topic)
        return images if emit.has_after.all() else pc.if_else(emit.has_after, images, None)

    def values_in_run(self, emit: Emit, shares: Sequence[Share]) -> pa.Array:
        return self.values(emit, shares[0].info)

    def properties(self, record: Record) -> Record | None:
        return record

    def restate(self, record: Record, op: Op, info: SourceInfo, former: Record | None = None) -> bytes | None:
        return None if op is Op.DELETE else self.serializer.dump_row(record, info.topic)
