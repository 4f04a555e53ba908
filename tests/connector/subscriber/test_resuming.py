"""Positions and state files, for `subscribe` and for `omnifeed changes --state`."""

import os
import random
import shutil
import subprocess
import time
from datetime import timedelta
from itertools import groupby, islice

import lance
import pyarrow as pa
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.turns import fair_turns as turns
from omnifeed.store import Gap, Halt, UsageError
from tests.support.cli import OMNIFEED, flags
from tests.support.graphs import lines
from tests.support.histories import History
from tests.support.subscriber import KEYED, SMALL_BATCHES, Replica, outline, tables_in
from tests.support.tables import OVERLAYS, brute_force, changes, exact, merge, state, summary, write

ROWS_ONLY = (
    "append",
    "append_two_fragments",
    "delete",
    "update",
    "update_key",
    "upsert",
    "sync",
    "overwrite",
    "compact",
)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_consumer_that_is_killed_at_random_gets_each_change_once(tmp_path, seed):
    rng, histories = random.Random(seed), [History(tmp_path / f"{name}.lance", seed) for name in "ab"]
    replica = Replica(tmp_path, KEYED | SMALL_BATCHES)
    replica.pull(1)
    for _ in range(12):
        history = rng.choice(histories)
        history.OPERATIONS = ROWS_ONLY
        history.play(rng.randint(1, 2))
        replica.pull(rng.randint(0, 4))
    replica.pull()

    assert replica.rows == tables_in(tmp_path)
    for history in histories:
        versions = [state(history.path, n + 1, ["id"]) for n in range(history.dataset.version)]
        expected = [(1, "snapshot", key, "None", exact(row)) for key, row in sorted(versions[0].rows.items())]
        for number, pair in enumerate(zip(versions, versions[1:], strict=False), 2):  # noqa: RUF007
            expected += [(number, *change) for change in brute_force(*pair)]
        batches = [batch for batch in replica.batches if batch.type == history.path.stem]
        assert expected == [
            (batch.commit.version, row["op"], (row["key"]["id"],), exact(row["before"]), exact(row["after"]))
            for batch in batches
            for row in batch.to_table().to_pylist()
        ]
        commits = [batch.commit for batch in batches]
        assert [b.ends_commit for b in batches] == [
            c not in commits[at + 1 :] for at, c in enumerate(commits)
        ]


