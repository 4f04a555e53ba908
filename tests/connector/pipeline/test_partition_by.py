"""`kafka.partition_by`."""

import json
import random
from collections import Counter

import lance
import orjson
import pyarrow as pa
import pytest
from confluent_kafka import Producer

from omnifeed.connector.formats.by_name import FORMATS
from omnifeed.connector.formats.partitioner import murmur2
from omnifeed.connector.state.checkpoint import Topic
from omnifeed.store.errors import Halt, UsageError
from tests.connector.catalog.test_topic_template import delete_topics
from tests.connector.formats.test_avro import registry  # noqa: F401
from tests.connector.ops.test_verify import differences
from tests.connector.pipeline.test_every_source import clean_up, source  # noqa: F401
from tests.connector.pipeline.test_filters import change_at_random, some_rows
from tests.support import standin_graphs
from tests.support.cli import Connector, omnifeed
from tests.support.kafka import read_topic, read_topics
from tests.support.memory import InMemory
from tests.support.standin import StandIn
from tests.support.subscriber import KEYED, Replica, outline
from tests.support.tables import changes, merge, summary, write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

PARTITIONS = 7


class Partitioned(InMemory):
    partitions = PARTITIONS

    def open_topics(self, names, *, keyless=False):
        return [(Topic(name, None, self.partitions), bool(self.topics.get(name))) for name in names]


def by(**columns):
    return {"kafka.partition_by": columns}


def partition_of(text):
    return (murmur2(pa.array([text])).item() & 0x7FFFFFFF) % PARTITIONS


def held(memory, topic="crm.table.t"):
    """The rows that compaction, which goes by partition, would leave."""
    last = {(record.partition, record.key): record for record in memory.topics[topic]}
    return [record for record in last.values() if record.value]


@pytest.fixture
def path(tmp_path):
    rows = {"id": [1, 2], "tag": ["a", "b"], "x": [0.5, 1.5], "s": [{"t": "p"}, None], "l": [[{"t": 1}], []]}
    write(tmp_path / "t.lance", rows)
    return tmp_path / "t.lance"


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"P": {"n": pa.int32()}, "Q": {}}, {"K": ["P", "Q", {}]})
    ids = [f"é{'x' * n}" for n in range(12)]
    graph.commit(
        upsert={
            "P": [{"id": id, "n": 1} for id in ids],
            "Q": [{"id": id} for id in ids],
            "K": [{"id": f"k{n}", "src": id, "dst": ids[n - 1]} for n, id in enumerate(ids)],
        }
    )
    return graph


def test_the_hash_is_that_of_kafkas_java_client():
    java = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}
    assert murmur2(pa.array(["", *java])[1:]).view("i4").tolist() == list(java.values())


@pytest.mark.parametrize("format", FORMATS)
def test_an_edge_lies_in_the_partition_of_its_node(graph, kafka, name, registry, format):  # noqa: F811
    settings = {"format": format, "kafka.partitions": 3, "views": {"v": {"path": ["K"]}}, "on_gap": "diff"}
    registered = {"schema_registry.url": registry.url}
    connector = Connector(graph.path, kafka.brokers, name, settings | registered | by(K=["src"], v=["n1_id"]))
    connector.once(settings={"select.types": ["K"]})  # The nodes come later.
    graph.commit(upsert={"K": [{"id": "k0", "src": "éx", "dst": "éxx"}]}, delete={"K": ["k1"]})
    connector.once()
    for id in ("k2", "k3"):
        graph.commit(upsert={"K": [{"id": id, "src": "é", "dst": "é"}]})
    clean_up(graph.datasets["K"])
    connector.once()

    def key_of(record):
        key = registry.read(record.key) if "avro" in format else record.key_json()
        return key.get("payload", key)

    topics = read_topics(kafka.brokers, f"{name}.")
    for topic, column, type in (("edge.K", "src", "P"), ("view.v", "n1_id", "Q")):
        nodes = {key_of(record)["id"]: record.partition for record in topics[f"{name}.node.{type}"]}
        records = topics[f"{name}.{topic}"]
        assert len(set(nodes.values())) > 1
        assert [record.partition for record in records] == [nodes[key_of(r)[column]] for r in records]
        assert sum(bool(record.value) for record in {r.key: r for r in records}.values()) == 11
    if format == "omnigraph":
        assert all(r.json()["id"] == key_of(r)["id"] for r in topics[f"{name}.edge.K"] if r.value)
    assert differences(Connector(graph.path, kafka.brokers, name, registered), status=0) == {}


