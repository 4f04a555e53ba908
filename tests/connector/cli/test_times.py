"""Commits that are named by a time or a tag, and `since:`."""

import time
from datetime import UTC, datetime, timedelta, timezone
from types import SimpleNamespace

import lance
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.store import Commit, clock, open_source
from omnifeed.store.model import Partition
from omnifeed.store.times import parse_time, spelled
from tests.support.cli import Connector, omnifeed
from tests.support.topics import Published

KEY = {"source.key": ["id"]}
MARCH = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp()) * 10**6


def at(microseconds):
    return clock.using(
        SimpleNamespace(time_ns=lambda: microseconds * 1000, monotonic=time.monotonic, sleep=time.sleep)
    )


def write(path, *ids):
    """A version for each id, each in a millisecond of its own."""
    for id in ids:
        time.sleep(0.002)
        table = lance.write_dataset(
            pa.table({"id": [id]}), path, mode="append" if path.exists() else "create"
        )
    return table


def made(path, version):
    return open_source(path, key="id").find(version).created_at


def ids(*arguments):
    return [event["after"]["id"] for event in omnifeed(*arguments, settings=KEY).lines]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[(text, 0) for text in ("2026-03-01", " 2026-03-01t00:00z", "2026-03-01 01:00:00+01:00", "0s")],
        *[(text, -5400) for text in ("90m", "1.5H", "1h30m", "1 h 30 min", "2026-02-28T22:30")],
        ("1w", -604_800),
        *[
            (text, None)
            for text in ("", "12", "01M", "20260301", "2026-02-30", "-1h", "1y", "0001-01-01T00:00+01")
        ],
    ],
)
def test_times_as_people_write_them(text, seconds):
    with at(MARCH):
        assert parse_time(text) == (None if seconds is None else MARCH + seconds * 10**6)


def test_since_misses_no_commit_of_a_writer_whose_clock_is_off():
    commits = [Commit(str(n), n, time, str(n - 1)) for n, time in enumerate([1, 2, 9, 3, 4, 5, 10])]
    assert Partition.commit_before(SimpleNamespace(commits=lambda: commits), 8) == commits[1]


def test_each_time_that_log_prints_names_its_commit(recorded):
    graph = recorded("branches").graph
    source = open_source(graph, branch="nested")
    for entry in omnifeed("log", graph, "--branch", "nested", "--json").lines:
        assert source.find(entry["time"]).id == entry["commit_id"]
    first, second, *_, head = source.commits()
    early = datetime.fromisoformat(spelled(second.created_at - 1000)).astimezone(
        timezone(timedelta(hours=-5))
    )
    assert source.find(early.isoformat()) == first
    assert source.find("9999-01-01") == head
    assert "no commit as old as 2001" in omnifeed("export", graph, "--at", "2001-01-01", status=2).messages


