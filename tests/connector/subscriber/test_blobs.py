"""Lance and LanceDB take a subscriber's blobs back as they are."""

import lance
import lancedb
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from omnifeed.connector import subscribe
from omnifeed.connector.subscriber.blobs import with_lance_blobs
from omnifeed.store.model import BLOB
from tests.support.subscriber import KEYED

SCHEMA = pa.schema([("id", pa.int64()), lance.blob_field("image")])


def write_blobs(path, blobs, **options):
    rows = pa.table([pa.array(range(len(blobs))), lance.blob_array(blobs)], schema=SCHEMA)
    return lance.write_dataset(rows, path, data_storage_version="2.2", **options)


def only_batch(path):
    (batch,) = subscribe(path, follow=False, settings=KEYED)
    return batch


def test_lancedb_merges_the_upserts_into_a_column_of_blobs(tmp_path):
    write_blobs(tmp_path / "t.lance", [b"pixels", None, b""])
    write_blobs(tmp_path / "copy.lance", [b"old"])
    batch, copy = only_batch(tmp_path / "t.lance"), lancedb.connect(tmp_path).open_table("copy")
    copy.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(batch.upserts)
    assert only_batch(tmp_path / "copy.lance").upserts == batch.upserts
    assert pc.struct_field(batch.upserts["image"], "data").to_pylist() == [b"pixels", None, b""]
    assert batch.to_table()["after"][0].as_py() == batch.upserts.to_pylist()[0]


def test_lance_appends_external_blobs_with_and_without_a_range(tmp_path):
    (tmp_path / "object").write_bytes(b"0123456789")
    uri, outside = (tmp_path / "object").as_uri(), {"allow_external_blob_outside_bases": True}
    write_blobs(tmp_path / "t.lance", [uri, lance.Blob.from_uri(uri, 2, 3)], **outside)
    write_blobs(tmp_path / "copy.lance", [b"old"])
    rows = only_batch(tmp_path / "t.lance").upserts
    assert [blob["uri"] for blob in rows["image"].to_pylist()] == [uri, uri]
    copy = lance.write_dataset(rows, tmp_path / "copy.lance", mode="append", **outside)
    assert [blob.read() for blob in copy.take_blobs("image", indices=[1, 2])] == [b"0123456789", b"234"]


@pytest.mark.parametrize(
    ("type", "around"),
    [
        (pa.struct([("n", pa.int8()), ("blob", BLOB)]), lambda blob: {"n": 1, "blob": blob}),
        (pa.list_(BLOB), lambda blob: [blob, None]),
        (pa.large_list(BLOB), lambda blob: [blob]),
        (pa.list_(BLOB, 1), lambda blob: [blob]),
        (pa.map_(pa.string(), BLOB), lambda blob: [("a", blob)]),
    ],
    ids=["struct", "list", "large list", "fixed list", "map"],
)
def test_blobs_inside_other_values_get_the_same_fields(type, around):
    rows = pa.table({"value": pa.array([around({"data": b"x"}), None, around({"data": b"y"})], type)})
    wanted = around({"data": b"y", "uri": None, "position": None, "size": None})
    assert with_lance_blobs(rows[1:])["value"].to_pylist() == [None, wanted]
