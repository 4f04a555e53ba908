"""Numbers the events, and keeps the records and the checkpoint in step on their way to the sink."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...feed.emit import Emit
from ...store import clock
from ...store.model import Commit
from ..catalog.partitioners import partitioner_of
from ..catalog.routes import route_of
from ..catalog.rules import masks_key
from ..formats import dead_letters
from ..formats.corrections import Corrections
from ..formats.format import SourceInfo
from ..formats.refusals import Refused
from ..settings.model import Settings
from ..sinks.encoding import EncodingSink
from ..sinks.sharded import ShardedSink
from ..sinks.sink import DeadLetter, EventBatch, Metadata, Sink, Step, Truncate
from ..sinks.topic_store import TopicStore
from ..state.advance import Update, advance
from ..state.checkpoint import Checkpoint, Offset, OpenTransaction, ResyncReason, Stream
from ..state.phases import Trigger
from ..state.state import State
from ..state.updates.offsets import RolledBack
from ..state.updates.streams import Triggered
from ..state.updates.transactions import EventsPublished, TransactionEnded


def now_ms() -> int:
    return clock.time_ns() // 1_000_000


def _reason(stream: Stream, offset: Offset) -> ResyncReason | None:
    if offset.open_commit is None:
        return stream.snapshot_reason
    return ResyncReason.GAP if offset.spans_a_gap else None


class Sequencer:
    """Tasks change the state with `apply` and queue records with `publish`. `write` hands both to the sink."""

    def __init__(self, settings: Settings, database: str, checkpoint: Checkpoint, sink: Sink) -> None:
        self.settings, self.connector, self.database = settings, settings.connector, database
        self.sink = sink
        # What else the sink offers.
        self.encoder = sink.encoder if isinstance(sink, EncodingSink) else None
        self.topics = sink if isinstance(sink, TopicStore) else None
        self.shards = sink.shards if isinstance(sink, ShardedSink) else None
        self.state = State(checkpoint, shards=settings.snapshot.shards if self.shards else 1)
        self._records: list[EventBatch | Metadata | Truncate] = []
        self._written = checkpoint
        self._partition: str | None = None  # The partition that the next step belongs to.
        self._commits = self.undelivered_commits = 0
        self._inside_commit = False  # Whether the last step that was written ended inside a commit.

    @property
    def checkpoint(self) -> Checkpoint:
        return self.state.checkpoint

    @property
    def streams(self) -> Mapping[str, Stream]:
        return self.state.checkpoint.streams

    def apply(self, *updates: Update) -> None:
        self.state = advance(self.state, *updates)

    def undo(self, state: State) -> None:
        """Goes back to an earlier state, after the sink has refused the step that was made from it."""
        self.state = state

    def refusals(self, batch: EventBatch) -> Mapping[int, Refused]:
        """Each row of the batch for which the sink would refuse a step."""
        return self.encoder.refusals(batch) if self.encoder else {}

    def publish(
        self,
        id: str,
        rows: Emit | Corrections,
        commit: Commit,
        *,
        last: bool = False,
        omitted: tuple[str, ...] = (),
    ) -> None:
        """Adds a batch to the open transaction. `last` marks the end of a snapshot, and `omitted` names nulled columns."""
        partition = self.streams[id].partition
        open = self.checkpoint.offsets[partition].transaction
        assert open
        if len(rows) and not open.counts:
            self._mark(partition, "BEGIN", open, None)
        source = self.source_info(id, commit)
        self._records.append(EventBatch(replace(source, omitted=omitted) if omitted else source, rows, last))
        if len(rows):
            self.apply(
                EventsPublished(id, len(rows), rows.continuation.key if isinstance(rows, Emit) else None)
            )

    def publish_commit(self, partition: str, whole: OpenTransaction, batches: Sequence[EventBatch]) -> None:
        """Adds a whole commit of a run, with its markers. The caller numbers the events and updates the state."""
        if batches:
            self._mark(partition, "BEGIN", whole, None)
            self._records += batches
            self._mark(partition, "END", whole, whole.counts)
        self._commits += 1

    def truncate(self, id: str, commit: Commit) -> None:
        """Tells the consumer to drop a stream's rows, and schedules a snapshot."""
        self._records.append(Truncate(id, commit))
        self.apply(Triggered(id, Trigger.TRUNCATED))

    def publish_dead_letters(self, id: str, rows: Iterable[dead_letters.BadRow], commit: Commit) -> None:
        """Dead letters are not events, so they take no `seq`, and the markers do not count them."""
        for row in rows:
            stream, source = self.streams[id], self.source_info(id, commit)
            topic = f"{self.connector}.{dead_letters.TOPIC}"
            in_snapshot = self.checkpoint.offsets[stream.partition].open_commit is None
            self._records.append(DeadLetter(topic, *row.record(source), source, row, in_snapshot))

    def announce(self, topic: str, key: object, value: object) -> None:
        """Adds a record for one of the connector's own topics."""
        self._records.append(Metadata(f"{self.connector}.{topic}", key, value))

    def end_transaction(self, partition: str, *, commits: int = 0) -> None:
        """A transaction without events has no markers. `commits` is 1 where this finishes a commit."""
        open = self.checkpoint.offsets[partition].transaction
        if open and open.counts:
            self._mark(partition, "END", open, open.counts)
        self._commits += commits
        self.apply(TransactionEnded(partition))

    def write(self, *, always: bool = False) -> None:
        """Hands the sink a step, if there are records or a commit has ended.

        With `always`, a changed checkpoint is enough.
        """
        checkpoint = self.checkpoint
        if self._records or self._commits or (always and checkpoint != self._written):
            offset = checkpoint.offsets.get(self._partition) if self._partition else None
            self._write(whole=not (offset and offset.open_commit))

    def switch_to(self, partition: str | None) -> None:
        """The steps from here on are that partition's. Another's unfinished commit may be split at this point."""
        if partition != self._partition:
            self._partition = partition
            if self._inside_commit:
                self._write(whole=True)

    def flush(self) -> None:
        """Waits until all that was published so far is delivered."""
        if self._records or self._commits or self._inside_commit or self.checkpoint != self._written:
            self._write(whole=True)
        self.sink.flush()
        self.undelivered_commits = 0

    def roll_back(self, partition: str, state: State) -> None:
        """Undoes a task that failed in `state`, and whatever the sink drops of the partition's unfinished commit."""
        self._records, self._commits, self._inside_commit = [], 0, False
        self.sink.flush()
        delivered = self.sink.load()
        assert delivered
        self.state, self._written = advance(state, RolledBack(partition, delivered)), delivered

    def _write(self, *, whole: bool) -> None:
        step = Step(tuple(self._records), self.checkpoint, whole, self._commits)
        self._records, self._commits = [], 0
        self.sink.write(step)
        self._written, self._inside_commit = step.checkpoint, not whole
        self.undelivered_commits += step.commits

    def deliver_written(self) -> None:
        """Waits until the steps that the sink has are delivered, even if that splits a commit. It adds no state."""
        if self._inside_commit:
            self.sink.write(Step((), self._written, True))
            self._inside_commit = False
        self.sink.flush()

    def source_info(self, id: str, commit: Commit) -> SourceInfo:
        """The `SourceInfo` of the stream's next event in the open transaction."""
        checkpoint, stream = self.checkpoint, self.streams[id]
        open = checkpoint.offsets[stream.partition].transaction
        assert stream.topic and open
        columns = (*(stream.former_columns or ()), *(stream.columns or ()))
        address = route_of(stream.partition).address
        return SourceInfo(
            connector=self.connector,
            database=address.source or self.database,
            branch=address.branch or checkpoint.source.branch,
            commit=commit,
            type=stream.type(id),
            topic=stream.topic.name,
            transaction=open.id,
            now_ms=now_ms(),
            seq=checkpoint.seq + 1,
            total_order=sum(open.counts.values()) + sum(open.reserved.values()) + 1,
            collection_order=open.counts.get(stream.collection, 0)
            + open.reserved.get(stream.collection, 0)
            + 1,
            reason=_reason(stream, checkpoint.offsets[stream.partition]),
            incremental=stream.is_in_chunks and not open.commit,
            declared={column.name: column.declared for column in columns if column.declared},
            hide_key=masks_key(stream),
            partitioner=partitioner_of(stream),
            key_prefix=stream.key_prefix,
        )

    def _mark(
        self, partition: str, status: str, open: OpenTransaction, counts: Mapping[str, int] | None
    ) -> None:
        marker = {
            "status": status,
            "id": open.id,
            "ts_ms": open.commit.created_at // 1000 if open.commit else now_ms(),
            "event_count": counts and sum(counts.values()),
            "data_collections": counts
            and [{"data_collection": c, "event_count": n} for c, n in counts.items()],
        }
        self.announce(route_of(partition).markers, {"id": open.id}, marker)
