"""Finds out whether a cleanup has lost a change, by comparing topics with the first version that survives."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, takewhile

from cachetools import TTLCache

from ...store.errors import Gap, NotServed, Replaced
from ...store.model import MAX_TYPES, Commit, Partition, Snapshot
from ..catalog.describer import Describer, TypeAt
from ..catalog.filters import fits
from ..publishing.sequencer import Sequencer
from ..scan.scanner import Scanner
from ..state.checkpoint import Phase, Property, Redaction, Stream
from .comparison import Comparisons
from .policy import GapPolicy

# A hash is cut to fit its column's type. In these types, two values too often have the same one.
_NARROW = re.compile(r"bool|int8|int16|float16|date|time\(|decimal")

# Under `on_halt: hold`, a halted connector tries again every few seconds with a new pipeline. This keeps it from
# reading a whole topic and table each time. A stale entry can only prolong a halt.
_FOUND_DIFFERENT = TTLCache[object, bool](maxsize=MAX_TYPES, ttl=3600)

#: The first commit that could be read, and whether all was equal there.
_Outcome = tuple[Commit, bool]


class UnchangedFinder:
    def __init__(
        self,
        sequencer: Sequencer,
        scanner: Scanner,
        describer: Describer,
        comparisons: Comparisons,
        policy: GapPolicy,
    ) -> None:
        self._sequencer, self._scanner, self._describer = sequencer, scanner, describer
        self._comparisons, self._policy = comparisons, policy

    def first_equal(
        self,
        name: str,
        streams: Mapping[str, Stream],
        commit: Commit,
        gap: Gap,
        *,
        known_types: Collection[str] | None = None,
    ) -> Commit | None:
        """The first readable commit from this one on, if the streams' topics equal it and it has only `known_types`."""
        if isinstance(gap, Replaced | NotServed) or not all(map(_topic_can_tell, streams.values())):
            return None
        case = (
            self._sequencer.connector,
            self._sequencer.checkpoint.offsets[name].commit,
            commit,
            repr(streams),
        )
        if case in _FOUND_DIFFERENT:
            return None
        outcome = self._outcome(case, self._scanner.partitions[name], streams, commit, known_types)
        if outcome is None:
            return None
        survivor, is_equal = outcome
        if not is_equal:
            _FOUND_DIFFERENT[case] = True
        return survivor if is_equal else None

    def _outcome(
        self,
        case: object,
        partition: Partition,
        streams: Mapping[str, Stream],
        commit: Commit,
        known_types: Collection[str] | None,
    ) -> _Outcome | None:
        head = partition.head()

        def begin() -> Iterator[_Outcome]:
            candidates = iter(partition.readable_from(commit))
            if (
                self._policy.diffs
            ):  # That makes this very comparison at the head, and publishes what it finds.
                candidates = takewhile(lambda candidate: candidate != head, candidates)
            first = next(candidates, None)
            if first is None:
                return iter(())
            self._sequencer.deliver_written()
            return self._compared(partition, streams, chain([first], candidates), known_types)

        for id, stream in streams.items():  # The first one's rows stand for the size of the work.
            return self._scanner.next_of(case, self._comparisons.rows_of(id, stream, head), begin)[0]
        return next(begin(), None)

    def _compared(
        self,
        partition: Partition,
        streams: Mapping[str, Stream],
        candidates: Iterable[Commit],
        known_types: Collection[str] | None,
    ) -> Iterator[_Outcome]:
        """Yields one outcome at most. Any thread may run it."""
        for candidate in candidates:
            with suppress(Gap):
                snapshot = partition.snapshot(candidate)
                if known_types is not None and not snapshot.pins.keys() <= set(known_types):
                    yield candidate, False
                else:
                    yield (
                        candidate,
                        all(self._is_equal(partition, snapshot, *each) for each in streams.items()),
                    )
                return

    def _is_equal(self, partition: Partition, snapshot: Snapshot, id: str, stream: Stream) -> bool:
        later = self._with_later_columns(partition, snapshot, id, stream)
        if later is None:
            return False
        comparison = self._comparisons.of(id, later, self._sequencer.streams, snapshot.commit, exact=True)
        return next(comparison.differences(), None) is None

    def _with_later_columns(
        self, partition: Partition, snapshot: Snapshot, id: str, stream: Stream
    ) -> Stream | None:
        """None if the stream's schema has changed so much that its topic cannot stand for that snapshot."""
        inputs = stream.inputs(id)
        if not snapshot.pins.keys() >= set(inputs):
            return None
        tables = [snapshot.pins[type].open() for type in inputs]
        if not all(fits(filter.sql, tables[filter.input]) for filter in stream.filters):
            return None
        if not stream.path:
            return self._describer.for_comparing(stream, TypeAt(partition, snapshot, snapshot.pins[id]))
        for type, table in zip(inputs, tables, strict=True):
            known = {column.name for column in self._sequencer.streams[type].columns or ()}
            if not known <= {column.name for column in table.columns}:
                return None
        return stream


def _topic_can_tell(stream: Stream) -> bool:
    """Whether every change to the table would have made it differ from the topic."""
    is_complete = stream.phase is Phase.LIVE and not stream.partial and stream.resume_key is None
    return is_complete and stream.columns is not None and not any(map(_hides_changes, stream.columns))


def _hides_changes(column: Property) -> bool:
    redactions = column.redactions.values()
    if Redaction.MASK in redactions:
        return True
    return Redaction.HASH in redactions and bool(_NARROW.search(column.type))
