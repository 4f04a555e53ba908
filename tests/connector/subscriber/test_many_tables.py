"""A state file of many tables: what an `ack` costs, and what a crash in one leaves."""

import random
import shutil
import sys

import pytest

from omnifeed import connector
from omnifeed.connector import subscribe
from omnifeed.connector.sinks import position
from omnifeed.connector.sinks.position import HeldStreams, decode_position, held_streams
from omnifeed.connector.sinks.state_file import StateFile
from omnifeed.store.errors import Halt
from tests.support.subscriber import KEYED, Replica, tables_in
from tests.support.tables import write


def folder_of(path, tables):
    write(path / "t0.lance", {"id": [0]})
    for n in range(1, tables):
        shutil.copytree(path / "t0.lance", path / f"t{n}.lance")
    return path


def first_pass(folder, state):
    with subscribe(folder, state=state, follow=False, settings=KEYED) as batches:
        for batch in batches:
            batch.ack()
            yield batch


def work_of_a_first_pass(folder, monkeypatch):
    """The bytes of checkpoints that are encoded, and the lines of the connector's code that run."""
    work, encode = {"bytes": 0, "lines": 0}, position.encode_checkpoint
    own = connector.__path__[0]

    def counted(checkpoint):
        work["bytes"] += len(data := encode(checkpoint))
        return data

    def count_line(*_):
        work["lines"] += 1
        return count_line

    def trace(frame, *_):
        return count_line if frame.f_code.co_filename.startswith(own) else None

    with monkeypatch.context() as patch:
        patch.setattr(position, "encode_checkpoint", counted)
        former = sys.gettrace()
        sys.settrace(trace)
        try:
            batches = list(first_pass(folder, folder.with_suffix(".state")))
        finally:
            sys.settrace(former)
    assert len(batches) == len(list(folder.iterdir()))
    return work


def test_ten_times_the_tables_take_ten_times_the_work(tmp_path, monkeypatch):
    few, many = (work_of_a_first_pass(folder_of(tmp_path / f"db{n}", n), monkeypatch) for n in (20, 200))
    assert 0 < many["bytes"] < 15 * few["bytes"]
    assert 0 < many["lines"] < 11 * few["lines"]


@pytest.fixture
def amended(tmp_path):
    """A folder, and its state file's text before and after an `ack` that appended to it."""
    folder, state = folder_of(tmp_path / "db", 40), tmp_path / "state"
    with subscribe(folder, state=state, follow=False, settings=KEYED) as batches:
        for batch in batches:
            before = state.read_text()
            batch.ack()
            if (after := state.read_text()) != before and after.startswith(before):
                return folder, before, after
    pytest.fail("Nothing was appended.")


def test_a_crash_inside_a_write_leaves_the_position_before_it(amended, tmp_path):
    folder, before, after = amended
    wanted = decode_position(before, "It")
    assert decode_position(after, "It") != wanted
    for end in (len(before) + 1, len(before) + 12, len(after) - 2):
        assert decode_position(after[:end], "It") == wanted
    assert decode_position(before + "\0" * 50, "It") == wanted
    (tmp_path / "state").write_text(after[:-20])
    assert list(first_pass(folder, tmp_path / "state"))
    assert list(first_pass(folder, tmp_path / "state")) == []


def test_a_changed_amendment_is_refused(amended):
    _, _, after = amended
    with pytest.raises(Halt, match="cut short or changed"):
        decode_position(after[:-30] + after[-29:], "It")


def test_a_state_file_that_is_deleted_is_written_whole_again(tmp_path):
    folder, state = folder_of(tmp_path / "db", 40), tmp_path / "state"
    for batch in first_pass(folder, state):
        assert decode_position(state.read_text(), "It") == decode_position(batch.position, "It")
        state.unlink()


def test_the_file_and_the_held_names_follow_any_history(tmp_path, monkeypatch):
    chance, store, held = random.Random(1), StateFile.store, HeldStreams()
    folder, state = folder_of(tmp_path / "db", 24), tmp_path / "state"
    amendments = []

    def checked(file, stored):
        store(file, stored)
        amendments.append(state.read_text().count("+"))
        assert decode_position(state.read_text(), "It") == stored
        before = dict(held.ids)
        lost = held.move_to(stored.checkpoint)
        assert held.ids == held_streams(stored.checkpoint)
        assert lost == {name: id for name, id in before.items() if held.ids.get(name) != id}

    monkeypatch.setattr(StateFile, "store", checked)
    replica = Replica(folder, KEYED | {"on_gap": "resnapshot"}, state)
    replica.pull()
    for turn in range(1, 5):
        dropped, *written = chance.sample(sorted(folder.iterdir()), 6)
        shutil.rmtree(dropped)
        for table in (*written, folder / f"new{turn}.lance"):
            write(table, {"id": [turn]})
        replica.pull(chance.randrange(2, 7), ack=lambda: chance.random() < 0.7)
    replica.pull()
    assert replica.rows == tables_in(folder)
    assert max(amendments) > 0
