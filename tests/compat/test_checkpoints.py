"""Every release must go on from the checkpoints in `checkpoints/`. Add to them; never rewrite them.

Each was written by a connector named `crm` that followed the recorded graph `basics` with `SETTINGS`.
"""

import json
from functools import reduce
from operator import xor
from pathlib import Path
from unittest.mock import ANY
from zlib import crc32

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from omnifeed.connector.state.checkpoint_records import CheckpointWriter, assemble
from omnifeed.connector.state.codec import FORMAT_VERSION, decode_shard_progress, encode_shard_progress
from tests.compat.format_2 import with_fields_of
from tests.support.checkpoints import Checkpoints
from tests.support.cli import Connector, omnifeed
from tests.support.kafka import admin
from tests.support.topics import Published

FOLDER = Path(__file__).with_name("checkpoints")
SETTINGS = {
    "select": {"mask": ["Company.name"], "hash": ["WorksAt.role"], "hash_key": "a long key"},
    "views": {"employment": {"path": ["WorksAt"]}},
}


def records_of(stored, name="crm"):
    """A file holds the one record of format 1, or the records of a later format by their keys."""
    stored = json.loads(json.dumps(stored).replace('"crm.', f'"{name}.'))
    if "format_version" in stored:
        return [("checkpoint", json.dumps(stored))]
    root = stored.pop("checkpoint")
    parts = [(key, json.dumps(value)) for key, value in stored.items()]
    checksum = reduce(xor, (crc32(value.encode()) for _, value in parts))
    return [*parts, ("checkpoint", json.dumps(root | {"checksum": checksum}))]


def plant(connector, stored):
    """Makes the topics that the checkpoint names, and stores it."""
    records = records_of(stored, connector.name)
    names = [stream["topic"]["name"] for stream in Checkpoints(records).all[-1]["streams"].values()]
    topic, client = f"{connector.name}.checkpoint", admin(connector.brokers)
    compact = {"cleanup.policy": "compact"}
    for made in client.create_topics([NewTopic(n, 1, 1, config=compact) for n in (*names, topic)]).values():
        made.result()
    producer = Producer({"bootstrap.servers": connector.brokers})
    for key, value in records:
        producer.produce(topic, value, key)
    assert producer.flush(60) == 0


def essence(event):
    source = event["source"]
    where = source["seq"], source["commit_id"], source["table"]
    return where, event["op"], event["before"], event["after"], event["transaction"]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_checkpoint_gives_exactly_the_rest(recorded, kafka, name, path):
    graph, stored = recorded("basics").graph, json.loads(path.read_text())
    start = "snapshot" if "snapshot" in path.stem else "beginning"
    whole = omnifeed("changes", graph, "--start", start, settings=SETTINGS).lines
    seq = Checkpoints(records_of(stored)).all[-1]["seq"]
    assert 0 < seq < len(whole)
    connector = Connector(graph, kafka.brokers, name, SETTINGS)
    plant(connector, stored)
    connector.once()
    published = Published(connector)
    assert list(map(essence, published.events())) == list(map(essence, whole[seq:]))
    first = published.values("transaction")[0]
    assert first["status"] == ("BEGIN" if "finished" in path.stem else "END")
    if first["status"] == "END":
        assert first["event_count"] == sum(event["transaction"]["id"] == first["id"] for event in whole)
    assert published.values("schema") == []


def test_each_kind_is_kept_for_every_format_version():
    kinds = ("finished", "in-commit", "in-snapshot")
    wanted = {f"v{version}-{kind}" for version in range(1, FORMAT_VERSION + 1) for kind in kinds}
    assert wanted <= {path.stem for path in FOLDER.glob("*.json")}


@pytest.mark.parametrize(
    "command", [["run", "--once"], ["reset", "--to", "snapshot", "--yes"]], ids=lambda c: c[0]
)
def test_a_checkpoint_from_a_newer_release_is_refused_and_kept(recorded, kafka, name, command):
    stored = json.loads((FOLDER / "v1-finished.json").read_text()) | {"format_version": FORMAT_VERSION + 1}
    connector = Connector(recorded("basics").graph, kafka.brokers, name, SETTINGS)
    plant(connector, stored)
    assert "a newer release of omnifeed wrote" in connector(*command, status=3).messages
    assert [c["format_version"] for c in Published(connector).values("checkpoint")] == [FORMAT_VERSION + 1]


def merged(stored, added):
    """`added` is laid over objects, and over each object of a list."""
    if isinstance(stored, list) and isinstance(added, dict):
        return [merged(item, added) for item in stored]
    if not isinstance(stored, dict):
        return added
    return stored | {key: merged(stored.get(key), value) for key, value in added.items()}


def made_up(version):
    """A checkpoint's records in which no field has its default value. Each later format's file has what it adds."""
    records = json.loads(FOLDER.with_name("format_2.json").read_text())["checkpoint"]
    for later in range(3, version + 1):
        records = merged(records, json.loads(FOLDER.with_name(f"format_{later}.json").read_text()))
    return {key: value | {"format_version": version} for key, value in records.items()}


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_every_field_is_read_and_written_under_its_stored_name(version):
    stored = made_up(version)
    *parts, (_, root) = ((key.encode(), value.encode()) for key, value in records_of(stored))
    written = CheckpointWriter({}).records(assemble(root, dict(parts)))
    found = {key.decode(): json.loads(value) for key, value in written}
    wanted = {key: value | {"format_version": FORMAT_VERSION} for key, value in stored.items()}
    wanted["checkpoint"]["checksum"] = ANY
    assert found.keys() == wanted.keys()
    if version < FORMAT_VERSION:
        found = with_fields_of(wanted, found)
    assert found == wanted, f"A new field needs a value in format_{FORMAT_VERSION}.json."


def test_every_field_of_a_shards_progress_is_read_and_written_under_its_stored_name():
    stored = json.loads(FOLDER.with_name("format_2.json").read_text())["shard"]
    progress = decode_shard_progress(json.dumps(stored).encode(), "g")
    assert json.loads(encode_shard_progress("g", progress)) == stored | {"format_version": FORMAT_VERSION}
