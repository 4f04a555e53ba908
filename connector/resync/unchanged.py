"""Finds out whether a cleanup has lost a change, by comparing topics with the first version that survives."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, takewhile

from cachetools import LRUCache, TTLCache

from ...store.errors import Gap, NotServed, Replaced
from ...store.model import MAX_TYPES, Commit, Partition, Snapshot, Table
from ..catalog.describer import Describer, TypeAt
from ..catalog.filters import fits
from ..publishing.sequencer import Sequencer
from ..scan.scanner import Scanner
from ..state.checkpoint import FINISHED_ROW, Stream
from .comparison import Comparisons
from .next_version import ComparedChanges, NextVersion
from .policy import GapPolicy, topic_can_tell

# Under `on_halt: hold`, a halted connector tries again every few seconds with a new pipeline. This keeps it from
# reading a whole topic and table each time. A stale entry can only prolong a halt.
_FOUND_DIFFERENT = TTLCache[object, bool](maxsize=MAX_TYPES, ttl=3600)

# For the changes that wait to be published, of all a graph's types together.
_WAITING_BYTES = 32 << 20


@dataclass(frozen=True)
class _Outcome:
    survivor: Commit  # The first commit that could be read.
    is_equal: bool
    changes: ComparedChanges | None = None  # If the topic differs from it by that one commit.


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
        self._proven: dict[str, Commit] = {}  # By stream, the commit by which alone its topic differs.
        self._waiting = LRUCache[tuple[str, Commit], ComparedChanges](
            _WAITING_BYTES, lambda kept: kept.size + 1
        )

    def first_equal(
        self,
        name: str,
        streams: Mapping[str, Stream],
        commit: Commit,
        gap: Gap,
        *,
        known_types: Collection[str] | None = None,
        is_next: bool = False,
    ) -> Commit | None:
        """The first readable commit from this one on, if the streams' topics equal it and it has only `known_types`.

        If it `is_next` for the one stream, the same comparison settles `differs_by`, so the topic is read only once.
        """
        if isinstance(gap, Replaced | NotServed) or not all(map(topic_can_tell, streams.values())):
            return None
        case = (
            self._sequencer.connector,
            self._sequencer.checkpoint.offsets[name].commit,
            commit,
            repr(streams),
        )
        if case in _FOUND_DIFFERENT or any(self._proven.get(id) == commit for id in streams):
            return None
        partition = self._scanner.partitions[name]
        if is_next:
            outcome = self._outcome_at_next(case, partition, *next(iter(streams.items())), commit)
        else:
            outcome = self._outcome(case, partition, streams, commit, known_types)
        if outcome and not outcome.is_equal and outcome.changes is None:
            _FOUND_DIFFERENT[case] = True
        return outcome.survivor if outcome and outcome.is_equal else None

    def is_next_version(self, id: str, stream: Stream, commit: Commit) -> bool:
        """Whether the commit directly follows the offset, can be read, and is of a kind for which a proof can be had."""
        partition = self._scanner.partitions[stream.partition]
        parent = self._sequencer.checkpoint.offsets[stream.partition].commit
        if commit.parent_id != parent.id or not partition.can_compare_any_commits():
            return False
        try:
            if partition.gap_in(map(partition.snapshot(commit).pins.get, stream.inputs(id))):
                return False
            return not partition.can_be_made_again() or partition.fragments_written_by(commit) is not None
        except Gap:
            return False

    def differs_by(self, id: str, commit: Commit) -> bool:
        """Whether `first_equal` has just found that the stream's topic lacks this commit and nothing else."""
        return self._proven.pop(id, None) == commit

    def take_changes(self, id: str, commit: Commit) -> ComparedChanges | None:
        """What that comparison found, if it is still in memory."""
        return self._waiting.pop((id, commit), None)

    def _outcome_at_next(
        self, case: object, partition: Partition, id: str, stream: Stream, commit: Commit
    ) -> _Outcome | None:
        def begin() -> Iterator[_Outcome]:
            self._sequencer.deliver_written()
            return self._compared_with_next(partition, id, stream, commit)

        outcome, _ = self._scanner.next_of(case, self._comparisons.rows_of(id, stream, commit), begin)
        if outcome and outcome.changes:
            self._proven[id], self._waiting[id, commit] = commit, outcome.changes
        return outcome

    def _compared_with_next(
        self, partition: Partition, id: str, stream: Stream, commit: Commit
    ) -> Iterator[_Outcome]:
        """Yields one outcome at most. Any thread may run it."""
        with suppress(Gap):
            later = self._with_later_columns(partition, partition.snapshot(commit), id, stream)
            if later is None:
                yield _Outcome(commit, False)
                return
            comparison = self._comparisons.of(id, later, self._sequencer.streams, commit, exact=True)
            differences = comparison.differences()
            first = next(differences, None)
            if first is None or later.columns != stream.columns:
                yield _Outcome(commit, first is None)
                return
            written = partition.fragments_written_by(commit)
            if written is None and partition.can_be_made_again():
                return
            changes = NextVersion(comparison, written).changes(chain([first], differences))
            yield _Outcome(commit, False, changes)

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
            # `diff` makes this very comparison, and publishes what it finds. A graph's type may wait for the head.
            if self._policy.diffs and partition.holds_one_table():
                return iter(())
            if self._policy.diffs:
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
                    yield _Outcome(candidate, False)
                else:
                    yield _Outcome(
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
        if not _filters_fit(stream, tables):
            return None
        if not stream.path:
            return self._describer.for_comparing(stream, TypeAt(partition, snapshot, snapshot.pins[id]))
        for type, table in zip(inputs, tables, strict=True):
            if not _has_columns_of(self._sequencer.streams[type], table):
                return None
        return stream


def _filters_fit(stream: Stream, inputs: Sequence[Table]) -> bool:
    of_inputs = [filter for filter in stream.filters if filter.input != FINISHED_ROW]
    return all(fits(filter.sql, inputs[filter.input]) for filter in of_inputs)


def _has_columns_of(stream: Stream, table: Table) -> bool:
    names = {column.name for column in table.columns}
    return all(column.name in names for column in stream.columns or ())
