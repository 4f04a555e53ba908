"""A compaction is trusted to change no row, unless its writer is known to damage blobs."""

import struct
import tarfile

import lance
import pytest

from omnifeed.feed.diff.plan import Why, plan
from omnifeed.store import open_source
from omnifeed.store.lance import protos, stand_in
from tests.support.graphs import CHECKOUT
from tests.support.tables import changes, write
from tests.tables.make_blob_compactions import rows


def tables(path, *versions):
    source = open_source(path, key=["id"])
    return [source.snapshot(version).pin("t").open() for version in versions]


def pretend_written_by(path, writer):
    newest = min((path / "_versions").glob("*.manifest"))
    data = newest.read_bytes()
    (start,) = struct.unpack("<q", data[-16:-8])
    manifest = protos.Manifest.FromString(data[start + 4 : -16])
    manifest.ClearField("writer")
    for name, value in zip(("library", "version", "prerelease"), writer, strict=False):
        setattr(manifest.writer, name, value)
    edited = manifest.SerializeToString()
    newest.write_bytes(data[:start] + struct.pack("<I", len(edited)) + edited + data[-16:])


@pytest.mark.parametrize("name", ["3.0.0-2.0", "9.0.1-2.0", "9.0.1-2.1", "9.0.1-2.2"])
def test_a_blob_that_a_compaction_damaged_is_an_update(tmp_path, name):
    with tarfile.open(CHECKOUT / "tests/tables/blob-compactions.tar.xz") as archive:
        archive.extractall(tmp_path)
    path = tmp_path / "blob-compactions" / name / "t.lance"
    head = lance.dataset(path)
    before, after = (
        {row["id"]: row["b"] for row in version.to_table(blob_handling="all_binary").to_pylist()}
        for version in (head.checkout_version(3), head)
    )
    damaged = sorted(id for id in before if before[id] != after[id])
    events = changes(path, "--start", "after:3").lines
    in_full = changes(path, "--start", "after:3", settings={"strategy": "full"}).lines
    assert damaged
    assert [(event["op"], event["after"]["id"]) for event in events] == [("u", id) for id in damaged]
    assert [event["after"] for event in events] == [event["after"] for event in in_full]


@pytest.mark.parametrize(
    ("writer", "has_blobs", "is_trusted"),
    [
        (("lance", "9.0.1"), False, True),
        (("lance", "9.0.1"), True, False),
        (("lance", "10.0.0", "beta.6"), True, False),
        (("lance", "10.0.0"), True, True),
        (("lance", "11.0.0", "beta.1"), True, True),
        (("lance", "nightly"), True, False),
        (("another", "20.0.0"), True, False),
        ((), True, False),
        (None, True, True),
    ],
)
def test_only_a_doubtful_compaction_of_blobs_is_read(tmp_path, writer, has_blobs, is_trusted):
    path = tmp_path / "t.lance"
    for id in (1, 2):
        table = write(
            path, rows("2.2", {id: b"x"}) if has_blobs else {"id": [id]}, data_storage_version="2.2"
        )
    table.optimize.compact_files()
    if writer is not None:
        pretend_written_by(path, writer)
    before, after = tables(path, table.version - 1, table.version)
    assert (plan(before, after).why is Why.COMPACTION) == is_trusted
    found = stand_in.by_transaction(after.version.dataset, table.version - 1, 2, table.version)
    assert (found is not None) == is_trusted
