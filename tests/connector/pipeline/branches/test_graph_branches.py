import json
import shutil
import weakref
from dataclasses import replace

import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.store import clock, open_source
from omnifeed.store.cache import SharedCache
from tests.support import standin_graphs
from tests.support.branch_writer import BranchWriter
from tests.support.branches import (
    Agents,
    branch_events,
    catch_up,
    check_markers,
    outline,
    rows_of,
    trunk_records,
)
from tests.support.cli import Connector, omnifeed
from tests.support.graphs import Recording
from tests.support.later.graph import Rewritten
from tests.support.memory import InMemory
from tests.support.standin import StandIn
from tests.support.topics import Published
from tests.support.writer import GraphWriter

EVERY = {"source.branches": ["*"]}
LIVES = [
    ("created", "agent/80"),
    ("created", "idle"),
    ("created", "agent/39"),
    ("created", "review"),
    ("merged", "agent/80", "main"),
    ("created", "agent/54"),
    ("deleted", "agent/80"),
    ("deleted", "agent/54"),
    ("created", "agent/54"),
    ("merged", "?", "main"),
    ("merged", "agent/39", "main"),
    ("deleted", "review"),
]


@pytest.fixture
def agents(tmp_path):
    return Agents(tmp_path)


@pytest.mark.parametrize("restarts", [False, True])
def test_every_branch_equals_the_engines_export_at_every_stage(agents, restarts):
    connector, alone = (
        InMemory(agents.graph, EVERY | {"start": "beginning"}),
        InMemory(agents.graph, {"start": "beginning"}),
    )
    connector.run()
    for stage, about in enumerate(agents.stages):
        agents.go_to(stage)
        connector.run() if restarts else catch_up(connector)
        for branch in about["heads"]:
            assert rows_of(connector.published, agents.commit_ids(branch)) == agents.export(branch)
    alone.run()
    published = connector.published
    assert trunk_records(published) == trunk_records(alone.published)
    assert sorted(outline(published)) == sorted(LIVES)
    assert [life for life in outline(published) if "agent/54" in life] == [
        x for x in LIVES if "agent/54" in x
    ]
    lives = published.values("branches")
    assert [life["branch"] for life in lives if not life["complete"]] == [None]
    assert len({life["branch_id"] for life in lives if life["branch"] == "agent/54"}) == 2
    assert {(life["db"], life["table"]) for life in lives} == {("graph", None)}
    check_markers(published)
    assert list(published.topics["branch.node.Person"][0].key_json()) == ["_branch", "id"]
    checkpoint = connector.committed
    assert len(checkpoint.branches) == len(checkpoint.offsets) - 1 == 3
    assert not checkpoint.streams_in("/branch=idle") and not checkpoint.streams_in("/branch=review")


def records_in_order(connector, **options):
    """Each life record as in `outline`, and each commit's id at its END marker."""
    for step in connector.steps(**options):
        for value in (getattr(record, "value", {}) for record in step.records):
            if "event" in value:
                yield value["event"], value["branch"], value["commit_id"]
            elif value.get("status") == "END":
                yield value["id"]


@pytest.mark.parametrize("take_turns", [False, True])
def test_a_life_record_follows_the_commits_that_it_names(agents, take_turns):
    agents.go_to(3)
    order = list(
        records_in_order(InMemory(agents.graph, EVERY | {"start": "beginning"}), take_turns=take_turns)
    )
    lives = [each for each in order if isinstance(each, tuple)]
    assert len(lives) == 5
    for life in lives:
        assert order.index(life[2]) < order.index(life)
    (merged,) = [life for life in lives if life[0] == "merged"]
    assert merged[1] == "agent/80"
    assert order.index(agents.stages[3]["heads"]["agent/80"]) < order.index(merged)


def test_a_crash_after_any_step_changes_nothing(agents):
    whole = InMemory(agents.graph, EVERY | {"kafka.max_transaction_events": 2})
    agents.go_to(2)
    whole.run()
    crashing = whole.copy()
    agents.go_to(3)
    whole.run()
    while crashing.run(steps=1):
        pass

    def essence(published):
        return sorted(
            json.dumps([e["source"]["branch"], e["transaction"], e["before"], e["after"]])
            for e in branch_events(published)
        )

    assert essence(crashing.published) == essence(whole.published)
    assert sorted(outline(crashing.published)) == sorted(outline(whole.published))
    check_markers(crashing.published)


