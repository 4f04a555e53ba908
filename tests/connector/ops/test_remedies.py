"""Errors advise only what works for their reader, their source and their stream."""

import pickle
from datetime import timedelta

import lance
import pytest

from omnifeed.connector import subscribe
from omnifeed.store.errors import Halt, UsageError, diverged, without_kafka
from omnifeed.store.remedies import Command, Target
from tests.connector.ops.test_advice import KEYED, whole_command
from tests.support.cli import Connector, omnifeed
from tests.support.tables import write
from tests.support.topics import Published


def subscribed(path, state=None, **settings):
    rows = []
    with subscribe(path, state=state, follow=False, settings=settings) as batches:
        for batch in batches:
            rows += batch.upserts.to_pylist()
            if state:
                batch.ack()
    return rows


def test_a_narrowed_remedy_survives_pickling_and_leaves_the_users_text_alone():
    error = diverged("7", "`omnifeed reset --to now`", "db")
    for table in ("other", "my docs"):
        error.narrow_to(Target(table))
    copy = pickle.loads(pickle.dumps(error))
    assert copy.command == Command("reset", ("--table", "my docs", "--to", "snapshot"))
    assert str(copy).endswith("run `omnifeed reset --table 'my docs' --to snapshot`.")
    assert "branch `omnifeed reset --to now` of" in str(copy)


def test_a_consumer_without_kafka_is_given_no_command():
    with pytest.raises(Halt, match="older backup\\? Without Kafka") as halt, without_kafka():
        raise diverged("7", "main", "db")
    assert halt.value.command is None and "omnifeed" not in str(halt.value)


@pytest.mark.parametrize("source", ["db", "db/t.lance"])
def test_a_reset_to_a_beginning_that_is_gone_is_refused(tmp_path, kafka, name, source):
    write(tmp_path / "db/t.lance", {"id": [1]})
    table = write(tmp_path / "db/t.lance", {"id": [2]})
    connector = Connector(tmp_path / source, kafka.brokers, name, KEYED)
    connector.once()
    table.optimize.compact_files()
    table.cleanup_old_versions(timedelta(0), delete_unverified=True)
    message = connector("reset", "--to", "beginning", "--yes", status=2).messages
    connector.once()
    assert [event["op"] for event in Published(connector).events()] == ["r", "r"]
    assert ("--table t" in message) == (source == "db")
    omnifeed(*whole_command(message), "--yes")
    connector("verify")


@pytest.mark.parametrize("settings", [{}, KEYED], ids=["automatic", "named"])
def test_the_advice_for_a_renamed_key_gets_past_it(tmp_path, kafka, name, settings):
    table = write(tmp_path / "db/t.lance", {"id": [1]})
    connector = Connector(tmp_path / "db", kafka.brokers, name, settings)
    connector.once()
    table.alter_columns({"path": "id", "name": "pk"})
    advice = "then publish its rows under that key with `omnifeed reset --table t --to snapshot`"
    assert advice in connector.once(status=2).messages
    connector.settings = connector.settings | {"source.key": ["pk"]}
    assert advice in connector.once(status=2).messages
    connector("reset", "--table", "t", "--to", "snapshot", "--yes")
    write(table.uri, {"pk": [2]})
    connector.once()
    connector("verify")
    assert [event["after"] for event in Published(connector).events()][-2:] == [{"pk": 1}, {"pk": 2}]


def test_a_subscriber_is_told_to_start_again_after_its_key_is_renamed(tmp_path):
    path, state = write(tmp_path / "t.lance", {"id": [1]}).uri, tmp_path / "state"
    subscribed(path, state)
    lance.dataset(path).alter_columns({"path": "id", "name": "pk"})
    with pytest.raises(UsageError, match=r"newest version.*start again without the state file"):
        subscribed(path, state)
    assert subscribed(path, source={"key": "pk"}) == [{"pk": 1}]


def test_a_misspelt_key_is_not_met_with_a_reset(tmp_path):
    write(tmp_path / "t.lance", {"id": [1]})
    path = write(tmp_path / "t.lance", {"id": [2]}).uri
    with pytest.raises(UsageError, match="no column 'di'") as error:
        subscribed(path, source={"key": "di"})
    assert error.value.remedy is None


def test_a_subscriber_is_told_why_an_id_outside_the_allow_list_is_no_key(tmp_path):
    path = write(tmp_path / "t.lance", {"id": [1], "name": ["a"], "email": ["b"]}).uri
    with pytest.raises(UsageError, match="not taken as the key, since the rules hide `id`"):
        subscribed(path, select={"properties": ["t.name"]})
    expected = [{"id": 1, "name": "a"}]
    assert subscribed(path, select={"properties": ["t.name"]}, source={"key": "id"}) == expected
    assert subscribed(path, select={"properties": ["t.name", "t.id"]}) == expected
