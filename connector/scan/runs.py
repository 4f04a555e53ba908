"""Reads a run: as many of a backlog's next commits as are small and change no schema. It may run on any thread."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, takewhile

from ...feed.diff.runs import RunChanges, SmallChange, has_blobs, read_run, small_change
from ...feed.emit import ScanOptions
from ...feed.snapshots import changed_types, place
from ...store.concurrently import for_each
from ...store.errors import OmnifeedError
from ...store.model import Commit, Cost, Partition, Snapshot, Table
from ..catalog.describer import Describer, TypeAt
from ..state.checkpoint import Stream
from ..telemetry.metrics import Metrics
from .reads import Read, read_changes
from .scanner import Scanner
from .withholding import withholding_values

log = logging.getLogger("omnifeed")


_COMMITS_AT_ONCE = 64
# The tables of a run are all held until it is read, and each lists its fragments.
_MOST_TABLES = 1024
_MOST_FRAGMENTS = 1_000_000


@dataclass(frozen=True)
class RunRequest:
    """The commits to try, which follow `offset`, and the partition's streams there."""

    partition: str
    offset: Commit
    commits: Sequence[Commit]
    streams: Mapping[str, Stream]
    options: ScanOptions


@dataclass(frozen=True)
class StreamRun:
    """`places` has the place in the run of each commit that `changes` counts."""

    id: str
    places: Sequence[int]
    changes: RunChanges


@dataclass(frozen=True)
class Run:
    """The first few of the commits that were tried, and each stream's changes in them, in the order of streams."""

    commits: Sequence[Commit]
    streams: Sequence[StreamRun]


@dataclass
class _Budget:
    """What a run can still take. Its events fit one batch, and so one Kafka transaction."""

    rows: int
    stored_bytes: int
    fragments: int = _MOST_FRAGMENTS

    def take(self, change: SmallChange) -> bool:
        self.rows -= change.rows
        self.stored_bytes -= change.stored_bytes
        self.fragments -= change.after.version.fragment_count
        return min(self.rows, self.stored_bytes, self.fragments) >= 0


@dataclass(eq=False)
class _Step:
    """One commit: the types that it changes, and then the tables of those and the changes of the published ones."""

    before: Snapshot
    after: Snapshot
    types: list[str]
    fetched: Sequence[Table] = ()  # Held so that their versions are not fetched again.
    tables: dict[str, Table] = field(default_factory=dict)
    changes: dict[str, SmallChange] = field(default_factory=dict)


