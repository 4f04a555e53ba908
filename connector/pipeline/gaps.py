"""Decides whether a cleanup that removed a needed version has lost a change, by comparing topics with tables.

The store has already tried to prove what changed from the surviving versions. Here a stream's topic is compared with
its table at the first commit that can still be read. If they are equal, the stream needs no event up to that commit,
and goes on from there. Otherwise it is a gap, and the caller applies `on_gap`.

A comparison is a scan like any other. So where tables take turns it raises `NotReady`, and the caller's task is planned
again. The caller must have changed no state by then.
"""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, takewhile

from cachetools import TTLCache

from ...feed.snapshots import open_rows
from ...store.errors import Gap, NotServed, Replaced, UsageError
from ...store.model import MAX_TYPES, Commit, Partition, Pin, Snapshot
from ..catalog.describer import TypeAt
from ..catalog.filters import fits
from ..state.advance import FoundUnchanged
from ..state.checkpoint import Phase, Property, Redaction, Stream
from .context import Context
from .snapshots import comparer_for
from .tasks import read_rows, with_every_duplicate

log = logging.getLogger("omnifeed")

# A hash is cut to fit its column's type. In these types, two values too often have the same one.
_NARROW = re.compile(r"bool|int8|int16|float16|date|time\(|decimal")

# Under `on_halt: hold`, a halted connector tries again every few seconds with a new pipeline. This keeps it from
# reading a whole topic and table each time. A stale entry can only prolong a halt.
_FOUND_DIFFERENT = TTLCache[object, bool](maxsize=MAX_TYPES, ttl=3600)


def inputs_of(id: str, stream: Stream) -> tuple[str, ...]:
    """The types whose tables the stream is read from."""
    return stream.path.types if stream.path else (id,)


def gap_in(pins: Iterable[Pin | None]) -> Gap | None:
    """The error from opening the first of these tables whose version is gone."""
    for pin in pins:
        try:
            open_rows(pin)
        except Gap as gap:
            return gap
        except UsageError:  # The version is there. Whoever reads its rows reports what is wrong with its key.
            continue
    return None


def lost_streams(context: Context, ids: Collection[str], before: Snapshot, after: Snapshot) -> dict[str, Gap]:
    """Those of these streams that cannot be read across a commit, and whose topics do not show them unchanged."""
    lost: dict[str, Gap] = {}
    for id in ids:
        types = () if id in context.state.unchanged else inputs_of(id, context.streams[id])
        gap = gap_in(side.pins.get(type) for type in types for side in (after, before))
        if gap and not is_unchanged(context, id, after.commit, gap):
            lost[id] = gap
    return lost


def is_unchanged(context: Context, id: str, commit: Commit, gap: Gap) -> bool:
    """Whether the stream needs no event for `commit`. The state then says up to which commit it needs none."""
    found = _first_equal(context, context.streams[id].partition, [id], commit, gap, every_type=False)
    if found:
        context.apply(FoundUnchanged(id, found))
    return found is not None


def unchanged_until(context: Context, name: str, commit: Commit, gap: Gap) -> Commit | None:
    """For a partition that lost whole commits: the first from `commit` on that survives, if no stream has changed."""
    ids = [id for id, stream in context.checkpoint.streams_in(name).items() if stream.selected]
    return _first_equal(context, name, ids, commit, gap, every_type=True)


