"""Applies `on_bad_row: dead_letter` to a batch that the sink has refused."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ...feed.absent import leave_out
from ...feed.emit import Emit, Op
from ...store.model import Commit, Kind
from ..formats.corrections import Correction, Corrections
from ..formats.dead_letters import BadRow
from ..formats.format import SourceInfo
from ..sinks.sink import EventBatch
from ..state.checkpoint import ResyncReason, Stream
from ..state.phases import Trigger
from ..state.updates.streams import RowsPassed, Triggered
from .screening import Problem, bad_after_images, bad_before_images, mask_of
from .sequencer import Sequencer

_DELETE = np.array([Op.DELETE.value], np.int8)
# The size of a row's record can change: the commit's details vary, and columns are added.
_SIZE_DRIFT = 2048


def with_large_updates_split(
    sequencer: Sequencer, id: str, batch: Corrections, commit: Commit
) -> Corrections:
    refused = sequencer.refusals(EventBatch(sequencer.source_info(id, commit).advanced(len(batch)), batch))
    events: list[Correction] = []
    for row, event in enumerate(batch.events):
        if row in refused:
            events += [
                Correction(event.key, Op.DELETE, event.former, partition=event.partition),
                Correction(event.key, Op.INSERT, event.record, partition=event.partition),
            ]
        else:
            events.append(event)
    return replace(batch, events=events)


def publish_good_rows(
    sequencer: Sequencer, id: str, emit: Emit, commit: Commit, *, last: bool
) -> Sequence[BadRow]:
    # The rows are judged with the largest numbers that they can get, so that what fits now still fits when numbered.
    source, refusals = sequencer.source_info(id, commit).advanced(2 * len(emit)), sequencer.refusals
    before, after = bad_before_images(refusals, source, emit), bad_after_images(refusals, source, emit)
    too_large_together = refusals(EventBatch(source, emit)).keys() - before.keys() - after.keys()
    stream = sequencer.streams[id]
    maybe_held = _maybe_in_topic(sequencer, stream, emit, before, after)
    if maybe_held and not (stream.key or stream.partial):
        # Consumers count these rows, so a needless delete would do harm. The topic shows which are needed.
        sequencer.apply(Triggered(id, Trigger.REPAIR_ASKED, ResyncReason.REPAIR))
        maybe_held = set[int]()
    no_before, no_after = mask_of(emit, before.keys() | too_large_together), mask_of(emit, after)

    # A row whose key must first be deleted starts a run. In the run, it then has no before image.
    starts = sorted({0, *too_large_together, *maybe_held, len(emit)})
    kept = np.flatnonzero(~no_after)
    for start, stop in pairwise(starts):
        first = emit.slice(start, start + 1)
        if start in too_large_together:
            sequencer.publish(id, replace(first, ops=_DELETE, after=None), commit)
        elif start in maybe_held and (problem := _delete_by_key(sequencer, id, first, source)):
            after.setdefault(start, problem)
        if run := leave_out(emit.slice(start, stop), no_before[start:stop], no_after[start:stop]):
            sequencer.publish(id, run, commit, last=last and bool(stop > kept[-1]))
    sequencer.apply(RowsPassed(id, emit.continuation.key))
    return [problem.in_row(emit, row) for row, problem in sorted(after.items())]


def _maybe_in_topic(
    sequencer: Sequencer,
    stream: Stream,
    emit: Emit,
    before: Mapping[int, Problem],
    after: Mapping[int, Problem],
) -> set[int]:
    """The rows for whose keys the topic may hold an older row, although the change has no good image of one.

    A before image that is too large today may have been published under a higher limit, or with values omitted. Under
    `keep_one` the topic may hold another row of the key. A snapshot that has a `reason` may replace rows without reading them.
    """
    if emit.ops[0] == Op.SNAPSHOT:
        replaces_rows = stream.snapshot_reason and stream.key
        return _without_address(after) if replaces_rows else set()
    if sequencer.settings.on_duplicate_key == "keep_one" and stream.kind is Kind.TABLE and stream.key:
        return _without_address(before)
    limit = stream.size_limit + _SIZE_DRIFT
    return {row for row, problem in before.items() if problem.size and problem.size <= limit}


def _without_address(problems: Mapping[int, Problem]) -> set[int]:
    return {row for row, problem in problems.items() if problem.address is None}


def _delete_by_key(sequencer: Sequencer, id: str, one: Emit, source: SourceInfo) -> Problem | None:
    """Publishes a delete whose before image omits every value but the key, unless even that is refused."""
    image = one.before if one.has_before[0] else one.after
    assert image is not None
    kept = {*one.keys.column_names, *(("src", "dst") if one.type.kind is Kind.EDGE else ())}
    columns = {n: image[n] if n in kept else pa.nulls(1, image[n].type) for n in image.column_names}
    omitted = tuple(name for name in columns if name not in kept)
    if encoder := sequencer.encoder:
        omitted = tuple(encoder.format.label(name, source.declared.get(name)) for name in omitted)
    delete = replace(one, ops=_DELETE, before=pa.table(columns), after=None)
    if refused := sequencer.refusals(EventBatch(replace(source, omitted=omitted), delete)):
        return Problem.of(refused[0])
    sequencer.publish(id, delete, source.commit, omitted=omitted)
    return None
