"""A subscription shares a process with its host, and leaves it as it was."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.scan.scanner import Scanner
from omnifeed.connector.turns.watcher import Watcher
from omnifeed.store import Unreachable
from omnifeed.store.lance import table
from omnifeed.store.lance.table import LanceTable
from omnifeed.store.plain.table import PlainTable
from tests.support.subscriber import KEYED, SMALL_BATCHES, outline
from tests.support.tables import write

pytestmark = pytest.mark.timeout(60)
NEVER_POLLS = KEYED | {"poll_interval": "1h"}

HOST = """
import logging, signal, sys, threading
import omnifeed.connector
assert "pyarrow" not in sys.modules

import prometheus_client.metrics

def host():
    loggers = logging.getLogger(), logging.getLogger("omnifeed")
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        threading.enumerate(),
        prometheus_client.metrics._use_created,
    )

def refuse_ports(event, _):
    assert event not in ("socket.bind", "socket.connect")

before = host()
sys.addaudithook(refuse_ports)
with omnifeed.connector.subscribe(sys.argv[1], settings={"source": {"key": ["id"]}}) as batches:
    assert len(next(batches).upserts) == 3
    assert host() == before
assert host() == before
assert not {"confluent_kafka", "apscheduler"} & set(sys.modules)
"""


def test_it_is_imported_on_demand_and_touches_nothing_of_its_hosts(docs):
    done = subprocess.run([sys.executable, "-c", HOST, docs], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_slow_consumer_slows_the_reading(docs, monkeypatch):
    write(docs, {"id": range(10, 100), "text": ["x"] * 90})
    reads, next_batch = [], Scanner.next_batch
    monkeypatch.setattr(Scanner, "next_batch", lambda *given: reads.append(1) or next_batch(*given))
    with subscribe(docs, settings=KEYED | SMALL_BATCHES) as batches:
        for taken in range(1, 4):
            next(batches)
            assert len(reads) == taken


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of new files.")
def test_a_commit_wakes_it_and_another_thread_can_close_it(db, docs, tmp_path):
    with (
        subscribe(db, state=tmp_path / "state", settings=NEVER_POLLS) as batches,
        ThreadPoolExecutor(1) as pool,
    ):
        next(batches)
        waiting = pool.submit(next, batches)
        time.sleep(0.05)
        write(docs, {"id": [4], "text": ["d"]})
        assert outline([waiting.result()]) == ["docs +4 end"]
        waiting = pool.submit(list, batches)
        time.sleep(0.05)
        batches.close()
        assert waiting.result() == []
        subscribe(db, state=tmp_path / "state", settings=KEYED).close()


@pytest.mark.parametrize("source", ["db", "db/docs.lance"])
def test_closing_gives_up_a_long_scan_and_ends_every_thread(docs, tmp_path, monkeypatch, source):
    write(docs, {"id": range(100, 5100), "text": ["x"] * 5000}, max_rows_per_file=50)
    reads, to_images, threads = [], LanceTable._to_images, set(threading.enumerate())
    monkeypatch.setattr(
        LanceTable, "_to_images", lambda *given: reads.append(time.sleep(0.02)) or to_images(*given)
    )
    monkeypatch.setattr(table, "even_batches", lambda batches: (pa.table(batch) for batch in batches))
    with subscribe(tmp_path / source, settings=KEYED) as batches, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, batches)
        while not reads:
            time.sleep(0.005)
        batches.close()
        assert reading.result() == []
    assert len(reads) < 50, "the scan has a hundred reads"
    assert set(threading.enumerate()) <= threads


def test_a_table_that_halts_can_be_held_while_the_others_go_on(db, docs):
    write(db / "bad.lance", {"id": [1, 1]})
    with subscribe(db, settings=KEYED | {"on_halt": "hold"}) as batches:
        assert outline([next(batches)]) == ["docs +1 +2 +3 end"]
        write(docs, {"id": [4], "text": ["d"]})
        assert outline([next(batches)]) == ["docs +4 end"]


def test_ctrl_c_closes_it_without_a_with_block(docs, tmp_path, monkeypatch):
    threads, batches = threading.enumerate(), subscribe(docs, state=tmp_path / "state", settings=NEVER_POLLS)
    next(batches).ack()
    timer, wait = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]), Watcher.wait

    def wait_for_ctrl_c(*given):
        timer.start()  # Any earlier, and the signal could come before `next` has begun.
        while True:
            wait(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Watcher, "wait", wait_for_ctrl_c)
        next(batches)
    timer.join()
    assert set(threading.enumerate()) <= set(threads)
    assert list(subscribe(docs, state=tmp_path / "state", follow=False, settings=KEYED)) == []


def test_breaking_out_of_a_loop_closes_it_without_a_with_block(db, tmp_path):
    threads = set(threading.enumerate())
    gc.disable()
    try:
        for batch in subscribe(db, state=tmp_path / "state", settings=KEYED):  # noqa: B007
            break
        assert set(threading.enumerate()) <= threads
        batch.ack()
        assert list(subscribe(db, state=tmp_path / "state", follow=False, settings=KEYED)) == []
    finally:
        gc.enable()


def test_a_task_that_is_cancelled_under_asyncio_ends_its_thread(docs):
    seen = []

    async def consume():
        with subscribe(docs, settings=NEVER_POLLS) as batches:
            while batch := await asyncio.to_thread(next, batches, None):
                seen.append(batch)

    async def main():
        task = asyncio.create_task(consume())
        while not seen:
            await asyncio.sleep(0.02)
        task.cancel()

    asyncio.run(main())  # This waits for the thread that was inside `next`.
    assert outline(seen) == ["docs +1 +2 +3 end"]


def test_an_outage_is_waited_out_only_when_following(docs, monkeypatch):
    failures, commits = [], PlainTable.commits

    def flaky(*given):
        if failures:
            raise failures.pop()
        return commits(*given)

    monkeypatch.setattr(PlainTable, "commits", flaky)
    with subscribe(docs, settings=KEYED) as following, subscribe(docs, follow=False, settings=KEYED) as once:
        failures[:] = [Unreachable("The storage did not answer.")] * 2
        with pytest.raises(Unreachable):
            next(once)
        assert outline([next(following)]) == ["docs +1 +2 +3 end"] and not failures
