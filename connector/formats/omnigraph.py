"""The `omnigraph` format: the engine's own change object, with its cause beside it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa

from ...feed.emit import Emit, Op
from ...feed.text import TEXT, Part, concat
from ...store.model import Kind
from .format import Format, Record, Share, SourceInfo, by_op, where
from .images import ImageFinder
from .json_encoder import EngineJsonEncoder
from .json_images import Changes

_OPS = [op.word for op in Op]
_NOT_PROPERTIES = {Kind.NODE: ("id",), Kind.EDGE: ("id", "src", "dst"), Kind.VIEW: ("id",), Kind.TABLE: ()}


class Omnigraph(Format):
    """Its values are always JSON, spelled as the engine does. The serializer writes its keys, and reads both."""

    json = EngineJsonEncoder()

    def values(self, emit: Emit, info: SourceInfo) -> pa.Array:
        return self._values(emit, info, _opening(info))

    def values_in_run(self, emit: Emit, shares: Sequence[Share]) -> pa.Array:
        openings = pa.array([_opening(share.info) for share in shares], TEXT)
        share_of_row = np.repeat(np.arange(len(shares)), [len(share) for share in shares])
        return self._values(emit, shares[0].info, openings.take(share_of_row))

    def _values(self, emit: Emit, info: SourceInfo, opening: Part) -> pa.Array:
        keys = emit.keys.drop_columns(list(info.partitioner.added)) if info.partitioner else emit.keys
        parts = [opening, ',"id":', *self._id(keys)]
        parts += [',"op":"', by_op(emit.ops, _OPS), '"']
        for name, rows, present in (
            ("before", emit.before, emit.has_before),
            ("after", emit.after, emit.has_after),
        ):
            if rows is not None:
                parts += where(present, [f',"{name}":', *self._image(rows, info)], "")
        return concat([*parts, "}"], len(emit))

    def after_images(self, emit: Emit, info: SourceInfo) -> pa.Array:
        assert emit.after is not None
        return concat(self._image(emit.after, info), len(emit))

    def image_finder(self, topic: str) -> ImageFinder:
        return Changes()

    def properties(self, record: Record) -> Record | None:
        return record["after"]["properties"] if "after" in record else None

    def image(self, record: Record) -> Record:
        ends = record["after"].get("endpoints", {})
        # No property can have these names, so they cannot clash with one called `src`.
        return {**record["after"]["properties"], **{f"<{end}>": id for end, id in ends.items()}}

    def label(self, name: str, declared: str | None) -> str:
        return declared or name

    def restate(self, record: Record, op: Op, info: SourceInfo, former: Record | None = None) -> bytes:
        side = "before" if op is Op.DELETE else "after"
        images = {"before": former["after"]} if former else {}
        return orjson.dumps(
            {**_heading(info), "id": record["id"], "op": op.word, **images, side: record["after"]}
        )

    def omitted(self, record: Record) -> Sequence[str]:
        return record.get("omitted", ())

    def size(self, column: pa.Array) -> int:
        return self.json.text(column).nbytes

    def _id(self, keys: pa.Table) -> list[Part]:
        """A plain table's key is its one value, or the list of them."""
        values = [self.json.value(column.combine_chunks()) for column in keys.columns]
        if len(values) == 1:
            return values[0]
        return ["[", *[part for value in values for part in (",", *value)][1:], "]"]

    def _image(self, rows: pa.Table, info: SourceInfo) -> list[Part]:
        kind = info.type.kind
        names = [name for name in rows.column_names if name not in _NOT_PROPERTIES[kind]]
        labels = [info.declared.get(name, name) for name in names]
        parts = ['{"properties":', *self.json.fields(labels, [rows[name] for name in names])]
        if kind is Kind.EDGE:
            parts += [',"endpoints":', *self.json.fields(["from", "to"], [rows["src"], rows["dst"]])]
        return [*parts, "}"]


def _opening(info: SourceInfo) -> str:
    return orjson.dumps(_heading(info)).decode()[:-1]


def _heading(info: SourceInfo) -> Record:
    commit, type = info.commit, info.type
    cause = {
        "graph_commit_id": commit.id,
        "parent_commit_id": commit.parent_id,
        "merged_parent_commit_id": commit.merged_parent_id,
        "authored_branch": commit.branch,
        "actor_id": commit.actor,
        "authored_at": commit.created_at,
    }
    heading = {
        "cause": {name: value for name, value in cause.items() if value is not None},
        "kind": type.kind,
        "type": {"id": type.public_id or type.id, "name": type.name},
        "reason": info.reason,
        "omitted": info.omitted,
    }
    return {name: value for name, value in heading.items() if value}
