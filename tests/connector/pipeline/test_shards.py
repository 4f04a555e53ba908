"""`snapshot.shards`: several producers for one snapshot, on a real broker."""

import random
import shutil
from concurrent.futures import Future
from contextlib import closing
from datetime import timedelta

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sharding import coordinator, supervisor
from omnifeed.connector.sinks.kafka import shard_producers as kafka_shards
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.producer import Transactions
from omnifeed.connector.sinks.kafka.sink import KafkaSink
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.workers.worker import Worker, WorkerLost
from omnifeed.feed.diff.spans import StoredRows
from omnifeed.feed.diff.tables import table_rows
from omnifeed.feed.emit import ScanOptions
from omnifeed.store import Unreachable, UsageError, open_source
from omnifeed.store.model import WHOLE, Cost
from tests.support.cli import Connector, Samples, flags
from tests.support.kafka import admin
from tests.support.memory import Operator, catch_up
from tests.support.tables import write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

pytestmark = pytest.mark.real_kafka

SHARDED = {"snapshot.shards": 3, "kafka.max_transaction_events": 10}


@pytest.fixture(autouse=True)
def short_tail(monkeypatch):
    monkeypatch.setattr(coordinator, "_LAST_ROWS", 3)
    monkeypatch.setattr(supervisor, "_TICK_SECONDS", 0.001)


def stored(path, ids=range(120), seed=0, **columns):
    ids = random.Random(seed).sample(ids, len(ids))
    dataset = write(path, {"id": ids, "n": range(len(ids)), **columns}, max_rows_per_file=23)
    dataset.delete("n % 7 = 3 OR (n >= 23 AND n < 46)")
    return dataset.to_table().to_pylist()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


@pytest.fixture
def connector(path, kafka, name):
    return Connector(path, kafka.brokers, name, SHARDED | {"source.key": ["id"]})


def assert_whole(connector, rows):
    published = Published(connector).check()
    events = published.events()
    assert [event["after"] for event in events] == rows
    assert [event["source"]["snapshot"] for event in events] == ["true"] * (len(rows) - 1) + ["last"]
    return published


class Process:
    """A connector whose workers run only when the test says so. Leaving it behind is a crash."""

    def __init__(self, connector, settings=None):
        self.settings = load_settings(None, flags(connector._all(settings))[1::2], variables=False)
        self.metrics, self.jobs = Metrics("t"), []
        self.sink = KafkaSink(Topics(Clients(self.settings)), self.metrics, self)
        source, self.operator = self.settings.open_source(), Operator()
        self.pipeline = Pipeline(
            self.settings, source, self.sink.load(), self.sink, self.metrics, commands=self.operator
        )
        self.pipeline.poll()

    def submit(self, job):
        self.jobs.append((job, future := Future()))
        return future

    def require_reachable(self):
        pass

    def ahead(self, items, job_for):
        return ((item, None) for item in items)

    def until_a_job_waits(self):
        while not self.jobs:
            if not self.pipeline.step():
                self.sink.flush()
                return False
        return True

    def work(self, at=0, *, one_batch=False):
        job, future = self.jobs.pop(at)
        worker = Worker(self.settings)
        if one_batch:
            worker.stopping.set()
        result = worker.perform(job).result
        if not future.cancelled():
            future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
        return result

    def finish(self):
        with closing(self.sink):
            while self.until_a_job_waits():
                self.work()

    def crash(self):
        self.sink.close()


def halfway(connector):
    process = Process(connector)
    assert process.until_a_job_waits()
    assert process.work(one_batch=True) is False
    return process


def test_a_pause_fences_the_shards_and_a_resume_publishes_the_rest(path, connector):
    rows = stored(path)
    process = halfway(connector)
    process.operator.pauses = Pauses(frozenset({WHOLE}), 0)
    assert not process.pipeline.poll()
    at_pause = len(Published(connector).events())
    while process.jobs:
        process.work()
    assert 0 < at_pause == len(Published(connector).events()) < len(rows)
    process.operator.pauses = Pauses(as_of=1)
    assert process.pipeline.poll()
    process.finish()
    assert_whole(connector, rows)


