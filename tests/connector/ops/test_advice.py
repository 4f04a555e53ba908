"""Follows the advice in errors, as a user would: each setting that one names, and each whole command."""

import base64
import random
import re
import shlex
import shutil

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.telemetry import hints
from omnifeed.store.errors import Halt
from omnifeed.store.remedies import Command, reset_to_snapshot
from tests.support.cli import Connector, flags, omnifeed
from tests.support.kafka import delete_topics
from tests.support.memory import InMemory
from tests.support.standin import StandIn
from tests.support.standin_graphs import Script
from tests.support.tables import write
from tests.support.topics import Published

KEYED = {"source.key": ["id"]}
LARGE = random.Random(1).randbytes(30_000)


def advised_settings(message):
    """Each change of settings that the message offers, for a table named `t`."""
    found = [{key: value} for key, value in re.findall(r"`(\w+): (\w+)`", message)]
    for names in re.findall(r"leave out (.+?) with select.exclude_properties", message):
        found.append({"select.exclude_properties": [f"t.{name}" for name in names.split(", ")]})
    return found


def whole_command(message):
    program, *arguments = shlex.split(message.rpartition("The whole command: ")[2])
    assert program == "omnifeed", message
    return arguments


def with_blob(blob, **columns):
    rows = pa.table({"id": [1], **columns})
    return rows.append_column(lance.blob_field("image"), lance.blob_array([blob]))


OVERSIZED = {
    "binary": (pa.table({"id": [1], "bytes": [LARGE]}), "on_oversized select.exclude_properties"),
    "blob": (with_blob(LARGE), "blobs on_oversized select.exclude_properties"),
    "small blob": (with_blob(b"x", bytes=[LARGE]), "on_oversized select.exclude_properties"),
    "blob and binary": (with_blob(LARGE, bytes=[LARGE]), "on_oversized select.exclude_properties"),
    "key": (pa.table({"id": [base64.b64encode(LARGE[:9000]).decode()], "n": [1]}), ""),
}


@pytest.mark.parametrize("start", ["snapshot", "beginning"])
@pytest.mark.parametrize(("rows", "offered"), OVERSIZED.values(), ids=OVERSIZED)
def test_each_remedy_for_a_large_record_gets_past_it(tmp_path, rows, offered, start):
    write(tmp_path / "t.lance", rows, data_storage_version="2.2")
    connector = InMemory(tmp_path / "t.lance", KEYED | {"start": start})
    connector.max_bytes = 10_000
    with pytest.raises(Halt, match="Raise that limit") as halt:
        connector.run()
    remedies = advised_settings(str(halt.value))
    assert {key for remedy in remedies for key in remedy} == {*offered.split(), "on_bad_row"}
    for remedy in remedies:
        again = connector.copy()
        again.run(remedy)
        assert again.published.topics["dead-letter" if "on_bad_row" in remedy else "table.t"], remedy


@pytest.mark.parametrize("ids", [[2, 2], [None]], ids=["repeated", "null"])
@pytest.mark.parametrize("when", ["in the first snapshot", "in a commit"])
def test_each_remedy_for_a_bad_key_gets_past_it(tmp_path, kafka, name, ids, when):
    path = write(tmp_path / "t.lance", {"id": [1]}).uri
    connector, in_memory = Connector(path, kafka.brokers, name, KEYED), InMemory(path, KEYED)
    if when == "in a commit":
        connector.once()
        in_memory.run()
    table = write(path, {"id": pa.array(ids, "int64")})
    message = connector.once(status=3).messages
    (remedy,) = advised_settings(message)
    assert in_memory.run(remedy)
    table.delete("id = 2 OR id IS NULL")
    omnifeed(*whole_command(message), "--yes")
    connector.once()
    connector("verify")
    assert [event["after"] for event in Published(connector).events()] == [{"id": 1}]


@pytest.mark.parametrize(
    "given", [["--branch", "trial"], ["--set", "source.branch=trial"]], ids=["flag", "set"]
)
def test_a_deleted_branchs_command_moves_the_same_connector(tmp_path, kafka, name, given):
    table = write(tmp_path / f"{name}.lance", {"id": [1]})
    table.create_branch("trial")
    common = [table.uri, *flags(KEYED | {"kafka.brokers": kafka.brokers, "metrics.listen": None})]
    omnifeed("run", "--once", *common, *given)
    table.branches.delete("trial")
    arguments = whole_command(omnifeed("run", "--once", *common, *given, status=3).messages)
    assert f"{name}-trial was moved" in omnifeed(*arguments, "--yes").stdout
    omnifeed("run", "--once", *common, "--name", f"{name}-trial")
    omnifeed("verify", *common, "--name", f"{name}-trial")


def test_a_gaps_command_takes_a_bare_folder_beside_a_settings_file(tmp_path, kafka, name, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("db/my docs.lance", {"id": [1]})
    (tmp_path / "db.yaml").write_text("source: {key: [id]}\nmetrics: {listen: null}")
    common = ["db", "-c", "db.yaml", "--name", name, "--brokers", kafka.brokers]
    omnifeed("run", "--once", *common)
    shutil.rmtree("db/my docs.lance")
    write("db/my docs.lance", {"id": [2]})
    omnifeed(*whole_command(omnifeed("run", "--once", *common, status=3).messages))
    omnifeed("run", "--once", *common)
    omnifeed("verify", *common)


def test_the_command_for_unequal_partitions_has_the_right_number(recorded, kafka, name):
    connector = Connector(recorded("basics").graph, kafka.brokers, name, {"select.types": ["Person"]})
    connector.once()
    connector.settings |= {"select.types": ["Person", "Knows"], "kafka.partition_by": {"Knows": ["src"]}}
    message = connector.once(settings={"kafka.partitions": 3}, status=3).messages
    delete_topics(kafka.brokers, re.search(r"Delete (\S+),", message)[1])
    omnifeed(*whole_command(message), "--yes")
    connector.once()
    connector("verify")


def test_a_command_that_would_fail_again_is_not_offered(tmp_path):
    path = write(tmp_path / "t.lance", {"id": [1]}).uri
    with StandIn(Script(Person={"age": "I32"}).steps) as server:
        message = omnifeed("check", path, "--against", server.url, settings=KEYED, status=2).messages
    assert "`omnifeed check PATH --against URL`" in message
    assert "The whole command" not in message


def test_a_setting_that_must_change_is_not_given_again():
    hints.remember("db", {}, ["kafka.partition_by={t: [tenant]}"])
    assert hints.complete("Change it.", [reset_to_snapshot(needs_new_settings=True)]) == "Change it."
    assert "The whole command" in hints.complete("Keep it.", [reset_to_snapshot()])


def test_a_command_keeps_a_secrets_variable_and_says_when_it_lacks_a_secret():
    hints.remember("db", {}, ["select.hash_key=${KEY}"])
    assert whole_command(hints.complete("", [Command("verify")]))[-1] == "select.hash_key=${KEY}"
    hints.remember("db", {}, ["select.hash_key=sesame"])
    message = hints.complete("", [Command("verify")])
    assert "put them back" in message and "sesame" not in message
