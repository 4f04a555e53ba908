"""Changes made to a connector's process before it starts."""

import tempfile

from confluent_kafka import Producer

from omnifeed.connector.resync import comparer
from omnifeed.connector.runtime import service
from omnifeed.connector.sinks.kafka import clients, producer, topics
from omnifeed.connector.sinks.kafka.producer import Transactions
from omnifeed.connector.sinks.kafka.publisher import Publisher
from omnifeed.connector.turns import backoff
from omnifeed.connector.turns import fair_turns as turns
from omnifeed.feed.emit import ScanOptions


def checkpoint_after_the_commit():
    """At least once: a crash in between repeats events."""
    _move_checkpoint(before=False)


def checkpoint_before_the_commit():
    """At most once: a crash in between loses events."""
    _move_checkpoint(before=True)


def _move_checkpoint(before):
    send, commit, held = Transactions.send, Transactions.commit, []

    def hold(self, record):
        return held.append(record) if record.topic.endswith(".checkpoint") else send(self, record)

    def write(self):
        plain = Producer({"bootstrap.servers": self._clients.settings.kafka.brokers})
        while held:
            record = held.pop(0)
            plain.produce(record.topic, record.value, record.key)
        plain.flush()

    def commit_apart(self):
        if before:
            write(self)
        commit(self)
        if not before:
            write(self)

    Transactions.send, Transactions.commit = hold, commit_apart
    Publisher._check_topics = lambda *_: []


def full_scratch():
    """Every scratch file is /dev/full, and a sort spills at once."""
    tempfile.TemporaryFile = lambda **_: open("/dev/full", "r+b")  # noqa: SIM115
    comparer._MEMORY = 1


def small_batches():
    """A commit that fits one Kafka transaction takes several steps, as it does with the default settings."""
    ScanOptions.max_rows = 7


def turns_never_kept():
    """Another table may have its turn in the middle of any commit."""
    small_batches()
    turns._TURN_SECONDS, turns.FairTurns.is_kept = 0.0, lambda *_: False


def producer_never_renewed():
    """It ignores the signs that a request to commit was sent twice."""
    Transactions._must_renew = property(lambda _: False, lambda *_: None)


def impatient():
    """The minute of `--once` is three seconds, and the waits for a broker are short."""
    service.ONCE_PATIENCE_SECONDS, backoff._LONGEST_SECONDS = 3.0, 1.0
    clients.TIMEOUT, producer.TIMEOUT, topics.TIMEOUT = 1.0, 1.0, 2.0
