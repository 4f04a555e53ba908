"""The service with its default settings, on real Kafka."""

import ctypes
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import lance
import numpy as np
import orjson
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from benchmarks import graphs, people
from benchmarks.cases.memory import LIMIT_MB
from benchmarks.peers import BareLoop
from benchmarks.product import OURS, Following, command, serving, settings_of
from benchmarks.results import BARE, Row
from benchmarks.timing import expect, race, rates, timed
from tests.support.cli import Connector

_COMMITS_PER_SECOND = 10
_WARM_UP_COMMITS = 20
_ROW_BYTES = 600
_SETTLE_SECONDS = 3


def kafka(bench):
    """A snapshot in each order, and bulk commits, against the bare producer loop.

    Times the connector's first poll, including connecting and creating topics, on a snapshot of a million
    rows in each order, and on the commits of `stdout`. The broker is one node on the same cores, without
    replication.
    """
    sizes = bench.sizes
    table = bench.play(graphs.churned(sizes.snapshot_rows), 0).path
    bulk = graphs.bulk(sizes.bulk_rows)
    for name, path, how, target in (
        ("Snapshot in key order", table, {"snapshot.order": "key"}, 0.55),
        ("Snapshot in storage order", table, {"snapshot.order": "storage"}, 0.7),
        ("Bulk commits", bulk.path, {"start": "beginning"}, 0.5),
    ):
        work = f"{name} into Kafka"
        yield replace(_against_bare_loop(bench, work, path, how), at_least=target, plot=(work, None))


def kafka_600_bytes(bench):
    """A snapshot of rows of 600 bytes, in events and in megabytes a second.

    Timed as `kafka` is, on a plain table of 200,000 rows with default settings. Most of a row is random letters, which
    LZ4 cannot shorten. The megabytes are those of the rows, without their field names and envelopes.
    """
    path, count = bench.folder() / "t.lance", bench.sizes.bulk_rows
    lance.write_dataset(people.padded(range(count), _ROW_BYTES), path)
    work = f"Snapshot of {_ROW_BYTES}-byte rows into Kafka"
    events = _against_bare_loop(bench, work, path, {"source.key": ["id"]})
    yield events
    megabytes = _ROW_BYTES / 1e6
    yield replace(events, unit="MB/s", ours=events.ours * megabytes, theirs=events.theirs * megabytes)


def kafka_memory(bench):
    """The peak memory of `omnifeed run --once` on the snapshot of `kafka`, and of `omnifeed verify` afterwards."""
    rows = bench.sizes.snapshot_rows
    table = bench.play(graphs.churned(rows), 0).path
    with bench.connector() as chosen:
        finished = command("run", table, "--once", settings=chosen | {"metrics.listen": None})
        expect("omnifeed run", count_events(chosen), rows)
        verified = command("verify", table, settings=chosen)
    yield Row(f"Snapshot of {rows:,} rows into Kafka, peak memory", "MB", finished.peak_mb, under=LIMIT_MB)
    yield Row("Verifying that topic, peak memory", "MB", verified.peak_mb, under=LIMIT_MB)
    yield Row("Verifying that topic, time", "s", verified.seconds)


def _against_bare_loop(bench, work, path, how):
    records = _records(path, how)
    sides = {OURS: partial(_publish, bench, path, how), BARE: partial(_bare, bench, path, records)}
    with bench.connector() as chosen:  # This also warms the broker up.
        BareLoop(path, chosen).send(records)
        expect(BARE, count_events(chosen), len(records))
    rate = rates(race(sides, len(records), bench.sizes.repeated()), len(records))
    return Row(work, "events/s", rate[OURS], BARE, rate[BARE], control=rate.spreads[OURS])


def _records(path, how):
    batches = Following(path, **how).events()
    return [pair for b in batches for pair in zip(b.keys.to_pylist(), b.values.to_pylist(), strict=True)]


def _publish(bench, path, how):
    with bench.connector() as chosen, serving(path, chosen | how) as (_, poll):
        return timed(poll)


def _bare(bench, path, records):
    """Connecting and making the topic are timed, as they are in the service's first poll."""
    with bench.connector() as chosen:
        return timed(lambda: BareLoop(path, chosen).send(records))


def _consumer(chosen, stream="node.Person"):
    """Of one topic, from its start."""
    consumer = Consumer(
        {
            "bootstrap.servers": chosen["kafka.brokers"],
            "group.id": "never-joined",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "fetch.queue.backoff.ms": 10,
            "socket.nagle.disable": True,
        }
    )
    topic = f"{chosen['name']}.{stream}"
    partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    return closing(consumer)


def _is_event(message):
    if message.error() and message.error().code() != KafkaError._PARTITION_EOF:
        raise KafkaException(message.error())
    return not message.error()


def count_events(chosen, stream="node.Person"):
    count, ended = 0, set()
    with _consumer(chosen, stream) as consumer:
        while len(ended) < len(consumer.assignment()):
            for message in consumer.consume(10_000, 0.1):
                if _is_event(message):
                    count += 1
                else:
                    ended.add(message.partition())
    return count


