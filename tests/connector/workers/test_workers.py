"""`workers`: the output does not depend on their number, and none outlives the connector."""

import os
import re
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector.settings.load import load_settings
from omnifeed.connector.sinks.kafka.waiting import eventually
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.workers import pool
from omnifeed.connector.workers.pool import Workers
from omnifeed.connector.workers.worker import WorkerLost
from omnifeed.store import Halt
from omnifeed.store.errors import Reason
from tests.support.cli import OMNIFEED, Connector, Samples, flags, omnifeed
from tests.support.processes import Server, descendants, is_running
from tests.support.tables import write
from tests.support.topics import Published

pytestmark = pytest.mark.slow

KEYED = {"source.key": ["id"], "kafka.max_transaction_events": 200}


@pytest.fixture
def path(tmp_path):
    """A load, and then a commit that updates and one that deletes several batches of rows."""
    ids = np.random.default_rng(0).permutation(1000)
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(1).random(128_000, np.float32), 128)
    dataset = write(tmp_path / "t.lance", {"id": ids, "text": [f'"{id}"' for id in ids], "vector": vectors})
    dataset.update({"text": "'changed'"}, "id % 2 = 0")
    dataset.delete("id % 2 = 1")
    return tmp_path / "t.lance"


@pytest.fixture
def done(monkeypatch):
    """The results of the jobs that workers have finished."""
    results, run = [], Workers._run
    monkeypatch.setattr(pool, "_QUEUED_SECONDS", 60)
    monkeypatch.setattr(Workers, "_run", lambda *given: results.append(found := run(*given)) or found)
    return results


def without_clock(output):
    return re.sub(rb'("op":"\w"),"ts_ms":\d+', rb"\1", output)


@pytest.mark.parametrize(
    "command",
    [
        ("changes", "--format", "debezium"),
        ("changes", "--format", "debezium-schema", "--start", "snapshot"),
        ("changes", "--format", "upsert", "--keys"),
        ("changes", "--format", "omnigraph"),
        ("export",),
    ],
    ids=" ".join,
)
def test_the_output_is_the_same_with_workers(path, done, command):
    alone = omnifeed(command[0], path, *command[1:], settings=KEYED).raw
    assert not done
    helped = omnifeed(command[0], path, *command[1:], settings=KEYED | {"workers": 2}).raw
    assert without_clock(helped) == without_clock(alone)
    assert sum(map(len, done)) >= 0.8 * alone.count(b"\n")


def test_small_commits_stay_in_the_connector(path, done):
    version = lance.dataset(path).version
    for id in (0, 2, 4):
        lance.dataset(path).update({"text": "'again'"}, f"id = {id}")
    result = omnifeed("changes", path, "--start", f"after:{version}", settings=KEYED | {"workers": 2})
    assert len(result.lines) == 3 and not done


def test_workers_publish_verify_and_repair(path, kafka, name, done):
    connector = Connector(path, kafka.brokers, name, KEYED | {"workers": 2, "start": "beginning"})
    connector.once()
    assert len(Published(connector).check().events()) == 2000 and done
    # A table that is read in one batch is compared without workers.
    lance.dataset(path).insert(pa.table({"id": range(1000, 11_000), "text": ["more"] * 10_000}))
    connector.once(settings={"kafka.max_transaction_events": 10_000})
    lance.dataset(path).update({"text": "'missed'"}, "id < 10")
    connector("reset", "--to", "now", "--yes")
    done.clear()
    (helped,), (alone,) = (
        connector("verify", "--json", settings={"workers": n}, status=1).lines for n in (2, 1)
    )
    assert helped == alone and (alone["topics"][0]["rows"], alone["topics"][0]["differing"]) == (10_500, 5)
    assert done


def test_a_row_that_cannot_be_encoded_is_reported_as_without_workers(tmp_path):
    times = pa.array([0] * 700 + [90_000] + [0] * 299, pa.int32()).view(pa.time32("s"))
    path = write(tmp_path / "t.lance", {"id": range(1000), "text": ["x" * 500] * 1000, "at": times}).uri
    settings = KEYED | {"start": "snapshot"}
    alone, helped = (
        omnifeed("changes", path, settings=settings | {"workers": n}, status=None) for n in (1, 2)
    )
    assert (helped.status, helped.messages) == (alone.status, alone.messages)
    assert without_clock(helped.raw) == without_clock(alone.raw)


def test_no_worker_outlives_a_killed_connector(path, tmp_path):
    command = [OMNIFEED, "changes", path, "--follow", *flags(KEYED | {"workers": 2})]
    with Server(command, tmp_path / "log") as server:
        server.wait_until(lambda: '"op":"d"' in server.output(), "it has printed the history")
        workers = descendants(server.process.pid)
        assert len(workers) == 2 and all(map(is_running, workers))
        os.kill(server.process.pid, signal.SIGKILL)
        assert eventually(lambda: not any(map(is_running, workers)), 30)


def own_pid(worker):
    return os.getpid()


def signal_itself(number, worker):
    os.kill(os.getpid(), number)


def halt(worker):
    worker.metrics.transaction("committed")
    raise Halt(Reason.DENIED, "No.")


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))  # For the jobs above.
    settings = load_settings(None, ["workers=2", "source.uri=db"], variables=False)
    with closing(Workers(settings, Metrics("t"))) as workers:
        yield workers


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "did not answer")]
)
def test_a_worker_that_dies_or_hangs_is_replaced(workers, number, message):
    first = workers.submit(own_pid).result()
    workers._timeout, usual = 1, workers._timeout
    with pytest.raises(WorkerLost, match=f"{first} {message}"):
        workers.submit(partial(signal_itself, number)).result()
    workers._timeout = usual
    assert workers.submit(own_pid).result() not in (first, os.getpid()) and not is_running(first)


def test_the_connector_does_the_work_of_a_failed_job_and_errors_keep_their_place(workers, done):
    def items():
        yield from (own_pid, partial(signal_itself, signal.SIGKILL), halt, None, own_pid)
        raise Halt(Reason.CORRUPT, "Damaged.")

    found = []
    with pytest.raises(Halt, match="Damaged"):
        for _, result in workers.ahead(items(), lambda job: job):
            found.append(result is not None)
    assert found == [True, False, False, False, True]
    assert Samples(workers._metrics.text().decode())("transactions_total", outcome="committed") == 1
