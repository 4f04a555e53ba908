"""`kafka.topic`."""

import pyarrow as pa
import pytest
from confluent_kafka import Producer

from omnifeed.connector.catalog.topic_names import choose_topic, is_named_by
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.sinks.kafka.clients import Clients
from omnifeed.connector.sinks.kafka.topics import Topics
from omnifeed.connector.state.checkpoint import Stream, Topic
from omnifeed.store.model import Kind
from tests.connector.ops.test_verify import differences, produce
from tests.support.cli import Connector, omnifeed
from tests.support.kafka import admin, read_topic, read_topics
from tests.support.memory import InMemory
from tests.support.tables import write
from tests.support.topics import OWN, Published
from tests.support.transactions import uncommitted_partitions
from tests.support.writer import GraphWriter


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"P": {"age": pa.int32()}}, {"K": ["P", "P", {}]})
    graph.commit(upsert={"P": [{"id": "a", "age": 1}], "K": [{"id": "k", "src": "a", "dst": "a"}]})
    return graph


def printed_topics(source, template, status=0):
    settings = {"name": "crm", "kafka.topic": template, "source.key": ["id"]}
    result = omnifeed("changes", source, "--keys", settings=settings, status=status)
    return result.messages if status else [line["topic"] for line in result.lines]


def delete_topics(brokers, *names):
    client = admin(brokers)
    for future in client.delete_topics(list(names), operation_timeout=30).values():
        future.result()


def test_no_name_collides_with_another_or_with_the_connectors_own(tmp_path):
    tables = [*OWN, "a.b", "a_b", "a b", "x" * 245]
    for table in tables:
        write(tmp_path / f"{table}.lance", {"id": [1]})
    topics = printed_topics(tmp_path, " {Name}.{ type }.v1 ") + printed_topics(tmp_path, "{name}.{type}")
    assert len({topic.replace(".", "_") for topic in topics}) == 2 * len(tables)
    assert "crm.schema.v1" in topics and max(map(len, topics)) == 249
    assert not {f"crm.{table}" for table in tables[:5]} & set(topics)
    assert all(is_named_by("crm.{type}.v1", topic) for topic in topics[: len(tables)])


def test_kinds_do_not_share_a_topic(graph):
    memory = InMemory(graph.path, {"kafka.topic": "p.{type}", "views": {"P": {"path": ["K"]}}})
    memory.run()
    topics = {record["kind"]: record["topic"] for record in memory.published.values("schema")}
    assert topics["node"] == "p.P" and topics["edge"] == "p.K" and topics["view"].startswith("p.P-")
    dropped = {"1": Stream(Kind.NODE, "X", "", dropped=True, topic=Topic("p.X"))}
    assert choose_topic("p.{type}", "crm", "2", Stream(Kind.NODE, "X", ""), dropped) == ("p.X", "1")
    assert choose_topic("p.{type}", "crm", "2", Stream(Kind.EDGE, "X", ""), dropped)[0] != "p.X"


def test_bad_templates_are_refused(tmp_path):
    write(table := tmp_path / "t.lance", {"id": [1]})
    assert printed_topics(table, "orders") == ["orders"]
    assert printed_topics(tmp_path, "orders") == ["orders"]
    for template, message in {
        "{name}.schema": "for itself",
        "..": "for itself",
        "a/{type}": "placeholders",
        "{table}": "placeholders",
        "{type.__class__}": "placeholders",
        "x" * 245 + "{type}": "Shorten",
    }.items():
        assert message in printed_topics(table, template, 2)


def test_a_new_template_takes_a_reset(graph, kafka, name):
    connector = Connector(graph.path, kafka.brokers, name, {"views": {"v": {"path": ["K"]}}})
    moved = {"kafka.topic": "x{name}.{type}"}
    connector.once()
    connector.once(settings={"kafka.topic": name + ".{kind}.{type}"})
    graph.commit(upsert={"P": [{"id": "b", "age": 2}]})
    for command in (
        ("run", "--once"),
        ("check",),
        ("reset", "--to", "now", "--yes"),
        ("ddl", "--for", "flink"),
    ):
        assert "would get nothing more" in connector(*command, settings=moved, status=3).messages
    assert "Move their consumers" in connector("reset", "--to", "snapshot", "--yes", settings=moved).messages
    graph.commit(delete={"P": ["b"]}, upsert={"K": [{"id": "l", "src": "a", "dst": "a"}]})
    connector.once(settings=moved)
    published, new = Published(connector), read_topics(kafka.brokers, f"x{name}.")
    assert {topic: len(records) for topic, records in new.items()} == {
        f"x{name}.P": 4, f"x{name}.K": 2, f"x{name}.v": 2
    }  # fmt: skip
    assert published.replay("node.P").keys() == {"a"}
    assert {record["topic"] for record in published.values("schema")[3:]} == new.keys()
    assert differences(connector, status=0) == {}
    assert f"'x{name}.P'" in connector("ddl", "--for", "flink").stdout
    assert f"named x{name}." in connector("check", settings=moved).stdout
    assert "kafka.topic" in connector("reset", "--to", "snapshot", "--yes", status=2).messages
    assert "not the settings" in connector("resnapshot", "P", status=None).messages

    delete_topics(kafka.brokers, f"{name}.checkpoint")
    graph.commit(delete={"K": ["k"]})
    connector("reset", "--to", "snapshot", "--yes", settings=moved)
    assert differences(connector, status=0) == {}


def test_someone_elses_topic_is_left_alone(graph, kafka, name):
    settings = {"kafka.topic": f"x{name}.{{type}}", "kafka.partitions": 1}
    Connector(graph.path, kafka.brokers, name, settings).once()
    produce(kafka.brokers, f"x{name}.P", [(b"theirs", b"too")])
    other = Connector(graph.path, kafka.brokers, f"y{name}", settings)
    for command in (("check",), ("run", "--once"), ("run", "--once")):
        assert "did not write" in other(*command, status=3).messages
    assert len(read_topic(kafka.brokers, f"x{name}.P")) == 2


@pytest.mark.real_kafka
def test_an_open_transaction_is_looked_for_in_the_connectors_topics_alone(graph, kafka, name):
    template = f"x{name}.{{type}}"
    Connector(graph.path, kafka.brokers, name, {"kafka.topic": template, "kafka.partitions": 1}).once()
    topics = Topics(Clients(Settings(name=name, kafka={"brokers": kafka.brokers, "topic": template})))
    topics.open_topics([f"x{name}.theirs"])
    producer = Producer({"bootstrap.servers": kafka.brokers, "transactional.id": f"x{name}"})
    producer.init_transactions(60)
    producer.begin_transaction()
    for type in ("P", "theirs"):
        producer.produce(f"x{name}.{type}", b"open", b"key")
    assert producer.flush(60) == 0
    assert uncommitted_partitions(topics) == [(f"x{name}.P", 0)]
    producer.abort_transaction(60)
