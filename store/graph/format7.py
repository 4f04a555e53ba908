"""Storage formats 7 to 9 (OmniGraph 0.11): a table's pin is the one that was written last.

The columns are those of format 6. The id of a pin or a tombstone ends in the manifest version that
wrote it, and the Lance version that it names can fall.
"""

from functools import partial
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..lance.dataset import Version
from ..model import Commit
from . import flat
from .format_version import decoding
from .state import ManifestState

INCREMENTAL: bool = True

_CLOCKED = pa.array(["table_version", "table_tombstone"])
_ROW_TYPES = {*_CLOCKED.to_pylist(), "table", "graph_commit", "graph_head"}
_CLOCKED_ID = r"^table_(version|tombstone):[0-9a-f]{16}:[0-9a-f]{16}:[0-9]{20}$"


def state(manifest: Version, previous: tuple[Version, ManifestState] | None) -> ManifestState:
    with decoding(manifest.label):
        # An abandoned experiment used these format numbers too, with other columns and rows.
        if extra := {field.name for field in manifest.fields} - {*flat.COLUMNS, "base_objects"}:
            raise ValueError(f"the column {min(extra)} is unknown")
        fold = flat.fold(manifest, previous, partial(_clock, manifest.number))
        state = fold.state(verified=False)
        named = orjson.loads(fold.head_rows.get(state.commit.branch, "{}")).get("head_commit_id")
        if named != state.commit.id:
            raise ValueError(f"the last commit is {state.commit.id}, but the head row names {named}")
        return state


def history(manifest: Version, state: ManifestState, since: int) -> list[Commit]:
    with decoding(manifest.label):
        return flat.history(manifest, state.commit, since)


def archived_state(state: ManifestState, id: str) -> ManifestState | None:
    return None


def _clock(now: int, rows: pa.Table) -> Any:
    if unknown := set(rows["object_type"].unique().to_pylist()) - _ROW_TYPES:
        raise ValueError(f"the row type {min(unknown)} is unknown")
    clocked = pc.is_in(rows["object_type"], value_set=_CLOCKED)
    ids = pc.if_else(clocked, rows["object_id"], None)
    if pc.all(pc.match_substring_regex(ids, _CLOCKED_ID)).as_py() is False:
        raise ValueError("the id of a pin or a tombstone does not end in a manifest version")
    clock = pc.coalesce(pc.utf8_slice_codeunits(ids, -20).cast(pa.uint64()), rows["table_version"])
    if (pc.max(clock).as_py() or 0) > now:
        raise ValueError("a row claims to come from a later version")
    return clock
