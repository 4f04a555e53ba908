"""Debezium's envelope: the row before and after a change, and where that change comes from."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from ...feed.emit import Emit, Op
from ..version import VERSION
from .format import Format, Record, Share, SourceInfo
from .images import ImageFinder

OPS = ("c", "u", "d", "r")


class Debezium(Format):
    seq_in_header = False

    def values(self, emit: Emit, info: SourceInfo) -> pa.Array:
        return self._with_ending(self.serializer.images(emit, info.topic), emit, info)

    def values_in_run(self, emit: Emit, shares: Sequence[Share]) -> pa.Array:
        serializer, endings = self.serializer, list[pa.Array]()
        for share in shares:
            ops, source = emit.ops[share.start : share.stop], _source(share.info, snapshot=False)
            endings.append(serializer.join(serializer.ending(ops, share.info, source), len(share)))
        images = serializer.images(emit, shares[0].info.topic)
        return serializer.join([*images, pa.concat_arrays(endings)], len(emit))

    def bodies(self, emit: Emit, info: SourceInfo) -> pa.Array:
        return self.serializer.join(self.serializer.images(emit, info.topic), len(emit))

    def complete(self, bodies: pa.Array, emit: Emit, info: SourceInfo) -> pa.Array:
        return self._with_ending([bodies], emit, info)

    def after_images(self, emit: Emit, info: SourceInfo) -> pa.Array:
        return self.serializer.after_images(emit, info.topic)

    def image_finder(self, topic: str) -> ImageFinder:
        return self.serializer.image_finder(topic)

    def properties(self, record: Record) -> Record | None:
        return record["after"]

    def restate(self, record: Record, op: Op, info: SourceInfo, former: Record | None = None) -> bytes:
        image = record["after"]
        envelope = {
            "before": image if op is Op.DELETE else former and former["after"],
            "after": None if op is Op.DELETE else image,
            "source": _source(info, snapshot=op is Op.SNAPSHOT) | {"seq": info.seq},
            "op": OPS[op],
            "ts_ms": info.now_ms,
            "transaction": {
                "id": info.transaction,
                "total_order": info.total_order,
                "data_collection_order": info.collection_order,
            },
        }
        return self.serializer.dump_envelope(envelope, info.topic, former or record, record)

    def seq(self, record: Record) -> int | None:
        return record["source"]["seq"]

    def omitted(self, record: Record) -> Sequence[str]:
        return record["source"].get("omitted") or ()

    def mark_last(self, value: bytes, topic: str) -> bytes:
        return self.serializer.mark_last(value, topic)

    def _with_ending(self, images: Sequence[object], emit: Emit, info: SourceInfo) -> pa.Array:
        source = _source(info, snapshot=bool(emit.ops[0] == Op.SNAPSHOT))
        return self.serializer.join([*images, *self.serializer.ending(emit.ops, info, source)], len(emit))


def _source(info: SourceInfo, *, snapshot: bool) -> Record:
    commit = info.commit
    in_snapshot = "incremental" if info.incremental else "true"
    source: Record = {
        "version": VERSION,
        "connector": "omnifeed",
        "name": info.connector,
        "ts_ms": commit.created_at // 1000,
        "snapshot": in_snapshot if snapshot else "false",
        "db": info.database,
        "schema": info.type.kind,
        "table": info.type.name,
        "branch": info.branch,
        "commit_id": commit.id,
        "parent_commit_id": commit.parent_id,
        "merged_parent_commit_id": commit.merged_parent_id,
        "manifest_version": commit.version,
        "actor": commit.actor,
    }
    if info.reason:
        source["reason"] = info.reason
    if info.omitted:
        source["omitted"] = info.omitted
    return source
