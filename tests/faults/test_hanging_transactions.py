"""Transactions that Kafka has ended on only some of their partitions, as it can after a broker's crash."""

import time

import pyarrow as pa
import pytest
from confluent_kafka import Producer

from omnifeed.connector.settings.model import Settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.topics import Topics
from tests.faults.kafka_proxy import END_TRANSACTION, PRODUCE, KafkaProxy
from tests.support.cli import Connector
from tests.support.kafka import Cluster, read_topic
from tests.support.topics import Published
from tests.support.transactions import uncommitted_partitions
from tests.support.writer import GraphWriter

LEFT = b"left open"


def crash_in_a_transaction(cluster, name, topics):
    """It expires while the broker starts again and its partitions have no leader, so Kafka 4.3 marks none."""
    own = {"transactional.id": f"{name}.omnifeed", "transaction.timeout.ms": 2000, "log_level": 0}
    producer = Producer({"bootstrap.servers": cluster.brokers, **own})
    producer.init_transactions(60)
    producer.begin_transaction()
    for topic in topics:
        producer.produce(topic, None, LEFT)
    producer.flush(10)
    cluster.kill()
    del producer
    cluster.start()


def leave_open(proxy, name, topic, **record):
    """Has an old request to abort overtake a record, which a lax broker then takes outside any transaction."""
    producer = Producer({"bootstrap.servers": proxy.brokers, "transactional.id": f"{name}.omnifeed"})
    producer.init_transactions(60)
    aborts = []
    proxy.trap(lambda request: request.api == END_TRANSACTION, lambda it: (aborts.append(it), it.forward()))
    producer.begin_transaction()
    producer.produce(topic, None, b"aborted", 0)
    assert producer.flush(60) == 0
    producer.abort_transaction(60)

    def overtake(request):
        aborts[0].deliver_late()
        time.sleep(1)  # For the marker to be written.
        request.forward()

    proxy.trap(lambda request: request.api == PRODUCE, overtake)
    producer.begin_transaction()
    producer.produce(topic, None, LEFT, 0, **record)
    assert producer.flush(60) == 0


@pytest.mark.systems
def test_only_what_was_never_committed_is_aborted_before_the_connector_writes_again(tmp_path, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": {"n": pa.int32()}})
    lax = {"transaction.partition.verification.enable": "false"}
    with Cluster(properties=lax) as cluster, KafkaProxy(cluster.brokers) as proxy:
        connector = Connector(graph.path, cluster.brokers, name, {"kafka.partitions": 1})
        topics = Topics(
            Clients(Settings.model_validate({"name": name, "kafka": {"brokers": cluster.brokers}}))
        )
        data, checkpoints, markers = (
            f"{name}.{suffix}" for suffix in ("node.Doc", "checkpoint", "transaction")
        )
        ids = iter(range(100))

        def publish():
            graph.commit(append={"Doc": [{"id": f"d{next(ids)}"}]})
            return connector.once().messages

        publish()
        crash_in_a_transaction(cluster, name, [data, markers, checkpoints])
        publish()
        leave_open(proxy, name, data)
        assert f"still open on {data}" in publish()
        for topic in (data, markers, checkpoints):
            assert not {LEFT, b"aborted"} & {record.key for record in read_topic(cluster.brokers, topic)}
        assert len(Published(connector).check().replay("node.Doc")) == 3

        # As old as the last checkpoint, so it may be of the transaction that committed that.
        leave_open(proxy, name, data, timestamp=read_topic(cluster.brokers, checkpoints)[-1].timestamp_ms)
        assert "verify and repair Doc by itself" in publish()
        assert LEFT in {record.key for record in read_topic(cluster.brokers, data)}

        # The checkpoint is open, but a newer record elsewhere is committed.
        leave_open(proxy, name, checkpoints)
        plain = Producer({"bootstrap.servers": cluster.brokers})
        plain.produce(data, None, b"older, behind a newer marker", timestamp=1)
        assert plain.flush(60) == 0
        assert uncommitted_partitions(topics) == [(checkpoints, 0)]
        plain.produce(data, None, b"committed")
        assert plain.flush(60) == 0
        assert uncommitted_partitions(topics) == []
