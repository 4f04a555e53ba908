"""`select`: what is left out, masked and hashed, and what a change of rules does."""

import hashlib
import hmac
import os
import re
import shutil

import pyarrow as pa
import pytest

from omnifeed.store import UsageError
from tests.support.cli import Connector, Samples, omnifeed
from tests.support.graphs import Player
from tests.support.memory import InMemory
from tests.support.topics import Published
from tests.support.writer import GraphWriter

KEY = {"select.hash_key": "a long random secret"}


def hashed(text, key=KEY["select.hash_key"]):
    return hmac.new(key.encode(), text.encode(), hashlib.sha256).hexdigest()


def person(id, **values):
    return {"id": id, "age": 30, "email": f"clear-{id}@example.com", "note": f"clear note {id}"} | values


def everything(published):
    return b"\n".join(record.value or b"" for records in published.topics.values() for record in records)


def images(events):
    return [event[side] for event in events for side in ("before", "after") if event[side]]


@pytest.fixture
def graph(tmp_path):
    people = {"age": pa.int32(), "email": pa.string(), "note": pa.string()}
    graph = GraphWriter(tmp_path / "g.omni", {"Person": people, "Audit": {"line": pa.string()}})
    graph.commit(append={"Person": [person(id) for id in "abcd"], "Audit": [{"id": "1", "line": "clear"}]})
    return graph


@pytest.mark.parametrize("rule", [{"select.types": ["Pers*"]}, {"select.exclude_types": ["audit"]}])
def test_a_type_that_is_left_out_is_never_opened(graph, rule):
    first = graph.head
    graph.commit(upsert={"Person": [person("a", age=31)], "Audit": [{"id": "2"}]})
    shutil.rmtree(graph.datasets["Audit"].uri)
    connector = InMemory(graph.path, {"start": "beginning", **rule})
    connector.run()
    assert set(connector.published.check().data) == {"node.Person"}
    assert len(omnifeed("export", graph.path, settings=rule).lines) == 4
    assert len(omnifeed("diff", graph.path, first, "main", settings=rule).lines) == 1
    log = omnifeed("log", graph.path, "--json", settings=rule).lines
    assert [list(entry["changes"]) for entry in log] == [["Person"], ["Person"], []]


def test_an_excluded_property_is_never_read_and_a_change_to_it_is_no_event(graph, tmp_path):
    for age in (30, 31):
        graph.commit(upsert={"Person": [person("a", age=age, note=os.urandom(500_000).hex())]})

    def read(settings):
        events = omnifeed("changes", graph.path, "--stats", tmp_path / "stats", settings=settings).lines
        return events, Samples((tmp_path / "stats").read_text())("data_read_bytes_total")

    rule = {"select.exclude_properties": ["*.note"]}
    (_, whole), (events, narrow) = read({}), read(rule)
    assert narrow < 100_000 < 1_000_000 < whole
    assert [(e["before"]["age"], e["after"]["age"]) for e in events if e["op"] == "u"] == [(30, 31)]
    assert not any("note" in image for image in images(events))
    assert omnifeed("log", graph.path, "--json", settings=rule).lines[1]["changes"] == {}


@pytest.mark.real_kafka
def test_hidden_values_reach_no_topic_no_log_and_no_command(graph, kafka, name):
    first = graph.head
    graph.commit(upsert={"Person": [person("a", email="clear-new"), person("e", email=None)]})
    graph.commit(delete={"Person": ["b"]})
    rules = {"select.hash": ["Person.email"], "select.mask": ["*.note", "Audit.*"], **KEY}
    connector = Connector(graph.path, kafka.brokers, name, {"start": "beginning", **rules})
    results = [connector.once("-v"), connector("verify", "-v"), connector("status"), connector("check")]
    for command, *rest in (
        ["export"],
        ["diff", first, "main"],
        ["get", "Person", "a"],
        ["get", "Person", "a", "--history"],
    ):
        results.append(omnifeed(command, graph.path, *rest, "-v", settings=rules))
        assert hashed("clear-new") in results[-1].stdout
    published = Published(connector).check()
    for text in (everything(published).decode(), *(result.stdout + result.stderr for result in results)):
        assert "clear" not in text
        assert KEY["select.hash_key"] not in text
    assert published.replay("node.Person")["a"] == person("a", email=hashed("clear-new"), note="****")
    assert published.replay("node.Person")["e"]["email"] is None
    (schema,) = [record for record in published.values("schema") if record["type"]["name"] == "Person"]
    assert [column["treatment"] for column in schema["columns"]] == [None, None, "hash", "mask"]


