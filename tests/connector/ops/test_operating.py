"""Branches on Kafka, and `check`, `status`, `resnapshot`, `reset` and `on_halt: hold`."""

import io
import shutil

import lance
import pyarrow as pa
import pytest

from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Player
from tests.support.kafka import admin
from tests.support.topics import Published
from tests.support.writer import GraphWriter

PERSON = {"age": pa.int32(), "email": pa.string()}


def people(ids, age=1):
    return [{"id": id, "age": age, "email": f"{id}@example.com"} for id in ids]


def by_id(rows):
    return {row["id"]: row for row in rows}


def outline(events):
    return [(event["op"], (event["after"] or event["before"])["id"]) for event in events]


def status_of(connector, **settings):
    (status,) = connector("status", "--json", settings=settings).lines
    return status


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": PERSON, "Tag": {}})
    graph.commit(append={"Person": people("abc"), "Tag": [{"id": "t"}]})
    return graph


@pytest.fixture
def connector(graph, kafka, name):
    return Connector(graph.path, kafka.brokers, name, {"kafka.partitions": 1})


def test_a_branch_is_followed_with_its_inherited_history_and_merges(recorded, kafka, name):
    branches = recorded("branches")
    connector = Connector(
        branches.graph, kafka.brokers, name, {"start": "beginning", "source.branch": "team/a"}
    )
    connector.once()
    published = Published(connector).check()
    assert [
        (e["source"]["commit_id"], e["source"]["merged_parent_commit_id"], (e["after"] or e["before"])["id"])
        for e in published.events()
    ] == [
        (c["cause"]["graph_commit_id"], c["cause"].get("merged_parent_commit_id"), c["id"])
        for c in branches.changes("team/a")
    ]
    assert published.state() == branches.state("team/a")


