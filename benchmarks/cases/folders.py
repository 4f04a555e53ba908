"""The running service on a folder of many tables, or of one large table beside a small one."""

import shutil
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import lance
import numpy as np
import pyarrow as pa

from benchmarks.cases.service import _consumer, _idle_share, _is_event, count_events
from benchmarks.product import serving, settings_of
from benchmarks.results import Row
from benchmarks.timing import expect
from tests.support.cli import Connector
from tests.support.kafka import Cluster, read_topic
from tests.support.s3 import S3

_KEY = {"source.key": ["id"]}
_S3_LATENCY = 0.02


def _rows(ids, columns=1):
    return pa.table({"id": ids} | {f"column_{n}": np.asarray(ids) * n for n in range(columns)})


def _folder(bench, tables, columns):
    folder = bench.folder() / "db"
    lance.write_dataset(_rows([0], columns), folder / "t0.lance")
    for n in range(1, tables):
        shutil.copytree(folder / "t0.lance", folder / f"t{n}.lance")
    return folder


@contextmanager
def _run(bench, source, events, **settings):
    """`omnifeed run` with its default settings, once it has published that many events."""
    with bench.connector() as chosen:
        defaults = _KEY | {"kafka.partitions": settings_of(source, {}).kafka.partitions} | settings
        with Connector(source, bench.brokers, chosen["name"], defaults).start(bench.folder()) as child:
            child.wait_ready()
            _wait_for(child, events)
            yield chosen, child


def _wait_for(child, events):
    """It asks seldom, since answering takes the connector's time."""
    deadline = time.monotonic() + 600
    while _published(child) < events:
        expect("A connector that is still at work", time.monotonic() < deadline, True)
        time.sleep(0.2)


def _published(child, label=""):
    lines = child.get("/metrics")[1].splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("omnifeed_events_total{") and label in line
    )


def _append(uri, id, **options):
    lance.write_dataset(_rows([id]), uri, mode="append", **options)


def _delay(consumer, write):
    """From the end of a write to its event reaching the consumer."""
    write()
    started = time.perf_counter()
    while (message := consumer.poll(0.5)) is None or not _is_event(message):
        expect("An event within a minute", time.perf_counter() - started < 60, True)
    return time.perf_counter() - started


def turns(bench):
    """One-row commits to one table of a folder while another table is loaded.

    Moves a table of 2 million rows into the folder that `omnifeed run` follows. Until its snapshot is
    published, another table gets a one-row commit four times a second, and each is timed from the write to a
    `read_committed` consumer. Loads with and without these commits alternate.
    """
    rows = bench.sizes.loaded_rows
    ids = np.random.default_rng(0).permutation(rows)
    large = bench.folder() / "large.lance"
    lance.write_dataset(_rows(ids, 3), large)
    loads, delays = {False: [], True: []}, []
    for busy in [False, True] * bench.sizes.repeats:
        folder = _folder(bench, 1, 1)
        with _run(bench, folder, 1) as (chosen, child), _consumer(chosen, "table.t0") as consumer:
            _delay(consumer, lambda: None)
            shutil.copytree(large, folder / "large.new")
            started, written = time.perf_counter(), 0
            (folder / "large.new").rename(folder / "large.lance")
            while _published(child, 'type="large"') < rows:
                if busy:
                    written += 1
                    delays.append(_delay(consumer, partial(_append, folder / "t0.lance", written)))
                time.sleep(0.25)
            loads[busy].append(time.perf_counter() - started)
    alone, beside = median(loads[False]), median(loads[True])
    work = f"A one-row commit while another table of {rows:,} rows is loaded"
    yield Row(f"{work}, longest", "s", max(delays), "the load", beside, at_most=0.1)
    yield Row(f"{work}, median", "s", median(delays))
    yield Row("That load", "s", beside, "alone", alone, at_most=1.2)


