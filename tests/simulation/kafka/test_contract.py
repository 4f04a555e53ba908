"""What the connector relies on. Each test runs on the model and on a real broker, so that they are known to agree."""

import random
import time
from contextlib import closing

import pytest
from confluent_kafka import (
    TIMESTAMP_CREATE_TIME,
    TIMESTAMP_LOG_APPEND_TIME,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from tests.simulation.kafka import Model, connected
from tests.simulation.kafka.partitioners import HASHES
from tests.simulation.kafka.topics import DEFAULTS
from tests.support import kafka as clients
from tests.support.processes import wait_until

WAIT = 60


class Broker:
    """Topics and clients that belong to one test."""

    def __init__(self, brokers, name, sleep):
        self.brokers, self.name, self.sleep = brokers, name, sleep
        self.admin = clients.admin(brokers)

    def create(self, suffix="t", partitions=1, **options):
        topic = f"{self.name}.{suffix}"
        self.admin.create_topics([NewTopic(topic, partitions, **options)])[topic].result()
        self.wait_for(topic, partitions)
        return topic

    def wait_for(self, topic, partitions):
        def has_leader():
            self.admin.list_topics(topic, WAIT)  # Or the client would go by the partitions that it knows.
            return error_of(lambda: self.end(topic, partitions - 1)) is None

        wait_until(has_leader, "a leader", step=0.01)

    def describe(self, topic):
        return self.admin.describe_topics(TopicCollection([topic]))[topic].result()

    def config(self, kind, name):
        (future,) = self.admin.describe_configs([ConfigResource(kind, name)]).values()
        return {key: entry.value for key, entry in future.result().items()}

    def end(self, topic, partition=0, isolation=IsolationLevel.READ_UNCOMMITTED):
        query = {TopicPartition(topic, partition): OffsetSpec.latest()}
        (future,) = self.admin.list_offsets(query, isolation_level=isolation).values()
        return future.result().offset

    def last_stable(self, topic):
        return self.end(topic, isolation=IsolationLevel.READ_COMMITTED)

    def settled(self, topic):
        """The end, once the markers are there. They follow the reply to a commit."""
        wait_until(lambda: self.last_stable(topic) == self.end(topic), "the markers", step=0.01)
        return self.end(topic)

    def producer(self, config=None):
        return clients.producer(self.brokers, {"linger.ms": 0, "retry.backoff.ms": 10, **(config or {})})

    def transactional(self, id="a", config=None):
        producer = self.producer({"transactional.id": f"{self.name}.{id}", **(config or {})})
        producer.list_topics(
            f"{self.name}.t", WAIT
        )  # Spares the half second until it looks for a broker again.
        producer.init_transactions(WAIT)
        return producer

    def consumer(self, topic, start=0, isolation="read_committed"):
        consumer = clients.consumer(self.brokers, {"isolation.level": isolation})
        consumer.assign([TopicPartition(topic, 0, start)])
        return closing(consumer)

    def read(self, topic, **options):
        with self.consumer(topic, **options) as consumer:
            return to_end(consumer)


@pytest.fixture(params=["model", pytest.param("real", marks=pytest.mark.servers)])
def broker(request, name):
    if request.param == "real":
        brokers = request.getfixturevalue("kafka").brokers
        yield Broker(brokers, name, time.sleep)
        clients.delete_topics(brokers, name)
    else:
        with connected(Model()) as model:
            yield Broker(model.brokers, name, model.clock.advance)


def error_of(call):
    try:
        call()
    except KafkaException as error:
        return error.args[0]
    return None


def code_of(call):
    error = error_of(call)
    return error and error.code()


def to_end(consumer):
    """{offset: value}, and the offset at which the partition is said to end."""
    values = {}
    while not (message := consumer.poll(WAIT)).error():
        values[message.offset()] = message.value()
    assert message.error().code() == KafkaError._PARTITION_EOF
    return values, message.offset()


def send(producer, topic, *values):
    for value in values:
        producer.produce(topic, value, b"key")
    assert producer.flush(WAIT) == 0


def begin(producer, topic, *values):
    producer.begin_transaction()
    send(producer, topic, *values)
    return producer


def test_a_topic_has_its_partitions_its_settings_and_the_brokers_defaults(broker):
    topic = broker.create(partitions=3, config={"cleanup.policy": "compact"})
    assert len(broker.describe(topic).partitions) == 3
    assert list(broker.admin.list_topics(timeout=WAIT).topics[topic].partitions) == [0, 1, 2]
    assert broker.config("topic", topic).items() >= (DEFAULTS | {"cleanup.policy": "compact"}).items()
    node = broker.admin.describe_cluster().result().nodes[0]
    assert broker.config("broker", str(node.id))["message.max.bytes"] == DEFAULTS["max.message.bytes"]


def test_a_topic_keeps_its_id_as_it_changes_and_gets_another_when_made_again(broker):
    topic = broker.create()
    id = str(broker.describe(topic).topic_id)
    send(broker.producer(), topic, b"gone")
    entry = ConfigEntry("retention.ms", "-1", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    broker.admin.incremental_alter_configs([resource])[resource].result()
    broker.admin.create_partitions([NewPartitions(topic, 2)])[topic].result()
    broker.wait_for(topic, 2)
    assert broker.config("topic", topic)["retention.ms"] == "-1"
    assert str(broker.describe(topic).topic_id) == id
    broker.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: error_of(lambda: broker.describe(topic)), "the deletion")
    broker.create()
    assert str(broker.describe(topic).topic_id) != id
    assert broker.end(topic) == 0


def test_which_topics_cannot_be_created(broker):
    broker.create("a.b")
    assert code_of(lambda: broker.create("a.b")) == KafkaError.TOPIC_ALREADY_EXISTS
    for suffix in ("a_b", "Größe", "x" * 249):
        assert code_of(lambda suffix=suffix: broker.create(suffix)) == KafkaError.TOPIC_EXCEPTION
    assert code_of(lambda: broker.create(replication_factor=9)) == KafkaError.INVALID_REPLICATION_FACTOR


def test_a_dry_run_creates_nothing_and_a_missing_topic_is_an_error(broker):
    topic = f"{broker.name}.t"
    broker.admin.create_topics([NewTopic(topic, 1)], validate_only=True)[topic].result()
    assert code_of(lambda: broker.describe(topic)) == KafkaError.UNKNOWN_TOPIC_OR_PART
    assert code_of(lambda: broker.config("topic", topic)) == KafkaError.UNKNOWN_TOPIC_OR_PART
    assert (
        broker.admin.list_topics(topic, WAIT).topics[topic].error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
    )


def test_records_for_a_missing_topic_wait_until_they_are_purged(broker):
    errors = []
    producer = broker.producer({"on_delivery": lambda error, _: errors.append(error.code())})
    producer.produce(f"{broker.name}.missing", b"value", b"key")
    assert producer.flush(0.05) == 1
    producer.purge()
    assert (producer.flush(WAIT), errors) == (0, [KafkaError._PURGE_QUEUE])


@pytest.mark.parametrize("partitioner", HASHES)
def test_a_key_decides_the_partition(broker, partitioner):
    topic, producer = broker.create(partitions=7), broker.producer({"partitioner": partitioner})
    keys = [random.Random(size).randbytes(size) for size in range(1, 60)]
    for key in keys:
        producer.produce(topic, b"", key)
    assert producer.flush(WAIT) == 0
    found = {record.key: record.partition for record in clients.read_topic(broker.brokers, topic)}
    assert found == {key: HASHES[partitioner](key) % 7 for key in keys}


def test_a_record_comes_back_as_it_was_sent(broker):
    topic, producer, reports = broker.create(partitions=2), broker.producer(), []
    earlier = int(time.time() * 1000) - 60_000
    producer.produce(topic, "é", "k", 1, headers=[("h", b"1")], timestamp=earlier)
    producer.produce(topic, None, b"k", 1, on_delivery=lambda error, m: reports.append((error, m.offset())))
    producer.produce(topic, b"", None, 1)
    assert (producer.flush(WAIT), reports) == (0, [(None, 1)])
    records = clients.read_topic(broker.brokers, topic)
    assert [(r.partition, r.offset, r.key, r.value, r.headers) for r in records] == [
        (1, 0, b"k", "é".encode(), {"h": b"1"}),
        (1, 1, b"k", None, {}),
        (1, 2, None, b"", {}),
    ]
    assert records[0].timestamp_ms == earlier < records[1].timestamp_ms


@pytest.mark.parametrize(
    ("setting", "kind"), [("CreateTime", TIMESTAMP_CREATE_TIME), ("LogAppendTime", TIMESTAMP_LOG_APPEND_TIME)]
)
def test_records_can_be_found_by_their_time(broker, setting, kind):
    topic, producer = broker.create(config={"message.timestamp.type": setting}), broker.producer()
    send(producer, topic, b"early")
    broker.sleep(0.01)
    send(producer, topic, b"late")
    with broker.consumer(topic) as consumer:
        (first_kind, early), (_, late) = (consumer.poll(WAIT).timestamp() for _ in range(2))
        times = early, early + 1, late + 1
        found = [consumer.offsets_for_times([TopicPartition(topic, 0, ms)], WAIT)[0].offset for ms in times]
    assert (first_kind, found) == (kind, [0, 1, -1])


def test_the_clients_limits_refuse_a_record_at_once(broker):
    config = {"message.max.bytes": 2000, "queue.buffering.max.messages": 2, "linger.ms": 10_000}
    topic, producer = broker.create(), broker.producer(config)
    assert code_of(lambda: producer.produce(topic, bytes(2001))) == KafkaError.MSG_SIZE_TOO_LARGE
    producer.produce(topic, b"a")
    producer.produce(topic, b"b")
    with pytest.raises(BufferError):
        producer.produce(topic, b"c")
    assert producer.flush(WAIT) == 0
    send(producer, topic, b"c")
    assert broker.read(topic) == ({0: b"a", 1: b"b", 2: b"c"}, 3)


@pytest.mark.parametrize(
    ("config", "key", "code"),
    [
        ({"max.message.bytes": "2000"}, b"key", KafkaError.MSG_SIZE_TOO_LARGE),
        ({"cleanup.policy": "compact"}, None, KafkaError.INVALID_RECORD),
    ],
)
def test_a_topics_refusal_comes_later_and_spoils_the_transaction(broker, config, key, code):
    topic, errors = broker.create(config=config), []
    reports = {
        "delivery.report.only.error": True,
        "on_delivery": lambda error, _: errors.append(error.code()),
    }
    producer = begin(broker.transactional(config=reports), topic, b"small")
    producer.produce(topic, bytes(2001), key)
    assert (producer.flush(WAIT), errors) == (0, [code])
    assert code_of(lambda: producer.produce(topic, b"", b"key")) == KafkaError._STATE
    assert error_of(lambda: producer.commit_transaction(WAIT)).txn_requires_abort()
    producer.abort_transaction(WAIT)
    broker.settled(topic)
    assert broker.read(topic)[0] == {}


def test_a_topics_limit_applies_to_a_whole_batch(broker):
    topic = broker.create(config={"max.message.bytes": "2000"})
    for batch_size, expected in ((1_000_000, KafkaError.MSG_SIZE_TOO_LARGE), (1900, None)):
        producer, errors = broker.producer({"batch.size": batch_size, "linger.ms": 10_000}), []
        producer.list_topics(topic, WAIT)
        for _ in range(4):
            producer.produce(topic, bytes(800), on_delivery=lambda e, _, to=errors: to.append(e and e.code()))
        assert (producer.flush(WAIT), errors) == (0, [expected] * 4)


def test_markers_take_an_offset_and_aborted_records_show_only_when_asked_for(broker):
    topic, producer = broker.create(), broker.transactional()
    begin(producer, topic, b"a", b"b").commit_transaction(WAIT)
    begin(producer, topic, b"aborted").abort_transaction(WAIT)
    begin(producer, topic).commit_transaction(WAIT)
    begin(producer, topic, b"c").commit_transaction(WAIT)
    assert broker.settled(topic) == 7
    assert broker.read(topic) == ({0: b"a", 1: b"b", 5: b"c"}, 7)
    assert broker.read(topic, start=1, isolation="read_uncommitted") == ({1: b"b", 3: b"aborted", 5: b"c"}, 7)


def test_an_open_transaction_hides_all_that_follows_it(broker):
    topic, plain = broker.create(), broker.producer()
    send(plain, topic, b"before")
    slow = begin(broker.transactional(), topic, b"open")
    send(plain, topic, b"after")
    assert (broker.last_stable(topic), broker.end(topic)) == (1, 3)
    assert broker.read(topic, isolation="read_uncommitted") == ({0: b"before", 1: b"open", 2: b"after"}, 3)
    with broker.consumer(topic) as consumer:
        assert to_end(consumer) == ({0: b"before"}, 1)
        assert consumer.consume(10, 0.03) == []
        slow.commit_transaction(WAIT)
        assert to_end(consumer) == ({1: b"open", 2: b"after"}, 4)


def test_a_transaction_spans_topics(broker):
    topics, producer = [broker.create("t"), broker.create("u")], broker.transactional()
    for value, end in ((b"no", producer.abort_transaction), (b"yes", producer.commit_transaction)):
        send(begin(producer, topics[0], value), topics[1], value)
        end(WAIT)
    for topic in topics:
        assert (broker.settled(topic), broker.read(topic)) == (4, ({2: b"yes"}, 4))


def test_calls_out_of_order_are_refused(broker):
    topic, producer = broker.create(), broker.transactional()
    assert code_of(lambda: producer.produce(topic, b"outside")) == KafkaError._STATE
    assert code_of(lambda: producer.commit_transaction(WAIT)) == KafkaError._STATE
    producer.begin_transaction()
    assert code_of(producer.begin_transaction) == KafkaError._STATE


def test_a_new_producer_aborts_and_fences_the_one_with_its_id_and_no_other(broker):
    topic = broker.create()
    old, other = (
        begin(broker.transactional(), topic, b"old"),
        begin(broker.transactional("b"), topic, b"other"),
    )
    new = broker.transactional()
    assert broker.last_stable(topic) == 1
    error = error_of(lambda: old.commit_transaction(WAIT))
    assert (error.code(), error.fatal()) == (KafkaError._FENCED, True)
    assert code_of(old.begin_transaction) == KafkaError._FENCED
    other.commit_transaction(WAIT)
    begin(new, topic, b"new").commit_transaction(WAIT)
    broker.settled(topic)
    assert list(broker.read(topic)[0].values()) == [b"other", b"new"]


@pytest.mark.parametrize("was_open", [False, True])
def test_a_fenced_producer_writes_nothing_more(broker, was_open):
    topic, old = broker.create(), broker.transactional()
    begin(old, topic, *[b"first"] * was_open)
    broker.transactional()
    end = broker.end(topic)
    old.produce(topic, b"late", b"key")
    assert code_of(lambda: old.flush(WAIT) or old.poll(WAIT)) == KafkaError._FENCED
    assert code_of(lambda: old.produce(topic, b"later", b"key")) == KafkaError._FATAL
    assert code_of(old.begin_transaction) == KafkaError._FENCED
    assert (broker.end(topic), broker.read(topic)[0]) == (end, {})


def test_an_expired_transaction_is_aborted_and_looks_fenced(broker):
    topic = broker.create()
    producer = begin(broker.transactional(config={"transaction.timeout.ms": 1000}), topic, b"slow")
    broker.sleep(1.01)
    assert (broker.settled(topic), broker.read(topic)) == (2, ({}, 2))
    assert code_of(lambda: producer.commit_transaction(WAIT)) == KafkaError._FENCED


def test_a_consumer_beyond_the_end_starts_over(broker):
    topic = broker.create()
    send(broker.producer(), topic, b"a")
    assert broker.read(topic, start=5) == ({0: b"a"}, 1)