def test_a_branch_deleted_or_made_again_stops_and_reset_follows_on(recorded, kafka, name):
    branches = recorded("branches")
    connector = Connector(branches.graph, kafka.brokers, name, {"source.branch": "reborn"})
    connector.once(settings={"source.uri": str(branches.folder / "first-life.omni")})
    assert "was deleted and made again" in connector.once(status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    connector.once()
    assert Published(connector).check().state() == branches.state("reborn")
    (ref,) = branches.graph.glob("__manifest/_refs/branches/reborn*")
    ref.unlink()
    assert "was deleted. Retire this connector" in connector.once(status=3).messages
    assert "was deleted. Retire this connector" in status_of(connector)["source_error"]
    connector("reset", "--to", "snapshot", "--yes", "--branch", "nested")
    assert Published(connector).check().state() == branches.state("nested")


def test_check_and_status_before_the_first_run_create_nothing(connector, kafka, name):
    (result,) = connector("check", "--json").lines
    assert result["ok"]
    assert {check["check"]: check["detail"] for check in result["passed"]}["selection"] == "2 data topics"
    assert (status_of(connector)["state"], status_of(connector)["checkpoint"]) == ("never started", None)
    assert "has no checkpoint" in connector("resnapshot", status=3).messages
    (result,) = connector("check", "--json", settings={"select.mask": ["Person.mail"]}, status=2).lines
    assert (result["ok"], "Person.email" in result["error"]) == (False, True)
    assert (
        "replication"
        in connector("check", settings={"kafka.replication_factor": 5}, status=None).messages.lower()
    )
    client = admin(kafka.brokers)
    assert not [topic for topic in client.list_topics(timeout=30).topics if topic.startswith(name)]


def test_status_shows_the_position_and_wait_gives_up_in_time(graph, connector, kafka, name):
    connector.once()
    published, head = graph.head, graph.commit(delete={"Tag": ["t"]})
    status = status_of(connector)
    assert [status[key] for key in ("state", "checkpoint", "head", "commits_behind", "seq", "reason")] == [
        *("stopped", published, head, 1, 4, None)
    ]
    assert "has not caught up within 0 s" in connector("status", "--wait", "--timeout", 0, status=4).messages
    without_source = omnifeed("status", "--name", name, "--brokers", kafka.brokers).stdout
    assert published in without_source
    assert "error" not in without_source


@pytest.mark.real_kafka
def test_looking_never_fences_and_resnapshot_asks_the_running_connector(
    graph, connector, tmp_path, monkeypatch
):
    monkeypatch.setattr("omnifeed.connector.ops.requests._ANSWER_SECONDS", 120)
    with connector.start(tmp_path) as running:
        graph.commit(delete={"Person": ["c"]})
        connector("status", "--wait", "--timeout", 120)
        for command in ("check", "verify"):
            connector(command)
        before = len(Published(connector).events())
        assert connector("resnapshot", "person").stdout == "Published again: Person.\n"
        graph.commit(append={"Tag": [{"id": "u"}]})
        (status,) = connector("status", "--wait", "--timeout", 120, "--json").lines
        assert (status["state"], status["owner"]["pid"], status["commits_behind"]) == (
            "running",
            running.process.pid,
            0,
        )
        assert running.metric("transactions_total", outcome="fenced") == 0

        connector("reset", "--to", "snapshot", "--yes")
        graph.commit(append={"Tag": [{"id": "v"}]})
        connector("status", "--wait", "--timeout", 120)
        assert status_of(connector)["owner"]["pid"] == running.process.pid
    events = Published(connector).check().events()[before:]
    assert outline(events[:3]) == [("r", "a"), ("r", "b"), ("c", "u")]
    assert [event["source"].get("reason") for event in events] == ["resnapshot"] * 2 + [None] + [
        "reset"
    ] * 4 + [None]


def test_resnapshot_with_no_connector_running_needs_the_settings_that_it_ran_with(connector):
    masks = {"select.mask": ["Person.email"]}
    connector.once(settings=masks)
    assert "Choose from: Person, Tag" in connector("resnapshot", "Nope", status=2).messages
    assert connector("resnapshot", "Tag", settings=masks).stdout == "Published again: Tag.\n"
    assert connector("resnapshot", "Person").stdout == "Requested: Person.\n"
    assert "Pass its settings file" in connector("reset", "--to", "snapshot", "--yes", status=2).messages
    assert len(Published(connector).events()) == 5
    connector.once(settings=masks)
    assert [event["after"].get("email") for event in Published(connector).check().events()[4:]] == [None] + [
        "****"
    ] * 3
    connector("reset", "--to", "snapshot", "--yes", settings={"select.mask": []})
    assert Published(connector).replay("node.Person") == by_id(people("abc"))


@pytest.mark.parametrize("row_ids", [True, False])
def test_no_command_that_lacks_the_settings_changes_a_tables_key(tmp_path, kafka, name, row_ids):
    lance.write_dataset(pa.table({"id": ["a"]}), tmp_path / "t.lance", enable_stable_row_ids=row_ids)
    connector = Connector(tmp_path / "t.lance", kafka.brokers, name)
    connector.once(settings={"source.key": ["id"]})
    if row_ids:
        assert connector("resnapshot").stdout == "Requested: t.\n"
        assert "source.key" in connector("reset", "--to", "now", "--yes", status=2).messages
    else:  # With no key of its own, the table keeps the checkpoint's.
        connector("resnapshot")
        connector("reset", "--to", "now", "--yes")
    assert status_of(connector)["state"] == "stopped"
    keys = [record.key for record in Published(connector).data["table.t"]]
    assert keys == [b'{"id":"a"}'] * (1 if row_ids else 2)
    if row_ids:
        connector("reset", "--to", "snapshot", "--yes", settings={"source.key": []})
        assert list(Published(connector).replay("table.t")) == [0]


def test_reset_asks_first(graph, connector, monkeypatch):
    connector.once()
    graph.commit(delete={"Person": ["a"]})
    before = Published(connector).topics
    for answer in ("n\n", ""):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = connector("reset", "--to", "now", status=2)
        assert "skip every change that has not been published?" in result.stderr
    assert "is not a valid position" in connector("reset", "--to", "later", "--yes", status=2).messages
    assert "no commit or branch" in connector("reset", "--to", "after:nope", "--yes", status=2).messages
    assert "--bridge takes" in connector("reset", "--to", "snapshot", "--bridge", "--yes", status=2).messages
    assert Published(connector).topics == before
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    connector("reset", "--to", "now")
    graph.commit(delete={"Person": ["b"]})
    connector.once()
    assert outline(Published(connector).check().events()[4:]) == [("d", "b")]


def test_reset_to_snapshot_carries_the_topics_to_another_graph_with_the_same_types(recorded, kafka, name):
    old, new = recorded("basics"), recorded("branches")
    connector = Connector(old.graph, kafka.brokers, name, {"views": {"jobs": {"path": ["WorksAt"]}}})
    connector.once()
    topics = set(Published(connector).topics)
    connector.source = new.graph
    bare = Connector(new.graph, kafka.brokers, name)
    assert "has views (jobs)" in bare("reset", "--to", "snapshot", "--yes", status=2).messages
    assert "belongs to another graph" in connector("reset", "--to", "now", "--yes", status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    connector.once()
    published = Published(connector).check()
    assert published.state() == new.state()
    assert set(published.topics) == topics
    ids = {change["type"]["name"]: change["type"]["id"] for change in new.changes()}
    assert ids.items() <= {r["type"]["name"]: r["type"]["id"] for r in published.values("schema")}.items()
    connector("verify")


def test_a_rebuilt_graph_keeps_its_masks_and_may_have_other_types(graph, connector, tmp_path):
    connector.settings["select.mask"] = ["Person.email"]
    connector.once()
    renamed = GraphWriter(tmp_path / "renamed.omni", {"Human": PERSON})
    refusal = connector(
        "reset", "--to", "snapshot", "--yes", settings={"source.uri": str(renamed.path)}, status=2
    )
    assert "'Person.email', which matches nothing" in refusal.messages

    shutil.rmtree(graph.path)
    rebuilt = GraphWriter(graph.path, {"Team": {}, "Person": {"mail": pa.string()}})
    rebuilt.commit(append={"Team": [{"id": "core"}], "Person": [{"id": "b", "mail": "b@example.com"}]})
    connector("reset", "--to", "snapshot", "--yes")
    rebuilt.commit(append={"Person": [{"id": "z", "mail": "z@example.com"}]})
    connector.once()
    assert Published(connector).check().state() == {
        ("node", "Team"): {"core": {"id": "core"}},
        ("node", "Person"): {id: {"id": id, "mail": "****"} for id in "bz"},
    }


def test_a_bridge_gets_past_a_bad_commit_with_the_net_changes(graph, connector):
    connector.once()
    graph.commit(upsert={"Person": [{"id": "big", "email": "x" * 2_000_000}, *people("a", 2)]})
    mended = graph.commit(delete={"Person": ["big", "b"]})
    graph.commit(append={"Person": people("d")})
    connector.once(status=3)
    connector("reset", "--to", f"after:{mended}", "--bridge", "--yes")
    assert status_of(connector)["checkpoint"] == mended
    connector.once()
    assert outline(Published(connector).check().events()[4:]) == [("u", "a"), ("d", "b"), ("c", "d")]
    connector("verify")


@pytest.mark.parametrize("to", ["beginning", "after"])
def test_a_history_with_schema_changes_can_be_published_again(recorded, kafka, name, to):
    schema = recorded("schema")
    connector = Connector(
        schema.graph, kafka.brokers, name, {"start": "beginning", "on_schema_change": "resnapshot"}
    )
    connector.once()
    first = schema.steps()[0]["commit"]["graph_commit_id"]
    connector("reset", "--to", to if to == "beginning" else f"after:{first}", "--yes")
    connector.once()
    published = Published(connector).check()  # No seq and no transaction id comes twice.
    assert published.state() == schema.state()
    assert len(published.data) == 4
    assert [e["source"]["table"] for e in published.events() if e["op"] == "c"].count("Team") == 2


def test_reset_to_snapshot_follows_a_graph_that_was_restored_from_a_backup(recorded, kafka, name):
    schema = recorded("schema")
    connector = Connector(schema.graph, kafka.brokers, name)
    connector.once()
    player = Player(schema.graph)
    player.play(until=2)
    assert "restored from an older backup" in connector.once(status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    assert Published(connector).check().state() == schema.state(
        schema.steps()[0]["commit"]["graph_commit_id"]
    )
    player.play()
    connector.once(settings={"on_schema_change": "resnapshot"})
    assert Published(connector).check().state() == schema.state()


@pytest.mark.real_kafka
def test_reset_to_snapshot_mends_a_lost_checkpoint_and_keeps_a_renamed_types_topic(recorded, kafka, name):
    schema = recorded("schema")
    player, connector = Player(schema.graph), Connector(schema.graph, kafka.brokers, name)
    player.play(until=14)
    connector.once()
    player.play(until=16)
    connector.once()
    client = admin(kafka.brokers)
    client.delete_topics([f"{name}.checkpoint"])[f"{name}.checkpoint"].result()
    player.play()
    assert "There is no checkpoint" in connector.once(status=3).messages
    connector("reset", "--to", "snapshot", "--yes")
    published = Published(connector).check()
    assert published.state() == schema.state()
    assert set(published.data) == {"node.Person", "node.Tag", "node.Team", "edge.Knows"}


@pytest.mark.real_kafka
def test_a_connector_holds_on_a_rebuilt_graph_until_it_is_reset(graph, connector, tmp_path):
    rebuilt = GraphWriter(tmp_path / "rebuilt.omni", {"Tag": {}, "Person": PERSON})
    rebuilt.commit(append={"Person": people("bz")})
    with connector.start(tmp_path, {"on_halt": "hold"}) as running:
        connector("status", "--wait", "--timeout", 120)
        graph.path.rename(tmp_path / "old.omni")
        rebuilt.path.rename(graph.path)
        running.wait_until(lambda: running.metric("halted", reason="other_source"), "the halt")
        assert (running.get("/healthz")[0], running.get("/readyz")[0]) == (200, 503)
        connector("reset", "--to", "snapshot", "--yes")
        running.wait_ready()
        running.wait_until(lambda: status_of(connector)["state"] == "running", "it has taken over again")
        assert running.metric("halted") == 0
    assert Published(connector).check().state() == {("node", "Person"): by_id(people("bz"))}


@pytest.mark.real_kafka
def test_a_running_connector_goes_on_after_a_reset_onto_the_new_life_of_its_branch(
    recorded, kafka, name, tmp_path
):
    branches, link = recorded("branches"), tmp_path / "crm.omni"
    link.symlink_to(branches.folder / "first-life.omni")
    connector = Connector(link, kafka.brokers, name, {"source.branch": "reborn", "select.types": ["Person"]})
    with connector.start(tmp_path, {"on_halt": "hold"}) as running:
        connector("status", "--wait", "--timeout", 120)
        (tmp_path / "next").symlink_to(branches.graph)
        (tmp_path / "next").replace(link)
        running.wait_until(lambda: running.metric("halted", reason="branch_recreated"), "the halt")
        connector("reset", "--to", "snapshot", "--yes")
        running.wait_until(lambda: status_of(connector)["state"] == "running", "it has taken over again")
    assert Published(connector).check().replay("node.Person") == branches.state("reborn")["node", "Person"]
