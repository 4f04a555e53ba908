"""The one way to compare a stream's topic with its table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...feed.emit import ScanOptions
from ...store.model import Commit
from ..catalog.partitioners import pin_node_key
from ..scan.reads import Read, read_rows
from ..scan.scanner import Scanner
from ..sinks.encoding import Encoder
from ..sinks.topic_store import ReadBack
from ..state.checkpoint import Stream
from ..telemetry.comparison_progress import ComparisonStage, RunningComparisons
from .comparer import TopicComparer
from .difference import Difference
from .shares import Shares


@dataclass(frozen=True)
class Comparisons:
    """What all of a connector's comparisons share."""

    connector: str
    read_back: ReadBack
    encoder: Encoder
    scanner: Scanner
    options: ScanOptions  # With `keep_bad_keys`, a row that has a dead letter need not be in the topic.
    running: RunningComparisons = field(default_factory=RunningComparisons)
    shares: Shares | None = None  # Without it, each comparison reads the whole of a shared topic.

    def rows_of(self, id: str, stream: Stream, commit: Commit, *, keys_only: bool = False) -> Read:
        return read_rows(id, stream, commit, self.options, keys_only=keys_only)

    def of(
        self,
        id: str,
        stream: Stream,
        streams: Mapping[str, Stream],
        commit: Commit,
        *,
        exact: bool = False,
        later: range = range(0),
    ) -> "Comparison":
        """If it is `exact`, an omitted value differs from any. Events whose `seq` is in `later` are ignored."""
        encoder = self.encoder
        pin_node_key(stream, streams, encoder.format.serializer)
        comparer = TopicComparer(
            self._read_back_of(stream, streams),
            self.connector,
            encoder.format,
            id,
            stream,
            commit,
            later=later,
            exact=exact,
            refusals=encoder.refusals if self.options.keep_bad_keys else None,
            workers=encoder.workers,
        )
        return Comparison(self, comparer, id, stream, commit)

    def _read_back_of(self, stream: Stream, streams: Mapping[str, Stream]) -> ReadBack:
        """To it, a shared topic holds only that stream's records."""
        if not (stream.key_prefix and stream.topic):
            return self.read_back
        shared = stream.topic.name
        shares = self.shares or Shares(self.read_back, self.encoder.format.serializer)
        return lambda topic: shares.read(stream, streams) if topic == shared else self.read_back(topic)


@dataclass(frozen=True)
class Comparison:
    """Of one stream at one commit. Its `comparer` counts the rows, and turns differences into events."""

    shared: Comparisons
    comparer: TopicComparer
    id: str
    stream: Stream
    commit: Commit

    def differences(self) -> Iterator[Difference]:
        """Every key that is missing, extra or different."""
        rows = self.shared.rows_of(self.id, self.stream, self.commit)
        return self._tracked(self.comparer.differences(self.shared.scanner.scan(rows)))

    def extra_keys(self) -> Iterator[Difference]:
        """The keys that the topic holds and the table does not."""
        keys = self.shared.rows_of(self.id, self.stream, self.commit, keys_only=True)
        return self._tracked(self.comparer.extra_keys(self.shared.scanner.scan(keys)))

    def _tracked(self, differences: Iterator[Difference]) -> Iterator[Difference]:
        self.comparer.progress.begin(ComparisonStage.TABLE, self._expected_rows())
        with self.shared.running.tracking(self.comparer.progress):
            yield from differences

    def _expected_rows(self) -> int:
        """0 where the source does not count them, as for a view."""
        partition = self.shared.scanner.partitions.get(self.stream.partition)
        if partition is None or self.stream.dropped:
            return 0
        pin = partition.snapshot(self.commit).pins.get(self.id)
        return (pin.rows or 0) if pin else 0
