"""Every metric of one connector. docs/monitoring.md describes them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...feed.diff.plan import Path, Plan, Why
from ...feed.emit import Op
from ...store.errors import Reason
from ...store.model import Cost, Kind, Source, Type
from ..formats.dead_letters import Cause
from ..formats.events import DeadLetterMessage, Events, Message
from ..version import VERSION
from .comparison_progress import RunningComparisons
from .snapshot_progress import Snapshots
from .sources import SourceMetrics, source_of

_READ_PATHS = (Path.PRUNED, Path.FALLBACK, "snapshot")
_GAP_OUTCOMES = ("unchanged", "diff", "resnapshot")
_STAGES = ("poll", "scan", "encode", "produce", "commit")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


def snapshot_label(type: str, source: str | None) -> str:
    """Many sources can each have a snapshot of a type of the same name."""
    return type if source is None else f"{source}/{type}"


class _Family:
    """A metric with the `connector` label filled in. Series start at 0, or `rate()` would miss their first rise."""

    def __init__(
        self, metric: Any, connector: str, known: Iterable[tuple[str, ...]], first_label: Callable[[str], str]
    ) -> None:
        self._metric, self._connector, self._first_label = metric, connector, first_label
        self.of = cache(self._series)
        for labels in known:
            self.of(*labels)

    def _series(self, *labels: str) -> Any:
        return self._metric.labels(self._connector, *map(self._first_label, labels[:1]), *labels[1:])

    def remove(self, label: str) -> None:
        self._metric.remove(self._connector, label)
        self.of.cache_clear()

    def clear(self) -> None:
        self._metric.clear()
        self.of.cache_clear()


class _Ignoring:
    """Stands in for the Prometheus client and all that it makes. Every call does nothing."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self, *arguments: object, **options: object) -> Self:
        return self


