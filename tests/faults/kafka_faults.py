"""Faults of Kafka: its replies, its brokers and the connector's topics."""

import signal
import threading
import time

from confluent_kafka import KafkaException, Producer, TopicCollection
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from tests.faults.kafka_proxy import END_TRANSACTION, INIT_PRODUCER, LIST_OFFSETS, Request
from tests.faults.process_faults import IN_SNAPSHOT, LARGE, WRITES, inside, overtaken_by, signalling
from tests.faults.rig import PATIENCE, TRANSACTION_SECONDS
from tests.faults.sources import PERSON
from tests.support.kafka import _QUIET, read_topic
from tests.support.processes import wait_until
from tests.support.topics import OWN


def connections_cut(rig):
    def act(request):
        request.forward()
        rig.proxy.cut()

    return rig.strike(rig.nth(10), act)


def commit_reply_dropped(rig):
    return rig.strike(rig.nth(1, END_TRANSACTION), _deafen)


def commit_reply_delayed(rig):
    """For longer than the client waits."""
    rig.catch_up()

    def act(request):
        request.forward_and_hold_reply(lambda: time.sleep(TRANSACTION_SECONDS + 1))

    return rig.strike(rig.nth(1, END_TRANSACTION), act)


def commit_never_confirmed(rig):
    """Every reply is dropped until the connector gives the commit up, although it has succeeded."""
    rig.catch_up()
    trap = rig.proxy.trap(lambda request: request.api == END_TRANSACTION, _deafen, once=False)
    rig.source.write()
    rig.wait(trap.sprung.is_set, "it committed")
    fencings = rig.proxy.seen[INIT_PRODUCER]
    rig.wait(lambda: rig.proxy.seen[INIT_PRODUCER] > fencings, "it made a new producer")
    rig.proxy.disarm(trap)


def commit_request_twice(rig):
    """The client sends it again on a new connection, and the first arrives in a later transaction."""
    late = []

    def act(request):
        late.append(request)
        request.hang_up()

    if not rig.strike(rig.nth(1, END_TRANSACTION), act):
        return False
    rig.catch_up()
    return overtaken_by(rig, late[0])


def _deafen(request: Request):
    request.forward_and_hold_reply(request.hang_up)


def broker_killed(rig):
    """The only broker."""
    return _harm_node(rig, 1, rig.cluster.kill, rig.cluster.start)


def broker_paused(rig):
    def resume(node):
        time.sleep(TRANSACTION_SECONDS + 1)
        rig.cluster.resume(node)

    return _harm_node(rig, 1, rig.cluster.pause, resume)


def leader_lost(rig):
    """Of the checkpoint or a data partition. The connector must go on with the two other brokers."""
    rig.catch_up()
    return _lose(rig, _leader(rig, rig.topic(rig.random.choice(["checkpoint", PERSON]))))


def coordinator_lost(rig):
    """The transaction log has one partition, so its leader is the coordinator."""
    rig.catch_up()
    return _lose(rig, _leader(rig, "__transaction_state"))


def _lose(rig, node):
    def restart(node):
        rig.source.write()
        rig.catch_up()
        rig.cluster.start(node)
        wait_until(lambda: all(len(p.isrs) == 3 for p in _partitions(rig)), "every replica", PATIENCE, 0.2)

    return _harm_node(rig, node, rig.cluster.kill, restart)


def _partitions(rig, name=None):
    topics = rig.admin.list_topics(name, timeout=PATIENCE).topics.values()
    return [partition for topic in topics for partition in topic.partitions.values()]


def _leader(rig, topic):
    return _partitions(rig, topic)[0].leader


def _harm_node(rig, node, harm, mend):
    def act(request):
        request.forward()
        harm(node)

    if not rig.strike(rig.nth(12, *WRITES), act, cause=lambda: rig.source.write(LARGE)):
        return False
    rig.source.write()
    mend(node)
    rig.catch_up()


def topic_deleted(rig):
    _harm_topic(rig, lambda: _erase(rig, PERSON), "was deleted", "omnifeed reset --to snapshot")
    rig.reset()


def topic_deleted_and_filled_again(rig):
    """`omnifeed resnapshot` fills that topic alone. It is killed in the snapshot, and run again."""
    _harm_topic(rig, lambda: _erase(rig, PERSON), "was deleted", "omnifeed resnapshot")
    seq = rig.checkpoint()["seq"]
    command = rig.connector = rig.fork("resnapshot", "Person")
    kill = signalling(rig, signal.SIGKILL)
    assert rig.strike(inside(rig, IN_SNAPSHOT, 3), kill, over=lambda: command.process.poll() is not None)
    rig.kill()
    command = rig.fork("resnapshot", "Person")
    assert command.wait(PATIENCE) == 0, command.output()
    rig.catch_up()
    for topic, records in rig.read().items():
        if topic not in (*OWN, PERSON):
            events = [record.json() for record in records if record.value]
            assert all(e["op"] != "r" for e in events if e["source"]["seq"] > seq), f"{topic} was filled too"


