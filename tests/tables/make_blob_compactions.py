"""Makes `blob-compactions.tar.xz`: tables whose last version is a compaction that has damaged a blob.

The tests cannot make them, since that takes an old pylance. Install one into a folder of its own, and run this once
for each, from the root of the repository:

    PYTHONPATH=FOLDER_OF_PYLANCE_3.0.0 python tests/tables/make_blob_compactions.py blob-compactions 2.0
    PYTHONPATH=FOLDER_OF_PYLANCE_9.0.1 python tests/tables/make_blob_compactions.py blob-compactions 2.0 2.1 2.2
    tar --owner=0 --group=0 --numeric-owner -cJf tests/tables/blob-compactions.tar.xz blob-compactions
"""

import sys

import lance
import pyarrow as pa


def rows(file_format, blobs):
    if file_format == "2.2":
        field, values = lance.blob_field("b"), lance.blob_array(list(blobs.values()))
    else:
        field = pa.field("b", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
        values = pa.array(blobs.values(), pa.large_binary())
    return pa.table([pa.array(blobs.keys()), values], schema=pa.schema([("id", pa.int64()), field]))


if __name__ == "__main__":
    for file_format in sys.argv[2:]:
        path = f"{sys.argv[1]}/{lance.__version__}-{file_format}/t.lance"
        table = lance.write_dataset(rows(file_format, {1: b"one"}), path, data_storage_version=file_format)
        table.insert(rows(file_format, {2: b"", 3: b"three", 4: None, 5: None, 6: b"six"}))
        table.delete("id = 4")
        table.optimize.compact_files()