class Metrics:
    def __init__(self, connector: str, *, exported: bool = True) -> None:
        """Metrics that are not `exported` have no `text`, which saves importing the Prometheus client."""
        client: Any = import_module("prometheus_client") if exported else _Ignoring()
        Counter, Gauge, Histogram = client.Counter, client.Gauge, client.Histogram
        self._client, self.registry = client, client.CollectorRegistry()
        client.ProcessCollector(registry=self.registry)
        self.sources = SourceMetrics(connector)
        self.registry.register(self.sources)

        def family(
            kind: Any, name: str, help: str, labels: str = "", known: Iterable[Any] = (), **more: Any
        ) -> _Family:
            metric = kind(
                f"omnifeed_{name}", help, ["connector", *labels.split()], registry=self.registry, **more
            )
            series = [k if isinstance(k, tuple) else (k,) for k in known] if labels else [()]
            counts_types = kind is Counter and labels.startswith(("type", "view"))
            return _Family(metric, connector, series, self.sources.type_label if counts_types else str)

        plans = [(Plan(why).path, why) for why in Why]
        self._intervals = family(
            Counter, "intervals", "Changed tables, by how they were read.", "path reason", plans
        )
        self._reads = family(
            Counter, "data_reads", "Reads of data, deletion and index files.", "path", _READ_PATHS
        )
        self._bytes = family(Counter, "data_read_bytes", "Bytes of those reads.", "path", _READ_PATHS)
        self._rows = family(
            Counter, "rows_scanned", "Candidate rows, both sides added up.", "path", _READ_PATHS
        )
        self._events = family(Counter, "events", "Events committed.", "type op")
        self._omitted = family(Counter, "values_omitted", "Values nulled to make a record fit.", "type")
        self._duplicates = family(Counter, "duplicate_keys", "Keys found to have several rows.", "type")
        self._gaps = family(
            Counter, "gaps", "Cleanups that removed a version that was needed.", "type outcome"
        )
        self._dead_letters = family(
            Counter, "dead_letters", "Rows that could not be published.", "type reason"
        )
        self._commits = family(Counter, "commits", "Source commits finished.")
        outcomes = ("committed", "aborted", "fenced", "unknown")
        self._transactions = family(Counter, "transactions", "Kafka transactions.", "outcome", outcomes)
        self._errors = family(
            Counter,
            "errors",
            "Failed polls.",
            "kind",
            ("source", "kafka", "registry", "workers", "halt", "internal"),
        )
        self._stages = family(
            Histogram, "stage_seconds", "Time spent per batch.", "stage", _STAGES, buckets=_SECONDS
        )
        self._view_events = family(Counter, "view_events", "A view's events committed.", "view op")
        self._view_lookups = family(Counter, "view_lookups", "Batched lookups made for a view.", "view")
        self._view_rows = family(Counter, "view_rows_scanned", "Rows read for a view.", "view")
        self._view_seconds = family(Counter, "view_seconds", "Time spent joining a view.", "view")
        self._halted = family(Gauge, "halted", "1 while an operator is needed.", "reason", Reason)
        self._table_halted = family(
            Gauge, "table_halted", "1 while one table of a folder needs an operator.", "table reason"
        )
        self._halted_tables: set[tuple[str, Reason]] = set()
        self._rows_left = family(
            Gauge, "snapshot_rows_left", "Rows that its snapshot has yet to commit.", "type"
        )
        self._seconds_left = family(
            Gauge, "snapshot_seconds_left", "The estimated time until its snapshot ends.", "type"
        )
        self._compared = family(
            Gauge, "comparison_done", "Rows or records that a comparison's stage has read.", "type stage"
        )
        self._to_compare = family(
            Gauge, "comparison_expected", "Rows or records that a comparison's stage expects.", "type stage"
        )
        self._branches = family(Gauge, "branches", "Branches that are followed beside the main one.")
        lives = ("created", "merged", "deleted")
        self._lives = family(Counter, "branch_events", "Records of the branches' lives.", "event", lives)
        self._source = family(Gauge, "source_info", "What is followed, and how.", "kind route")
        family(Gauge, "build_info", "The release.", "version").of(VERSION).set(1)

        self.standby = False
        self.last_poll = 0.0
        self.batches = 0  # Rises with each stage of each batch, so it stands still only if no work gets done.
        self.lag_commits = 0
        self.oldest_unpublished: float | None = None
        self.snapshots = Snapshots()
        self.comparisons = RunningComparisons()
        self.backlog_done = self.backlog_size = self.commits = self.events = self.dead_letters = 0
        gauges = {
            "standby": ("1 while another instance is publishing.", lambda: self.standby),
            "last_poll_timestamp_seconds": ("The last poll that reached the source.", lambda: self.last_poll),
            "lag_commits": ("Commits not yet published.", lambda: self.lag_commits),
            "lag_seconds": ("The age of the oldest unpublished commit.", self._lag_seconds),
            "snapshot_rows_published": (
                "Rows of the latest snapshot committed.",
                lambda: self.snapshots.published,
            ),
            "snapshot_rows_expected": (
                "Rows that the latest snapshot is known to have.",
                lambda: self.snapshots.expected,
            ),
        }
        for name, (help, value) in gauges.items():
            family(Gauge, name, help).of().set_function(value)

    def text(self) -> bytes:
        self._client.disable_created_metrics()  # This is for the whole process, so it is not done sooner.
        self._show_comparisons()
        return self._client.generate_latest(self.registry)

    def _show_comparisons(self) -> None:
        """A comparison has series only while it runs, and only for the stage that it is in."""
        self._compared.clear()
        self._to_compare.clear()
        for each in self.comparisons.all():
            self._compared.of(each.type, each.stage).set(each.done)
            self._to_compare.of(each.type, each.stage).set(each.expected)

    def work(self) -> list[tuple[str, int, int]]:
        """What the progress bars should show."""
        tables = self.snapshots.tables.items()
        bars = [
            (f"Snapshot {name}", each.published, each.expected) for name, each in tables if each.rows_left
        ]
        bars += self.comparisons.bars()
        if not bars and self.backlog_size > 1 and self.backlog_done < self.backlog_size:
            return [("Backlog", self.backlog_done, self.backlog_size)]
        return bars

    def following(self, source: Source) -> None:
        self._source.of(source.identity.kind, source.route).set(1)

    def expect(self, type: Type) -> None:
        self.sources.count(source_of(type.id))
        self._omitted.of(type.name)
        for cause in Cause:
            self._dead_letters.of(type.name, cause)
        if type.kind is Kind.TABLE:
            self._duplicates.of(type.name)
        for outcome in _GAP_OUTCOMES:
            self._gaps.of(type.name, outcome)
        for op in Op:
            self._events.of(type.name, op.word)
            if type.kind is Kind.VIEW:
                self._view_events.of(type.name, op.word)

    def polled(self, seconds: float) -> None:
        self.last_poll = time.time()
        self.spent("poll", seconds)

    def lagging(self, commits: int, oldest: float | None) -> None:
        self.lag_commits, self.oldest_unpublished, self.last_poll = commits, oldest, time.time()

    def spent(self, stage: str, seconds: float) -> None:
        self._stages.of(stage).observe(seconds)
        if stage != "poll":
            self.batches += 1

    def count_branches(self, count: int) -> None:
        self._branches.of().set(count)

    def branch_event(self, event: str) -> None:
        self._lives.of(event).inc()

    def gap(self, type: str, outcome: str) -> None:
        self._gaps.of(type, outcome).inc()

    def interval(self, plan: Plan) -> None:
        self._intervals.of(plan.path, plan.why).inc()

    def read(self, path: str, view: str | None, cost: Cost, seconds: float) -> None:
        """Adds `cost` to the counters, and resets it."""
        self.spent("scan", seconds)
        if cost.reads:
            self._reads.of(path).inc(cost.reads)
            self._bytes.of(path).inc(cost.bytes)
        if view:
            self._view_lookups.of(view).inc(cost.lookups)
            self._view_rows.of(view).inc(cost.rows)
            self._view_seconds.of(view).inc(seconds)
        if cost.rows:
            self._rows.of(path).inc(cost.rows)
        cost.reads = cost.bytes = cost.rows = cost.lookups = 0

    def duplicates(self, type: str, keys: int) -> None:
        self._duplicates.of(type).inc(keys)

    def start_snapshot(self, rows: int, type: str = "", published: int = 0) -> None:
        self.snapshots.start(type, rows, published)
        tracked = self.snapshots.tables[type]
        self._rows_left.of(type).set_function(lambda: tracked.rows_left)
        self._seconds_left.of(type).set_function(
            lambda: math.nan if (s := tracked.seconds_left) is None else s
        )

    def finish_snapshot(self, type: Type) -> None:
        """One of many sources keeps no series of a snapshot that has ended."""
        name = snapshot_label(type.name, source_of(type.id))
        self.snapshots.finish(name)
        if name != type.name and name in self.snapshots.tables:
            self._rows_left.remove(name)
            self._seconds_left.remove(name)

    def start_backlog(self, commits: int) -> None:
        self.backlog_done, self.backlog_size = 0, commits

    def delivered(self, tally: Tally) -> None:
        for (type, op), count in tally.events.items():
            source = source_of(type.id)
            self.sources.count(source, events=count)
            self._events.of(type.name, op.word).inc(count)
            if type.kind is Kind.VIEW:
                self._view_events.of(type.name, op.word).inc(count)
            if op is Op.SNAPSHOT:
                self.snapshots.delivered(snapshot_label(type.name, source), count)
        for type, count in tally.omitted.items():
            self.sources.count(source_of(type.id), values=count)
            self._omitted.of(type.name).inc(count)
        for letter in tally.dead_letters:
            self.sources.count(letter.source, rows=1)
            self._dead_letters.of(letter.type, letter.cause).inc()
            if letter.in_snapshot:
                self.snapshots.left_out(snapshot_label(letter.type, letter.source))
        self.dead_letters += len(tally.dead_letters)
        self._commits.of().inc(tally.commits)
        self.backlog_done += tally.commits
        self.commits += tally.commits
        self.events += tally.total - len(tally.dead_letters)

    def delivered_by_shards(
        self,
        type: str,
        events: Mapping[str, int],
        dead_letters: Mapping[str, int],
        omitted: int,
        source: str | None,
    ) -> None:
        """`events` are by op, and `dead_letters` by cause."""
        self.sources.count(
            source, events=sum(events.values()), rows=sum(dead_letters.values()), values=omitted
        )
        for op, count in events.items():
            self._events.of(type, op).inc(count)
        for cause, count in dead_letters.items():
            self._dead_letters.of(type, cause).inc(count)
        self._omitted.of(type).inc(omitted)
        self.snapshots.delivered(snapshot_label(type, source), events.get(Op.SNAPSHOT.word, 0))
        self.snapshots.left_out(snapshot_label(type, source), sum(dead_letters.values()))
        self.dead_letters += sum(dead_letters.values())
        self.events += sum(events.values())

    def transaction(self, outcome: str) -> None:
        self._transactions.of(outcome).inc()

    def error(self, kind: str) -> None:
        self._errors.of(kind).inc()

    def halted(
        self, reason: Reason | None, tables: Mapping[str, Reason], sources: Mapping[str, Reason]
    ) -> None:
        """`reason` is the whole connector's. The `tables` and `sources` have halted on their own."""
        self.sources.halted = sources
        reasons = {reason, *tables.values(), *sources.values()}
        for each in Reason:
            self._halted.of(each).set(each in reasons)
        self._halted_tables |= set(tables.items())
        for table, each in self._halted_tables:
            self._table_halted.of(table, each).set(tables.get(table) is each)

    def _lag_seconds(self) -> float:
        oldest = self.oldest_unpublished
        return 0 if oldest is None else max(time.time() - oldest, 0)


class Tally:
    """Counts of the records sent in a transaction. They are added to the metrics once it commits."""

    def __init__(self, commits: int = 0) -> None:
        self.events: dict[tuple[Type, Op], int] = {}
        self.omitted: dict[Type, int] = {}
        self.dead_letters: list[DeadLetterMessage] = []
        self.commits, self.total = commits, 0

    def count(self, type: Type, ops: NDArray[np.int8]) -> None:
        self.total += len(ops)
        for op, count in zip(Op, np.bincount(ops).tolist(), strict=False):
            if count:
                self.events[type, op] = self.events.get((type, op), 0) + count

    def add(self, record: Events | Message) -> None:
        if isinstance(record, Events):
            self._add_events(record)
        elif isinstance(record, DeadLetterMessage):
            self.dead_letters.append(record)
            self.total += 1

    def _add_events(self, events: Events) -> None:
        self.count(events.type, events.ops)
        if events.omitted:
            type = events.type
            self.omitted[type] = self.omitted.get(type, 0) + sum(map(len, events.omitted.values()))
