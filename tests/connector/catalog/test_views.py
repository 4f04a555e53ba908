"""Views as users meet them: in settings, commands and topics."""

import pyarrow as pa
import pytest

from tests.support.cli import Connector, Samples, omnifeed
from tests.support.graphs import Player
from tests.support.topics import Published
from tests.support.writer import GraphWriter

EMPLOYMENT = {"path": ["WorksAt"], "properties": ["Person.name", "WorksAt.role", "Company.name"]}
VIEWS = {"views": {"employment": EMPLOYMENT}}


def employment(state):
    people, companies = state["node", "Person"], state["node", "Company"]
    return {
        id: {"id": id, "n0_id": job["src"], "n0_name": people[job["src"]]["name"], "e0_role": job["role"]}
        | {"n1_id": job["dst"], "n1_name": companies[job["dst"]]["name"]}
        for id, job in state["edge", "WorksAt"].items()
    }


def exported(graph, view, settings, *more):
    return {
        line["data"]["id"]: line["data"]
        for line in omnifeed("export", graph, "--view", view, *more, settings=settings).lines
    }


@pytest.mark.real_kafka
def test_view_events_follow_the_edges_in_their_commits_transaction(recorded, kafka, name, tmp_path):
    basics = recorded("basics")
    settings = VIEWS | {"start": "beginning", "kafka.max_transaction_events": 7}
    connector = Connector(basics.graph, kafka.brokers, name, settings)
    connector.once("--stats", tmp_path / "stats")
    published = Published(connector).check()
    assert published.replay("view.employment") == employment(basics.state())
    kinds = {}
    for event in published.events():
        kinds.setdefault(event["transaction"]["id"], []).append(event["source"]["schema"])
    assert all(order == sorted(order, key=["node", "edge", "view"].index) for order in kinds.values())
    stats = Samples((tmp_path / "stats").read_text())
    assert stats("view_events_total", view="employment") == len(published.events("view.employment"))
    assert stats("view_lookups_total", view="employment") > 0


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "upsert", "omnigraph"])
@pytest.mark.slow
def test_changes_prints_only_the_view_in_every_format(recorded, format):
    basics = recorded("basics")
    arguments = ["--view", "employment", "--format", format, "--start", "snapshot"]
    after = {
        "debezium": lambda record: record["after"],
        "debezium-schema": lambda record: record["payload"]["after"],
        "upsert": lambda record: record,
        "omnigraph": lambda record: {"id": record["id"], **record["after"]["properties"]},
    }[format]
    records = omnifeed("changes", basics.graph, *arguments, settings=VIEWS).lines
    assert [after(record) for record in records] == list(employment(basics.state()).values())


def test_a_view_added_later_is_installed_at_the_checkpoint_and_nothing_else_is_published(
    recorded, kafka, name
):
    basics = recorded("basics")
    player, connector = Player(basics.graph), Connector(basics.graph, kafka.brokers, name)
    player.play(until=4)
    connector.once()
    before = Published(connector)
    player.play()
    connector.once(settings=VIEWS)
    published = Published(connector).check()
    installed = [event for event in published.events()[len(before.events()) :] if event["op"] == "r"]
    at = before.checkpoint["lines"][""]["commit"]["id"]
    assert {(event["source"]["table"], event["source"]["commit_id"]) for event in installed} == {
        ("employment", at)
    }
    assert published.replay("view.employment") == employment(basics.state())


def test_a_changed_definition_installs_anew_and_deletes_the_rows_that_no_longer_belong(recorded, kafka, name):
    basics = recorded("basics")
    connector = Connector(basics.graph, kafka.brokers, name, VIEWS)
    connector.once()
    for definition in (
        {"path": ["Knows"], "properties": ["Person.name"]},
        {"path": ["Knows"], "properties": ["Person.age"]},
    ):
        settings = {"views": {"employment": definition}}
        connector.once(settings=settings)
        published = Published(connector).check()
        assert published.replay("view.employment") == exported(basics.graph, "employment", settings)
    assert set(published.replay("view.employment")["k1"]) == {"id", "n0_id", "n0_age", "n1_id", "n1_age"}
    deleted = [event["before"] for event in published.events("view.employment") if event["op"] == "d"]
    kept = ("id", "n0_id", "n0_name", "n1_id")  # What the view no longer shows is not published again.
    assert deleted == [{k: row[k] for k in kept} for row in employment(basics.state()).values()]
    connector("verify")


def test_a_view_that_is_added_again_does_not_repeat_what_was_excluded_meanwhile(recorded, kafka, name):
    basics, views = recorded("basics"), {"views": {"e": {"path": ["WorksAt"]}}}
    player, connector = Player(basics.graph), Connector(basics.graph, kafka.brokers, name)
    player.play(until=3)
    connector.once(settings=views)
    player.play()
    connector.settings["select.exclude_properties"] = ["Person.city"]
    connector.once()
    connector.once(settings=views)
    deleted = [event["before"] for event in Published(connector).events("view.e") if event["op"] == "d"]
    assert {("n0_name" in image, "n0_city" in image) for image in deleted} == {(True, False)}


@pytest.mark.parametrize("policy", ["auto", "announce"])
def test_a_view_follows_renames_and_schema_changes(recorded, kafka, name, policy):
    schema = recorded("schema")
    views = {"all": {"path": ["Knows"]}, "names": {"path": ["Knows"], "properties": ["Person.name"]}}
    settings = {"views": views, "on_schema_change": policy}
    player, connector = Player(schema.graph), Connector(schema.graph, kafka.brokers, name, settings)
    for version in (2, 6, 16, 20):
        player.play(until=version)
        connector.once()
        connector("verify")
    published = Published(connector).check()
    last = [schema for schema in published.values("schema") if schema["type"]["name"] == "names"][-1]
    assert [column["name"] for column in last["columns"]] == [
        "id",
        "n0_id",
        "n0_full_name",
        "n1_id",
        "n1_full_name",
    ]
    assert published.replay("view.names")["k1"]["n1_full_name"] == "Bee"