def test_since_and_after_a_time_on_a_graph(recorded):
    recording = recorded("basics")
    changes = recording.changes()
    middle = (
        open_source(recording.graph).find(changes[len(changes) // 2]["cause"]["graph_commit_id"]).created_at
    )

    def printed(start):
        return omnifeed("changes", recording.graph, "--format", "omnigraph", "--start", start).lines

    later = [change for change in changes if change["cause"]["authored_at"] >= middle]
    with at(middle + 3600 * 10**6):
        assert printed("Since: 1h") == later != changes
    assert printed(f"after:{spelled(middle)}") == [c for c in later if c["cause"]["authored_at"] > middle]
    assert printed("since:2001-01-01") == changes
    assert printed("since:9999-01-01") == []
    assert (
        "such as 2026-03-01T00:00Z"
        in omnifeed("changes", recording.graph, "--start", "since:soon", status=2).messages
    )


def test_log_since_and_actor(recorded):
    graph = recorded("basics").graph
    whole = omnifeed("log", graph, "--json").lines
    assert omnifeed("log", graph, "--json", "--since", whole[2]["time"]).lines == whole[:3]
    actor = next(entry["actor"] for entry in reversed(whole) if entry["actor"])
    own = [entry for entry in whole if entry["actor"] == actor]
    assert omnifeed("log", graph, "--json", "--actor", actor).lines == own != whole
    assert omnifeed("log", graph, "--json", "--actor", actor, "-n", 1).lines == own[:1]
    assert "is not a time" in omnifeed("log", graph, "--since", "soon", status=2).messages


def test_tags(tmp_path):
    table = write(tmp_path / "t.lance", 1, 2, 3)
    dev = lance.write_dataset(pa.table({"id": [4]}), table.create_branch("dev"), mode="append")
    table.tags.create("v1.0", 1)
    table.tags.create("1h", 2)
    table.tags.create("proposed", ("dev", dev.version))
    assert ids("diff", table.uri, "v1.0", "1h") == [2]
    assert ids("diff", table.uri, "v1.0...proposed") == [2, 3, 4]
    assert ids("changes", table.uri, "--start", "after:v1.0") == [2, 3]
    assert len(omnifeed("export", table.uri, "--at", "proposed").lines) == 4
    refused = omnifeed("changes", table.uri, "--start", "after:proposed", settings=KEY, status=2)
    assert "is on the branch dev" in refused.messages


def test_a_tag_of_a_graphs_manifest(recorded):
    graph = recorded("basics").graph
    lance.dataset(graph / "__manifest").tags.create("audited", 3)
    source = open_source(graph)
    assert source.find("audited") == source.commits()[2]


def test_a_time_whose_version_was_cleaned_up_is_not_taken_for_another(tmp_path):
    table = write(path := tmp_path / "t.lance", 1, 2, 3, 4)
    second, last = spelled(made(path, 2)), made(path, 4)
    table.tags.create("kept", 1)
    table.cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)
    for arguments in (["export", path, "--at", second], ["changes", path, "--start", f"since:{second}"]):
        assert "A cleanup has removed" in omnifeed(*arguments, settings=KEY, status=3).messages
    write(path, 5)
    assert ids("changes", path, "--start", f"since:{spelled(last + 1)}") == [5]


def test_since_a_time_before_the_key_was_added_starts_with_a_snapshot(tmp_path):
    table = lance.write_dataset(pa.table({"n": [1]}), path := tmp_path / "t.lance")
    time.sleep(0.002)
    table.add_columns({"id": "n"})
    lance.write_dataset(pa.table({"n": [2], "id": [2]}), path, mode="append")
    events = omnifeed("changes", path, "--start", f"since:{spelled(made(path, 2))}", settings=KEY).lines
    assert [(event["op"], event["after"]["id"]) for event in events] == [("r", 1), ("c", 2)]


def test_a_time_means_something_in_each_table_of_a_folder(tmp_path, kafka, name):
    folder = tmp_path / "db"
    write(folder / "idle.lance", 1)
    write(folder / "old.lance", 2, 3)
    write(folder / "young.lance", 4, 5)
    moment = made(folder / "old.lance", 2)
    since = f"since:{spelled(moment)}"
    assert sorted(ids("changes", folder, "--start", since)) == [3, 4, 5]
    assert [row["data"]["id"] for row in omnifeed("export", folder, "--at", spelled(moment)).lines] == [
        1,
        2,
        3,
    ]
    batches = subscribe(folder, follow=False, settings={"start": since, "source": {"key": ["id"]}})
    assert sum(batch.upserts.num_rows for batch in batches) == 3

    connector = Connector(folder, kafka.brokers, name, KEY | {"start": since})
    connector.once()
    for options in ([], ["--bridge"]):
        known = len(Published(connector).events())
        connector("reset", "--to", since, "--yes", *options)
        connector.once()
        published = Published(connector)
        assert sorted(e["after"]["id"] for e in published.events()[known:] if e["after"]) == [3, 4, 5]
        assert (list(published.replay("table.old")), sorted(published.replay("table.young"))) == ([3], [4, 5])


def test_a_reset_to_a_time_whose_changes_were_cleaned_up_is_refused(recorded, kafka, name):
    connector = Connector(recorded("cleanup").graph, kafka.brokers, name)
    connector.once()
    refused = connector("reset", "--to", "since:2001-01-01", "--yes", status=2)
    assert "A cleanup has removed" in refused.messages


def test_a_time_means_something_in_each_of_many_sources(tmp_path):
    write(tmp_path / "a/t.lance", 1, 2)
    write(tmp_path / "b/t.lance", 3)
    moment = spelled(made(tmp_path / "a/t.lance", 2))
    assert sorted(ids("changes", tmp_path / "*", "--start", f"since:{moment}")) == [2, 3]
    assert len(omnifeed("log", tmp_path / "*", "--since", moment, "--json").lines) == 2
    exported = omnifeed("export", tmp_path / "*", "--at", moment).lines
    assert sorted(row["data"]["id"] for row in exported) == [1, 2]
