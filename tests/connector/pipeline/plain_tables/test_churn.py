"""A folder whose tables are written, cleaned up, dropped and made again between any two steps.

Set HISTORY_SEEDS to try more histories.
"""

import os
import random
import shutil
from datetime import timedelta
from itertools import islice

import lance
import pyarrow as pa
import pytest

from omnifeed.connector.sinks.sink import EventBatch
from omnifeed.store.errors import Unreachable
from tests.support.memory import InMemory
from tests.support.tables import merge, restore, write


class Churn:
    """The table `z` always exists, so that the folder does."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.log = folder, random.Random(seed), []
        write(folder / "z.lance", {"id": [0], "v": [0]})

    def step(self):
        path = self.folder / f"{self.random.choice('ab')}.lance"
        actions = [
            *[self.upsert] * 4,
            self.delete,
            self.restore,
            self.clean,
            self.drop,
            self.remake,
            self.rekey,
        ]
        action = self.random.choice(actions) if path.exists() else self.create
        self.log.append(f"{action.__name__} {path.stem}")
        action(path)

    def create(self, path):
        write(path, self._rows(pa.int64()))

    def upsert(self, path):
        merge(path, self._rows(lance.dataset(path).schema.field("id").type))

    def delete(self, path):
        lance.dataset(path).delete(f"v = {self.random.randrange(3)}")

    def restore(self, path):
        restore(path, self.random.choice(lance.dataset(path).versions())["version"])

    def clean(self, path):
        self.upsert(path)
        lance.dataset(path).cleanup_old_versions(timedelta(0))

    def drop(self, path):
        shutil.rmtree(path)

    def remake(self, path):
        self.drop(path)
        self.create(path)

    def rekey(self, path):
        write(path, self._rows(self.random.choice([pa.int64(), pa.string()])), "overwrite")

    def _rows(self, type):
        ids = self.random.sample(range(8), 4)
        return {"id": pa.array(ids).cast(type), "v": [self.random.randrange(3) for _ in ids]}


@pytest.mark.parametrize("seed", range(4 * int(os.environ.get("HISTORY_SEEDS", "1"))))
@pytest.mark.slow
def test_the_topics_end_up_equal_to_the_tables(tmp_path, seed):
    churn = Churn(tmp_path, seed)
    chance, start = churn.random, ["snapshot", "beginning"][seed % 2]
    settings = {
        "source.key": ["id"],
        "on_gap": "resnapshot",
        "kafka.max_transaction_events": 2,
        "start": start,
    }
    connector = InMemory(tmp_path, settings)
    for _ in range(5):
        for _ in range(chance.randrange(4)):
            churn.step()
        chosen = {"select.exclude_types": ["a*"]} if chance.random() < 0.2 else {}
        churn.log.append(f"start {chosen}")
        try:
            for _ in islice(connector.steps(chosen), chance.randrange(1, 12)):
                churn.log.append("step")
                if chance.random() < 0.3:
                    churn.step()
        except Unreachable:  # A table went while it was being read, and the service would try again.
            churn.log.append("unreachable")
    connector.run()
    published = connector.published.check()
    for name in "ab":
        path = tmp_path / f"{name}.lance"
        if not path.exists() and name == "a" and any("exclude" in entry for entry in churn.log):
            continue  # The topic of a table that went while it was excluded is left as it is.
        rows = lance.dataset(path).to_table().to_pylist() if path.exists() else []
        assert published.replay(f"table.{name}") == {row["id"]: row for row in rows}, ", ".join(churn.log)


def test_a_dropped_table_excluded_before_its_deletes_are_out_is_reconciled_when_it_returns(tmp_path):
    Churn(tmp_path, 0)
    path = tmp_path / "a.lance"
    write(path, {"id": [1, 2, 3]})
    settings = {"source.key": ["id"], "on_gap": "resnapshot", "kafka.max_transaction_events": 1}
    connector = InMemory(tmp_path, settings)
    connector.run()
    shutil.rmtree(path)
    next(step for step in connector.steps() if any(isinstance(record, EventBatch) for record in step.records))
    connector.run({"select.exclude_types": ["a*"]})
    write(path, {"id": [9]})
    connector.run()
    assert connector.published.check().replay("table.a") == {9: {"id": 9}}