def test_a_branch_that_is_deleted_in_its_turn_is_declared_incomplete(agents):
    connector = InMemory(agents.graph, {"source.branches": ["agent/8*"], "kafka.max_transaction_events": 1})
    agents.go_to(3)
    steps = connector.steps()
    while not branch_events(connector.published):
        next(steps)
    agents.go_to(4)
    list(steps)
    created, deleted = connector.published.values("branches")
    assert (created["complete"], deleted["event"], deleted["complete"]) == (True, "deleted", False)
    assert not connector.committed.branches
    check_markers(connector.published)


def test_a_missing_volume_is_no_deletion(agents):
    agents.go_to(2)
    connector = InMemory(agents.graph, EVERY)
    connector.run()
    shutil.move(agents.graph, agents.graph.with_name("away"))
    with pytest.raises(Exception, match="Check the volume"):
        catch_up(connector)
    assert {life[0] for life in outline(connector.published)} == {"created"}


def test_a_branch_that_leaves_the_settings_is_forgotten_without_a_record(agents):
    agents.go_to(2)
    connector = InMemory(agents.graph, EVERY)
    connector.run()
    before = outline(connector.published)
    connector.run({"source.branches": []})
    assert outline(connector.published) == before
    assert list(connector.committed.offsets) == ["/"]
    assert {stream.partition for stream in connector.committed.streams.values()} == {"/"}


def test_selection_masks_and_views_apply_on_branches(tmp_path):
    graph = Recording("branches", tmp_path).graph
    settings = {
        "select.mask": ["Person.age"],
        "views": {"knows": {"path": ["Knows"]}},
        "select.types": ["Person", "knows"],
    }
    connector = InMemory(graph, EVERY | settings)
    connector.run()
    events = branch_events(connector.published)
    assert {event["source"]["table"] for event in events} == {"Person", "knows"}
    for branch in {event["source"]["branch"] for event in events}:
        alone = omnifeed(
            "changes", graph, "--branch", branch, "--start", "beginning", settings=settings
        ).lines
        own = {commit.id for commit in open_source(graph, branch=branch).commits() if commit.branch == branch}
        wanted = [(e["before"], e["after"]) for e in alone if e["source"]["commit_id"] in own]
        assert [(e["before"], e["after"]) for e in branch_events(connector.published, branch)] == wanted


def own_changes(changes, branch):
    return [change for change in changes if change["cause"]["authored_branch"] == branch]


@pytest.mark.parametrize("format", [6, 8, 14, 18])
def test_every_storage_format(tmp_path, format):
    recording = Recording("branches", tmp_path)
    graph = Rewritten(recording, tmp_path / "later.omni", format).play()
    printed = omnifeed("changes", graph.path, "--format", "omnigraph", "--start", "now", settings=EVERY).lines
    names = [name for name in recording.branches() if name != "main"]
    for branch in names:
        assert own_changes(printed, branch) == own_changes(graph.changes(branch), branch)
    assert printed and not own_changes(printed, "main")
    connector = InMemory(graph.path, EVERY)
    connector.run()
    graph.create_branch("later/1")
    catch_up(connector)
    graph.delete_branch("later/1")
    catch_up(connector)
    assert outline(connector.published)[-2:] == [("created", "later/1"), ("deleted", "later/1")]


@pytest.mark.parametrize("later", [False, True])
def test_a_server_gives_the_same_as_the_files(tmp_path, later):
    recording = Recording("branches", tmp_path)
    files = InMemory(recording.graph, EVERY | {"start": "beginning"})
    files.run()
    with StandIn(standin_graphs.recorded(recording), later=later) as server:
        server.branches |= {name: standin_graphs.recorded(recording, name) for name in recording.branches()}
        served = InMemory(server.url, EVERY | {"start": "beginning"})
        served.run()
        assert sorted(outline(served.published)) == sorted(outline(files.published))
        for name in recording.branches():
            images = [
                [(e["before"], e["after"]) for e in branch_events(c.published, name)] for c in (served, files)
            ]
            assert images[0] == images[1]
        del server.branches["reborn"]
        catch_up(served)
        assert outline(served.published)[-1] == ("deleted", "reborn")


