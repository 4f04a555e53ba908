"""A resnapshot beside live commits, on real Kafka."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import orjson
import pyarrow as pa

from benchmarks.cases.service import _consumer, _is_event
from benchmarks.product import settings_of
from benchmarks.results import Row
from benchmarks.timing import expect
from omnifeed.connector.sinks.kafka.checkpoints import read_checkpoint, require_checkpoint
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.control import Control
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.phases import Trigger
from tests.support.cli import Connector
from tests.support.processes import wait_until
from tests.support.writer import GraphWriter

_PATIENCE_SECONDS = 900
_COMMIT_SECONDS = 0.5


def incremental(bench):
    """Live commits during a resnapshot of a graph's type, with and without `snapshot.incremental`.

    Runs `omnifeed run` on 2 million rows in no order of key, publishes them, and asks for a resnapshot, which includes
    the search for keys to delete. Meanwhile, a commit every half second updates one row of that type, and adds one to another.
    A commit's delay is from the end of its write to its event in the other type reaching a `read_committed` consumer.
    The resnapshot's time is from the request to the checkpoint that has finished it.
    """
    rows = bench.sizes.loaded_rows
    (blocking, waits), (chunked, delays) = (_resnapshot(bench, rows, chosen) for chosen in (False, True))
    work = f"A live commit during a resnapshot of {rows:,} rows"
    yield Row(f"{work}, slowest", "ms", 1000 * max(delays), "not incremental", 1000 * max(waits), under=500)
    yield Row(f"{work}, median", "ms", 1000 * float(np.median(delays)))
    yield Row("That resnapshot", "s", chunked, "not incremental", blocking, at_most=1.2)


def _resnapshot(bench, rows, is_incremental):
    """Its seconds, and the delay of each commit."""
    graph = _graph(bench.folder() / "people.omni", rows)
    with bench.connector() as chosen:
        topics = Topics(Clients(settings_of(graph.path, chosen)))
        connector = Connector(
            graph.path, bench.brokers, chosen["name"], {"snapshot.incremental": is_incremental}
        )
        with connector.start(bench.folder()) as child:
            child.wait_ready()
            wait_until(lambda: _has_published(topics, rows), "the first snapshot", _PATIENCE_SECONDS, 0.5)
            with _consumer(chosen, "node.Beat") as consumer, ThreadPoolExecutor() as pool:
                finished = pool.submit(_timed_request, topics)
                writing = pool.submit(_write_until, graph, finished.done)
                arrivals = _arrivals(consumer, writing)
            written = writing.result()
            expect("The consumer", len(arrivals), len(written))
            return finished.result(), [arrivals[id] - moment for id, moment in written.items()]


def _graph(path, rows):
    graph = GraphWriter(path, {"Person": {"age": pa.int64(), "name": pa.string()}, "Beat": {}})
    numbers = pa.array(np.random.default_rng(0).permutation(rows))
    ids = numbers.cast(pa.string())
    graph.commit(append={"Person": pa.table([ids, numbers, ids], schema=graph.datasets["Person"].schema)})
    graph.optimize()  # Its index keeps the writer from taking the cores that are measured.
    return graph


def _has_published(topics, rows):
    checkpoint = read_checkpoint(topics, settled=False)
    return checkpoint and checkpoint.seq == rows and not checkpoint.unfinished


def _timed_request(topics):
    ids = [id for id, stream in require_checkpoint(topics).streams.items() if stream.name == "Person"]
    with closing(Control(topics)) as control:
        request = control.ask(Trigger.RESNAPSHOT_ASKED, ids)
    started = time.perf_counter()

    def is_done():
        checkpoint = read_checkpoint(topics, settled=False)
        return request in checkpoint.requests and checkpoint.streams[ids[0]].is_settled

    wait_until(is_done, "the resnapshot", _PATIENCE_SECONDS, 0.25)
    return time.perf_counter() - started


def _write_until(graph, is_done):
    """When each commit was made."""
    written = {}
    for number in count():
        time.sleep(_COMMIT_SECONDS)
        if written and is_done():
            return written
        person = {"id": str(number * 7919), "age": -1, "name": "changed"}
        id = graph.commit(upsert={"Person": [person]}, append={"Beat": [{"id": str(number)}]})
        written[id] = time.perf_counter()


def _arrivals(consumer, writing):
    arrivals, deadline = {}, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and not (writing.done() and len(arrivals) >= len(writing.result())):
        if (message := consumer.poll(0.1)) is not None and _is_event(message):
            arrivals[orjson.loads(message.value())["source"]["commit_id"]] = time.perf_counter()
    return arrivals
