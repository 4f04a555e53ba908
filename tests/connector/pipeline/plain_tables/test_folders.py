"""LanceDB folders, written by the real `lancedb`."""

import re
import subprocess
import sys

import lancedb
import pytest
from lancedb.index import BTree

from tests.support.cli import OMNIFEED, Connector, Samples, omnifeed
from tests.support.graphs import CHECKOUT, lines
from tests.support.tables import changes, summary
from tests.support.topics import Published

HEALING = {"on_gap": "resnapshot"}


@pytest.fixture
def db(tmp_path):
    return lancedb.connect(tmp_path / "db")


@pytest.fixture
def connector(db, kafka, name):
    return Connector(db.uri, kafka.brokers, name, {"source.key": ["id"], "kafka.partitions": 1})


def docs(*ids, text="a"):
    return [{"id": id, "text": text, "vector": [float(id), 0.5]} for id in ids]


def upsert(table, rows):
    table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(rows)


def topics(connector):
    published = Published(connector).check()
    return {topic.removeprefix("table."): summary(published.events(topic)) for topic in published.data}


@pytest.mark.slow
def test_the_quick_start_prints_what_the_manual_says(tmp_path):
    section = (CHECKOUT / "docs/lance.md").read_text().split("\n## Quick start\n")[1].split("\n## ")[0]
    (_, program), (_, command), (_, printed), *_ = re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    shell = {"cwd": tmp_path, "env": {"PATH": str(OMNIFEED.parent)}, "capture_output": True, "text": True}
    events = lines(subprocess.run(["/bin/sh", "-c", command], check=True, **shell).stdout)
    assert [{part: event[part] for part in ("before", "after", "op")} for event in events] == lines(printed)


@pytest.mark.real_kafka
def test_lancedb_writes_while_the_connector_runs(db, connector, tmp_path):
    table = db.create_table("docs", docs(1, 2, 3))
    with connector.start(tmp_path, HEALING) as running:

        def published(count):
            running.wait_until(lambda: running.metric("events_total") >= count, f"{count} events")

        running.wait_until(
            lambda: "omnifeed_events_total{" in (running.get("/metrics") or "  ")[1], "a start"
        )
        published(3)
        table.create_index("id", config=BTree())
        table.add(docs(4))
        table.update("id = 1", {"text": "b"})
        upsert(table, docs(2, 5, text="c") + docs(3))
        table.delete("id = 4")
        table.optimize()
        notes = db.create_table("notes", docs(7))
        notes.add(docs(8))
        table.add(docs(6))
        published(11)
        assert running.metric("intervals_total", path="pruned", reason="compaction") >= 1
        assert running.metric("intervals_total") == running.metric("intervals_total", path="pruned")
        db.drop_table("notes")
        published(13)
        db.create_table("notes", docs(9))
        published(14)
    assert topics(connector) == {"docs": "r1 r2 r3 c4 u1 u2 c5 d4 c6", "notes": "c7 c8 d7 d8 c9"}
    assert list(Published(connector).replay("table.docs").values()) == sorted(
        table.to_arrow().to_pylist(), key=lambda row: row["id"]
    )


def test_optimize_on_an_indexed_table_reads_no_data(db, tmp_path):
    table = db.create_table("docs", docs(*range(300)))
    table.create_index("id", config=BTree())
    table.create_index("vector", config=lancedb.index.IvfFlat(num_partitions=1))
    table.add(docs(300))
    table.add(docs(301))
    table.delete("id < 100")
    before, files = table.version, table.stats()["fragment_stats"]["num_fragments"]
    table.optimize()
    assert table.stats()["fragment_stats"]["num_fragments"] < files
    result = changes(f"{db.uri}/docs.lance", "--start", f"after:{before}", "--stats", tmp_path / "stats")
    stats = Samples((tmp_path / "stats").read_text())
    assert (result.lines, stats("data_reads_total")) == ([], 0)
    assert stats("intervals_total", path="pruned", reason="compaction") >= 1


def test_a_key_declared_after_the_first_rows_serves_them_too(db):
    table = db.create_table("docs", docs(1))
    table.add(docs(2))
    table.alter_columns({"path": "id", "nullable": False})
    table.set_unenforced_primary_key("id")
    table.delete("id = 1")
    assert summary(changes(db.uri, key=[]).lines) == "c1 c2 d1"


def test_each_table_has_its_own_key_and_position(db, connector):
    first, second = db.create_table("docs", docs(1)), db.create_table("my.tags", [{"id": 1, "tag": "x"}])
    connector.settings["source.key"] = {"docs": ["id"], "my.tags": "tag"}
    connector.once()
    first.add(docs(2))
    first.add(docs(3))
    second.add([{"id": 1, "tag": "y"}])
    (status,) = connector("status", "--json").lines
    assert (status["checkpoint"], status["commits_behind"]) == ({"docs": "1", "my.tags": "1"}, 3)
    connector.once()
    published = Published(connector).check()
    assert list(published.replay("table.my.tags")) == ["x", "y"]
    assert connector("verify", "--json").lines[0]["commit_id"] == {"docs": "3", "my.tags": "2"}


