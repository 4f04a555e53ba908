"""The manifest of formats 6 to 9: an append-only list of rows, which is folded into the current state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..lance.compaction import same_fragments
from ..lance.dataset import Version
from ..lance.fragment import Fragment
from ..model import MAIN, Commit, Kind
from .format_version import unexpected_layout
from .manifest_rows import read_ahead, read_rows
from .schema_ir import TableId
from .state import Entry, ManifestState, parse_table_key

COLUMNS = {
    **dict.fromkeys(["object_id", "object_type", "location", "metadata", "table_key"], pa.string()),
    **dict.fromkeys(["stable_table_id", "table_incarnation_id", "table_version"], pa.uint64()),
    "table_branch": pa.string(),
    "row_count": pa.uint64(),
}
_PUBLISHES = ("update", "append")
_GROUP = ["object_type", "stable_table_id", "table_incarnation_id"]
_FEW_ROWS = 200

Row = dict[str, Any]
#: Computes a sequence number for each row. Among the rows of one kind and table, the greatest wins.
Clock = Callable[[pa.Table], Any]


@dataclass
class FoldedRows:
    """The rows that determine a snapshot: each table's name, latest pin and tombstone, and the head commit."""

    tables: dict[TableId, tuple[Kind, str, str]] = field(default_factory=dict)
    pins: dict[TableId, tuple[int, str | None, int, int]] = field(default_factory=dict)
    tombstones: dict[TableId, int] = field(default_factory=dict)
    head_rows: dict[str, str] = field(default_factory=dict)
    head: Commit | None = None

    def copy(self) -> FoldedRows:
        return FoldedRows(
            dict(self.tables), dict(self.pins), dict(self.tombstones), dict(self.head_rows), self.head
        )

    def add(self, row: Row) -> None:
        id, clock = (row["stable_table_id"], row["table_incarnation_id"]), row["clock"]
        match row["object_type"]:
            case "table":
                self.tables[id] = *parse_table_key(row["table_key"]), row["location"].strip("/")
            case "table_version" if clock >= self.pins.get(id, (0,))[0]:
                # An equal clock replaces the pin: in format 6 a merge can move it to another Lance branch.
                self.pins[id] = clock, row["table_branch"], int(row["table_version"]), int(row["row_count"])
            case "table_tombstone":
                self.tombstones[id] = max(clock, self.tombstones.get(id, 0))
            case "graph_commit":
                commit = _commit(row)
                if self.head is None or _recency(commit) > _recency(self.head):
                    self.head = commit
            case "graph_head":
                self.head_rows[row["object_id"].partition(":")[2]] = row["metadata"]
            case _:
                pass

    def state(self, *, verified: bool) -> ManifestState:
        if self.head is None:
            raise ValueError("there is no commit")
        entries = {
            id: Entry(*self.tables[id], ref, version, rows)
            for id, (clock, ref, version, rows) in self.pins.items()
            if self.tombstones.get(id, 0) < clock
        }
        return ManifestState(self.head, entries, verified, decoder_data=self)


def fold(manifest: Version, previous: tuple[Version, ManifestState] | None, clock: Clock) -> FoldedRows:
    """Folds the manifest's rows. Given the `previous` version, it reads only the new fragments where it can."""
    _require_columns(manifest)
    folded, fragments = FoldedRows(), manifest.fragments
    if previous and isinstance(known := previous[1].decoder_data, FoldedRows):
        # A publish only adds rows or replaces them, and a compaction only moves them.
        operation = manifest.transaction and manifest.transaction.operation
        if operation == "rewrite" or same_fragments(previous[0], manifest):
            return known
        if operation in _PUBLISHES:
            folded = known.copy()
            fragments = _added_fragments(previous[0], manifest)
    for batch in read_rows(manifest, fragments, COLUMNS):
        for row in _drop_superseded(batch.append_column("clock", clock(batch))):
            folded.add(row)
    return folded


def _added_fragments(previous: Version, manifest: Version) -> list[Fragment]:
    had = {fragment.files for fragment in previous.fragments}
    return [fragment for fragment in manifest.fragments if fragment.files not in had]


def history(manifest: Version, head: Commit, since: int) -> list[Commit]:
    """Returns the commits, newest first. Each version usually appends a fragment, so the last ones are read first."""
    fragments = manifest.fragments
    tail = fragments[-(manifest.number - since + 1) :]
    chain = _chain(manifest, tail, head, since)
    if chain[-1].version > since and len(tail) < len(fragments):
        chain = _chain(manifest, fragments, head, since)
    if since <= 1 and chain[-1].parent_id:
        raise ValueError("the commits do not lead back to a first one")
    return chain


def _chain(manifest: Version, fragments: Sequence[Fragment], head: Commit, since: int) -> list[Commit]:
    wanted = (pc.field("object_type") == "graph_commit") & (pc.field("table_version") >= since)
    by_id: dict[str | None, Commit] = {}
    for batch in read_rows(manifest, fragments, COLUMNS):
        rows = batch.filter(wanted).select(["object_id", "metadata", "table_version", "table_branch"])
        by_id.update((commit.id, commit) for commit in map(_commit, rows.to_pylist()))
    chain = [head]
    while parent := by_id.pop(chain[-1].parent_id, None):
        chain.append(parent)
    return chain


def prepare(manifest: Version) -> None:
    """Fetches the rows that this version added, if it is an ordinary publish."""
    if manifest.transaction and manifest.transaction.operation in _PUBLISHES:
        _require_columns(manifest)
        list(read_rows(manifest, manifest.fragments[-1:], COLUMNS))


def prepare_all(manifests: Sequence[Version]) -> None:
    """`prepare` for many versions, with one read."""
    publishes = [each for each in manifests if each.transaction and each.transaction.operation in _PUBLISHES]
    if publishes:
        last = publishes[-1]
        _require_columns(last)
        alike = [each for each in publishes if each.is_read_like(last)]
        read_ahead(last, [fragment for each in alike for fragment in each.fragments[-1:]], COLUMNS)


def _require_columns(manifest: Version) -> None:
    stored = {field.name: field.type for field in manifest.fields}
    if wrong := [name for name, type in COLUMNS.items() if stored.get(name) != type]:
        raise unexpected_layout(manifest.label, f"the column {wrong[0]} is missing or of another type")


def _drop_superseded(batch: pa.Table) -> list[Row]:
    """Drops most of the rows that a later row of the same kind and table supersedes, to save Python work."""
    if batch.num_rows > _FEW_ROWS:
        last = batch.group_by(_GROUP, use_threads=False).aggregate([("clock", "max")])["clock_max"]
        batch = batch.filter(pc.field("clock").isin(last.combine_chunks()) | pc.field("clock").is_null())
    return batch.to_pylist()


def _commit(row: Row) -> Commit:
    details = orjson.loads(row["metadata"])
    texts = [details.get(name) for name in ("parent_commit_id", "merged_parent_commit_id", "actor_id")]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise ValueError("a commit's parent or actor is not text")
    parent, merged, actor = texts
    version, created_at = int(row["table_version"]), int(details["created_at"])
    return Commit(row["object_id"], version, created_at, parent, merged, row["table_branch"] or MAIN, actor)


def _recency(commit: Commit) -> tuple[int, int, str]:
    return commit.version, commit.created_at, commit.id
