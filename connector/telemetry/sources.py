"""How each of many sources is doing, for `status` and the metrics. A single source has none of these series.

They are worked out when they are scraped, so a poll pays nothing for them, and a source that is gone leaves none behind.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ...store.address import Address, address_of
from ..state.checkpoint import Checkpoint
from ..state.pauses import Pauses

#: Under a `*`, the types and views beyond this many share the label `OTHER_TYPES`.
MAX_TYPE_LABELS = 200
OTHER_TYPES = "(other)"
_LEFT_OUT = ("rows", "values")


class SourceState(StrEnum):
    """The most troubled comes first, and a source has the first that applies."""

    HALTED = "halted"  # It, or one of its tables or branches.
    PAUSED = "paused"
    PARTLY_PAUSED = "partly paused"
    LOADING = "loading"  # It has not started, or a snapshot of it is unfinished.
    BEHIND = "behind"
    OK = "ok"


class SourceLag(NamedTuple):
    commits: int = 0
    oldest: float | None = None  # When the oldest of them was made, in seconds since 1970.

    @property
    def seconds(self) -> float:
        return 0 if self.oldest is None else max(time.time() - self.oldest, 0)

    def plus(self, other: SourceLag) -> SourceLag:
        times = [each.oldest for each in (self, other) if each.oldest is not None]
        return SourceLag(self.commits + other.commits, min(times, default=None))


def source_of(id: str) -> str | None:
    """Of a partition's name or a stream's id. None unless the connector follows many sources."""
    return address_of(id.partition("#")[0]).source


def source_states(
    listed: Collection[str],
    checkpoint: Checkpoint | None,
    pauses: Pauses,
    halted: Collection[str],
    lags: Mapping[str, SourceLag],
) -> dict[str, SourceState]:
    """By source, the troubled ones first. `listed` are the partitions that the connector's source has."""
    offsets = checkpoint.offsets if checkpoint else {}
    streams = checkpoint.streams.values() if checkpoint else ()
    names = _sources_of([*listed, *offsets]) | set(halted)
    begun = _sources_of(offsets) | _sources_of(stream.partition for stream in streams)
    unsettled = _sources_of(stream.partition for stream in streams if not stream.is_settled)
    members = {
        SourceState.HALTED: halted,
        SourceState.PAUSED: {name for name in names if pauses.covers(Address(name).name)},
        SourceState.PARTLY_PAUSED: _sources_of(pauses.places),
        SourceState.LOADING: unsettled | (names - begun),
        SourceState.BEHIND: {name for name, lag in lags.items() if lag.commits},
        SourceState.OK: names,
    }
    return _first_that_applies(names, members)


def _sources_of(partitions: Iterable[str]) -> set[str]:
    return {source for name in partitions if (source := source_of(name))}


def _first_that_applies(
    names: set[str], members: Mapping[SourceState, Collection[str]]
) -> dict[str, SourceState]:
    states: dict[str, SourceState] = {}
    for state, those in members.items():
        for name in sorted(names.intersection(those)):
            states.setdefault(name, state)
    return states


class SourceMetrics:
    """A Prometheus collector: six series for each of many sources, and one for each pause."""

    def __init__(self, connector: str) -> None:
        self._connector = connector
        self.pauses = Pauses()
        #: The reason, by source.
        self.halted: Mapping[str, str] = {}
        self._listed: Collection[str] = ()
        self._checkpoint: Checkpoint | None = None
        self._lags: Mapping[str, SourceLag] = {}
        self._counts = Counter[tuple[str, str]]()
        self._are_many = False
        self._type_labels: set[str] = set()

    def observe(
        self, listed: Collection[str], checkpoint: Checkpoint | None, lags: Mapping[str, SourceLag]
    ) -> None:
        self._listed, self._checkpoint, self._lags = listed, checkpoint, lags

    def count(self, source: str | None, *, events: int = 0, rows: int = 0, values: int = 0) -> None:
        """`rows` and `values` are those that were left out."""
        if source is not None:
            self._are_many = True
            self._counts.update(
                {(source, "events"): events, (source, "rows"): rows, (source, "values"): values}
            )

    def type_label(self, name: str) -> str:
        """Sources share the series of a type's name. Each may have names of its own, so there is a limit."""
        if not self._are_many:
            return name
        if len(self._type_labels) < MAX_TYPE_LABELS:
            self._type_labels.add(name)
        return name if name in self._type_labels else OTHER_TYPES

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def family(kind: Any, name: str, help: str, *labels: str) -> Any:
            return kind(f"omnifeed_{name}", help, labels=["connector", "source", *labels])

        paused = family(
            GaugeMetricFamily, "paused", "1 for each pause. The connector's has no name.", "table"
        )
        state = family(GaugeMetricFamily, "source_state", "1 for the state of a source.", "state", "reason")
        commits = family(GaugeMetricFamily, "source_lag_commits", "A source's commits not yet published.")
        seconds = family(GaugeMetricFamily, "source_lag_seconds", "The age of the oldest of those commits.")
        events = family(CounterMetricFamily, "source_events", "A source's events committed.")
        left_out = family(
            CounterMetricFamily, "source_left_out", "Its dead letters and omitted values.", "what"
        )
        for address in map(address_of, sorted(self.pauses.places)):
            paused.add_metric([self._connector, address.source or "", address.table or ""], 1)
        halted, lags = self.halted, self._lags
        for source, each in source_states(self._listed, self._checkpoint, self.pauses, halted, lags).items():
            labels, lag = [self._connector, source], lags.get(source, SourceLag())
            state.add_metric([*labels, each.value, str(halted.get(source, ""))], 1)
            commits.add_metric(labels, lag.commits)
            seconds.add_metric(labels, lag.seconds)
            events.add_metric(labels, self._counts[source, "events"])
            for what in _LEFT_OUT:
                left_out.add_metric([*labels, what], self._counts[source, what])
        yield from (paused, state, commits, seconds, events, left_out)
