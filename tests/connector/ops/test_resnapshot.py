"""`omnifeed resnapshot` for some rows and for a deleted topic, and what the commands say of an incremental snapshot."""

import json
import re

import pytest

from omnifeed.connector.incremental.snapshotter import Snapshotter
from omnifeed.store import Halt
from omnifeed.store.errors import Reason
from tests.support import standin_graphs
from tests.support.cli import Connector
from tests.support.kafka import admin
from tests.support.processes import wait_until
from tests.support.standin import StandIn
from tests.support.tables import write
from tests.support.topics import Published


@pytest.fixture
def connector(tmp_path, kafka, name):
    rows = {"id": list(range(9)), "tag": ["a", "it's", "1"] * 3, "secret": list(range(9))}
    settings = {"source.key": ["id"], "select.mask": ["t.secret"], "kafka.max_transaction_events": 3}
    connector = Connector(write(tmp_path / "t.lance", rows).uri, kafka.brokers, name, settings)
    connector.once()
    return connector


def test_where_sends_the_matching_rows_in_chunks_without_the_setting(connector):
    assert (
        "the matching rows of t"
        in connector("resnapshot", "T", "--where", " tag = 'it''s' -- why\r\n").stdout
    )
    again = Published(connector).check().events()[9:]
    assert [(e["after"]["id"], e["source"]["snapshot"]) for e in again] == [
        (n, "incremental") for n in (1, 4, 7)
    ]
    connector("verify")


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("", "it is empty"),
        ("id = 1) OR (true", "parentheses"),
        ("nothing = 1", "It may read: id, tag."),
        ("SECRET > 3", "rules hide"),
        ("random() > 0.5", "changes by itself"),
        ("CAST(tag AS INT) = 1", "TRY_CAST"),
        ("tag = '\udc80'", "no text"),
        (f"tag = '{'x' * 100_000}'", "100,000 bytes"),
    ],
    ids=range(8),
)
def test_a_condition_that_cannot_work_is_not_sent(connector, sql, complaint):
    assert complaint in connector("resnapshot", "t", "--where", sql, status=2).messages
    assert not any(record.key.startswith(b"request:") for record in Published(connector).topics["control"])


def test_where_needs_a_type_and_a_key(tmp_path, kafka, name):
    table = write(tmp_path / "t.lance", {"n": [1]})
    connector = Connector(table.uri, kafka.brokers, name, {"source.key": "none"})
    connector.once()
    assert "needs a type" in connector("resnapshot", "--where", "n = 1", status=2).messages
    assert "count twice" in connector("resnapshot", "t", "--where", "n = 1", status=2).messages


def test_the_commands_know_of_an_unfinished_incremental_snapshot(connector, monkeypatch):
    publish = Snapshotter._publish_chunk

    def only_one(self, id, *arguments, **options):
        if self._sequencer.streams[id].incremental.last_key:
            raise Halt(Reason.LIMIT, "Enough.")
        publish(self, id, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Snapshotter, "_publish_chunk", only_one)
        connector("resnapshot", settings={"snapshot.incremental": True}, status=3)
        patch.setattr("omnifeed.connector.ops.verify._QUIET_SECONDS", 0)
        status = json.loads(connector("status", "--json").stdout)
        assert status["unfinished"] == ["t (incremental snapshot)"]
        (snapshot,) = status["snapshots"]
        assert (snapshot["incremental"], snapshot["rows_published"], snapshot["rows_left"]) == (True, 3, 6)
        assert "will not catch up" in connector("status", "--wait", "--timeout", "0", status=3).messages
        assert "an incremental snapshot is unfinished" in connector("verify", status=None).stdout
    connector.once()
    assert [event["after"]["id"] for event in Published(connector).check().events()[9:]] == list(range(9))
    connector("status", "--wait", "--timeout", "0")


@pytest.mark.real_kafka
@pytest.mark.parametrize("incremental", [False, True])
def test_a_deleted_topic_alone_is_filled_again(recorded, kafka, name, incremental):
    basics, client, topic = recorded("basics"), admin(kafka.brokers), f"{name}.node.Person"
    settings = {"snapshot.incremental": incremental, "views": {"employment": {"path": ["WorksAt"]}}}
    connector = Connector(basics.graph, kafka.brokers, name, settings)
    connector.once()
    seq = Published(connector).checkpoint["seq"]
    client.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in client.list_topics(timeout=30).topics, "the deletion")
    message = connector.once(status=3).messages
    assert "The whole command: omnifeed resnapshot " in message
    advised = re.search(r"omnifeed resnapshot ([\w.-]+)", message)[1]
    assert f"`omnifeed resnapshot {advised}`" in connector("verify", status=1).stdout
    assert "Published again: Person." in connector("resnapshot", "Person" if incremental else advised).stdout
    connector.once()
    published = Published(connector)
    again = [event["source"] for event in published.events() if event["source"]["seq"] > seq]
    assert {(source["table"], source["snapshot"] == "incremental") for source in again} == {
        ("Person", incremental)
    }
    assert published.state() == basics.state()


def test_a_server_is_asked_for_the_needed_types_only(recorded, kafka, name):
    basics = recorded("basics")
    with StandIn(standin_graphs.recorded(basics)) as server:
        connector = Connector(server.url, kafka.brokers, name, {"select.types": ["Person", "Knows"]})
        connector.once()
        connector("resnapshot", "Knows")
        assert "graph's files" in connector("resnapshot", "Person", "--where", "true", status=2).messages
        asked = [params.get("type") for route, params, _ in server.requests if route == "changes/baseline"]
    assert asked == [["Knows", "Person"], ["Knows"]]
    expected = {key: rows for key, rows in basics.state().items() if key[1] in ("Person", "Knows")}
    assert Published(connector).check().state() == expected
