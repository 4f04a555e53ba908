"""examples/proposals.py, against `omnifeed diff A...B`."""

import json
import random
import runpy
import sys

import pytest

from tests.support.branches import Agents, branch_events
from tests.support.cli import Connector, omnifeed
from tests.support.memory import InMemory
from tests.support.processes import Server
from tests.support.tools import ROOT

SCRIPT = ROOT / "examples/proposals.py"
EVERY = {"source.branches": ["*"], "start": "beginning"}


def changes(proposals):
    return {p["branch"]: [(row["type"], row["before"], row["after"]) for row in p["rows"]] for p in proposals}


def diffs(graph):
    """What each branch has that its parent lacks, in the example's order."""
    found = {}
    for branch in omnifeed("branches", graph, "--json").lines[1:]:
        events = omnifeed("diff", graph, f"{branch['parent']}...{branch['branch']}").lines
        events.sort(
            key=lambda e: (e["source"]["schema"], e["source"]["table"], (e["after"] or e["before"])["id"])
        )
        found[branch["branch"]] = [(e["source"]["table"], e["before"], e["after"]) for e in events]
    return {branch: rows for branch, rows in found.items() if rows}


def listed(published, seed):
    """The example's list, when the events come in any order among the records of the branches' lives."""
    rng, records = random.Random(seed), [("branches", life) for life in published.values("branches")]
    for event in branch_events(published):
        records.insert(rng.randint(0, len(records)), ("branch", event))
    proposals = runpy.run_path(str(SCRIPT))["Proposals"]()
    for record in records:
        proposals.add(*record)
    return proposals.open()


def test_the_list_is_right_at_every_stage(tmp_path):
    agents = Agents(tmp_path)
    connector = InMemory(agents.graph, EVERY)
    for stage in range(len(agents.stages)):
        agents.go_to(stage)
        connector.run()
        proposals = listed(connector.published, stage)
        assert changes(proposals) == diffs(agents.graph), stage
    assert [(p["branch"], p["actors"]) for p in proposals] == [
        ("agent/39", ["agent-39"]),
        ("agent/54", ["agent-54"]),
    ]


def test_merges_between_branches_and_from_main(recorded):
    graph = recorded("branches").graph
    connector = InMemory(graph, EVERY)
    connector.run()
    expected = diffs(graph)
    assert changes(listed(connector.published, 0)) == expected
    assert set(expected) == {"behind", "reborn"}


@pytest.mark.slow
def test_it_follows_kafka(tmp_path, kafka, name):
    agents = Agents(tmp_path)
    connector = Connector(agents.graph, kafka.brokers, name, EVERY)
    with Server([sys.executable, SCRIPT, kafka.brokers, name], tmp_path / "proposals.log") as example:

        def shown():
            lines = [
                line for line in example.output().splitlines() if line.startswith("[") and line.endswith("]")
            ]
            return lines and changes(json.loads(lines[-1]))

        for stage in (2, 3):
            agents.go_to(stage)
            connector.once()
            expected = diffs(agents.graph)
            example.wait_until(lambda expected=expected: shown() == expected, "the list is right")
