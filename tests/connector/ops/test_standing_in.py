"""Commands that work while no connector runs."""

import shlex
import shutil

import pytest

from omnifeed.connector.publishing.sequencer import Sequencer
from omnifeed.store.errors import Halt, Reason
from tests.support.cli import Connector, omnifeed
from tests.support.kafka import read_topic
from tests.support.tables import write

KEYED = {"source.key": ["id"]}


@pytest.mark.parametrize(
    "command", [["resnapshot"], ["reset", "--to", "snapshot", "--yes"]], ids=lambda c: c[0]
)
def test_it_writes_no_tombstone_for_a_connector_that_writes_none(tmp_path, kafka, name, command):
    table = write(tmp_path / "t.lance", {"id": [1, 2]})
    connector = Connector(tmp_path / "t.lance", kafka.brokers, name, KEYED)
    connector.once(settings={"kafka.tombstones": False})
    table.delete("id = 1")
    connector("reset", "--to", "now", "--yes")
    connector(*command)
    values = [record.value for record in read_topic(kafka.brokers, f"{name}.table.t")]
    assert sum(b'"op":"d"' in value for value in values if value) == 1
    assert None not in values


def test_verify_passes_over_a_table_that_was_dropped_inside_a_commit(tmp_path, kafka, name, monkeypatch):
    write(tmp_path / "db/kept.lance", {"id": [1]})
    write(tmp_path / "db/t.lance", {"id": [1, 2, 3, 4, 5]})
    connector, publish = Connector(tmp_path / "db", kafka.brokers, name, KEYED), Sequencer.publish

    def publish_a_few(sequencer, *arguments, **options):
        if sequencer.checkpoint.seq >= 4:
            raise Halt(Reason.SCRATCH, "The disk is full.")
        publish(sequencer, *arguments, **options)

    monkeypatch.setattr(Sequencer, "publish", publish_a_few)
    monkeypatch.setattr("omnifeed.connector.ops.verify._QUIET_SECONDS", 0)
    connector.once(settings={"start": "beginning", "kafka.max_transaction_events": 1}, status=3)
    assert connector("status", "--json").lines[0]["unfinished"]
    shutil.rmtree(tmp_path / "db/t.lance")
    (report,) = connector("verify", "--json", status=4).lines
    assert [topic["skipped"] for topic in report["topics"]] == [None, "its table has been dropped"]


def test_an_error_gives_a_command_that_can_be_pasted(tmp_path, kafka, name):
    write(tmp_path / "my db/t.lance", {"id": [1]})
    write(tmp_path / "other.lance", {"id": [2]})
    given = [
        "--brokers",
        kafka.brokers,
        "--name",
        name,
        "--set",
        "source.key=[id]",
        "--set",
        "metrics.listen=null",
    ]
    omnifeed("run", "--once", tmp_path / "other.lance", *given)
    refusal = omnifeed("run", "--once", tmp_path / "my db/t.lance", *given, status=3).messages
    program, *arguments = shlex.split(refusal.rpartition("The whole command: ")[2])
    assert (program, arguments[0]) == ("omnifeed", "reset")
    omnifeed(*arguments, "--yes")
    omnifeed("verify", tmp_path / "my db/t.lance", *given)
