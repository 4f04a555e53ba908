"""The less common ways in which Lance lays a table out: flags, base paths, blobs and manifests."""

import shutil
import struct
from datetime import timedelta

import lance
import pyarrow as pa
import pytest
from lance import DatasetBasePath as Base
from lance import LanceOperation as Operation

from omnifeed.store.errors import Gap
from omnifeed.store.lance import protos
from omnifeed.store.lance.dataset import Dataset
from omnifeed.store.storage import Storage
from tests.support.tables import OVERLAYS, changes, commit, merge, summary, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.lance"


def images(result, column):
    """(op, the column before, the column after) of each event."""
    return [
        (event["op"], *((event[side] or {}).get(column) for side in ("before", "after")))
        for event in result.lines
    ]


def old_blobs(ids, values, mark="true"):
    blob = pa.field("b", pa.large_binary(), metadata={"lance-encoding:blob": mark})
    return pa.table({"id": ids, "b": values}, pa.schema([("id", pa.int64()), blob]))


def edit_newest_manifest(path, edit):
    file = min(path.glob("_versions/*.manifest"))
    data = file.read_bytes()
    (start,) = struct.unpack("<q", data[-16:-8])
    manifest = protos.Manifest.FromString(data[start + 4 : -16])
    edit(manifest)
    raw = manifest.SerializeToString()
    file.write_bytes(data[:start] + struct.pack("<I", len(raw)) + raw + data[-16:])


def test_data_files_of_several_formats(path):
    write(path, {"id": [1, 2]}, data_storage_version="2.1")
    write(path, {"id": [3]}, data_storage_version="2.2").delete("id = 1")
    assert summary(changes(path).lines) == "c1 c2 c3 d1"


def test_row_ids_that_left_the_manifest_serve_no_key_but_do_no_other_harm(path):
    dataset = write(path, {"id": [1, 2]}, enable_stable_row_ids=True, max_rows_per_file=1)
    dataset.update_config({"lance.row_lineage.spill": "true", "lance.row_lineage.inline_max_bytes": "0"})
    dataset.optimize.compact_files()
    dataset.delete("id = 2")
    assert summary(changes(path).lines) == "c1 c2 d2"
    assert "Name key columns" in changes(path, key=(), status=3).messages


@pytest.mark.parametrize("bit", [12, 40])
def test_fragments_that_a_newer_lance_keeps_elsewhere_are_not_taken_for_deleted(path, bit):
    def move_fragments(manifest):
        manifest.reader_flags |= 1 << bit
        manifest.ClearField("fragments")

    write(path, {"id": [1]})
    write(path, {"id": [2]})
    edit_newest_manifest(path, move_fragments)
    result = changes(path, "--start", "after:1", status=3)
    assert (result.lines, "Upgrade omnifeed" in result.messages) == ([], True)


def test_a_manifest_from_before_lance_named_its_format_is_not_called_damaged(path):
    write(path, {"id": [1]})
    edit_newest_manifest(path, lambda manifest: manifest.ClearField("data_format"))
    assert "older than 0.16" in changes(path, status=3).messages


@pytest.mark.parametrize("former", [False, True])
def test_a_transaction_is_read_from_its_manifest(path, former):
    def move_section(manifest):
        manifest.former_transaction_section = manifest.transaction_section
        manifest.ClearField("transaction_section")

    write(path, {"id": [1]})
    uuid = write(path, {"id": [2]}).read_transaction(2).uuid
    shutil.rmtree(path / "_transactions")
    if former:
        edit_newest_manifest(path, move_section)
    transaction = Dataset(Storage(str(path)), str(path)).version(2).transaction
    assert transaction and (transaction.operation, transaction.uuid) == ("append", uuid)


def test_a_dictionary_column_outlives_the_first_version(path):
    write(path, {"id": [1], "v": pa.array(["a"]).dictionary_encode()})
    first = Dataset(Storage(str(path)), str(path)).version(1)
    write(path, {"id": [2], "v": pa.array(["b"]).dictionary_encode()}).cleanup_old_versions(timedelta(0))
    assert images(changes(path, "--start", "snapshot"), "v") == [("r", None, "a"), ("r", None, "b")]
    with pytest.raises(Gap):
        assert first.fields


def test_the_oldest_file_format_keeps_a_dictionary_in_each_manifest(path):
    for mode, value in (("create", "a"), ("overwrite", "a much longer value")):
        rows = {"id": [1], "v": pa.array([value]).dictionary_encode()}
        write(path, rows, mode, data_storage_version="legacy")
    assert images(changes(path), "v") == [("c", None, "a"), ("u", "a", "a much longer value")]


def test_a_compaction_that_turns_null_structs_into_structs_of_nulls_is_an_update(path):
    dataset = write(path, {"id": [1]}, data_storage_version="2.0")
    dataset.add_columns(pa.field("s", pa.struct([("a", pa.int64())])))
    # What an older Lance writes. This one refuses to compact such a table.
    filled = pa.table({"id": [1], "s": [{"a": None}]}, dataset.schema)
    old, new = [dataset.get_fragment(0).metadata], lance.fragment.write_fragments(filled, dataset)
    commit(dataset, Operation.Rewrite([Operation.RewriteGroup(old, new)], []))
    assert images(changes(path, "--start", "after:2"), "s") == [("u", None, {"a": None})]