@pytest.mark.parametrize("resume", ["position", "state"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_consumer_ends_equal_through_kills_schema_changes_cleanups_and_drops(
    tmp_path, monkeypatch, seed, resume
):
    monkeypatch.setenv(OVERLAYS, "1")
    rng, db = random.Random(seed), tmp_path / "db"
    histories = {"a": History(db / "a.lance", seed)}
    settings = KEYED | {"on_gap": "resnapshot", "kafka": {"max_transaction_events": 5}}
    replica = Replica(db, settings, tmp_path / "state" if resume == "state" else None)
    for _ in range(16):
        name, luck = rng.choice("abc"), rng.random()
        if name not in histories:
            histories[name] = History(db / f"{name}.lance", rng.random())
        elif luck < 0.15 and len(histories) > 1:
            shutil.rmtree(histories.pop(name).path)
        else:
            histories[name].play(2)
            if luck > 0.8:
                histories[name].dataset.cleanup_old_versions(timedelta(0))
        select = {"select": {"exclude_types": ["b"]}} if "b" in histories and rng.random() < 0.15 else {}
        replica.pull(rng.randint(0, 8), select, ack=lambda: rng.random() < 0.5)
    replica.pull()
    assert replica.rows == tables_in(db)


def test_tables_that_take_turns_resume_inside_several_snapshots_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0.001)
    for name in "abc":
        write(tmp_path / f"{name}.lance", {"id": range(20)})
    rng, replica = random.Random(0), Replica(tmp_path)
    while sum(batch.ends_commit for batch in replica.batches) < 3:
        with subscribe(tmp_path, position=replica.position, settings=KEYED | SMALL_BATCHES) as batches:
            for batch in islice(batches, rng.randint(1, 6)):
                time.sleep(0.002)
                replica.apply(batch)
                if sum(batch.ends_commit for batch in replica.batches) == 3:
                    break
    assert len(list(groupby(batch.type for batch in replica.batches))) > 3
    for name in "abc":
        own = [batch for batch in replica.batches if batch.type == name]
        assert [id for batch in own for id in batch.upserts["id"].to_pylist()] == list(range(20))
        assert [batch for batch in own if batch.ends_commit] == own[-1:]


def test_a_snapshot_in_storage_order_resumes_after_every_batch(tmp_path):
    ids = [5, 1, 7, 3, 2, 9, 4]
    write(tmp_path / "t.lance", {"id": ids}, max_rows_per_file=3)
    replica = Replica(tmp_path, KEYED | SMALL_BATCHES | {"snapshot": {"order": "storage"}})
    while replica.pull(1):
        pass
    assert [id for batch in replica.batches for id in batch.upserts["id"].to_pylist()] == ids
    assert [batch for batch in replica.batches if batch.ends_commit] == replica.batches[-1:]
    assert len(replica.batches) > 3 and not any(batch.truncate for batch in replica.batches)


def test_only_what_was_not_acknowledged_comes_again(docs, tmp_path):
    options = {"state": tmp_path / "state", "follow": False, "settings": KEYED | SMALL_BATCHES}
    write(docs, {"id": [4, 5], "text": ["d", "e"]})
    with subscribe(docs, **options) as batches:
        first, second, _ = batches
        second.ack()
        first.ack()  # This does not move the position back.
    assert outline(subscribe(docs, **options)) == ["docs +5 end"]
    assert (tmp_path / "state").read_text().strip() == second.position


def test_a_table_whose_rows_were_never_acknowledged_is_truncated_if_it_is_gone(db, tmp_path):
    replica = Replica(db, KEYED, tmp_path / "state")
    replica.pull()
    write(db / "brief.lance", {"id": [1]})
    replica.pull(ack=lambda: False)
    shutil.rmtree(db / "brief.lance")
    assert outline(replica.pull()) == ["brief truncate end"]
    assert replica.pull() == []


@pytest.mark.parametrize("most", [1, None])
@pytest.mark.parametrize(
    "select",
    [
        {"exclude_types": ["docs", "more"]},
        {"where": {"*": "id > 1"}},
        {"mask": ["*.text"]},
        {"properties": ["*.id"]},
    ],
)
def test_a_truncation_that_was_not_acknowledged_comes_again_under_the_old_settings(
    db, tmp_path, select, most
):
    for name in ("more", "other"):
        write(db / f"{name}.lance", {"id": [1, 2, 3], "text": ["a", "b", "c"]})
    replica = Replica(db, KEYED | SMALL_BATCHES, tmp_path / "state")
    replica.pull()
    assert replica.pull(most, {"select": select}, ack=lambda: False)[0].truncate
    replica.pull()
    assert replica.rows == tables_in(db) and replica.pull() == []


def test_a_truncation_comes_again_with_one_snapshot_if_the_consumer_fails_on_it(docs, tmp_path):
    replica = Replica(docs, KEYED | SMALL_BATCHES, tmp_path / "state")
    replica.pull()
    lance.dataset(docs).drop_columns(["text"])
    with pytest.raises(KeyError), subscribe(docs, state=replica.state, settings=replica.settings) as batches:
        next(batches).upserts["text"]
    again = replica.pull()
    assert outline(again) == ["docs truncate +1 +2", "docs +3 end"]
    assert {batch.commit.id for batch in again} == {"2"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_consumer_ends_equal_whatever_it_selected_in_between(tmp_path, seed):
    rng, db = random.Random(seed), tmp_path / "db"
    for name in "ab":
        write(db / f"{name}.lance", {"id": range(5), "text": ["x"] * 5})
    selections = [{}, {"exclude_types": ["b"]}, {"where": {"*": "id % 2 = 0"}}, {"mask": ["a.text"]}]
    replica = Replica(db, KEYED | SMALL_BATCHES, tmp_path / "state")
    for life in range(16):
        if rng.random() < 0.5:
            merge(db / f"{rng.choice('ab')}.lance", {"id": rng.sample(range(8), 5), "text": [str(life)] * 5})
        replica.pull(rng.randint(1, 8), {"select": rng.choice(selections)}, ack=lambda: rng.random() < 0.4)
    replica.pull()
    assert replica.rows == tables_in(db)


def test_the_start_is_fixed_by_the_first_call(docs, tmp_path):
    options = {"follow": False, "settings": KEYED | {"start": "now"}}
    with subscribe(docs, state=tmp_path / "state", **options) as batches:
        position = batches.position
    write(docs, {"id": [4], "text": ["d"]})
    for resume in ({"state": tmp_path / "state"}, {"position": position}):
        assert outline(subscribe(docs, **resume, **options)) == ["docs +4 end"]


def test_commits_without_changes_move_the_position_past_a_later_cleanup(docs, tmp_path):
    replica = Replica(docs, KEYED, tmp_path / "state")
    replica.pull()
    for _ in range(2):
        write(docs, lance.dataset(docs).to_table(), mode="overwrite")
    with subscribe(docs, state=replica.state, follow=False, settings=KEYED) as batches:
        assert list(batches) == []
    lance.dataset(docs).cleanup_old_versions(timedelta(0))
    assert (
        replica.pull() == list(subscribe(docs, position=batches.position, follow=False, settings=KEYED)) == []
    )


def test_a_state_file_is_locked_and_a_late_ack_cannot_undo_anothers_work(docs, tmp_path):
    options = {"state": tmp_path / "state", "follow": False, "settings": KEYED | SMALL_BATCHES}
    (tmp_path / "link").symlink_to(tmp_path / "state")
    with subscribe(docs, **options) as batches:
        late = next(batches)
        with pytest.raises(UsageError, match="in use by another subscriber"):
            subscribe(docs, **options | {"state": tmp_path / "link"})
        assert "in use" in changes(docs, "--state", tmp_path / "state", status=2).messages
    list(subscribe(docs, **options))[-1].ack()
    with pytest.raises(UsageError, match="has been changed"):
        late.ack()
    assert list(subscribe(docs, **options)) == []


def test_an_ack_is_synced_before_it_replaces_the_file_and_a_failed_one_leaves_the_last(
    docs, tmp_path, monkeypatch
):
    file, synced = tmp_path / "state", []

    def full(_):
        raise OSError(28, "No space left on device")

    with subscribe(docs, state=file, settings=KEYED) as batches:
        batch, before = next(batches), file.read_text()
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(Halt, match="No space left"):
            batch.ack()
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, file.read_text())))
        batch.ack()
    assert synced == [(file.stat().st_ino, before), (tmp_path.stat().st_ino, batch.position + "\n")]


