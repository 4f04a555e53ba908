"""The producers of a sharded snapshot, and the topic to which they commit their progress.

The progress has a topic of its own because a shard's open transaction would hold up every read of the checkpoint.
A record's key is the shard's transactional id, and its value names the generation.
"""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....store import clock, threads
from ....store.errors import Halt, Reason
from ....store.remedies import RESET, Advice
from ...formats import dead_letters
from ...formats.events import Message
from ...formats.format import Format
from ...state.checkpoint import Topic
from ...state.checkpoint_records import open_generation, position_key
from ...state.codec import decode_shard_progress, encode_shard_progress
from ...state.generations import Generation, Shard, ShardProgress
from ...telemetry.metrics import Metrics, Tally
from ...telemetry.sources import source_of
from ...workers.pool import Workers
from ...workers.worker import Worker
from ..encoding import Encoder
from ..sharded import ShardId, Shards, ShardSink
from ..sink import Step
from .checkpoints import newest_first
from .clients import Clients
from .errors import KafkaUnreachable
from .hanging_transactions import PRODUCER_THREADS, abort_on, ask_for_repair, known_shards
from .producer import Renew, Transactions
from .shard_recovery import ShardRecovery
from .topic_specs import SHARDS
from .topics import Place, Topics, places_of

log = logging.getLogger("omnifeed")

_TRANSACTION_SECONDS = 1.0
_FLUSH_SECONDS = 0.5
_OTHERS_SECONDS = 2 * _TRANSACTION_SECONDS  # For the transactions of other tables' shards to end.


def transactional_id(connector: str, partition: str, index: int) -> str:
    """It is the same in every generation, so that a new producer fences the old one."""
    return f"{connector}.shard-{hashlib.sha256(partition.encode()).hexdigest()[:12]}-{index}"


class KafkaShardSink(ShardSink):
    def __init__(self, worker: Worker, shard: ShardId) -> None:
        settings, self._metrics = worker.settings, worker.metrics
        self._topics = topics = Topics(Clients(settings))
        self._shard, self._id = shard, transactional_id(settings.connector, shard.partition, shard.index)
        self._max_events = settings.kafka.max_transaction_events
        self.encoder = Encoder(settings, worker.metrics, topics.limit)
        topics.learn_limits([shard.topic.name, *topics.describe(list(topics.own_configs))()])
        self._transactions = self._start_producer()
        self._tally: Tally | None = None  # Of the open transaction.
        try:
            progress = KafkaShards(topics, worker.metrics).progress(
                shard.partition, shard.generation, settled=True
            )
        except BaseException:
            self._transactions.discard()
            raise
        self.resumed = progress.get(shard.index)
        self._progress, self._began = self.resumed or ShardProgress(0), 0.0

    def write(self, step: Step) -> None:
        records = [encoded for record in step.records for encoded in self.encoder.records(record)]
        more = Tally()
        for record in records:
            more.add(record)
        if self._tally and self._tally.total and self._tally.total + more.total > self._max_events:
            self.flush()
        started, tally = time.perf_counter(), self._begin()
        for record in records:
            self._transactions.send(record)
            tally.add(record)
        self._metrics.spent("produce", time.perf_counter() - started)

    def reached(self, address: int) -> None:
        self._begin()
        self._progress = replace(self._progress, start=address)
        if clock.monotonic() - self._began > min(_TRANSACTION_SECONDS, self._transactions.timeout / 4):
            self.flush()

    def flush(self) -> None:
        if self._tally is None:
            return
        started, topics, generation = time.perf_counter(), self._topics, self._shard.generation
        progress, name = _with_tally(self._progress, self._tally), topics.own(SHARDS)
        # Deliver the rows first, since other shards cannot read past the progress record until it is committed.
        self._transactions.flush(_FLUSH_SECONDS)
        expected = [self._shard.topic, Topic(name, generation.progress_topic_id)]
        topics.require_same(expected, topics.describe([topic.name for topic in expected])())
        self._transactions.send(
            Message(name, self._id.encode(), encode_shard_progress(generation.id, progress))
        )
        self._transactions.commit()
        self._progress, self._tally = progress, None
        self._metrics.transaction("committed")
        self._metrics.spent("commit", time.perf_counter() - started)
        if self._transactions.lost_coordinator:  # If it crashed, it may have lost markers.
            raise KafkaUnreachable("A shard's connection to its transaction coordinator broke.")

    def close(self) -> None:
        """The connector aborts a transaction that is left open, when it fences the shard."""
        self._transactions.discard()

    def _begin(self) -> Tally:
        if self._tally is None:
            try:
                self._transactions.begin()
            except Renew:  # The last commit succeeded, so the other shards need not start again.
                old, self._transactions = self._transactions, self._start_producer()
                old.discard()
                self._transactions.begin()
            self._tally, self._began = Tally(), clock.monotonic()
        return self._tally

    def _start_producer(self) -> Transactions:
        # A job that has waited in a queue must not fence the producer of a later generation.
        self._require_open_generation()
        transactions = Transactions(self._topics, self._id)
        try:
            # The last producer to start wins, so being fenced does not stop a worker that wakes late. This check does.
            self._require_open_generation()
        except BaseException:
            transactions.discard()
            raise
        return transactions

    def _require_open_generation(self) -> None:
        topics, key = self._topics, position_key(self._shard.partition)
        topic = topics.describe([topics.own("checkpoint")])().get(topics.own("checkpoint"))
        records = newest_first(topics, topics.ends(topic)[0] if topic else 0)
        position = next((record.value() for record in records if record.key() == key), None)
        if not position or open_generation(position) != self._shard.generation.id:
            raise KafkaUnreachable("The connector has closed this shard's generation, so the worker left it.")