def topic_made_again(rig):
    def harm():
        _erase(rig, PERSON)
        rig.admin.create_topics([NewTopic(rig.topic(PERSON), 2)])[rig.topic(PERSON)].result()
        _await_partitions(rig, PERSON, 2)

    _harm_topic(rig, harm, "made again", "omnifeed reset --to snapshot")
    assert not read_topic(rig.cluster.brokers, rig.topic(PERSON))
    rig.reset()


def partitions_added(rig):
    def harm():
        rig.admin.create_partitions([NewPartitions(rig.topic(PERSON), 5)])[rig.topic(PERSON)].result()
        _await_partitions(rig, PERSON, 5)

    _harm_topic(rig, harm, "5 partitions in place of 2")
    _erase(rig, PERSON)
    rig.reset()


def _harm_topic(rig, harm, *words):
    """Under a running connector or a stopped one. It must halt, and publish nothing more."""
    rig.at_rest()
    if rig.random.random() < 0.3:
        rig.kill()
    harm()
    before = read_topic(rig.cluster.brokers, rig.topic("transaction"))
    rig.source.write()
    rig.halts(*words)
    assert read_topic(rig.cluster.brokers, rig.topic("transaction")) == before


def _erase(rig, suffix):
    """The checker still judges what the topic held."""
    rig.erased[f"{suffix}~{len(rig.erased)}"] = read_topic(rig.cluster.brokers, rig.topic(suffix))
    _delete(rig, suffix)


def _delete(rig, suffix):
    rig.admin.delete_topics([rig.topic(suffix)])[rig.topic(suffix)].result()
    _await_partitions(rig, suffix, 0)


def _await_partitions(rig, suffix, count):
    def partitions():
        try:
            (topic,) = rig.admin.describe_topics(TopicCollection([rig.topic(suffix)])).values()
            return len(topic.result().partitions)
        except KafkaException:
            return 0

    wait_until(lambda: partitions() == count, f"{count} partitions")


def checkpoint_deleted(rig):
    def harm():
        rig.forget_checkpoint()
        _delete(rig, "checkpoint")

    _harm_topic(rig, harm, "There is no checkpoint", "omnifeed reset --to snapshot")
    rig.reset()


def checkpoint_garbage(rig):
    rig.catch_up()
    rig.kill()
    whole = read_topic(rig.cluster.brokers, rig.topic("checkpoint"))[-1].value
    garbage = rig.random.choice([b"\xff\x00", b"{}", b"[" * 5000, whole[1:], None])
    producer = Producer({"bootstrap.servers": rig.cluster.brokers, **_QUIET})
    producer.produce(rig.topic("checkpoint"), garbage, b"checkpoint")
    assert producer.flush(PATIENCE) == 0
    rig.halts("no checkpoint", "omnifeed reset --to snapshot")
    rig.reset()


def checkpoint_ends_in_an_abort(rig):
    """The aborted records are enough to fill the first stretches that the connector reads back."""
    rig.catch_up()
    rig.kill()
    stranger(rig, rig.random.choice([1, 7, 8, 50])).abort_transaction(PATIENCE)
    rig.source.write()
    rig.catch_up()


def checkpoint_behind_an_open_transaction(rig):
    """Consumers cannot see the last checkpoints. A successor must wait rather than take an older one."""
    rig.at_rest()
    before, other = rig.proxy.seen.copy(), stranger(rig, 1)
    rig.source.write(LARGE)

    def has_moved():  # Or it has renewed its producer, and is waiting already.
        since = rig.proxy.seen - before
        return since[END_TRANSACTION] > 1 or since[INIT_PRODUCER]

    rig.wait(has_moved, "it committed")
    rig.kill()
    fenced = threading.Event()

    def when(request):
        if request.api == INIT_PRODUCER:
            fenced.set()
        return fenced.is_set() and request.api == LIST_OFFSETS

    rig.strike(when, Request.forward, over=lambda: False)
    time.sleep(rig.random.uniform(0.2, 0.6))
    other.abort_transaction(PATIENCE)
    rig.catch_up()


def stranger(rig, records):
    """Another producer, with a transaction open on the checkpoint topic."""
    client = {"bootstrap.servers": rig.cluster.brokers, "retry.backoff.ms": 10, **_QUIET}
    producer = Producer(
        client | {"transactional.id": rig.topic("stranger"), "transaction.timeout.ms": 600_000}
    )
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    for _ in range(records):
        producer.produce(rig.topic("checkpoint"), b"never committed", b"checkpoint")
    assert producer.flush(PATIENCE) == 0
    return producer


def checkpoint_compacted(rig):
    """Until each key has only its last value, with an aborted record behind it. Needs an eager cleaner."""
    rig.catch_up()
    rig.kill()
    topic = rig.topic("checkpoint")
    configure(rig, topic, {"segment.ms": "100", "min.cleanable.dirty.ratio": "0"})

    def compacted():
        stranger(rig, 1).abort_transaction(PATIENCE)  # A segment is cleaned only when the next has begun.
        keys = [record.key for record in read_topic(rig.cluster.brokers, topic)]
        return len(keys) == len(set(keys))

    wait_until(compacted, "the cleaner", PATIENCE, 0.2)
    configure(rig, topic, {"segment.ms": "86400000"})
    rig.source.write()
    rig.catch_up()


def configure(rig, topic, config):
    entries = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in config.items()]
    (done,) = rig.admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=entries)]
    ).values()
    done.result()