@pytest.mark.parametrize("setting", ["select.mask", "select.hash"])
@pytest.mark.parametrize("recording", ["types", "blobs"])
@pytest.mark.slow
def test_masks_and_hashes_keep_every_columns_type(recorded, recording, setting):
    graph = recorded(recording).graph
    plain = InMemory(graph, {"start": "beginning"})
    plain.run()
    columns = {r["type"]["name"]: r["columns"] for r in plain.published.values("schema")}
    checkpoint = plain.published.checkpoint["streams"].values()
    names = [f"{s['name']}.{c['name']}" for s in checkpoint for c in s["columns"] if c["role"] == "property"]
    hidden = InMemory(graph, {"start": "beginning", setting: names, **KEY})
    hidden.run()
    for record in hidden.published.values("schema"):
        assert [c["type"] for c in record["columns"]] == [c["type"] for c in columns[record["type"]["name"]]]
    types = {f"{type}.{c['name']}": c["type"] for type, listed in columns.items() for c in listed}
    shapes = {"date": r"\d{4}-\d\d-\d\d", "timestamp(ms, UTC)": r"\d{4}-.*Z", "blob": "base64:.*"}
    changed, filled = set(), set()
    for was, now in zip(plain.published.events(), hidden.published.events(), strict=True):
        for column, value in (was["after"] or {}).items():
            name, other = f"{was['source']['table']}.{column}", now["after"][column]
            if value is not None:
                assert type(other) is type(value), name
                assert re.fullmatch(shapes.get(types[name], "(?s).*"), str(other)), name
                assert not types[name].startswith("vector") or len(other) == len(value)
                changed |= {name} if other != value else set()
                filled.add(name)
    assert changed == filled & set(names)
    assert len(changed) >= {"types": 20, "blobs": 4}[recording]


def test_ops_filter_changes_but_never_snapshots(graph):
    connector = InMemory(graph.path, {"select.ops": ["update"], "select.types": ["Person"]})
    connector.run()
    graph.commit(upsert={"Person": [person("a", age=1), person("e")]}, delete={"Person": ["b"]})
    connector.run()
    records = connector.published.check().data["node.Person"]
    assert [record.json()["op"] for record in records] == ["r"] * 4 + ["u"]
    connector.run({"select.ops": ["insert", "update", "delete"]})
    assert set(connector.published.check().replay("node.Person")) == set("acde")


@pytest.mark.slow
def test_rules_follow_renames_across_restarts(recorded):
    schema = recorded("schema")
    rules = {
        "select.types": ["Person"],
        "select.mask": ["Person.name"],
        "select.exclude_properties": ["Person.age"],
    }
    player, connector = Player(schema.graph), InMemory(schema.graph, rules)
    connector.run()
    while player.step():
        connector.run()
    published = connector.published.check()
    assert {image.get("name") or image["full_name"] for image in images(published.events())} == {"****"}
    assert not any("age" in image for image in images(published.events()))
    assert published.events()[-1]["source"]["table"] == "Human"
    assert set(published.data) == {"node.Person"}


@pytest.mark.slow
def test_a_rule_in_todays_names_hides_the_same_in_older_commits(recorded):
    schema = recorded("schema")
    first, rules = schema.steps()[0]["commit"]["graph_commit_id"], {"select.mask": ["Human.full_name"]}
    events = omnifeed("changes", schema.graph, settings=rules | {"select.types": ["Human"]}).lines
    assert {image.get("name") or image["full_name"] for image in images(events)} == {"****"}
    assert (
        omnifeed("get", schema.graph, "Person", "a", "--at", first, settings=rules).lines[0]["name"] == "****"
    )
    log = omnifeed("log", schema.graph, "--json", settings={"select.exclude_types": ["Human"]}).lines
    assert {type for entry in log for type in entry["changes"]} == {"Tag", "Team", "Knows"}


