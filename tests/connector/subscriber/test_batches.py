"""What `subscribe` yields, from every kind of source and through every kind of change."""

import shutil
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed import feed
from omnifeed.connector import subscribe
from omnifeed.store import Gap, Halt, UsageError, open_source
from tests.support import standin_graphs
from tests.support.standin import StandIn
from tests.support.subscriber import KEYED, SMALL_BATCHES, Replica, comparable, outline, tables_in
from tests.support.tables import merge, write
from tests.support.writer import GraphWriter

GO_ON = ["resnapshot", "diff"]


def test_rows_come_first_and_then_changes(docs):
    replica = Replica(docs, KEYED | SMALL_BATCHES)
    assert outline(replica.pull()) == ["docs +1 +2", "docs +3 end"]
    merge(docs, {"id": [2, 4], "text": ["B", "d"]})
    lance.dataset(docs).delete("id = 1")
    *merged, deleted = replica.pull()
    assert [change for batch in merged for change in batch.to_table().to_pylist()] == [
        {"op": "update", "key": {"id": 2}, "before": {"id": 2, "text": "b"}, "after": {"id": 2, "text": "B"}},
        {"op": "insert", "key": {"id": 4}, "before": None, "after": {"id": 4, "text": "d"}},
    ]
    assert merged[0].deletes == pa.schema({"id": pa.int64()}).empty_table()
    assert deleted.upserts == lance.dataset(docs).schema.empty_table()
    assert deleted.deletes.to_pylist() == [{"id": 1}]
    assert (
        repr(deleted)
        == "Batch(type='docs', commit='3', upserts=0, deletes=1, truncate=False, ends_commit=True)"
    )
    assert replica.pull() == []


def test_only_the_last_batch_of_a_commit_ends_it(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {name: {"n": pa.int32()} for name in "ABC"})
    a, b, c = (pin.type.name for pin in open_source(graph.path).snapshot("main").pins.values())
    rows = [{"id": id, "n": 1} for id in "xyz"]
    graph.commit(append={a: rows, b: rows[:1], c: rows[:1]})
    graph.commit(
        upsert={a: [{"id": "x", "n": 2}], c: rows[:1]}
    )  # The last type gets a version, and no change.
    batches = Replica(graph.path, SMALL_BATCHES | {"start": "beginning"}).pull()
    assert outline(batches) == [f"{a} +x +y", f"{a} +z", f"{b} +x", f"{c} +x end", f"{a} +x end"]


