"""Has workers publish the middle of a snapshot in storage order, each shard with a transactional producer of its own.

The connector publishes the first batch and the last rows itself, so BEGIN comes first and `snapshot: "last"` last.

| Task          | Does                                                                                              |
|---------------|---------------------------------------------------------------------------------------------------|
| `OpenShards`  | Divides the rows that are left, reserves their numbers, and commits an open generation            |
| `AwaitShards` | Keeps the workers busy, and counts what they have committed                                       |
| `CloseShards` | Commits that the generation is closed, fences its producers, and stores what is left of each shard |

Whatever goes wrong, in a worker or in the connector, the generation is closed before the stream does anything else.
A worker that had started its producer by then is fenced. One that starts it later reads the checkpoint, and leaves.
After a failure the shards' rows are checked against their progress, since a broker's crash can break a transaction.
"""

import logging
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial

import numpy as np

from ...feed.diff.size import Size
from ...feed.diff.spans import StoredRows
from ...feed.diff.storage_order import key_before, next_address, rows_left_out
from ...feed.emit import Span
from ...store.errors import Gap, OmnifeedError, Unreachable
from ...store.model import Cost
from ..sinks.shards import ShardId
from ..state.advance import GenerationChanged, NumbersReserved, ShardsAdvanced, StreamChanged, TurnChanged
from ..state.checkpoint import Stream
from ..state.shards import Generation, Shard, ShardProgress
from ..state.state import Sharding
from .context import Context
from .cursors import Scan
from .sequencer import Sequencer
from .shard_job import ShardJob, table_of
from .tasks import AwaitShards, OpenShards, PartitionTask, Read

log = logging.getLogger("omnifeed")

_LAST_ROWS = 100
_TICK_SECONDS = 0.5
_REPORT_SECONDS = 2.0
_ATTEMPTS = 3  # After that many generations in a row without progress, the failure is an outage.


def open_generation(context: Context, task: OpenShards) -> None:
    name, id = task.partition, task.rows.stream
    stream, control = context.streams[id], context.sink.shards
    assert stream.progress and stream.resume_key
    if control is None:  # A dry run reads the shards' rows as it does any others.
        assert stream.progress.shards
        key = key_before(stream.progress.shards[0].start, stream.resume_key)
        context.apply(
            StreamChanged(id, replace(stream, resume_key=key, progress=replace(stream.progress, shards=())))
        )
        return
    sharding = context.state.turns[name].sharding
    if not (sharding and sharding.stream == id and stream.progress.shards):
        sharding = Sharding(id)
    try:
        found, _ = context.scanner.next_of(
            task, task.rows, context.partitions[name], lambda: _survey(context, task.rows, sharding)
        )
    except Gap as gap:
        context.schemas.lose(id, gap, task.rows.after.commit)
        return
    assert found
    rows, last = found
    if stream.progress.shards is None:
        _reserve(context, task.rows, rows, last)
    stream = context.streams[id]
    assert stream.progress and stream.progress.shards is not None
    if shards := _divided(stream.progress.shards, rows, context.state.shards):
        generation = Generation(
            uuid.uuid4().hex, stream.collection, len(shards), control.open_progress_topic().id
        )
        context.apply(
            StreamChanged(id, replace(stream, progress=replace(stream.progress, shards=shards))),
            GenerationChanged(name, generation),
        )
        _note(context, name, Sharding(id, generation.id, rows.left_out, sharding.failures))
        context.flush()
        log.info("Publishing the snapshot of %s in %d shards.", stream.name, len(shards))


def _survey(context: Context, read: Read, sharding: Sharding) -> Iterator[tuple[StoredRows, int | None]]:
    """Yields the table's rows, and where the last of them begin. It is a scan, since it may read every key."""
    assert context.sink.workers
    context.sink.workers.require_reachable()  # Or each retry in an outage would open and close generations.
    stream, cost = context.streams[read.stream], Cost(is_cancelled=context.scanner.cursors.closing.is_set)
    table = table_of(read, context.partitions[read.partition])
    left_out = rows_left_out(table, read.options, cost) if sharding.left_out is None else sharding.left_out
    rows, start = StoredRows(table, left_out, cost), next_address(stream.resume_key)
    assert start is not None and stream.progress
    is_divided = stream.progress.shards is not None
    last = None if is_divided else rows.start_of_last(_LAST_ROWS, start, read.options.where_after)
    context.metrics.read("snapshot", None, cost, 0.0)
    yield rows, last