def many_tables(bench):
    """A folder of narrow tables on a disk: the first start, a commit's checkpoint, and idling.

    Times `omnifeed run` from the start of its process until the row of each table is in Kafka, including
    creating the topics, on a broker that has just started. It then counts the bytes that one commit adds to
    the checkpoint topic, and measures the idle process.
    """
    tables = bench.sizes.tables
    folder = _folder(bench, tables, 1)
    with _run(bench, _folder(bench, 1, 1), 1):  # The broker starts, and makes its own topics.
        pass
    started = time.perf_counter()
    with _run(bench, folder, tables) as (chosen, child):
        yield Row(f"First start, {tables:,} tables", "s", time.perf_counter() - started, under=6)
        topic = f"{chosen['name']}.checkpoint"
        with _consumer(chosen, "table.t1") as consumer:
            _delay(consumer, lambda: None)
            before = len(read_topic(bench.brokers, topic))
            _delay(consumer, partial(_append, folder / "t1.lance", 1))
        written = sum(
            len(record.key) + len(record.value) for record in read_topic(bench.brokers, topic)[before:]
        )
        yield Row(
            f"Checkpoint written for a one-row commit, {tables:,} tables", "kB", written / 1000, under=2
        )
        time.sleep(3)
        share = _idle_share(bench, child)
    yield Row(f"Idle, {tables:,} tables on a disk", "% of a core", share, under=2)


def many_wide_tables(bench):
    """Thousands of tables of 30 columns, with the default settings.

    Measured as the first start of `many-tables` is, but without starting Python.
    """
    tables = bench.sizes.wide_tables
    folder = _folder(bench, tables, 29)
    # A broker of its own, since deleting so many topics would hold up the next case for a minute.
    with Cluster() as kafka:
        chosen = {"name": "wide", "kafka.brokers": kafka.brokers}
        for work, events in (("First start", tables), ("A restart and a one-row commit", 1)):
            started = time.perf_counter()
            with serving(folder, chosen | _KEY) as (_, poll):
                expect(work, _polled(poll, events), events)
            yield Row(f"{work}, {tables:,} tables of 30 columns", "s", time.perf_counter() - started)
            lance.write_dataset(_rows([events], 29), folder / "t1.lance", mode="append")
        expect("The topic", count_events(chosen, "table.t1"), 2)


def _polled(poll, events):
    """A poll can end early, as when the producer is renewed. The next one goes on."""
    found, deadline = 0, time.monotonic() + 600
    while found < events and time.monotonic() < deadline:
        found += poll()
    return found


def many_tables_s3(bench):
    """A folder of many tables in object storage that is slow to answer.

    Times one-row commits from the write to a `read_committed` consumer, on MinIO behind a proxy that delays
    and counts requests. The commits fall at different moments between two polls.
    """
    tables = bench.sizes.tables
    with S3() as server, server.proxy() as proxy:
        root = server.upload(_folder(bench, tables, 1), "db")
        options = {"source.storage_options": proxy.reader.storage_options}
        with _run(bench, root, tables, **options) as (chosen, _):
            proxy.latency, delays = _S3_LATENCY, []
            for n in range(1, 1 + bench.sizes.rounds):
                with _consumer(chosen, f"table.t{n}") as consumer:
                    _delay(consumer, lambda: None)
                    time.sleep(n / bench.sizes.rounds)
                    append = partial(
                        _append, f"{root}/t{n}.lance", 1, storage_options=server.writer.storage_options
                    )
                    delays.append(_delay(consumer, append))
            proxy.requests.clear()
            time.sleep(seconds := 3 * bench.sizes.idle_seconds)
            requests = len(proxy.requests) / seconds / tables
    work = f"One-row latency, {tables:,} tables on S3 with {_S3_LATENCY * 1000:.0f} ms a request"
    yield Row(f"{work}, longest of {len(delays)}", "s", max(delays), under=2.5)
    yield Row(f"{work}, median", "s", median(delays))
    yield Row("An idle table on S3, each second", "requests", requests)