@pytest.mark.parametrize("workers", [1, 2])
def test_each_shard_has_a_producer_and_each_row_comes_once(path, connector, workers):
    rows = stored(path)
    connector.once(settings={"workers": workers})
    published = assert_whole(connector, rows)
    assert len({record.key for record in published.topics["shards"]}) == 3
    assert [event["source"]["seq"] for event in published.events()] == list(range(1, len(rows) + 1))
    lance.dataset(path).update({"n": "-1"}, f"id = {rows[50]['id']}")
    connector.once()
    assert Published(connector).check().events()[-1]["after"] == rows[50] | {"n": -1}
    connector("verify")


def test_the_types_of_a_graph_are_sharded_in_turn_within_one_transaction(tmp_path, kafka, name):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int64()}, "Pet": {"age": pa.int64()}})
    rows = [{"id": f"p{n}", "age": n} for n in random.Random(0).sample(range(40), 40)]
    graph.commit(append={"Person": rows, "Pet": rows})
    (connector := Connector(graph.path, kafka.brokers, name, SHARDED)).once()
    events = assert_whole(connector, rows + rows).events()
    assert [event["transaction"]["data_collection_order"] for event in events] == 2 * list(range(1, 41))


@pytest.mark.parametrize("seed", range(2))
def test_restarts_may_change_the_number_of_shards_and_leave_workers_behind(path, connector, seed):
    rows, chance, left_behind = stored(path, seed=seed), random.Random(seed), []
    for count in chance.sample([1, 2, 4, 6], 3):
        process = Process(connector, {"snapshot.shards": count if left_behind else 3})
        for _ in range(2):
            if process.until_a_job_waits():
                process.work(chance.randrange(len(process.jobs)), one_batch=True)
        for old in left_behind:
            if old.jobs:
                assert "closed this shard's generation" in str(old.work())
        process.crash()
        left_behind.append(process)
    Process(connector, {"snapshot.shards": 2}).finish()
    assert_whole(connector, rows)


def test_the_connector_sends_workers_no_rows_that_the_shards_will_read(path, connector):
    stored(path)
    with closing((process := Process(connector)).sink):
        process.ahead = lambda *_: pytest.fail("It encoded ahead.")
        assert process.until_a_job_waits()


def test_more_shards_after_a_restart_divide_what_is_left(path, connector):
    stored(path)
    halfway(connector).crash()
    process = Process(connector, {"snapshot.shards": 5})
    with closing(process.sink):
        assert process.until_a_job_waits() and len(process.jobs) == 5


@pytest.mark.parametrize("paused", ["before it starts its producer", "after"])
def test_a_worker_that_wakes_after_the_stream_is_live_gets_no_row_in(path, connector, paused, monkeypatch):
    rows = stored(path)
    process = Process(connector)
    process.until_a_job_waits()
    (job, future), worker = process.jobs.pop(), Worker(process.settings)

    def start_late(*arguments):
        monkeypatch.setattr(kafka_shards, "Transactions", Transactions)
        producer = Transactions(*arguments) if paused == "after" else None
        if producer:  # It has passed every check.
            monkeypatch.setattr(kafka_shards.KafkaShardSink, "_require_open_generation", lambda _: None)
        future.set_exception(WorkerLost("It did not answer."))
        process.jobs.clear()
        process.finish()
        lance.dataset(path).delete("true")
        connector.once()
        return producer or Transactions(*arguments)

    monkeypatch.setattr(kafka_shards, "Transactions", start_late)
    assert isinstance(worker.perform(job).result, Unreachable)
    published = Published(connector).check()
    assert len(published.events()) == 2 * len(rows) and not published.replay("table.t")


def test_a_job_that_waited_in_a_queue_does_not_fence_its_successor(path, connector):
    stored(path)
    old = halfway(connector)
    old.crash()
    with closing((new := Process(connector)).sink):
        new.until_a_job_waits()
        job = next(job for job, _ in new.jobs if job.id.index == old.jobs[0][0].id.index)
        with closing(job.open_sink(Worker(new.settings), job.id)) as sink:
            assert "closed this shard's generation" in str(old.work())
            sink.reached(job.shard.start)
            sink.flush()


