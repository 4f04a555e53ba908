"""Each feature's settings, the operations that try it, and its check. A check knows nothing of the scenario."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

from omnifeed.connector.state.phases import Trigger
from tests.faults import checker
from tests.faults.sources import VIEW
from tests.simulation.branches import GraphBranches, TableBranches
from tests.simulation.history import (
    LONG,
    SECRET,
    WRITES,
    Ask,
    History,
    graph_history,
    linked_history,
    table_history,
)
from tests.simulation.kafka.partitioners import murmur2
from tests.simulation.oracle import Replay
from tests.simulation.tenants import check_tenants, tenant_history
from tests.support.documents import PERSON, Definition, check_events
from tests.support.registry import StandInRegistry, reader
from tests.support.topics import Published

PARTITIONS = 3
# Transactions are so small that snapshots and most commits span several.
BASE = {"kafka.partitions": PARTITIONS, "kafka.max_transaction_events": 3}
KEYED = {"source.key": ["id"]}


class Plain:
    """A keyed table under the default settings. The other features say how they differ from it."""

    operations = WRITES
    keyless = gaps = False

    def history(self, root: Path, seed: int, *, short: bool = False) -> History:
        """A short one is for the scenarios that try every write."""
        if short:
            return table_history(root, seed, self.operations, names="a", acts=2)
        return table_history(root, seed, self.operations)

    @contextmanager
    def settings(self, history: History) -> Iterator[dict]:
        """What to add to `BASE`. The check must run inside this context."""
        yield KEYED | self.chosen(history)

    def chosen(self, history: History) -> dict:
        return {}

    def image(self, row: dict) -> dict | None:
        """What the topic shows of a row. None if it is left out."""
        return row

    def check(self, published: Published, history: History) -> None:
        """For a connector that has caught up with each act in turn."""
        published.check(interleaved=True)
        for name, table in history.versions.items():
            versions = {at: list(filter(None, map(self.image, rows))) for at, rows in table.items()}
            Replay(versions, keyless=self.keyless, gaps=self.gaps).judge(published.data[f"table.{name}"])


class Filters(Plain):
    def chosen(self, history):
        return {"select.where": dict.fromkeys(history.versions, "tag != 'a'")}

    def image(self, row):
        return row if row["tag"] != "a" else None


class Masks(Plain):
    def chosen(self, history):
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
    def settings(self, history):
        # The stand-in speaks plain HTTP, and loading the certificates for each client would take most of the time.
        no_certificates = patch("ssl.SSLContext.load_verify_locations")
        with no_certificates, StandInRegistry() as registry, reader(registry.url) as self._decode:
            yield KEYED | {"format": "debezium-avro", "schema_registry": {"url": registry.url}}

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

    def chosen(self, history):
        return {"source.key": "none"}


class DeadLetters(Plain):
    operations = ("insert", "upsert", "oversize", "insert_null_key", "delete", "compact")

    def chosen(self, history):
        # A row that is only a little too large would also get a delete, in case it had once fitted.
        return {"on_bad_row": "dead_letter", "kafka.topic_config": {"max.message.bytes": len(LONG) // 2}}

    def image(self, row):
        return None if row["id"] is None or row["secret"] == LONG else row

    def check(self, published, history):
        super().check(published, history)
        expected = Counter()
        for name, table in history.versions.items():
            for at, rows in table.items():
                new = [row for row in rows if row not in table.get(at - 1, ())]
                expected.update((name, str(at), row["id"]) for row in new if not self.image(row))
        letters = published.values("dead-letter")
        found = Counter((letter["table"], letter["commit_id"], letter["key"]["id"]) for letter in letters)
        assert found == expected, "each bad row must have one dead letter"


class Routing(Plain):
    def chosen(self, history):
        return {"kafka.partition_by": {name: ["tag"] for name in history.versions}}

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

    def chosen(self, history):
        return {"on_gap": self._policy}

    def check(self, published, history):
        super().check(published, history)
        assert any(event["source"].get("reason") == "gap" for event in published.events()), "no gap was met"


class NextVersion(Plain):
    """Nothing is lost, so the check is the strict one, under `on_gap: stop`."""

    operations = ("write_and_clean_up",)


class GapsWithSurvivors(Gaps):
    def __init__(self, policy: str, operation: str) -> None:
        super().__init__(policy)
        self.operations = (operation,)

    def check(self, published, history):
        super().check(published, history)
        across = [event for event in published.events() if event["source"].get("reason") == "gap"]
        assert all(event["op"] != "r" for event in across), "a table was published again"
        for event in across:
            source = event["source"]
            assert int(source["commit_id"]) < max(history.versions[source["table"]]), "it skipped to the head"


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
        for name, table in history.versions.items():
            # A consumer that ignores the schema records must also end up with the columns' present names.
            held = published.replay(f"table.{name}").values()
            assert _by_id(held) == _by_id(table[max(table)]), "a row has old columns"
            had = _without_repeats(list(rows[0]) for rows in table.values())
            schemas = [schema for schema in published.values("schema") if schema["type"]["name"] == name]
            announced = [[column["name"] for column in schema["columns"]] for schema in schemas]
            assert announced == had, "each change of schema must be announced once"


class Requests(Plain):
    operations = (
        "upsert",
        "delete",
        "update",
        Ask(Trigger.RESNAPSHOT_ASKED, "a"),
        Ask(Trigger.REPAIR_ASKED, "a"),
    )

    def check(self, published, history):
        super().check(published, history)
        events = [event for event in published.events() if event["source"].get("reason") == "resnapshot"]
        snapshots = {event["transaction"]["id"] for event in events}
        assert len(snapshots) == len(history) - 1, "each request must give one snapshot"


class IncrementalSnapshot(Plain):
    """Only the second act has the request, so that the third one's commits can come between the chunks."""

    def __init__(self, request: Ask, matches=lambda row: True) -> None:
        self._request, self._matches = request, matches

    def history(self, root, seed, *, short=False):
        history = table_history(root, seed, ("insert", "upsert", "delete"), names="a", acts=2 if short else 3)
        history.requests[1].append(self._request)
        return history

    def chosen(self, history):
        return {"snapshot.incremental": True}

    def check(self, published, history):
        super().check(published, history)
        chunks = [event for event in published.events() if event["source"]["snapshot"] == "incremental"]
        sent = [event["after"]["id"] for event in chunks]
        assert sent == sorted(set(sent)), "a row was sent twice"
        assert all(self._matches(event["after"]) for event in chunks), "a row does not match"
        lasting = [
            {row["id"] for row in rows if self._matches(row)} for rows in history.versions["a"].values()
        ]
        since = max(int(chunks[0]["source"]["commit_id"]) - 4, 0)  # The pin is at most one act older.
        assert set(sent) >= set.intersection(*lasting[since:]), "a row was not sent"


