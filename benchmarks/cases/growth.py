"""Plain tables that grow in other directions than their number of rows."""

from contextlib import closing
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from benchmarks.cases.memory import LIMIT_MB
from benchmarks.cases.service import count_events
from benchmarks.product import Following, command, serving, settings_of
from benchmarks.results import Row
from benchmarks.timing import expect
from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.sink import KafkaSink
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.telemetry.metrics import Metrics
from tests.support.memory import catch_up

_KEYED = {"source.key": ["id"]}
_ENFORCED_BYTES = 1 << 30  # The chart's limit.
_DIMENSIONS = 768


def long_values_memory(bench):
    """One commit whose few long values lie side by side, into Kafka.

    Measures the peak resident size of `omnifeed run --once` on a plain table, with its heap limited to 1 GiB
    by `prlimit --data`. The commit has 750 values of 400 kB among 100,000 rows.
    """
    path, long = bench.folder() / "t.lance", bench.sizes.long_values
    texts, random = [f"note {n}" for n in range(100_000)], np.random.default_rng(0)
    texts[3001 : 3001 + long] = [random.bytes(200_000).hex() for _ in range(long)]
    rows = pa.table({"id": range(len(texts)), "text": texts})
    lance.write_dataset(rows[:0], path).insert(rows)
    peak = _peak_into_kafka(bench, path, len(texts))
    yield Row(
        f"A commit of {rows.nbytes / 1e6:.0f} MB with a few long values, peak memory",
        "MB",
        peak,
        under=LIMIT_MB,
    )


def dropped_column_memory(bench):
    """A load of vectors and then a dropped column, which publishes them all again, into Kafka.

    Measured as `long-values-memory` is. The table gets vectors of 768 floats, and then loses another column.
    """
    path, count, random = (
        bench.folder() / "t.lance",
        bench.sizes.republished_vectors,
        np.random.default_rng(0),
    )
    vectors = pa.FixedSizeListArray.from_arrays(random.random(count * _DIMENSIONS, np.float32), _DIMENSIONS)
    rows = pa.table({"id": random.permutation(count), "note": ["note"] * count, "vector": vectors})
    lance.write_dataset(rows, path).drop_columns(["note"])
    peak = _peak_into_kafka(bench, path, 2 * count)
    yield Row(f"{count:,} vectors and then a dropped column, peak memory", "MB", peak, under=LIMIT_MB)


def _peak_into_kafka(bench, path, events):
    with bench.connector() as chosen:
        settings = chosen | _KEYED | {"start": "beginning", "metrics.listen": None}
        finished = command("run", path, "--once", settings=settings, limit=_ENFORCED_BYTES)
        expect("omnifeed run", count_events(chosen, "table.t"), events)
    return finished.peak_mb


def many_columns(bench):
    """The reads of a one-row update, in a table of 500 columns and in one of 50.

    Counts Lance's reads for one updated row of 2,000, after a snapshot. Columns of up to 64 KiB in a fragment
    are read together, and larger ones take one or two reads each.
    """
    values, reads = np.random.default_rng(0).random(2000), {}
    for columns in (50, 500):
        path = bench.folder() / "t.lance"
        rows = pa.table({"id": range(len(values))} | {f"c{n}": values for n in range(1, columns)})
        dataset, following = lance.write_dataset(rows, path), Following(path, **_KEYED)
        expect("The snapshot", following.poll(), len(values))
        dataset.update({"c1": "5"}, "id = 7")
        before = lance.iops_counter()
        expect("The update", following.poll(), 1)
        reads[columns] = lance.iops_counter() - before
    yield Row(
        "One-row update, 500 columns", "reads", reads[500], "itself at 50 columns", reads[50], at_most=10
    )


def appends(bench):
    """What catching up on one-row appends reads, against what the table stores.

    Counts the bytes that a restarted connector reads while it publishes 3,000 one-row appends to a plain
    table. Most of what is stored is manifests, since each lists every fragment.
    """
    path, count = bench.folder() / "t.lance", bench.sizes.appends
    dataset = lance.write_dataset(pa.table({"id": [0], "text": ["note"]}), path)
    with bench.connector() as chosen:
        with serving(path, chosen | _KEYED) as (_, poll):
            poll()
        for number in range(1, count + 1):
            dataset.insert(pa.table({"id": [number], "text": ["note"]}))
        before = _bytes_read()
        with serving(path, chosen | _KEYED) as (_, poll):
            expect("omnifeed", poll(), count)
        read = _bytes_read() - before
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    yield Row(
        f"Catching up on {count:,} appends, read",
        "MB",
        read / 1e6,
        "what is stored",
        stored / 1e6,
        at_most=1.5,
    )


def _bytes_read():
    """By this process, from any file."""
    return int(Path("/proc/self/io").read_text().split()[1])


def storage_order(bench):
    """What a snapshot into Kafka reads before its first record and after a restart, against key order.

    Stops a snapshot of 400,000 rows of 200 bytes halfway, and starts it again, in each order. It counts the
    bytes that Lance reads before the first record, and after the restart.
    """
    path, count, random = bench.folder() / "t.lance", bench.sizes.streamed_rows, np.random.default_rng(0)
    rows = pa.table({"id": random.permutation(count), "payload": [random.bytes(200) for _ in range(count)]})
    lance.write_dataset(rows, path)
    first, again = {}, {}
    for order in ("storage", "key"):
        with bench.connector() as chosen:
            chosen |= _KEYED | {"snapshot.order": order}
            first[order], _ = _snapshot_reads(path, chosen, count // 2)
            _, again[order] = _snapshot_reads(path, chosen, count + 1)
            expect(f"The snapshot in {order} order", count_events(chosen, "table.t"), count)
    for when, read in (("before the first record", first), ("after a restart halfway", again)):
        yield Row(f"Snapshot in storage order, read {when}", "MB", read["storage"], "key order", read["key"])


def _snapshot_reads(path, chosen, stop_at):
    """The megabytes that a new process reads up to its first record, and up to the event numbered `stop_at`."""
    settings, started = settings_of(path, chosen), lance.bytes_read_counter()
    metrics, first = Metrics(settings.connector), None
    with closing(KafkaSink(Topics(Clients(settings)), metrics)) as sink:
        pipeline = Pipeline(settings, settings.open_source(), sink.load(), sink, metrics)
        begun_at = pipeline.state.checkpoint.seq

        def stopped():
            nonlocal first
            if first is None and pipeline.state.checkpoint.seq > begun_at:
                first = lance.bytes_read_counter()
            return pipeline.state.checkpoint.seq >= stop_at

        catch_up(pipeline, stopped)
    return (first - started) / 1e6, (lance.bytes_read_counter() - started) / 1e6
