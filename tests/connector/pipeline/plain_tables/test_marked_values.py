"""Marks the hidden values, moves them about with every Lance operation, and looks for the mark in all that comes out."""

import logging
import random
import shutil
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.subscriber.subscription import subscribe
from omnifeed.store import OmnifeedError
from tests.support.cli import omnifeed
from tests.support.memory import InMemory

MARK = "MARKED"
NAMES = ["email", "name", "note", "other"]
RULES = [
    {"mask": ["t.email", "t.meta.phone"]},
    {"hash": ["t.email", "t.meta.phone"], "hash_key": "a long key"},
    {"exclude_properties": ["*.email", "*.*.phone"]},
    {"properties": ["t.name", "t.meta.city"]},
]


class Writer:
    """It never writes a marked value into a column that is public by every sign, which no reader could tell."""

    def __init__(self, folder, chance):
        self.path, self.chance, self._last_id = folder / "t.lance", chance, 2
        meta = [{"phone": MARK, "city": "Oslo"}] * 2
        lance.write_dataset(
            pa.table({"id": [1, 2], "email": [MARK] * 2, "name": ["Ada"] * 2, "meta": meta}), self.path
        )
        self._marked_by_schema = {}
        self.is_telltale()

    @property
    def table(self):
        return lance.dataset(self.path)

    def is_telltale(self):
        """False once the same names, types, order and ids have held the marks in other places."""
        marked = str(self.table.head(1).drop_columns("id").to_pylist())
        return self._marked_by_schema.setdefault(str(self.table.lance_schema), marked) == marked

    def _column(self):
        return self.chance.choice(self.table.schema.names[1:])

    def _free_name(self):
        names = self.table.schema.names
        return self.chance.choice([name for name in [*NAMES, f"c{self.table.version}"] if name not in names])

    def _overwrite(self, rows):
        lance.write_dataset(rows, self.path, mode="overwrite")

    def append(self):
        self._last_id += 1
        self.table.insert(self.table.head(1).set_column(0, self.table.schema.field(0), [[self._last_id]]))

    def compact(self):
        self.append()
        self.table.optimize.compact_files()

    def rename(self):
        self.table.alter_columns({"path": self._column(), "name": self._free_name()})

    def trade(self):
        first, second = self._column(), self._column()
        if first != second:
            self.table.alter_columns({"path": first, "name": "spare"})
            self.table.alter_columns({"path": second, "name": first})
            self.table.alter_columns({"path": "spare", "name": second})

    def trade_fields(self):
        for field in self.table.schema:
            if pa.types.is_struct(field.type):
                for old, new in ("phone", "spare"), ("city", "phone"), ("spare", "city"):
                    self.table.alter_columns({"path": f"{field.name}.{old}", "name": new})

    def cast(self):
        field = self.table.schema.field(self._column())
        if not pa.types.is_struct(field.type):
            change = {
                "path": field.name,
                "data_type": pa.large_string() if field.type == pa.string() else pa.string(),
            }
            self.table.alter_columns(change | self.chance.choice([{}, {"name": self._free_name()}]))

    def add(self):
        self.table.add_columns({self._free_name(): "'public'"})

    def drop(self):
        if len(self.table.schema) > 3:
            self.table.drop_columns([self._column()])

    def restore(self):
        lance.dataset(self.path, version=self.chance.choice(self.table.versions())["version"]).restore()

    def overwrite(self):
        names = self.table.schema.names[1:]
        self._overwrite(self.table.to_table().select(["id", *self.chance.sample(names, len(names))]))

    def retype(self):
        rows, name = self.table.to_table(), self._column()
        self._overwrite(
            rows.set_column(rows.schema.names.index(name), name, [list(map(str, rows[name].to_pylist()))])
        )

    def clean_up(self):
        self.table.cleanup_old_versions(timedelta(0), delete_unverified=True)

    def move(self):
        self.path = shutil.move(self.path, self.path.with_stem(f"{self.chance.choice('az')}{self.path.stem}"))

    def copy(self):
        self.path = shutil.copytree(
            self.path, self.path.with_stem(f"{self.chance.choice('az')}{self.path.stem}")
        )


class CloningWriter(Writer):
    def clone(self):
        to = self.path.with_stem(f"{self.chance.choice('az')}{self.path.stem}")
        self.table.shallow_clone(str(to), self.table.version)
        self.path = to


STEPS = [name for name in vars(Writer) if not name.startswith("_") and name not in ("table", "is_telltale")]