class SharedTopic(Plain):
    """Both tables have the same ids and one topic. One is reconciled and the other repaired after each act."""

    operations = (
        "upsert",
        "delete",
        "update",
        Ask(Trigger.RESNAPSHOT_ASKED, "a"),
        Ask(Trigger.REPAIR_ASKED, "b"),
    )

    def history(self, root, seed, *, short=False):
        return table_history(root, seed, self.operations, acts=2 if short else 3)

    def chosen(self, history):
        return {"kafka.topic": "{name}.all"}

    def check(self, published, history):
        published.check(interleaved=True)
        assert published.data.keys() == {"all"}
        for name, versions in history.versions.items():
            own = [
                record for record in published.data["all"] if record.key_json()["_type"] == f"table.{name}"
            ]
            Replay(versions).judge(own)
        reasons = {(event["source"]["table"], event["source"].get("reason")) for event in published.events()}
        assert reasons == {("a", None), ("a", "resnapshot"), ("b", None)}, "one table was taken for the other"


class GraphWithView(Plain):
    def history(self, root, seed, *, short=False):
        return graph_history(root, seed, commits=2, acts=2 if short else 3)

    @contextmanager
    def settings(self, history):
        yield {"views": {"friends": VIEW}}

    def check(self, published, history):
        head = list(history.versions)[-1]
        assert published.data["view.friends"], "the view is empty"
        checker.judge(published.data, published.values("transaction"), history.versions, head)


class Documents(Plain):
    """A filtered document view, alone."""

    _VIEW = Definition(
        "Person", {name: PERSON.fields[name] for name in ("friends", "mean")}, ("Person.name",)
    )

    def history(self, root, seed, *, short=False):
        return linked_history(root, seed, acts=2 if short else 3)

    @contextmanager
    def settings(self, history):
        where = {"person": "name IS NOT NULL OR mean IS NOT NULL"}
        yield {"views": {"person": self._VIEW.settings}, "select.types": ["person"], "select.where": where}

    def check(self, published, history):
        published.check()
        events = published.events("view.person")
        assert {"r", "u"} <= {event["op"] for event in events}, "no document changed"
        check_events(events, history.versions, self._documents)

    def _documents(self, state):
        documents = self._VIEW.documents(state)
        return {id: each for id, each in documents.items() if (each["name"], each["mean"]) != (None, None)}


class Tenants(Plain):
    def history(self, root, seed, *, short=False):
        return tenant_history(root, seed, writes=1 if short else 3)

    def chosen(self, history):
        return {"source.uri": f"{history.folder}/*"}

    def check(self, published, history):
        check_tenants(published, history)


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
    "dead_letters": DeadLetters(),
    "routing": Routing(),
    "gaps_compared": Gaps("diff"),
    "gaps_snapshot": Gaps("resnapshot"),
    "gaps_next_version": NextVersion(),
    "gaps_first_survivor": GapsWithSurvivors("diff", "clean_up_the_oldest"),
    "gaps_tagged": GapsWithSurvivors("resnapshot", "clean_up_past_a_tag"),
    "schema_changes": SchemaChanges(),
    "requests": Requests(),
    "incremental": IncrementalSnapshot(Ask(Trigger.RESNAPSHOT_ASKED, "a")),
    "some_rows": IncrementalSnapshot(
        Ask(Trigger.SOME_ROWS_ASKED, "a", "id % 3 != 0"), lambda row: row["id"] % 3
    ),
    "shared_topic": SharedTopic(),
    "graph": GraphWithView(),
    "documents": Documents(),
    "tenants": Tenants(),
    "graph_branches": GraphBranches(),
    "table_branches": TableBranches(),
}