def test_a_server_gives_the_same_keys_and_partitions_as_the_files(recorded):
    recording, settings = recorded("basics"), {"start": "beginning"} | by(WorksAt=["dst"])
    with StandIn(standin_graphs.recorded(recording)) as server:
        routes = [Partitioned(uri, settings) for uri in (recording.graph, server.url)]
        for memory in routes:
            memory.run()
    files, served = ([(r.key, r.partition) for r in memory.topics["crm.edge.WorksAt"]] for memory in routes)
    assert files == served
    assert all(at == partition_of(orjson.dumps({"id": orjson.loads(key)["dst"]})) for key, at in served)


def test_edges_keep_to_the_schema_id_in_their_nodes_keys(graph, registry):  # noqa: F811
    memory = Partitioned(graph.path, registry.settings | by(K=["src"]))
    memory.run()
    registry.subjects.clear()  # It would now give other ids.
    graph.commit(upsert={"K": [{"id": f"l{n}", "src": "é" + "x" * n, "dst": "é"} for n in range(12)]})
    memory.run()
    nodes = {
        registry.read(record.key)["id"]: partition_of(record.key) for record in memory.topics["crm.node.P"]
    }
    edges = memory.topics["crm.edge.K"]
    assert len(edges) == 24 and all(e.partition == nodes[registry.read(e.key)["src"]] for e in edges)


def test_a_change_to_the_column_is_a_delete_and_an_insert_on_every_source(source):  # noqa: F811
    source.put(a=5)
    settings = source.settings | by(Person=["AGE"])
    lines = omnifeed("changes", source.uri, "--keys", settings=settings).lines[2:]
    assert [(line["key"], line["value"] and line["value"]["op"]) for line in lines] == [
        ({"id": "a", "age": 1}, "d"),
        ({"id": "a", "age": 1}, None),
        ({"id": "a", "age": 5}, "c"),
    ]
    assert lines[0]["value"]["after"] is lines[2]["value"]["before"] is None
    for ops, expected in ((["insert", "delete"], "ca cb da ca"), (["update"], "")):
        assert (
            summary(omnifeed("changes", source.uri, settings=settings | {"select.ops": ops}).lines)
            == expected
        )


