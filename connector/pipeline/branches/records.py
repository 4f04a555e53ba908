"""The records of the topic `<name>.branches`."""

from typing import Literal

from ....store.address import address_of
from ....store.model import Kind
from ...catalog.routes import LIVES
from ...publishing.sequencer import now_ms
from ...state.updates.branches import LifeAnnounced
from ..context import Context


def announce(
    context: Context,
    event: Literal["created", "merged", "deleted"],
    partition: str,
    *,
    branch: str | None,
    branch_id: str | None,
    commit_id: str,
    complete: bool,
    into: str | None = None,
    merged_parent_id: str | None = None,
) -> int:
    """`partition` is any of the same graph or table. Returns the record's `seq`."""
    context.apply(LifeAnnounced())
    trunk, seq = address_of(partition).trunk, context.checkpoint.branch_seq
    streams = context.checkpoint.streams_in(trunk.name).values()
    table = trunk.table or next((stream.name for stream in streams if stream.kind is Kind.TABLE), None)
    key = {"db": trunk.source or context.source.name, "table": table, "branch": branch}
    details = {"branch_id": branch_id, "commit_id": commit_id, "into": into, "complete": complete}
    # Events are in other topics, and name only the branch. These place the record among them.
    details |= {"merged_parent_commit_id": merged_parent_id, "event_seq": context.checkpoint.seq}
    context.sequencer.announce(LIVES, key, {"event": event, **key, **details, "ts_ms": now_ms(), "seq": seq})
    context.metrics.branch_event(event)
    return seq