def test_a_branch_with_a_name_outside_ascii(path):
    write(path, {"id": [1]}).create_branch("équipe/café").insert(pa.table({"id": [2]}))
    assert summary(changes(path, "--branch", "équipe/café").lines) == "c1 c2"


def test_a_base_path_that_only_a_branch_has_stays_where_it_is_when_the_table_moves(path, tmp_path):
    branch = write(path, {"id": [1]}).create_branch("one")
    branch.add_bases([Base(str(tmp_path / "cold"), name="cold", is_dataset_root=True)])
    branch = lance.write_dataset(pa.table({"id": [2]}), branch, mode="append", target_bases=["cold"])
    branch.insert(pa.table({"id": [3]}))
    branch.create_branch("two", ("one", None))
    moved = shutil.move(path, tmp_path / "moved.lance")
    for name in ("one", "two"):
        assert summary(changes(moved, "--branch", name).lines) == "c1 c2 c3"


def test_a_deep_clone_begins_with_the_rows_that_it_copied(path, tmp_path):
    write(path, {"id": [1]})
    write(path, {"id": [2]}).deep_clone(tmp_path / "copy.lance", 2).delete("id = 1")
    assert summary(changes(tmp_path / "copy.lance").lines) == "c1 c2 d1"


def test_an_external_blob_under_a_base_path_has_its_whole_uri(path, tmp_path):
    folders = [tmp_path / "hot", tmp_path / "cold"]
    uris = [(folder / "a b.bin").as_uri() for folder in folders]
    bases = [Base(folder.as_uri(), name=folder.name) for folder in folders]
    write(path, {"id": [1, 2, 3], "b": lance.blob_array([uris[0], b"hi", None])}, initial_bases=bases)
    merge(path, {"id": [1], "b": lance.blob_array(uris[1:])})
    assert images(changes(path), "b") == [
        ("c", None, uris[0]),
        ("c", None, "base64:aGk="),
        ("c", None, None),
        ("u", *uris),
    ]


def test_blobs_in_objects_of_their_own(path):
    rows = pa.table({"id": [1, 2], "b": lance.blob_array([b"hi", bytes(300_000)])})
    write(path, rows.replace_schema_metadata({"lance.blob.managed": "true"})).create_branch("fix")
    for branch in ("main", "fix"):
        values = [after for _, _, after in images(changes(path, "--branch", branch), "b")]
        assert values == ["base64:aGk=", "base64:" + "A" * 400_000]


@pytest.mark.parametrize(("version", "mark"), [("2.0", "true"), ("2.1", "true"), ("2.1", "True")])
def test_older_blobs_that_a_branch_inherits(path, version, mark):
    rows = old_blobs([3, 2, 1], [b"", None, b"hi"], mark)
    write(path, rows, data_storage_version=version).create_branch("fix")
    values = [after for _, _, after in images(changes(path, "--branch", "fix"), "b")]
    assert values == ["base64:aGk=", None, "base64:"]


def test_an_overlay_on_an_older_blob(path, monkeypatch):
    monkeypatch.setenv(OVERLAYS, "1")
    dataset = write(path, old_blobs([1, 2], [b"hi", b"ho"]), data_storage_version="2.1")
    (fragment,) = lance.fragment.write_fragments(old_blobs([2], [b"ha"]), dataset)
    group = Operation.DataOverlayGroup(0, [Operation.DataOverlayFile(fragment.files[0], [1])])
    commit(dataset, Operation.DataOverlay([group]))
    assert images(changes(path, "--start", "after:1"), "b") == [("u", "base64:aG8=", "base64:aGE=")]


@pytest.mark.skipif(lance.__version__.startswith("14."), reason="pylance 14 has no inline deletions")
@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_deletions_that_are_kept_in_the_manifest(path, stable_row_ids):
    dataset = write(path, {"id": range(400), "n": [0] * 400}, enable_stable_row_ids=stable_row_ids)
    dataset.delete("id = 1")
    dataset.update_config({"lance.deletions.inline_max_bytes": "64"})
    dataset.optimize.inline_deletions()
    dataset.delete("id = 2")
    dataset.update({"n": "1"}, "id = 3")
    assert len(list((path / "_deletions").iterdir())) == 1
    inline = dataset.version
    assert summary(changes(path, "--start", "after:1").lines) == "d1 d2 u3"
    assert len(changes(path, "--start", "snapshot").lines) == 398
    dataset.delete("id > 100 AND id % 2 = 0")  # Too many to stay inline.
    assert len(list((path / "_deletions").iterdir())) == 2
    dataset.checkout_version(inline).restore()
    expected = [f"{op}{id}" for op in "dc" for id in range(102, 400, 2)]
    assert summary(changes(path, "--start", f"after:{inline}").lines).split() == expected
