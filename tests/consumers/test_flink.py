"""Real Flink SQL jobs on the topics, declared by nothing but what `omnifeed ddl` prints."""

import json
import re
import shutil
import zipfile
from decimal import Decimal

import lance
import numpy as np
import pyarrow as pa
import pytest

from tests.consumers import java
from tests.consumers.tables import expected_rows, write_every_type
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.registry import Apicurio
from tests.support.tables import merge, write
from tests.support.topics import Published

pytestmark = [pytest.mark.systems, pytest.mark.flink, pytest.mark.timeout(900)]

# The jobs are streaming ones. This only lets them end.
TO_THE_END = "/*+ OPTIONS('scan.bounded.mode' = 'latest-offset') */"
TOTALS = f"SELECT COUNT(*) AS people, SUM(age) AS years FROM Person {TO_THE_END}"


@pytest.fixture(scope="module")
def flink(tmp_path_factory):
    """Runs statements in one session, and gives each query's final table."""
    job = java.compiled("Job", java.flink_jars(), tmp_path_factory.mktemp("flink"))
    return lambda *statements: [final(log) for log in job("".join(f"{each};\n" for each in statements))]


def final(changelog):
    """Applies a changelog as a sink would. To retract a row that is not there is an error."""
    rows = []
    for kind, row in changelog:
        (rows.append if kind.startswith("+") else rows.remove)(row)
    return rows


def declare(connector):
    """The connector's tables, in a database of their own."""
    ddl = connector("ddl", "--for", "flink").stdout
    return f"CREATE DATABASE `{connector.name}`;\nUSE `{connector.name}`;\n{ddl}"


def select(table):
    return f"SELECT * FROM `{table}` {TO_THE_END}"


def by_id(rows):
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def exported(recording):
    """By type. Java leaves out a fraction of a second that is zero."""
    state = {type: rows for (_, type), rows in recording.state().items()}
    return json.loads(json.dumps(state).replace('.000Z"', 'Z"'))


def totals(recording):
    people = recording.state()["node", "Person"].values()
    return [{"people": len(people), "years": sum(person["age"] or 0 for person in people)}]


@pytest.mark.parametrize(("graph", "busiest"), [("basics", "Person"), ("types", "Every")])
def test_the_final_tables_equal_the_engines_export(graph, busiest, flink, recorded, kafka, name):
    recording = recorded(graph)
    types, expected = sorted({c["type"]["name"] for c in recording.changes()}), exported(recording)
    changes = Connector(recording.graph, kafka.brokers, name)
    upserts = Connector(recording.graph, kafka.brokers, f"{name}-upsert", {"format": "upsert"})
    for connector in (changes, upserts):
        connector.once("--start", "beginning")
    tables = flink(declare(changes), *map(select, types), declare(upserts), select(busiest))
    assert expected.keys() <= set(types)
    assert list(map(by_id, tables)) == [expected.get(type, {}) for type in (*types, busiest)]


def test_the_extremes_of_every_property_type_and_every_arrow_type_arrive_whole(
    flink, recorded, kafka, name, tmp_path
):
    types = recorded("types")
    Player(types.graph).play(until=2)
    graph = Connector(types.graph, kafka.brokers, name)
    write_every_type(tmp_path / "every.lance")
    table = Connector(tmp_path / "every.lance", kafka.brokers, f"{name}-table", {"source.key": ["n"]})
    for connector in (graph, table):
        connector.once()
    nodes, rows = flink(declare(graph), select("Every"), declare(table), select("every"))

    (full,) = (c["after"] for c in types.changes() if (c["id"], c["op"]) == ("full", "insert"))
    times = {"dt": "2024-02-29T12:34:56.789Z", "ldt": ["1969-12-31T23:59:59.999Z", "2030-01-01T00:00:00Z"]}
    read, vector = by_id(nodes)["full"], full["properties"].pop("v")
    assert (np.float32(read.pop("v")) == np.float32(vector)).all()  # Java prints the least float otherwise.
    assert read == {"id": "full"} | full["properties"] | times
    assert sorted(rows, key=lambda row: row["n"]) == expected_rows("in_flink")


def test_a_count_and_a_sum_stay_right_after_a_resnapshot_and_a_gap(flink, recorded, kafka, name, tmp_path):
    basics = recorded("basics")
    player, again = Player(basics.graph), Connector(basics.graph, kafka.brokers, name)
    player.play(until=8)
    again.once()
    player.play(until=12)
    again.once()
    again("resnapshot")
    player.play()
    again.once()

    cleanup, live = recorded("cleanup"), tmp_path / "crm.omni"
    gap = Connector(live, kafka.brokers, f"{name}-gap", {"on_gap": "resnapshot"})
    for stage in ("early.omni", "graph.omni"):
        shutil.rmtree(live, ignore_errors=True)
        shutil.copytree(cleanup.folder / stage, live)
        gap.once()
    recovery = [e for e in Published(gap).events("node.Person") if e["source"].get("reason") == "gap"]
    assert {event["op"] for event in recovery} == {"r", "d"}

    careless = "SET 'table.exec.source.cdc-events-duplicate' = 'false'"
    after_gap, after_resnapshot, doubled = flink(
        declare(gap), TOTALS, declare(again), TOTALS, careless, TOTALS
    )
    assert after_gap == totals(cleanup)
    assert after_resnapshot == totals(basics)
    assert doubled[0]["people"] > after_resnapshot[0]["people"]


