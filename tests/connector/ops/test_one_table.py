"""A running connector holds the one table of a folder that has halted, and commands act on that table alone."""

import lance
import pytest

from tests.support.cli import Connector
from tests.support.tables import summary, write
from tests.support.topics import Published


@pytest.fixture
def connector(tmp_path, kafka, name):
    for table in ("bad", "good"):
        write(tmp_path / f"db/{table}.lance", {"id": [1]})
    connector = Connector(tmp_path / "db", kafka.brokers, name, {"source.key": ["id"], "on_halt": "hold"})
    connector.once()
    return connector


@pytest.mark.real_kafka
def test_the_others_go_on_while_status_and_metrics_name_the_table_and_a_bridge_gets_past(connector, tmp_path):
    bad, good = connector.source / "bad.lance", connector.source / "good.lance"
    write(bad, {"id": [2, 3, 4, 5, 6, 9, 9]})
    with connector.start(tmp_path, {"kafka.max_transaction_events": 20}) as running:
        running.wait_until(lambda: running.metric("halted", reason="bad_key"), "the table halted")
        assert running.metric("table_halted", table="bad", reason="bad_key") == 1
        write(good, {"id": [2]})
        running.wait_until(lambda: running.metric("events_total", type="good"), "the other table went on")
        connector("resnapshot", "good")
        (status,) = connector("status", "--json").lines
        assert (list(status["halted_tables"]), status["checkpoint"]) == (["bad"], {"bad": "1", "good": "2"})
        assert "--table bad --to now --bridge" in status["halted_tables"]["bad"]["message"]

        lance.dataset(bad).delete("id > 2")
        connector("reset", "--table", "BAD", "--to", "now", "--bridge", "--yes")
        running.wait_ready()
        running.wait_until(lambda: not running.metric("table_halted"), "the table went on")
    published = Published(connector).check(interleaved=True)
    assert [summary(published.events(f"table.{table}")) for table in ("bad", "good")] == [
        "r1 c2",
        "r1 c2 r1 r2",
    ]


def test_reset_and_resnapshot_of_one_table_leave_the_others_alone(connector):
    for table in ("bad", "good"):
        path = connector.source / f"{table}.lance"
        write(path, {"id": [2]}, mode="overwrite")
        write(path, {"id": [3]}).cleanup_old_versions(retain_versions=1)
    assert "omnifeed resnapshot" in connector.once(status=3).messages
    connector("resnapshot", "bad")
    assert summary(Published(connector).events()) == "r1 r1 d1 r2 r3"
    connector("reset", "--table", "good", "--to", "snapshot", "--yes")
    assert summary(Published(connector).check().events()) == "r1 r1 d1 r2 r3 d1 r2 r3"
    assert "Choose from: bad, good" in connector("reset", "--table", "x", "--to", "now", status=2).messages
    connector.once()


def test_verify_and_a_single_run_name_the_table_in_a_gap_and_do_the_others(connector):
    write(connector.source / "bad.lance", {"id": [2]}, mode="overwrite")
    write(connector.source / "bad.lance", {"id": [3]}).cleanup_old_versions(retain_versions=1)
    write(connector.source / "good.lance", {"id": [2]})
    connector.once(status=3)
    assert list(connector("status", "--json").lines[0]["halted_tables"]) == ["bad"]
    verified = connector("verify", "--json", status=3)
    assert "Cannot compare bad at the checkpoint" in verified.messages
    (report,) = verified.lines
    assert not report["ok"]
    assert [(topic["type"], topic["rows"], topic["skipped"]) for topic in report["topics"]] == [
        ("bad", 0, "its table cannot be read (gap)"),
        ("good", 2, None),
    ]


def test_a_one_row_commit_writes_a_small_checkpoint_whatever_the_other_tables_hold(tmp_path, kafka, name):
    for n in range(12):
        write(tmp_path / f"db/t{n}.lance", {"id": [1]} | {f"column_{c}": [c] for c in range(30)})
    connector = Connector(tmp_path / "db", kafka.brokers, name, {"source.key": ["id"], "kafka.partitions": 1})
    connector.once()
    before = len(Published(connector).topics["checkpoint"])
    lance.dataset(tmp_path / "db/t5.lance").update({"column_1": "7"})
    connector.once()
    written = Published(connector).topics["checkpoint"][before:]
    assert [record.key for record in written] == [b"position:t5", b"checkpoint"]
    assert sum(len(record.key) + len(record.value) for record in written) < 2000
