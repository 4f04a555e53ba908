"""A `*` in source.uri: each source has its own topics, rules and troubles."""

import shutil

import lance
import pytest

from omnifeed.connector.pipeline.arrivals import FIRST_SNAPSHOTS_AT_ONCE
from omnifeed.connector.sinks.sink import Step
from omnifeed.connector.state.advance import advance
from omnifeed.connector.state.phases import Trigger
from omnifeed.connector.state.state import State
from omnifeed.connector.state.updates.streams import Triggered
from omnifeed.store import open_source
from omnifeed.store.errors import Halt, UsageError
from omnifeed.store.many import sources
from tests.support.branches import catch_up
from tests.support.cli import Connector, omnifeed
from tests.support.memory import InMemory
from tests.support.tables import write
from tests.support.tenants import folder, graph
from tests.support.topics import Published
from tests.support.writer import GraphWriter

MASK = {"select.mask": ["Person.ssn", "users.ssn"]}
VIEW = {"views": {"friends": {"path": ["Knows"]}}}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "tenants").mkdir()
    return tmp_path / "tenants"


@pytest.fixture
def connector(root, kafka, name):
    connector = Connector(root / "*", kafka.brokers, name)
    del connector.settings["kafka.partitions"]
    return connector


def run(memory, settings=None):
    """Returns what is held, as users see it."""
    for _ in memory.steps(settings, hold_partitions=True):
        pass
    return {
        name.removeprefix("/source="): str(hold.error) for name, hold in memory.pipeline.state.held.items()
    }


def keys(published):
    return {topic: set(published.replay(topic)) for topic in published.data}


def leaks(memory):
    return [
        topic
        for topic, records in memory.topics.items()
        if any(b'"hidden"' in (r.value or b"") for r in records if topic != "crm.checkpoint")
    ]


def test_graphs_folders_tables_and_copies_have_topics_of_their_own(root, connector):
    acme = graph(root, "acme")
    shutil.copytree(root / "acme.omni", root / "copy.omni")
    folder(root, "shop")
    write(root / "solo.lance", {"id": [7]})
    (root / "README").write_text("no source")
    (root / "empty").mkdir()
    connector.once()
    acme.commit(append={"Knows": [{"id": "k", "src": "ada", "dst": "ada"}]})
    folder(root, "later", ids=(2, 3))
    connector.once()
    published = Published(connector).check(interleaved=True)
    assert keys(published) == {
        "acme.node.Person": {"ada"},
        "acme.edge.Knows": {"k"},
        "copy.node.Person": {"ada"},
        "shop.table.users": {1},
        "solo.table.solo": {7},
        "later.table.users": {2, 3},
    }
    assert {
        topic: event["source"]["db"] for topic in published.data for event in published.events(topic)
    } == {topic: topic.partition(".")[0] for topic in published.data}
    assert [event["op"] for event in published.events("acme.edge.Knows")] == ["c"]
    assert {stream["topic"]["partitions"] for stream in published.checkpoint["streams"].values()} == {1}
    connector("verify")


@pytest.mark.parametrize(("start", "ops"), [("snapshot", "rrc"), ("beginning", "ccc"), ("now", "c")])
def test_a_source_that_comes_while_it_runs_starts_as_start_says(root, start, ops):
    graph(root, "first")
    memory = InMemory(root / "*", {"start": start})
    run(memory)
    late = graph(root, "late", ids=("a", "b"))
    folder(root, "shop", ids=(1, 2))
    catch_up(memory)
    late.commit(append={"Person": [{"id": "c"}]})
    folder(root, "shop", ids=(3,))
    catch_up(memory)
    for topic in ("late.node.Person", "shop.table.users"):
        assert "".join(event["op"] for event in memory.published.events(topic)) == ops


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*", {"t-a", "t-b", "x", "lit*"}),
        ("t-*.omni", {"a"}),
        ("t-*", {"a", "b"}),
        ("*/users.lance", {"t-b", "x", "lit*"}),
    ],
)
def test_a_name_is_what_the_star_matched(root, pattern, found):
    graph(root, "t-a")
    for name in ("t-b", "x", ".staging", "lit*"):
        folder(root, name)
    assert open_source(root / pattern).members().keys() == found
    assert open_source(root / "lit*").partitions().keys() == {"users"}


def test_names_that_clean_up_alike_get_different_topics(root, connector):
    names = ["a b", "a_b", "a.b", "A_b", "a+b", "branch", "schema", "{type}", "é'#=%2F", "x" * 200]
    for id, name in enumerate(names):
        folder(root, name, ids=(id,))
    connector.once()
    published = Published(connector)
    assert sorted(map(list, keys(published).values())) == [[id] for id in range(len(names))]
    assert {event["source"]["db"] for event in published.events()} == set(names)
    assert not any(topic.startswith("branch.") for topic in published.data)
    connector("verify")


