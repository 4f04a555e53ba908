"""A gap gets the cheapest remedy that is exact: the next version, a net diff, or the first survivor."""

import json
import shutil
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.resync import next_version
from omnifeed.store import Gap
from tests.support.cli import omnifeed
from tests.support.memory import InMemory
from tests.support.subscriber import KEYED, Replica, outline, tables_in
from tests.support.tables import merge, summary, write
from tests.support.writer import GraphWriter

KEY = {"source.key": ["id"]}
ONE_BY_ONE = {"kafka.max_transaction_events": 1}
POLICIES = ["stop", "resnapshot", "diff"]
ROWS = {"id": [1, 2, 3, 4], "text": list("abcd"), "n": [0] * 4}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "t.lance"
    write(path, ROWS, max_rows_per_file=2)
    return path


def keep(table, versions=1):
    lance.dataset(getattr(table, "uri", table)).cleanup_old_versions(
        timedelta(0), retain_versions=versions, delete_unverified=True, error_if_tagged_old_versions=False
    )


def edit(path, id, text):
    lance.dataset(path).update({"text": f"'{text}'"}, f"id = {id}")


def caught_up(source, settings=None):
    connector = InMemory(source, settings)
    connector.run()
    connector.seen = len(connector.published.events())
    return connector


def news(connector, seen=None):
    connector.run()
    events = sorted(connector.published.check().events(), key=lambda event: event["source"]["seq"])
    return events[connector.seen if seen is None else seen :]


def facts(events):
    """All that an event says, but for when and in which order it was published."""
    parts = ("commit_id", "snapshot", "reason", "table")
    return sorted(
        repr((e["op"], e["before"], e["after"], e["transaction"]["id"], *map(e["source"].get, parts)))
        for e in events
    )


def crashed_at_each_step(connector):
    steps = connector.copy().run()
    assert steps > 2
    for step in range(1, steps):
        twin = connector.copy()
        twin.run(steps=step)
        yield news(twin, connector.seen)


def merge_and_delete(path):
    rows = pa.table({"id": [1, 2, 5], "text": ["A", "b", "e"], "n": [0] * 3})
    upsert = lance.dataset(path).merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    upsert.when_not_matched_by_source_delete("id = 3").execute(rows)


def patch_a_column(path):
    rows = pa.table({"id": [1], "n": [7]})
    lance.dataset(path).merge_insert("id").when_matched_update_all().execute(rows)


WRITES = [merge_and_delete, patch_a_column, lambda path: lance.dataset(path).delete("id < 3")]


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        *((merge_and_delete, {"on_gap": policy}) for policy in POLICIES),
        *((change, {}) for change in WRITES[1:]),
        (merge_and_delete, {"source.key": "none"}),
        (merge_and_delete, {"select.exclude_properties": ["t.n"], "select.where": {"t": "text != 'A'"}}),
        (merge_and_delete, {"kafka.partition_by": {"t": ["text"]}}),
    ],
)
def test_the_next_version_is_published_as_if_nothing_were_removed(path, change, settings):
    connector = caught_up(path, KEY | settings)
    change(path)
    edit(path, 4, "later")
    undisturbed = news(connector.copy(), connector.seen)
    keep(path, 2)
    assert facts(news(connector)) == facts(undisturbed)


@pytest.mark.parametrize(("kept_bytes", "reads"), [(1 << 20, 1), (0, 2)])
def test_the_topic_is_read_again_only_for_changes_too_large_to_keep(path, monkeypatch, kept_bytes, reads):
    monkeypatch.setattr(next_version, "_KEPT_BYTES", kept_bytes)
    connector, topics = caught_up(path, KEY), []
    connector.read_back = lambda topic, *more: (
        topics.append(topic) or InMemory.read_back(connector, topic, *more)
    )
    merge_and_delete(path)
    keep(path)
    assert sorted(summary(news(connector)).split()) == ["c5", "d3", "u1"]
    assert topics.count("crm.table.t") == reads


