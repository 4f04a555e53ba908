"""Comparing by digests finds what parsing every record finds, and parses only the few that it must."""

import json
import random
from collections import Counter
from dataclasses import replace

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.formats.events import Events
from omnifeed.connector.resync import comparer
from omnifeed.connector.resync.record_reader import RecordReader
from omnifeed.connector.sinks.topic_store import OMITTED_HEADER, SEQ_HEADER, StoredRecord
from omnifeed.connector.state.checkpoint import Topic
from omnifeed.feed import Op
from omnifeed.store import Halt
from tests.support.memory import InMemory
from tests.support.parsing_comparer import comparer_class
from tests.support.registry import StandInRegistry

FORMATS = ["debezium", "debezium-schema", "debezium-avro", "upsert", "upsert-avro", "omnigraph"]
LAYOUTS = {
    "keyed": {"source.key": ["id"]},
    "partitioned": {"source.key": ["id"], "kafka.partition_by": {"t": ["group"]}},
    "keyless": {"source.key": "none"},
}
# An upsert topic cannot hold a table without a key.
CASES = [(f, layout) for f in FORMATS for layout in LAYOUTS if layout != "keyless" or "upsert" not in f]
TOPIC = "crm.table.t"
# Texts and names that look like parts of an envelope.
TEXTS = ["a", "é", None, '},"after":{', ',"source":{"seq":1}', "\2\2"]
STRUCT = pa.struct({"n": pa.int64(), "after": pa.struct({"properties": pa.int64()})})
MAX_BYTES = 10_000


class Stored(InMemory):
    """In any format, with headers and three partitions."""

    def __init__(self, source, settings):
        super().__init__(source, settings)
        self.reads = Counter()

    def open_topics(self, names, *, keyless=False):
        return [(Topic(name, None, 3), bool(self.topics.get(name))) for name in names]

    def read_back(self, topic):
        self.reads[topic] += 1
        records = self.topics.get(topic, [])
        yield from (records[at : at + 100] for at in range(0, len(records), 100))

    def write(self, step):
        for record in [encoded for each in step.records for encoded in self.encoder.records(each)]:
            if isinstance(record, Events):
                self.topics.setdefault(record.topic, []).extend(self._stored(record))
            else:
                self._append(record.topic, record.key, record.value)
        super().write(replace(step, records=[]))

    def _append(self, topic, key, value):
        self.topics.setdefault(topic, []).append(StoredRecord(key, value, None))

    def _stored(self, events):
        for row, (key, value) in enumerate(
            zip(events.keys.to_pylist(), events.values.to_pylist(), strict=True)
        ):
            headers = [(SEQ_HEADER, b"%d" % (events.seq + row))]
            if row in events.omitted:
                headers.append((OMITTED_HEADER, json.dumps(events.omitted[row]).encode()))
            partition = 0 if events.partitions is None else int(events.partitions[row])
            yield StoredRecord(key, value, headers if self.encoder.format.seq_in_header else None, partition)
            if events.ops[row] == Op.DELETE and value and not events.keyless:
                yield StoredRecord(key, None, None, partition)

    def comparison(self, checkpoint=None, **options):
        checkpoint = checkpoint or self.committed
        ((id, stream),) = checkpoint.streams.items()
        commit = checkpoint.offsets[stream.partition].commit
        return self.pipeline._context._comparisons().of(id, stream, checkpoint.streams, commit, **options)


@pytest.fixture(scope="module")
def registry():
    with StandInRegistry() as registry:
        yield registry


def connector_for(path, format, layout, registry, **more):
    avro = {"schema_registry.url": registry.url} if "avro" in format else {}
    return Stored(path, {"format": format, "on_schema_change": "announce", **avro, **LAYOUTS[layout], **more})


