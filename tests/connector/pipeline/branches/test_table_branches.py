import json
import shutil
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.formats.avro.serializer import _HEADER_BYTES
from omnifeed.connector.runtime.lag import LagMeter
from omnifeed.connector.state import checkpoint, stream_map
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.connector.turns.watcher import Watcher
from omnifeed.store import open_source
from omnifeed.store.address import address_of
from tests.support.branches import branch_events, catch_up, check_markers, outline, replayed, trunk_records
from tests.support.memory import InMemory
from tests.support.registry import StandInRegistry

SETTINGS = {"source.branches": ["*"], "source.key": ["id"]}


def people(*ids, **more):
    columns = {"id": list(ids), "name": [f"n{id}" for id in ids], "email": [f"secret{id}" for id in ids]}
    return pa.table(columns | more)


@pytest.fixture
def table(tmp_path):
    return lance.write_dataset(people(1, 2), tmp_path / "db/people.lance")


def append(dataset, rows):
    return lance.write_dataset(rows, dataset, mode="append")


def by_id(dataset):
    return {("people", row["id"]): row for row in dataset.to_table().to_pylist()}


def everything(connector):
    return b"".join(record.value or b"" for records in connector.topics.values() for record in records)


@pytest.mark.parametrize("in_folder", [False, True])
def test_lance_branches_come_and_go_and_leave_the_main_topics_alone(table, tmp_path, in_folder):
    source = tmp_path / "db" if in_folder else table.uri
    connector, alone = InMemory(source, SETTINGS), InMemory(source, {"source.key": ["id"]})
    connector.run()
    alone.run()
    at_fork, dev = by_id(table), append(table.create_branch("dev/1"), people(3))
    dev.delete("id = 1")
    child = append(dev.create_branch("child", ("dev/1", dev.version)), people(4))
    catch_up(connector)
    table = append(table, people(9))
    catch_up(connector)
    published = connector.published
    assert replayed(at_fork, branch_events(published, "dev/1")) == by_id(dev)
    assert replayed(by_id(dev), branch_events(published, "child")) == by_id(child)
    table.branches.delete("child")
    table.branches.delete("dev/1")
    append(table.create_branch("dev/1"), people(5))
    catch_up(connector)
    alone.run()
    published = connector.published
    assert [life for life in outline(published) if "child" not in life] == [
        (event, "dev/1") for event in ("created", "deleted", "created")
    ]
    assert outline(published)[:2] == [("created", "dev/1"), ("created", "child")]
    assert {(life["table"], life["complete"]) for life in published.values("branches")} == {("people", True)}
    assert branch_events(published)[-1]["after"]["id"] == 5
    assert trunk_records(published) == trunk_records(alone.published)
    check_markers(published)


def test_a_dropped_table_takes_its_branches_with_it(table, tmp_path):
    lance.write_dataset(people(1), tmp_path / "db/other.lance")
    table.create_branch("dev")
    connector = InMemory(tmp_path / "db", SETTINGS | {"on_gap": "resnapshot"})
    connector.run()
    shutil.rmtree(table.uri)
    catch_up(connector)
    assert outline(connector.published) == [("created", "dev"), ("deleted", "dev")]


@pytest.mark.parametrize("is_followed_from_its_start", [False, True])
def test_a_mask_follows_its_column_through_a_rename_on_a_branch(table, is_followed_from_its_start):
    connector = InMemory(table.uri, SETTINGS | {"select.mask": ["people.email"]})
    connector.run()
    dev = table.create_branch("dev")
    if is_followed_from_its_start:
        connector.run()
    dev.alter_columns({"path": "email", "name": "contact"}, {"path": "name", "name": "label"})
    dev = append(dev, people(3).rename_columns(["id", "label", "contact"]))
    dev.delete("id = 1")
    child = dev.create_branch("child", ("dev", dev.version))
    child.delete("id = 2")
    connector.run()
    assert [(e["op"], (e["after"] or e["before"])["label"]) for e in branch_events(connector.published)] == [
        ("c", "n3"),
        ("d", "n1"),
        ("d", "n2"),
    ]
    assert b"secret" not in everything(connector)
    schemas = connector.published.values("branch-schema")
    assert [(s["branch"], s["change"], s["key"]) for s in schemas][:2] == [
        ("dev", change, ["_branch", "id"]) for change in ("created", "altered")
    ]
    assert len(connector.published.values("schema")) == 1


