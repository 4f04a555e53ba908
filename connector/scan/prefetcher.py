"""Reads the small changes of the coming commits in parallel, since in object storage every request is a wait.

It only guesses what the planner will ask for. A guess is used if its versions and options turn out to be the ones
asked for. If it failed or was not made, the ordinary read takes its place, and reports any error.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from ...feed.diff.size import estimate_size
from ...feed.diff.tables import TableDiff, diff_tables
from ...feed.emit import ScanOptions
from ...feed.snapshots import changed_types, open_rows
from ...store.errors import OmnifeedError
from ...store.model import Commit, Cost, Partition, Pin, Snapshot, Table, holds_blobs
from ..state.checkpoint import Phase, Stream
from ..state.state import Turn
from .reads import scan_options

_COMMITS = 16
_IN_FLIGHT = 128  # Commits, over all the tables of a folder that take turns.
# With these bounds, all that is in flight fits in memory. The second is about a megabyte of stored rows.
_FEW_ROWS = 256
_LITTLE_WORK = 3000


@dataclass(frozen=True)
class _Guess:
    pins: tuple[Pin | None, Pin]
    tables: tuple[Table | None, Table]  # Held so that their versions are not fetched again.
    options: ScanOptions
    read: tuple[TableDiff, Cost] | None = None


_Fetch = Future[tuple[Snapshot, dict[str, Future[_Guess]]]]


class Prefetcher:
    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._fetches: dict[tuple[Partition, str], _Fetch] = {}
        self._guesses: dict[str, _Guess] = {}

    def look_ahead(
        self,
        partition: Partition,
        offset: Commit,
        commit: Commit,
        turn: Turn,
        streams: Mapping[str, Stream],
        options: ScanOptions,
    ) -> None:
        """Starts on the commits after `commit` in the backlog, and waits until the guesses for `commit` are ready."""
        self._guesses = {}
        if not (partition.can_read_ahead() and turn.backlog and commit == turn.next_commit):
            return
        pool = self._pool = self._pool or ThreadPoolExecutor(2 * _COMMITS, "reader")
        previous = self._fetches.get((partition, commit.id)) or pool.submit(
            lambda: (partition.snapshot(offset), {})
        )
        for later in turn.backlog[turn.published : turn.published + _COMMITS]:
            if (partition, later.id) not in self._fetches:
                if later != commit and len(self._fetches) >= _IN_FLIGHT:
                    break
                self._fetches[partition, later.id] = pool.submit(
                    _fetch, pool, partition, later, previous, streams, options
                )
            previous = self._fetches[partition, later.id]
        with suppress(OmnifeedError):
            for id, guess in self._fetches.pop((partition, commit.id)).result()[1].items():
                self._guesses[id] = guess.result()

    def take(
        self, id: str, before: Pin | None, after: Pin | None, options: ScanOptions
    ) -> tuple[TableDiff, Cost] | None:
        guess = self._guesses.pop(id, None)
        return guess.read if guess and (guess.pins, guess.options) == ((before, after), options) else None

    def pass_over(self, partition: Partition, commits: Iterable[Commit]) -> None:
        """A run has published these, so their guesses would never be taken."""
        for commit in commits:
            self._fetches.pop((partition, commit.id), None)

    def forget(self, partition: Partition) -> None:
        """Its backlog was abandoned, so its guesses would take up room for good."""
        self._fetches = {key: fetch for key, fetch in self._fetches.items() if key[0] is not partition}

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._fetches, self._guesses = None, {}, {}


def _fetch(
    pool: ThreadPoolExecutor,
    partition: Partition,
    commit: Commit,
    previous: _Fetch,
    streams: Mapping[str, Stream],
    options: ScanOptions,
) -> tuple[Snapshot, dict[str, Future[_Guess]]]:
    partition.prepare(commit)
    # This waits for the commit before, since each snapshot is made from the last.
    failed = previous.exception()
    after = partition.snapshot(commit)
    before = after if failed else previous.result()[0]
    changed = [type.id for type in changed_types(before, after) if type.id in after.pins]
    live = [
        id for id in changed if id in streams and streams[id].selected and streams[id].phase is Phase.LIVE
    ]
    return after, {
        id: pool.submit(
            _guess, streams[id], before.pins.get(id), after.pins[id], scan_options(streams[id], options)
        )
        for id in live[:_COMMITS]
    }


def _guess(stream: Stream, before: Pin | None, after: Pin, options: ScanOptions) -> _Guess:
    tables, cost = (open_rows(before), after.open()), Cost()
    # If the columns have changed, the rules might not yet hide a column that must never be read.
    known = [(column.name, column.id) for column in stream.columns or ()]
    if any([(column.name, column.id) for column in table.columns] != known for table in tables if table):
        return _Guess((before, after), tables, options)
    blobs = any(holds_blobs(c.type) and c.name not in options.hidden_after for c in tables[1].columns)
    diff = diff_tables(*tables, options, cost)
    few = not blobs and diff.plan.reads_at_most(_FEW_ROWS)
    if few and estimate_size(*tables, options.strategy).work <= _LITTLE_WORK:
        diff = TableDiff(diff.plan, chain(list(islice(diff.emits, 1)), diff.emits))
    return _Guess((before, after), tables, options, (diff, cost))