def _first_equal(
    context: Context, name: str, ids: Collection[str], commit: Commit, gap: Gap, *, every_type: bool
) -> Commit | None:
    partition, streams = context.partitions[name], {id: context.streams[id] for id in ids}
    if isinstance(gap, Replaced | NotServed) or not context.sink.keeps_records:
        return None
    case = context.connector, context.checkpoint.offsets[name].commit, commit, repr(streams)
    if case in _FOUND_DIFFERENT or not all(map(_topic_can_tell, streams.values())):
        return None
    head = partition.head()

    def begin() -> Iterator[tuple[Commit, bool]]:
        candidates = _candidates(partition, commit)
        # `on_gap: diff` makes this very comparison at the head, and publishes nothing if it finds nothing.
        if context.settings.on_gap == "diff":
            candidates = takewhile(lambda candidate: candidate != head, candidates)
        if (first := next(candidates, None)) is None:
            return iter(())
        context.deliver_written()
        return _compared(context, partition, streams, chain([first], candidates), every_type=every_type)

    if len(streams) == 1:
        ((id, stream),) = streams.items()
        rows = read_rows(id, stream, head, context.scan_options)  # It tells the size of the work.
        outcome, _ = context.scanner.next_of(case, rows, partition, begin)
    else:  # Only a folder's tables take turns, and each has one stream.
        outcome = next(begin(), None)
    if outcome is None:
        return None
    survivor, is_equal = outcome
    if not is_equal:
        _FOUND_DIFFERENT[case] = True
        return None
    for stream in streams.values():
        _note_unchanged(context, stream, survivor)
    return survivor


def _compared(
    context: Context,
    partition: Partition,
    streams: Collection[str],
    candidates: Iterable[Commit],
    *,
    every_type: bool,
) -> Iterator[tuple[Commit, bool]]:
    """Yields the first candidate that can be read, and whether all is equal there. Any thread may run it."""
    for candidate in candidates:
        with suppress(Gap):
            snapshot = partition.snapshot(candidate)
            new_types = every_type and not snapshot.pins.keys() <= context.streams.keys()
            yield candidate, not new_types and all(_is_equal(context, id, snapshot) for id in streams)
            return


def _note_unchanged(context: Context, stream: Stream, commit: Commit) -> None:
    context.metrics.gap(stream.name, "unchanged")
    log.warning(
        "A cleanup removed versions of %s that were not yet published. Its topic equals its table at commit %s, so "
        "the connector goes on from there. Changes in between that cancelled out, if there were any, are lost.",
        *(stream.name, commit.id),
    )


def _candidates(partition: Partition, commit: Commit) -> Iterator[Commit]:
    """The commits from this one on at which whole tables may be readable, oldest first."""
    if partition.random_access:
        yield commit
        yield from partition.commits(commit)
    else:
        yield partition.anchor()


def _topic_can_tell(stream: Stream) -> bool:
    """Whether every change to the table would have made it differ from the topic."""
    complete = stream.phase is Phase.LIVE and not stream.partial and stream.resume_key is None
    return complete and stream.columns is not None and not any(map(_hides_changes, stream.columns))


def _hides_changes(column: Property) -> bool:
    redactions = column.redactions.values()
    return Redaction.MASK in redactions or (
        Redaction.HASH in redactions and bool(_NARROW.search(column.type))
    )


def _is_equal(context: Context, id: str, snapshot: Snapshot) -> bool:
    stream = context.streams[id]
    if not all(type in snapshot.pins for type in inputs_of(id, stream)):
        return False
    tables = [snapshot.pins[type].open() for type in inputs_of(id, stream)]
    if not all(fits(filter.sql, tables[filter.input]) for filter in stream.filters):
        return False
    if stream.path:
        known = [context.streams[type].columns or () for type in stream.path.types]
        if any(
            {c.name for c in was} - {c.name for c in now.columns}
            for was, now in zip(known, tables, strict=True)
        ):
            return False
    else:
        found = TypeAt(context.partitions[stream.partition], snapshot, snapshot.pins[id])
        stream = context.schemas.describer.for_comparing(stream, found)
        if stream is None:
            return False
    read = with_every_duplicate(read_rows(id, stream, snapshot.commit, context.scan_options))
    rows = context.scanner.scan(read, context.partitions[stream.partition])
    differences = comparer_for(context, id, stream, exact=True).differences(rows, snapshot.commit)
    return next(differences, None) is None
