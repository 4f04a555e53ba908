"""`check`, `status --wait`, signals and error messages tell the truth about a connector."""

import json
import os
import signal

import pytest

from tests.support.cli import OMNIFEED, Connector, flags, omnifeed
from tests.support.kafka import admin
from tests.support.processes import Server
from tests.support.tables import write

SMALL_TOPICS = {"kafka.topic_config": {"max.message.bytes": 20_000}}
KEYED = {"source.key": ["id"], "kafka.partitions": 1}


def test_check_fails_where_the_next_commit_of_any_table_would_halt(tmp_path, kafka, name):
    for table in "ab":
        write(tmp_path / f"{table}.lance", {"id": [1], "text": ["small"]})
    connector = Connector(tmp_path, kafka.brokers, name, KEYED)
    connector.once(settings=SMALL_TOPICS)  # From here on, only the topics know their limit.
    for id in (2, 3):
        write(tmp_path / "a.lance", {"id": [id], "text": ["small"]})
    assert connector("check", "--json").lines[0]["passed"][-1]["detail"] == "1 events can be published"
    write(tmp_path / "b.lance", {"id": [2], "text": ["x" * 30_000]})
    (result,) = connector("check", "--json", status=3).lines
    assert "The record for b 2 is 30," in result["error"]
    assert "allows 20,000" in result["error"]
    connector("check", settings={"on_oversized": "omit"})


@pytest.mark.real_kafka
def test_check_reads_a_first_snapshot_to_its_end_under_the_brokers_limit(tmp_path, kafka, name):
    write(tmp_path / "t.lance", {"id": [1, 2, 3], "text": ["a", "b", "x" * 2_000_000]})
    connector = Connector(
        tmp_path / "t.lance", kafka.brokers, name, KEYED | {"kafka.max_transaction_events": 1}
    )
    assert "allows 1,048,588" in connector("check", status=3).messages
    connector("check", settings={"kafka.topic_config": {"max.message.bytes": 3_000_000}})
    assert not [topic for topic in admin(kafka.brokers).list_topics(timeout=30).topics if name in topic]


def test_wait_does_not_return_before_a_newly_selected_table_or_a_drop_is_published(tmp_path, kafka, name):
    for table in "abc":
        write(tmp_path / "db" / f"{table}.lance", {"id": [1]})
    connector = Connector(tmp_path / "db", kafka.brokers, name, KEYED | {"select.types": ["a"]})
    wait = ("status", "--wait", "--timeout", 0)
    connector.once()
    connector(*wait)
    connector.settings["select.types"] = ["a", "B"]
    assert "to start on b." in connector(*wait, status=4).messages
    connector.once()
    connector(*wait)
    os.rename(tmp_path / "db" / "a.lance", tmp_path / "elsewhere")
    connector(*wait, status=4)


def test_sighup_is_a_clean_logged_stop(tmp_path):
    write(tmp_path / "t.lance", {"id": [1]})
    command, log = [OMNIFEED, "changes", tmp_path / "t.lance", "--follow", *flags(KEYED)], tmp_path / "log"
    ignored = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under `nohup`.
    try:
        with Server(command, log, None) as running:
            running.wait_until(lambda: '"op"' in log.read_text(), "the first event")
            running.process.send_signal(signal.SIGHUP)
            assert running.process.wait(30) == 0
    finally:
        signal.signal(signal.SIGHUP, ignored)
    assert json.loads(log.read_text().splitlines()[-1])["message"] == "Received SIGHUP. Stopping."


@pytest.mark.parametrize("command", ["changes", "log", "export", "get"])
def test_an_error_hides_a_key_that_a_mask_covers_and_cuts_a_long_one(tmp_path, command):
    path, key = tmp_path / "t.lance", "secret" * 2000
    write(path, {"id": [key, key], "v": [1, 2]})
    arguments = [path, "t", key, "--history"] if command == "get" else [path]
    said = omnifeed(command, *arguments, settings=KEYED, status=3).messages
    assert "with the key 'secretsecret" in said
    assert len(said) < 1000
    said = omnifeed(command, *arguments, settings=KEYED | {"select.mask": ["t.*"]}, status=3).messages
    assert "with the key ****." in said
    assert "secret" not in said
