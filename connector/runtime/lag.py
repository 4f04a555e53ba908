"""How far a checkpoint is behind its source."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

from ...store import clock
from ...store.address import is_branch
from ...store.concurrently import for_each
from ...store.errors import Halt, Replaced, Unreachable
from ...store.model import Commit, Partition, Source
from ..catalog.rules import selected_by
from ..pipeline.pipeline import Pipeline
from ..state.checkpoint import Checkpoint
from ..state.pauses import Pauses
from ..telemetry.metrics import Metrics
from ..telemetry.sources import SourceLag, source_of

_LOOKING_SHARE = 0.05  # The largest share of the time that a running connector spends on looking at MemWALs.
_MEASURING_SHARE = 0.05  # And on measuring the lag during a long poll.
_PAUSED_SECONDS = 1.0  # A pause can last for weeks, so its lag is measured at most this often.
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Lag:
    """`oldest` is when the oldest unpublished commit was made, in seconds since 1970."""

    commits: int
    oldest: float | None
    #: The share of each partition that is behind.
    partitions: Mapping[str, SourceLag] = field(default_factory=dict, compare=False)

    @property
    def sources(self) -> dict[str, SourceLag]:
        """Empty unless there are many."""
        sums: dict[str, SourceLag] = {}
        for name, lag in self.partitions.items():
            if source := source_of(name):
                sums[source] = lag.plus(sums.get(source, SourceLag()))
        return sums


def unfollowed(checkpoint: Checkpoint) -> set[str]:
    """The tables of a folder that the connector leaves out. One that was dropped is followed again if it returns."""
    return {
        stream.partition
        for stream in checkpoint.trunk_streams.values()
        if not (stream.selected or stream.partition in checkpoint.offsets)
        and not (stream.dropped and selected_by(checkpoint.rules, stream.name))
    }


def heads_of(source: Source) -> dict[str, Commit]:
    """Each partition's head. One that cannot be read is left out, so that it hides no other."""
    partitions = source.partitions()

    def head_of(name: str) -> Commit | None:
        with suppress(*source.own_troubles(name)):
            return partitions[name].head()

    return {name: head for name, head in for_each(partitions, head_of, remote=source.remote).items() if head}


def measure_lag(source: Source, checkpoint: Checkpoint, among: Collection[str] | None = None) -> Lag:
    """`among` limits the partitions that are looked at. A dropped, replaced or unreadable table counts as one commit."""
    partitions, offsets = source.partitions(), checkpoint.trunk_offsets
    names = (partitions.keys() | offsets.keys() if among is None else set(among)) - unfollowed(checkpoint)

    def lag_of(name: str) -> tuple[int, int | None]:
        with suppress(Replaced, *source.own_troubles(name)):
            if name in partitions:
                return partitions[name].lag(offsets[name].commit if name in offsets else None)
        return 1, None

    found = for_each(names, lag_of, remote=source.remote)
    lags = {
        name: SourceLag(count, None if made is None else made / 1e6) for name, (count, made) in found.items()
    }
    total = reduce(SourceLag.plus, lags.values(), SourceLag())
    return Lag(total.commits, total.oldest, {name: lag for name, lag in lags.items() if lag.commits})


