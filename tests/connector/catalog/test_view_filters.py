"""`select.where` on a view."""

from dataclasses import replace

import pytest

from omnifeed.store.errors import Halt
from tests.support.cli import Connector, omnifeed
from tests.support.documents import COMPANY, RandomGraph, check_events
from tests.support.graphs import Player
from tests.support.memory import InMemory
from tests.support.topics import Published

JOBS = {"path": ["WorksAt"], "properties": ["Person.name", "WorksAt.role"]}


def jobs(state):
    people, companies = state["Person"], state["Company"]
    return {
        id: {"id": id, "n0_id": job["src"], "n0_name": people[job["src"]]["name"], "e0_role": job["role"]}
        | {"n1_id": job["dst"]}
        for id, job in state["WorksAt"].items()
        if job["src"] in people and job["dst"] in companies
    }


def only(rows_of, passes):
    return lambda state: {id: row for id, row in rows_of(state).items() if passes(row)}


@pytest.mark.slow
def test_rows_of_both_kinds_enter_and_leave_with_the_commit_that_changes_the_answer(tmp_path):
    graph = RandomGraph(tmp_path / "g.omni", 3).play(12)
    where = {"company": "headcount <= 1", "jobs": "n0_name = 'p' OR e0_role = 'q'"}
    company = replace(COMPANY, fields={"headcount": COMPANY.fields["headcount"]})
    views = {"company": company.settings, "jobs": JOBS}
    connector = InMemory(graph.path, {"views": views, "select.where": where, "start": "beginning"})
    connector.run()
    published = connector.published.check()
    for view, wanted in (
        ("company", only(company.documents, lambda row: row["headcount"] <= 1)),
        ("jobs", only(jobs, lambda row: row["n0_name"] == "p" or row["e0_role"] == "q")),
    ):
        check_events(events := published.events(f"view.{view}"), graph.states, wanted)
        assert {"c", "d"} <= {event["op"] for event in events}
    assert published.replay("node.Company") == graph.state["Company"]


def rows(graph, settings, *arguments):
    return [line["data"] for line in omnifeed("export", graph, *arguments, settings=settings).lines]


def test_it_sees_masks_and_not_what_they_hide(recorded):
    graph, settings = recorded("basics").graph, {"views": {"jobs": JOBS}}
    every = rows(graph, settings, "--view", "jobs")
    named = {"select.where": {"jobs": f"n0_name = '{every[0]['n0_name']}'"}}
    assert rows(graph, settings | named, "--view", "jobs")
    settings["select.mask"] = ["Person.name"]
    assert rows(graph, settings | named, "--view", "jobs") == []
    assert len(
        rows(graph, settings | {"select.where": {"jobs": "n0_name = '****'"}}, "--view", "jobs")
    ) == len(every)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"select.where": {"jobs": "n0_age > 1"}}, "Its columns are: id, n0_id, n0_name, e0_role, n1_id."),
        (
            {"select.where": {"jobs": "e0_role = 'a'"}, "select.exclude_properties": ["WorksAt.role"]},
            "n0_name, n1_id.",
        ),
        ({"select.where": {"job*": "id = 'a'"}}, "A view takes its exact name: jobs."),
    ],
)
def test_what_the_row_does_not_show_is_refused(recorded, settings, words):
    result = omnifeed(
        "changes", recorded("basics").graph, settings={"views": {"jobs": JOBS}, **settings}, status=2
    )
    assert words in result.messages


def test_a_type_of_that_name_wins(recorded):
    graph = recorded("basics").graph
    settings = {"views": {"Knows": JOBS}, "select.where": {"Knows": "id = 'none'"}, "select.types": ["Knows"]}
    assert rows(graph, settings) == []
    assert (
        rows(graph, settings, "--view", "Knows")
        == rows(graph, {"views": {"Knows": JOBS}}, "--view", "Knows")
        != []
    )


def test_commands_that_leave_the_view_out_do_not_give_its_filter_to_a_type(recorded):
    graph, views = recorded("basics").graph, {"views": {"company": COMPANY.settings, "jobs": JOBS}}
    filtered = views | {"select.where": {"company": "id = 'none'"}}
    for arguments in ((), ("--view", "jobs")):
        assert rows(graph, filtered, *arguments) == rows(graph, views, *arguments) != []


def test_a_new_condition_or_a_new_mask_deletes_the_rows_that_no_longer_pass(recorded, kafka, name):
    Player(graph := recorded("basics").graph).play(until=2)
    connector = Connector(graph, kafka.brokers, name, {"views": {"jobs": JOBS}})
    connector.once()
    first, *others = Published(connector).replay("view.jobs").values()
    connector.settings["select.where"] = {"jobs": f"n0_name = '{first['n0_name']}'"}
    connector.once()
    assert others and list(Published(connector).replay("view.jobs").values()) == [first]
    connector("verify")
    connector.once(settings={"select.mask": ["Person.name"]})
    assert Published(connector).check().replay("view.jobs") == {}


def test_a_rename_stops_it_and_the_new_name_fits_earlier_commits_too(recorded):
    schema = recorded("schema")
    player, views = Player(schema.graph), {"views": {"v": {"root": "Person"}}, "select.types": ["v"]}
    player.play(until=2)
    connector = InMemory(schema.graph, views | {"select.where": {"v": "name != ''"}})
    connector.run()
    player.play(until=6)
    with pytest.raises(Halt, match="no longer fits v"):
        connector.run()
    renamed = {"select.where": {"v": "full_name != ''"}}
    connector.run(renamed)
    assert list(connector.published.replay("view.v").values()) == rows(
        schema.graph, views | renamed, "--view", "v"
    )
    assert not any(event["op"] == "d" for event in connector.published.events())
