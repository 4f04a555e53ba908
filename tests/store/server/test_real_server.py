"""Against the real server. Set OMNIGRAPH_BIN and OMNIGRAPH_SERVER_BIN; without them these skip."""

import contextlib
import math
from itertools import groupby

import pytest

from omnifeed import feed
from omnifeed.connector.ops import crosscheck as against
from omnifeed.store import Halt, Unreachable, open_source
from omnifeed.store.errors import NoBranch, NoSource, Reason
from omnifeed.store.open import SourceOptions, open_with
from omnifeed.store.server import type_ids
from tests.support.engine import Engine
from tests.support.processes import free_port
from tests.support.standin_reading import Replica, events, history_events, values

SCHEMA = """
node Person { handle: String @key  age: I32? }
node Team { slug: String @key }
edge In: Person -> Team { since: Date? }
"""
ROWS = [
    {"type": "Person", "data": {"handle": "ada", "age": 1}},
    {"type": "Person", "data": {"handle": "bo"}},
    {"type": "Team", "data": {"slug": "core"}},
    {"edge": "In", "from": "bo", "to": "core", "data": {"since": "2024-02-29"}},
]


@pytest.fixture
def graph(tmp_path):
    graph = Engine(tmp_path, SCHEMA, policy={"all": ["read", "export"], "reader": ["read"]})
    graph.load(ROWS)
    return graph


@pytest.fixture(autouse=True)
def search_for_type_ids_to_the_end(monkeypatch):
    """On a slow server the search would give up, and the types would have other ids than in the files."""
    monkeypatch.setattr(type_ids, "_SECONDS", math.inf)


def serve(graph):
    return graph.serve({"all": "t-all", "reader": "t-reader"})


def stored(graph):
    files = open_source(graph.path)
    snapshot = files.snapshot(files.head())
    state = {pin.type.name: {} for pin in snapshot.pins.values()}
    for emit in feed.rows(snapshot):
        state[emit.type.name] |= {row["id"]: row for row in values(emit.after)}
    return state


def serving(recording, tmp_path):
    graph = Engine(tmp_path, (recording.graph / "_schema.pg").read_text())
    graph.adopt(recording.graph)
    return graph


@pytest.mark.parametrize("name", ["basics", "types", "blobs", "crashed", "branches", "cookbook-pharma-intel"])
def test_a_recorded_graph_reads_the_same_from_the_server_as_from_its_files(recorded, tmp_path, name):
    graph = serving(recorded(name), tmp_path)
    files = open_source(graph.path)
    with graph.serve() as url:
        assert history_events(open_source(url)) == history_events(files)
        served = open_with(url, SourceOptions(needs_type_ids=True))
        assert events(feed.rows(served.snapshot(served.anchor()))) == events(
            feed.rows(files.snapshot(files.head()))
        )
        agreed, said = against.report(files, open_source(url), 1000)
        assert agreed and "not compared" not in said, said


def test_a_random_history_reads_the_same_if_the_server_is_restarted_at_each_overwrite(recorded, tmp_path):
    """Release 0.10 caches row ids by fragment id, which an overwrite uses again."""
    recording = recorded("random-2")
    graph, served = serving(recording, tmp_path), {}
    for overwrites, steps in groupby(recording.steps(), lambda step: "overwrite" in step["step"]):
        for run in ([step] for step in steps) if overwrites else [list(steps)]:
            with graph.serve() as url:
                source = open_source(url)
                for step in run:
                    before, after = (
                        source.find(step["commit"][f"{n}_commit_id"]) for n in ("parent", "graph")
                    )
                    served[after] = events(feed.changes(source.snapshot(before), source.snapshot(after)))
    assert served == history_events(open_source(graph.path))


def test_the_recorded_schema_changes_replay_to_the_graph(recorded, tmp_path):
    graph, replica = serving(recorded("schema"), tmp_path), None
    for _ in range(8):  # A schema change overwrites its table too, after which release 0.10 may fail.
        with graph.serve() as url, contextlib.suppress(Unreachable):
            source = open_source(url)
            replica = replica or Replica(source, source.origin())
            replica.catch_up(source)
            state = replica.state(source)
            break
    assert state == stored(graph)