def _with_tally(progress: ShardProgress, tally: Tally) -> ShardProgress:
    return ShardProgress(
        progress.start,
        progress.events + Counter({op.word: count for (_, op), count in tally.events.items()}),
        progress.dead_letters + Counter(str(letter.cause) for letter in tally.dead_letters),
        progress.omitted + sum(tally.omitted.values()),
    )


class KafkaShards(Shards):
    open_sink = KafkaShardSink

    def __init__(self, topics: Topics, metrics: Metrics, workers: Workers | None = None) -> None:
        self.workers = workers
        self._topics, self._name, self._metrics = topics, topics.own(SHARDS), metrics
        # The topic and the offset up to which it was read, and the latest value of each key there.
        self._read: tuple[Topic | None, int, Mapping[bytes | None, bytes | None]] = None, 0, {}

    def open_progress_topic(self) -> Topic:
        return self._topics.open_shard_progress()

    def progress(
        self, partition: str, generation: Generation, *, settled: bool
    ) -> Mapping[int, ShardProgress]:
        topics = self._topics
        topic = topics.describe([self._name])().get(self._name)
        if topic is None or topic.id != generation.progress_topic_id:
            raise Halt(
                Reason.TOPIC,
                f"The topic {self._name} was deleted during a snapshot, and with it the record of which rows are "
                "published.",
                Advice("Publish all current rows again with ", RESET, "."),
            )
        read_topic, start, latest = self._read
        if read_topic != topic:
            start, latest = 0, {}
        end = topics.ends(topic, stable=not settled)[0]
        records = (record for batch in topics.read(self._name, {0: start}, {0: end}) for record in batch)
        latest = {**latest, **{record.key(): record.value() for record in records}}
        self._read = topic, max(start, end), latest
        keys = (transactional_id(topics.clients.name, partition, at) for at in range(generation.producers))
        return {
            index: progress
            for index, key in enumerate(keys)
            if (value := latest.get(key.encode()))
            and (progress := decode_shard_progress(value, generation.id))
        }

    def delivered(self, partition: str, type: str, more: ShardProgress) -> None:
        self._metrics.delivered_by_shards(
            type, more.events, more.dead_letters, more.omitted, source_of(partition)
        )

    def fence(self, partition: str, generation: Generation, topic: Topic | None) -> bool:
        ids, names = self._ids(partition, generation), [topic.name] if topic else []
        self._fence(ids)
        hanging = self._unsettled(names)
        letters = self._topics.own(dead_letters.TOPIC)
        if any(name == letters for name, _ in hanging):  # Dead letters have no `seq` to restore them by.
            ask_for_repair(self._topics, names)
        if hanging:
            log.warning("A transaction is still open on %s. Ending it, if it is a shard's.", hanging[0][0])
            abort_on(self._topics, ids, hanging)
        return bool(hanging)

    def restore(
        self, partition: str, generation: Generation, topic: Topic, shards: Sequence[Shard], format: Format
    ) -> None:
        ids, progress = self._ids(partition, generation), self.progress(partition, generation, settled=True)
        if self._topics.describe([topic.name])().get(topic.name) != topic:
            return  # Its rows are gone, which halts the connector.
        committed = {ids[index]: done.events.total() for index, done in progress.items()}
        recovery = ShardRecovery(self._topics, format, generation, topic)
        recovery.restore(dict(zip(ids, shards, strict=True)), committed)

    def is_held_up(self) -> bool:
        return bool(self._topics.unsettled(places_of(self._topics.describe([self._name])().values())))

    def fence_all(self) -> None:
        topics = self._topics
        ids = known_shards(topics)
        self._fence(ids)
        if ids and (hanging := self._unsettled(topics.names())):
            abort_on(topics, ids, hanging)

    def _ids(self, partition: str, generation: Generation) -> list[str]:
        name = self._topics.clients.name
        return [transactional_id(name, partition, index) for index in range(generation.producers)]

    def _fence(self, ids: Sequence[str]) -> None:
        with threads.current().executor(PRODUCER_THREADS, "fencer") as pool:
            list(pool.map(lambda id: Transactions(self._topics, id).discard(), ids))

    def _unsettled(self, names: Sequence[str]) -> list[Place]:
        """Where a transaction stays open, among these topics and those that all shards write to."""
        topics = self._topics
        found = topics.describe(sorted({*names, self._name, topics.own(dead_letters.TOPIC)}))()
        return topics.unsettled(places_of(found.values()), _OTHERS_SECONDS)
