"""Commits whose markers reach only some partitions. A lax broker lets a test leave chosen records open for good."""

import time
from contextlib import closing, contextmanager

import lance
import pyarrow as pa
import pytest
from confluent_kafka import Producer

from omnifeed.connector.formats.partitioner import murmur2
from omnifeed.connector.sharding import coordinator as shards
from omnifeed.connector.sinks.kafka import hanging_transactions
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.errors import KafkaUnreachable
from omnifeed.connector.sinks.kafka.shard_producers import transactional_id
from tests.connector.pipeline.test_shards import SHARDED, Process, assert_whole, halfway, stored
from tests.faults.kafka_proxy import END_TRANSACTION, PRODUCE, KafkaProxy
from tests.support.cli import Connector
from tests.support.kafka import _QUIET, Cluster
from tests.support.topics import Published

pytestmark = pytest.mark.systems


@pytest.fixture(scope="module")
def proxy():
    lax = {"transaction.partition.verification.enable": "false"}
    with Cluster(properties=lax) as cluster, KafkaProxy(cluster.brokers) as proxy:
        proxy.direct = cluster.brokers
        yield proxy


@pytest.fixture
def connector(tmp_path, proxy, name, monkeypatch):
    monkeypatch.setattr(shards, "_LAST_ROWS", 3)
    monkeypatch.setattr("omnifeed.connector.sinks.kafka.shard_producers._OTHERS_SECONDS", 0.3)
    monkeypatch.setattr("omnifeed.connector.ops.requests._OPEN_SECONDS", 0.3)
    return Connector(tmp_path / "t.lance", proxy.direct, name, {"source.key": ["id"]})


@contextmanager
def withholding(suffix, partition):
    """Yields the records that transactional producers meant for this partition, and were kept from sending."""
    withheld, make = [], Clients.producer

    class Leaky:
        def __init__(self, producer):
            self._producer = producer

        def __getattr__(self, name):
            return getattr(self._producer, name)

        def produce(self, topic, value, key, at, **more):
            by_key = (murmur2(pa.array([key]))[0] & 0x7FFFFFFF) % 2
            if topic.endswith(suffix) and (by_key if at < 0 else at) == partition:
                withheld.append((topic, value, key, partition, time.time_ns() // 1_000_000))
            else:
                self._producer.produce(topic, value, key, at, **more)

    def producer(clients, defaults, fixed):
        made = make(clients, defaults, fixed)
        return Leaky(made) if "transactional.id" in fixed else made

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Clients, "producer", producer)
        yield withheld
    assert withheld


def in_a_transaction(brokers, id, records):
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": id, "linger.ms": 200, **_QUIET})
    producer.init_transactions(60)
    producer.begin_transaction()
    send(producer, records)
    return producer


def send(producer, records):
    for topic, value, key, partition, timestamp in records:
        producer.produce(topic, value, key, partition, timestamp=timestamp)
    time.sleep(0.3)  # A flush would send them in several requests.
    assert producer.flush(60) == 0


def leave_open(proxy, id, records):
    """An old request to abort overtakes the records, so they land outside any transaction and no marker follows."""
    aborts, (topic, _, _, partition, _) = [], records[0]
    producer = in_a_transaction(proxy.brokers, id, [(topic, None, b"aborted", partition, 1)])
    proxy.trap(lambda request: request.api == END_TRANSACTION, lambda it: (aborts.append(it), it.forward()))
    producer.abort_transaction(60)

    def overtake(request):
        aborts[0].deliver_late()
        time.sleep(0.5)  # For the marker to be written.
        request.forward()

    proxy.trap(lambda request: request.api == PRODUCE, overtake)
    producer.begin_transaction()
    send(producer, records)


def broken_shard(connector, proxy, suffix, partition, *, aborted=False):
    """A shard's second commit misses a partition, and the connector dies. Returns the table's rows."""
    connector.settings |= SHARDED
    rows, process = stored(connector.source), halfway(connector)
    process.until_a_job_waits()
    id = transactional_id(connector.name, process.jobs[0][0].id.partition, process.jobs[0][0].id.index)
    with withholding(suffix, partition) as records:
        process.work(one_batch=True)
    process.crash()
    if aborted:
        in_a_transaction(proxy.direct, id, records).abort_transaction(60)
    else:
        leave_open(proxy, id, records)
    return rows


@pytest.mark.parametrize(
    ("suffix", "partition", "aborted"), [(".table.t", 1, False), (".shards", 0, False), (".table.t", 0, True)]
)
def test_each_row_comes_once_when_a_shards_commit_misses_a_partition(
    connector, proxy, suffix, partition, aborted
):
    """If `aborted`, the shard's next transaction has taken the records with it, and nothing is left open."""
    rows = broken_shard(connector, proxy, suffix, partition, aborted=aborted)
    assert "verify and repair t by itself" in connector.once().messages
    assert_whole(connector, rows)


def test_rows_that_a_shard_of_a_finished_snapshot_has_left_open_come_once(connector, proxy):
    connector.settings |= SHARDED
    rows, process = stored(connector.source), Process(connector)
    process.until_a_job_waits()
    shard = process.jobs[0][0].id
    with withholding(".table.t", 1) as records:
        process.work()
    process.finish()
    leave_open(proxy, transactional_id(connector.name, shard.partition, shard.index), records)
    connector.once()
    assert_whole(connector, rows)


def test_verify_repair_ends_what_a_dead_connector_left_open(connector, proxy):
    rows = broken_shard(connector, proxy, ".shards", 0)
    connector("verify", "--repair")
    assert_whole(connector, rows)


def test_reset_ends_what_a_dead_connector_left_open(connector, proxy):
    rows = broken_shard(connector, proxy, ".shards", 0)
    connector("reset", "--to", "snapshot", "--yes")
    assert Published(connector).replay("table.t") == {row["id"]: row for row in rows}


@pytest.mark.parametrize("suffix", [".table.t", ".checkpoint"])
def test_a_commit_that_misses_a_partition_is_finished_and_verified_despite_crashes(
    connector, proxy, suffix, monkeypatch
):
    rows = stored(connector.source, range(20))
    connector.once()
    lance.dataset(connector.source).update({"n": "n + 100"})
    with withholding(suffix, 0) as records, closing((process := Process(connector)).sink):
        process.sink._publisher._expected_end = None  # It would notice a checkpoint that is withheld.
        process.finish()
    leave_open(proxy, f"{connector.name}.omnifeed", records)

    def crash(*_):
        raise KafkaUnreachable("Down.")

    for step in ("send_again", "ask_for_repair"):
        with monkeypatch.context() as patched, pytest.raises(KafkaUnreachable, match="Down"):
            patched.setattr(hanging_transactions, step, crash)
            Process(connector)
    Process(connector).crash()  # It has asked for the repair, and not begun it.
    assert [event["op"] for event in Published(connector).check().events()] == [
        *["r"] * len(rows),
        *["u"] * len(rows),
    ]
    damage = Producer({"bootstrap.servers": proxy.direct})
    damage.produce(
        f"{connector.name}.table.t", None, b'{"id":%d}' % rows[0]["id"], partition_of(rows[0]["id"])
    )
    assert damage.flush(60) == 0
    connector.once()
    connector("verify")


def partition_of(id):
    return int(murmur2(pa.array([b'{"id":%d}' % id]))[0] & 0x7FFFFFFF) % 2
