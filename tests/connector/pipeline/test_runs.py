"""A backlog that is published in runs gives the same bytes as one that is published commit by commit."""

import random
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.pipeline import runs
from omnifeed.store import clock
from omnifeed.store.errors import OmnifeedError
from tests.simulation.history import Table
from tests.support.memory import InMemory
from tests.support.registry import StandInRegistry
from tests.support.tables import merge, restore, write
from tests.support.writer import GraphWriter

FROM_THE_START = {"start": "after:1", "source.key": ["id"]}
HASHED = {"select.hash": ["*.secret"], "select.hash_key": "a key that is long enough for the tests"}


class Recording(InMemory):
    """It also keeps the order of records across topics, which standard output shows."""

    def __init__(self, source, settings, max_bytes=None):
        super().__init__(source, settings)
        self.max_bytes, self.records, self.error, self.sizes = max_bytes, [], None, []

    def catch_up(self, **options):
        with patch.object(clock, "time_ns", lambda: 1_700_000_000 * 10**9):
            try:
                for step in self.steps(**options):
                    self.sizes.append(step.commits)
            except OmnifeedError as error:
                self.error = f"{type(error).__name__}: {error}"
        return self

    @property
    def commits_in_runs(self):
        return sum(size for size in self.sizes if size > 1)

    def _append(self, topic, key, value, partition=0):
        super()._append(topic, key, value, partition)
        if topic != "crm.checkpoint":
            self.records.append((topic, partition, key, value))

    def open_topics(self, names, *, keyless=False):
        return [(replace(topic, partitions=3), used) for topic, used in super().open_topics(names)]


def both_ways(source, settings, max_bytes=None, **options):
    """Returns the connector that published runs, once it is shown to agree with one that did not."""

    def publish():
        with ExitStack() as stack:
            chosen = dict(settings)
            if "avro" in chosen.get("format", ""):
                stack.enter_context(patch("ssl.SSLContext.load_verify_locations"))
                chosen["schema_registry.url"] = stack.enter_context(StandInRegistry()).url
            return Recording(source, chosen, max_bytes).catch_up(**options)

    in_runs = publish()
    with patch.object(runs, "are_possible", lambda _: False):
        singly = publish()
    assert singly.records, singly.error
    assert not singly.commits_in_runs
    assert in_runs.error == singly.error
    assert in_runs.records == singly.records
    assert in_runs.committed == singly.committed
    assert sum(in_runs.sizes) == sum(singly.sizes)
    return in_runs


class Unusual(Table):
    def write_the_same(self):
        merge(self._path, self._dataset.to_table(filter=self._some()))

    def change_a_secret(self):
        self._dataset.update({"secret": f"'another {next(self._numbers)}'"}, self._some())

    def undo(self):
        restore(self._path, max(self._dataset.version - 2, 1))

    def overwrite(self):
        """Lance then uses the ids of fragments again."""
        write(self._path, self._rows([*self._some_ids(), next(self._ids)]), "overwrite")

    def add_lasting_files(self):
        """The evidence for hidden values notes a table's first files, so a run ends wherever those change."""
        write(self._path, self._rows([-1, -2, -3, -4]), max_rows_per_file=1)

    def _some_ids(self):
        return [id for id in super()._some_ids() if id >= 0] or [0]

    def patch_in_place(self):
        merge(self._path, {"id": self._some_ids()[:1], "n": [next(self._numbers)]})


CALM = ("insert", "upsert", "update", "delete", "write_the_same", "change_a_secret")


def played(path, seed, operations):
    """These operations in a seeded order, between calm ones."""
    rng = random.Random(seed)
    table = Unusual(path / "t.lance", rng)
    mixed = [*CALM, *operations]
    for operation in ("add_lasting_files", *rng.sample(CALM * 2, 10), *rng.sample(mixed, len(mixed))):
        table.play(operation)
    return path / "t.lance"


