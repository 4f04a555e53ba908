"""The Avro formats, with a stand-in for the registry. Records are read by Confluent's deserializer."""

import base64
import json
import re
import subprocess
import sys
from contextlib import ExitStack
from decimal import Decimal

import lance
import numpy as np
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.settings.load import load_settings
from omnifeed.store.errors import Halt, Unreachable, UsageError
from tests.connector.formats.test_avro_encoder import TYPES
from tests.connector.ops.test_verify import differences, produce
from tests.connector.pipeline.plain_tables.test_types import CASES, rows
from tests.consumers.secured import certificate
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.kafka import read_topic
from tests.support.memory import InMemory
from tests.support.registry import StandInRegistry, reader
from tests.support.tables import changes, merge, summary, write

TOPIC = "crm.table.t"


@pytest.fixture
def registry():
    with ExitStack() as stack:
        registry = stack.enter_context(StandInRegistry())
        registry.read = stack.enter_context(reader(registry.url))
        registry.settings = {"format": "debezium-avro", "schema_registry.url": registry.url}
        yield registry


@pytest.fixture
def path(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1, 2, 3], "a b": ["x\n", "y", "z"]})
    return path


def follow(path, registry, settings=None):
    return InMemory(path, {"source.key": ["id"], **registry.settings, **(settings or {})})


def events(connector, registry, start=0, topic=TOPIC):
    return [registry.read(record.value) for record in connector.topics[topic][start:] if record.value]


def clean_up(path):
    dataset = lance.dataset(path)
    dataset.cleanup_old_versions(retain_versions=1, delete_unverified=True)