def test_two_entries_of_one_name_are_held(root):
    graph(root, "acme"), folder(root, "acme"), folder(root, "shop")
    memory = InMemory(root / "*")
    assert "Rename one" in run(memory)["acme"]
    assert keys(memory.published) == {"shop.table.users": {1}}


def test_a_source_that_lacks_a_hidden_column_is_held_alone(root):
    graph(root, "good"), graph(root, "odd", secret="social"), graph(root, "upper", secret="SSN")
    folder(root, "shop")
    shutil.copytree(root / "shop", root / "twin")
    shutil.copytree(folder(root, "strange", secret="social"), root / "strange/backup.lance")
    memory = InMemory(root / "*", MASK)
    for _ in range(2):
        held = run(memory)
        assert held.keys() == {"odd", "strange/table=users", "strange/table=backup"}
        assert "Person.ssn" in held["odd"]
    assert {topic.partition(".")[0] for topic in memory.published.data} == {"good", "upper", "shop", "twin"}
    assert not leaks(memory)


def test_a_table_that_comes_later_is_checked_and_its_folder_alone_is_evidence(root):
    users = folder(root, "shop")
    folder(root, "other", table="notes", secret="text")
    memory = InMemory(root / "*", {"select.mask": ["users.ssn"]})
    run(memory)
    shutil.copytree(users, root / "shop/copy.lance")
    write(root / "shop/alike.lance", {"id": [1], "ssn": ["hidden"]})
    write(root / "other/own.lance", {"id": [1], "ssn": ["public"]})
    catch_up(memory)
    folder(root, "other", secret="social")
    catch_up(memory)
    assert set(memory.pipeline.state.held) == {"/source=shop/table=alike", "/source=other/table=users"}
    assert memory.published.replay("other.table.own")[1]["ssn"] == "public"
    assert "shop.table.copy" in memory.published.data
    assert leaks(memory) == ["crm.other.table.notes"]


def test_a_rule_follows_its_column_once_it_is_proven(root):
    users = folder(root, "shop")
    memory = InMemory(root / "*", {"select.mask": ["users.ssn"]})
    run(memory)
    lance.dataset(users).alter_columns({"path": "ssn", "name": "tax"})
    folder(root, "shop", ids=(2,), secret="tax")
    assert not run(memory)
    assert keys(memory.published) == {"shop.table.users": {1, 2}} and not leaks(memory)


def test_a_misspelt_rule_publishes_nothing_even_if_no_source_was_there_to_check_it(root):
    memory = InMemory(root / "*", {"select.mask": ["Persn.ssn"]})
    run(memory)
    graph(root, "acme")
    catch_up(memory)
    assert "matches nothing" in str(memory.pipeline.state.held["/source=acme"].error)
    with pytest.raises(UsageError, match="matches nothing"):
        run(memory)
    assert not memory.published.data


@pytest.mark.parametrize("rules", [{}, MASK])
def test_a_damaged_source_holds_up_no_other_and_goes_on_when_mended(root, rules):
    acme, _, _ = graph(root, "acme"), graph(root, "bad"), folder(root, "shop")
    schema = root / "bad.omni/_schema.ir.json"
    intact = schema.read_bytes()
    memory = InMemory(root / "*", {"on_gap": "resnapshot", **rules})
    for id in ("before it started", "after"):
        schema.write_bytes(b"{")
        acme.commit(append={"Person": [{"id": id}]})
        assert run(memory).keys() == {"bad"}
        assert id in memory.published.replay("acme.node.Person")
        schema.write_bytes(intact)
        assert not run(memory)
        assert [event["op"] for event in memory.published.events("bad.node.Person")] == ["r"]


@pytest.mark.parametrize("while_running", [False, True])
def test_a_source_that_disappears_keeps_its_keys_unless_on_gap_allows(root, while_running):
    graph(root, "acme").commit(append={"Knows": [{"id": "k", "src": "ada", "dst": "ada"}]})
    folder(root, "shop"), folder(root, "stays")
    memory = InMemory(root / "*", VIEW)
    run(memory)
    before = keys(memory.published)
    assert before["acme.view.friends"]
    for entry in ("acme.omni", "shop"):
        (root / entry).rename(root.parent / entry)
    if while_running:
        catch_up(memory)
        assert len(memory.pipeline.state.held) == 2
    held = run(memory)
    assert held.keys() == {"acme", "shop/table=users"} and "The source acme is gone" in held["acme"]
    assert keys(memory.published) == before
    assert not run(memory, {"on_gap": "resnapshot"})
    assert {topic for topic, left in keys(memory.published).items() if left} == {"stays.table.users"}
    assert {stream.partition for stream in memory.committed.streams.values()} == {"/source=stays/table=users"}
    for entry in ("acme.omni", "shop"):
        (root.parent / entry).rename(root / entry)
    assert not run(memory)
    assert keys(memory.published) == before


