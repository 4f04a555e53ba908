"""Divides a snapshot into shards, and sees each generation of them through."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ...feed.diff.size import Size
from ...feed.diff.spans import StoredRows
from ...feed.diff.storage_order import key_before, next_address, rows_left_out
from ...feed.emit import ScanOptions, Span
from ...store.errors import Gap, OmnifeedError, Unreachable
from ...store.model import Cost
from ..publishing.sequencer import Sequencer
from ..resync.recovery import Recovery
from ..scan.cursors import Scan
from ..scan.reads import Read
from ..scan.scanner import Scanner
from ..sinks.sharded import ShardId
from ..state.checkpoint import Checkpoint, Stream
from ..state.generations import Generation, Shard, ShardProgress
from ..state.state import Sharding, State
from ..state.updates.transactions import GenerationOpened, NumbersReserved, RowsDivided
from ..state.updates.turns import ShardingObserved
from ..telemetry.metrics import Metrics
from .closing import close_generation, count_events
from .job import ShardJob, table_of
from .supervisor import supervise

log = logging.getLogger("omnifeed")

_LAST_ROWS = 100
_ATTEMPTS = 3  # After that many generations in a row without progress, the failure is an outage.


def needs_shards(state: State, stream: Stream, options: ScanOptions) -> bool:
    """A snapshot is divided once its first event is out."""
    progress = stream.progress
    if progress is None:
        return False
    if progress.shards is not None:
        return bool(progress.shards)
    if not (progress.published and is_to_be_divided(state, stream, options)):
        return False
    return next_address(stream.resume_key) is not None


def is_to_be_divided(state: State, stream: Stream, options: ScanOptions) -> bool:
    """Whether the snapshot is yet to get shards, which it does if more than a batch is left.

    Without a key it never does: equal rows share a record key, whose `seq` could then fall. Nor does it in a shared
    topic, where a shard's open transaction could not be told from the connector's own.
    """
    progress = stream.progress
    if state.shards == 1 or not stream.key or stream.key_prefix or progress is None:
        return False
    rows_left = (progress.rows or 0) - progress.published
    return progress.shards is None and progress.order == "storage" and rows_left > options.max_rows


class ShardCoordinator:
    """Each `task` only tells one scan from another."""

    def __init__(self, sequencer: Sequencer, scanner: Scanner, recovery: Recovery, metrics: Metrics) -> None:
        self._sequencer, self._scanner, self._recovery, self._metrics = sequencer, scanner, recovery, metrics

    def open_generation(self, task: object, read: Read) -> None:
        sequencer, id = self._sequencer, read.stream
        if sequencer.shards is None:
            self._take_shards_back(id)
            return
        sharding = self._sharding_so_far(read)
        try:
            found, _ = self._scanner.next_of(task, read, partial(self._survey, read, sharding))
        except Gap as gap:
            self._recovery.lose(id, gap, read.after.commit)
            return
        assert found
        rows, last = found
        if _shards_of(sequencer.streams[id]) is None:
            self._reserve(read, rows, last)
        stream = sequencer.streams[id]
        shards = _divided(_shards_of(stream) or (), rows, sequencer.state.shards)
        if not shards:
            return
        progress_topic = sequencer.shards.open_progress_topic()
        generation = Generation(uuid.uuid4().hex, stream.collection, len(shards), progress_topic.id)
        sequencer.apply(
            RowsDivided(id, shards, stream.resume_key),
            GenerationOpened(read.partition, generation),
            ShardingObserved(read.partition, Sharding(id, generation.id, rows.left_out, sharding.failures)),
        )
        sequencer.flush()
        log.info("Publishing the snapshot of %s in %d shards.", stream.name, len(shards))

    def await_generation(self, task: object, read: Read) -> None:
        scan = Scan(task, read.partition, read.stream, partial(self._supervised, read), lambda: Size(0, 0))
        try:
            progress, more = self._scanner.cursors.take(scan)
        except OmnifeedError as error:
            self._recover(read, error)
            return
        if progress:
            count_events(self._sequencer, read.partition, progress)
        if not more:
            close_generation(self._sequencer, read.partition, failed=False)
        self._sequencer.write(always=True)

    def close_generation(self, partition: str) -> None:
        close_generation(self._sequencer, partition)

    def stop(self) -> None:
        """Closes this process's generations, so that consumers need not wait for their transactions to expire."""
        state = self._sequencer.state
        running = [
            name for name, turn in state.turns.items() if turn.sharding and state.checkpoint.generation(name)
        ]
        # Closing delivers all that was written, which would split another partition's unfinished commit.
        if running and not any(offset.open_commit for offset in state.checkpoint.offsets.values()):
            self._scanner.close()
            for name in running:
                close_generation(self._sequencer, name, failed=False)

    def _take_shards_back(self, id: str) -> None:
        """A dry run reads the shards' rows as it does any others."""
        stream = self._sequencer.streams[id]
        shards = _shards_of(stream)
        assert shards and stream.resume_key
        self._sequencer.apply(RowsDivided(id, (), key_before(shards[0].start, stream.resume_key)))

    def _sharding_so_far(self, read: Read) -> Sharding:
        sharding = self._sequencer.state.turns[read.partition].sharding
        if sharding and sharding.stream == read.stream and _shards_of(self._sequencer.streams[read.stream]):
            return sharding
        return Sharding(read.stream)

    def _survey(self, read: Read, sharding: Sharding) -> Iterator[tuple[StoredRows, int | None]]:
        """Yields the table's rows, and where the last of them begin. It is a scan, since it may read every key."""
        assert self._sequencer.shards and self._sequencer.shards.workers
        # Or each retry in an outage would open and close generations.
        self._sequencer.shards.workers.require_reachable()
        stream, cost = (
            self._sequencer.streams[read.stream],
            Cost(is_cancelled=self._scanner.cursors.closing.is_set),
        )
        table = table_of(read, self._scanner.partitions[read.partition])
        left_out = (
            rows_left_out(table, read.options, cost) if sharding.left_out is None else sharding.left_out
        )
        rows, start = StoredRows(table, left_out, cost), next_address(stream.resume_key)
        assert start is not None
        is_divided = _shards_of(stream) is not None
        last = None if is_divided else rows.start_of_last(_LAST_ROWS, start, read.options.where_after)
        self._metrics.read("snapshot", None, cost, 0.0)
        yield rows, last

    def _reserve(self, read: Read, rows: StoredRows, last: int | None) -> None:
        """Sets the rows before `last` aside as one shard, with a number for each. The stream goes on after them."""
        id, sequencer = read.stream, self._sequencer
        key, first = sequencer.streams[id].resume_key, sequencer.source_info(id, read.after.commit)
        start = next_address(key)
        assert start is not None and key
        if last is None or not (count := rows.count(start, last)):
            sequencer.apply(RowsDivided(id, (), key))
            return
        shard = Shard(start, last, first.seq, first.total_order, first.collection_order)
        sequencer.apply(NumbersReserved(id, count), RowsDivided(id, (shard,), key_before(last, key)))

    def _supervised(self, read: Read) -> Iterator[Mapping[int, ShardProgress]]:
        """The jobs are made now, from the present state. Another thread may then run them."""
        sequencer, name = self._sequencer, read.partition
        control, generation = sequencer.shards, sequencer.checkpoint.generation(name)
        stream, sharding = sequencer.streams[read.stream], sequencer.state.turns[name].sharding
        assert control and control.workers and generation and stream.topic
        assert sharding and sharding.left_out is not None
        job = partial(ShardJob, _cut_down(sequencer.checkpoint, read), read, control.open_sink)
        jobs = [
            job(
                ShardId(name, generation, index, stream.topic),
                shard,
                Span.of(shard.start, shard.stop, sharding.left_out),
            )
            for index, shard in enumerate(_shards_of(stream) or ())
        ]
        progress = partial(control.progress, name, generation, settled=False)
        return supervise(
            jobs, control.workers, sequencer.state.shards, progress, self._scanner.cursors.closing
        )

    def _recover(self, read: Read, error: OmnifeedError) -> None:
        """Keeps what the shards have committed. A failure that may pass leaves the rest to the next generation."""
        sequencer = self._sequencer
        close_generation(sequencer, read.partition)
        sharding = sequencer.state.turns[read.partition].sharding
        assert sharding
        if isinstance(error, Gap):
            self._recovery.lose(read.stream, error, read.after.commit)
        elif isinstance(error, Unreachable) and sharding.failures < _ATTEMPTS - 1:
            log.warning(
                "The shards of %s start again from where they were. %s",
                sequencer.streams[read.stream].name,
                error,
            )
            sequencer.apply(
                ShardingObserved(read.partition, replace(sharding, failures=sharding.failures + 1))
            )
        else:
            raise error


def _shards_of(stream: Stream) -> tuple[Shard, ...] | None:
    return stream.progress.shards if stream.progress else None


def _cut_down(checkpoint: Checkpoint, read: Read) -> Checkpoint:
    rule = checkpoint.streams[read.stream].partitioning
    needed = {read.stream, rule.node if rule else None}
    streams = {id: stream for id, stream in checkpoint.streams.items() if id in needed}
    return replace(checkpoint, offsets={read.partition: checkpoint.offsets[read.partition]}, streams=streams)


def _divided(shards: tuple[Shard, ...], rows: StoredRows, wanted: int) -> tuple[Shard, ...]:
    """Cuts the largest shards until there are as many as wanted. Each part keeps its rows' share of the numbers."""
    sizes, parts = [rows.count(shard.start, shard.stop) for shard in shards], [1] * len(shards)
    for _ in range(wanted - len(shards) if shards else 0):
        parts[int(np.argmax(np.divide(sizes, parts)))] += 1
    return tuple(
        replace(shard.after(rows.count(shard.start, span.start), span.start), stop=span.stop)
        for shard, count in zip(shards, parts, strict=True)
        for span in rows.split(shard.start, shard.stop, count)
    )
