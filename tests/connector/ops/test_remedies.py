"""Errors advise only what works for their reader, their source and their stream."""

import pickle
import shutil
from contextlib import nullcontext
from datetime import timedelta

import lance
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.pipeline.options import Options
from omnifeed.connector.runtime.runner import FOLLOW, Runner
from omnifeed.connector.runtime.target import SinkTarget
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.sinks.sink import DiscardingSink
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store import open_source
from omnifeed.store.errors import Halt, Reason, Unreachable, UsageError, diverged, without_kafka
from omnifeed.store.remedies import BRIDGE, RESET, Advice, Command, CommandTarget
from tests.connector.ops.test_advice import KEYED, whole_command
from tests.support.cli import Connector, omnifeed
from tests.support.memory import InMemory
from tests.support.standin import StandIn
from tests.support.standin_graphs import Script
from tests.support.tables import write
from tests.support.topics import Published
from tests.support.writer import GraphWriter

LONG_KEY = "k" * 40_000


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
        error.narrow_to(CommandTarget(table))
    copy = pickle.loads(pickle.dumps(error))
    assert copy.command == Command("reset", ("--table", "my docs", "--to", "snapshot"))
    assert str(copy).endswith("run `omnifeed reset --table 'my docs' --to snapshot`.")
    assert "branch `omnifeed reset --to now` of" in str(copy)


def test_a_consumer_without_kafka_is_given_no_command():
    with pytest.raises(Halt, match="older backup\\? Without Kafka") as halt, without_kafka():
        raise diverged("7", "main", "db")
    assert halt.value.command is None and "omnifeed" not in str(halt.value)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("trouble", ["gap", "repeated key", "renamed key"])
def test_the_advice_of_changes_works_when_it_is_followed(tmp_path, trouble, has_state):
    table, state = write(tmp_path / "t.lance", {"id": [1]}), tmp_path / "state"
    command = ["changes", table.uri, "--start", "beginning", "--set", "source.key=[id]"]
    command += ["--state", state] if has_state else []
    omnifeed(*command)
    if trouble == "gap":
        write(table.uri, {"id": [2]}).delete("id = 2")
        lance.dataset(table.uri).cleanup_old_versions(timedelta(0), delete_unverified=True)
    elif trouble == "repeated key":
        write(table.uri, {"id": [2, 2]}).delete("id = 2")
    else:
        table.alter_columns({"path": "id", "name": "pk"})
    message = omnifeed(*command, status=2 if trouble == "renamed key" else 3).messages
    assert "omnifeed " not in message
    if "start again without the state file" in message:
        state.unlink(missing_ok=True)
    if "name the columns of the newest version" in message:
        command[command.index("source.key=[id]")] = "source.key=[pk]"
    if "`start: snapshot`" in message:
        command[command.index("beginning")] = "snapshot"
    if "`on_gap: resnapshot`" in message:
        command += ["--set", "on_gap=resnapshot"]
    assert [list(line["after"].values()) for line in omnifeed(*command).lines] == [[1]]


@pytest.mark.parametrize(
    ("command", "earlier", "later"),
    [("log", [], ["-n", "1"]), ("diff", ["1", "2"], ["1", "4"]), ("export", ["--at", "2"], [])],
)
def test_a_reader_of_commits_is_not_told_to_reset_a_connector(tmp_path, command, earlier, later):
    path, keyed = write(tmp_path / "t.lance", {"id": [1]}).uri, ["--set", "source.key=[id]"]
    write(path, {"id": [2, 2]}).delete("id = 2")
    write(path, {"id": [3]})
    message = omnifeed(command, path, *earlier, *keyed, status=3).messages
    assert "read only later ones" in message and "omnifeed " not in message
    assert omnifeed(command, path, *later, *keyed).stdout