def test_a_view_follows_the_gap_policy(recorded, kafka, name):
    cleanup = recorded("cleanup")
    connector = Connector(
        cleanup.folder / "early.omni", kafka.brokers, name, VIEWS | {"select.types": ["employment"]}
    )
    connector.once()
    assert "w-bo" in Published(connector).replay("view.employment")
    connector.source = cleanup.graph
    assert "on_gap: resnapshot" in connector.once(status=3).messages
    connector.once(settings={"on_gap": "resnapshot"})
    published = Published(connector).check()
    assert list(published.data) == ["view.employment"]
    assert published.replay("view.employment") == employment(cleanup.state())


def test_without_a_list_a_view_shows_all_but_vectors_and_blobs_under_the_rules(recorded):
    select = {
        "mask": ["Person.name"],
        "hash": ["WorksAt.role"],
        "hash_key": "a key",
        "exclude_properties": ["*.staff"],
    }
    rows = exported(
        recorded("random-1").graph, "v", {"views": {"v": {"path": ["~WorksAt"]}}, "select": select}
    )
    person = {f"n1_{name}" for name in ("id", "handle", "name", "age", "city", "seen", "tags")}
    assert {tuple(sorted(row)) for row in rows.values()} == {
        tuple(sorted({"id", "n0_id", "n0_name", "n0_slug", "e0_role", *person}))
    }
    assert {row["n1_name"] for row in rows.values()} == {"****"}
    assert {len(row["e0_role"]) for row in rows.values() if row["e0_role"]} == {64}


@pytest.mark.slow
def test_renaming_a_company_costs_its_employees_and_not_the_graph(recorded, tmp_path):
    large = recorded("large")
    (step,) = [
        s for s in large.steps() if any(c["id"] == "c007" and c["op"] == "update" for c in s["changes"])
    ]
    Player(large.graph).play(until=step["commit"]["manifest_version"])
    start = ["--start", f"after:{step['commit']['parent_commit_id']}", "--stats", tmp_path / "stats"]
    events = omnifeed("changes", large.graph, "--view", "employment", *start, settings=VIEWS).lines
    jobs = omnifeed("export", large.graph, settings={"select.types": ["WorksAt"]}).lines
    assert [event["after"]["id"] for event in events] == sorted(
        job["data"]["id"] for job in jobs if job["to"] == "c007"
    )
    assert {(event["op"], event["before"]["n1_name"] != event["after"]["n1_name"]) for event in events} == {
        ("u", True)
    }
    stats = Samples((tmp_path / "stats").read_text())
    # A process reads the column that it joins by once, since an index may have lost some edges.
    assert stats("view_rows_scanned_total") - len(jobs) <= 10 * len(events) <= 1000


@pytest.mark.parametrize("command", [["changes", "--view"], ["export", "--view"], ["explain"]])
@pytest.mark.slow
def test_one_view_can_be_asked_for_where_the_selection_names_another_too(recorded, command):
    views = {"employment": EMPLOYMENT, "friends": {"path": ["Knows"]}}
    arguments = command[0], recorded("basics").graph, *command[1:], "employment", "--format", "upsert"
    both = omnifeed(*arguments, settings={"views": views, "select.types": list(views)})
    assert both.stdout == omnifeed(*arguments, settings=VIEWS).stdout != ""


def test_explain_prints_the_paths_and_which_are_dropped(recorded):
    graph = recorded("basics").graph
    text = omnifeed("explain", graph, "employment", settings=VIEWS).stdout
    assert (text.count("(dropped at install)"), text.count("(kept at install)")) == (2, 1)
    (plan,) = omnifeed("explain", "employment", "--json", settings=VIEWS | {"source.uri": str(graph)}).lines
    assert plan["paths"][1] == {
        "input": "e0:WorksAt",
        "joins": [{"input": "n1:Company", "strict": True}, {"input": "n0:Person", "strict": False}],
        "dropped_at_install": True,
    }


@pytest.mark.parametrize(
    ("view", "more", "words"),
    [
        ({"path": ["WorksAt", "Knows"]}, {}, "it reaches Company, but Knows starts at Person"),
        ({"path": ["WorksAt", "WorksAt"]}, {}, "Write ~WorksAt"),
        ({"path": ["Person"]}, {}, "Choose from: Knows, WorksAt"),
        ({"path": ["Knows"] * 4}, {}, "at most 3"),
        ({"path": []}, {}, "at least 1"),
        ({"path": ["Knows"], "properties": ["Person.nmae"]}, {}, "Person.name"),
        ({"path": ["Knows"], "properties": ["Company.name"]}, {}, "only these types: Person, Knows"),
        ({"path": ["Knows"], "properties": ["*.staff"]}, {}, "no property on its path"),
        ({"path": ["WorksAt"], "properties": ["WorksAt.src"]}, {}, "Choose from: WorksAt.id, WorksAt.role"),
        ({"path": ["Knows"]}, {"select.exclude_types": ["Person"]}, "select.exclude_types"),
    ],
)
@pytest.mark.slow
def test_a_view_that_cannot_work_is_refused_with_the_reason(recorded, view, more, words):
    result = omnifeed("changes", recorded("basics").graph, settings={"views": {"v": view}, **more}, status=2)
    assert words in result.messages
    assert result.stdout == ""


def test_a_plain_table_says_that_it_cannot_serve_views(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"name": pa.string()}})
    assert "no graph" in omnifeed("changes", graph.datasets["Person"].uri, settings=VIEWS, status=2).messages
