"""A cleanup that changed no row is no gap: the surviving versions prove it, or the topic shows it."""

import json
import shutil
import time
from datetime import timedelta

import lance
import lancedb
import pyarrow as pa
import pytest
from lance.optimize import Compaction

from omnifeed.feed import changes
from omnifeed.store import Gap, open_source
from omnifeed.store.lance import stand_in
from omnifeed.store.lance.dataset import Dataset
from omnifeed.store.storage import Storage
from tests.support.cli import Connector
from tests.support.memory import InMemory, WriteOnly
from tests.support.standin import StandIn
from tests.support.standin_graphs import Script
from tests.support.tables import summary, write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

KEY = {"source.key": ["id"]}
POLICIES = ["stop", "resnapshot", "diff"]
COMPARED = "Its topic equals its table"


class Unreadable(InMemory):
    """Like a subscriber, it has no topic to compare, so only a proof gets it past a cleanup."""

    def _sink(self):
        return WriteOnly(self)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "t.lance"
    write(path, {"id": [1], "text": ["a"]})
    write(path, {"id": [2], "text": ["b"]})
    return path


def keep(table, versions):
    dataset = lance.dataset(getattr(table, "uri", table))
    dataset.cleanup_old_versions(timedelta(0), retain_versions=versions, delete_unverified=True)


def compact(path):
    """Makes two versions: one reserves fragment ids, and one rewrites the files."""
    lance.dataset(path).optimize.compact_files()


def caught_up(source, settings=None, kind=InMemory):
    connector = kind(source, settings)
    connector.run()
    return connector


def events(connector):
    connector.run()
    return summary(connector.published.check().events())


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.filterwarnings("ignore:optimize")
def test_lancedbs_optimize_with_no_retention_publishes_nothing(tmp_path, policy, caplog):
    table = lancedb.connect(tmp_path).create_table("t", [{"id": 1, "text": "a"}])
    table.add([{"id": 2, "text": "b"}])
    connector = caught_up(tmp_path, KEY | {"on_gap": policy})
    table.optimize(cleanup_older_than=timedelta(0))
    assert events(connector) == "r1 r2"
    assert policy == "diff" or COMPARED in caplog.text
    table.delete("id = 1")
    assert events(connector) == "r1 r2 d1"


@pytest.mark.parametrize("policy", POLICIES)
def test_optimizing_an_idle_table_is_proven_from_the_surviving_versions(path, policy):
    connector = caught_up(path, KEY | {"on_gap": policy, "select.mask": ["t.text"]}, Unreadable)
    compact(path)
    keep(path, 2)
    assert events(connector) == "r1 r2"


@pytest.mark.filterwarnings("ignore:optimize")
@pytest.mark.parametrize("retention", ["shorter than the idle time", "none"])
def test_a_caught_up_connector_on_s3_rides_out_lancedbs_optimize(s3, kafka, name, retention):
    database = lancedb.connect(s3.uri(name), storage_options=s3.writer.storage_options)
    table = database.create_table("t", [{"id": 1, "text": "a"}])
    table.add([{"id": 2, "text": "b"}])
    written = time.monotonic()
    settings = KEY | {"kafka.partitions": 1, "source.storage_options": s3.reader.storage_options}
    connector = Connector(s3.uri(name), kafka.brokers, name, settings)
    connector.once()
    connector("status", "--wait", "--timeout", "5")
    seconds = 0 if retention == "none" else 2
    time.sleep(max(0, written + 1.1 * seconds - time.monotonic()))
    table.optimize(cleanup_older_than=timedelta(seconds=seconds))
    assert min(version["version"] for version in table.list_versions()) > 2
    assert (COMPARED in connector.once().messages) == (retention == "none")
    table.delete("id = 1")
    connector.once()
    assert summary(Published(connector).check().events()) == "r1 r2 d1"


def test_an_append_stands_in_for_the_version_before_it(path):
    connector = caught_up(path, KEY, Unreadable)
    write(path, {"id": [3], "text": ["c"]})
    compact(path)
    lance.dataset(path).delete("id = 1")
    keep(path, 4)
    assert events(connector) == "r1 r2 c3 d1"


def test_a_diff_from_a_stand_in_across_a_compaction_keeps_the_appended_rows(path):
    position = open_source(path, key=["id"]).head()
    write(path, {"id": [3], "text": ["c"]})
    compact(path)
    keep(path, 3)
    source = open_source(path, key=["id"])
    (emit,) = changes(source.snapshot(position), source.snapshot(source.head()))
    assert emit.after.to_pylist() == [{"id": 3, "text": "c"}]


def test_changes_after_the_first_surviving_version_are_published_one_by_one(path):
    connector = caught_up(path, KEY)
    compact(path)
    write(path, {"id": [3], "text": ["c"]})
    lance.dataset(path).delete("id = 3")
    keep(path, 3)
    assert events(connector) == "r1 r2 c3 d3"


