"""The files in examples/."""

import json
import random
import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from confluent_kafka import OFFSET_END, TopicPartition

from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.kafka import Record, admin
from tests.support.processes import Server, free_port
from tests.support.tools import ROOT, program
from tests.support.topics import Published

EXAMPLES = ROOT / "examples"
SCRIPT = EXAMPLES / "to_sqlite.py"
SERVICES = yaml.safe_load((EXAMPLES / "compose.yaml").read_text())["services"]


def entities(db):
    state = {}
    for stream, key, image in db.execute("SELECT * FROM entities"):
        state.setdefault(tuple(stream.split(".")), {})[json.loads(key)["id"]] = json.loads(image)
    return state


def states(recording):
    """The engine's state after each commit that changed something, from the empty one on."""
    found, state = [{}], {}
    for step in filter(lambda step: step["changes"], recording.steps()):
        state = {type: dict(rows) for type, rows in state.items()}
        for change in (c for c in recording.changes() if c["cause"] == step["cause"]):
            rows = state.setdefault((change["kind"], change["type"]["name"]), {})
            rows.pop(change["id"], None)
            if after := change.get("after"):
                ends = dict(zip(("src", "dst"), after.get("endpoints", {}).values(), strict=False))
                rows[change["id"]] = {"id": change["id"], **ends, **after["properties"]}
        found.append({type: rows for type, rows in state.items() if rows})
    return found


def shuffled(records, seed):
    """As messages, in any order that keeps each partition's own."""
    queues = {}
    for record in records:
        queues.setdefault((record.topic, record.partition), []).append(record)
    turns = [(record.topic, record.partition) for record in records]
    random.Random(seed).shuffle(turns)
    for record in (queues[turn].pop(0) for turn in turns):
        fields = ("topic", "partition", "offset", "key", "value")
        yield SimpleNamespace(**{field: partial(getattr, record, field) for field in fields})


def test_however_partitions_interleave_sqlite_holds_only_states_that_the_graph_had(recorded, kafka, name):
    basics, example = recorded("basics"), SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    settings = {"start": "beginning", "kafka.max_transaction_events": 4}
    connector = Connector(basics.graph, kafka.brokers, name, settings)
    connector.once()
    connector("resnapshot")
    published, history = Published(connector), states(basics)
    history.append(basics.state())
    records = [r for each in (*published.data.values(), published.topics["transaction"]) for r in each]
    seen = set()
    for seed in range(20):
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript(example.SCHEMA)
            for message in shuffled(records, seed):
                example.stage(db, message)
                example.apply_complete(db)
                (applied,) = db.execute("SELECT count(*) FROM commits WHERE applied").fetchone()
                assert entities(db) == history[applied]
                seen.add(applied)
            assert db.execute("SELECT * FROM pending").fetchall() == []
    assert len(seen) > len(history) / 2
    assert max(seen) == len(history) - 1


def mirror(connector, database):
    return Server(
        [sys.executable, SCRIPT, connector.brokers, connector.name, database], database.with_suffix(".log")
    )


def stored(database):
    with closing(sqlite3.connect(database)) as db:
        try:
            return entities(db)
        except sqlite3.OperationalError:  # The table has not been made yet.
            return None


def test_the_mirror_finds_new_topics_and_goes_on_after_a_kill(recorded, kafka, name, tmp_path):
    basics, database = recorded("basics"), tmp_path / "crm.db"
    player, history = Player(basics.graph), states(basics)
    connector = Connector(basics.graph, kafka.brokers, name, {"start": "beginning"})
    with mirror(connector, database) as running:
        running.wait_until(lambda: stored(database) == {}, "it started")
        player.play(until=4)
        connector.once()
        running.wait_until(lambda: stored(database) == history[3], "it applied three commits")
    player.play()
    connector.once()
    with mirror(connector, database) as running:
        running.wait_until(lambda: stored(database) == basics.state(), "it caught up")


def test_the_mirror_stops_when_markers_have_expired(recorded, kafka, name, tmp_path):
    connector, client = Connector(recorded("basics").graph, kafka.brokers, name), admin(kafka.brokers)
    connector.once()
    Published(connector)  # Waits until the transaction has ended.
    (deleted,) = client.delete_records([TopicPartition(f"{name}.transaction", 0, OFFSET_END)]).values()
    deleted.result()
    with mirror(connector, tmp_path / "crm.db") as running:
        assert running.process.wait(120) == 1
        assert f"Kafka has deleted records of {name}.transaction" in running.output()
    assert stored(tmp_path / "crm.db") == {}


def test_the_mirror_refuses_another_format():
    row = Record("crm.node.Person", 0, 0, b'{"id":"ada"}', b'{"id":"ada"}', {}, 0)
    with pytest.raises(SystemExit, match="format: debezium"):
        runpy.run_path(str(SCRIPT))["stage"](None, *shuffled([row], 0))


def mounts(service):
    """Where each file or folder of the checkout appears in the container."""
    pairs = (volume.removesuffix(":ro").rsplit(":", 1) for volume in SERVICES[service]["volumes"])
    return {Path(inside): EXAMPLES / outside for outside, inside in pairs}


def test_the_compose_services_find_each_other_and_their_files(tmp_path):
    def outside(service, path):
        (found,) = (
            o / Path(path).relative_to(i) for i, o in mounts(service).items() if Path(path).is_relative_to(i)
        )
        assert found.exists()
        return found

    def provisioned(kind):
        (file,) = outside("grafana", f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(file.read_text())

    assert provisioned("datasources")["datasources"][0]["url"] == "http://prometheus:9090"
    home = outside("grafana", SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == outside("grafana", provisioned("dashboards")["providers"][0]["options"]["path"])

    for inside, file in mounts("prometheus").items():
        shutil.copy(file, tmp_path / inside.name)
    subprocess.run([program("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    listen = SERVICES["omnifeed"]["environment"]["OMNIFEED_METRICS_LISTEN"]
    assert job["static_configs"] == [{"targets": [listen.replace("0.0.0.0", "omnifeed")]}]
    assert all(port.startswith("127.0.0.1:") for each in SERVICES.values() for port in each.get("ports", ()))


def test_the_compose_connector_runs(recorded, kafka, name, monkeypatch):
    basics, service = recorded("basics"), SERVICES["omnifeed"]
    inside = SERVICES["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"].split("INSIDE://")[1]
    (graph,) = mounts("omnifeed")
    here = {str(graph): basics.graph, inside: kafka.brokers, "crm": name}
    assert here.keys() <= set(service["command"])
    for variable, value in service["environment"].items():
        monkeypatch.setenv(variable, value.replace("0.0.0.0:9464", f"127.0.0.1:{free_port()}"))
    result = omnifeed(*(here.get(word, word) for word in service["command"]), "--once")
    assert "is ignored" not in result.messages
    assert Published(Connector(basics.graph, kafka.brokers, name)).check().state() == basics.state()
