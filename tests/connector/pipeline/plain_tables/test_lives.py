"""A plain table over its life: schema changes, cleanups, drops, moves, branches and object storage."""

import os
import shutil
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed.store import open_source
from omnifeed.store.errors import Replaced, Unreachable
from tests.support.cli import Connector, omnifeed
from tests.support.histories import History
from tests.support.tables import OVERLAYS, Polled, changes, merge, summary, write
from tests.support.topics import Published

HEALING = {"on_gap": "resnapshot"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


@pytest.fixture
def connector(path, kafka, name):
    return Connector(path, kafka.brokers, name, {"source.key": ["id"], "kafka.partitions": 1})


def published(connector):
    return summary(Published(connector).check().events())


def clean_up(path):
    lance.dataset(path).cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", "1"))))
def test_after_a_random_history_the_topic_replays_to_the_table(path, connector, seed, monkeypatch):
    monkeypatch.setenv(OVERLAYS, "1")
    history = History(path, f"published {seed}", stable=bool(seed % 2))
    connector.settings |= {"start": "beginning", "kafka.max_transaction_events": 25}
    connector.once()
    history.play()
    connector.once()
    connector("verify")
    replayed = Published(connector).check().replay("table.t")
    for row in changes(path, "--start", "snapshot").lines:
        held = replayed.pop(row["after"]["id"])
        assert dict.fromkeys(row["after"]) | held == row["after"]
    assert not replayed


def test_added_renamed_cast_and_dropped_columns_are_announced(path, connector):
    dataset = write(path, {"id": [1], "a": pa.array([5], pa.int32()), "b": ["x"]})
    connector.once()
    dataset.add_columns({"c": "id + 1"})
    dataset.alter_columns({"path": "b", "name": "label"})
    dataset.alter_columns({"path": "a", "data_type": pa.int64()})
    dataset.drop_columns(["c"])
    said = connector.once(settings={"on_schema_change": "stop"}, status=3).messages
    assert "The schema changes at commit 2: t changed (c added)" in said
    connector.once()
    topics = Published(connector).check()
    parts = ("added", "renamed", "retyped", "dropped")
    assert [{part: s[part] for part in parts if s[part]} for s in topics.values("schema")[1:]] == [
        {"added": ["c"]},
        {"renamed": [{"from": "b", "to": "label"}]},
        {"retyped": ["a"]},
        {"dropped": ["c"]},
    ]
    assert summary(topics.events()) == "r1 u1 r1 r1 r1"
    assert topics.replay("table.t") == {1: {"id": 1, "a": 5, "label": "x"}}


def test_a_masked_column_stays_masked_when_it_is_renamed(path, connector):
    dataset = write(path, {"id": [1], "email": ["a@example.com"], "notes": ["private"]})
    connector.settings |= {"select.mask": ["t.email"], "select.exclude_properties": ["t.notes"]}
    connector.once()
    dataset.alter_columns({"path": "email", "name": "contact"})
    write(path, {"id": [2], "contact": ["b@example.com"], "notes": ["private"]})
    connector.once(settings={"select.mask": ["t.contact"]})
    records = Published(connector).check().data["table.t"]
    assert records[-1].json()["after"].keys() == {"id", "contact"}
    assert not any(b"example.com" in record.value or b"private" in record.value for record in records)


@pytest.mark.parametrize("tagged", [False, True])
def test_a_cleanup_past_the_checkpoint_is_a_gap(path, connector, tagged):
    dataset = write(path, {"id": [1, 2]})
    connector.once()
    if tagged:  # The checkpoint's version stays, and those after it go.
        dataset.tags.create("kept", 1)
    dataset.delete("id = 1")
    write(path, {"id": [3]})
    clean_up(path)
    assert "on_gap: resnapshot" in connector.once(status=3).messages
    connector.once(settings=HEALING)
    write(path, {"id": [4]})
    connector.once()
    assert published(connector) == ("r1 r2 d1 c3 c4" if tagged else "r1 r2 d1 r2 r3 c4")


def test_the_beginning_of_a_cleaned_table_is_a_gap(path):
    write(path, {"id": [1]})
    write(path, {"id": [2]})
    clean_up(path)
    write(path, {"id": [3]})
    assert "cleanup removed" in changes(path, "--start", "beginning", status=3).messages
    assert summary(changes(path, "--start", "beginning", settings=HEALING).lines) == "r1 r2 r3"
    assert summary(changes(path, "--start", "after:2").lines) == "c3"
    log = omnifeed("log", path, "--json", settings={"source.key": ["id"]}).lines
    assert [entry["changes"] and entry["changes"]["t"]["insert"] for entry in log] == [1, None]


def test_a_table_made_again_is_noticed_even_once_its_version_has_passed_ours(path, connector):
    write(path, {"id": [1, 2]})
    connector.once()
    shutil.rmtree(path)
    write(path, {"id": [2]})
    write(path, {"id": [3]})
    assert "dropped and made again" in connector.once(status=3).messages
    connector.once(settings=HEALING)
    assert published(connector) == "r1 r2 d1 r2 r3"


@pytest.mark.parametrize("versions", [0, 1, 2, 3, 12])
def test_a_source_that_is_open_notices_it_too(path, versions, monkeypatch):
    if versions == 2:  # At the same number only the periodic second look can tell.
        monkeypatch.setattr("omnifeed.store.lance.latest_version._LOCAL_RECHECK_SECONDS", 0)
    write(path, {"id": [1]})
    write(path, {"id": [2]})
    source = open_source(path, key=["id"])
    position = source.head()
    assert source.commits(position) == []
    shutil.rmtree(path)
    for id in range(versions):
        write(path, {"id": [id]})
    with pytest.raises(Replaced):
        source.commits(position)


def test_a_dropped_table_is_waited_for_when_gaps_are_allowed(path):
    write(path, {"id": [1]})
    follower = Polled(path, **HEALING)
    assert summary(follower.events()) == "r1"
    shutil.rmtree(path)
    with pytest.raises(Unreachable, match="was dropped"):
        follower.events()


def test_a_folders_table_that_is_slow_to_be_made_again_is_waited_for(path, tmp_path):
    write(path, {"id": [1]})
    follower = Polled(tmp_path, **HEALING)
    assert summary(follower.events()) == "r1"
    shutil.rmtree(path)
    (path / "data").mkdir(parents=True)
    assert follower.events() == follower.events() == []
    assert not follower.poll()
    write(path, {"id": [2]}, "overwrite")
    assert summary(follower.events()) == "c2"


def test_a_moved_table_goes_on_and_another_is_refused(path, connector, tmp_path):
    write(path, {"id": [1]})
    connector.once()
    write(tmp_path / "other.lance", {"id": [7]})
    other = {"source.uri": str(tmp_path / "other.lance")}
    assert "belongs to another table" in connector.once(settings=other, status=3).messages
    connector.source = shutil.move(path, tmp_path / "moved.lance")
    write(connector.source, {"id": [2]})
    connector.once()
    assert summary(Published(connector).events("table.t")) == "r1 c2"


def test_a_branch_is_followed_and_one_made_again_is_noticed(path, connector):
    main = write(path, {"id": [1, 2]})
    branch = main.create_branch("dev")
    connector.settings["source.branch"] = "dev"
    connector.once()
    branch.delete("id = 1")
    write(path, {"id": [3]})
    connector.once()
    main.branches.delete("dev")
    assert "dev" in connector.once(status=3).messages
    lance.dataset(path).create_branch("dev").delete("id = 2")
    assert "made again" in connector.once(status=3).messages
    connector.once(settings=HEALING)
    assert published(connector) == "r1 r2 d1 d2 r1 r3"


def test_the_history_commands(path):
    write(path, {"id": [1, 2], "v": [b"a", b"b"]})
    merge(path, {"id": [1, 3], "v": [b"A", b"c"]})
    lance.dataset(path).create_branch("dev").delete("id = 1")
    lance.dataset(path).delete("id = 3")

    def command(name, *arguments, status=0):
        return omnifeed(name, path, *arguments, settings={"source.key": ["id"]}, status=status)

    assert [
        (entry["commit_id"], *entry["changes"]["t"].values()) for entry in command("log", "--json").lines
    ] == [*(("3", 0, 0, 1), ("2", 1, 1, 0), ("1", 2, 0, 0))]
    assert summary(command("diff", 1, 3).lines) == "u1"
    assert summary(command("diff", 2, 1).lines) == "u1 d3"
    assert summary(command("diff", "main", "dev").lines) == "d1 c3"
    assert "no commit or branch '9'" in command("diff", 1, 9, status=2).messages
    assert command("get", "t", 1, "--at", 1, "--blob", "v").raw == b"a"
    assert summary(command("get", "t", 3, "--history").lines) == "c3 d3"
    assert summary(command("get", "t", 1, "--history", "--branch", "dev").lines) == "c1 d1"
    assert "not a valid value for the key column" in command("get", "t", "one", status=2).messages
    assert [line["data"]["id"] for line in command("export", "--at", 2).lines] == [1, 2, 3]
    assert [(b["branch"], b["head"]) for b in command("branches", "--json").lines] == [
        ("main", "3"),
        ("dev", "3"),
    ]


def test_a_folder_and_a_table_in_object_storage(s3, kafka, name):
    folder, options = s3.uri(f"{name}/db"), {"storage_options": s3.writer.storage_options}

    def create(table, ids):
        rows = pa.table({"id": ids, "body": lance.blob_array([b"x" * 100_000] * len(ids))})
        return lance.write_dataset(rows, f"{folder}/{table}.lance", max_rows_per_file=2, **options)

    dataset = create("docs", [1, 2, 3])
    settings = {
        "source.key": ["id"],
        "source.storage_options": s3.reader.storage_options,
        "blobs": "reference",
    }
    connector = Connector(folder, kafka.brokers, name, settings | HEALING)
    connector.once()
    dataset.delete("id = 2")
    dataset.optimize.compact_files()
    dataset.create_branch("dev").delete("id = 1")
    create("notes", [5])
    connector.once()
    assert summary(changes(dataset.uri, "--branch", "dev", settings=settings).lines) == "c1 c3 d1"
    for key in s3.keys(f"{name}/db/notes.lance"):
        s3.delete(f"{name}/db/notes.lance/{key}")
    create("notes", [6])
    connector.once()
    assert published(connector) == "r1 r2 r3 d2 c5 d5 r6"
    connector("verify")