def test_writes_a_schema_change_and_a_cleanup_are_followed(graph):
    with serve(graph) as url:
        source = open_source(url, token="t-all")
        replica = Replica(source, source.origin())
        replica.catch_up(source)
        graph.mutate('update Person set { age: 2 } where handle = "ada"')
        replica.catch_up(source)
        assert replica.state(source) == stored(graph)

    graph.mutate('update Person set { age: 3 } where handle = "ada"')
    graph.apply_schema(SCHEMA.replace("age: I32?", 'years: I32? @rename_from("age")  city: String?'))
    graph.mutate('update Person set { city: "Oslo" } where handle = "ada"')
    with serve(graph) as url:
        source = open_source(url, token="t-all")
        replica.catch_up(source)
        assert replica.state(source) == stored(graph) and not replica.reconciled

        graph.mutate('delete Person where handle = "bo"')
        graph.mutate('update Person set { years: 4 } where handle = "ada"')
        graph.optimize()
        graph.cleanup()
        replica.catch_up(source)
        assert replica.gaps and replica.state(source) == stored(graph)


def test_a_schema_change_waits_for_the_restart_that_follows_it(graph):
    port = free_port()
    with graph.serve({"all": "t-all"}, port) as url:
        source = open_source(url, token="t-all")
        replica = Replica(source, source.origin())
        replica.catch_up(source)
        graph.apply_schema(SCHEMA.replace("age: I32?", "age: I32?  city: String?"))
        graph.load([{"type": "Person", "data": {"handle": "cy", "city": "Oslo"}}])
        with pytest.raises(Unreachable, match="Restart the server"):
            replica.catch_up(source)
    with graph.serve({"all": "t-all"}, port):
        replica.catch_up(source)
        assert replica.state(source) == stored(graph) and not replica.reconciled


def test_a_commit_of_several_pages_arrives_whole(graph):
    graph.branch("create", "bulk")
    for part in "pq":
        graph.load([{"type": "Person", "data": {"handle": f"{part}{n}"}} for n in range(6000)], branch="bulk")
    graph.branch("merge", "bulk")
    with serve(graph) as url:
        served = history_events(open_source(url, token="t-reader"))
        assert max(map(len, served.values())) > 8192
        assert served == history_events(open_source(graph.path))


def test_a_branch_has_the_identity_of_its_files_and_its_end_is_noticed(graph):
    graph.branch("create", "team/dev")
    graph.mutate('update Person set { age: 9 } where handle = "ada"', branch="team/dev")
    with serve(graph) as url:
        served, files = (
            open_source(url, branch="team/dev", token="t-all"),
            open_source(graph.path, branch="team/dev"),
        )
        assert served.identity.witness == files.identity.witness is not None
        assert history_events(served) == history_events(files)
        assert served.branches() == files.branches() and served.anchor() == files.head()
        for verb, reason in (("delete", Reason.BRANCH_DELETED), ("create", Reason.BRANCH_RECREATED)):
            graph.branch(verb, "team/dev")
            with pytest.raises(Halt) as error:
                served.head()
            assert error.value.reason is reason


def test_refusals_name_their_cause(graph):
    with serve(graph) as url:
        with pytest.raises(Halt, match="`read` permission"):
            open_source(url)
        with pytest.raises(Halt, match="`export` permission"):
            open_source(url, token="t-reader").anchor()
        with pytest.raises(NoSource):
            open_source(f"{url}x", token="t-all")
        with pytest.raises(NoBranch):
            open_source(url, branch="nope", token="t-all")


def test_a_snapshot_reads_no_old_commit_that_would_make_the_server_misread_new_ones(graph):
    edge = {"edge": "In", "from": "ada", "to": "core", "data": {}}
    for age in (2, 3):
        people = [{"type": "Person", "data": {"handle": h, "age": age}} for h in ("cy", "di", "bo", "ada")]
        graph.load([*people[age - 2 :], ROWS[2], edge], "overwrite")
    with serve(graph) as url:
        source = open_source(url, token="t-all")
        before = source.snapshot(source.anchor())
        graph.load([{"type": "Person", "data": {"handle": h, "age": 9}} for h in ("ada", "bo", "di")])
        served = events(feed.changes(before, source.snapshot(source.head())))
    assert served == list(history_events(open_source(graph.path)).values())[-1]
    assert [op for _, op, *_ in served] == [feed.Op.UPDATE] * 3
