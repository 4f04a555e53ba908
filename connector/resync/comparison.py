"""The one way to compare a stream's topic with its table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...feed.emit import ScanOptions
from ...store.model import Commit
from ..catalog.partitioners import pin_node_key
from ..scan.reads import Read, read_rows
from ..scan.scanner import Scanner
from ..sinks.encoding import Encoder
from ..sinks.topic_store import ReadBack
from ..state.checkpoint import Stream
from .comparer import Difference, TopicComparer
from .multiset_comparer import comparer_class


@dataclass(frozen=True)
class Comparisons:
    """What all of a connector's comparisons share."""

    connector: str
    read_back: ReadBack
    encoder: Encoder
    scanner: Scanner
    options: ScanOptions  # With `keep_bad_keys`, a row that has a dead letter need not be in the topic.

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
        comparer = comparer_class(stream)(
            self.read_back,
            self.connector,
            encoder.format,
            id,
            stream,
            later,
            exact=exact,
            refusals=encoder.refusals if self.options.keep_bad_keys else None,
            workers=encoder.workers,
        )
        return Comparison(self, comparer, id, stream, commit)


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
        return self.comparer.differences(self.shared.scanner.scan(rows), self.commit)

    def extra_keys(self) -> Iterator[Difference]:
        """The keys that the topic holds and the table does not."""
        keys = self.shared.rows_of(self.id, self.stream, self.commit, keys_only=True)
        return self.comparer.extra_keys(self.shared.scanner.scan(keys), self.commit)
