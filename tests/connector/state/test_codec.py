"""The stored form of a checkpoint depends on the codec alone."""

import dataclasses
import json
import random

import pytest

from omnifeed.connector.state import codec
from omnifeed.connector.state.checkpoint_records import ROOT, CheckpointWriter, assemble
from omnifeed.connector.state.codec import FORMAT_VERSION, decode_checkpoint, encode_checkpoint
from omnifeed.store.errors import Halt
from tests.compat.format_1 import in_format_1
from tests.compat.recordings import recorded_checkpoints
from tests.support.checkpoints import Checkpoints
from tests.support.memory import InMemory
from tests.support.tables import write


def test_every_checkpoint_of_the_release_keeps_every_value_in_the_newest_format():
    stored = recorded_checkpoints()
    assert len(stored) > 100
    for data in stored:
        checkpoint = decode_checkpoint(data)
        *parts, root = records = CheckpointWriter({}).records(checkpoint)
        assert (
            assemble(root[1], dict(parts)) == decode_checkpoint(encode_checkpoint(checkpoint)) == checkpoint
        )
        assert in_format_1(Checkpoints(records).all[-1]) == json.loads(data) | {
            "format_version": FORMAT_VERSION
        }


def test_each_write_holds_only_what_changed_and_the_topic_always_gives_the_whole():
    checkpoints, topic = [decode_checkpoint(data) for data in recorded_checkpoints()], {}
    chance, writer = random.Random(1), CheckpointWriter({})
    for checkpoint in checkpoints:
        if chance.random() < 0.2:  # A restart.
            writer = CheckpointWriter(topic)
        *parts, (key, root) = writer.records(checkpoint)
        assert key == ROOT
        assert all(topic.get(key) != value for key, value in parts)
        assert all(json.loads(value)["format_version"] == FORMAT_VERSION for _, value in parts if value)
        topic = {key: value for key, value in (topic | dict(parts)).items() if value}
        assert assemble(root, topic) == checkpoint
    for key in topic:
        with pytest.raises(Halt, match="is no checkpoint"):
            assemble(root, {other: value for other, value in topic.items() if other != key})


def test_with_2000_wide_tables_every_record_is_small_and_a_commit_writes_under_2_kb(tmp_path):
    write(tmp_path / "t0.lance", {"id": [1]} | {f"column_{n}": [n] for n in range(30)})
    connector, names = InMemory(tmp_path, {"source.key": ["id"]}), [f"t{n}" for n in range(2000)]
    connector.run()
    one = connector.committed
    many = dataclasses.replace(
        one,
        offsets=dict.fromkeys(names, one.offsets["t0"]),
        streams={name: dataclasses.replace(one.streams["t0"], name=name, partition=name) for name in names},
    )
    writer = CheckpointWriter({})
    assert max(len(value) for _, value in writer.records(many)) < 10_000
    write(tmp_path / "t0.lance", {"id": [2]})
    connector.run()
    moved = dataclasses.replace(many, offsets={**many.offsets, "t0": connector.committed.offsets["t0"]})
    assert 0 < sum(len(key) + len(value) for key, value in writer.records(moved)) < 2000


def test_every_field_of_every_class_is_stored():
    for kind, names in codec._NAMES.items():
        assert {field.name for field in dataclasses.fields(kind)} <= set(names.values())


@pytest.mark.parametrize(
    "damage",
    [
        {"lines": []},
        {"streams": {"a": 1}},
        {"source": "x"},
        {"seq": -1},
        {"open": {"id": "t", "line": "none", "commit": None}},
    ],
    ids=str,
)
def test_a_damaged_checkpoint_is_refused(damage):
    stored = json.loads(next(iter(recorded_checkpoints()))) | damage
    with pytest.raises(Halt, match="is no checkpoint"):
        decode_checkpoint(json.dumps(stored).encode())
