"""Compares a topic with its table, in bounded memory, and reads each of them once.

1. `table_side` and `topic_side` digest each row's and each record's after image, and put aside what they have read.
2. `digests` sorts and joins the keys and digests. Equal digests settle a key, and the other keys are `suspects`.
3. A `judge` parses the suspects' records, so that another spelling of the same value is no difference.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from ...feed.emit import Emit, ScanOptions
from ...store.model import Commit
from ..formats.corrections import Corrections
from ..formats.format import Format
from ..publishing.screening import DeadLetterIndex, Refusals
from ..sinks.topic_store import ReadBack
from ..state.checkpoint import Stream
from ..telemetry.comparison_progress import ComparisonProgress, ComparisonStage
from ..workers.pool import Workers
from .difference import Difference, Mender
from .digests import DigestJoin
from .judge import Judge
from .multiset_judge import MultisetJudge
from .record_reader import RecordReader, key_prefix_in, schema_records, without_later
from .suspects import Suspects
from .table_records import TableRecords
from .table_side import TableSide
from .topic_side import TopicSide

_MEMORY = ScanOptions.sort_bytes

_Join = Callable[[Iterable[pa.Table], Iterable[pa.Table]], Iterator[int]]


class TopicComparer:
    """Compares one stream's topic with its source at one commit. Events whose `seq` is in `later` are ignored.

    With a sink's `refusals`, a row that cannot be published need not be in the topic, if it has a dead letter.

    Under `kafka.partition_by`, a key is compared together with its partition, which the producer cannot work out.
    So a correction goes where its record was found, and a record in the wrong partition is a difference.
    """

    def __init__(
        self,
        read_back: ReadBack,
        connector: str,
        format: Format,
        id: str,
        stream: Stream,
        commit: Commit,
        *,
        later: range = range(0),
        exact: bool = False,
        refusals: Refusals | None = None,
        workers: Workers | None = None,
    ) -> None:
        assert stream.topic
        self._read_back, self._format, self._stream = read_back, format, stream
        self._topic, self._later, self._workers = stream.topic.name, later, workers
        format.serializer.pin_key_schema(self._topic, stream.key_schema_id)
        announced = schema_records(read_back, connector, self._topic)
        own = [schema for schema in announced if key_prefix_in(schema) == stream.key_prefix]
        schemas = without_later(own, stream, later)
        self._reader = RecordReader(format, stream, schemas, exact)
        self._records = TableRecords(format, id, stream, commit, refusals)
        self._mender = Mender(format, stream, self._reader)
        self.progress = ComparisonProgress(stream.name)
        self._judge = (Judge if stream.key else MultisetJudge)(
            self._reader,
            self._records,
            DeadLetterIndex(read_back, connector, self._topic, stream.key_prefix),
            self.progress,
            later=later,
            memory=_MEMORY,
            workers=workers,
        )
        #: The table's rows, once the digests have been matched. Those of a repeated key count as one.
        self.rows = 0

    @property
    def dead_lettered(self) -> int:
        """The rows that the topic lacks, and that have a dead letter."""
        return self._judge.dead_lettered

    def differences(self, rows: Iterable[Emit]) -> Iterator[Difference]:
        """Every key that is missing, extra or different."""
        suspects = Suspects()
        digests = DigestJoin(suspects, _MEMORY)
        with closing(self._table_side(suspects)) as table, closing(self._topic_side(suspects)) as topic:
            self._match(digests.by_key if self._stream.key else digests.by_copies, table.digests(rows), topic)
            self.progress.begin(ComparisonStage.VALUES, suspects.count)
            yield from self._judge.differences(topic.suspect_rows, table.suspect_rows())

    def extra_keys(self, keys: Iterable[Emit]) -> Iterator[Difference]:
        """The keys that the topic holds and the source does not."""
        suspects = Suspects()
        with closing(self._table_side(suspects)) as table, closing(self._topic_side(suspects)) as topic:
            self._match(DigestJoin(suspects, _MEMORY).by_presence, table.keys(keys), topic)
            self.progress.begin(ComparisonStage.VALUES, suspects.count)
            yield from self._judge.extra_keys(topic.suspect_rows, table.suspect_rows())

    def corrections(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        """The events that remove the differences, in batches of that size."""
        return self._mender.corrections(differences, size)

    def changes(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        """The same as inserts, updates and deletes, of which only those in the stream's `ops` are kept."""
        return self._mender.changes(differences, size)

    def _table_side(self, suspects: Suspects) -> TableSide:
        return TableSide(self._records, suspects, _MEMORY, self._workers)

    def _topic_side(self, suspects: Suspects) -> TopicSide:
        return TopicSide(
            self._format.image_finder(self._topic),
            suspects,
            _MEMORY,
            with_partitions=self._records.info.partitioner is not None,
            names_hold_from=self._reader.names_hold_from,
            later=self._later,
        )

    def _match(self, join: _Join, rows: Iterable[pa.Table], topic: TopicSide) -> None:
        """The join reads the table first, so a version that is gone shows before any of the topic is read."""
        self.rows = 0
        for count in join(self._counting(rows), self._topic_digests(topic)):
            self.rows += count
            self.progress.done += count

    def _topic_digests(self, topic: TopicSide) -> Iterator[pa.Table]:
        rows = self.progress.done
        self.progress.begin(ComparisonStage.TOPIC, rows)
        yield from self._counting(topic.digests(self._read_back(self._topic)))
        self.progress.begin(ComparisonStage.DIGESTS, rows)

    def _counting(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            self.progress.done += len(batch)
            yield batch