@contextmanager
def _run(bench, path):
    """`omnifeed run` as a child, once it has started at the head."""
    with bench.connector() as chosen:
        defaults = {"kafka.partitions": settings_of(path, {}).kafka.partitions, "start": "now"}
        with Connector(path, bench.brokers, chosen["name"], defaults).start(bench.folder()) as child:
            child.wait_ready()
            child.wait_until(lambda: child.metric("transactions_total", outcome="committed"), "it started")
            yield chosen, child


def latency(bench):
    """From a commit's manifest appearing to its event reaching a `read_committed` consumer.

    Runs `omnifeed run` and a consumer over 300 one-row commits. There is one commit in each tenth of a
    second, at a random moment. A "bare transaction" is the median time to commit one record to Kafka at the
    same pace. Linux notifies omnifeed of each commit. Where it cannot, add up to one poll interval.
    """
    graph = graphs.aged(bench.sizes, bench.sizes.history_commits[-1])
    playback, count = bench.play(graph, graph.index("loaded")), _WARM_UP_COMMITS + bench.sizes.latency_commits
    record = _records(playback.path, {})[:1]
    with (
        _run(bench, playback.path) as (chosen, _),
        _consumer(chosen) as consumer,
        ThreadPoolExecutor() as pool,
    ):
        arrivals, shown = pool.submit(_arrivals, consumer, count), []
        for _ in paced(count):
            while playback.upcoming != "history":
                playback.advance()
            shown.append(time.perf_counter())
            playback.advance()
        delays = 1000 * np.subtract(arrivals.result(), shown)[_WARM_UP_COMMITS:]
    with bench.connector() as chosen:
        loop = BareLoop(playback.path, chosen)
        transaction = 1000 * median(timed(loop.send, record).seconds for _ in paced(2 * _WARM_UP_COMMITS))
    poll = 1000 * settings_of(playback.path, {}).poll_seconds
    work = f"Storage to `read_committed` at {_COMMITS_PER_SECOND} commits a second"
    peer = f"{poll:.0f} ms poll + 2 bare transactions"
    yield Row(f"{work}, p99", "ms", np.percentile(delays, 99), peer, poll + 2 * transaction, at_most=1)
    yield Row(f"{work}, median", "ms", np.median(delays))


def paced(count):
    """One moment at random in each slot, since a steady beat would keep one phase with the polls."""
    chance, started = random.Random(0), time.perf_counter()
    for slot in range(count):
        time.sleep(max(started + (slot + chance.random()) / _COMMITS_PER_SECOND - time.perf_counter(), 0))
        yield slot


def _arrivals(consumer, count):
    """When each event arrived, in the order of their commits."""
    arrived, deadline = [], time.monotonic() + count / _COMMITS_PER_SECOND + 60
    while len(arrived) < count and time.monotonic() < deadline:
        if (message := consumer.poll(0.5)) is not None and _is_event(message):
            arrived.append((time.perf_counter(), message.value()))
    expect("The consumer", len(arrived), count)
    return [
        moment for moment, _ in sorted(arrived, key=lambda event: orjson.loads(event[1])["source"]["seq"])
    ]


def idle(bench):
    """A connector with nothing to do, on the longest history.

    Measures the processor time of `omnifeed run` over 30 seconds, on the history of 10,000 commits. To
    measure memory growth, a new process polls without pausing, and its final resident size is compared with
    its size after 50,000 earlier polls.
    """
    sizes = bench.sizes
    path = graphs.aged(sizes, sizes.history_commits[-1]).path
    with _run(bench, path) as (_, child):
        time.sleep(_SETTLE_SECONDS)
        share = np.mean([_idle_share(bench, child) for _ in range(3)])  # Long enough for two listings.
    yield Row("Idle, processor", "% of a core", share, up_to=0.3)
    # In a new process, because the memory that this one has freed could hide a leak.
    with bench.connector() as chosen, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(_growth, path, chosen, sizes.idle_polls).result()
    yield Row(f"Idle, growth in memory over {sizes.idle_polls:,} polls", "MB", growth, under=1)


def _idle_share(bench, child):
    """The percentage of one core that it uses while nothing happens."""
    started, used = time.perf_counter(), _cpu_seconds(child.process.pid)
    time.sleep(bench.sizes.idle_seconds)
    return 100 * (_cpu_seconds(child.process.pid) - used) / (time.perf_counter() - started)


def _cpu_seconds(pid):
    """From Linux's processor clock for that process. The ticks in /proc are too coarse for an idle one."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def _growth(path, chosen, polls):
    with serving(path, chosen | {"start": "now"}) as (service, poll):

        def resident_after(count):
            for number in range(count):
                expect("An idle poll", poll(), 0)
                if number % 5 == 0:  # As often as the scheduler does.
                    service.watch()
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

        settled = resident_after(polls // 2)
        return resident_after(polls) - settled