def test_changed_rules_publish_their_types_again(graph, kafka, name):
    connector = Connector(graph.path, kafka.brokers, name, {"select.types": ["Person"]})
    connector.once()
    graph.commit(delete={"Person": ["b"]})
    result = connector.once(settings={"select.types": [], "select.mask": ["Person.email"]})
    assert f"The old values stay in {name}.node.Person until Kafka compacts it" in result.messages
    published = Published(connector).check()
    assert [(e["op"], e["after"]["line"]) for e in published.events("node.Audit")] == [("r", "clear")]
    later = published.events("node.Person")[4:]
    assert [(e["op"], e["source"].get("reason")) for e in later] == [("r", "selection")] * 4 + [("d", None)]
    assert {image["email"] for image in images(later)} == {"****"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"select.hash_key": "k-7f3a9c"}, {"email": hashed("clear-a@example.com", "k-7f3a9c")}),
        ({"select.hash": []}, {}),
        ({"select.mask": ["*.email"]}, {"email": "****"}),
    ],
)
def test_only_the_type_whose_rules_changed_is_published_again_and_only_once(graph, change, expected):
    connector = InMemory(graph.path, {"select.hash": ["Person.email"], **KEY})
    connector.run()
    connector.run(change)
    assert connector.run(change) == 0
    assert [event["source"]["table"] for event in connector.published.check().events()[5:]] == ["Person"] * 4
    assert connector.published.replay("node.Person")["a"] == person("a", **expected)


def test_a_type_that_is_selected_again_catches_up_with_deletes(graph):
    connector = InMemory(graph.path)
    connector.run()
    graph.commit(delete={"Person": ["b"]})
    connector.run({"select.exclude_types": ["Person"]})
    assert set(connector.published.replay("node.Person")) == set("abcd")
    connector.run({"select.mask": ["Person.email"], "select.exclude_properties": ["Person.note"]})
    published = connector.published.check()
    assert set(published.replay("node.Person")) == set("acd")
    assert "clear" not in str(published.events("node.Person")[4:])


@pytest.mark.parametrize("start", ["snapshot", "beginning"])
@pytest.mark.slow
def test_a_new_mask_applies_at_once_wherever_the_connector_stopped(graph, start):
    graph.commit(upsert={"Person": [person(id, age=1) for id in "abc"]})
    settings = {"start": start, "kafka.max_transaction_events": 2, "select.types": ["Person"]}
    connector = InMemory(graph.path, settings)
    for _ in connector.steps():
        twin, seen = connector.copy(), len(connector.published.events())
        twin.run({"select.mask": ["Person.email"]})
        published = twin.published.check()
        assert {image["email"] for image in images(published.events()[seen:])} == {"****"}
        assert published.replay("node.Person") == {
            id: person(id, age=30 if id == "d" else 1, email="****") for id in "abcd"
        }


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ({"select.mask": ["Person.handle"]}, "Person.handle is part of a key"),
        ({"select.mask": ["Person.*"]}, "Its other properties are: age, city, name."),
        ({"select.hash": ["*.id"], **KEY}, ".id is part of a key"),
        ({"select.mask": ["Knows.src"]}, "Knows.src is part of a key"),
        ({"select.mask": ["Person.nmae"]}, "The properties are: Person.age, Person.city, Person.handle"),
        ({"select.mask": ["name"]}, "Write Type.property, or *.name"),
        ({"select.exclude_properties": ["Persn.age"]}, "The types are: Company, Knows, Person, WorksAt."),
        ({"select.types": ["Nobody*"]}, "The types are: Company, Knows, Person, WorksAt."),
        ({"select.hash": ["Person.name"]}, "`hash` needs `hash_key`"),
    ],
)
@pytest.mark.slow
def test_a_rule_that_cannot_work_is_refused(recorded, rule, said):
    result = omnifeed("changes", recorded("basics").graph, settings=rule, status=2)
    assert said in result.messages
    assert not result.lines


def test_a_mask_that_missed_a_rename_is_refused_when_its_type_is_selected(recorded):
    schema = recorded("schema")
    player, connector = Player(schema.graph), InMemory(schema.graph, {"select.mask": ["Person.name"]})
    connector.run({"select.types": ["Knows"]})
    player.play(until=6)
    connector.run({"select.types": ["Knows"]})
    with pytest.raises(UsageError, match=r"'Person.name', which matches nothing.*Person.full_name"):
        connector.run()


def test_settings_that_would_corrupt_the_topics_are_refused_with_the_way_to_mean_it(recorded, kafka, name):
    connector = Connector(recorded("branches").graph, kafka.brokers, name, {"select.types": ["Company"]})
    connector.once()
    before = Published(connector).topics
    assert "give the connector another name" in connector.once("--format", "upsert", status=3).messages
    assert "omnifeed reset --to snapshot" in connector.once("--branch", "nested", status=3).messages
    assert Published(connector).topics == before