@pytest.fixture(scope="module", params=[1, 2])
def table(request, tmp_path_factory):
    return played(tmp_path_factory.mktemp("table"), request.param, ("compact", "undo", "overwrite") * 2)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Each commit changes one to three types."""
    rng, values = random.Random(1), {"secret": pa.string(), "scores": pa.list_(pa.float32(), 2)}
    writer = GraphWriter(
        tmp_path_factory.mktemp("graph") / "g.omni",
        {"Person": values, "City": values},
        {"LivesIn": ("Person", "City", values)},
    )

    def rows(name):
        ends = {"src": "a", "dst": rng.choice("ab")} if name == "LivesIn" else {}
        return [
            {
                "id": id,
                "secret": rng.choice(['a "b"', "é", None]),
                "scores": rng.choice([None, [1, 0.5]]),
                **ends,
            }
            for id in rng.sample("abcdef", rng.randint(1, 3))
        ]

    writer.commit(upsert={name: rows(name) for name in writer.datasets})
    for number in range(14):
        names = rng.sample(list(writer.datasets), rng.randint(1, 3))
        if number % 3 == 2:
            writer.commit(delete={name: rng.sample("abcdef", 2) for name in names})
        else:
            writer.commit(upsert={name: rows(name) for name in names})
        if number == 8:
            writer.optimize(index=False)
    return writer.path


FORMATS = ["debezium", "debezium-schema", "debezium-avro", "upsert", "upsert-avro", "omnigraph"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_table_has_the_same_records_in_every_format(table, format):
    assert both_ways(table, FROM_THE_START | {"format": format}).commits_in_runs >= 18


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_has_the_same_records_in_every_format(graph, format):
    assert both_ways(graph, {"start": "beginning", "format": format}).commits_in_runs >= 14


@pytest.mark.parametrize(
    "settings",
    [
        {"select.where.t": "tag != 'a'"},
        {"select.where.t": "tag != 'a'", "select.exclude_properties": ["t.tag"]},
        {"select.exclude_properties": ["t.secret"]},
        {"select.mask": ["t.secret"]},
        HASHED,
        {"select.ops": ["insert", "delete"]},
        {"select.ops": ["update"]},
        {"on_duplicate_key": "keep_one"},
        {"on_duplicate_key": "unchecked"},
        {"source.key": ["tag", "id"]},
        {"source.key": ["tag", "id"], "kafka.partition_by.t": ["tag"]},
    ],
    ids=str,
)
def test_the_settings_apply_inside_runs(table, settings):
    assert both_ways(table, FROM_THE_START | settings).commits_in_runs


@pytest.mark.parametrize(
    "settings", [{"source.key": "none"}, {"strategy": "full"}, {"kafka.partition_by.t": ["tag"]}], ids=str
)
def test_what_no_run_can_take_goes_commit_by_commit(table, settings):
    assert not both_ways(table, FROM_THE_START | settings).commits_in_runs


@pytest.mark.parametrize("settings", [{"select.types": ["Person"]}, HASHED], ids=str)
def test_a_graphs_rules_apply_inside_runs(graph, settings):
    assert both_ways(graph, {"start": "beginning"} | settings).commits_in_runs >= 14


def test_a_run_fits_one_kafka_transaction(table):
    connector = InMemory(table, FROM_THE_START | {"kafka.max_transaction_events": 20})
    steps = [step for step in connector.steps() if step.commits > 1]
    assert len(steps) > 1
    for step in steps:
        assert step.whole and not step.checkpoint.unfinished
        assert sum(len(record.rows) for record in step.records if hasattr(record, "rows")) <= 20


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_runs_end_at_changes_of_schema_and_go_on_after_them(tmp_path, seed):
    odd = ("add_null_column", "add_computed_column", "rename_column", "drop_column", "patch_in_place")
    table = played(tmp_path, seed, ("compact", *odd))
    connector = both_ways(table, FROM_THE_START | {"select.mask": ["t.secret"]})
    assert connector.commits_in_runs and connector.error is None


@pytest.mark.parametrize("key", ["_rowid", "owner.id"])
def test_row_ids_and_nested_values_are_read_from_the_fragments_of_a_run(tmp_path, key):
    path = tmp_path / "t.lance"
    for id in range(5):
        rows = {
            "owner": [{"id": 2 * id, "tags": ["a"]}, {"id": 2 * id + 1, "tags": None}],
            "n": [id, -id - 1],
            "kind": pa.array([f"kind {id}", None]).dictionary_encode(),
        }
        schema = pa.table(rows).schema
        schema = schema.set(0, schema.field(0).with_nullable(False))
        write(path, pa.table(rows, schema), enable_stable_row_ids=True)
    lance.dataset(path).update({"n": "99"}, "n IN (1, -3)")
    lance.dataset(path).delete("n IN (0, 99)")
    assert both_ways(path, FROM_THE_START | {"source.key": [key]}).commits_in_runs == 6


def appends(path, ids, **columns):
    for id in ids:
        write(path, {"id": pa.array([id], pa.int64()), "text": ["short"], **columns})


FAULTS = {
    "a key of an old row": lambda path: appends(path, [0]),
    "a key of a row of the run": lambda path: appends(path, [3]),
    "one key twice": lambda path: write(path, {"id": [50, 50], "text": ["a", "b"]}),
    "a null key": lambda path: appends(path, [None]),
    "a large row": lambda path: appends(path, [50], text=["x" * 9000]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_inside_a_run_is_met_at_its_own_commit(tmp_path, fault):
    path = tmp_path / "t.lance"
    appends(path, range(6))
    FAULTS[fault](path)
    appends(path, range(6, 9))
    halted = both_ways(path, FROM_THE_START, max_bytes=4000)
    assert halted.error and halted.committed.offsets["/"].commit.version == 6
    lenient = {"on_duplicate_key": "keep_one", "on_bad_row": "dead_letter"}
    assert both_ways(path, FROM_THE_START | lenient, max_bytes=4000).error is None


def test_a_delete_that_leaves_another_row_of_its_key_halts(tmp_path):
    path = tmp_path / "t.lance"
    write(path, {"id": [0, 0], "text": ["a", "b"]})
    appends(path, range(1, 6))
    lance.dataset(path).delete("text = 'a'")
    assert "kept another" in both_ways(path, FROM_THE_START).error


def test_a_hidden_column_that_trades_names_inside_a_backlog_stays_hidden(tmp_path):
    path = tmp_path / "t.lance"
    appends(path, range(6), secret=["hidden value"])
    for old, new in (("secret", "spare"), ("text", "secret"), ("spare", "text")):
        lance.dataset(path).alter_columns({"path": old, "name": new})
    for id in range(6, 12):
        write(path, {"id": [id], "secret": ["short"], "text": ["hidden value"]})
    connector = both_ways(path, FROM_THE_START | {"select.mask": ["t.secret"]})
    assert connector.commits_in_runs
    assert not any(b"hidden value" in (value or b"") for *_, value in connector.records)


def test_a_run_ends_before_a_gap(tmp_path):
    path = tmp_path / "t.lance"
    appends(path, range(14))
    for version in (*range(1, 7), *range(9, 14)):
        lance.dataset(path).tags.create(f"v{version}", version)
    lance.dataset(path).cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)
    assert both_ways(path, FROM_THE_START).commits_in_runs == 5
    assert both_ways(path, FROM_THE_START | {"on_gap": "diff"}).commits_in_runs >= 10


def test_a_damaged_file_halts_at_its_own_commit(tmp_path):
    path = tmp_path / "t.lance"
    appends(path, range(9))
    damaged = lance.dataset(path).get_fragments()[5].data_files()[0].path
    (path / "data" / damaged).write_bytes(b"damaged")
    connector = both_ways(path, FROM_THE_START)
    assert connector.error and connector.committed.offsets["/"].commit.version == 5


def test_a_large_commit_goes_alone_between_two_runs(tmp_path):
    path = tmp_path / "t.lance"
    appends(path, range(6))
    write(path, {"id": range(100, 1100), "text": ["a"] * 1000})
    appends(path, range(6, 12))
    assert [size for size in both_ways(path, FROM_THE_START).sizes if size] == [5, 1, 6]


def test_rows_that_are_far_larger_than_their_files_go_commit_by_commit(tmp_path):
    path = tmp_path / "t.lance"
    appends(path, range(6))
    with patch("omnifeed.feed.diff.runs._MOST_DECODED_BYTES", 10):
        assert not both_ways(path, FROM_THE_START).commits_in_runs


def test_object_storage_gives_the_same_records(s3, name, graph, table):
    options = {"source.storage_options": s3.reader.storage_options}
    graph_uri, table_uri = s3.upload(graph, f"{name}/g.omni"), s3.upload(table, f"{name}/t.lance")
    assert both_ways(graph_uri, options | {"start": "beginning"}).commits_in_runs >= 14
    assert both_ways(table_uri, options | FROM_THE_START).commits_in_runs >= 18
