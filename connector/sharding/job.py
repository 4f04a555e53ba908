"""What a worker does with one shard of a snapshot: it reads the rows from storage, and publishes them itself."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from ...feed.diff.spans import StoredRows
from ...feed.diff.storage_order import next_address
from ...feed.emit import Span
from ...store import clock
from ...store.errors import Gap
from ...store.lance.table import LanceTable
from ...store.model import Cost, Partition
from ..catalog.default_keys import keep_keys
from ..publishing.batches import publish_batch
from ..publishing.sequencer import Sequencer
from ..scan.reads import Read
from ..scan.scanner import Scanner
from ..sinks.sharded import ShardId, ShardSink
from ..state.checkpoint import Checkpoint
from ..state.generations import Shard
from ..workers.worker import Worker

# A job notes its progress after this many rows at the latest, even if a filter has passed none of them.
_ROWS_PER_READ = 1_000_000


def table_of(read: Read, partition: Partition | None) -> LanceTable:
    if partition is None:
        raise Gap(f"The table {read.partition} was dropped during its snapshot.")
    table = partition.snapshot(read.after.commit).pins[read.stream].open()
    assert isinstance(table, LanceTable)
    return table


@dataclass(frozen=True)
class ShardJob:
    """Publishes a shard's rows from its last commit on, and returns whether the shard is finished.

    It returns after half of Kafka's transaction timeout at the latest, and is then run again. So the shards of several
    tables share the workers, and a worker that takes much longer is known to be stuck.
    """

    #: Cut down to this partition's offset, this stream, and the stream of the nodes whose partitions it shares.
    checkpoint: Checkpoint
    read: Read
    open_sink: Callable[[Worker, ShardId], ShardSink]
    id: ShardId
    shard: Shard
    span: Span

    def __call__(self, worker: Worker) -> bool:
        deadline = clock.monotonic() + worker.settings.kafka.transaction_seconds / 2
        with closing(self.open_sink(worker, self.id)) as sink:
            done = sink.resumed
            shard = self.shard.after(done.events.total(), done.start) if done else self.shard
            address = shard.start
            for address in self._publish(worker, sink, shard):
                sink.reached(address)
                if clock.monotonic() > deadline or worker.stopping.is_set():
                    break
            sink.flush()
        return address >= shard.stop

    def _publish(self, worker: Worker, sink: ShardSink, shard: Shard) -> Iterator[int]:
        """Yields, after each step, the address before which every row has been written."""
        read, settings = self.read, worker.settings
        # Each job opens it anew. A worker does not poll, so its caches would outlive a table that is made again.
        source = settings.open_source()
        keep_keys(source, self.checkpoint)
        partitions = source.partitions()
        rows = StoredRows(table_of(read, partitions.get(read.partition)), self.span.left_out, Cost())
        sequencer = Sequencer(settings, source.name, self._numbered_for(shard), sink)
        scanner = Scanner(settings.select.hash_key_bytes, worker.metrics, partitions)
        for span in rows.split(
            shard.start, shard.stop, rows.count(shard.start, shard.stop) // _ROWS_PER_READ + 1
        ):
            for batch in scanner.scan(replace(read, options=replace(read.options, span=span))):
                publish_batch(sequencer, read.stream, batch, read.after.commit)
                yield next_address(batch.continuation.key) or span.start
            yield span.stop

    def _numbered_for(self, shard: Shard) -> Checkpoint:
        """A checkpoint from which the next event gets the shard's numbers. It is never stored."""
        name, offset = self.read.partition, self.checkpoint.offsets[self.read.partition]
        assert offset.transaction
        collection = self.id.generation.collection
        transaction = replace(
            offset.transaction,
            counts={collection: shard.collection_order - 1},
            reserved={"other streams": shard.total_order - shard.collection_order},
        )
        return replace(
            self.checkpoint, seq=shard.seq - 1, offsets={name: replace(offset, transaction=transaction)}
        )