@pytest.mark.parametrize("branch", ["a b", "a/branch=b", "é'#&%2F{type}"])
def test_a_branchs_name_stays_text(recorded, branch):
    genesis, own, *_ = standin_graphs.recorded(recorded("basics"))
    own = replace(own, commit=own.commit | {"manifest_branch": branch})
    with StandIn([genesis]) as server:
        server.branches[branch] = [genesis, own]
        connector = InMemory(server.url, EVERY | {"start": "now"})
        connector.run()
        del server.branches[branch]
        connector.run()
    published = connector.published
    assert outline(published) == [("created", branch), ("deleted", branch)]
    assert len(branch_events(published, branch)) == len(own.changes) > 0
    assert {record.key_json()["_branch"] for record in published.topics["branch.node.Person"]} == {branch}


def test_merges_are_published_in_every_direction(recorded):
    connector = InMemory(recorded("branches").graph, EVERY | {"start": "beginning"})
    connector.run()
    merges = {life[1:] for life in outline(connector.published) if life[0] == "merged"}
    assert merges >= {("team/a", "main"), ("main", "behind"), ("nested", "team/a")}


def test_idle_branches_of_a_server_are_polled_seldom(tmp_path):
    steps = standin_graphs.recorded(Recording("basics", tmp_path))[:2]
    with StandIn(steps) as server:
        server.branches |= {f"agent/{n}": steps for n in range(40)}
        connector = InMemory(server.url, EVERY | {"start": "now"})
        connector.run()
        assert len(connector.committed.branches) == 40
        server.routes()
        catch_up(connector)
        assert len(server.routes()) <= 2 + 16


def test_a_subscriber_gets_each_branch_apart_and_drops_a_deleted_one(agents):
    agents.go_to(3)
    batches = list(subscribe(agents.graph, follow=False, settings={"source": {"branches": ["agent/*"]}}))
    assert {(batch.source, batch.branch) for batch in batches} == {
        ("graph", b) for b in ("main", "agent/80", "agent/39")
    }
    assert not any(batch.truncate for batch in batches)
    assert all("_branch" not in batch.deletes.column_names for batch in batches)
    held = {batch.type for batch in batches if batch.branch == "agent/80"}
    agents.go_to(4)
    later = list(
        subscribe(
            agents.graph,
            position=batches[-1].position,
            follow=False,
            settings={"source": {"branches": ["agent/*"]}},
        )
    )
    assert {(batch.branch, batch.type) for batch in later if batch.truncate} == {
        ("agent/80", type) for type in held
    }


@pytest.mark.parametrize("format", ["debezium-schema", "upsert", "omnigraph"])
def test_the_branch_is_first_in_the_key_of_every_text_format(agents, format):
    agents.go_to(1)
    printed = omnifeed(
        "changes", agents.graph, "--keys", "--format", format, "--start", "now", settings=EVERY
    ).lines
    keys = [line["key"].get("payload", line["key"]) for line in printed]
    assert keys and all(list(key) == ["_branch", "id"] and key["_branch"] == "agent/80" for key in keys)
    assert all(line["topic"].startswith("graph.branch.") for line in printed)


@pytest.mark.real_kafka
def test_on_a_broker_with_status_verify_and_reset(agents, kafka, name):
    connector = Connector(agents.graph, kafka.brokers, name, EVERY)
    agents.go_to(1)
    connector.once()
    agents.go_to(2)
    status = connector("status", "--json").lines[0]
    assert {b["branch"]: b["commits_behind"] for b in status["branches"]} == {
        "agent/39": 1,
        "agent/80": len(
            open_source(agents.graph, branch="agent/80").commits(agents.stages[1]["heads"]["agent/80"])
        ),
        "idle": 0,
    }
    assert "branch agent/80" in connector("status").stdout
    connector.once()
    connector("status", "--wait", "--timeout", "5")
    connector("verify")
    connector("reset", "--to", "snapshot", "--yes")
    agents.go_to(4)
    connector.once()
    connector("verify")
    published = Published(connector)
    check_markers(published)
    assert (
        outline(published).count(("created", "agent/80"))
        == outline(published).count(("deleted", "agent/80"))
        == 1
    )


