"""Plays a recording's commits into a new graph, in any storage format, with upgrades between them."""

import json
import re
import shutil
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import lance

from omnifeed.store import open_source
from tests.support.graphs import Player
from tests.support.later import manifests, tables
from tests.support.later.manifests import PENDING, STAMP
from tests.support.later.tree import Tree

_RETIRED = "omnigraph.retired_manifest_branch"


class Rewritten:
    """A graph at `path` that holds its first commit; `play` publishes the others.

    `system` is how the key column is spelled, `id` or `__id`, and `renames` maps property names to others.
    With `genuine`, the graph starts as the engine's own files, taken back by that many commits on main.
    """

    def __init__(self, recording, path, format=6, *, system=None, renames=None, genuine=None):
        self.path, self.format = Path(path), format
        self._recording = recording
        self._renames = renames or {}
        self._respelled = (system or ("__id" if format >= 9 else "id")) == "__id"
        self._ir = json.loads((recording.graph / "_schema.ir.json").read_text())
        self._source = open_source(recording.graph)
        self._steps = {
            s["commit"]["graph_commit_id"]: s for b in recording.branches() for s in recording.steps(b)
        }
        commits, self._forks = {}, {}
        for branch in sorted(recording.branches()):
            history = open_source(recording.graph, branch=branch).commits()
            commits |= {commit.id: commit for commit in history}
            if branch != "main":
                self._forks.setdefault([c for c in history if c.branch != branch][-1].id, []).append(branch)
        self.waiting = sorted(commits.values(), key=lambda commit: commit.created_at)
        self.records = {}  # By the id that the commit has in the recording.
        self._written = {}  # Recorded pin -> the table that holds its rows here.
        self._recorded = {}  # Recorded commit id -> its pins by path.
        self.trees = {"main": Tree(self.path, "main")}
        if genuine is not None:
            self._adopt(len(self.waiting) - genuine)
            return
        self.path.mkdir(parents=True)
        if format < 14:
            shutil.copy(recording.graph / "_schema.ir.json", self.path)
        self.play(1)

    @property
    def main(self):
        return self.trees["main"]

    def play(self, commits=None):
        """Publishes that many commits, or all that are left."""
        for _ in range(len(self.waiting) if commits is None else commits):
            self._replay(self.waiting.pop(0))
        return self

    def changes(self, branch="main"):
        """The engine's changes of the commits played so far, under the ids that those have here."""
        played = []
        for change in self._recording.changes(branch):
            if record := self.records.get(change["cause"]["graph_commit_id"]):
                parents = {n: record[n] for n in ("parent_commit_id", "merged_parent_commit_id") if record[n]}
                played.append(
                    change | {"cause": change["cause"] | parents | {"graph_commit_id": record["id"]}}
                )
        return played

    def record(self, step):
        """The commit record of the first recorded step of that name."""
        return next(self.records[id] for id, each in self._steps.items() if each["step"] == step)

    def ir(self, live):
        """The schema with just the live types. One that the recording has dropped is left out."""
        ids = {table.id[0] for table in live.values() if not table.dropped_at}
        kept = {kind: [t for t in self._ir[kind] if t["type_id"] in ids] for kind in ("nodes", "edges")}
        features = {"ir_version": 5, "features": ["system-columns"]} if self._respelled else {}
        return json.dumps(self._ir | kept | features)

    def delete_branch(self, name, *, reclaim=False):
        """`reclaim` also removes the branch's manifest versions, as a later cleanup may."""
        tree = self.trees.pop(name)
        if self.format >= 14:
            tree.settle()
        if self.format >= 18:
            tree.update_config({"omnigraph.tombstone": f"1|{tables.ulid()}|0"})
            self.main.dataset.update_config({f"omnigraph.branch.{tree.ref}": "-"})
        elif self.format >= 14:
            tree.ref_path.rename(self.path / "__manifest/tree" / tree.ref / "_omnigraph_retired_branch.json")
        else:
            tree.ref_path.write_text(json.dumps(tree.ref_file | {"metadata": {_RETIRED: '{"version":1}'}}))
        if reclaim:
            shutil.rmtree(self.path / "__manifest/tree" / tree.ref / "_versions")

    def create_branch(self, name, parent="main"):
        ref = name if self.format == 6 else f"{name}.{tables.ulid()}"
        tree = self.trees[name] = self.trees[parent].fork(name, ref)
        if self.format >= 18:
            self.main.dataset.update_config(tree.entry())
            tree.ref_path.unlink()

    def upgrade(self, format, *, interrupt=None):
        """As `omnigraph upgrade`. `interrupt` is called while main is fenced."""
        old, trees = self.format, [*list(self.trees.values())[1:], self.main]
        self.format = format
        fence = {PENDING: json.dumps({"source_format": old, "target_format": format})}
        converts = old == 6 or old < 14 <= format
        if converts:
            self.main.dataset.update_schema_metadata({STAMP: str(format)} | fence)
            if interrupt:
                interrupt()
        if old < 14 <= format:
            self._write_legacy()
        for tree in trees:
            metadata = fence if tree is self.main else None
            if not converts:
                tree.dataset.update_schema_metadata({STAMP: str(format)})
            elif old == 6:
                tree.overwrite(self._reclocked(tree), metadata=metadata)
            else:
                tree.write_packed(format, self.ir(tree.tables), metadata=metadata)
        if converts:
            self.main.dataset.update_schema_metadata({PENDING: None})
        if format >= 18 and trees[:-1]:
            self.main.dataset.update_config({k: v for tree in trees[:-1] for k, v in tree.entry().items()})
            shutil.rmtree(self.path / "__manifest/_refs/branches")
            (self.path / "__manifest/_refs/branches").mkdir()
        return self

    def respell(self):
        """Renames the system columns of every table on main, in a commit of its own."""
        self._respelled, tree = True, self.main
        self._written.clear()
        renamed = {id: self._write(tree, table, tables.respell) for id, table in tree.tables.items()}
        self._add_commit(tree, renamed)
        return self

    def restore(self, record):
        """Pins main's tables as an earlier commit did, the way a merge adopts another branch's pins."""
        clock = self.main.next_version
        self._add_commit(
            self.main, {id: replace(table, clock=clock) for id, table in record["tables"].items()}
        )

    def delete_rows(self, branch, key, ids):
        """A commit that the recording does not have."""
        tree = self.trees[branch]
        table = next(table for table in tree.tables.values() if table.key == key)
        nothing = table.dataset.to_table(limit=0)
        self._add_commit(
            tree, tree.tables | {table.id: self._write(tree, table, tables.upsert, nothing, ids)}
        )

    def _add_commit(self, tree, live):
        about = {"created_at": tree.head["created_at"] + 1, "actor_id": None, "merged_parent_commit_id": None}
        self._publish(tree, tables.ulid(), about, live)

    def _replay(self, commit):
        tree, step = self.trees[commit.branch], self._steps.get(commit.id, {})
        before = self._recorded.get(commit.parent_id, {})
        pins = self._recorded[commit.id] = {
            p.state[0]: p for p in self._source.snapshot(commit).pins.values()
        }
        current = {table.path: table for table in tree.tables.values()}
        for path, table in current.items():
            if path not in pins and not table.dropped_at:
                current[path] = replace(table, dropped_at=tree.next_version)
        for path, pin in pins.items():
            key = f"{pin.type.kind}:{pin.type.name}"
            if path not in before or before[path].state != pin.state:
                # A merge may adopt another branch's pin, but format 6 cannot name a lower version.
                adopted = self.format > 6 and self._written.get(pin.state)
                table = adopted or self._advance(tree, current.get(path), pin, step)
                current[path] = self._written[pin.state] = replace(table, clock=tree.next_version)
            if current[path].key != key:
                current[path] = replace(current[path], key=key)
        merged = self.records.get(commit.merged_parent_id)
        if merged and self.format >= 14 and (source := self.trees.get(merged["graph_branch"] or "main")):
            source.settle()
        about = {"created_at": commit.created_at, "actor_id": commit.actor}
        about["merged_parent_commit_id"] = merged["id"] if merged else commit.merged_parent_id
        self._publish(tree, commit.id, about, {table.id: table for table in current.values()})
        for branch in self._forks.get(commit.id, []):
            self.create_branch(branch, commit.branch)

    def _advance(self, tree, table, pin, step):
        """Brings a table to the rows of the recorded pin, by the kind of write that the step calls for."""
        names = ({name: f"__{name}" for name in tables.SYSTEM} if self._respelled else {}) | self._renames
        rows = tables.recorded_rows(pin, names)
        if table is None:
            table = tables.create(self.path, f"{pin.type.kind}:{pin.type.name}", pin.state[0], rows)
            return replace(table, last_linear=1 if self.format >= 14 else None)
        changes = [change for change in step.get("changes", []) if change["type"]["id"] == pin.type.id]
        ids = [change["id"] for change in changes]
        if "refused" in step or "overwrite" in step["step"] or rows.schema != table.dataset.schema:
            return self._write(tree, table, tables.overwrite, rows)
        blobs = any(hasattr(field.type, "extension_name") for field in rows.schema)
        if step["step"] == "optimize" and rows.num_rows and not blobs:
            return self._write(tree, table, tables.compact)
        if self.format >= 14 and (columns := tables.patched_columns(changes, rows, names)):
            return self._write(tree, table, tables.patch, rows, ids, columns)
        # A write that changed nothing still writes a row again.
        return self._write(tree, table, tables.upsert, rows, ids or rows.column(0).to_pylist()[:1])

    def _write(self, tree, table, operation, *arguments):
        detached = self.format >= 14
        owner = (tree.ref or "main").rpartition(".")[2].replace("/", "-")
        owned = (table.ref or "fork.main.").startswith(f"fork.{owner}.")
        if not detached and not (owned and table.dataset.latest_version == table.number):
            table = tables.fork(table, f"fork.{owner}.m{tree.dataset.version}.{tables.ulid()}")
        table = tables.commit(table, operation(table.dataset, *arguments), detached=detached)
        return replace(table, clock=tree.next_version)

    def _publish(self, tree, nonce, about, live):
        record = self.records[nonce] = about | {
            "id": tree.next_id(nonce) if self.format >= 14 else nonce,
            "graph_branch": tree.ref and tree.name,
            "native_branch": tree.ref,
            "graph_manifest_version": tree.next_version,
            "generation": tree.head["generation"] + 1 if tree.head else 0,
            "parent_commit_id": tree.head and tree.head["id"],
            "tables": live,
        }
        if self.format < 14:
            tree.publish_flat(self.format, record)
        else:
            record |= manifests.archive_schema(self.path, self.ir(live))
            tree.publish_packed(self.format, record, self.ir(live))

    def _adopt(self, count):
        """Starts from the engine's files, with main at its first `count` commits."""
        shutil.copytree(self._recording.graph, self.path)
        played, self.waiting = self.waiting[:count], self.waiting[count:]
        Player(self.path).play(until=played[-1].version)
        for generation, commit in enumerate(played):
            pins = self._recorded[commit.id] = {
                p.state[0]: p for p in self._source.snapshot(commit).pins.values()
            }
            live = [
                tables.Pinned(
                    f"{pin.type.kind}:{pin.type.name}",
                    path,
                    lance.dataset(self.path / path, pin.state[2]),
                    pin.state[2],
                    clock=commit.version,
                )
                for path, pin in pins.items()
            ]
            self.main.head = self.records[commit.id] = dict.fromkeys(manifests.COMMIT) | {
                "id": commit.id,
                "graph_manifest_version": commit.version,
                "generation": generation,
                "parent_commit_id": commit.parent_id,
                "actor_id": commit.actor,
                "created_at": commit.created_at,
                "tables": {table.id: table for table in live},
            }
        for table in self.main.tables.values():
            (self.path / table.path / "_versions/latest_version_hint.json").unlink(missing_ok=True)
            for file in (self.path / table.path / "_versions").glob("*.manifest"):
                if 2**64 - 1 - int(file.stem) > table.number:
                    file.unlink()
        self.main.dataset = lance.dataset(self.path / "__manifest")

    def _reclocked(self, tree):
        """Format 6's rows, with each pin and tombstone named by the manifest version that wrote it."""
        stored = tree.dataset.to_table(columns=[*tree.dataset.schema.names, "_row_last_updated_at_version"])
        rows = stored.to_pylist()
        for row in rows:
            row["object_id"] = re.sub(
                r":\d{20}$", f":{row['_row_last_updated_at_version']:020}", row["object_id"]
            )
        return manifests.flat_table(rows, self.format)

    def _write_legacy(self):
        schema = manifests.archive_schema(self.path, self.ir(self.main.tables))

        def linear(table):
            return replace(table, last_linear=table.number)

        for record in self.records.values():
            record |= schema | {"tables": {id: linear(table) for id, table in record["tables"].items()}}
        self._written = {state: linear(table) for state, table in self._written.items()}
        by_writer = sorted(self.records.values(), key=lambda record: record["native_branch"] or "")
        runs = [list(run) for _, run in groupby(by_writer, key=lambda record: record["native_branch"])]
        files = [run[start : start + 5] for run in runs for start in range(0, len(run), 5)]
        for number, records in enumerate(files):
            manifests.write_history(self.path / f"__history/legacy/data/{number}.lance", records)
