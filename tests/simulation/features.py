"""Each feature's settings, the operations that try it, and its check. A check knows nothing of the scenario."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from tests.simulation.history import LONG, SECRET, WRITES, History
from tests.simulation.kafka.partitioners import murmur2
from tests.simulation.oracle import Replay
from tests.support.registry import StandInRegistry, reader
from tests.support.topics import Published

PARTITIONS = 3
# Transactions are so small that snapshots and most commits span several.
BASE = {"source.key": ["id"], "kafka.partitions": PARTITIONS, "kafka.max_transaction_events": 3}


class Plain:
    """A keyed table under the default settings. The other features say how they differ from it."""

    operations = WRITES
    keyless = gaps = False

    @contextmanager
    def settings(self) -> Iterator[dict]:
        """What to add to `BASE`. The check must run inside this context."""
        yield self.chosen()

    def chosen(self) -> dict:
        return {}

    def image(self, row: dict) -> dict | None:
        """What the topic shows of a row. None if it is left out."""
        return row

    def check(self, published: Published, history: History) -> None:
        """For a connector that has caught up with each act in turn."""
        published.check(interleaved=True)
        for name, table in history.tables.items():
            versions = {at: list(filter(None, map(self.image, rows))) for at, rows in table.versions.items()}
            Replay(versions, keyless=self.keyless, gaps=self.gaps).judge(published.data[f"table.{name}"])


class Filters(Plain):
    def chosen(self):
        return {"select.where": dict.fromkeys("ab", "tag != 'a'")}

    def image(self, row):
        return row if row["tag"] != "a" else None


class Masks(Plain):
    def chosen(self):
        return {"select.mask": ["*.secret"]}

    def image(self, row):
        return row | {"secret": "****"}

    def check(self, published, history):
        for topic, records in published.topics.items():
            for record in records:
                assert SECRET.encode() not in (record.key or b"") + (record.value or b""), (
                    f"a leak in {topic}"
                )
        super().check(published, history)


class Avro(Plain):
    operations = (*WRITES, "add_null_column")

    @contextmanager
    def settings(self):
        with StandInRegistry() as registry, reader(registry.url) as self._decode:
            yield {"format": "debezium-avro", "schema_registry": {"url": registry.url}}

    def check(self, published, history):
        for records in published.data.values():
            records[:] = [replace(r, key=self._as_json(r.key), value=self._as_json(r.value)) for r in records]
        super().check(published, history)

    def _as_json(self, data):
        assert data is None or data.startswith(b"\0"), "a record is not Avro"
        return data and json.dumps(self._decode(data)).encode()


class Keyless(Plain):
    operations = ("insert", "repeat_rows", "update", "delete", "compact")
    keyless = True

    def chosen(self):
        return {"source.key": "none"}


class DeadLetters(Plain):
    operations = ("insert", "upsert", "oversize", "insert_null_key", "delete", "compact")

    def chosen(self):
        # A row that is only a little too large would also get a delete, in case it had once fitted.
        return {"on_bad_row": "dead_letter", "kafka.topic_config": {"max.message.bytes": len(LONG) // 2}}

    def image(self, row):
        return None if row["id"] is None or row["secret"] == LONG else row

    def check(self, published, history):
        super().check(published, history)
        expected = Counter()
        for name, table in history.tables.items():
            for at, rows in table.versions.items():
                new = [row for row in rows if row not in table.versions.get(at - 1, ())]
                expected.update((name, str(at), row["id"]) for row in new if not self.image(row))
        letters = published.values("dead-letter")
        found = Counter((letter["table"], letter["commit_id"], letter["key"]["id"]) for letter in letters)
        assert found == expected, "each bad row must have one dead letter"


class Routing(Plain):
    def chosen(self):
        return {"kafka.partition_by": {name: ["tag"] for name in "ab"}}

    def check(self, published, history):
        super().check(published, history)
        for records in published.data.values():
            tags = {}
            for record in records:
                if event := record.json():
                    tags[record.key] = (event["after"] or event["before"])["tag"]
                hashed = murmur2(json.dumps([tags[record.key]]).encode())
                assert record.partition == hashed % PARTITIONS, f"{record.key} is in the wrong partition"


class Gaps(Plain):
    operations = (*WRITES, "clean_up")
    gaps = True

    def __init__(self, policy: str) -> None:
        self._policy = policy

    def chosen(self):
        return {"on_gap": self._policy}

    def check(self, published, history):
        super().check(published, history)
        assert any(event["source"].get("reason") == "gap" for event in published.events()), "no gap was met"


class SchemaChanges(Plain):
    operations = (
        "upsert",
        "delete",
        "add_null_column",
        "add_computed_column",
        "rename_column",
        "drop_column",
    )

    def check(self, published, history):
        super().check(published, history)
        for name, table in history.tables.items():
            # A consumer that ignores the schema records must also end up with the columns' present names.
            held = published.replay(f"table.{name}").values()
            assert _by_id(held) == _by_id(table.versions[max(table.versions)]), "a row has old columns"
            had = _without_repeats(list(rows[0]) for rows in table.versions.values())
            schemas = [schema for schema in published.values("schema") if schema["type"]["name"] == name]
            announced = [[column["name"] for column in schema["columns"]] for schema in schemas]
            assert announced == had, "each change of schema must be announced once"


def _by_id(rows):
    return {row["id"]: {name: value for name, value in row.items() if value is not None} for row in rows}


def _without_repeats(values):
    return [value for value, _ in groupby(values)]


FEATURES = {
    "plain": Plain(),
    "filters": Filters(),
    "masks": Masks(),
    "avro": Avro(),
    "keyless": Keyless(),
    "dead letters": DeadLetters(),
    "routing": Routing(),
    "gaps, compared": Gaps("diff"),
    "gaps, snapshot": Gaps("resnapshot"),
    "schema changes": SchemaChanges(),
}