def test_an_outage_that_is_logged_offers_no_command_without_kafka(tmp_path, caplog):
    class Failing(DiscardingSink):
        def load(self):
            raise Unreachable("It fails.", Advice("Run ", RESET, "."))

    target = SinkTarget(open_source(write(tmp_path / "t.lance", {"id": [1]}).uri), Failing())
    Runner(Settings(name="crm"), Metrics("crm"), target, Options(), FOLLOW).poll()
    assert "It fails. Without Kafka" in caplog.text and "omnifeed reset" not in caplog.text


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


def halt_of(connector, settings=None):
    with pytest.raises(Halt) as halt:
        connector.run(settings)
    return halt.value


def test_a_long_key_in_a_view_is_not_met_with_dead_letters(tmp_path):
    graph = GraphWriter(tmp_path / "g.omni", {"P": {}}, {"K": ["P", "P", {}]})
    graph.commit(append={"P": [{"id": "a"}], "K": [{"id": "e", "src": "a", "dst": "a"}]})
    connector = InMemory(graph.path, {"views": {"v": {"path": ["K"]}}, "select.types": ["v"]})
    connector.run()
    graph.commit(append={"K": [{"id": LONG_KEY, "src": "a", "dst": "a"}]})
    for on_bad_row in ("stop", "dead_letter"):
        halt = halt_of(connector, {"on_bad_row": on_bad_row})
        assert "dead_letter" not in str(halt) and halt.command == BRIDGE


def test_a_long_key_on_a_server_is_met_with_a_snapshot(kafka, name):
    script = Script(Person={})
    script.write(Person={"ada": {}})
    with StandIn(script.steps) as server:
        connector = Connector(server.url, kafka.brokers, name)
        connector.once()
        script.write(Person={LONG_KEY: {}})
        message = connector.once(status=3).messages
        assert "dead_letter" not in message and "--bridge" not in message
        script.write(Person={LONG_KEY: None, "bo": {}})
        omnifeed(*whole_command(message), "--yes")
        connector.once()
        connector("verify")


@pytest.mark.parametrize(("column", "is_advised"), [("tenant", False), ("id", True)])
def test_keep_one_is_advised_only_where_partition_by_allows_it(tmp_path, column, is_advised):
    path = write(tmp_path / "t.lance", {"id": [1, 1], "tenant": ["a", "b"]}).uri
    connector = InMemory(path, KEYED | {"kafka.partition_by": {"t": [column]}})
    assert ("keep_one" in str(halt_of(connector))) == is_advised
    with nullcontext() if is_advised else pytest.raises(UsageError, match="keep_one"):
        connector.run({"on_duplicate_key": "keep_one"})


@pytest.mark.parametrize("large", ["id", "text"])
def test_omit_is_advised_only_for_a_correction_that_it_makes_fit(tmp_path, large):
    rows = {"id": ["a", "b"], "text": ["c", "d"]}
    rows[large][0] *= 9000
    table = write(tmp_path / "t.lance", rows)
    connector = InMemory(table.uri, KEYED | {"on_gap": "diff"})
    connector.run()
    shutil.rmtree(table.uri)
    write(table.uri, {"id": ["b"], "text": ["d"]})
    connector.max_bytes = 5000
    halt = halt_of(connector)
    assert halt.reason is Reason.OVERSIZED
    assert ("on_oversized: omit" in str(halt)) == (large == "text")
    with nullcontext() if large == "text" else pytest.raises(Halt, match="Raise that limit"):
        connector.run({"on_oversized": "omit"})


def test_a_cleanup_after_a_reset_to_the_beginning_is_a_gap(tmp_path, kafka, name):
    write(tmp_path / "t.lance", {"id": [1]})
    table = write(tmp_path / "t.lance", {"id": [2]})
    connector = Connector(table.uri, kafka.brokers, name, KEYED | {"on_gap": "stop"})
    connector.once()
    connector("reset", "--to", "beginning", "--yes")
    table.optimize.compact_files()
    table.cleanup_old_versions(timedelta(0), delete_unverified=True)
    assert "A cleanup removed" in connector.once(status=3).messages
    connector.once(settings={"on_gap": "resnapshot"})
    assert [event["after"] for event in Published(connector).events()][-2:] == [{"id": 1}, {"id": 2}]