def test_an_ack_needs_a_state_file(docs):
    with subscribe(docs, settings=KEYED) as batches, pytest.raises(UsageError, match="Pass `state=FILE`"):
        next(batches).ack()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "it is empty"),
        (lambda text: text[:-9], "cut short or changed"),
        (lambda text: text[:40] + text[40:].swapcase(), "cut short or changed"),
        (lambda text: '{"version": 3}', "not one that omnifeed wrote"),
        (lambda text: text.replace("omnifeed:1:", "omnifeed:2:"), "newer release"),
    ],
)
def test_a_damaged_position_is_refused_and_its_file_left_as_it_is(docs, tmp_path, damage, message):
    text, file = damage(Replica(docs, KEYED).pull()[0].position), tmp_path / "state"
    file.write_text(text)
    for resume in ({"position": text}, {"state": file}):
        with pytest.raises(Halt, match=message):
            subscribe(docs, settings=KEYED, **resume)
    assert message in changes(docs, "--state", file, status=3).messages
    assert file.read_text() == text


@pytest.mark.parametrize("other", ["db/other.lance", "elsewhere/docs.lance", "db"])
def test_another_sources_state_is_refused_and_left_as_it_is(docs, tmp_path, other):
    file = tmp_path / "state"
    Replica(docs, KEYED, file).pull()
    if other != "db":
        write(tmp_path / other, {"id": [9]})
    stored = file.read_bytes()
    with pytest.raises(Halt):
        Replica(tmp_path / other, KEYED, file).pull()
    changes(tmp_path / other, "--state", file, status=3)
    assert file.read_bytes() == stored


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_position_that_an_editor_saved_still_opens(docs, tmp_path, encoding):
    position = Replica(docs, KEYED).pull()[0].position
    saved = f"\ufeff{position[:80]}\r\n{position[80:]}\r\n"
    (tmp_path / "state").write_bytes(saved.encode(encoding))
    for resume in ({"position": saved}, {"state": tmp_path / "state"}):
        assert list(subscribe(docs, follow=False, settings=KEYED, **resume)) == []
    assert len(position) < 1200


