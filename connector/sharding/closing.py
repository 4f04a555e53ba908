"""Ends a generation of shards, and counts what it has published."""

from collections.abc import Mapping
from dataclasses import replace

from ..publishing.sequencer import Sequencer
from ..sinks.sharded import Shards
from ..state.checkpoint import Stream
from ..state.generations import Generation, Shard, ShardProgress
from ..state.updates.transactions import GenerationClosed, GenerationSettled, RowsDivided, ShardsAdvanced
from ..state.updates.turns import ShardingObserved


def close_generation(sequencer: Sequencer, name: str, *, failed: bool = True) -> None:
    """Stops the shards' producers, and stores what is left of each shard. It can be repeated after a crash at any point."""
    generation, progress = _generation(sequencer, name), {}
    if control := sequencer.shards:
        was_forced = _fence(sequencer, control, name)
        _fence_abandoned(sequencer, control, name)
        if failed or was_forced:
            _restore(sequencer, control, name)
        progress = control.progress(name, generation, settled=True)
        count_events(sequencer, name, progress)
    for id, stream in sequencer.checkpoint.streams_in(name).items():
        if stream.collection == generation.collection and stream.progress and stream.progress.shards:
            sequencer.apply(RowsDivided(id, _left_of(stream.progress.shards, progress), stream.resume_key))
    sequencer.apply(GenerationSettled(name))
    sequencer.flush()


def count_events(sequencer: Sequencer, name: str, progress: Mapping[int, ShardProgress]) -> None:
    """Adds to the transaction's counts, and to the metrics if this process has opened the generation."""
    generation, turn = _generation(sequencer, name), sequencer.state.turns.get(name)
    total = ShardProgress.total(progress.values())
    sequencer.apply(ShardsAdvanced(name, total.events.total()))
    sharding = turn.sharding if turn and turn.runs(generation) else None
    if sharding and sequencer.shards and total != sharding.reported:
        sequencer.shards.delivered(
            name, generation.collection.partition(".")[2], total.since(sharding.reported)
        )
        sequencer.apply(ShardingObserved(name, replace(sharding, reported=total, failures=0)))


def _left_of(shards: tuple[Shard, ...], progress: Mapping[int, ShardProgress]) -> tuple[Shard, ...]:
    left: list[Shard] = []
    for index, shard in enumerate(shards):
        if done := progress.get(index):
            shard = shard.after(done.events.total(), done.start)
        if shard.start < shard.stop:
            left.append(shard)
    return tuple(left)


def _fence(sequencer: Sequencer, control: Shards, name: str) -> bool:
    generation = _generation(sequencer, name)
    sequencer.apply(GenerationClosed(name))
    sequencer.flush()
    stream = _sharded_stream(sequencer, name)
    return control.fence(name, generation, stream.topic if stream else None)


def _fence_abandoned(sequencer: Sequencer, control: Shards, closing: str) -> None:
    """All partitions share the progress topic, so what an earlier process left open for one holds up the others."""
    for name in sequencer.checkpoint.offsets:
        generation, turn = sequencer.checkpoint.generation(name), sequencer.state.turns.get(name)
        if name == closing or generation is None:
            continue
        is_running = turn is not None and turn.runs(generation)
        if not is_running and control.is_held_up():
            _fence(sequencer, control, name)


def _restore(sequencer: Sequencer, control: Shards, name: str) -> None:
    stream, encoder = _sharded_stream(sequencer, name), sequencer.encoder
    assert encoder
    if stream and stream.topic and stream.progress and stream.progress.shards:
        control.restore(
            name, _generation(sequencer, name), stream.topic, stream.progress.shards, encoder.format
        )


def _generation(sequencer: Sequencer, name: str) -> Generation:
    generation = sequencer.checkpoint.generation(name)
    assert generation
    return generation


def _sharded_stream(sequencer: Sequencer, name: str) -> Stream | None:
    collection, streams = (
        _generation(sequencer, name).collection,
        sequencer.checkpoint.streams_in(name).values(),
    )
    return next((stream for stream in streams if stream.selected and stream.collection == collection), None)