def test_the_next_version_survives_a_crash_at_any_step(path):
    connector = caught_up(path, KEY | ONE_BY_ONE)
    merge_and_delete(path)
    undisturbed = facts(news(connector.copy(), connector.seen))
    begun = [connector.copy() for _ in range(4)]
    for steps, twin in enumerate(begun, 1):
        twin.run(steps=steps)
    keep(path)
    for events in crashed_at_each_step(connector):
        assert facts(events) == undisturbed
    edit(path, 1, "later")
    for twin in begun:  # The cleanup came when part of the commit was out.
        *events, later = news(twin, connector.seen)
        assert (facts(events), later["after"]["text"]) == (undisturbed, "later")


@pytest.mark.parametrize(
    ("texts", "rewritten"), [("abcX", [1]), ("abcd", [1, 2, 3, 4])], ids=["another row", "no row vouches"]
)
def test_the_next_version_of_a_table_that_was_made_again_is_a_gap(path, texts, rewritten):
    connector = caught_up(path, KEY)
    shutil.rmtree(path)
    write(path, ROWS | {"text": list(texts)})
    merge(path, {"id": rewritten, "text": ["new"] * len(rewritten), "n": [0] * len(rewritten)})
    keep(path)
    with pytest.raises(Gap, match="on_gap"):
        connector.run()
    assert len(connector.published.events()) == connector.seen


@pytest.mark.parametrize("settings", [{"select.mask": ["t.text"]}, {"select.ops": ["insert", "update"]}])
def test_a_topic_that_does_not_show_everything_cannot_stand_in(path, settings):
    connector = caught_up(path, KEY | settings)
    edit(path, 1, "A")
    keep(path)
    with pytest.raises(Gap, match="on_gap"):
        connector.run()


def tag_and_change(path):
    lance.dataset(path).tags.create("kept", 1)
    for id, text in ((1, "x"), (1, "A"), (2, "B")):
        edit(path, id, text)
    edit(path, 3, "C")
    keep(path, 2)


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_a_tagged_version_is_diffed_with_the_next_survivor(path, policy):
    connector = caught_up(path, KEY | ONE_BY_ONE | {"on_gap": policy})
    tag_and_change(path)
    with pytest.raises(Gap, match="on_gap"):
        connector.copy().run({"on_gap": "stop"})
    connector.read_back = None  # The topic is not needed.
    for events in (*crashed_at_each_step(connector), news(connector)):
        found = [(e["before"]["text"], e["after"]["text"], e["source"]["commit_id"]) for e in events]
        assert found == [("a", "A", "4"), ("b", "B", "4"), ("c", "C", "5")]
        assert [event["source"].get("reason") for event in events] == ["gap", "gap", None]


def test_a_subscriber_gets_the_net_diff_and_no_truncation(path):
    replica = Replica(path, KEYED | {"on_gap": "diff"})
    replica.pull()
    tag_and_change(path)
    assert outline(replica.pull()) == ["t +1 +2 end", "t +3 end"]


def test_a_subscriber_that_acknowledged_every_batch_gets_the_net_diff(path, tmp_path):
    replica = Replica(path, KEYED | {"on_gap": "diff"}, tmp_path / "state")
    replica.pull(ack=lambda: False)
    replica.pull()
    tag_and_change(path)
    with pytest.raises(Gap):
        replica.pull(settings={"on_gap": "stop"})
    assert outline(replica.pull()) == ["t +1 +2 end", "t +3 end"]


@pytest.mark.parametrize("repeats_some", [False, True])
def test_a_row_that_was_applied_but_not_acknowledged_does_not_outlive_its_delete_in_a_gap(
    path, tmp_path, repeats_some
):
    replica = Replica(path, KEYED | {"on_gap": "diff"}, tmp_path / "state")
    replica.pull()
    edit(path, 1, "A")
    merge(path, {"id": [5], "text": ["e"], "n": [0]})
    replica.pull(ack=lambda: False)
    if repeats_some:
        replica.pull(1)
    lance.dataset(path).tags.create("kept", 2 if repeats_some else 1)
    lance.dataset(path).delete("id = 5")
    keep(path)
    replica.pull()
    assert replica.rows == tables_in(tmp_path)


def test_changes_prints_every_row_after_a_gap_since_it_may_have_printed_beyond_its_state(path, tmp_path):
    state = tmp_path / "state"
    command = ("changes", str(path), "--state", str(state))
    settings = KEY | {"on_gap": "diff"}
    omnifeed(*command, settings=settings)
    tag_and_change(path)
    events = map(json.loads, omnifeed(*command, settings=settings).stdout.splitlines())
    assert {event["after"]["id"] for event in events if event["op"] == "r"} == {1, 2, 3, 4}