class LagMeter:
    """Keeps the metrics of a running connector's lag up to date."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self.unmerged = metrics, Unmerged()
        self._measure_at = 0.0

    @property
    def is_due(self) -> bool:
        return clock.monotonic() >= self._measure_at

    def measure(
        self,
        source: Source | None,
        checkpoint: Checkpoint | None,
        pipeline: Pipeline | None,
        pauses: Pauses | None = None,
    ) -> Lag:
        if source is None or checkpoint is None:
            return Lag(0, None)
        started, among = clock.monotonic(), None
        if pipeline and not source.is_one_history():
            # While the pipeline keeps polling, a table without a turn is known to have nothing new.
            state = pipeline.state
            among = {name for name in (*state.turns, *state.held) if not is_branch(name)}
            if state.pauses.places:
                among.update(filter(state.pauses.covers, (*pipeline.partitions, *checkpoint.trunk_offsets)))
        lag = measure_lag(source, checkpoint, among)
        self._measure_at = started + (clock.monotonic() - started) / _MEASURING_SHARE
        if pauses and pauses.places:
            self._measure_at = max(self._measure_at, started + _PAUSED_SECONDS)
        self.report(lag, pipeline.partitions if pipeline else source.partitions(), checkpoint)
        return lag

    def report(self, lag: Lag, partitions: Mapping[str, Partition], checkpoint: Checkpoint | None) -> None:
        self.unmerged.look(partitions, checkpoint)
        whole = self.unmerged.added_to(lag)
        self._metrics.lagging(whole.commits, whole.oldest)
        self._metrics.sources.observe(partitions, checkpoint, whole.sources)


class Unmerged:
    """The writes that a source has accepted and not yet committed, as those in a Lance table's MemWAL.

    The connector can do nothing about them, so they never make it count as stuck. But they are lag, and while there
    are any, no command may say that everything is published. Their age counts from when they were first seen.
    """

    def __init__(self) -> None:
        self._since: dict[tuple[str, Hashable], float] = {}
        self._tables: list[str] = []
        self._look_at = 0.0

    @classmethod
    def in_source(cls, source: Source, checkpoint: Checkpoint | None) -> Unmerged:
        """For a command that looks once."""
        with suppress(Halt):  # A table whose head cannot be read is reported in other ways.
            heads_of(source)
        unmerged = cls()
        unmerged.look(source.partitions(), checkpoint)
        return unmerged

    def look(self, partitions: Mapping[str, Partition], checkpoint: Checkpoint | None) -> None:
        """Looks at the partitions that the connector follows, unless the last look took too long to repeat it yet."""
        started, now = clock.monotonic(), clock.seconds()
        if started < self._look_at:
            return
        found = unmerged_writes(partitions, checkpoint)
        writes = [(name, write) for name, writes in found.items() for write in writes]
        self._since = {write: self._since.get(write, now) for write in writes}
        self._tables = sorted(partitions[name].name for name in found)
        self._look_at = started + (clock.monotonic() - started) / _LOOKING_SHARE

    def added_to(self, lag: Lag) -> Lag:
        """Each write counts as the commit that will merge it."""
        since = self._since
        times = [*since.values(), *([] if lag.oldest is None else [lag.oldest])]
        partitions = dict(lag.partitions)
        for (name, _), seen in since.items():
            partitions[name] = SourceLag(1, seen).plus(partitions.get(name, SourceLag()))
        return Lag(lag.commits + len(since), min(times, default=None), partitions)

    @property
    def message(self) -> str | None:
        return describe_unmerged(self._tables) if self._tables else None

    def require_none(self) -> None:
        if message := self.message:
            raise Unreachable(message)


def unmerged_writes(
    partitions: Mapping[str, Partition], checkpoint: Checkpoint | None
) -> dict[str, frozenset[Hashable]]:
    """The writes that wait, for each followed partition that has any."""
    left_out = unfollowed(checkpoint) if checkpoint else set[str]()
    found = {name: _writes_of(partition) for name, partition in partitions.items() if name not in left_out}
    return {name: writes for name, writes in found.items() if writes}


def _writes_of(partition: Partition) -> frozenset[Hashable]:
    try:
        return partition.unmerged_writes()
    except Halt:  # A damaged log may hold rows, and is no reason to stop publishing the table's commits.
        return frozenset({"unreadable"})


def describe_unmerged(tables: list[str]) -> str:
    names = ", ".join(tables[:_NAMES_SHOWN])
    if len(tables) > _NAMES_SHOWN:
        names += f" and {len(tables) - _NAMES_SHOWN} more"
    return (
        f"Rows wait in the MemWAL (Lance's write-ahead log) of {names}, and are not published. They will be once "
        "they are merged into the table: have its writer flush them, and run the job that compacts its SSTables."
    )
