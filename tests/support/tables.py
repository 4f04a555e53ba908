"""Writes plain Lance tables, reads their changes, and diffs them by brute force.

    brute_force(state(path, 3, ["id"]), state(path, 9, ["id"]))

Overlays need the variable `OVERLAYS` in the writer's environment.
"""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import lance
import pyarrow as pa
from lance import LanceOperation as Operation
from lance.file import LanceFileWriter
from lance.fragment import DataFile

from omnifeed.connector.pipeline.pipeline import Pipeline
from omnifeed.connector.settings.model import Settings
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.feed import Op
from tests.support.cli import omnifeed
from tests.support.memory import Collecting, catch_up

OVERLAYS = "LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES"


def write(path, rows, mode="append", **options):
    """Makes the table if there is none. `rows` is a table, or columns by name."""
    mode = mode if Path(path).exists() else "create"
    return lance.write_dataset(pa.table(rows), path, mode=mode, **options)


def merge(path, rows, on="id"):
    """An upsert."""
    builder = lance.dataset(path).merge_insert(on).when_matched_update_all().when_not_matched_insert_all()
    builder.execute(pa.table(rows))


def restore(path, version):
    lance.dataset(path, version=version).restore()


def commit(dataset, operation):
    return lance.LanceDataset.commit(dataset, operation, read_version=dataset.version)


def data_file(dataset, rows):
    """Writes some of the table's columns to a new file, which no version lists yet."""
    name = f"{uuid.uuid4().hex}.lance"
    with LanceFileWriter(f"{dataset.uri}/data/{name}", version=dataset.data_storage_version) as writer:
        writer.write_batch(pa.table(rows))
    return DataFile.create(dataset, name)


def overlay(dataset, fragment_id, offsets, rows):
    file = Operation.DataOverlayFile(data_file(dataset, rows), offsets)
    return commit(dataset, Operation.DataOverlay([Operation.DataOverlayGroup(fragment_id, [file])]))


def replace_file(dataset, fragment_id, rows):
    group = Operation.DataReplacementGroup(fragment_id, data_file(dataset, rows))
    return commit(dataset, Operation.DataReplacement([group]))


@dataclass
class State:
    """A version as pylance reads it: rows by key, and each column's field id and type."""

    rows: dict
    columns: dict


def state(path, version, key):
    dataset = lance.dataset(path).checkout_version(version)
    rows = dataset.to_table(with_row_id=key == ["_rowid"]).to_pylist()
    by_key = {tuple(row[name] for name in key): row for row in rows}
    assert len(by_key) == len(rows), "the writer repeated a key"
    fields = dataset.lance_schema.fields()
    return State(by_key, {f.name(): (f.id(), dataset.schema.field(f.name()).type) for f in fields})


def exact(value):
    """Tells 0.0 from -0.0 and from 0, and takes NaN for equal to itself."""
    return repr(sorted(value.items()) if isinstance(value, dict) else value)


def brute_force(old, new):
    """(op, key, before, after) in key order. Dropping or renaming a column changes no row."""
    left_over = {mark: name for name, mark in old.columns.items() if name not in new.columns}
    former = {
        name: name if name in old.columns else left_over.get(mark) for name, mark in new.columns.items()
    }
    changes = []
    for key in sorted(old.rows.keys() | new.rows.keys()):
        before, after = old.rows.get(key), new.rows.get(key)
        if before and after and all(repr(before.get(was)) == repr(after[now]) for now, was in former.items()):
            continue
        op = "insert" if before is None else "delete" if after is None else "update"
        changes.append((op, key, exact(before), exact(after)))
    return changes


def listed(emits):
    """Emits in the form of `brute_force`."""
    changes = []
    for emit in emits:
        for row in emit.to_table().to_pylist():
            changes.append((row["op"], tuple(row["key"].values()), exact(row["before"]), exact(row["after"])))
        assert set(emit.ops) <= set(Op)
    return changes


def changes(path, *arguments, key=("id",), settings=None, status=0):
    """`omnifeed changes`. An empty `key` leaves the choice to the table."""
    return omnifeed(
        "changes", path, *arguments, settings={"source.key": key, **(settings or {})}, status=status
    )


def summary(events, key="id"):
    """Debezium events as words such as `u1`."""
    return " ".join(f"{event['op']}{(event['after'] or event['before'])[key]}" for event in events)


class Polled:
    """A pipeline without Kafka, whose polls the test times."""

    def __init__(self, path, watcher=None, **settings):
        settings = Settings.model_validate({"source": {"uri": str(path), "key": ["id"]}, **settings})
        self._batches = []
        self._pipeline = Pipeline(
            settings,
            settings.open_source(),
            None,
            Collecting(settings, self._batches.append),
            Metrics("t"),
            watcher=watcher,
        )
        self.poll = self._pipeline.poll

    def events(self, *, poll=True):
        """Those of a new poll, or of the last one."""
        if poll:
            catch_up(self._pipeline)
        while self._pipeline.step():
            pass
        batches, self._batches[:] = list(self._batches), []
        return [json.loads(value) for batch in batches for value in batch.values.to_pylist()]
