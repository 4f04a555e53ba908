"""The Kafka sink. It encodes a step on the pipeline's thread, while its sender thread sends the previous step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from ....store import threads
from ....store.errors import Halt
from ...state.checkpoint import Checkpoint, Topic
from ...telemetry.metrics import Metrics
from ...workers.pool import Workers
from ..encoding import Encoder
from ..sharded import ShardedSink
from ..sink import Step
from ..topic_store import StoredColumns, TopicStore
from .lost_topics import LostTopics
from .producer import Renew
from .publisher import EncodedStep, Publisher
from .shard_producers import KafkaShards
from .topics import Topics

_TICK_SECONDS = 0.2


class KafkaSink(ShardedSink, TopicStore):
    """Creating one fences every earlier sink of this connector. After any failure, close it and make a new one."""

    def __init__(self, topics: Topics, metrics: Metrics, workers: Workers | None = None) -> None:
        own = topics.prepare()
        topics.learn_limits([name for name in topics.names() if not topics.knows_limit(name)])
        self._topics = topics
        self.encoder = Encoder(topics.clients.settings, metrics, topics.limit, workers=workers)
        self.shards = KafkaShards(topics, metrics, workers) if workers else None
        self.lost_topics = LostTopics(topics)
        self._publisher = Publisher(topics, own, metrics, self.lost_topics)
        self._failure: BaseException | None = None
        self._written = False  # Whether a step was written since the last flush.
        self._lock = threading.RLock()  # A shutdown closes the sink from another thread.
        self._is_closed = False
        # While no step comes, the sender ticks the publisher, which commits the open transaction before it expires.
        tick = partial(self._attempt, self._publisher.tick)
        self._sender = threads.current().job_thread("sender", tick, _TICK_SECONDS)

    @property
    def committed(self) -> Checkpoint | None:
        return self._publisher.committed

    def load(self) -> Checkpoint | None:
        return self._publisher.committed or self._publisher.load()

    def write(self, step: Step) -> None:
        records = [encoded for record in step.records for encoded in self.encoder.records(record)]
        with self._lock:
            self._wait()
            self._written = True
            self._send(
                partial(self._publisher.add, EncodedStep(records, step.checkpoint, step.whole, step.commits))
            )

    def flush(self) -> None:
        with self._lock:
            self._wait()
            if self._written:
                self._written = False
                self._send(self._publisher.finish)
                self._wait()

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                with suppress(Exception):  # The next sink finds out what was committed.
                    self.flush()
                self._sender.close()
                self._is_closed = True
                self._publisher.close()
                self._failure = Renew("The sink is closed.")

    def forget_limit(self, topic: str) -> None:
        if self._topics.describe([topic])():  # That of a source that has halted may have been deleted.
            self._topics.learn_limits([topic])

    def open_topics(self, names: Sequence[str], *, keyless: bool = False) -> list[tuple[Topic, bool]]:
        topics = self._topics.open_topics(names, keyless=keyless)
        # Asking about a new topic would wait until the broker has made its partitions.
        old = [topic for topic in topics if topic.name not in self._topics.just_created]
        places = [(topic.name, at) for topic in old for at in range(topic.partitions)]
        ends = self._topics.offsets(places) if places else {}
        used = {name for (name, _), end in ends.items() if end}
        # A crash can leave only aborted records. Taking those for rows would replace a table's changes by a snapshot.
        return [(topic, topic.name in used and not self.is_empty(topic)) for topic in topics]

    def open_log(self, name: str) -> Topic:
        return self._topics.open_log(name)

    def adopt(self, topic: Topic, *, keyless: bool = False) -> Topic:
        return self._topics.adopt(topic, keyless=keyless)

    def halt_of(self, source: str) -> Halt | None:
        return self.lost_topics.halts.get(source)

    def require_kept(self, topic: Topic) -> None:
        self._topics.require_kept(topic)

    def is_empty(self, topic: Topic) -> bool:
        return not self._topics.holds_records(topic.name)

    def read_back(self, topic: str) -> Iterator[StoredColumns]:
        return self._topics.replay(topic)

    def _wait(self) -> None:
        self._sender.wait()
        if self._failure:
            raise self._failure

    def _send(self, job: Callable[[], None]) -> None:
        self._sender.put(partial(self._attempt, job))

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            if self._failure is None:
                job()
        except BaseException as error:  # The pipeline's next call raises it.
            self._failure = error