@pytest.mark.parametrize("has_published", [False, True])
def test_a_rule_with_mains_new_name_hides_the_old_column_on_a_branch(table, has_published):
    connector, dev = InMemory(table.uri, SETTINGS), table.create_branch("dev")
    if has_published:
        dev = append(dev, people(3).set_column(2, "email", [["none"]]))
    connector.run()
    table.alter_columns({"path": "email", "name": "contact"})
    connector.run()
    append(dev, people(4))
    connector.run({"select.mask": ["people.contact"]})
    assert branch_events(connector.published)[-1]["after"]["id"] == 4
    assert b"secret4" not in everything(connector)


def test_a_rule_can_hide_a_column_that_only_a_branch_has(table):
    table.create_branch("dev").add_columns({"ssn": "concat('private', name)"})
    connector = InMemory(table.uri, SETTINGS | {"select.mask": ["people.ssn"]})
    connector.run()
    assert len(branch_events(connector.published)) == 2
    assert b"private" not in everything(connector)


def test_a_branch_without_evidence_halts_alone(table):
    connector = InMemory(table.uri, SETTINGS | {"select.mask": ["people.email"]})
    connector.run()
    lance.write_dataset(
        people(7).rename_columns(["id", "name", "other"]), table.create_branch("bad"), mode="overwrite"
    )
    append(table.create_branch("good"), people(3))
    append(table, people(4))
    list(connector.steps(hold_partitions=True))
    assert list(connector.pipeline.state.held) == ["/branch=bad"]
    assert [event["source"]["branch"] for event in branch_events(connector.published)] == ["good"]
    assert 4 in connector.published.replay("table.people")
    assert b"secret" not in everything(connector)
    table.branches.delete("bad")
    connector.run()
    assert outline(connector.published)[-1] == ("deleted", "bad")
    assert not connector.published.values("branches")[-1]["complete"]


def test_a_cleanup_gives_the_net_change_and_is_declared(table):
    connector, dev = InMemory(table.uri, SETTINGS), table.create_branch("dev")
    at_fork = by_id(table)
    connector.run()
    dev = append(append(dev, people(3)), people(4))
    dev.delete("id = 3")
    (second,) = [m for m in (Path(table.uri) / "tree/dev/_versions").glob("*.manifest") if version_of(m) == 2]
    second.unlink()
    connector.run()
    assert replayed(at_fork, branch_events(connector.published)) == by_id(dev)
    table.branches.delete("dev")
    connector.run()
    assert [life["complete"] for life in connector.published.values("branches")] == [True, False]


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_real_cleanup_of_a_branch_is_no_halt(table, is_followed):
    connector, dev = InMemory(table.uri, SETTINGS), append(table.create_branch("dev"), people(3))
    if is_followed:
        connector.run()
    dev.delete("id = 3")
    dev = append(dev, people(4))
    dev.cleanup_old_versions(timedelta(0), delete_unverified=True)
    connector.run()
    append(dev, people(5))
    connector.run()
    assert branch_events(connector.published)[-1]["after"]["id"] == 5
    assert [branch.complete for branch in connector.committed.branches.values()] == [False]
    assert connector.published.values("branches")[0]["complete"] == is_followed
    check_markers(connector.published)


def version_of(manifest):
    number = int(manifest.stem)
    return 2**64 - 1 - number if len(manifest.stem) == 20 else number


def test_a_keyless_table_and_partition_by(table):
    append(table.create_branch("dev"), people(3))
    for settings, key in (
        ({"source.key": "none"}, ["_branch", "_rowhash"]),
        ({"kafka.partition_by": {"people": ["name"]}}, ["_branch", "id", "name"]),
    ):
        connector = InMemory(table.uri, SETTINGS | settings)
        connector.run()
        assert [list(record.key_json()) for record in connector.published.topics["branch.table.people"]] == [
            key
        ]


