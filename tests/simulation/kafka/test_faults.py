"""What a test can do to the model that it cannot do to a broker on demand.

tests/faults shows the same lost markers and late commits on real clusters.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import NewTopic

from tests.simulation.clock import ManualClock
from tests.simulation.kafka import Crash, Fault, Kind, Model, Process, connected
from tests.simulation.kafka.faults import once
from tests.support.kafka import admin, producer, read_topic


def with_topic(model, partitions=1):
    new = NewTopic("t", partitions, config={"cleanup.policy": "compact"})
    admin(model.brokers).create_topics([new])["t"].result()
    return model


@pytest.fixture
def model():
    with connected(Model(clock=ManualClock())) as model:
        yield with_topic(model)


def start(model, id="a"):
    client = producer(model.brokers, {"transactional.id": id})
    client.init_transactions()
    return client


def begin(client, *values, key=b"key"):
    client.begin_transaction()
    for value in values:
        client.produce("t", value, key)
    client.flush()
    return client


def values(model):
    return [record.value for record in read_topic(model.brokers, "t", wait_open=False)]


def spoil(model, kind, fault):
    model.writes.hook = once(fault, lambda write: write.kind is kind)


def time_out(call):
    with pytest.raises(KafkaException) as raised:
        call()
    assert raised.value.args[0].retriable()


@pytest.mark.parametrize(("fault", "left"), [(Fault.LOSE, []), (Fault.LOSE_REPLY, [b"a"]), (Fault.DELAY, [])])
def test_a_commit_that_timed_out_is_settled_by_the_next_producer(model, fault, left):
    spoil(model, Kind.COMMIT, fault)
    time_out(begin(start(model), b"a").commit_transaction)
    begin(start(model), b"open")
    model.deliver_late()
    assert values(model) == left


def test_a_commit_can_be_repeated_and_its_late_twin_ends_the_next_transaction(model):
    client = begin(start(model), b"a")
    spoil(model, Kind.COMMIT, Fault.DELAY)
    time_out(client.commit_transaction)
    client.commit_transaction()
    begin(client, b"half")
    assert values(model) == [b"a"]
    model.deliver_late()
    assert values(model) == [b"a", b"half"]


def test_a_late_batch_is_refused_once_its_transaction_has_ended(model):
    spoil(model, Kind.APPEND, Fault.DELAY)
    client = begin(start(model), b"late")
    client.abort_transaction()
    model.deliver_late()
    begin(client, b"next").commit_transaction()
    assert values(model) == [b"next"]


def test_records_whose_marker_is_lost_share_the_fate_of_the_next_transaction(model):
    begin(start(model), b"hanging")
    spoil(model, Kind.MARKER, Fault.LOSE)
    client = start(model)
    model.clock.advance(3600)
    begin(start(model, "other"), b"hidden").commit_transaction()
    assert values(model) == []
    begin(client, b"next").commit_transaction()
    assert values(model) == [b"hanging", b"hidden", b"next"]


def test_a_crash_ends_every_client_of_its_process_and_no_other(model):
    with model.running(Process("doomed")):
        client, sibling = begin(start(model), b"a"), admin(model.brokers)
    survivor = begin(start(model, "other"), b"b")
    spoil(model, Kind.COMMIT, Fault.CRASH)
    for call in (client.commit_transaction, client.abort_transaction, sibling.list_topics):
        with pytest.raises(Crash):
            call()
    survivor.commit_transaction()
    assert values(model) == []
    model.clock.advance(61)
    assert values(model) == [b"b"]


def test_compaction_keeps_the_last_committed_record_of_each_key_at_its_offset(model):
    client = start(model)
    begin(client, b"old", b"new").commit_transaction()
    begin(client, b"aborted").abort_transaction()
    begin(client, b"deleted", None, key=b"gone").commit_transaction()
    begin(client, b"open")
    model.compact()
    assert values(model) == [b"new", None]
    model.compact(keep_tombstones=False)
    client.commit_transaction()
    assert [(r.offset, r.value) for r in read_topic(model.brokers, "t")] == [(1, b"new"), (8, b"open")]


def test_the_seed_fixes_ids_and_times():
    def run(seed):
        with connected(Model(seed, ManualClock())) as model:
            begin(start(with_topic(model)), b"a").commit_transaction()
            return str(model.topics["t"].id), read_topic(model.brokers, "t"), model.writes.attempted

    assert run(1) == run(1) != run(2)


def test_threads_may_share_the_model():
    def write(id):
        client = start(model, id)
        for number in range(50):
            begin(client, b"%d" % number, key=id).commit_transaction()
            begin(client, b"aborted", key=id).abort_transaction()

    with connected(Model()) as model, ThreadPoolExecutor(4) as threads:
        with_topic(model)
        list(threads.map(write, "abcd"))
        records = read_topic(model.brokers, "t")
    assert len({record.offset for record in records}) == 200
    for id in (b"a", b"b", b"c", b"d"):
        assert [int(record.value) for record in records if record.key == id] == list(range(50))