class RunReader:
    def __init__(self, request: RunRequest, scanner: Scanner, describer: Describer, metrics: Metrics) -> None:
        self._request, self._scanner, self._describer, self._metrics = request, scanner, describer, metrics
        self._partition: Partition = scanner.partitions[request.partition]
        self._cost = Cost(is_cancelled=scanner.cursors.closing.is_set)
        self._streams = request.streams
        self._in_views = {
            type for id, s in self._streams.items() if s.path and s.selected for type in s.inputs(id)
        }
        self._reads: dict[str, Read] = {}
        self._tables: dict[object, Table] = {}  # By type and pin.

    def read(self) -> Iterator[Run]:
        """Yields the run, or nothing after an error. A read of each commit alone then reports that where it belongs."""
        started, offset = time.perf_counter(), self._request.offset
        try:
            # This also turns the errors of libraries into omnifeed's own.
            with withholding_values(self._partition.name, offset, if_hidden=True):
                run = self._read(list(self._small_commits()))
        except OmnifeedError as error:
            log.debug("The commits after %s are read one by one: %s", offset.id, type(error).__name__)
            return
        finally:
            self._metrics.read("pruned", None, self._cost, time.perf_counter() - started)
        yield run

    # Which commits the run takes. No row is read for that.

    def _small_commits(self) -> Iterator[_Step]:
        options = self._request.options
        budget, first = _Budget(options.max_rows, options.max_bytes), dict[str, SmallChange]()
        for step in self._opened_commits():
            for id, change in step.changes.items():
                if not (change.can_follow(first.setdefault(id, change)) and budget.take(change)):
                    return
            yield step

    def _opened_commits(self) -> Iterator[_Step]:
        """In object storage every request is a wait, so each stage is done for many commits at once."""
        for steps in self._listed_commits():
            fetched = self._while_possible(steps, self._fetch_tables) if self._partition.remote else steps
            opened = list(takewhile(partial(_passes, self._open), fetched))
            found = 0
            for step in self._while_possible(opened, self._find_changes):
                found += 1
                yield step
            if found < len(steps):
                return

    def _listed_commits(self) -> Iterator[list[_Step]]:
        commits, last, tables = self._request.commits, self._request.offset, 0
        for start in range(0, len(commits), _COMMITS_AT_ONCE):
            group = commits[start : start + _COMMITS_AT_ONCE]
            steps = []
            for before, after in pairwise(self._snapshots([last, *group])):
                types = self._changed_types(before, after)
                tables += len(types or ())
                if types is None or tables > _MOST_TABLES:
                    break
                steps.append(_Step(before, after, types))
            yield steps
            if len(steps) < len(group):
                return
            last = group[-1]

    def _snapshots(self, commits: Sequence[Commit]) -> Iterator[Snapshot]:
        """Up to the first that cannot be read."""
        with suppress(OmnifeedError):
            self._partition.prepare_all(commits)
        with suppress(OmnifeedError):
            yield from map(self._partition.snapshot, commits)

    def _changed_types(self, before: Snapshot, after: Snapshot) -> list[str] | None:
        """None for a commit that needs more than its rows: a gap before it, a merge, a view, or other types."""
        commit = after.commit
        if commit.parent_id != before.commit.id or commit.merged_parent_id:
            return None
        if before.pins.keys() != after.pins.keys():
            return None
        if any(
            pin is not before.pins[id] and pin.type != before.pins[id].type for id, pin in after.pins.items()
        ):
            return None
        types = [type.id for type in changed_types(before, after)]
        return types if all(map(self._can_be_in_a_run, types)) else None

    def _can_be_in_a_run(self, id: str) -> bool:
        stream = self._streams.get(id)
        if stream is None or stream.dropped or id in self._in_views:
            return False
        if stream.former_columns is not None or stream.resume_key is not None:
            return False
        return not stream.selected or self._read_of(id).partition_keys is None

    def _fetch_tables(self, step: _Step) -> bool:
        """`TypeAt.table` would do that for one commit at a time, since before Python 3.12 its threads share a lock."""
        pins = (step.after.pins[id] for id in step.types if self._streams[id].columns is not None)
        step.fetched = [pin.open() for pin in pins]
        return True

    def _open(self, step: _Step) -> bool:
        """Whether the commit leaves every stream's description as it is, the evidence for hidden values included."""
        for id in step.types:
            stream, found = self._streams[id], TypeAt(self._partition, step.after, step.after.pins[id])
            if not self._describer.is_unchanged(stream, found):
                return False
            if stream.selected:
                self._tables[id, found.pin.state] = step.tables[id] = found.table
        return True

    def _find_changes(self, step: _Step) -> bool:
        for id, after in step.tables.items():
            old, options = step.before.pins[id], self._read_of(id).options
            before = None if old.rows == 0 else self._tables.get((id, old.state)) or old.open()
            change = small_change(before, after, options, self._cost)
            if change is None or has_blobs(after, options):
                return False
            step.changes[id] = change
        return True

    def _while_possible(self, steps: Sequence[_Step], stage: Callable[[_Step], bool]) -> Iterator[_Step]:
        """The steps up to the first for which the stage gives False or fails."""
        if not self._partition.remote:
            return takewhile(partial(_passes, stage), steps)
        passed = for_each(steps, partial(_passes, stage), remote=True)
        return takewhile(passed.__getitem__, steps)

    # Their rows.

    def _read(self, steps: Sequence[_Step]) -> Run:
        by_stream: dict[str, dict[int, SmallChange]] = {}
        for at, step in enumerate(steps):
            for id, change in step.changes.items():
                by_stream.setdefault(id, {})[at] = change
        ids = sorted(
            by_stream, key=lambda id: place(self._streams[id].kind, self._streams[id].public_id or id)
        )
        found = for_each(ids, lambda id: self._read_stream(id, by_stream[id]), remote=self._partition.remote)
        for step in steps:
            for change in step.changes.values():
                self._metrics.interval(change.plan)
        return Run([step.after.commit for step in steps], [run for run in found.values() if run])

    def _read_stream(self, id: str, by_place: Mapping[int, SmallChange]) -> StreamRun | None:
        read = self._read_of(id)
        changes = read_run(list(by_place.values()), read.options, self._cost)
        if changes is None:
            return None
        return StreamRun(
            id, list(by_place), replace(changes, emit=self._scanner.redacted(read, changes.emit))
        )

    def _read_of(self, id: str) -> Read:
        """With no change of schema, every commit's read has the same options and redactions."""
        if id not in self._reads:
            request = self._request
            self._reads[id] = read_changes(
                id, self._streams[id], request.offset, request.commits[-1], request.options
            )
        return self._reads[id]


def _passes(stage: Callable[[_Step], bool], step: _Step) -> bool:
    with suppress(OmnifeedError):
        return stage(step)
    return False