def as_in_connect_json(value, schema):
    if value is None or (isinstance(value, float) and not np.isfinite(value)):
        return None
    if schema["type"] == "struct":
        return {f["field"]: as_in_connect_json(value[f["field"]], f) for f in schema["fields"]}
    if schema["type"] == "array":
        return [as_in_connect_json(item, schema["items"]) for item in value]
    if isinstance(value, Decimal):
        sign, digits, _ = value.as_tuple()
        unscaled = int("".join(map(str, digits))) * (-1) ** sign
        value = unscaled.to_bytes((unscaled + (unscaled < 0)).bit_length() // 8 + 1, "big", signed=True)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return float(str(np.float32(value))) if schema["type"] == "float" else value


def assert_same_as_connect_json(source, registry, settings):
    avro, text = (
        InMemory(source, registry.settings | settings | {"format": f})
        for f in ("debezium-avro", "debezium-schema")
    )
    avro.run()
    text.run()
    assert avro.published.data.keys() == text.published.data.keys() != set()
    for topic, records in text.published.data.items():
        for ours, theirs in zip(avro.published.data[topic], records, strict=True):
            for written, wrapper in ((ours.key, theirs.key), (ours.value, theirs.value)):
                if wrapper is None:
                    assert written is None
                    continue
                schema, payload = json.loads(wrapper).values()
                read = registry.read(written)
                if "op" in payload:
                    payload["source"] = {"reason": None, "omitted": None} | payload["source"]
                    payload["ts_ms"] = read["ts_ms"]
                assert as_in_connect_json(read, schema) == payload


@pytest.mark.parametrize("graph", ["types", "basics", "schema"])
@pytest.mark.slow
def test_graphs_and_views_have_the_events_of_connect_json(recorded, registry, graph):
    views = {"views": {"friends": {"path": ["Knows"]}}} if graph == "basics" else {}
    assert_same_as_connect_json(recorded(graph).graph, registry, {"start": "beginning", **views})


@pytest.mark.parametrize("settings", [{"start": "beginning"}, {"start": "snapshot"}, {"lists": "json"}])
@pytest.mark.slow
def test_every_type_of_a_plain_table_has_the_value_of_connect_json(tmp_path, registry, settings):
    cases = {name.replace(" ", "_"): case for name, case in CASES.items()}
    write(path := tmp_path / "t.lance", rows(cases, {1: 0, 2: None, 3: 1, 4: 0}))
    lance.dataset(path).delete("id = 4")
    assert_same_as_connect_json(path, registry, {"source.key": ["id"], **settings})


def test_schemas_have_debeziums_names_and_keep_a_forbidden_name(tmp_path, registry):
    columns = {"id": [1], "a b": pa.array([1], pa.date32()), "v": pa.array([[1]], pa.list_(pa.float32(), 1))}
    write(path := tmp_path / "t.lance", columns)
    follow(path, registry).run()
    (key,), (envelope,) = registry.versions(f"{TOPIC}-key"), registry.versions(f"{TOPIC}-value")
    assert (key["name"], key["fields"]) == (f"{TOPIC}.Key", [{"name": "id", "type": "long"}])
    _, date, vector = envelope["fields"][0]["type"][1]["fields"]
    assert (date["name"], date["omnifeed.name"], date["default"]) == ("a_u0020b", "a b", None)
    assert date["type"][1]["connect.name"] == "io.debezium.time.Date"
    assert vector["type"][1]["connect.name"] == "io.debezium.data.FloatVector"


def test_double_vectors_are_so_in_both_kinds_of_schema(tmp_path, registry):
    write(path := tmp_path / "t.lance", {"id": [1], "v": pa.array([[0.1]], pa.list_(pa.float32(), 1))})
    (connector := follow(path, registry, {"vectors": "double"})).run()
    assert events(connector, registry)[0]["after"]["v"] == [float(np.float32(0.1))]
    vector = registry.versions(f"{TOPIC}-value")[0]["fields"][0]["type"][1]["fields"][1]["type"][1]
    assert (vector["connect.name"], vector["items"]) == ("io.debezium.data.DoubleVector", "double")
    (record,) = changes(path, "--format", "debezium-schema", settings={"vectors": "Double"}).lines
    vector = record["schema"]["fields"][1]["fields"][1]
    assert (vector["name"], vector["items"]["type"]) == ("io.debezium.data.DoubleVector", "double")


def test_a_key_keeps_its_bytes_though_the_registry_would_give_its_schema_a_new_id(path, registry):
    (connector := follow(path, registry)).run()
    registry.subjects.clear()  # As when they are deleted, and the ids still resolve.
    lance.dataset(path).add_columns({"n": "id * 2"})
    connector.run()
    keys = [record.key for record in connector.topics[TOPIC]]
    assert keys[3:] == keys[:3] == [b"\0\0\0\0\1" + bytes([2 * id]) for id in (1, 2, 3)]
    assert [(e["before"]["n"], e["after"]["n"]) for e in events(connector, registry, 3)] == [
        (None, 2),
        (None, 4),
        (None, 6),
    ]


def test_a_key_may_have_a_null_part(tmp_path, registry):
    write(path := tmp_path / "t.lance", {"id": [1, 1], "part": ["a", None]})
    (connector := follow(path, registry, {"source.key": ["id", "part"]})).run()
    assert {registry.read(record.key)["part"] for record in connector.topics[TOPIC]} == {"a", None}


@pytest.mark.slow
def test_a_before_image_keeps_the_columns_of_its_own_version(path, registry):
    (connector := follow(path, registry, {"on_schema_change": "announce"})).run()
    write(path, {"id": [1], "n": [7]}, "overwrite")
    connector.run()
    update = events(connector, registry, 3)[0]
    assert (update["before"], update["after"]) == ({"id": 1, "a_u0020b": "x\n"}, {"id": 1, "n": 7})


def test_a_refused_schema_halts_with_nothing_written_and_is_no_bad_row(path, registry):
    (connector := follow(path, registry, {"on_bad_row": "dead_letter"})).run()
    registry.refusing = True
    lance.dataset(path).add_columns({"n": "id * 2"})
    with pytest.raises(Halt, match=f"subject {TOPIC}-value.*incompatible.*/config/{TOPIC}-value"):
        connector.run()
    assert len(connector.topics[TOPIC]) == 3
    assert "crm.dead-letter" not in connector.topics
    registry.refusing = False
    connector.run()
    assert summary(events(connector, registry)) == "r1 r2 r3 u1 u2 u3"


def test_a_registry_that_is_down_makes_no_stored_record_foreign(path, registry):
    (connector := follow(path, registry, {"on_gap": "diff"})).run()
    merge(path, {"id": [2, 4], "a b": ["new", "w"]})
    lance.dataset(path).delete("id = 3")
    clean_up(path)
    registry.status = 503
    with pytest.raises(Unreachable, match="Schema Registry"):
        connector.run()
    registry.status = None
    connector.run()
    found = events(connector, registry, 3)
    assert summary(found) == "u2 d3 c4"
    assert (found[0]["before"]["a_u0020b"], found[0]["after"]["a_u0020b"]) == ("y", "new")
    assert {event["source"]["reason"] for event in found} == {"gap"}


def test_a_gap_that_hides_an_added_column_or_a_nan_is_diffed(tmp_path, registry):
    write(path := tmp_path / "t.lance", {"id": [1, 2, 3], "x": [None, 0.0, float("nan")]})
    (connector := follow(path, registry, {"on_gap": "diff"})).run()
    for _ in range(2):
        write(
            path,
            {"id": [1, 2, 3], "x": [float("nan"), 0.0, float("nan")], "n": [None, b"\n", None]},
            "overwrite",
        )
    clean_up(path)
    connector.run()
    assert summary(events(connector, registry, 3)) == "u1 u2"


def test_a_table_without_a_key_is_reconciled_by_its_counts(tmp_path, registry):
    write(path := tmp_path / "t.lance", {"id": [1, 1, 2]})
    (connector := follow(path, registry, {"source.key": "none", "on_gap": "diff"})).run()
    for _ in range(2):
        write(path, {"id": [1, 2, 2]}, "overwrite")
    clean_up(path)
    connector.run()
    assert sorted(summary(events(connector, registry, 3)).split()) == ["c2", "d1"]


def test_the_size_limit_counts_avros_bytes(tmp_path, registry):
    vectors = pa.array([[1 / 3] * 300] * 2, pa.list_(pa.float32(), 300))
    write(path := tmp_path / "t.lance", {"id": [1, 2], "v": vectors, "long text": ["a", "b" * 1500]})
    connector = follow(path, registry)
    connector.max_bytes = 2000  # JSON would take 3,300 bytes for the vector alone.
    with pytest.raises(Halt, match=r"The record for t .*2.* allows 2,000"):
        connector.copy().run()
    (letters := connector.copy()).run({"on_bad_row": "dead_letter"})
    assert [letter["key"] for letter in letters.published.values("dead-letter")] == [{"id": 2}]
    connector.run({"on_oversized": "omit"})
    whole, cut = events(connector, registry)
    assert (whole["source"]["omitted"], cut["source"]["omitted"]) == (None, ["long text"])
    assert (cut["after"]["long_u0020text"], len(cut["after"]["v"]), cut["source"]["snapshot"]) == (
        None,
        300,
        "last",
    )
    lance.dataset(path).delete("id = 2")
    write(path, {"id": [3], "v": vectors[:1], "long text": ["c"]})
    clean_up(path)
    connector.run({"on_oversized": "omit", "on_gap": "diff"})
    assert [e["source"]["omitted"] for e in events(connector, registry, 2)] == [["long text"], None]


def test_tls_and_a_login_whose_password_is_never_shown(path, tmp_path):
    authority, both = certificate(tmp_path, "registry")
    with StandInRegistry(certificate=both, login="feed:s3/cr@t") as registry:
        registry.settings = {"format": "debezium-avro", "schema_registry.url": registry.url}
        trusting = {"schema_registry.ssl.ca.location": str(authority)}
        with pytest.raises(Halt, match=r"not trusted.*ssl\.ca\.location"):
            follow(path, registry).run()
        with pytest.raises(Halt, match="denied access") as denied:
            follow(path, registry, trusting | {"schema_registry.basic.auth.user.info": "feed:hunter22"}).run()
        assert "hunter22" not in str(denied.value)
        follow(
            path, registry, trusting | {"schema_registry.url": registry.url.replace("//", "//feed:s3/cr@t@")}
        ).run()
        assert len(registry.schemas) == 2


def test_settings_as_people_write_them(monkeypatch):
    wanted = {"url": "https://r:8081", "basic.auth.user.info": "me:[pass"}
    assert load_settings({"Schema-Registry": " HTTPS://me:%5Bpass@r:8081/"}).schema_registry == wanted
    given = ["schema_registry.url=https://r:8081", "schema_registry.basic.auth.user.info=me:[pass"]
    assert load_settings(None, given).schema_registry == wanted
    monkeypatch.setenv("OMNIFEED_SCHEMA_REGISTRY_URL", "https://r:8081")
    monkeypatch.setenv("OMNIFEED_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO", "me:[pass")
    assert load_settings().schema_registry == wanted
    assert "[pass" not in repr(load_settings())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schema_registry.url": None}, "needs a Schema Registry"),
        ({"schema_registry.url": "registry:8081"}, "https://host:port"),
        ({"schema_registry.pasword": "x"}, "Unrecognized properties: pasword"),
        ({"schema_registry.timeout": "soon"}, "schema_registry is not valid"),
        ({"schema_registry.ssl.ca.location": "missing.pem"}, "No such file"),
        ({"format": "upsert-avro", "kafka.tombstones": False}, "needs tombstones"),
        ({"format": "upsert-avro", "source.key": "none"}, "has no key"),
    ],
)
@pytest.mark.slow
def test_settings_that_cannot_work_are_refused(path, registry, settings, message):
    with pytest.raises(UsageError, match=message):
        follow(path, registry, settings).run()


