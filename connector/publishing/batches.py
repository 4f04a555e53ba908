"""Hands one batch to the sink, as a step.

A batch is first written as it is, so good rows pay nothing. A sink takes nothing of a step that it refuses, so under
`on_bad_row: dead_letter` the batch can then be numbered again, from the earlier state, without its bad rows. Their dead
letters go in the same step, with a checkpoint past the whole batch, so a restart neither repeats nor loses one.
"""

import logging
from collections.abc import Sequence

from ...feed.emit import Emit
from ...feed.sort.keys import placeholder_addresses
from ...store.model import Commit
from ..catalog.partitioners import pin_node_key, require_as_many_partitions
from ..formats.corrections import Corrections
from ..formats.dead_letters import BadRow
from ..formats.key_prefix import with_prefix
from ..formats.refusals import Refused
from ..sinks.encoding import Encoder
from ..state.advance import Update
from ..state.updates.streams import KeySchemaPinned, SizeLimitRaised
from ..state.updates.transactions import TransactionEnded
from .bad_rows import publish_good_rows, with_large_updates_split
from .sequencer import Sequencer

log = logging.getLogger("omnifeed")

_NO_LIMIT = 1 << 62


def publish_batch(
    sequencer: Sequencer,
    id: str,
    rows: Emit | None,
    commit: Commit,
    *,
    last: bool = False,
    then: Sequence[Update] = (),
) -> None:
    """`then` are the updates that belong to the same step. `last` marks the end of a snapshot."""
    if rows is None:
        _write(sequencer, then)
        return
    prepare(sequencer, id, rows)
    stops_at_bad_rows, before = sequencer.settings.on_bad_row == "stop", sequencer.state
    if stops_at_bad_rows or not placeholder_addresses(rows.order):
        try:
            sequencer.publish(id, rows, commit, last=last)
            _write(sequencer, then)
            return
        except Refused:
            sequencer.undo(before)
            if stops_at_bad_rows:
                raise
    bad_rows = publish_good_rows(sequencer, id, rows, commit, last=last)
    _write_with_dead_letters(sequencer, id, bad_rows, commit, then)


def publish_corrections(
    sequencer: Sequencer, id: str, rows: Corrections, commit: Commit, *, then: Sequence[Update] = ()
) -> None:
    """The comparison has left the bad rows out already."""
    prepare(sequencer, id, rows)
    if sequencer.settings.on_bad_row != "stop":
        rows = with_large_updates_split(sequencer, id, rows, commit)
    sequencer.publish(id, rows, commit)
    _write_with_dead_letters(sequencer, id, rows.bad_rows, commit, then)


def _write(sequencer: Sequencer, updates: Sequence[Update]) -> None:
    for update in updates:
        if isinstance(update, TransactionEnded):  # It comes with an END marker.
            sequencer.end_transaction(update.partition)
        else:
            sequencer.apply(update)
    sequencer.write()


def _write_with_dead_letters(
    sequencer: Sequencer, id: str, bad_rows: Sequence[BadRow], commit: Commit, then: Sequence[Update]
) -> None:
    name = sequencer.streams[id].name
    sequencer.publish_dead_letters(id, bad_rows, commit)
    _write(sequencer, then)
    if bad_rows:
        count = "1 row" if len(bad_rows) == 1 else f"{len(bad_rows):,} rows"
        message = "Left out %s of %s at commit %s, under `on_bad_row: dead_letter`. %s"
        log.warning(message, count, name, commit.id, bad_rows[0].message)


def prepare(sequencer: Sequencer, id: str, rows: Emit | Corrections) -> None:
    """Stores what the stream's first records fix for good."""
    require_as_many_partitions(sequencer.streams[id], sequencer.streams)
    if encoder := sequencer.encoder:
        _note_size_limit(sequencer, encoder, id)
        _pin_key_schemas(sequencer, encoder, id, rows)


def _note_size_limit(sequencer: Sequencer, encoder: Encoder, id: str) -> None:
    stream = sequencer.streams[id]
    if stream.topic and (limit := encoder.limit_of(stream.topic.name)):
        size = _NO_LIMIT if sequencer.settings.on_oversized == "omit" else limit.bytes
        if size > stream.size_limit:
            sequencer.apply(SizeLimitRaised(id, size))


def _pin_key_schemas(sequencer: Sequencer, encoder: Encoder, id: str, rows: Emit | Corrections) -> None:
    """Where rows are partitioned as their nodes are, the first of the two to be published fixes the nodes' keys too."""
    stream, serializer = sequencer.streams[id], encoder.format.serializer
    assert stream.topic
    keys = with_prefix(rows.keys, stream.key_prefix).schema if isinstance(rows, Emit) else None
    pinned = {id: serializer.pin_key_schema(stream.topic.name, stream.key_schema_id, keys)}
    pinned |= pin_node_key(stream, sequencer.streams, serializer)
    for each, schema_id in pinned.items():
        if schema_id != sequencer.streams[each].key_schema_id:
            sequencer.apply(KeySchemaPinned(each, schema_id))