def test_tables_are_chosen_as_they_appear_and_others_are_never_opened(db, connector):
    db.create_table("docs", docs(1))
    db.create_table("keyless", [{"text": "a"}])
    connector.settings |= {"select.types": ["docs*", "late?"], "select.mask": ["*.text"]}
    connector.once()
    db.create_table("docs2", docs(2)).delete("id = 2")
    db.create_table("later", docs(3))
    db.create_table("scratch", docs(4))
    db.drop_table("keyless")
    connector.once()
    assert topics(connector) == {"docs": "r1", "docs2": "c2 d2", "later": "c3"}
    assert all((e["after"] or e["before"])["text"] != "a" for e in Published(connector).events())


def test_a_table_that_is_selected_again_catches_up(db, connector):
    table = db.create_table("docs", docs(1, 2))
    db.create_table("notes", docs(5))
    connector.once()
    table.delete("id = 1")
    connector.once(settings={"select.exclude_types": ["docs"]})
    table.add(docs(3))
    connector.once()
    assert topics(connector) == {"docs": "r1 r2 d1 r2 r3", "notes": "r5"}


@pytest.mark.parametrize("way_on", [HEALING, {"select.exclude_types": ["docs"]}])
def test_a_dropped_table_stops_the_connector_until_it_is_told_what_to_do(db, connector, way_on):
    db.create_table("docs", docs(1))
    notes = db.create_table("notes", docs(5))
    connector.once()
    db.drop_table("docs")
    notes.add(docs(6))
    assert "The table docs was dropped" in connector.once(status=3).messages
    connector.once(settings=way_on)
    assert topics(connector) == {"docs": "r1 d1" if way_on is HEALING else "r1", "notes": "r5 c6"}
    db.create_table("docs", docs(2))
    connector("status", "--wait", "--timeout", 0, status=4 if way_on is HEALING else 0)
    connector.once()
    assert Published(connector).check().replay("table.docs").keys() == {2}


def test_a_table_made_again_between_two_runs(db, connector):
    db.create_table("docs", docs(1, 2))
    connector.once()
    db.drop_table("docs")
    db.create_table("docs", docs(2)).add(docs(3))
    assert "dropped and made again" in connector.once(status=3).messages
    connector.once(settings=HEALING)
    assert topics(connector) == {"docs": "r1 r2 d1 r2 r3"}


def test_a_reset_gets_a_folder_past_a_bad_key_and_a_dropped_table(db, connector):
    table = db.create_table("docs", docs(1))
    db.create_table("notes", docs(5))
    connector.once()
    table.add(docs(2, 2, 3))
    table.delete("id = 2")
    assert "--table docs --to now --bridge" in connector.once(status=3).messages
    db.drop_table("notes")
    connector("reset", "--to", "snapshot", "--yes")
    connector.once()
    assert topics(connector) == {"docs": "r1 r1 r3", "notes": "r5 d5"}


def test_a_namespace_is_followed_and_an_unfinished_table_passed_over(db, tmp_path):
    db.create_table("docs", docs(1))
    db.create_namespace(["team"])
    db.create_table("inner", docs(2), namespace_path=["team"])
    (tmp_path / "db/coming.lance/data").mkdir(parents=True)
    assert summary(changes(db.uri).lines) == "c1 c2"
    (inner,) = (tmp_path / "db").glob("*inner")
    assert summary(changes(inner).lines) == "c2"


def test_the_history_commands_on_a_folder(db):
    db.create_table("docs", docs(1)).update("id = 1", {"text": "b"})
    db.create_table("notes", docs(5))

    def command(name, *arguments, status=0):
        return omnifeed(name, db.uri, *arguments, settings={"source.key": ["id"]}, status=status)

    log = [(entry["table"], entry["commit_id"]) for entry in command("log", "--json").lines]
    assert log == [("notes", "1"), ("docs", "2"), ("docs", "1")]
    assert command("get", "docs", 1, "--at", 1).lines == docs(1)
    assert summary(command("get", "docs", 1, "--history").lines) == "c1 u1"
    assert [(line["type"], line["data"]["id"]) for line in command("export").lines] == [
        ("docs", 1),
        ("notes", 5),
    ]
    assert [branch["head"] for branch in command("branches", "--json").lines] == ["2", "1"]
    for arguments in (("diff", 1, 2), ("export", "--at", 1)):
        assert f"{db.uri}/docs.lance" in command(*arguments, status=2).messages
    assert "`after:` needs a single table" in command("changes", "--start", "after:1", status=2).messages