def test_messages_send_nobody_to_kafka(db, docs, tmp_path, caplog):
    replica, file = Replica(db, KEYED), tmp_path / "state"
    replica.pull()
    replica.pull(settings={"select": {"mask": ["docs.text"]}})
    assert "Kafka" not in caplog.text
    changes(db, "--state", file)
    for id in (1, 2):
        lance.dataset(docs).delete(f"id = {id}")
    lance.dataset(docs).cleanup_old_versions(timedelta(0))
    with pytest.raises(Gap) as gap:
        replica.pull()
    for message in (str(gap.value), changes(db, "--state", file, status=3).messages):
        assert "on_gap: resnapshot" in message and "omnifeed " not in message and "topic" not in message


def test_changes_offers_no_command_that_would_reset_a_connector(docs, tmp_path):
    changes(docs, "--state", tmp_path / "state")
    write(docs, {"id": pa.array([None], pa.int64()), "text": ["d"]})
    message = changes(docs, "--state", tmp_path / "state", status=3).messages
    assert "Without Kafka" in message and "The whole command" not in message


def test_changes_says_that_the_topics_in_its_state_keep_their_names(docs, tmp_path):
    changes(docs, "--state", tmp_path / "state", settings={"kafka.topic": "old.{type}"})
    lance.dataset(docs).delete("id = 2")
    result = changes(docs, "--state", tmp_path / "state", "--keys", settings={"kafka.topic": "new.{type}"})
    assert {line["topic"] for line in result.lines} == {"old.docs"}
    assert "keep their names, old.{type}" in result.messages


def test_changes_resumes_a_folder_with_seq_still_rising(db, docs, tmp_path):
    def printed(**settings):
        return changes(db, "--state", tmp_path / "state", settings=settings)

    events = printed().lines
    assert printed().lines == []
    lance.dataset(docs).delete("id = 2")
    write(db / "more.lance", {"id": [7]})
    events += printed().lines
    assert summary(events) == "c1 c2 c3 d2 c7"
    assert [event["source"]["seq"] for event in events] == [1, 2, 3, 4, 5]

    lance.dataset(docs).delete("id = 1")
    write(docs, {"id": [4], "text": ["d"]}).cleanup_old_versions(timedelta(0))
    result = printed(on_gap="resnapshot")
    assert summary(result.lines) == "r3 r4" and "Drop what was printed of it before seq 6" in result.messages


def test_changes_resumes_a_table_without_a_key(docs, tmp_path):
    assert len(changes(docs, "--state", tmp_path / "state", key=()).lines) == 3
    lance.dataset(docs).delete("id = 2")
    (record,) = changes(docs, "--state", tmp_path / "state", "--keys", key=()).lines
    assert (record["value"]["before"], record["value"]["source"]["seq"]) == ({"id": 2, "text": "b"}, 4)


@pytest.mark.slow
def test_changes_loses_no_line_when_it_is_killed_inside_a_commit(tmp_path):
    path, file = tmp_path / "t.lance", tmp_path / "state"
    write(path, {"id": range(3000)})
    settings = {"source.key": ["id"], "kafka.max_transaction_events": 200}
    command = [OMNIFEED, "changes", path, "--state", file, *flags(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        printed = child.stdout.readline()
        time.sleep(0.3)  # The pipe is full, and by the next batch the position is due to be stored.
        printed += child.stdout.read(400_000)
        child.kill()
        printed += child.stdout.read()
    before = lines(printed.decode().rpartition("\n")[0])
    after = changes(path, "--state", file, settings=settings).lines
    assert 0 < after[0]["after"]["id"] <= len(before) < 3000
    assert {(e["source"]["seq"], e["after"]["id"]) for e in before + after} == {
        (n + 1, n) for n in range(3000)
    }