def test_a_worker_reads_a_table_that_was_made_again_as_it_is_now(path, connector):
    stored(path)
    with closing((first := Process(connector)).sink):
        first.until_a_job_waits()
        (job, _), worker = first.jobs[0], Worker(first.settings)
        assert worker.perform(job).result is True
    shutil.rmtree(path)
    stored(path, seed=1)
    with closing((second := Process(connector, {"name": f"{connector.name}-2"})).sink):
        second.until_a_job_waits()
        worker.settings = second.settings
        assert worker.perform(second.jobs[0][0]).result is True


def test_a_slow_commit_renews_only_that_shards_producer(path, connector, monkeypatch):
    rows, process = stored(path), Process(connector)
    process.until_a_job_waits()
    with monkeypatch.context() as patched:
        patched.setattr("omnifeed.connector.sinks.kafka.producer._SLOW_END_SECONDS", 0)
        assert process.work() is True
    process.finish()
    assert_whole(connector, rows)


def test_workers_that_keep_failing_are_an_outage_and_lose_nothing(path, connector):
    rows, process, failures = stored(path), halfway(connector), 0
    with pytest.raises(WorkerLost), closing(process.sink):
        while process.until_a_job_waits():
            process.jobs.pop()[1].set_exception(WorkerLost("It died."))
            process.jobs.clear()
            failures += 1
    assert failures == 3
    connector.once()
    assert_whole(connector, rows)


def test_the_metrics_and_the_progress_count_the_shards_rows(path, connector):
    rows = stored(path)
    (process := Process(connector)).finish()
    assert Samples(process.metrics.text().decode())("events_total", op="snapshot") == len(rows)
    assert process.metrics.snapshots.published == len(rows)


def test_filters_repeated_keys_and_bad_rows_are_left_out_and_the_marker_is_true(path, connector):
    ids, long = [*range(100), *range(0, 100, 10), None], "x" * 1_100_000
    rows = stored(path, ids, text=[long if n in (60, 70) else "a" for n in range(len(ids))])
    settings = {"on_duplicate_key": "keep_one", "on_bad_row": "dead_letter", "select.where": {"t": "n < 100"}}
    connector.once(settings=settings)
    newest = {row["id"]: row for row in rows if row["n"] < 100}
    good = {id: row for id, row in newest.items() if id is not None and row["text"] == "a"}
    published = Published(connector)
    events = published.events()
    assert published.replay("table.t") == good and len(events) == len(good) and published.topics["shards"]
    assert len(published.topics["dead-letter"]) == len(newest) - len(good) >= 2
    assert published.values("transaction")[-1]["event_count"] == len(good)
    assert len({event["transaction"]["total_order"] for event in events}) == len(good)
    assert events[-1]["source"]["snapshot"] == "last"
    connector("verify", settings=settings)


def test_a_row_that_halts_a_shard_halts_the_connector_and_check(path, connector):
    rows = stored(path, text=["x" * 1_100_000 if n == 70 else "a" for n in range(120)])
    assert "max.message.bytes" in connector.once(status=3).messages
    assert "max.message.bytes" in connector("check", status=3).messages
    connector.once(settings={"on_oversized": "omit"})
    assert_whole(connector, [row | {"text": None} if row["n"] == 70 else row for row in rows])


def test_a_mask_that_is_added_halfway_stops_the_old_workers(path, connector):
    rows, old = stored(path, text=["secret"] * 120), halfway(connector)
    old.crash()
    connector.once(settings={"select.mask": ["t.text"]})
    assert isinstance(old.work(), Unreachable)
    replayed = Published(connector).replay("table.t")
    assert len(replayed) == len(rows) and "secret" not in {row["text"] for row in replayed.values()}


def test_a_cleanup_under_the_shards_is_a_gap(path, connector):
    stored(path)
    connector.settings["on_gap"] = "resnapshot"
    process = halfway(connector)
    dataset = write(path, {"id": range(50), "n": range(50)}, mode="overwrite")
    dataset.cleanup_old_versions(timedelta(0), delete_unverified=True)
    while process.jobs:
        process.work()
    process.finish()
    connector.once()
    assert list(Published(connector).replay("table.t").values()) != []
    connector("verify")