def test_a_missing_extra_is_named(path, registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastavro", None)
    monkeypatch.delitem(sys.modules, "omnifeed.connector.formats.avro.serializer", raising=False)
    with pytest.raises(UsageError, match=r"pip install 'omnifeed\[avro\]'"):
        follow(path, registry).run()


@pytest.mark.slow
def test_the_extra_is_not_imported_until_it_is_used():
    modules = "omnifeed.connector.cli.run, omnifeed.connector.cli.ddl, omnifeed.connector.cli.verify"
    program = f"import sys, {modules}; sys.exit(any('fastavro' in m or 'schema_registry' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_changes_prints_the_same_envelope_as_json(path):
    printed = changes(path, "--format", "upsert-avro")
    assert printed.lines == changes(path, "--format", "upsert").lines
    assert "printed as upsert" in printed.messages


@pytest.mark.parametrize("envelope", ["debezium", "upsert"])
def test_changes_prints_keys_and_dead_letters_as_json_and_resumes_without_a_registry(tmp_path, envelope):
    write(path := tmp_path / "t.lance", {"id": [1, 2, None]})

    def printed(format):
        settings = {"format": format, "on_bad_row": "dead_letter"}
        lines = changes(path, "--keys", "--state", tmp_path / format, settings=settings).lines
        return [(line["topic"], line["key"], line["value"] and sorted(line["value"])) for line in lines]

    assert (first := printed(f"{envelope}-avro")) == printed(envelope)
    assert sorted(topic for topic, _, _ in first) == ["t.dead-letter", "t.table.t", "t.table.t"]
    lance.dataset(path).delete("id = 1")
    assert (second := printed(f"{envelope}-avro")) == printed(envelope)
    assert second[-1] == ("t.table.t", {"id": 1}, None)


@pytest.mark.parametrize("key", [["id"], "none"])
def test_subscribe_takes_the_settings_of_an_avro_connector_and_asks_no_registry(path, registry, key):
    registry.status = 503
    settings = {"source": {"key": key}, "format": "upsert-avro", "schema_registry": {"url": registry.url}}
    with subscribe(path, follow=False, settings=settings) as batches:
        assert sorted(id for batch in batches for id in batch.upserts["id"].to_pylist()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("format", "key"), [("debezium-avro", ["id"]), ("upsert-avro", ["id"]), ("debezium-avro", "none")]
)
def test_dead_letters_are_json_and_verify_and_a_gap_allow_for_them(
    tmp_path, registry, kafka, name, format, key
):
    def rows(ids, seconds):
        return {"id": pa.array(ids, pa.int64()), "at": pa.array(seconds, pa.timestamp("s"))}

    write(path := tmp_path / "t.lance", rows([1, 2, None], [0, 2**62, 0]))
    settings = {"format": format, "source.key": key, "on_bad_row": "dead_letter", "on_gap": "diff"}
    connector = Connector(path, kafka.brokers, name, registry.settings | settings)
    connector.once()
    letters = [record.json()["reason"] for record in read_topic(kafka.brokers, f"{name}.dead-letter")]
    assert sorted(letters) == (["unencodable"] if key == "none" else ["null_key", "unencodable"])
    connector("verify")
    for _ in range(2):
        write(path, rows([2, 3, None], [5, 2**62, 0]), "overwrite")
    clean_up(path)
    connector.once()
    connector("verify")
    held = {}
    for record in read_topic(kafka.brokers, f"{name}.table.t"):
        value = registry.read(record.value)
        held[json.dumps(registry.read(record.key))] = value and value.get("after", value)
    assert {row["id"]: row["at"] for row in held.values() if row} == {2: 5000} | (
        {None: 0} if key == "none" else {}
    )


def test_ddl_declares_as_text_exactly_the_lists_that_are_json(tmp_path, registry):
    lists = {f"c{at}": pa.nulls(1, pa.list_(type)) for at, type in enumerate(TYPES) if type != pa.null()}
    write(
        path := tmp_path / "t.lance",
        {"id": [1], "nested": pa.nulls(1, pa.list_(pa.list_(pa.int8())))} | lists,
    )
    (connector := follow(path, registry, {"lists": "JSON", "format": "upsert-avro"})).run()
    fields = registry.versions(f"{TOPIC}-value")[0]["fields"][1:]
    as_json = [field["name"] for field in fields if field["type"][1]["type"] == "string"]
    sql = omnifeed("ddl", "--for", "flink", settings=connector.settings).stdout
    assert re.findall(r"`(\w+)` STRING,", sql) == as_json
    assert 0 < len(as_json) < len(fields)


def test_ddl_declares_avros_fields_and_no_password(tmp_path):
    types = {"at": pa.timestamp("us"), "a b": pa.list_(pa.date32()), "s": pa.struct({"a": pa.int8()})}
    write(
        path := tmp_path / "t.lance", {"id": [1]} | {name: pa.nulls(1, type) for name, type in types.items()}
    )
    settings = {
        "source.key": ["id"],
        "format": "upsert-avro",
        "schema_registry": "https://me:hunter22@r:8081",
    }
    sql = omnifeed("ddl", path, "--for", "flink", settings=settings).stdout
    assert "`at` BIGINT,\n  `a_u0020b` ARRAY<DATE>,\n  `s` STRING," in sql
    assert "'key.avro-confluent.url' = 'https://r:8081'" in sql
    assert "hunter22" not in sql


@pytest.mark.parametrize("format", ["debezium-avro", "upsert-avro"])
def test_check_and_verify_register_nothing_and_a_repair_mends(recorded, registry, kafka, name, format):
    Player(graph := recorded("basics").graph).play(until=3)
    settings = registry.settings | {"format": format, "select.types": ["Person"]}
    connector, topic = Connector(graph, kafka.brokers, name, settings), f"{name}.node.Person"
    assert registry.url in connector("check").stdout
    assert not registry.schemas
    connector.once()
    held = {record.key: record.value for record in read_topic(kafka.brokers, topic)}
    changed = next(key for key, value in held.items() if b"Ada" in value)
    lost = next(key for key in held if key != changed)
    ghost, foreign = changed[:5] + b"\x0aghost", b"\0\0\0\0\x63?"
    damage = [
        (changed, held[changed].replace(b"Ada", b"Eve")),
        (lost, None),
        (ghost, held[changed]),
        (foreign, foreign),
    ]
    produce(kafka.brokers, topic, damage)
    subjects, registry.subjects = registry.subjects, {}
    assert '{"id":"ghost"} is extra' in connector("verify", status=1).stdout
    assert not registry.subjects
    registry.subjects = subjects
    assert differences(connector, "--repair", status=0) == {"Person": (1, 2, 1)}
    assert differences(connector, status=0) == {}


@pytest.mark.real_kafka
def test_run_waits_for_the_registry_and_a_reset_replaces_the_keys_of_a_lost_one(
    path, registry, kafka, name, tmp_path
):
    connector = Connector(path, kafka.brokers, name, registry.settings | {"source.key": ["id"]})
    registry.status = 503
    with connector.start(tmp_path) as running:
        running.wait_until(lambda: running.metric("errors_total", kind="registry"), "a retry")
        registry.status = None
        running.wait_until(
            lambda: running.metric("transactions_total") and registry.next_id == 3, "the snapshot"
        )
    connector.once(settings={"takeover_after": "1s"})
    lance.dataset(path).add_columns({"n": "id * 2"})
    registry.refusing = True
    assert "refuses a new schema" in connector("check", status=3).messages
    registry.schemas, registry.subjects, registry.refusing = {}, {}, False
    assert "hold the schema id 1" in connector.once(status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    last = {record.key: record.value for record in read_topic(kafka.brokers, f"{name}.table.t")}
    assert len(last) == 6
    assert sorted(registry.read(value)["after"]["n"] for value in last.values() if value) == [2, 4, 6]