@pytest.mark.parametrize("format", [8, 14, 18])
def test_what_is_left_of_a_deleted_branch_tells_whether_it_was_published_in_full(tmp_path, format):
    graph = Rewritten(Recording("branches", tmp_path), tmp_path / "later.omni", format)
    while "behind" not in graph.trees:
        graph.play(1)
    connector = InMemory(graph.path, {"source.branches": ["behind", "team/a", "idle"], "start": "now"})
    connector.run()
    graph.play()
    behind = connector.copy()
    connector.run()
    for name in ("behind", "team/a", "idle"):
        graph.delete_branch(name)
    graph.create_branch("behind")

    def deleted(connector):
        connector.run()
        lives = connector.published.values("branches")
        return {life["branch"]: life["complete"] for life in lives if life["event"] == "deleted"}

    assert deleted(connector) == {"behind": True, "team/a": True, "idle": True}
    assert deleted(behind) == {"behind": False, "team/a": True, "idle": True}


def test_branches_in_object_storage_and_the_requests_of_an_idle_poll(tmp_path, s3, name, monkeypatch):
    graph = GraphWriter(tmp_path / "g.omni", {"Person": {"age": pa.int32()}})
    graph.commit(append={"Person": [{"id": "ada", "age": 1}]})
    writers = [BranchWriter(graph, f"agent-{number}") for number in range(10)]
    writers[0].append("Person", [{"id": "bob", "age": 2}])
    uri, monotonic = s3.upload(graph.path, f"{name}/g.omni"), clock.monotonic
    with s3.proxy() as proxy:
        settings = {"source.storage_options": proxy.reader.storage_options, "start": "now"}
        alone, connector = InMemory(uri, settings), InMemory(uri, settings | EVERY)
        alone.run()
        connector.run()
        assert [event["after"]["id"] for event in branch_events(connector.published)] == ["bob"]

        def added_requests(at):
            monkeypatch.setattr(clock, "monotonic", lambda: now + at)
            counts = []
            for each in (alone, connector):
                proxy.requests.clear()
                assert not each.pipeline.poll()
                counts.append(len(proxy.requests))
            return counts[1] - counts[0]

        # A listing, and three requests for each look: at all that are new, then at 8 idle ones, each once in 10 s.
        now = monotonic()
        assert [added_requests(at) for at in (31, 32, 42, 43, 44)] == [1 + 3 * n for n in (10, 0, 8, 2, 0)]
        monkeypatch.setattr(clock, "monotonic", lambda: monotonic() + 60)
        writers[1].append("Person", [{"id": "cy", "age": 3}])
        s3.upload(graph.path, f"{name}/g.omni")
        s3.delete(f"{name}/g.omni/__manifest/_refs/branches/agent-0.json")
        catch_up(connector)
    assert [event["after"]["id"] for event in branch_events(connector.published, "agent-1")] == ["cy"]
    assert outline(connector.published)[-1] == ("deleted", "agent-0")
    assert all(life["complete"] for life in connector.published.values("branches"))


def cached_bytes(caches):
    return sum(cache._items.currsize for cache in caches)


def test_all_branches_share_one_cache_of_rows_and_a_deletion_frees_it(tmp_path, monkeypatch):
    """A cache holds 2 MB here, and each branch writes half of that."""
    monkeypatch.setattr("omnifeed.store.cache._BYTES", 2_000_000)
    graph = GraphWriter(tmp_path / "crm.omni", {"Note": {"text": pa.string()}})
    graph.commit(append={"Note": [{"id": "first", "text": ""}]})
    for number in range(12):
        rows = [{"id": str(row), "text": "x" * 10_000} for row in range(100)]
        BranchWriter(graph, f"agent-{number}").append("Note", rows)
    kept, put = weakref.WeakSet(), SharedCache.put
    monkeypatch.setattr(SharedCache, "put", lambda cache, *entry: kept.add(cache) or put(cache, *entry))
    connector = InMemory(graph.path, EVERY)
    connector.run()
    assert len(branch_events(connector.published)) == 1200
    assert 1_000_000 < cached_bytes(kept) < 2_500_000

    (graph.path / "__manifest/_refs/branches/agent-0.json").unlink()
    catch_up(connector)
    assert cached_bytes(kept) < 500_000