@pytest.mark.parametrize(("policy", "caught"), [("diff", "u1 u2"), ("resnapshot", "r1 r2 r3 r4")])
def test_after_a_real_gap_each_commit_from_the_first_survivor_is_published(path, policy, caught):
    connector = caught_up(path, KEY | ONE_BY_ONE | {"on_gap": policy})
    for id, text in ((1, "A"), (2, "B"), (3, "x"), (3, "c")):
        edit(path, id, text)
    keep(path, 3)
    for events in crashed_at_each_step(connector):
        assert summary(events) == f"{caught} u3 u3"
        assert [event["source"]["commit_id"] for event in events[-3:]] == ["3", "4", "5"]


def test_a_stream_that_cleanups_outrun_goes_to_the_head(path):
    connector = caught_up(path, KEY | ONE_BY_ONE | {"on_gap": "resnapshot"})
    for n in range(7):
        edit(path, 1, f"v{n + 2}")
    keep(path, 6)
    steps = connector.steps()
    while len(connector.published.events()) < 2 * connector.seen:
        next(steps)
    keep(path, 3)
    list(steps)
    texts = [event["after"]["text"] for event in news(connector) if event["after"]["id"] == 1]
    assert texts == ["v3", "v8"]


@pytest.mark.parametrize("tagged", [False, True])
def test_a_hidden_column_that_is_renamed_inside_a_gap_stays_hidden(path, tagged):
    connector = caught_up(path, KEY | {"on_gap": "diff", "select.exclude_properties": ["t.text"]})
    if tagged:
        lance.dataset(path).tags.create("kept", 1)
    edit(path, 1, "secret")
    lance.dataset(path).alter_columns({"path": "text", "name": "body"})
    for n in (1, 2):
        lance.dataset(path).update({"n": str(n)}, "id = 1")
    keep(path, 2)
    assert [event["after"] for event in news(connector)] == [{"id": 1, "n": 1}, {"id": 1, "n": 2}]


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(
        tmp_path / "g.omni", {name: {"n": pa.int32()} for name in "AB"}, {"E": ("A", "B", {})}
    )
    edges = [{"id": "e", "src": "a", "dst": "b"}]
    graph.commit(append={"A": [{"id": "a", "n": 0}], "B": [{"id": "b", "n": 0}], "E": edges})
    return graph


def count_to(graph, last):
    for n in range(1, last + 1):
        graph.commit(upsert={"A": [{"id": "a", "n": n}], "B": [{"id": "b", "n": n}]})


def test_a_graphs_next_commit_is_published_whole_with_its_views(graph):
    connector = caught_up(graph.path, {"views": {"v": {"path": ["E"]}}})
    count_to(graph, 2)
    undisturbed = facts(news(connector.copy(), connector.seen))
    keep(graph.datasets["A"], 2)
    for events in crashed_at_each_step(connector):
        assert facts(events) == undisturbed


@pytest.mark.parametrize(("views", "of_a"), [({}, [2, 3, 4]), ({"v": {"path": ["E"]}}, [3, 4])])
def test_each_type_of_a_graph_goes_on_from_its_first_survivor(graph, views, of_a):
    """Types that a view joins go on together."""
    connector = caught_up(graph.path, {"on_gap": "diff", "views": views})
    count_to(graph, 4)
    keep(graph.datasets["A"], 3)
    keep(graph.datasets["B"], 2)
    events = news(connector)
    found = {t: [e["after"]["n"] for e in events if e["source"]["table"] == t] for t in "AB"}
    assert found == {"A": of_a, "B": [3, 4]}
    assert sum(event["source"]["table"] == "v" for event in events) == 2 * len(views)


def test_an_update_after_the_engines_own_cleanup_is_published_as_its_commit(recorded):
    cleanup = recorded("cleanup")
    connector = caught_up(cleanup.folder / "early.omni", {"on_gap": "resnapshot", "select.types": ["Person"]})
    connector.settings["source.uri"] = str(cleanup.graph)
    *reconciled, update = news(connector)
    assert {event["source"]["reason"] for event in reconciled} == {"gap"}
    assert (update["before"]["age"], update["after"]["age"], update["source"].get("reason")) == (34, 70, None)
