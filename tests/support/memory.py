"""A connector whose topics are lists, for sweeps that would take minutes on a broker.

It commits every step on its own, so `run(steps=n)` leaves what a crash after that step would.
"""

from itertools import islice

from omnifeed.connector.formats.events import Events
from omnifeed.connector.formats.refusals import Limit
from omnifeed.connector.pipeline.options import Options
from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.runtime.runner import take_steps
from omnifeed.connector.runtime.session import validate
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.encoding import Encoder, EncodingSink
from omnifeed.connector.sinks.sink import DiscardingSink, EventBatch
from omnifeed.connector.sinks.topic_store import StoredRecord, TopicStore
from omnifeed.connector.state.checkpoint import Topic
from omnifeed.connector.state.codec import decode_checkpoint, encode_checkpoint
from omnifeed.connector.state.commands import Commands
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.feed import Op
from tests.support.cli import flags
from tests.support.kafka import Record
from tests.support.topics import OWN, Published


def catch_up(pipeline, stopped=bool):
    """One poll and its steps, without a runner's retries. False if there was nothing to do."""
    return sum(take_steps(pipeline, stopped, pipeline.poll)) > 0


class Operator(Commands):
    """A test commands a pipeline by setting `pauses` and `asked`."""

    pauses = Pauses()

    def __init__(self, asked=()):
        self.asked = asked

    def requests(self):
        return self.asked


class InMemory(EncodingSink, TopicStore):
    """Only for the `debezium` format. `settings` maps dotted keys to values."""

    def __init__(self, source, settings=None):
        self.settings = {"source.uri": str(source), "name": "crm", **(settings or {})}
        self.topics, self._checkpoint = {}, None
        self.max_bytes = None  # Of a record on any topic.

    def copy(self):
        twin = InMemory(None, self.settings)
        twin.topics = {topic: list(records) for topic, records in self.topics.items()}
        twin._checkpoint, twin.max_bytes = self._checkpoint, self.max_bytes
        return twin

    def steps(self, settings=None, requests=(), watcher=None, **options):
        """A new process's steps up to the head. Each is committed before it is yielded."""
        chosen = load_settings(None, flags(self.settings | (settings or {}))[1::2], variables=False)
        source, checkpoint = chosen.open_source(), self._checkpoint and decode_checkpoint(self._checkpoint)
        validate(chosen, source, checkpoint)
        limit = self.max_bytes and Limit(self.max_bytes, "the test")
        metrics = Metrics("crm")
        self.encoder, self._new_steps = Encoder(chosen, metrics, lambda _: limit), []
        self.committed, self.operator = checkpoint, Operator(requests)
        self.pipeline = pipeline = Pipeline(
            chosen,
            source,
            checkpoint,
            self._sink(),
            metrics,
            Options(**options),
            watcher,
            self.operator,
        )
        while pipeline.poll():
            more = True
            while more:
                yield from self._taken()
                more = pipeline.step()
            yield from self._taken()

    def _sink(self):
        return self

    def load(self):
        return self.committed

    def _taken(self):
        while self._new_steps:
            yield self._new_steps.pop(0)

    def run(self, settings=None, *, steps=None):
        """Returns how many steps it took."""
        return sum(1 for _ in islice(self.steps(settings), steps))

    @property
    def published(self):
        published = Published.__new__(Published)
        published.topics = {topic.removeprefix("crm."): records for topic, records in self.topics.items()}
        published.data = {topic: records for topic, records in published.topics.items() if topic not in OWN}
        return published

    def is_empty(self, topic: Topic):
        return not self.topics.get(topic.name)

    def read_back(self, topic):
        yield [
            StoredRecord(record.key, record.value, None, record.partition)
            for record in self.topics.get(topic, ())
        ]

    def write(self, step):
        before = self._checkpoint
        for record in [encoded for each in step.records for encoded in self.encoder.records(each)]:
            if not isinstance(record, Events):
                self._append(record.topic, record.key, record.value)
                continue
            partitions = [0] * len(record) if record.partitions is None else record.partitions.tolist()
            for op, key, value, at in zip(record.ops, record.keys, record.values, partitions, strict=True):
                self._append(record.topic, key.as_py(), value.as_py(), at)
                if op == Op.DELETE and not record.keyless:
                    self._append(record.topic, key.as_py(), None, at)
        self._checkpoint = encode_checkpoint(step.checkpoint)
        self._append("crm.checkpoint", b"checkpoint", self._checkpoint)
        self.committed = step.checkpoint
        if step.records or self._checkpoint != before:
            self._new_steps.append(step)

    def _append(self, topic, key, value, partition=0):
        records = self.topics.setdefault(topic, [])
        records.append(Record(topic, partition, len(records), key, value, {}, 0))


class WriteOnly(EncodingSink):
    """Another sink, less its ability to be read back."""

    def __init__(self, sink):
        self._sink, self.encoder = sink, sink.encoder

    def load(self):
        return self._sink.load()

    def write(self, step):
        self._sink.write(step)


class Collecting(DiscardingSink, EncodingSink):
    """Hands each batch of encoded events to a function."""

    def __init__(self, settings, receive, workers=None):
        self.encoder = Encoder(settings, Metrics("t"), lambda _: None, workers=workers)
        self._receive = receive

    def write(self, step):
        for batch in step.records:
            for events in self.encoder.events(batch) if isinstance(batch, EventBatch) else ():
                self._receive(events)
        self.committed = step.checkpoint