def test_tables_declared_at_the_head_read_a_history_of_schema_changes(flink, recorded, kafka, name):
    schema = recorded("schema")
    connector = Connector(schema.graph, kafka.brokers, name, {"start": "beginning"})
    connector.once()
    expected = exported(schema)
    assert list(map(by_id, flink(declare(connector), *map(select, expected)))) == list(expected.values())


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Apicurio(tmp_path_factory.mktemp("registry")) as registry:
        yield registry.wait_ready()


# Each column's one value, and how Flink gives it back from Avro.
IN_AVRO = {
    "unit price": (pa.array([Decimal("-12.34")], pa.decimal128(6, 2)), Decimal("-12.34")),
    "small": (pa.array([-128], pa.int8()), -128),
    "huge": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
    "day": (pa.array([-1], pa.date32()), "1969-12-31"),
    "millis": (pa.array([1], pa.timestamp("ms")), "1970-01-01T00:00:00.001"),
    "micros": (pa.array([1], pa.timestamp("us")), 1),
    "clock": (pa.array([86_399], pa.time32("s")), "23:59:59"),
    "wait": (pa.array([5], pa.duration("s")), 5),
    "raw": (pa.array([b"\xff\0"]), b"\xff\0"),
    "tags": (pa.array([["é", None]]), ["é", None]),
    "vector": (pa.array([[0.5, 2.0]], pa.list_(pa.float32(), 2)), [0.5, 2.0]),
    "point": (pa.array([{"x": 1}]), '{"x":1}'),
}


def test_both_avro_formats_are_read_through_a_real_registry(flink, registry, kafka, name, tmp_path):
    def rows(id):
        return {"id": [id]} | {column: values for column, (values, _) in IN_AVRO.items()}

    path, connectors = tmp_path / "t.lance", []
    for id in (1, 2, 3):
        write(path, rows(id))
    for format in ("debezium-avro", "upsert-avro"):
        settings = {"source.key": ["id"], "format": format, "schema_registry.url": registry.url}
        connectors.append(Connector(path, kafka.brokers, f"{name}-{format}", settings))
        connectors[-1].once()
    lance.dataset(path).add_columns({"n": "id * 2"})
    lance.dataset(path).delete("id = 3")
    merge(path, rows(2) | {"n": [7]})
    for connector in connectors:
        connector("check")
        connector.once()
    tables = flink(*(statement for each in connectors for statement in (declare(each), select("t"))))
    row = {column.replace(" ", "_u0020"): read for column, (_, read) in IN_AVRO.items()}
    assert list(map(by_id, tables)) == [{id: row | {"id": id, "n": n} for id, n in ((1, 2), (2, 7))}] * 2


@pytest.mark.parametrize(
    ("old", "new"),
    [(pa.decimal128(6, 2), pa.decimal128(8, 4)), (pa.duration("s"), pa.duration("ms"))],
    ids=str,
)
def test_a_real_registry_does_not_take_a_new_meaning_for_the_old_schema(
    old, new, registry, kafka, name, tmp_path
):
    write(path := tmp_path / "t.lance", {"id": [1], "x": pa.array([12], old)})
    settings = {"source.key": ["id"], "format": "upsert-avro", "schema_registry.url": registry.url}
    (connector := Connector(path, kafka.brokers, name, settings)).once()
    write(path, {"id": [1], "x": pa.array([13], new)}, "overwrite")
    assert "does not see that change" in connector.once(status=3).messages


@pytest.mark.parametrize(("rule", "status"), [("BACKWARD_TRANSITIVE", 3), ("BACKWARD", 0)])
def test_check_agrees_with_a_real_registry_about_an_older_version(
    rule, status, registry, kafka, name, tmp_path
):
    registry.request("PUT", "config", {"compatibility": rule}).raise_for_status()
    settings = {"source.key": ["id"], "format": "upsert-avro", "schema_registry.url": registry.url}
    connector = Connector(path := tmp_path / "t.lance", kafka.brokers, name, settings)
    for columns in ({"x": [1]}, {"y": [2]}):
        write(path, {"id": [1]} | columns, "overwrite")
        connector.once()
    write(path, {"id": [1], "x": ["one"]}, "overwrite")
    for command in ("check", "run --once"):
        refused = "refuses a new schema" in connector(*command.split(), status=status).messages
        assert refused == bool(status)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_the_login_module_is_one_that_flinks_kafka_connector_has(mechanism, recorded):
    client = {"kafka.client": {"security.protocol": "SASL_SSL", "sasl.mechanism": mechanism}}
    ddl = omnifeed("ddl", "--for", "flink", recorded("basics").graph, settings=client).stdout
    (module,) = set(re.findall(r"'(\S+) required ", ddl))
    (jar,) = (jar for jar in java.flink_jars() if jar.name.startswith("flink-sql-connector-kafka"))
    with zipfile.ZipFile(jar) as classes:
        assert module.replace(".", "/") + ".class" in classes.namelist()