def test_a_table_made_again_and_optimized_is_not_taken_for_an_idle_one(path):
    connector = caught_up(path, KEY)
    shutil.rmtree(path)
    write(path, {"id": [1], "text": ["x"]})
    write(path, {"id": [2], "text": ["y"]})
    compact(path)
    keep(path, 2)
    assert lance.dataset(path).read_transaction(3).read_version == 2  # As for an idle table.
    with pytest.raises(Gap, match="on_gap"):
        connector.run()


def test_an_append_during_a_compaction_is_not_hidden_by_the_rewrite(path):
    connector = caught_up(path, KEY)
    dataset = lance.dataset(path)
    rewritten = [task.execute(dataset) for task in Compaction.plan(dataset, {}).tasks]
    write(path, {"id": [3], "text": ["c"]})
    Compaction.commit(dataset, rewritten)
    keep(path, 1)
    latest = lance.dataset(path)
    assert isinstance(latest.read_transaction(latest.version).operation, lance.LanceOperation.Rewrite)
    before = connector._checkpoint
    with pytest.raises(Gap, match="on_gap"):
        connector.run()
    assert connector._checkpoint == before


@pytest.mark.parametrize(
    ("settings", "tells"),
    [
        ({"select.mask": ["t.text"]}, False),
        ({"start": "now"}, False),
        ({"select.ops": ["insert"]}, False),
        ({"select.exclude_properties": ["t.text"]}, True),
        ({"select.hash": ["t.text"], "select.hash_key": "0123456789abcdef" * 2}, True),
    ],
)
def test_it_is_a_gap_where_the_topic_cannot_tell(path, settings, tells):
    connector = caught_up(path, KEY | settings)
    compact(path)
    keep(path, 1)
    if tells:
        assert events(connector) == "r1 r2"
    else:
        with pytest.raises(Gap, match="on_gap"):
            connector.run()


def test_a_null_column_that_was_added_before_the_cleanup_is_announced(path):
    connector = caught_up(path, KEY)
    lance.dataset(path).add_columns(pa.field("note", pa.string()))
    compact(path)
    keep(path, 1)
    assert events(connector) == "r1 r2"
    assert connector.published.values("schema")[-1]["added"] == ["note"]


def test_a_position_without_a_digest_is_compared(path, caplog):
    connector = caught_up(path, KEY)
    stored = json.loads(connector._checkpoint)
    commit = stored["lines"][""]["commit"]
    commit["bookmark"] = {"fingerprint": commit["bookmark"]["fingerprint"]}
    connector._checkpoint = json.dumps(stored).encode()
    compact(path)
    keep(path, 2)
    assert events(connector) == "r1 r2"
    assert COMPARED in caplog.text


@pytest.fixture
def graph(tmp_path):
    graph = GraphWriter(
        tmp_path / "g.omni",
        {name: {"n": pa.int32()} for name in "AB"},
        {"E": ("A", "B", {})},
    )
    for id in "ab":
        graph.commit(append={"A": [{"id": id}], "B": [{"id": id.upper()}]})
    graph.commit(append={"E": [{"id": "e", "src": "a", "dst": "A"}]})
    return graph


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("kind", "versions"), [(Unreadable, 3), (InMemory, 1)])
@pytest.mark.slow
def test_a_graph_that_is_optimized_and_cleaned_up(graph, policy, kind, versions):
    connector = caught_up(graph.path, {"on_gap": policy, "views": {"v": {"path": ["E"]}}}, kind)
    before = events(connector)
    graph.optimize()
    for name in "AB":
        keep(graph.datasets[name], versions)
    assert events(connector) == before
    graph.commit(delete={"B": ["B"]})
    assert events(connector) == f"{before} dB"


def test_a_graphs_other_types_lose_no_event_while_one_is_passed_over(graph):
    connector = caught_up(graph.path)
    before = events(connector)
    for n in (1, 2):
        graph.commit(upsert={"A": [{"id": "a"}], "B": [{"id": "A", "n": n}]})
    keep(graph.datasets["A"], 1)
    for steps in range(connector.copy().run()):
        crashed = connector.copy()
        crashed.run(steps=steps)
        assert events(crashed) == f"{before} uA uA"


def test_a_graph_whose_own_versions_are_cleaned_up(graph):
    connector = caught_up(graph.path)
    before = events(connector)
    graph.optimize()
    graph.commit(delete={"B": ["B"]})
    manifest = lance.dataset(graph.path / "__manifest")
    keep(manifest, manifest.version - connector.committed.offsets["/"].commit.version)
    assert events(connector) == f"{before} dB"


def test_a_cleanup_of_a_version_that_is_already_open(graph):
    connector = InMemory(graph.path)
    steps = connector.steps()
    while not connector.published.events("edge.E"):
        next(steps)
    before = summary(connector.published.events())
    graph.optimize()
    keep(graph.datasets["A"], 1)
    list(steps)
    assert summary(connector.published.check().events()) == before
    assert connector.committed.offsets["/"].commit.id == graph.head