class Readers:
    """A connector and a subscriber. Each halt is part of what comes out."""

    def __init__(self, folder, settings):
        self.connector, self.output = InMemory(folder, settings), []
        self._folder, self._settings, self._position = folder, settings, None

    def catch_up(self):
        try:
            for _ in self.connector.steps(hold_partitions=True):
                if self.connector.pipeline.state.held and not self.connector.pipeline.state.turns:
                    break
        except OmnifeedError as error:
            self.output.append(str(error))
        self.output += [str(record) for records in self.connector.topics.values() for record in records]
        try:
            with subscribe(
                self._folder, position=self._position, follow=False, settings=self._settings
            ) as batches:
                for batch in batches:
                    self.output.append(str(batch.to_table().to_pylist()))
                    self._position = batch.position
                self._position = batches.position
        except OmnifeedError as error:
            self.output.append(str(error))


# The single seeds, here and below, make a table appear without its first versions.
@pytest.mark.parametrize("seed", [*range(40), 282])
def test_no_marked_value_comes_out(tmp_path, caplog, seed):
    caplog.set_level(logging.DEBUG, "omnifeed")
    chance = random.Random(seed)
    writer, select = Writer(tmp_path, chance), RULES[seed % len(RULES)]
    on_gap, start = (
        chance.choice(["stop", "diff", "diff", "resnapshot"]),
        chance.choice(["snapshot", "beginning"]),
    )
    readers = Readers(
        tmp_path, {"source": {"key": ["id"]}, "select": select, "on_gap": on_gap, "start": start}
    )
    readers.catch_up()
    assert "Ada" in readers.output[-1] and "Ada" in str(readers.connector.topics["crm.table.t"])
    look_for_the_mark(writer, readers, STEPS, caplog)


@pytest.mark.parametrize("seed", [*range(12), 90, 93, 106, 121, 155, 298, 342, 362, 366, 370, 381])
def test_no_marked_value_comes_out_of_a_clone_or_after_starting_now(tmp_path, caplog, seed):
    caplog.set_level(logging.DEBUG, "omnifeed")
    chance = random.Random(seed)
    writer, select = CloningWriter(tmp_path, chance), RULES[seed % len(RULES)]
    on_gap = chance.choice(["stop", "diff", "resnapshot"])
    readers = Readers(
        tmp_path, {"source": {"key": ["id"]}, "select": select, "on_gap": on_gap, "start": "now"}
    )
    readers.catch_up()
    writer.append()
    readers.catch_up()
    assert "Ada" in readers.output[-1] and "Ada" in str(readers.connector.topics["crm.table.t"])
    look_for_the_mark(writer, readers, [*STEPS, *["clone"] * 4], caplog)


def look_for_the_mark(writer, readers, kinds, caplog):
    chance = writer.chance
    steps, away = [], chance.choice([0.2, 0.8])
    for step in chance.choices(kinds, k=9):
        getattr(writer, step)()
        if not writer.is_telltale():
            return
        steps.append(step)
        if chance.random() > away:
            readers.catch_up()
            assert MARK not in str(readers.output), steps
    readers.catch_up()
    assert MARK not in str(readers.output) + caplog.text, steps


@pytest.mark.parametrize("seed", range(12))
def test_no_command_shows_it_in_an_older_version(tmp_path, seed):
    """These have no checkpoint, so the rules name the columns that hold the marks at the head."""
    chance = random.Random(seed)
    writer = Writer(tmp_path, chance)
    for step in chance.choices(
        [step for step in STEPS if step not in ("drop", "move", "copy", "restore")], k=6
    ):
        getattr(writer, step)()
    marked = [name for name, value in writer.table.head(1).to_pylist()[0].items() if MARK in str(value)]
    settings = {"source.key": ["id"], "select.mask": [f"t.{name}" for name in marked]}
    versions = [version["version"] for version in writer.table.versions()]
    commands = [
        ["changes"],
        ["log"],
        ["get", "t", 1, "--history"],
        ["diff", chance.choice(versions), versions[-1]],
    ]
    commands += [["export", "--at", version] for version in chance.sample(versions, min(3, len(versions)))]
    for command, *arguments in [*commands, ["export"]]:
        result = omnifeed(command, writer.path, *arguments, settings=settings, status=None)
        assert MARK not in result.stdout + result.messages, (command, arguments)
    assert "****" in result.stdout
