"""What happens when a cleanup has removed a version that the connector needs."""

import shutil
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed.store import Gap
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.memory import InMemory
from tests.support.topics import Published
from tests.support.writer import GraphWriter

GO_ON = {"on_gap": "resnapshot"}


def clean(*tables, keep=1):
    for table in tables:
        dataset = lance.dataset(getattr(table, "uri", table))
        dataset.cleanup_old_versions(timedelta(0), retain_versions=keep, delete_unverified=True)


def rows(ids, n):
    return [{"id": id, "n": n} for id in ids]


def state(graph):
    tables = {name: dataset.to_table().to_pylist() for name, dataset in graph.datasets.items()}
    return {("node", name): {row["id"]: row for row in rows} for name, rows in tables.items() if rows}


def outline(events):
    return [(e["op"], (e["after"] or e["before"])["id"], e["source"].get("reason")) for e in events]


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Lost": {"n": pa.int32()}, "Kept": {"n": pa.int32()}})
    graph.commit(append={"Lost": rows("abcdef", 0), "Kept": rows("xy", 0)})
    return graph


@pytest.mark.real_kafka
def test_a_cleanup_between_runs_stops_and_resnapshot_deletes_what_vanished(recorded, kafka, name):
    cleanup = recorded("cleanup")
    connector = Connector(cleanup.graph, kafka.brokers, name)
    connector.once(settings={"source.uri": str(cleanup.folder / "early.omni")})
    early = cleanup.state("early")

    result = connector.once(status=3)
    assert cleanup.steps()[2]["commit"]["graph_commit_id"] in result.messages
    assert "Set `on_gap: resnapshot`" in result.messages
    assert Published(connector).state() == early
    (status,) = connector("status", "--json").lines
    assert (status["state"], status["reason"], status["commits_behind"]) == ("halted", "gap", 9)
    assert "on_gap" in connector("check", status=3).messages

    connector.once(settings=GO_ON)
    published = Published(connector).check()
    assert published.state() == cleanup.state()
    deletes = {(e["source"]["table"], e["before"]["id"]): e for e in published.events() if e["op"] == "d"}
    assert set(deletes) == {("Person", "bo"), ("WorksAt", "w-bo"), ("Knows", "k1"), ("Knows", "k2")}
    for (type, id), event in deletes.items():
        assert event["before"] == early[event["source"]["schema"], type][id]
        assert event["source"]["reason"] == "gap"
    connector("verify")


@pytest.mark.parametrize("format", ["upsert", "omnigraph", "debezium-schema"])
def test_every_format_is_reconciled(graph, kafka, name, format):
    connector = Connector(
        graph.path, kafka.brokers, name, {"format": format, "select.types": ["Lost"], **GO_ON}
    )
    connector.once()
    graph.commit(delete={"Lost": ["b"]})
    graph.commit(overwrite={"Lost": rows("ac", 1)})
    clean(graph.datasets["Lost"])
    connector.once()
    last = {record.key: record for record in Published(connector).data["node.Lost"]}
    live = [record.key_json() for record in last.values() if record.value]
    assert (len(last), sorted(key.get("payload", key)["id"] for key in live)) == (6, ["a", "c"])
    connector("verify")


def test_a_table_whose_versions_survive_loses_no_event(graph):
    connector = InMemory(graph.path, GO_ON)
    connector.run()
    for n in (1, 2, 3):
        graph.commit(upsert={"Lost": rows("a", n), "Kept": rows("x", n)}, delete={"Lost": ["bcd"[n - 1]]})
    clean(graph.datasets["Lost"])
    connector.run()
    published = connector.published.check()
    assert [(e["op"], e["after"]["n"]) for e in published.events("node.Kept")[2:]] == [
        ("u", n) for n in (1, 2, 3)
    ]
    assert outline(published.events("node.Lost")[6:]) == [
        (op, id, "gap") for op, ids in (("d", "bcd"), ("r", "aef")) for id in ids
    ]
    assert published.state() == state(graph)


@pytest.mark.parametrize(
    ("on_gap", "remedy", "ops"),
    [("diff", "compared with its topic", {"u"}), ("resnapshot", "reconciled", {"r"})],
)
def test_the_log_says_what_is_done_about_a_gap(graph, caplog, on_gap, remedy, ops):
    connector = InMemory(graph.path, {"on_gap": on_gap})
    connector.run()
    for n in (1, 2, 3):
        graph.commit(upsert={"Lost": rows("a", n)})
    clean(graph.datasets["Lost"])
    connector.run()
    assert f"Lost will be {remedy}, since its changes at commit" in caplog.text
    assert {event["op"] for event in connector.published.events("node.Lost")[6:]} == ops


def test_a_cleanup_that_takes_nothing_needed_is_no_gap(graph):
    clean(*graph.datasets.values())  # Only the empty versions from before the first load.
    connector = InMemory(graph.path, {"start": "beginning"})
    connector.run()
    graph.commit(upsert={"Lost": rows("a", 1)})
    clean(*graph.datasets.values(), keep=2)
    connector.run()
    assert [event["op"] for event in connector.published.check().events()] == ["c"] * 8 + ["u"]


