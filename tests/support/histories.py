"""Random histories of a plain table, with every operation that pylance can commit.

    history = History(tmp_path / "t.lance", seed=1, stable=True).play(30)

Overlays need the variable `tables.OVERLAYS` in the writer's environment.
"""

import random
from pathlib import Path

import lance
import pyarrow as pa
from lance import LanceOperation as Operation
from lance.fragment import LanceFragment

from tests.support.tables import commit, overlay, replace_file, write

_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "part": pa.string(),
        "n": pa.int32(),
        "text": pa.string(),
        "x": pa.float64(),
        "vector": pa.list_(pa.float32(), 128),  # Wide enough to be fetched late.
        "nested": pa.struct([("a", pa.int32()), ("tags", pa.list_(pa.string()))]),
    }
)
_PARTS = ["", "a", "a\0", "a\0b", "ab", "é"]


class History:
    """Random commits. `id` is unique, so `[id]` and `[part, id]` are both keys.

    Values come from small sets, so that many writes change nothing. Each method in `OPERATIONS`
    returns False where it does not apply. `done` lists those that did.
    """

    OPERATIONS = (
        *("append", "append_two_fragments", "delete", "delete_fragment", "truncate", "update", "update_key"),
        *("upsert", "insert_new", "sync", "merge_delete", "merge_some_rows", "merge_some_columns"),
        *("rewrite_column", "rewrite_key", "replace_data", "overlay", "overlay_key"),
        *(
            "add_null_column",
            "add_computed_column",
            "join_column",
            "drop_column",
            "rename_column",
            "swap_names",
        ),
        *("cast_column", "overwrite", "overwrite_reordered", "restore", "compact", "compact_deferred"),
        *("create_index", "optimize_indices", "drop_index", "configure", "append_to_base"),
    )

    def __init__(self, path, seed, stable=False, **options):
        self.path, self.random, self.done = Path(path), random.Random(seed), []
        self._next_id, self._next_name = -5, 0
        self._options = {"enable_stable_row_ids": stable, **options}
        self.dataset = write(
            path, self._rows(self._new_ids(12), _SCHEMA), max_rows_per_file=5, **self._options
        )

    def play(self, steps=None):
        """That many operations, or each one once. They are dealt from a shuffled deck."""
        deck = self.random.sample(self.OPERATIONS, len(self.OPERATIONS))
        for name in (deck * 10)[: steps or len(deck)]:
            if len(self._ids()) < 4:
                self.append_two_fragments()
            if getattr(self, name)() is not False:
                self.done.append(name)
            self.dataset.checkout_latest()
        return self

    def append(self):
        self.dataset.insert(self._rows(self._new_ids(self.random.randint(1, 4))))

    def append_two_fragments(self):
        self.dataset.insert(self._rows(self._new_ids(8)), max_rows_per_file=4)

    def append_to_base(self):
        name = f"base{len(self.done)}-{self.dataset.version}"
        self.dataset.add_bases([lance.DatasetBasePath(str(self.path.with_suffix(f".{name}")), name=name)])
        self.dataset.insert(self._rows(self._new_ids(2)), target_bases=[name])

    def delete(self):
        self.dataset.delete(self._among(self._some()))

    def delete_fragment(self):
        self.dataset.delete(self._among(self._fragment().to_table(columns=["id"])["id"].to_pylist()))

    def truncate(self):
        self.dataset.truncate_table()

    def update(self):
        self.dataset.update({"text": self.random.choice(["'a'", "''"])}, self._among(self._some()))

    def update_key(self):
        self.dataset.update({"id": str(self._new_ids(1)[0])}, self._among(self._some()[:1]))

    def upsert(self):
        self._merge().when_matched_update_all().when_not_matched_insert_all().execute(self._mixed())

    def insert_new(self):
        self._merge().when_not_matched_insert_all().execute(self._mixed())

    def sync(self):
        builder = self._merge().when_matched_update_all().when_not_matched_insert_all()
        builder.when_not_matched_by_source_delete("id % 3 = 0").execute(self._mixed())

    def merge_delete(self):
        self._merge().when_matched_delete().execute(self._mixed())

    def merge_some_rows(self, mode="rewrite_rows"):
        rows = self._rows(self._some()).select(["id", self._column()])
        self._merge().when_matched_update_all().write_mode(mode).execute(rows)

    def merge_some_columns(self):
        self.merge_some_rows("rewrite_columns")

    def rewrite_column(self):
        self._rewrite(self._fragment(), self._rows(self._some(8)).select(["id", self._column()]), "id")

    def rewrite_key(self):
        """The fragment's rows swap their keys."""
        fragment = self._fragment()
        rows = fragment.to_table(columns=["id"], with_row_address=True)
        ids = self.random.sample(rows["id"].to_pylist(), rows.num_rows)
        self._rewrite(fragment, pa.table({"_rowaddr": rows["_rowaddr"], "id": ids}), "_rowaddr")

    def replace_data(self):
        """Lance replaces only a whole file, so the column gets one of its own first."""
        self.add_computed_column()
        name, fragment = self.dataset.schema.names[-1], self._fragment()
        rows = self._rows(range(fragment.physical_rows)).select([name])
        self.dataset = replace_file(self.dataset, fragment.fragment_id, rows)

    def overlay(self):
        fragment = self._fragment()
        offsets = self.random.sample(range(fragment.physical_rows), min(2, fragment.physical_rows))
        name = self.random.choice([name for name in self._values() if name != "nested"])
        self.dataset = overlay(
            self.dataset, fragment.fragment_id, offsets, self._rows(offsets).select([name])
        )

    def overlay_key(self):
        fragment = self._fragment()
        offsets = [self.random.randrange(fragment.physical_rows)]
        self.dataset = overlay(self.dataset, fragment.fragment_id, offsets, {"id": self._new_ids(1)})

    def add_null_column(self):
        self.dataset.add_columns(pa.field(self._new_name(), pa.int32()))

    def add_computed_column(self):
        self.dataset.add_columns({self._new_name(): "CAST(nullif(id % 3, 0) AS INT)"})

    def join_column(self):
        ids = self._some()
        self.dataset.merge(pa.table({"id": ids, self._new_name(): ["joined"] * len(ids)}), "id")

    def drop_column(self):
        names = [name for name in self._values() if name != "text"]
        return bool(names) and self.dataset.drop_columns([self.random.choice(names)])

    def rename_column(self):
        names = [name for name in self._values() if name != "text"]
        new = self._new_name()
        return bool(names) and self.dataset.alter_columns({"path": self.random.choice(names), "name": new})

    def swap_names(self):
        names = self._integers()
        if len(names) < 2:
            self.add_computed_column()
            self.add_null_column()
        one, other = self.random.sample(self._integers(), 2)
        for old, new in ((one, "spare"), (other, one), ("spare", other)):
            self.dataset.alter_columns({"path": old, "name": new})

    def cast_column(self):
        if not (names := self._integers()):
            return False
        name = self.random.choice(names)
        type = pa.int64() if self.dataset.schema.field(name).type == pa.int32() else pa.int32()
        self.dataset.alter_columns({"path": name, "data_type": type})

    def overwrite(self, reorder=False):
        """Most rows come back as they were."""
        kept = self.dataset.to_table().slice(2)
        rows = pa.concat_tables([kept, self._rows(self._new_ids(2))])
        rows = rows.select(rows.column_names[::-1]) if reorder else rows
        self.dataset = lance.write_dataset(rows, self.dataset, mode="overwrite", max_rows_per_file=6)

    def overwrite_reordered(self):
        self.overwrite(reorder=True)

    def restore(self):
        versions = [version["version"] for version in self.dataset.versions()]
        self.dataset.checkout_version(self.random.choice(versions[-8:])).restore()

    def compact(self, **options):
        size = self.random.choice([6, 12, 1000])
        try:
            self.dataset.optimize.compact_files(target_rows_per_fragment=size, **options)
        except (OSError, ValueError) as error:
            # Once a compaction has put off remapping an index, Lance 15 has later ones put it off too.
            if "pending remaps" not in str(error):
                raise
            self.dataset.optimize.compact_files(target_rows_per_fragment=size, defer_index_remap=True)

    def compact_deferred(self):
        self.compact(defer_index_remap=not self._options["enable_stable_row_ids"])

    def create_index(self):
        self.dataset.create_scalar_index("id", "BTREE", name="by_id")

    def optimize_indices(self):
        self.dataset.optimize.optimize_indices()

    def drop_index(self):
        self.create_index()
        self.dataset.drop_index("by_id")

    def configure(self):
        self.dataset.update_config({"step": str(len(self.done))})
        self.dataset.update_schema_metadata({"step": str(len(self.done))})
        self.dataset.update_field_metadata({"text": {"step": str(len(self.done))}})

    def _rewrite(self, fragment: LanceFragment, rows, on):
        updated, fields = fragment.update_columns(rows, left_on=on)
        operation = Operation.Update([], [updated], [], fields, update_mode="rewrite_columns")
        self.dataset = commit(self.dataset, operation)

    def _merge(self):
        # Compacting a branch can break its index, and a merge through that would repeat keys.
        return self.dataset.merge_insert("id").use_index(False)

    def _mixed(self):
        """A row as it is, some with new values, and new ones."""
        same, *others = self._some(4)
        as_it_is = self.dataset.to_table(filter=self._among([same]), use_scalar_index=False)
        return pa.concat_tables([as_it_is, self._rows([*others, *self._new_ids(2)])])

    def _ids(self):
        return self.dataset.to_table(columns=["id"])["id"].to_pylist()

    def _some(self, most=3):
        ids = sorted(self._ids())
        return self.random.sample(ids, min(len(ids), self.random.randint(1, most)))

    def _fragment(self):
        return self.random.choice(self.dataset.get_fragments())

    def _values(self):
        return [name for name in self.dataset.schema.names if name not in ("id", "part")]

    def _integers(self):
        return [name for name in self._values() if pa.types.is_integer(self.dataset.schema.field(name).type)]

    def _column(self):
        return self.random.choice(self._values())

    def _new_ids(self, count):
        """Out of order, and of both signs."""
        self._next_id += count
        return [n * 37 % 1009 - 500 for n in range(self._next_id - count, self._next_id)]

    def _new_name(self):
        """One that was dropped, if there is any."""
        self._next_name += 1
        free = [name for name in ("n", "c1", "c2", "c3") if name not in self.dataset.schema.names]
        return free[0] if free else f"k{self._next_name}"

    @staticmethod
    def _among(ids):
        return f"id + 0 IN ({', '.join(map(str, ids))})"  # Not through an index, as above.

    def _rows(self, ids, schema=None):
        schema = schema or self.dataset.schema
        rows = [{field.name: self._value(field.type) for field in schema} for _ in ids]
        keyed = [
            row | {"id": id, "part": _PARTS[id % len(_PARTS)]} for id, row in zip(ids, rows, strict=True)
        ]
        return pa.Table.from_pylist(keyed, schema)

    def _value(self, type):
        choose = self.random.choice
        if pa.types.is_struct(type):
            return choose([None, *[{field.name: self._value(field.type) for field in type}] * 3])
        if pa.types.is_fixed_size_list(type):
            return choose([None, *([0.5] * (type.list_size - 1) + [x] for x in (0.0, -0.0, float("nan")))])
        if pa.types.is_list(type):
            return choose([None, [], [None], ["a"], ["a", "b"]])
        if pa.types.is_floating(type):
            return choose([None, 0.0, -0.0, float("nan"), float("inf")])
        return choose([None, 0, 1] if pa.types.is_integer(type) else [None, "", "a"])
