"""Branches that the real engine writes. Set OMNIGRAPH_BIN and OMNIGRAPH_SERVER_BIN; without them this skips."""

from omnifeed.store import open_source
from tests.support.branches import check_markers, outline, rows_of
from tests.support.engine import Engine
from tests.support.memory import InMemory

SCHEMA = "node Person { handle: String @key  age: I32 }"
SETTINGS = {"source.branches": ["*"], "start": "beginning"}


def test_every_branch_equals_its_export_from_the_files_and_from_the_server(tmp_path):
    engine = Engine(tmp_path / "cluster", SCHEMA)
    engine.load([{"type": "Person", "data": {"handle": handle, "age": 1}} for handle in ("ada", "bo")])
    with engine.serve() as url:
        connectors = [InMemory(engine.path, SETTINGS), InMemory(url, SETTINGS)]

        def compare(*branches):
            for connector in connectors:
                connector.run()
            for branch in ("main", *branches):
                ids = {commit.id for commit in open_source(engine.path, branch=branch).commits()}
                exported = {(row["type"], row["data"]["id"]): row["data"] for row in engine.export(branch)}
                for connector in connectors:
                    assert rows_of(connector.published, ids) == exported, branch

        compare()
        engine.branch("create", "agent/7")
        engine.mutate('update Person set { age: 2 } where handle = "ada"', "agent/7")
        engine.mutate('insert Person { handle: "cy", age: 3 }')
        compare("agent/7")
        engine.branch("create", "review", "--from", "agent/7")
        engine.mutate('delete Person where handle = "bo"', "review")
        compare("agent/7", "review")
        engine.branch("merge", "agent/7", "--into", "main")
        compare("agent/7", "review")
        engine.branch("delete", "review")
        engine.branch("delete", "agent/7")
        compare()
        engine.branch("create", "agent/7")
        engine.mutate('update Person set { age: 4 } where handle = "bo"', "agent/7")
        compare("agent/7")
        # Between two polls, a name is used again, and another branch comes and goes.
        engine.branch("delete", "agent/7")
        engine.branch("create", "agent/7")
        engine.mutate('update Person set { age: 5 } where handle = "cy"', "agent/7")
        engine.branch("create", "quick")
        engine.mutate('insert Person { handle: "di", age: 6 }', "quick")
        engine.branch("merge", "quick", "--into", "main")
        engine.branch("delete", "quick")
        compare("agent/7")

    for connector in connectors:
        check_markers(connector.published)
        lives = outline(connector.published)
        assert [life for life in lives if "review" in life] == [("created", "review"), ("deleted", "review")]
        assert [life for life in lives if "agent/7" in life] == [
            ("created", "agent/7"),
            ("merged", "agent/7", "main"),
            ("deleted", "agent/7"),
            ("created", "agent/7"),
            ("deleted", "agent/7"),
            ("created", "agent/7"),
        ]