def test_an_empty_mount_point_deletes_nothing(root):
    users, _ = folder(root, "shop"), folder(root, "stays")
    memory = InMemory(root / "*", {"on_gap": "resnapshot"})
    run(memory)
    shutil.rmtree(users)
    assert "is empty" in run(memory)["shop/table=users"]
    shutil.rmtree(root), root.mkdir()
    with pytest.raises(UsageError, match="is empty"):
        run(memory)
    assert all(keys(memory.published).values())


def test_views_are_bound_in_each_graph(root):
    graph(root, "acme").commit(append={"Knows": [{"id": "k", "src": "ada", "dst": "ada"}]})
    shutil.copytree(root / "acme.omni", root / "copy.omni")
    GraphWriter(root / "a-stranger.omni", {"Thing": {}})
    folder(root, "shop")
    memory = InMemory(root / "*", VIEW)
    assert run(memory).keys() == {"a-stranger"}
    found = keys(memory.published)
    assert found["acme.view.friends"] == found["copy.view.friends"] != set()
    with pytest.raises(UsageError, match="Nobody"):
        run(InMemory(root / "*", {"views": {"v": {"path": ["Nobody"]}}}))


def test_only_a_few_first_snapshots_run_at_once_and_a_crash_loses_none(root):
    folder(root, "t0", ids=range(5))
    for number in range(1, 10):
        shutil.copytree(root / "t0", root / f"t{number}")
    memory = InMemory(root / "*", {"kafka.max_transaction_events": 2})
    memory.run(steps=7)
    begun = [
        sum(map(step.checkpoint.is_unfinished, step.checkpoint.offsets))
        for step in memory.steps(take_turns=True)
    ]
    assert max(begun) <= FIRST_SNAPSHOTS_AT_ONCE
    assert len(memory.published.check(interleaved=True).events()) == 50


def test_a_new_source_waits_while_more_snapshots_are_under_way_than_it_would_start(root):
    folder(root, "t0", ids=range(5))
    for number in range(1, FIRST_SNAPSHOTS_AT_ONCE + 1):
        shutil.copytree(root / "t0", root / f"t{number}")
    memory = InMemory(root / "*", {"kafka.max_transaction_events": 2})
    run(memory)
    # As after a crash in the middle of a resnapshot of every source.
    asked = [Triggered(id, Trigger.ROWS_OUTDATED) for id in memory.committed.streams]
    memory.write(Step((), advance(State(memory.committed), *asked).checkpoint, True, 0))
    folder(root, "late", ids=(7,))
    assert not run(memory)
    assert keys(memory.published)["late.table.users"] == {7}
    assert not memory.committed.unfinished


def test_beyond_the_limit_it_refuses_before_it_opens_any(root):
    for number in range(sources.MAX_SOURCES + 1):
        (root / str(number)).mkdir()
    with pytest.raises(Halt, match="at most 2,000 sources"):
        open_source(root / "*")


def test_a_source_too_many_is_refused_when_it_arrives(root, monkeypatch):
    monkeypatch.setattr(sources, "MAX_SOURCES", 2)
    folder(root, "a"), folder(root, "b")
    source = open_source(root / "*")
    assert len(source.partitions()) == 2
    folder(root, "c")
    with pytest.raises(Halt, match=r"matches 3 entries.* at most 2 sources"):
        source.partitions()


def test_the_graphs_and_tables_of_all_sources_count_towards_one_limit(root, monkeypatch):
    monkeypatch.setattr("omnifeed.connector.pipeline.context.MAX_TABLES", 3)
    graph(root, "a"), folder(root, "b"), folder(root, "c"), folder(root, "c", table="orders")
    memory = InMemory(root / "*")
    with pytest.raises(Halt, match=r"select 4 graphs and tables .* at most 3. .* a folder or a prefix"):
        run(memory)
    assert not memory.topics
    assert not run(memory, {"select.exclude_types": ["orders"]})
    assert keys(memory.published) == {"a.node.Person": {"ada"}, "b.table.users": {1}, "c.table.users": {1}}


@pytest.mark.parametrize(
    ("uri", "words"),
    [("{root}/*/*", "only one"), ("{root}/missing/*", "Check the path"), ("{root}/a*b*", "only one")],
)
def test_a_star_that_cannot_work_is_refused(root, uri, words):
    assert words in omnifeed("changes", uri.format(root=root), status=2).messages
