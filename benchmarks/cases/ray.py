"""A sharded snapshot on Ray. It runs in a network namespace, with a broker and a MinIO of its own."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import lance
import numpy as np
import pyarrow as pa

from benchmarks import people
from benchmarks.cases.service import count_events
from benchmarks.product import settings_of
from benchmarks.results import Row
from benchmarks.timing import expect
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.control import Control
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.phases import Trigger
from omnifeed.feed.diff.storage_order import rows_left_out
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import open_source
from omnifeed.store.model import Cost
from tests.support.cli import Connector
from tests.support.graphs import CHECKOUT
from tests.support.isolated import NO_NAMESPACE, can_isolate, isolated
from tests.support.kafka import Cluster, classpath, read_topic
from tests.support.processes import descendants, wait_until
from tests.support.ray import RayCluster
from tests.support.s3 import S3
from tests.support.tools import java, program

_INSIDE = "import sys; from benchmarks.cases.ray import measure; measure(*sys.argv[1:])"
_WARM_UP_ROWS = 25_000  # Enough to be sharded.
_BATCH_ROWS = 10_000


class Spent(NamedTuple):
    """Seconds of CPU time and of the clock, and the bytes that the broker has stored."""

    connector: float
    others: float
    elapsed: float
    stored: int


def ray(bench):
    """CPU per row of a sharded snapshot on Ray against the local pool, and the share that stays in the connector.

    Counts the CPU time of `omnifeed run` and its workers for a snapshot of 500,000 wide rows from MinIO, in
    two shards, after a small one as a warm-up. On Ray, it counts every process of a two-node cluster, and the
    connector's share includes the process that holds its `ray://` connection. The broker and MinIO are not
    counted. The connector's cost is mostly for each second that it waits, so its share rises on a busy
    machine.
    """
    if not can_isolate():
        raise RuntimeError(NO_NAMESPACE)
    java(), classpath(), program("minio")  # Nothing can be fetched from inside.
    folder, rows = bench.folder(), bench.sizes.ray_vectors
    subprocess.run(isolated(sys.executable, "-c", _INSIDE, folder, rows), cwd=CHECKOUT, check=True)
    local, remote = pickle.loads((folder / "spent").read_bytes())
    on_ray, in_pool = ((side.connector + side.others) / rows * 1e6 for side in (remote, local))
    work = f"Sharded snapshot of {people.DIMENSIONS}-float vectors on Ray"
    yield Row(f"{work}, CPU time per row", "µs", on_ray, "local workers", in_pool, at_most=1.3)
    share = 100 * remote.connector / (remote.connector + remote.others)
    yield Row("The share of that time in the connector", "%", share, under=2)
    # The connector mostly waits, so the share depends on how many cores the workers get.
    yield Row("The cores that Ray's processes used meanwhile", "cores", remote.others / remote.elapsed)
    yield Row("The connector's CPU time per second", "ms", 1000 * remote.connector / remote.elapsed)
    yield Row("Those rows in Kafka, as JSON with LZ4, per row", "bytes", remote.stored / rows)
    keys = bench.sizes.memory_rows
    yield Row(f"Checking {keys:,} keys before a snapshot, CPU time per row", "µs", _key_pass(folder, keys))


def measure(folder, rows):
    folder, rows = Path(folder), int(rows)
    with Cluster() as kafka, S3() as s3:
        for table, count, extra in (("warm", _WARM_UP_ROWS, None), ("vectors", rows, "embedding")):
            parts = (people.rows(part, extra=extra) for part in _in_batches(count))
            _write(parts, s3.uri(f"db/{table}.lance"), storage_options=s3.writer.storage_options)
        settings = {"source.key": ["id"], "source.storage_options": s3.reader.storage_options, "start": "now"}
        settings |= {"workers": 2, "snapshot.shards": 2, "kafka.partitions": 6}
        local = _snapshot(Connector(s3.uri("db"), kafka.brokers, "local", settings), kafka, folder, rows)
        with RayCluster() as cluster:
            settings["ray.address"] = cluster.client_address
            remote = _snapshot(
                Connector(s3.uri("db"), kafka.brokers, "ray", settings), kafka, folder, rows, cluster
            )
    (folder / "spent").write_bytes(pickle.dumps((local, remote)))


def _snapshot(connector, kafka, folder, rows, cluster=None):
    """The small table goes first, so that every process has started and has loaded its libraries."""
    chosen = {"name": connector.name, "kafka.brokers": kafka.brokers}
    control = Control(Topics(Clients(settings_of("db", chosen))))
    with connector.start(folder) as running:
        pid = running.wait_ready().process.pid

        def publish(table, markers):
            control.ask(Trigger.RESNAPSHOT_ASKED, [table])
            topic = f"{connector.name}.transaction"
            wait_until(
                lambda: len(read_topic(kafka.brokers, topic)) >= markers, f"the end of {table}", 900, 0.5
            )
            children = descendants(pid)
            own, others = ({pid, *children}, cluster.processes()) if cluster else ({pid}, children)
            return np.array([_cpu_seconds(own), _cpu_seconds(others), time.monotonic()])

        before = publish("warm", 2)
        spent = publish("vectors", 4) - before
        output = running.output()
    control.close()
    if "vectors in 2 shards" not in output or "start again" in output:
        raise RuntimeError(f"The snapshot did not run undisturbed in two shards:\n{output}")
    expect(connector.name, count_events(chosen, "table.vectors"), rows)
    segments = kafka._folder.glob(f"1/{connector.name}.table.vectors-*/*.log")
    return Spent(*spent.tolist(), sum(segment.stat().st_size for segment in segments))


def _cpu_seconds(pids):
    """With that of their children that have ended."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(ticks) for each in fields for ticks in each[11:15]) / os.sysconf("SC_CLK_TCK")


def _key_pass(folder, rows):
    _write((pa.table({"id": people.keys(part)}) for part in _in_batches(rows)), folder / "keys.lance")
    source = open_source(folder / "keys.lance", key=["id"])
    (pin,) = source.snapshot(source.head()).pins.values()
    started = time.process_time()
    rows_left_out(pin.open(), ScanOptions(snapshot_order="storage"), Cost())
    return (time.process_time() - started) / rows * 1e6


def _in_batches(rows):
    return (np.arange(start, min(start + _BATCH_ROWS, rows)) for start in range(0, rows, _BATCH_ROWS))


def _write(tables, uri, **options):
    first = next(tables)
    batches = (batch for some in ([first], tables) for table in some for batch in table.to_batches())
    lance.write_dataset(pa.RecordBatchReader.from_batches(first.schema, batches), uri, **options)