def test_masks_selection_and_views_apply_from_a_settings_file(recorded, tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text(
        "format: upsert\nselect: {types: [Person, jobs], mask: [Person.name]}\nviews: {jobs: {path: [WorksAt]}}\n"
    )
    basics, replica = recorded("basics"), Replica(None)
    for batch in subscribe(basics.graph, follow=False, settings=file):
        replica.apply(batch)
    assert {(batch.kind, batch.type) for batch in replica.batches} == {("node", "Person"), ("view", "jobs")}
    assert {row["name"] for row in replica.types["Person"].values()} == {"****"}
    assert len(replica.types["jobs"]) == len(basics.state()["edge", "WorksAt"])


def head_of(graph):
    source, rows = open_source(graph), {}
    for emit in feed.rows(source.snapshot(source.head())):
        rows.setdefault(emit.type.name, []).extend(emit.after.to_pylist())
    return {type: comparable(found) for type, found in rows.items()}


def test_a_settings_file_for_run_needs_none_of_its_secrets(tmp_path):
    meta = [{"tenant": "a", "n": id} for id in range(3)]
    write(tmp_path / "docs.lance", {"id": [2, 1, 0], "text": ["c", "b", "a"], "meta": meta})
    (tmp_path / "run.yaml").write_text("""
        source: {uri: "${UNSET_URI}", key: [id]}
        format: upsert-avro
        schemaRegistry: {url: "http://127.0.0.1:1", basic.auth.user.info: "${UNSET_LOGIN}"}
        workers: 2
        snapshot: {shards: 2}
        select: {where: {docs: id > 0}, properties: [docs.meta.tenant], mask: [docs.meta.tenant]}
        kafka: {brokers: "${UNSET_BROKERS}", topic: "prod.{type}", partition_by: {docs: [text]}}
        kafka.client.sasl.password: ${UNSET_PASSWORD}
    """)
    (batch,) = subscribe(tmp_path, follow=False, settings=tmp_path / "run.yaml")
    assert batch.upserts.to_pylist() == [{"id": id, "meta": {"tenant": "****"}} for id in (2, 1)]
    assert batch.deletes.column_names == ["id"]


def test_a_dict_of_settings_takes_durations_and_paths(docs, tmp_path):
    settings = {
        "source": {"key": "id", "ca_file": tmp_path / "ca.pem"},
        "poll_interval": timedelta(seconds=1),
    }
    assert outline(subscribe(docs, follow=False, settings=settings)) == ["docs +1 +2 +3 end"]


def test_a_server_gives_the_same_as_the_files(recorded):
    basics = recorded("basics")
    with StandIn(standin_graphs.recorded(basics)) as server:
        replica, server.visible = Replica(server.url), 4
        replica.pull()
        server.visible = None
        while replica.pull(3):
            pass
    assert replica.rows == head_of(basics.graph)


@pytest.mark.slow
def test_renamed_and_dropped_types_are_truncated_with_a_restart_after_every_batch(recorded):
    graph = recorded("schema").graph
    whole, restarted = (Replica(graph, {"start": "beginning", "on_gap": "resnapshot"}) for _ in range(2))
    whole.pull()
    while restarted.pull(1):
        pass
    assert whole.rows == restarted.rows == head_of(graph)
    assert outline(whole.batches) == outline(restarted.batches)
    assert "Person truncate" in outline(whole.batches)


@pytest.mark.parametrize("policy", GO_ON)
def test_a_gap_stops_or_gives_truncate_and_the_current_rows(db, docs, policy):
    replica = Replica(db, KEYED | SMALL_BATCHES)
    replica.pull()
    lance.dataset(docs).delete("id = 1")
    write(docs, {"id": [4], "text": ["d"]}).cleanup_old_versions(timedelta(0))
    with pytest.raises(Gap, match="on_gap"):
        replica.pull()
    assert outline(replica.pull(settings={"on_gap": policy})) == ["docs truncate +2 +3", "docs +4 end"]


@pytest.mark.parametrize("policy", GO_ON)
def test_a_table_that_is_dropped_or_made_again_is_a_gap(db, docs, policy):
    write(db / "other.lance", {"id": [1]})
    replica = Replica(db, KEYED)
    replica.pull()
    shutil.rmtree(docs)
    shutil.rmtree(db / "other.lance")
    write(db / "other.lance", {"id": [7]})
    with pytest.raises(Gap):
        replica.pull()
    batches = replica.pull(settings={"on_gap": policy})
    assert sorted(outline(batches)) == ["docs truncate end", "other truncate +7 end"]
    assert replica.rows == tables_in(db)


@pytest.mark.parametrize("policy", ["stop", *GO_ON])
def test_a_cleanup_that_the_surviving_versions_explain_is_no_gap(docs, policy):
    write(docs, {"id": [4], "text": ["d"]})
    replica = Replica(docs, KEYED | {"on_gap": policy})
    replica.pull()
    lance.dataset(docs).optimize.compact_files()
    write(docs, {"id": [5], "text": ["e"]}).cleanup_old_versions(timedelta(0), retain_versions=3)
    assert [version["version"] for version in lance.dataset(docs).versions()] == [3, 4, 5]
    assert outline(replica.pull()) == ["docs +5 end"]


def test_a_table_without_a_key_is_refused_unless_whole_rows_are_asked_for(docs):
    write(docs, {"id": [1], "text": ["again"]})
    with pytest.raises(UsageError, match="none"):
        Replica(docs).pull()
    lance.dataset(docs).delete("id = 2")
    _, _, deleted = subscribe(docs, follow=False, settings={"source": {"key": "none"}, "start": "beginning"})
    assert deleted.deletes.to_pylist() == [{"id": 2, "text": "b"}]


def test_a_repeated_key_halts_or_keeps_one_row(docs):
    replica = Replica(docs, KEYED)
    write(docs, {"id": [1], "text": ["again"]})
    with pytest.raises(Halt, match="Without Kafka, drop what the consumer holds"):
        replica.pull()
    assert outline(replica.pull(settings={"on_duplicate_key": "keep_one"})) == ["docs +1 +2 +3 end"]


@pytest.mark.parametrize("most", [None, 1])
def test_a_commit_is_ended_even_if_its_last_rows_are_left_out(tmp_path, most):
    write(tmp_path / "t.lance", {"id": [1, 2, None]})
    replica = Replica(tmp_path / "t.lance", KEYED | SMALL_BATCHES | {"on_bad_row": "dead_letter"})
    while replica.pull(most):
        pass
    assert outline(replica.batches) == ["t +1 +2", "t end"]


def test_a_table_that_is_empty_after_a_gap_is_still_truncated(docs):
    replica = Replica(docs, KEYED | {"on_gap": "resnapshot"})
    replica.pull()
    lance.dataset(docs).delete("id = 1")
    lance.dataset(docs).delete("true")
    lance.dataset(docs).cleanup_old_versions(timedelta(0))
    (batch,) = replica.pull()
    assert outline([batch]) == ["docs truncate end"]
    assert batch.upserts.schema == lance.dataset(docs).schema and batch.to_table().num_rows == 0


@pytest.mark.parametrize(
    "alter",
    [
        lambda table: table.drop_columns(["text"]),
        lambda table: table.alter_columns({"path": "text", "name": "body"}),
        lambda table: table.alter_columns({"path": "id", "data_type": pa.int32()}),
        lambda table: write(table.uri, {"id": [1, 2, 3], "text": [1, 2, 3]}, mode="overwrite"),
    ],
    ids=["dropped", "renamed", "key retyped", "retyped"],
)
def test_a_schema_change_that_outdates_the_rows_truncates_before_any_new_row(db, docs, alter):
    replica = Replica(db, KEYED)
    replica.pull()
    alter(lance.dataset(docs))
    assert outline(replica.pull()) == ["docs truncate +1 +2 +3 end"]
    assert replica.rows == tables_in(db)


def test_what_comes_before_a_halt_is_delivered(docs):
    write(docs, {"id": [4], "text": ["d"]}).drop_columns(["text"])
    replica = Replica(docs, KEYED | {"start": "after:1", "on_schema_change": "stop"})
    with pytest.raises(Halt, match="text dropped"):
        replica.pull()
    assert outline(replica.batches) == ["docs +4 end"]


def test_new_settings_truncate_what_they_outdate(db):
    write(db / "other.lance", {"id": [1]})
    replica = Replica(db, KEYED)
    replica.pull()
    assert outline(replica.pull(settings={"select": {"exclude_types": ["other"]}})) == ["other truncate end"]
    assert outline(replica.pull()) == ["other truncate +1 end"]
    assert outline(replica.pull(settings={"select": {"mask": ["docs.text"]}})) == [
        "docs truncate +1 +2 +3 end"
    ]
    replica.pull(settings={"source": {"key": {"docs": ["text"], "other": ["id"]}}})
    assert set(replica.types["docs"]) == {("a",), ("b",), ("c",)} and replica.rows == tables_in(db)


def test_types_that_are_deselected_together_are_each_truncated_once(recorded):
    replica = Replica(recorded("basics").graph)
    replica.pull()
    others, truncated = set(replica.rows) - {"Person"}, []
    while batches := replica.pull(1, {"select": {"types": ["Person"]}}):
        truncated += [batch.type for batch in batches if batch.truncate]
    assert sorted(truncated) == sorted(others) and len(others) > 1 and set(replica.rows) == {"Person"}


def test_a_consumer_that_selects_no_deletes_is_never_truncated(docs):
    replica = Replica(docs, KEYED | {"select": {"ops": ["insert", "update"]}})
    replica.pull()
    lance.dataset(docs).delete("id = 1")
    lance.dataset(docs).drop_columns(["text"])
    assert outline(replica.pull(settings={"source": {"key": ["id"]}})) == ["docs +2 +3 end"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"on_gaps": "stop"}}, "Did you mean on_gap"),
        ({"settings": ["id"]}, "takes a dict or a file's path"),
        ({"position": 3}, "takes the text of `batch.position`"),
        ({"state": True}, "`state` takes a file's path, and not a bool"),
        ({"state": "omnifeed:1:93cc34b2:eJy1"}, "Pass it as `position`"),
        ({"follow": "false"}, "takes True or False"),
        ({"position": "x", "state": "y"}, "Give one of them"),
        ({"state": "s3://lake/state"}, "must be on a disk"),
        ({"state": "/no/such/folder/state"}, "a folder that exists"),
        ({"settings": KEYED | {"select": {"mask": ["docs.txet"]}}}, "txet"),
    ],
)
def test_a_mistake_is_refused_at_the_call(docs, arguments, message):
    with pytest.raises(UsageError, match=message):
        subscribe(docs, **arguments)
