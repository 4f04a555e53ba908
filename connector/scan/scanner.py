"""Runs read tasks, and counts what they cost. Rows come out as Arrow, with the masks and hashes applied."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeVar

from ...feed.diff.size import Size, estimate_size
from ...feed.diff.tables import diff_tables, table_rows
from ...feed.emit import Emit, ScanOptions
from ...feed.snapshots import open_rows
from ...feed.views.reading import changes_of, rows_of
from ...store.batches import release_memory
from ...store.model import Commit, Cost, Partition, Snapshot
from ..telemetry.metrics import Metrics
from .advising import advising
from .cursors import BackgroundCursors, Cursors, Scan
from .prefetcher import Prefetcher
from .reads import Read
from .redact import Redactor, redact
from .withholding import withholding_values

log = logging.getLogger("omnifeed")

_Batch = TypeVar("_Batch")

_FEW_BATCHES = 4  # A smaller read leaves too little memory behind to be worth the time of releasing it.


class Scanner:
    def __init__(
        self,
        hash_key: bytes,
        metrics: Metrics,
        partitions: Mapping[str, Partition],
        cursors: Cursors | None = None,
        ahead: Callable[[Read, Iterator[Emit]], Iterator[Emit]] | None = None,
    ) -> None:
        """The batches that are to be published pass through `ahead`, which may read several before it yields one."""
        #: What it reads from. A table that is gone is missing, and has no rows.
        self.partitions = partitions
        self._ahead = ahead or (lambda _, batches: batches)
        self._hash_key, self._metrics, self.cursors = hash_key, metrics, cursors or Cursors()
        #: For the scans of incremental snapshots, which stay open while their streams' commits are read.
        self.beside_commits = BackgroundCursors(ScanOptions.max_rows)
        self.beside_commits.closing = self.cursors.closing
        self.prefetcher = Prefetcher()
        self._compared: tuple[object, Snapshot, Snapshot] | None = None
        self._warned: tuple[str, Commit] | None = None

    def next_batch(self, read: Read) -> tuple[Emit | None, bool]:
        """The batch, if there is one, and whether more follow."""
        batch, more = self.next_of(read, read, partial(self._to_publish, read))
        if batch and more:
            rest = replace(read, options=replace(read.options, after_key=batch.continuation.key))
            self.cursors.continues_as(read.stream, rest)
        return batch, more

    def has_batch(self, read: Read) -> bool:
        return self.cursors.has_batch(self.as_scan(read, read, partial(self._to_publish, read)))

    def next_of(
        self, task: object, read: Read, open: Callable[[], Iterator[_Batch]]
    ) -> tuple[_Batch | None, bool]:
        """The next of the batches that `open` makes from a read."""
        return self.cursors.take(self.as_scan(task, read, open))

    def as_scan(self, task: object, read: Read, open: Callable[[], Iterator[_Batch]]) -> Scan[_Batch]:
        return Scan(
            task, read.partition, read.stream, open, partial(_size, read, self.partitions.get(read.partition))
        )

    def _to_publish(self, read: Read) -> Iterator[Emit]:
        return self._ahead(read, self.scan(read))

    def snapshots(self, partition: Partition, before: Commit, after: Commit) -> tuple[Snapshot, Snapshot]:
        """The two sides of a commit. All of its streams share them."""
        compared = self._compared
        if compared is None or compared[0] != (partition, before, after):
            compared = self._compared = (
                (partition, before, after),
                partition.snapshot(before),
                partition.snapshot(after),
            )
        return compared[1:]

    def scan(self, read: Read) -> Iterator[Emit]:
        """All the batches of a read."""
        partition = self.partitions.get(read.partition)
        if partition is None or read.dropped:
            return
        with (
            advising(read, partition),
            withholding_values(partition.name, read.after.commit, if_hidden=read.after.hide_key),
        ):
            for batch in self._finished(read, partition):
                if read.partition_keys:
                    yield from read.partition_keys.apply(batch, read.options.max_rows)
                else:
                    yield batch

    def _finished(self, read: Read, partition: Partition) -> Iterator[Emit]:
        """A view redacts its rows itself, since its filter must see no more than they show.

        A row without a key is known by its hash, from which a hidden value could be guessed if it were included.
        """
        if read.after.view:
            return self._measured(self._with_redactors(read), partition)
        batches = self._measured(self._with_redactors(read) if read.keyless else read, partition)
        return (self.redacted(read, batch) for batch in batches)

    def _measured(self, read: Read, partition: Partition) -> Iterator[Emit]:
        cost, view = Cost(is_cancelled=self.cursors.closing.is_set), read.after.view
        if read.before:
            batches, cost, path = self._changes(read, partition, cost)
        else:
            batches, path = _rows(read, partition.snapshot(read.after.commit), cost), "snapshot"
        for handed_over in count():
            started = time.perf_counter()
            try:
                batch = next(batches, None)
            finally:
                self._metrics.read(path, view and view.name, cost, time.perf_counter() - started)
            if cost.duplicates:
                self._report_duplicates(partition.name, read.after.commit, cost)
            if batch is None:
                if handed_over > _FEW_BATCHES:
                    release_memory()
                return
            yield batch

    def redacted(self, read: Read, batch: Emit) -> Emit:
        old, new = read.before.redactions if read.before else {}, read.after.redactions
        if not (old or new):
            return batch
        before, after = redact(batch.before, old, self._hash_key), redact(batch.after, new, self._hash_key)
        return replace(batch, before=before, after=after)

    def forget(self, name: str) -> None:
        """Ends what is being read of one partition."""
        self.cursors.forget(name)
        if partition := self.partitions.get(name):
            self.prefetcher.forget(partition)

    def close(self) -> None:
        """Ends the scans that are under way, which frees their scratch files and threads."""
        self.cursors.close()
        self.beside_commits.close()
        self.prefetcher.close()
        self._compared = None

    def _with_redactors(self, read: Read) -> Read:
        before = read.before and Redactor.of(read.before.redactions, self._hash_key)
        after = Redactor.of(read.after.redactions, self._hash_key)
        return replace(read, options=replace(read.options, redact_before=before, redact_after=after))

    def _report_duplicates(self, table: str, commit: Commit, cost: Cost) -> None:
        self._metrics.duplicates(table, cost.duplicates)
        if self._warned != (table, commit):
            log.warning(
                "%s has duplicate keys up to version %s. One row of each is published.", table, commit.id
            )
        self._warned, cost.duplicates = (table, commit), 0

    def _changes(self, read: Read, partition: Partition, cost: Cost) -> tuple[Iterator[Emit], Cost, str]:
        assert read.before
        before, after = self.snapshots(partition, read.before.commit, read.after.commit)
        if read.before.view and read.after.view:
            return (
                changes_of((read.before.view, before), (read.after.view, after), read.options, cost),
                cost,
                "pruned",
            )
        old, new = before.pins.get(read.stream), after.pins.get(read.stream)
        new = None if read.changes_key else new
        prefetched = self.prefetcher.take(read.stream, old, new, read.options)
        diff, cost = prefetched or (diff_tables(open_rows(old), new and new.open(), read.options, cost), cost)
        if read.options.after_key is None:
            self._metrics.interval(diff.plan)
        return diff.emits, cost, diff.plan.path


def _size(read: Read, partition: Partition | None) -> Size:
    if partition is None or read.dropped:
        return Size(0, 0)
    before, after = (
        side and open_rows(partition.snapshot(side.commit).pins.get(read.stream))
        for side in (read.before, read.after)
    )
    return estimate_size(before, after, read.options.strategy)


def _rows(read: Read, snapshot: Snapshot, cost: Cost) -> Iterator[Emit]:
    if read.after.view:
        return rows_of(read.after.view, snapshot, read.options, cost)
    table, options = open_rows(snapshot.pins.get(read.stream)), read.options
    if table and read.keys_only:
        added = {path[0] for path in read.partition_keys.added} if read.partition_keys else set[str]()
        others = frozenset(c.name for c in table.columns if c not in table.key) - added
        options = replace(options, hidden_after=others)
    return table_rows(table, options, cost) if table else iter(())
