"""The documents of every commit of seeded and recorded histories, against brute force."""

from dataclasses import replace

import pytest

from tests.support.documents import COMPANY, PERSON, WEIGHED, Definition, RandomGraph, check_events
from tests.support.graphs import Player
from tests.support.memory import InMemory


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_each_seeded_commit_gives_just_the_documents_that_it_changed(tmp_path, seed):
    graph, definitions = RandomGraph(tmp_path / "g.omni", seed), {"c": COMPANY, "p": PERSON, "w": WEIGHED}
    views = {f"{name}_early": definition.settings for name, definition in definitions.items()}
    connector = InMemory(graph.play(7).path, {"views": views, "start": "beginning"})
    connector.run()
    graph.play(3)
    connector.run({"views": views | {f"{name}_late": each.settings for name, each in definitions.items()}})
    published = connector.published.check()
    for name, definition in definitions.items():
        for when, ops in (("early", "cu"), ("late", "ru")):
            events = published.events(f"view.{name}_{when}")
            assert check_events(events, graph.states, definition.documents)
            assert {event["op"] for event in events} >= set(ops)
    assert any(event["op"] == "d" for event in published.events("view.p_early"))


STAFFED = replace(COMPANY, fields={name: COMPANY.fields[name] for name in ("people", "years")})
FRIENDS = Definition("Person", {"friends": PERSON.fields["friends"]}, ("Person.name",))


def recorded_states(recording):
    states = {}
    for step in recording.steps()[1:]:
        state = recording.state_at(step["commit"]["manifest_version"])
        empty = {type: {} for type in ("Person", "Company", "WorksAt", "Knows")}
        states[step["commit"]["graph_commit_id"]] = empty | {type: rows for (_, type), rows in state.items()}
    return states


@pytest.mark.parametrize(
    ("graph", "definition"), [("basics", PERSON), ("random-1", STAFFED), ("random-2", FRIENDS)]
)
@pytest.mark.slow
def test_each_recorded_commit_gives_just_the_documents_that_it_changed(recorded, graph, definition):
    recording = recorded(graph)
    player, steps = Player(recording.graph), recording.steps()
    player.play(until=steps[1]["commit"]["manifest_version"])
    connector = InMemory(recording.graph, {"views": {"v": definition.settings}, "select.types": ["v"]})
    connector.run()
    player.play()
    connector.run()
    events = connector.published.check().events()
    assert check_events(events, recorded_states(recording), definition.documents)
    assert {"r", "u"} <= {event["op"] for event in events}


def test_a_document_shares_the_transaction_of_its_commits_other_events(tmp_path):
    graph = RandomGraph(tmp_path / "g.omni", 1).play(3)
    connector = InMemory(graph.path, {"views": {"v": STAFFED.settings}, "start": "beginning"})
    connector.run()
    events = connector.published.check().events()
    of_types = {
        e["source"]["commit_id"]: e["transaction"]["id"] for e in events if e["source"]["table"] != "v"
    }
    of_view = {
        (e["source"]["commit_id"], e["transaction"]["id"]) for e in events if e["source"]["table"] == "v"
    }
    assert of_view and of_view <= set(of_types.items())