def test_branches_share_one_avro_key_schema(table):
    for name in ("a", "b"):
        append(table.create_branch(name), people(3))
    with StandInRegistry() as registry:
        connector = InMemory(
            table.uri, SETTINGS | {"format": "debezium-avro", "schema_registry.url": registry.url}
        )
        connector.run()
        topic = "crm.branch.table.people"
        keys = [record.key for record in connector.topics[topic]]
        parsed = [connector.encoder.format.serializer.parse_key(key, topic) for key in keys]
    assert json.dumps(parsed) == json.dumps([{"_branch": name, "id": 3} for name in ("a", "b")])
    assert len({key[:_HEADER_BYTES] for key in keys}) == 1


def test_a_commit_on_one_of_many_idle_branches_is_found_by_the_next_poll(table):
    branches = [table.create_branch(f"b{number:02}") for number in range(40)]
    connector = InMemory(table.uri, SETTINGS)
    with closing(Watcher()) as watcher:
        list(connector.steps(watcher=watcher))
        for branch in branches[:24]:
            append(branch, people(3))
        assert connector.pipeline.poll()
        while connector.pipeline.step():
            pass
    assert len(branch_events(connector.published)) == 24


def test_branches_that_have_gone_leave_nothing(table):
    connector, sizes, addresses = InMemory(table.uri, SETTINGS), [], []
    connector.run()
    for number in range(3):
        append(table.create_branch(f"agent/{number}"), people(3))
        catch_up(connector)
        table.branches.delete(f"agent/{number}")
        catch_up(connector)
        sizes.append(len(connector.topics["crm.checkpoint"][-1].value))
        addresses.append(address_of.cache_info().currsize)
    assert len(set(sizes)) == len(set(addresses)) == 1
    assert connector.pipeline.state.configured == {"/"}


@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.parametrize("is_written_late", [False, True])
def test_a_commit_that_only_inotify_saw_is_declared(table, is_written_late, is_made_again):
    dev, connector = table.create_branch("dev"), InMemory(table.uri, SETTINGS)
    with closing(Watcher()) as watcher:
        list(connector.steps(watcher=watcher))
        dev = append(dev, people(3))
        catch_up(connector)
        if is_written_late:
            append(dev, people(4))
        table.branches.delete("dev")
        if is_made_again:
            again = table.create_branch("dev")
            connector.pipeline.poll()
            append(append(append(again, people(5)), people(6)), people(7))
            while connector.pipeline.step():
                pass
        catch_up(connector)
    deleted = connector.published.values("branches")[1]
    assert (deleted["event"], deleted["complete"]) == ("deleted", not is_written_late)


def test_an_idle_poll_does_not_go_through_the_branches(table, monkeypatch):
    for number in range(3):
        append(table.create_branch(f"b{number}"), people(3))
    connector, asked = InMemory(table.uri, SETTINGS), []
    connector.run()
    before = dict(connector.committed.trunk_streams)
    table.add_columns({"more": "1"})
    append(table.create_branch("later"), people(4, more=[1]))
    catch_up(connector)
    for module in (checkpoint, stream_map):
        monkeypatch.setattr(module, "is_branch", asked.append)
    assert not connector.pipeline.poll()
    LagMeter(Metrics("crm")).unmerged.look(connector.pipeline.partitions, connector.committed)
    assert not asked
    assert dict(connector.committed.trunk_streams) == connector.committed.streams_in("/") != before


def test_a_halted_branch_in_a_folder_is_no_lag_of_its_table(table, tmp_path):
    connector = InMemory(tmp_path / "db", SETTINGS | {"select.mask": ["people.email"]})
    connector.run()
    lance.write_dataset(
        people(7).rename_columns(["id", "name", "other"]), table.create_branch("bad"), mode="overwrite"
    )
    list(connector.steps(hold_partitions=True))
    assert connector.pipeline.state.held
    source = open_source(tmp_path / "db", key=["id"])
    assert LagMeter(Metrics("crm")).measure(source, connector.committed, connector.pipeline).commits == 0