def _reserve(context: Context, read: Read, rows: StoredRows, last: int | None) -> None:
    """Sets the rows before `last` aside as one shard, with a number for each. The stream goes on after them."""
    stream, first = context.streams[read.stream], context.source_info(read.stream, read.after.commit)
    start, key, shards = next_address(stream.resume_key), stream.resume_key, ()
    assert stream.progress and start is not None and key
    if last is not None and (count := rows.count(start, last)):
        key = key_before(last, key)
        shards = (Shard(start, last, first.seq, first.total_order, first.collection_order),)
        context.apply(NumbersReserved(read.stream, count))
    progress = replace(stream.progress, shards=shards)
    context.apply(StreamChanged(read.stream, replace(stream, resume_key=key, progress=progress)))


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


def await_generation(context: Context, task: AwaitShards) -> None:
    name, read = task.partition, task.rows
    try:
        progress, more = context.scanner.cursors.take(
            Scan(task, read.stream, lambda: _supervised(context, task), lambda: Size(0, 0))
        )
    except OmnifeedError as error:
        _recover(context, task, error)
        return
    if progress:
        _count(context, name, progress)
    if not more:
        close_generation(context, task, failed=False)
    context.write(always=True)


def _supervised(context: Context, task: AwaitShards) -> Iterator[Mapping[int, ShardProgress]]:
    """Runs the shards' jobs, and yields their progress twice a second. The jobs are made now, from the present state."""
    name, control, workers = task.partition, context.sink.shards, context.sink.workers
    stream, sharding = context.streams[task.rows.stream], context.state.turns[name].sharding
    generation = context.checkpoint.generation(name)
    at_once, closing = context.state.shards, context.scanner.cursors.closing
    assert control and workers and generation and sharding and sharding.left_out is not None
    assert stream.progress and stream.progress.shards and stream.topic
    needed = {task.rows.stream, stream.partitioning and stream.partitioning.node}
    streams = {id: each for id, each in context.streams.items() if id in needed}
    own = replace(context.checkpoint, offsets={name: context.checkpoint.offsets[name]}, streams=streams)
    job = partial(ShardJob, own, task.rows, control.open_sink)
    waiting = deque(
        job(
            ShardId(name, generation, index, stream.topic),
            shard,
            Span.of(shard.start, shard.stop, sharding.left_out),
        )
        for index, shard in enumerate(stream.progress.shards)
    )

    def reports() -> Iterator[Mapping[int, ShardProgress]]:
        running: dict[Future[bool], ShardJob] = {}
        progress, report_at = {}, time.monotonic() + _REPORT_SECONDS
        try:
            while (waiting or running) and not closing.is_set():
                while waiting and len(running) < at_once:
                    running[workers.submit(waiting[0])] = waiting[0]
                    waiting.popleft()
                for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                    if not future.result():
                        waiting.append(running[future])
                    del running[future]
                if time.monotonic() >= report_at:
                    progress = control.progress(name, generation, settled=False)
                    report_at = time.monotonic() + _REPORT_SECONDS
                yield progress
        finally:
            for future in running:
                future.cancel()

    return reports()


def _recover(context: Context, task: AwaitShards, error: OmnifeedError) -> None:
    """Keeps what the shards have committed. A failure that may pass leaves the rest to the next generation."""
    name, read = task.partition, task.rows
    close_generation(context, task)
    sharding = context.state.turns[name].sharding
    assert sharding
    if isinstance(error, Gap):
        context.schemas.lose(read.stream, error, read.after.commit)
    elif isinstance(error, Unreachable) and sharding.failures < _ATTEMPTS - 1:
        log.warning(
            "The shards of %s start again from where they were. %s", context.streams[read.stream].name, error
        )
        _note(context, name, replace(sharding, failures=sharding.failures + 1))
    else:
        raise error


