"""Faults of a sharded snapshot, whose workers are child processes or on Ray."""

import os
import signal
import threading

from tests.faults.folder_rig import FolderRig
from tests.faults.folders import LiveFolder
from tests.faults.kafka_proxy import END_TRANSACTION, INIT_PRODUCER
from tests.faults.process_faults import LARGE, WRITES, ask_for_a_resnapshot
from tests.faults.rig import TRANSACTION_SECONDS
from tests.support.processes import descendants


class _Tables(LiveFolder):
    sizes = (300, 240, 5)


class ShardRig(FolderRig):
    """With `ray`, the workers are on that cluster."""

    writers = _Tables

    def __init__(self, *arguments, ray=None, **more):
        super().__init__(*arguments, **more)
        self.ray = ray

    def __enter__(self):
        super().__enter__()
        self.settings |= {"workers": 2, "snapshot.shards": 3}
        # No transaction expires during a pause, so only the connector's own measures keep a late worker out.
        self.settings["kafka.client"]["transaction.timeout.ms"] = 120_000
        if self.ray:
            self.settings["ray.address"] = self.random.choice([self.ray.address, self.ray.client_address])
        return self

    def workers(self):
        return self.ray.processes() if self.ray else descendants(self.connector.process.pid)


def _in_a_shard(rig, when, act, workers=None):
    """Has a table published again, and calls `act` with a request of a shard's producer, and the worker's id.

    Returns what tells when that snapshot is over, or False if it was over first.
    """
    rig.catch_up()
    asked = []

    def ask():
        asked.append(ask_for_a_resnapshot(rig, [rig.random.choice(["t0", "t1"])]))

    def over():
        return rig.caught_up() and asked[0] in rig.checkpoint()["requests"]

    def sender(request):
        return request.sender((workers or rig.workers)())

    def chosen(request):
        return b".shard-" in request.frame and sender(request) and when(request)

    return rig.strike(chosen, lambda request: act(request, sender(request)), cause=ask, over=over) and over


def _killing(rig, kill):
    """The request may or may not have got out."""
    arrives = rig.random.random() < 0.5

    def act(request, worker):
        kill(worker)
        request.forward() if arrives else request.hang_up()

    return act


def _a_request(rig):
    return rig.nth(16, INIT_PRODUCER, *WRITES)


def worker_killed(rig):
    if not (
        over := _in_a_shard(rig, _a_request(rig), _killing(rig, lambda pid: os.kill(pid, signal.SIGKILL)))
    ):
        return False
    rig.source.write()
    rig.wait(over, "the snapshot ended")


def owner_killed_in_the_shards(rig):
    """Its successor has another number of shards."""
    kill = _killing(rig, lambda _: rig.connector.process.send_signal(signal.SIGKILL))
    if not (over := _in_a_shard(rig, _a_request(rig), kill)):
        return False
    rig.kill()
    rig.settings["snapshot.shards"] = rig.random.choice(
        [n for n in (2, 3, 5) if n != rig.settings["snapshot.shards"]]
    )
    rig.source.write()
    rig.wait(over, "the snapshot ended")


def broker_killed_in_the_shards(rig):
    """Three times in one snapshot, if that lasts. The broker restarts in the middle of a commit, or of an expiry."""
    rig.at_rest()
    rig.kill()
    before, kills, killed = rig.settings, 1, threading.Event()
    quick = before["kafka.client"] | {"transaction.timeout.ms": 2 * TRANSACTION_SECONDS * 1000}
    rig.settings = before | {"workers": 3, "snapshot.shards": 3, "kafka.client": quick}

    def crash(request, _=None):
        request.forward_and_hold_reply(lambda: (rig.cluster.kill(), killed.set()))

    def restart():
        rig.wait(killed.is_set, "the broker was killed")
        killed.clear()
        rig.cluster.start()

    def a_commit():
        return rig.nth(3, END_TRANSACTION)

    if over := _in_a_shard(rig, a_commit(), crash):
        restart()
        while kills < 3 and rig.strike(_of_a_shard(a_commit()), crash, cause=bool, over=over):
            restart()
            kills += 1
        rig.wait(over, "the snapshot ended")
    rig.kill()
    rig.settings = before
    return bool(over) and kills


def _of_a_shard(when):
    return lambda request: b".shard-" in request.frame and when(request)


def node_killed(rig):
    """The snapshot ends on the other node, which has fewer CPUs than there are workers."""
    ray = rig.ray
    kill = _killing(rig, lambda _: ray.kill_second())
    if not (over := _in_a_shard(rig, rig.nth(6, *WRITES), kill, lambda: ray.processes(ray.second))):
        return False
    rig.source.write()
    rig.wait(over, "the snapshot ended")
    ray.start()


def cluster_killed(rig):
    """The connector reports an outage, goes on with another table's small commits, and connects again by itself."""
    if not (over := _in_a_shard(rig, _a_request(rig), _killing(rig, lambda _: rig.ray.kill()))):
        return False
    connector, source = rig.connector, rig.source
    rig.wait(lambda: "Cannot reach the Ray cluster" in connector.output(), "it reported the outage")
    rig.wait(lambda: connector.metric("errors_total", kind="workers"), "it counted the error")
    source.apply("t2", lambda table: table.update(values_sql={"n": "n + 1"}))
    source.finish()
    rig.wait(lambda: int(rig.checkpoint()["lines"]["t2"]["commit"]["id"]) == source.heads["t2"], "t2 went on")
    assert not over()
    rig.ray.start()
    rig.wait(over, "the snapshot ended")
    rig.at_rest()
    assert rig.connector is connector


def worker_paused_before_init(rig):
    """Its request for a producer id reaches Kafka only when the stream is live, so no fencing can stop it."""
    return _late_worker(rig, rig.nth(2, INIT_PRODUCER))


def worker_paused_after_init(rig):
    return _late_worker(rig, rig.nth(12, *WRITES))


def _late_worker(rig, when):
    """The owner is paused too, since it would end the worker. Another instance finishes the snapshot, and moves on."""
    paused = []

    def pause(request, worker):
        os.kill(worker, signal.SIGSTOP)
        rig.connector.pause()
        paused.extend([request, worker])

    if not (over := _in_a_shard(rig, when, pause)):
        return False
    (request, worker), owner, rig.connector = paused, rig.connector, None
    try:
        rig.wait(over, "another instance ended the snapshot")
        rig.source.write(LARGE)
        rig.catch_up()
        assert request.is_connected
        request.forward()
    finally:
        os.kill(worker, signal.SIGCONT)
    rig.wait(lambda: not request.is_connected, "the worker had closed its producer")
    owner.kill()
