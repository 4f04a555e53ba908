"""Storage format 6 (OmniGraph 0.9 and 0.10): the manifest is a list of rows that only grows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import corrupt
from ..model import MAIN, Commit, Cost, Kind, Type
from ..tables.dataset import Version
from ..tables.fragment import Fragment
from ..tables.table import LanceTable
from .state import Entry, State, TableId

COLUMNS = (
    "object_id",
    "object_type",
    "location",
    "metadata",
    "table_key",
    "stable_table_id",
    "table_incarnation_id",
    "table_version",
    "table_branch",
    "row_count",
)
_MANIFEST = Type(Kind.TABLE, "__manifest", "__manifest")
_GROUP = ["object_type", "stable_table_id", "table_incarnation_id"]
_FEW_ROWS = 200

Row = dict[str, Any]


@dataclass
class Fold:
    """The rows that decide a snapshot: each table's name, greatest pin and tombstone, and the head."""

    tables: dict[TableId, tuple[Kind, str, str]] = field(default_factory=dict)
    pins: dict[TableId, tuple[int, str | None, int]] = field(default_factory=dict)
    tombstones: dict[TableId, int] = field(default_factory=dict)
    head: Commit | None = None

    def copy(self) -> Fold:
        return Fold(dict(self.tables), dict(self.pins), dict(self.tombstones), self.head)

    def add(self, row: Row) -> None:
        id, version = (row["stable_table_id"], row["table_incarnation_id"]), row["table_version"]
        match row["object_type"]:
            case "table":
                kind, _, name = row["table_key"].partition(":")
                self.tables[id] = Kind(kind), name, row["location"].strip("/")
            case "table_version" if version >= self.pins.get(id, (0,))[0]:
                # An equal version replaces the pin: a merge can move it to another Lance branch.
                self.pins[id] = version, row["table_branch"], int(row["row_count"])
            case "table_tombstone":
                self.tombstones[id] = max(version, self.tombstones.get(id, 0))
            case "graph_commit":
                commit = _commit(row)
                if self.head is None or _age(commit) > _age(self.head):
                    self.head = commit
            case _:
                pass

    def state(self) -> State:
        if self.head is None:
            raise ValueError("it holds no commit")
        entries = {
            id: Entry(*self.tables[id], ref, version, rows)
            for id, (version, ref, rows) in self.pins.items()
            if self.tombstones.get(id, 0) < version
        }
        return State(self.head, entries, self)


def state(manifest: Version, previous: tuple[Version, State] | None) -> State:
    fold, fragments = Fold(), manifest.fragments
    if previous and isinstance(known := previous[1].memo, Fold):
        # A publish only adds rows or replaces them, and a compaction only moves them.
        operation = manifest.transaction and manifest.transaction.operation
        if operation == "rewrite" or fragments == previous[0].fragments:
            return previous[1]
        if operation in ("update", "append"):
            had = {fragment.files for fragment in previous[0].fragments}
            fold, fragments = known.copy(), [f for f in fragments if f.files not in had]
    batches = _read(manifest, fragments)
    return fold_rows(fold, (row for batch in batches for row in _deciding(batch)), manifest.label)


def fold_rows(fold: Fold, rows: Iterable[Row], label: str) -> State:
    try:
        for row in rows:
            fold.add(row)
        return fold.state()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise corrupt(f"Cannot decode the rows of {label}: {error!r}") from error


def log(manifest: Version, since: int) -> list[Commit]:
    wanted = (pc.field("object_type") == "graph_commit") & (pc.field("table_version") >= since)
    commits: list[Commit] = []
    for batch in _read(manifest, manifest.fragments):
        try:
            rows = batch.filter(wanted).select(["object_id", "metadata", "table_version", "table_branch"])
            commits += map(_commit, rows.to_pylist())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise corrupt(f"Cannot decode the commits of {manifest.label}: {error!r}") from error
    return commits


def _read(manifest: Version, fragments: Sequence[Fragment]) -> Iterator[pa.Table]:
    table = LanceTable.as_stored(_MANIFEST, manifest)
    columns = [column for column in table.columns if column.name in COLUMNS]
    return (rows for _, rows in table.scan(fragments, columns, Cost()))


def _deciding(batch: pa.Table) -> list[Row]:
    """Leaves out the rows that a greater version of the same thing overrules."""
    if batch.num_rows > _FEW_ROWS:
        greatest = batch.group_by(_GROUP, use_threads=False).aggregate([("table_version", "max")])
        versions = greatest["table_version_max"].combine_chunks()
        keep = pc.field("table_version").isin(versions) | (pc.field("object_type") == "table")
        batch = batch.filter(keep)
    return batch.to_pylist()


def _commit(row: Row) -> Commit:
    details = orjson.loads(row["metadata"])
    texts = [details.get(name) for name in ("parent_commit_id", "merged_parent_commit_id", "actor_id")]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise TypeError("a commit's parent or actor is not text")
    parent, merged, actor = texts
    version, created_at = int(row["table_version"]), int(details["created_at"])
    return Commit(row["object_id"], version, created_at, parent, merged, row["table_branch"] or MAIN, actor)


def _age(commit: Commit) -> tuple[int, int, str]:
    return commit.version, commit.created_at, commit.id