def rows(ids, rng):
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "group": pa.array([id % 4 for id in ids], pa.int64()),
            "a": pa.array(
                [rng.choice(TEXTS) if id % 40 < 39 else "x" * MAX_BYTES for id in ids], pa.string()
            ),
            "b": pa.array([rng.choice(["p", "q"]) for _ in ids]),
            "x": pa.array([rng.choice([0.0, -0.0, 1e-7, 1e21]) for _ in ids]),
            "after": pa.array([{"n": id % 2, "after": {"properties": 1}} for id in ids], STRUCT),
        }
    )


def change(path, rng, step):
    table, some = lance.dataset(path), f"id % 9 = {rng.randrange(9)}"
    match rng.choice(["update", "update", "update", "delete", "delete", "insert", "add a column"]):
        case "update":
            table.update({"b": f"'{rng.choice('pqr')}'", "group": "1"}, some)
        case "delete":
            table.delete(some)
        case "insert":
            table.insert(rows(range(100 * step, 100 * step + 5), rng))
        case "add a column":
            table.add_columns(pa.field(f"c{step}", pa.int64()))


def respelled(value):
    try:
        return json.dumps(json.loads(value)).encode()
    except ValueError:
        return value


def damaged(record, records, rng):
    if rng.random() < 0.7:
        return [record]
    value = record.value or b"{}"
    at = rng.randrange(len(value))
    near_end = max(len(value) - rng.randrange(1, 130), 0)
    return rng.choice(
        [
            [],
            [record, record],
            [record._replace(value=respelled(value))],
            [record._replace(value=value[:at])],
            [record._replace(value=value + b"}")],
            [record._replace(value=value[:at] + b"0" + value[at + 1 :])],
            [record._replace(value=value[:near_end] + b"\xff" + value[near_end + 1 :])],
            [record._replace(value=rng.choice(records).value)],
            [record._replace(partition=(record.partition + 1) % 3)],
            [record._replace(headers=[(OMITTED_HEADER, rng.choice([b'["a"]', b"["]))])],
            [record, record._replace(value=None, headers=None)],
            [record, StoredRecord(rng.choice([None, b"\xfe", record.key]), rng.choice([b"[1]", b""]), None)],
        ]
    )


def assert_same_as_parsing(connector, checkpoint, method, **options):
    comparison = connector.comparison(checkpoint, **options)
    shared, id, stream, commit = comparison.shared, comparison.id, comparison.stream, comparison.commit
    refusals = connector.encoder.refusals if shared.options.keep_bad_keys else None
    oracle = comparer_class(stream)(
        connector.read_back, "crm", connector.encoder.format, id, stream, refusals=refusals, **options
    )
    table = shared.scanner.scan(shared.rows_of(id, stream, commit, keys_only=method == "extra_keys"))
    expected, found = list(getattr(oracle, method)(table, commit)), list(getattr(comparison, method)())
    assert outline(found, connector) == outline(expected, connector)
    if method == "differences":
        assert comparison.comparer.rows == oracle.rows
        assert comparison.comparer.dead_lettered == oracle.dead_lettered
    return found


def outline(differences, connector):
    """The counts in a wanted record are placeholders, so only its image is compared."""
    format = connector.encoder.format

    def image(value):
        return value and format.image(format.serializer.parse(value, TOPIC))

    return sorted(
        repr((each.key, each.partition, each.held, image(each.wanted), each.bad_row and each.bad_row.id))
        for each in differences
    )


@pytest.mark.parametrize(("format", "layout"), CASES)
def test_random_histories_with_foreign_and_respelled_records(tmp_path, registry, monkeypatch, format, layout):
    rng, path = random.Random(f"{format} {layout}"), tmp_path / "t.lance"
    lance.write_dataset(rows(range(130), rng), path)
    if layout == "keyless":
        lance.dataset(path).insert(lance.dataset(path).head(9))
    large_rows = rng.choice([{"on_bad_row": "dead_letter"}, {"on_oversized": "omit"}])
    connector = connector_for(path, format, layout, registry, **large_rows)
    connector.max_bytes = MAX_BYTES
    connector.run()
    for step in range(2, 6):
        earlier = connector.committed
        change(path, rng, step)
        connector.run()
    later = range(earlier.seq + 1, connector.committed.seq + 1)
    assert assert_same_as_parsing(connector, None, "differences") == []

    records = connector.topics[TOPIC]
    connector.topics[TOPIC] = [each for record in records for each in damaged(record, records, rng)]
    assert assert_same_as_parsing(connector, earlier, "differences", later=later)
    if layout != "keyless":
        assert_same_as_parsing(connector, earlier, "extra_keys")
    monkeypatch.setattr(comparer, "_MEMORY", 16_384)
    assert assert_same_as_parsing(connector, None, "differences", exact=True)