def close_generation(context: Sequencer, task: PartitionTask, *, failed: bool = True) -> None:
    """Stops the shards' producers, and stores what is left of each shard. It can be repeated after a crash at any point."""
    name, control = task.partition, context.sink.shards
    generation = context.checkpoint.generation(name)
    assert generation
    progress: Mapping[int, ShardProgress] = {}
    if control:
        was_forced = _fence(context, name)
        _fence_abandoned(context, name)
        if failed or was_forced:
            _restore(context, name)
        progress = control.progress(name, generation, settled=True)
        _count(context, name, progress)
    for id, stream in context.checkpoint.streams_in(name).items():
        if stream.collection == generation.collection and stream.progress and stream.progress.shards:
            left = [
                shard.after(done.events.total(), done.start) if (done := progress.get(index)) else shard
                for index, shard in enumerate(stream.progress.shards)
            ]
            shards = tuple(shard for shard in left if shard.start < shard.stop)
            context.apply(
                StreamChanged(id, replace(stream, progress=replace(stream.progress, shards=shards)))
            )
    context.apply(GenerationChanged(name, None))
    context.flush()


def _fence(context: Sequencer, name: str) -> bool:
    generation, control = context.checkpoint.generation(name), context.sink.shards
    assert generation and control
    context.apply(GenerationChanged(name, replace(generation, open=False)))
    context.flush()
    stream = _sharded_stream(context, name)
    return control.fence(name, generation, stream.topic if stream else None)


def _fence_abandoned(context: Sequencer, closing: str) -> None:
    """All tables share the progress topic, so what an earlier process left open for one holds up the others."""
    control = context.sink.shards
    assert control
    for name in list(context.checkpoint.offsets):
        generation, turn = context.checkpoint.generation(name), context.state.turns.get(name)
        if name == closing or generation is None:
            continue
        is_running = turn and turn.sharding and turn.sharding.generation == generation.id
        if not is_running and control.is_held_up():
            _fence(context, name)


def _restore(context: Sequencer, name: str) -> None:
    generation, control = context.checkpoint.generation(name), context.sink.shards
    assert generation and control
    stream = _sharded_stream(context, name)
    if stream and stream.topic and stream.progress and stream.progress.shards:
        control.restore(name, generation, stream.topic, stream.progress.shards, context.sink.format)


def _sharded_stream(context: Sequencer, name: str) -> Stream | None:
    generation, streams = context.checkpoint.generation(name), context.checkpoint.streams_in(name).values()
    assert generation
    return next((s for s in streams if s.selected and s.collection == generation.collection), None)


def stop(context: Context) -> None:
    """Closes this process's generations before it stops, so that consumers need not wait for their transactions to expire."""
    running = [
        name
        for name, turn in context.state.turns.items()
        if turn.sharding and context.checkpoint.generation(name)
    ]
    # Closing delivers all that was written, which would split another table's unfinished commit.
    if running and not any(offset.open_commit for offset in context.checkpoint.offsets.values()):
        context.scanner.close()
        for name in running:
            close_generation(context, PartitionTask(name), failed=False)


def _count(context: Sequencer, name: str, progress: Mapping[int, ShardProgress]) -> None:
    """Adds to the transaction's counts, and to the metrics if this process has opened the generation."""
    generation, turn = context.checkpoint.generation(name), context.state.turns.get(name)
    assert generation
    total = ShardProgress.total(progress.values())
    context.apply(ShardsAdvanced(name, total.events.total()))
    if (
        turn
        and (sharding := turn.sharding)
        and sharding.generation == generation.id
        and total != sharding.reported
    ):
        assert context.sink.shards
        context.sink.shards.delivered(generation.collection.partition(".")[2], total.since(sharding.reported))
        _note(context, name, replace(sharding, reported=total, failures=0))


def _note(context: Sequencer, name: str, sharding: Sharding) -> None:
    context.apply(TurnChanged(name, replace(context.state.turns[name], sharding=sharding)))