@pytest.mark.parametrize("progress", ["kept", "deleted"])
def test_a_reset_stops_the_workers_and_ends_the_transaction(path, connector, kafka, progress):
    rows, old = stored(path), halfway(connector)
    old.crash()
    if progress == "deleted":
        client = admin(kafka.brokers)
        deletions = client.delete_topics([f"{connector.name}.shards"])
        deletions[f"{connector.name}.shards"].result()
        assert "reset --to snapshot" in connector.once(status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    assert isinstance(old.work(), Unreachable)
    connector.once()
    published = Published(connector)
    assert published.replay("table.t") == {row["id"]: row for row in rows}
    if progress == "kept":
        ends = {m["id"]: m["event_count"] for m in published.values("transaction") if m["status"] == "END"}
        ids = [event["transaction"]["id"] for event in published.events()]
        assert len(ends) == 2 and ends == {id: ids.count(id) for id in ids}


def test_a_reset_fences_the_shards_of_a_checkpoint_that_is_lost(path, connector, kafka):
    stored(path)
    old = Process(connector)
    old.until_a_job_waits()
    job, worker = old.jobs[0][0], Worker(old.settings)
    with closing(job.open_sink(worker, job.id)) as sink:
        steps = job._publish(worker, sink, job.shard)
        sink.reached(next(steps))
        sink.flush()
        old.crash()
        client = admin(kafka.brokers)
        deletions = client.delete_topics([f"{connector.name}.checkpoint"])
        deletions[f"{connector.name}.checkpoint"].result()
        lance.dataset(path).delete("true")
        connector("reset", "--to", "snapshot", "--yes")
        with pytest.raises(Unreachable):
            sink.reached(next(steps))
            sink.flush()
    assert not Published(connector).replay("table.t")


def test_a_clean_stop_closes_the_generation_and_keeps_its_progress(path, connector):
    stored(path)
    process = halfway(connector)
    with closing(process.sink):
        catch_up(process.pipeline, lambda: True)
    (offset,) = process.sink.committed.offsets.values()
    assert offset.transaction.generation is None
    assert offset.transaction.counts == {"table.t": len(Published(connector).events())} != {"table.t": 10}


def test_the_tables_of_a_folder_take_turns_with_their_shards(tmp_path, kafka, name):
    rows = {table: stored(tmp_path / "db" / f"{table}.lance", range(600)) for table in "ab"}
    settings = SHARDED | {"source.key": ["id"], "workers": 2, "kafka.max_transaction_events": 100}
    connector = Connector(tmp_path / "db", kafka.brokers, name, settings)
    with connector.start(tmp_path) as running:
        total = sum(map(len, rows.values()))
        running.wait_until(lambda: running.metric("snapshot_rows_published") == total, "both are published")
        assert running.metric("rows_scanned_total") >= total
    published = Published(connector).check(interleaved=True)
    assert len({record.key for record in published.topics["shards"]}) == 6
    assert {table: [event["after"] for event in published.events(f"table.{table}")] for table in "ab"} == rows


def test_shards_imply_storage_order():
    assert load_settings(None, ["snapshot.shards=2"], variables=False).snapshot.order == "storage"
    with pytest.raises(UsageError, match="remove `order: key` or `shards`"):
        load_settings(None, ["snapshot.shards=2", "snapshot.order=key"], variables=False)


@pytest.mark.parametrize("seed", range(5))
def test_spans_hold_every_row_once_and_count_them(path, seed):
    chance = random.Random(seed)
    stored(path, range(chance.randrange(50, 200)), seed)
    every = lance.dataset(path).to_table(with_row_address=True).to_pylist()
    left_out = sorted(row["_rowaddr"] for row in chance.sample(every, 5))
    start, stop = sorted(row["_rowaddr"] + chance.randrange(2) for row in chance.sample(every, 2))
    source = open_source(path, key=["id"])
    (pin,) = source.snapshot(source.head()).pins.values()
    rows, found = StoredRows(pin.open(), np.array(left_out, np.uint64), Cost()), []
    spans = rows.split(start, stop, parts := chance.randrange(1, 9))
    for span in spans:
        batches = table_rows(pin.open(), ScanOptions(snapshot_order="storage", span=span), Cost())
        ids = [id for batch in batches for id in batch.after["id"].to_pylist()]
        assert len(ids) == rows.count(span.start, span.stop)
        found += ids
    assert found == [
        r["id"] for r in every if start <= r["_rowaddr"] < stop and r["_rowaddr"] not in left_out
    ]
    assert len(spans) <= parts
