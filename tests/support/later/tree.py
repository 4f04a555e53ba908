"""One branch of a manifest that is being written."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

import lance
from lance.fragment import write_fragments

from tests.support.later import manifests
from tests.support.later.manifests import address
from tests.support.later.tables import STORAGE

BLOCK = 4  # Commits per history block. The engine fits some hundreds.


@dataclass
class Tree:
    """`head` and `buffer` hold commit records: a commit row's fields, its `id` and its `tables`."""

    root: Path
    name: str
    ref: str | None = None
    dataset: lance.LanceDataset | None = None
    head: dict | None = None
    buffer: list = field(default_factory=list)
    replaced: list = field(default_factory=list)
    registry: list = field(default_factory=list)
    ref_file: dict | None = None

    @property
    def tables(self):
        return self.head["tables"] if self.head else {}

    @property
    def next_version(self):
        return self.dataset.version + 1 if self.dataset else 1

    @property
    def ref_path(self):
        return self.root / "__manifest/_refs/branches" / f"{quote(self.ref, safe='')}.json"

    @contextmanager
    def known_to_lance(self):
        """Format 18 keeps no ref file, and pylance needs one in order to write to the branch or to fork it."""
        hidden = self.ref and not self.ref_path.exists()
        if hidden:
            self.ref_path.write_text(json.dumps(self.ref_file))
        yield
        if hidden:
            self.ref_path.unlink()

    def update_config(self, config):
        with self.known_to_lance():
            self.dataset.update_config(config)

    def fork(self, name, ref):
        with self.known_to_lance():
            dataset = self.dataset.create_branch(ref, (self.ref, self.dataset.version))
        child = replace(self, name=name, ref=ref, dataset=dataset)
        child.ref_file = json.loads(child.ref_path.read_text())
        return child

    def entry(self):
        """The branch as main's config map lists it in format 18."""
        about = self.ref_file
        identifier = ":".join(str(part) for pair in about["identifier"]["version_mapping"] for part in pair)
        fields = [1, identifier, about["parentBranch"] or "main", about["parentVersion"], about["createAt"]]
        return {f"omnigraph.branch.{self.ref}": "|".join(map(str, [*fields, "0" * 26]))}

    def next_id(self, nonce):
        if self.head is None:
            return nonce
        block, slot = address(self.head["id"])
        if len(self.buffer) + 1 >= BLOCK and slot != 0:
            return f"hb1.{nonce}.0.{nonce}"
        if block is None or self.head["native_branch"] != self.ref:
            return f"hb1.{nonce}.1.{nonce}"
        return f"hb1.{block}.{slot + 1}.{nonce}"

    def publish_flat(self, format, record):
        rows = manifests.flat_table(
            manifests.flat_rows(format, self.tables, record["tables"], record), format
        )
        if self.dataset is None:
            self.overwrite(rows)
        else:
            merge = self.dataset.merge_insert("object_id")
            merge.when_matched_update_all().when_not_matched_insert_all().execute(rows)
        self.head = record

    def publish_packed(self, format, record, ir):
        if self.head:
            if self.buffer and address(self.head["id"])[1] == 0:
                self._release()
            self.buffer = [*self.buffer, self.head]
            version, oldest = record["graph_manifest_version"], self.buffer[0]["graph_manifest_version"]
            changed = [
                (version, id, self.tables.get(id))
                for id, table in record["tables"].items()
                if table is not self.tables.get(id)
            ]
            self.replaced = [row for row in self.replaced + changed if row[0] > oldest]
        self.head = record
        self.write_packed(format, ir)

    def write_packed(self, format, ir, *, edit=None, metadata=None):
        """`edit` may change the rows before they are written."""
        rows = manifests.packed_rows(format, self.tables, self.head, self.buffer, self.replaced, ir)
        if edit:
            edit(rows)
        parts = [self.registry, rows] if format >= 15 and self.registry else [rows]
        self.overwrite(*(manifests.packed_table(part, format) for part in parts), metadata=metadata)

    def overwrite(self, *parts, metadata=None):
        """A new version with one fragment per part."""
        stored = {key.decode(): value for key, value in parts[0].schema.metadata.items()}
        parts = [part.replace_schema_metadata(stored | (metadata or {})) for part in parts]
        if self.dataset is None:
            uri = self.root / "__manifest"
            self.dataset = lance.write_dataset(parts[0], uri, enable_v2_manifest_paths=True, **STORAGE)
            return
        fragments = [
            f for part in parts for f in write_fragments(part, self.dataset, mode="overwrite", **STORAGE)
        ]
        operation = lance.LanceOperation.Overwrite(parts[0].schema, fragments)
        with self.known_to_lance():
            self.dataset = lance.LanceDataset.commit(self.dataset, operation, self.dataset.version)

    def settle(self):
        """Copies every commit that the branch holds to `__history`, as a merge or a delete does."""
        manifests.settle(self.root, [*self.buffer, self.head])

    def _release(self):
        last = self.buffer[-1]
        block, slot = address(last["id"])
        manifests.settle(self.root, self.buffer, whole=block if last["native_branch"] == self.ref else None)
        if block:
            run = {"type": "history_block", "block_id": block, "first_slot": 0, "last_slot": slot}
            self.registry = [*self.registry, run | {"id": f"history_block:{block}", "generation": 0}]
        self.buffer = []