@pytest.mark.parametrize("start", ["snapshot", "beginning"])
def test_a_cleanup_under_an_unfinished_snapshot_or_commit(graph, start):
    connector = InMemory(
        graph.path, {"start": start, "kafka.max_transaction_events": 2, "select.types": ["Lost"]}
    )
    begun = graph.head
    connector.run(steps=3)
    assert 0 < len(connector.published.events()) < 6
    graph.commit(overwrite={"Lost": rows("bfg", 1)})
    clean(graph.datasets["Lost"])
    with pytest.raises(Gap, match=f"Lost at commit {begun}.*on_gap: resnapshot"):
        connector.run()
    connector.run(GO_ON)
    assert connector.published.check().state() == {("node", "Lost"): state(graph)["node", "Lost"]}


@pytest.mark.parametrize("policy", ["stop", "resnapshot"])
@pytest.mark.slow
def test_a_cleanup_in_the_middle_of_a_read(tmp_path, policy):
    graph = GraphWriter(tmp_path / "g.omni", {"Doc": {"text": pa.string()}})
    for id in "abcdef":  # Each row is too wide to be fetched with another.
        graph.commit(append={"Doc": [{"id": id, "text": id * 3_000_000}]})
    connector = InMemory(graph.path, {"on_gap": policy, "kafka.max_transaction_events": 1})
    steps = connector.steps()
    while not connector.published.events():
        next(steps)
    for text in ("lost", "new"):
        graph.commit(overwrite={"Doc": [{"id": "f", "text": text}]})
    clean(graph.datasets["Doc"])
    if policy == "stop":
        with pytest.raises(Gap, match="on_gap: resnapshot"):
            list(steps)
    else:
        list(steps)
        assert connector.published.check().state() == state(graph)


@pytest.mark.slow
def test_reconciling_resumes_after_a_crash_at_any_step_while_the_graph_moves_on(graph, tmp_path):
    before = InMemory(graph.path, {"kafka.max_transaction_events": 2, **GO_ON})
    before.run()
    graph.commit(delete={"Lost": ["a", "c", "e"]}, upsert={"Kept": rows("x", 1)})
    graph.commit(upsert={"Lost": rows("bgh", 1)})
    clean(graph.datasets["Lost"])
    crashed = [before.copy() for _ in range(before.copy().run())]
    for steps, connector in enumerate(crashed, 1):
        connector.run(steps=steps)
    assert len(crashed) > 5
    graph.commit(delete={"Lost": ["b"]}, upsert={"Lost": rows("a", 2)})
    cleaned_again = shutil.copytree(graph.path, tmp_path / "again.omni")
    clean(*cleaned_again.glob("nodes/*"))
    for connector in crashed:
        for twin, path in ((connector.copy(), graph.path), (connector, cleaned_again)):
            twin.run({"source.uri": str(path)})
            published = twin.published.check()
            assert published.state() == state(graph)
            assert sorted(e["before"]["id"] for e in published.events() if e["op"] == "d") in (
                list("bce"),
                list("abce"),
            )


@pytest.mark.parametrize("lose", ["tables", "manifests"])
def test_schema_changes_inside_a_gap_are_caught_up_with(recorded, lose):
    schema = recorded("schema")
    player, connector = Player(schema.graph), InMemory(schema.graph, GO_ON)
    player.play(until=2)
    connector.run()
    player.play()
    if lose == "tables":
        clean(*schema.graph.glob("nodes/*"), *schema.graph.glob("edges/*"))
    else:
        clean(schema.graph / "__manifest", keep=3)
    connector.run()
    published = connector.published.check()
    assert published.state() == schema.state()
    assert set(published.data) == {"node.Person", "node.Tag", "node.Team", "edge.Knows"}
    last = {record["topic"]: record for record in published.values("schema")}["crm.node.Person"]
    assert {column["name"] for column in last["columns"]} == set(schema.state()["node", "Human"]["a"])


def test_the_history_commands_say_that_a_commit_is_gone_and_what_can_be_read(recorded):
    cleanup = recorded("cleanup")
    lost = cleanup.steps()[1]["commit"]["graph_commit_id"]
    for command, *arguments in (
        ["diff", lost, "main"],
        ["export", "--at", lost],
        ["get", "Person", "bo", "--at", lost],
    ):
        message = omnifeed(command, cleanup.graph, *arguments, status=3).messages
        assert "a cleanup removed it. Choose a later commit" in message
        assert "on_gap" not in message
    log = omnifeed("log", cleanup.graph, "--json").lines
    assert [entry["changes"] is None for entry in log] == [False] * 2 + [True] * 9 + [False]
    history = omnifeed("get", cleanup.graph, "Person", "dee", "--history")
    assert [event["after"]["age"] for event in history.lines] == [70]
    assert "9 commits unreadable" in history.messages


@pytest.mark.parametrize("cut", ["A", "B"])
def test_a_snapshot_that_a_gap_cut_short_has_no_last_row(tmp_path, cut):
    graph = GraphWriter(tmp_path / "g.omni", {"A": {}, "B": {}})
    graph.commit(append={type: [{"id": id} for id in "abcdef"] for type in "AB"})
    connector = InMemory(graph.path, {"kafka.max_transaction_events": 1, **GO_ON})
    steps = connector.steps()
    while not any(event["source"]["table"] == cut for event in connector.published.events()):
        next(steps)
    graph.commit(overwrite={cut: [{"id": "f"}]})
    clean(graph.datasets[cut])
    connector.run()
    events = connector.published.check().events()
    first = [event for event in events if event["transaction"]["id"] == events[0]["transaction"]["id"]]
    assert 0 < sum(event["source"]["table"] == cut for event in first) < 6
    assert [event for event in events if event["source"]["snapshot"] == "last"] == [events[-1]]
