"""The tables of LanceDB's namespaces, and tables with odd names."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import lancedb
import pytest

from omnifeed.connector.catalog.namespaces import left_out_notice
from omnifeed.connector.pipeline import context
from omnifeed.connector.state.checkpoint import Checkpoint
from omnifeed.connector.state.codec import encode_checkpoint
from omnifeed.store import open_source
from tests.support.cli import Connector, omnifeed
from tests.support.memory import InMemory, catch_up
from tests.support.tables import changes, write


@pytest.fixture
def db(tmp_path):
    db = lancedb.connect(tmp_path / "db")
    db.create_namespace(["shop"])
    return db


def create(db, name, *ids):
    *namespace, table = name.split("$")
    return db.create_table(table, [{"id": id, "v": "a"} for id in ids], namespace_path=namespace)


def seen(events):
    return [f"{e['source']['table']} {e['op']}{(e['after'] or e['before'])['id']}" for e in events]


def test_a_folder_with_only_a_catalog_is_no_graph(db):
    source = open_source(db.uri, key=["id"])
    assert (source.identity.kind, dict(source.partitions())) == ("folder", {})
    create(db, "shop$orders", 1)
    assert list(source.partitions()) == ["shop$orders"]


def test_tables_at_any_depth_come_and_go_under_their_own_names(db):
    orders = create(db, "shop$orders", 1)
    memory = InMemory(db.uri, {"on_gap": "diff", "select.mask": ["shop$orders.v"]})
    memory.run()
    db.create_namespace(["shop", "eu"])
    db.create_table("orders", [{"id": 2}], namespace_path=["shop", "eu"])
    db.create_table("orders", [{"id": 3}])
    orders.add([{"id": 4, "v": "b"}])
    catch_up(memory.pipeline)
    db.drop_table("orders", namespace_path=["shop", "eu"])
    catch_up(memory.pipeline)
    events = memory.published.check().events()
    assert seen(events) == [
        "shop$orders r1",
        "orders c3",
        "shop$eu$orders c2",
        "shop$orders c4",
        "shop$eu$orders d2",
    ]
    assert {event["after"]["v"] for event in events if event["source"]["table"] == "shop$orders"} == {"****"}
    assert omnifeed("get", db.uri, "shop$orders", 4).lines == [{"id": 4, "v": "b"}]


def test_a_table_that_is_made_again_between_two_polls_is_found_in_its_new_place(db):
    create(db, "shop$orders", 1)
    memory = InMemory(db.uri, {"on_gap": "diff"})
    memory.run()
    db.drop_table("orders", namespace_path=["shop"])
    create(db, "shop$orders", 2)
    catch_up(memory.pipeline)
    (topic,) = memory.published.data
    assert list(memory.published.replay(topic)) == [2]


def test_a_namespace_is_followed_in_object_storage(db, s3, name):
    create(db, "shop$orders", 1)
    memory = InMemory(s3.upload(Path(db.uri), name), {"source.storage_options": s3.reader.storage_options})
    memory.run()
    create(db, "shop$users", 2)
    s3.sync(Path(db.uri), name)
    catch_up(memory.pipeline)
    assert seen(memory.published.events()) == ["shop$orders r1", "shop$users c2"]


def begun_before_namespaces(db, settings):
    create(db, "stock", 1)
    memory = InMemory(db.uri, settings)
    memory.run()
    memory._checkpoint = encode_checkpoint(replace(memory.committed, follows_namespaces=False))
    create(db, "shop$orders", 2)
    create(db, "shop$users", 3)
    return memory


@pytest.mark.parametrize("settings", [{}, {"select.types": ["*"]}, {"select.types": ["s*"]}])
def test_an_older_connector_publishes_a_namespace_only_once_it_is_named(db, settings):
    memory = begun_before_namespaces(db, settings)

    def notice():
        return left_out_notice(memory.pipeline._context.source)

    memory.run()
    assert seen(memory.published.events()) == ["stock r1"]
    assert notice().startswith("shop$orders, shop$users: ")
    memory.run({"select.types": ["stock", "shop$orders"]})
    memory.run({"select.types": []})
    assert seen(memory.published.events()) == ["stock r1", "shop$orders c2"]
    assert notice().startswith("shop$users: ")
    memory.run({"select.exclude_types": ["shop$users"]})
    assert notice() is None
    memory.run({"select.types": ["*", "*$*"]})
    create(db, "shop$zones", 4)
    memory.run({"select.types": ["*", "*$*"]})
    assert list(map(str.split, seen(memory.published.events())))[2:] == [
        ["shop$users", "r3"],
        ["shop$zones", "c4"],
    ]


def test_check_and_status_name_the_tables_that_are_left_out(db, kafka, name, monkeypatch):
    def as_release_2(*arguments, **fields):
        return Checkpoint(*arguments, **fields | {"follows_namespaces": False})

    create(db, "stock", 1)
    create(db, "shop$orders", 2)
    connector = Connector(db.uri, kafka.brokers, name, {"kafka.partitions": 1})
    with monkeypatch.context() as patch:
        patch.setattr(context, "Checkpoint", as_release_2)
        connector.once()
    assert "shop$orders: this connector began before" in connector("check").stdout
    (status,) = connector("status", "--wait", "--timeout", 5, "--json").lines
    assert (status["commits_behind"], status["left_out"].partition(":")[0]) == (0, "shop$orders")


@pytest.mark.parametrize("name", ["odd\nname", "tab\t", "\x7f", os.fsdecode(b"caf\xe9"), ""])
def test_a_name_that_lance_cannot_open_troubles_no_other_table(tmp_path, name):
    write(tmp_path / "t.lance", {"id": [1]})
    shutil.copytree(tmp_path / "t.lance", tmp_path / f"{name}.lance")
    result = changes(tmp_path)
    assert seen(result.lines) == ["t c1"]
    assert result.messages.count("is left out") == 1


def test_other_odd_names_are_published(tmp_path):
    names = [" a ", "a b", "a#b", "a%20b", "a*", "a?b", "a[", "a\\b", "a'\"", "é\u2028", "{type}", "x" * 240]
    write(tmp_path / "t", {"id": [1]})
    for name in names:
        shutil.copytree(tmp_path / "t", tmp_path / f"db/{name}.lance")
    memory = InMemory(tmp_path / "db")
    memory.run()
    assert seen(memory.published.check().events()) == [f"{name} r1" for name in sorted(names)]