def test_a_detached_version_is_stood_in_for_only_by_one_that_keeps_its_rows(path):
    def detached(base, operation):
        return lance.LanceDataset.commit(base, operation, read_version=base.version, detached=True)

    def appended(base, id):
        files = lance.fragment.write_fragments(pa.table({"id": [id], "text": ["c"]}), path)
        return detached(base, lance.LanceOperation.Append(files))

    removed = appended(lance.dataset(path), 3)
    later = appended(appended(removed, 4), 5)
    deleted = detached(removed, lance.LanceOperation.Delete([], [0], "id = 1"))
    dataset = Dataset(Storage(str(path)), str(path))
    assert stand_in.by_transaction(dataset, removed.version, 3, later.version).digest == (
        dataset.version(removed.version).digest
    )
    assert stand_in.by_transaction(dataset, removed.version, 3, deleted.version) is None


@pytest.mark.real_kafka
def test_on_kafka_a_backlog_is_delivered_before_the_topic_is_compared(path, kafka, name):
    connector = Connector(path, kafka.brokers, name, KEY | {"kafka.partitions": 1})
    connector.once()
    write(path, {"id": [3], "text": ["c"]}).tags.create("kept", 3)
    compact(path)
    lance.dataset(path).cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)
    assert COMPARED in connector.once().messages
    assert summary(Published(connector).check().events()) == "r1 r2 c3"


@pytest.mark.parametrize(
    "settings", [{"source.key": "none"}, KEY | {"on_duplicate_key": "keep_one"}], ids=["no key", "keep_one"]
)
def test_repeated_rows_are_compared_too(path, settings):
    write(path, {"id": [1, 2], "text": ["a", "other"]})
    connector = caught_up(path, settings)
    before = len(connector.published.events())
    compact(path)
    keep(path, 1)
    connector.run()
    assert len(connector.published.events()) == before
    write(path, {"id": [3], "text": ["c"]})
    lance.dataset(path).delete("id = 1")
    keep(path, 1)
    with pytest.raises(Gap):
        connector.run()
    connector.run({"on_gap": "diff"})
    copies = 2 if settings["source.key"] == "none" else 1
    assert sorted(summary(connector.published.events()[before:]).split()) == ["c3", *["d1"] * copies]


@pytest.mark.real_kafka
def test_a_running_connector_goes_on_and_counts_it(path, kafka, name, tmp_path):
    connector = Connector(path.parent, kafka.brokers, name, KEY | {"kafka.partitions": 1})
    connector.once()
    with connector.start(tmp_path) as running:
        running.wait_until(lambda: "omnifeed_gaps_total{" in (running.get("/metrics") or "  ")[1], "a start")
        aside = shutil.copytree(path, tmp_path / "aside")  # So that the connector sees no version in between.
        compact(aside)
        keep(aside, 1)
        for part in ("data", "_transactions", "_versions"):
            old = list((path / part).iterdir())
            for file in (aside / part).iterdir():
                file.replace(path / part / file.name)
            for file in old if part == "_versions" else ():
                file.unlink()
        running.wait_until(lambda: running.metric("gaps_total", outcome="unchanged") == 1, "the comparison")
        write(path, {"id": [3], "text": ["c"]})
        running.wait_until(lambda: running.metric("events_total") == 1, "the insert")
    assert summary(Published(connector).check().events()) == "r1 r2 c3"


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow
def test_a_servers_commit_that_is_gone_and_changed_no_row(policy):
    script = Script(Person={"age": "I32"}, Pet={"age": "I32"})
    script.write(Person={"ada": {"age": 1}})
    with StandIn(script.steps) as server:
        connector = caught_up(server.url, {"on_gap": policy})
        script.write(Person={"bo": {"age": 2}})
        script.write(Person={"bo": None})
        script.cleanup()
        assert events(connector) == "rada"
        script.write(Person={"ada": {"age": 2}})
        assert events(connector) == "rada uada"


def test_a_halted_connector_does_not_compare_again_each_time_it_retries(path):
    connector, reads = caught_up(path, KEY), []
    connector.read_back = lambda topic: reads.append(topic) or InMemory.read_back(connector, topic)
    for id in (1, 2):
        lance.dataset(path).delete(f"id = {id}")
    keep(path, 1)
    for _ in range(3):
        with pytest.raises(Gap):
            connector.run()
    assert reads.count("crm.table.t") == 1


@pytest.mark.parametrize("kind", ["table", "graph"])
def test_on_s3_the_head_to_reconcile_at_is_not_one_that_a_cleanup_has_removed(tmp_path, s3, name, kind):
    path = tmp_path / "source"
    graph = kind == "graph" and GraphWriter(path, {"Person": {"age": pa.int32()}}, {})

    def commit(n):
        graph.commit(upsert={"Person": [{"id": "p", "age": n}]}) if graph else write(path, {"id": [n]})

    commit(1)
    source = open_source(s3.sync(path, name), storage_options=s3.reader.storage_options)
    known = source.head()
    commit(2)
    commit(3)
    keep(path / "__manifest" if graph else path, 1)
    s3.sync(path, name)
    assert source.anchor().version == known.version + 2
