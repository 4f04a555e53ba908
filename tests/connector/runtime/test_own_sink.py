"""examples/sqlite_sink.py: a sink of one's own gets status, retries and metrics from the runner."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from tests.support.processes import free_port
from tests.support.tables import write
from tests.support.tools import ROOT

EXAMPLE = ROOT / "examples/sqlite_sink.py"
PROGRAM = f"""
import runpy, sys
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
assert "confluent_kafka" not in sys.modules
"""


def until(condition):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(ConnectionError, sqlite3.OperationalError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 100


def test_each_change_arrives_once_through_an_outage_and_a_kill(tmp_path):
    table, database, port = tmp_path / "t.lance", tmp_path / "changes.db", free_port()
    settings = {"source": {"uri": str(table), "key": ["id"]}, "metrics": {"listen": f"127.0.0.1:{port}"}}
    (tmp_path / "omnifeed.yaml").write_text(json.dumps(settings))

    @contextmanager
    def running():
        with subprocess.Popen(
            [sys.executable, "-c", PROGRAM, tmp_path / "omnifeed.yaml", database]
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def get(path):
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode().strip()

    def metric(name, label=""):
        return sum(map(float, re.findall(rf"^omnifeed_{name}{{.*{label}.*}} (\S+)$", get("/metrics"), re.M)))

    def ids():
        with closing(sqlite3.connect(database)) as db:
            return [json.loads(after)["id"] for (after,) in db.execute("SELECT after FROM changes")]

    write(table, {"id": [1, 2]})
    with running():
        until(lambda: get("/readyz") == "ok" and ids() == [1, 2])
        with closing(sqlite3.connect(database)) as other:
            other.execute("BEGIN IMMEDIATE")
            write(table, {"id": [3]})
            until(lambda: metric("errors_total", 'kind="sink"') >= 2 and metric("lag_commits") == 1)
            assert get("/readyz") == "the sink is unreachable"
        until(lambda: get("/readyz") == "ok" and metric("lag_commits") == 0 and metric("events_total") == 3)
    write(table, {"id": [4]})
    with running() as process:
        until(lambda: get("/readyz") == "ok" and 4 in ids())
        process.terminate()
        assert process.wait(60) == 0
    assert ids() == [1, 2, 3, 4]
