"""Whatever befalls the tables of a shared topic, in any order, the topic ends up equal to them."""

import json
import random
import shutil
from datetime import timedelta

import lance
import pytest

from tests.connector.catalog.test_topic_template import delete_topics
from tests.connector.ops.test_verify import differences, produce
from tests.connector.pipeline.test_shared_topics import KEYED, held
from tests.support.cli import Connector
from tests.support.kafka import read_topic
from tests.support.tables import merge, write


class World:
    """Three tables with the same ids in one topic. Each public method is something that can happen to them."""

    TABLES = ("a", "ab", "b")

    def __init__(self, folder, model, name, seed):
        self._folder, self._model, self._rng = folder, model, random.Random(seed)
        settings = {"on_gap": ("diff", "resnapshot")[seed % 2], "snapshot.incremental": seed % 4 < 2}
        self._connector = Connector(folder, model.brokers, name, KEYED | settings)
        self._topic = f"{name}.all"
        for table in self.TABLES:
            write(self._path(table), self._rows(table, range(4)))
        self._connector.once()

    def write(self, table):
        rows = self._rows(table, self._rng.sample(range(8), 3), lance.dataset(self._path(table)).schema)
        merge(self._path(table), rows)
        lance.dataset(self._path(table)).delete(f"id = {self._rng.randrange(8)}")

    def rename_a_column(self, table):
        """Other tables have a column of the same name."""
        dataset = lance.dataset(self._path(table))
        was = dataset.schema.names[1]
        dataset.alter_columns({"path": was, "name": f"{was}x"})

    def lose_versions(self, table):
        self.write(table)
        lance.dataset(self._path(table)).cleanup_old_versions(timedelta(0), delete_unverified=True)

    def drop_and_make_again(self, table):
        shutil.rmtree(self._path(table))
        self._connector.once()
        assert f"table.{table}" not in held(self._connector)
        write(self._path(table), self._rows(table, range(2, 5)))

    def repair(self, _):
        expected = self._damage()
        assert differences(self._connector, "--repair", status=0) == expected

    def resnapshot(self, table):
        self._damage([table])
        self._connector("resnapshot", table)

    def reset(self, table):
        self._damage([table])
        self._connector("reset", "--to", "snapshot", "--yes")

    def lose_the_checkpoint(self, table):
        self.write(table)
        delete_topics(self._model.brokers, f"{self._connector.name}.checkpoint")
        self._connector("reset", "--to", "snapshot", "--yes")

    def lose_the_topic(self, _):
        delete_topics(self._model.brokers, self._topic)
        self._connector("resnapshot", self._topic)

    def compact(self, _):
        self._model.compact(keep_tombstones=False)

    def check(self):
        self._connector.once()
        assert held(self._connector) == self._tables()
        assert differences(self._connector, status=0) == {}

    def _damage(self, tables=TABLES):
        """Returns how many keys of each table are then missing, extra and differing."""
        records = read_topic(self._model.brokers, self._topic)
        for table in tables:
            *_, event = (r.json() for r in records if r.value and r.json()["source"]["table"] == table)
            keys = [f'{{"_type":"table.{table}","id":{id}}}'.encode() for id in self._rng.sample(range(9), 3)]
            wrong = json.dumps(event | {"after": {"id": -1}}).encode()
            produce(
                self._model.brokers, self._topic, [(key, self._rng.choice([None, wrong])) for key in keys]
            )
        topic, counts = held(self._connector), {}
        for type, rows in self._tables().items():
            has = topic.get(type, {})
            differing = sum(has[id] != rows[id] for id in has.keys() & rows.keys())
            counts[type.removeprefix("table.")] = len(rows.keys() - has), len(has.keys() - rows), differing
        return {table: each for table, each in counts.items() if any(each)}

    def _tables(self):
        rows = {table: lance.dataset(self._path(table)).to_table().to_pylist() for table in self.TABLES}
        return {f"table.{table}": {row["id"]: row for row in rows[table]} for table in rows}

    def _path(self, table):
        return self._folder / f"{table}.lance"

    def _rows(self, table, ids, schema=None):
        column = schema.names[1] if schema else "v"
        return {"id": list(ids), column: [f"{table}{self._rng.random()}" for _ in ids]}


@pytest.mark.parametrize("seed", [0, 3])
def test_whatever_happens_the_topic_equals_the_tables(tmp_path, kafka, name, seed):
    if not hasattr(kafka, "compact"):
        pytest.skip("only the model of Kafka compacts on demand")
    world, rng = World(tmp_path, kafka, name, seed), random.Random(seed)
    happenings = [each for each in vars(World) if each.islower() and each[0] != "_" and each != "check"]
    for happening in rng.sample(happenings, len(happenings)):
        getattr(world, happening)(rng.choice(World.TABLES))
        world.check()