@pytest.mark.parametrize("key", [["id"], "none"], ids=["keyed", "keyless"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_replay_is_the_table_through_crashes_and_gaps(tmp_path, seed, key):
    rng, path = random.Random(f"{seed}{key}"), tmp_path / "t.lance"
    write(path, some_rows(rng, range(8)), max_rows_per_file=3)
    settings = {"source.key": key, "kafka.max_transaction_events": 1 + seed, "on_bad_row": "dead_letter"}
    memory = Partitioned(path, settings | by(t=["tag", "n"]))
    for _ in range(8):
        memory.run()
        for _ in range(2):
            change_at_random(rng, path, repeats=key == "none")
        if rng.random() < 0.4:
            clean_up(lance.dataset(path))
        policy = {"on_gap": rng.choice(["diff", "resnapshot"])}
        memory.run(policy, steps=rng.randrange(1, 5))
        memory.run(policy)
        rows = Counter(json.dumps(row, sort_keys=True) for row in lance.dataset(path).to_table().to_pylist())
        if key == "none":
            assert memory.published.copies("table.t") == rows
        else:
            assert Counter(json.dumps(r.json()["after"], sort_keys=True) for r in held(memory)) == rows
    for record in memory.published.check().topics["table.t"]:
        values = [record.key_json()[name] for name in ("tag", "n")]
        assert record.partition == partition_of(json.dumps(values, separators=(",", ":")))


def test_a_row_that_moves_and_is_too_large_leaves_its_old_partition(tmp_path):
    write(path := tmp_path / "t.lance", {"id": [1, 2], "tag": ["a", "a"], "text": ["", ""]})
    memory = Partitioned(path, {"source.key": ["id"], "on_bad_row": "dead_letter"} | by(t=["tag"]))
    memory.max_bytes = 5000
    memory.run()
    merge(path, {"id": [1, 2], "tag": ["b", "b"], "text": ["x" * 9000, ""]})
    memory.run()
    assert [record.key_json() for record in held(memory)] == [{"id": 2, "tag": "b"}]
    assert [letter["key"] for letter in memory.published.values("dead-letter")] == [{"id": 1, "tag": "b"}]


def test_a_field_of_a_struct_and_a_subscriber(path):
    merge(path, pa.table({"id": [1], "s": [{"t": "q"}]}))
    lines = changes(path, "--keys", settings=by(t=["s.t"])).lines
    assert [line["key"]["s.t"] for line in lines] == ["p", None, "p", "p", "q"]
    replica = Replica(path, KEYED | {"start": "beginning", "kafka": {"partition_by": {"t": ["s.t"]}}})
    assert outline(replica.pull()) == ["t +1 +2 end", "t +1 end"]


@pytest.mark.parametrize(
    ("column", "settings", "message"),
    [
        ("tag", {"select.mask": ["t.*"]}, "is masked"),
        ("s.t", {"select.hash": ["t.s"], "select.hash_key": "k"}, "is hashed"),
        ("tag", {"select.exclude_properties": ["t.tag"]}, "is excluded"),
        ("tag", {"select.properties": ["t.x"]}, "is excluded"),
        ("tag", {"on_duplicate_key": "keep_one"}, "keep_one"),
        ("x", {}, "float64"),
        ("s", {}, "struct"),
        ("l.t", {}, "inside a list"),
        ("nope", {}, "matches nothing"),
    ],
)
def test_a_column_that_cannot_be_in_a_key_is_refused(path, column, settings, message):
    refusal = changes(path, settings=by(t=[column]) | settings, status=2).messages
    assert message in refusal and "kafka.partition_by" in refusal


def test_a_later_rule_cannot_hide_the_column(path):
    memory = Partitioned(path, {"source.key": ["id"], "select.properties": ["t.tag", "t.x"]} | by(t=["tag"]))
    memory.run()
    with pytest.raises(UsageError, match="is excluded"):
        memory.run({"select.properties": ["t.x"]})


def test_edges_cannot_follow_nodes_that_are_elsewhere(graph):
    with pytest.raises(UsageError, match="another rule for the nodes of P"):
        Partitioned(graph.path, by(K=["src"], P=["n"])).run()
    memory = Partitioned(graph.path, {"kafka.partition_by": {"*": ["src"], "P": ["id"]}})
    memory.run({"select.types": ["P"], "kafka.partition_by": {}})
    memory.partitions = 3
    with pytest.raises(Halt, match="has 3 partitions"):
        memory.run()
    assert "crm.edge.K" not in memory.topics


def test_the_rule_follows_a_rename_and_a_drop_halts(path):
    memory = Partitioned(path, {"source.key": ["id"]} | by(t=["tag"]))
    memory.run()
    lance.dataset(path).alter_columns({"path": "tag", "name": "label"})
    lance.dataset(path).add_columns({"tag": "'z'"})
    memory.run()
    assert [record.key_json() for record in held(memory)] == [
        {"id": 1, "label": "a"},
        {"id": 2, "label": "b"},
    ]
    assert memory.published.values("schema")[-1]["partition_by"] == ["label"]
    memory.run(renamed := by(t=["label"]))
    lance.dataset(path).drop_columns(["label"])
    with pytest.raises(Halt, match="loses a column"):
        memory.run(renamed)


def test_a_column_that_comes_later_and_a_topic_that_is_still_empty(tmp_path):
    write(path := tmp_path / "t.lance", pa.schema({"id": pa.int64()}).empty_table())
    memory = Partitioned(path, {"source.key": ["id"]})
    memory.run()
    write(path, {"id": [1]})
    lance.dataset(path).add_columns({"tag": "'z'"})
    memory.run(by(t=["tag"]))
    assert [(r.key_json(), r.partition) for r in held(memory)] == [
        ({"id": 1, "tag": "z"}, partition_of('["z"]'))
    ]


@pytest.mark.real_kafka
def test_another_rule_needs_a_new_topic_and_verify_checks_the_partitions(path, kafka, name):
    connector, topic = Connector(path, kafka.brokers, name, {"source.key": ["id"]}), f"{name}.table.t"
    reset, rule = ("reset", "--to", "snapshot", "--yes"), by(t=["tag"])
    connector.once()
    for command in (("run", "--once"), ("check",), reset):
        assert "was filled with partitions" in connector(*command, settings=rule, status=3).messages
    delete_topics(kafka.brokers, topic)
    connector(*reset, settings=rule)
    assert Published(connector).values("schema")[-1]["key"] == ["id", "tag"]
    assert "PRIMARY KEY (`id`, `tag`)" in connector("ddl", "--for", "flink").stdout
    assert "was filled with partitions" in connector.once(status=3).messages
    assert "kafka.partition_by" in connector(*reset, status=2).messages

    record, producer = read_topic(kafka.brokers, topic)[0], Producer({"bootstrap.servers": kafka.brokers})
    producer.produce(topic, record.value, record.key, 1 - record.partition)
    assert producer.flush(60) == 0
    assert differences(connector, status=1) == {"t": (0, 1, 0)}
    connector("verify", "--repair", settings=rule, status=None)
    assert differences(connector, status=0) == {}

    delete_topics(kafka.brokers, f"{name}.checkpoint")
    assert "was filled with partitions" in connector(*reset, status=3).messages
    connector(*reset, settings=rule)
    assert differences(connector, status=0) == {}