@pytest.mark.parametrize(("format", "layout"), CASES)
def test_the_topic_is_read_once_and_only_what_differs_is_parsed(
    tmp_path, registry, monkeypatch, format, layout
):
    path = tmp_path / "t.lance"
    lance.write_dataset(rows(range(150), random.Random(0)), path)
    connector = connector_for(path, format, layout, registry)
    connector.run()
    if layout != "keyless":
        lance.dataset(path).update({"b": "'r'"}, "id > 100")
        connector.run()
    records = connector.topics[TOPIC]
    lost = records[0].key
    connector.topics[TOPIC] = [record for record in records if record.key != lost]
    connector.topics[TOPIC].append(StoredRecord(b"other", b"1", None))
    parsed, parse = [], RecordReader.parse
    monkeypatch.setattr(RecordReader, "parse", lambda self, value: parsed.append(value) or parse(self, value))
    connector.reads.clear()
    assert {found.key for found in connector.comparison().differences()} == {lost, b"other"}
    assert connector.reads[TOPIC] == 1
    assert parsed == [b"1"]


def test_equal_bytes_settle_nothing_once_two_columns_have_traded_names(tmp_path, registry):
    path = tmp_path / "t.lance"
    lance.write_dataset(pa.table({"id": [1], "a": ["p"], "b": ["q"]}), path)
    connector = connector_for(path, "debezium", "keyed", registry)
    connector.run()
    for old, new in ("ac", "bd", "cb", "da"):
        lance.dataset(path).alter_columns({"path": old, "name": new})
        connector.run()
    (record,) = connector.topics[TOPIC]
    assert list(connector.comparison().differences()) == []
    as_the_row_is = record.value.replace(b'"a":"p","b":"q"', b'"b":"p","a":"q"')
    connector.topics[TOPIC] = [record._replace(value=as_the_row_is)]
    assert [found.op for found in connector.comparison().differences()] == [Op.UPDATE]


@pytest.mark.parametrize("format", ["debezium", "debezium-schema", "debezium-avro"])
def test_no_value_with_a_broken_envelope_passes_for_its_row(tmp_path, registry, format):
    path = tmp_path / "t.lance"
    lance.write_dataset(pa.table({"id": range(300)}), path)
    connector = connector_for(path, format, "keyed", registry)
    connector.run()
    values = [record.value for record in connector.topics[TOPIC][200:240]]
    sound = values[-1]
    for at in range(max(len(sound) - 500, 0), len(sound)):
        values += [sound[:at] + bytes([byte]) + sound[at + 1 :] for byte in b'\0\1"0:\x81']
    finder = connector.encoder.format.image_finder(TOPIC)
    assert (finder.pattern(values[0]).seqs(values[:40]) > 0).all()
    images, seqs = finder.find_all(values)
    image = finder.find(sound)[0]
    for value, found, seq in zip(values, images, seqs, strict=True):
        if found == image:
            assert finder.find(value) == (image, seq)
            assert connector.encoder.format.serializer.parse(value, TOPIC)["source"]["seq"] == seq


def test_a_full_scratch_folder_halts_with_its_remedy(tmp_path, registry, monkeypatch):
    path = tmp_path / "t.lance"
    lance.write_dataset(pa.table({"id": [1]}), path)
    connector = connector_for(path, "debezium", "keyed", registry)
    connector.run()
    monkeypatch.setattr(comparer, "_MEMORY", 1)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(Halt, match=r"scratch folder while comparing.*TMPDIR"):
        list(connector.comparison().differences())
