"""The few fields of Lance's protobuf messages that omnifeed reads. Other fields pass through unread."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

INLINE_DELETIONS = 1 << 19
#: The reader feature flags under which the fields below fully describe a version's rows. Bit 12 is excluded,
#: because it moves the fragments out of the manifest. omnifeed checks the flags itself, since Lance checks them
#: only when it reads rows, and a diff may read none.
KNOWN_FLAGS = ((1 << 17) - 1) & ~(1 << 12) | INLINE_DELETIONS

LZ4 = 1
#: The layers of a page that are no list: an item that is never null, and one that may be.
ITEM_LAYERS = frozenset({1, 3})

_Field = descriptor_pb2.FieldDescriptorProto

# Message name -> field name -> (number, type). A `*` marks a repeated field. Fragments and schema
# fields stay bytes, so that a version is parsed only where it differs from the one before.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Entry": {"key": (1, "string"), "value": (2, "bytes")},
    "Timestamp": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "BasePath": {
        "id": (1, "uint32"),
        "name": (2, "string"),
        "is_dataset_root": (3, "bool"),
        "path": (4, "string"),
    },
    "Manifest": {
        "fields": (1, "*bytes"),
        "fragments": (2, "*bytes"),
        "version": (3, "uint64"),
        "schema_metadata": (5, "*Entry"),
        "index_section": (6, "uint64"),
        "timestamp": (7, "Timestamp"),
        "reader_flags": (9, "uint64"),
        "writer_flags": (10, "uint64"),
        "transaction_file": (12, "string"),
        "writer": (13, "Writer"),
        "data_format": (15, "bytes"),
        "config": (16, "*Entry"),
        "base_paths": (18, "*BasePath"),
        "former_transaction_section": (21, "uint64"),
        "transaction_section": (23, "uint64"),
        # No field of Lance's: `parse_manifest` copies these details here from the index section.
        "mem_wal": (100_000, "bytes"),
    },
    "Writer": {"library": (1, "string"), "version": (2, "string"), "prerelease": (3, "string")},
    "Field": {
        "name": (2, "string"),
        "id": (3, "int32"),
        "parent_id": (4, "int32"),
        "metadata": (10, "*Entry"),
        "primary_key": (12, "bool"),
        "primary_key_position": (13, "uint32"),
    },
    "DataFile": {
        "path": (1, "string"),
        "fields": (2, "*int32"),
        "column_indices": (3, "*int32"),
        "size": (6, "uint64"),
        "base_id": (7, "uint32"),
    },
    "DataFormat": {"version": (2, "string")},
    "Overlay": {"file": (1, "DataFile")},
    "DeletionFile": {
        "file_type": (1, "int32"),
        "read_version": (2, "uint64"),
        "id": (3, "uint64"),
        "rows": (4, "uint64"),
        "base_id": (7, "uint32"),
        "inline": (8, "bytes"),
    },
    "Fragment": {
        "id": (1, "uint64"),
        "files": (2, "*DataFile"),
        "deletion_file": (3, "DeletionFile"),
        "physical_rows": (4, "uint64"),
        "row_ids": (5, "bytes"),
        "row_ids_file": (6, "bytes"),
        "updated_at": (7, "bytes"),
        "updated_at_file": (8, "bytes"),
        "created_at": (9, "bytes"),
        "created_at_file": (10, "bytes"),
        "overlays": (11, "*Overlay"),
    },
    "Transaction": {"read_version": (1, "uint64"), "uuid": (2, "string")},
    "Append": {"fragments": (1, "*Fragment")},
    "Update": {
        "updated_fragments": (2, "*Fragment"),
        "new_fragments": (3, "*Fragment"),
        "fields_modified": (4, "*uint32"),
    },
    "IndexSection": {"indexes": (1, "*Index")},
    "Index": {"name": (3, "string"), "details": (6, "Entry")},  # The details are an `Any`.
    "MemWalDetails": {"merged": (9, "*MergedGeneration"), "dir_id": (13, "string")},
    "MergedGeneration": {"shard": (1, "Uuid"), "generation": (2, "uint64")},
    "Uuid": {"uuid": (1, "bytes")},
    "ShardManifest": {
        "flushed_position": (3, "uint64"),
        "next_generation": (6, "uint64"),
        "sstables": (8, "*SsTable"),
    },
    "SsTable": {"generation": (1, "uint64")},
    # The rest describe the pages of a data file.
    "ColumnMetadata": {"pages": (2, "*Page")},
    "Page": {
        "buffer_offsets": (1, "*uint64"),
        "buffer_sizes": (2, "*uint64"),
        "rows": (3, "uint64"),
        "encoding": (4, "Encoding"),
    },
    "Encoding": {"direct": (2, "DirectEncoding")},
    "DirectEncoding": {"encoding": (1, "Entry")},  # An `Any`, which has the same fields.
    "PageLayout": {"mini_block": (1, "MiniBlock"), "constant": (2, "Constant"), "full_zip": (3, "FullZip")},
    "MiniBlock": {
        "rep_compression": (1, "bytes"),
        "dictionary": (4, "Compression"),
        "dictionary_items": (5, "uint64"),
        "repetition_index_depth": (8, "uint32"),
        "items": (9, "uint64"),
    },
    "Constant": {"layers": (5, "*int32")},
    "FullZip": {"value_compression": (7, "Compression")},
    "Compression": {
        "flat": (1, "bytes"),
        "variable": (2, "bytes"),
        "fsst": (6, "bytes"),
        "general": (10, "GeneralCompression"),
        "fixed_size_list": (11, "bytes"),
    },
    "GeneralCompression": {"compression": (1, "BufferCompression"), "values": (3, "Compression")},
    "BufferCompression": {"scheme": (1, "int32")},
    "ArrayEncoding": {"nullable": (2, "bytes"), "binary": (6, "Binary"), "dictionary": (7, "bytes")},
    "Binary": {"null_adjustment": (3, "uint64")},
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="lance_subset.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            kind = spelled.lstrip("*")
            label = _Field.LABEL_REPEATED if spelled != kind else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _build()
Manifest: Any = _CLASSES["Manifest"]
DataFormat: Any = _CLASSES["DataFormat"]
Field: Any = _CLASSES["Field"]
Fragment: Any = _CLASSES["Fragment"]
Transaction: Any = _CLASSES["Transaction"]
Append: Any = _CLASSES["Append"]
Update: Any = _CLASSES["Update"]
IndexSection: Any = _CLASSES["IndexSection"]
MemWalDetails: Any = _CLASSES["MemWalDetails"]
ShardManifest: Any = _CLASSES["ShardManifest"]
ColumnMetadata: Any = _CLASSES["ColumnMetadata"]
PageLayout: Any = _CLASSES["PageLayout"]
ArrayEncoding: Any = _CLASSES["ArrayEncoding"]
