"""`omnifeed init` prints settings that run, and no value of any row."""

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.settings.load import load_settings
from tests.support.cli import omnifeed
from tests.support.tables import write
from tests.support.topics import Published

SECRET = "ada@example.org"


@pytest.fixture
def db(tmp_path):
    return tmp_path / "db"


def init(source, folder, settings=None):
    """The printed text, its comments as one line, and the settings that it loads as."""
    result = omnifeed("init", source, settings=settings)
    assert SECRET not in result.stdout + result.stderr
    (file := folder / "omnifeed.yaml").write_bytes(result.raw)
    comments = [line.strip()[2:] for line in result.stdout.split("\n") if line.strip().startswith("#")]
    return file, " ".join(comments), load_settings(str(file), variables=False)


def test_the_settings_for_an_untidy_folder_run(db, tmp_path, kafka, name):
    declared = pa.field("k", pa.string(), False, {"lance-schema:unenforced-primary-key": "true"})
    write(db / "docs.lance", {"id": [SECRET], "text": [SECRET * 80_000]})
    write(db / "chunks.lance", {"id": [SECRET, SECRET], "chunk_id": [1, 2]})
    write(db / "declared.lance", pa.table({"k": [SECRET, SECRET]}, pa.schema([declared])))
    write(db / "stable.lance", {"v": [SECRET]}, enable_stable_row_ids=True)
    file, comments, settings = init(db, tmp_path)
    assert settings.source.key == {
        "chunks": ("none",),
        "declared": ("k",),
        "docs": ("id",),
        "stable": ("_rowid",),
    }
    assert (settings.on_gap, settings.on_duplicate_key, settings.on_bad_row) == ("diff", "keep_one", "stop")
    assert "id is repeated in 1 of them" in comments
    assert "[chunk_id] is unique" in comments
    assert "The largest row of docs is about 1,200,0" in comments
    where = {"name": name, "kafka.brokers": kafka.brokers, "metrics.listen": None, "kafka.partitions": 1}
    omnifeed("run", "--once", "-c", file, settings=where)
    connector = type("Connector", (), {"name": name, "brokers": kafka.brokers})
    assert len(Published(connector).check().events()) == 5


def test_a_tidy_table_gets_a_short_file(db, tmp_path):
    write(db / "t.lance", {"id": [1], "vector": [[0.5] * 8]})
    file, _, settings = init(db / "t.lance", tmp_path)
    assert (settings.connector, settings.source.key, settings.kafka.topic_config) == ("t", ("id",), {})
    assert len(file.read_text().splitlines()) <= 15
    assert settings.snapshot.incremental


def test_blobs_count_towards_the_size(db, tmp_path):
    schema = pa.schema([("id", pa.int64()), lance.blob_field("image")])
    rows = pa.table([pa.array([1]), lance.blob_array([b"x" * 900_000])], schema=schema)
    write(db / "t.lance", rows, data_storage_version="2.2")
    *_, settings = init(db, tmp_path)
    assert int(settings.kafka.topic_config["max.message.bytes"]) > 2 * 1_200_000


def test_names_are_read_back_as_they_are(tmp_path):
    db, names = tmp_path / "${db}", ["no", "007", "a: b #c", "${x}", "*", "é\u2028x", "'\"", "-"]
    for at, name in enumerate(names):
        write(tmp_path / str(at), {"id": [1]})
        db.mkdir(exist_ok=True)
        (tmp_path / str(at)).rename(db / f"{name}.lance")
    *_, settings = init(db, tmp_path)
    assert (settings.uri, settings.source.key) == (str(db), dict.fromkeys(names, ("id",)))


def test_rules_are_passed_on_and_a_damaged_table_is_named(db, tmp_path):
    write(db / "t.lance", {"id": [SECRET]})
    write(db / "bad.lance", {"id": [1]})
    (file,) = (db / "bad.lance/data").iterdir()
    file.write_bytes(SECRET.encode() * 30)
    _, comments, settings = init(db, tmp_path, {"select.mask": ["t.id"]})
    assert (settings.select.mask, settings.source.key) == (("t.id",), {"t": ("none",)})
    assert "bad cannot be read (corrupt)" in comments


def test_a_graph_needs_neither_keys_nor_on_gap(recorded, tmp_path):
    basics = recorded("basics")
    *_, settings = init(basics.graph, tmp_path)
    assert (settings.uri, settings.source.key, settings.on_gap) == (str(basics.graph), (), "stop")
