"""What each recording did: a list of commands, each with the source as it stood then.

A scenario that has been recorded never changes. Add a new one instead.
"""

import shutil
import tarfile
from collections.abc import Callable
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from tests.compat.tables import FOLDER
from tests.support.branches import Agents
from tests.support.graphs import Player, Recording
from tests.support.standin import StandIn
from tests.support.standin_graphs import Script, recorded

RUN = ("run", "--once")


@dataclass(frozen=True)
class Step:
    """`source(empty_folder)` is a context manager that gives the source's URI.

    `damage` lists (topic, key) pairs for which another producer writes a tombstone before the command.
    After a `gap`, the source no longer gives the rows that it had at the step before.
    With `follow_until`, the release runs as a service until that many transactions have ended. Its tables then take
    turns as the clock has it, so only the crashes of such a scenario can be repeated.
    """

    source: Callable
    command: tuple[str, ...] = RUN
    settings: dict = field(default_factory=dict)
    damage: tuple[tuple[str, str], ...] = ()
    gap: bool = False
    follow_until: int = 0


@dataclass(frozen=True)
class Scenario:
    """A situation is recorded once for each kind of source, and once more for each `feature`."""

    own_settings: dict
    steps: list[Step]
    feature: str | None = None
    since: str = "0.1.0"  # The first release that can run it.
    until: str | None = None  # The last release that is recorded, if later ones publish it otherwise.

    def is_for(self, release):
        return Version(self.since) <= Version(release) <= Version(self.until or release)

    @property
    def is_ordered(self):
        """Shards write to the same partitions at once."""
        return "snapshot.shards" not in self.own_settings

    @property
    def is_repeatable(self):
        return not any(step.follow_until for step in self.steps)

    def settings(self, step):
        # Small transactions leave many checkpoints, and a crash could leave any of them as the last.
        usual = {"kafka.partitions": 2, "kafka.max_transaction_events": 4, "metrics.listen": None}
        return usual | self.own_settings | step.settings

    def subscriber_settings(self, step):
        """Shaped like the settings file, as `subscribe` takes them."""
        nested = {}
        for key, value in deepcopy(self.settings(step)).items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        return nested


def graph(name, version=None, copy="graph.omni"):
    """A recorded graph, with main at this manifest version or at its head."""

    @contextmanager
    def source(folder):
        path = (Recording(name, folder).folder / copy).rename(folder / "crm.omni")
        if version:
            Player(path).play(version)
        yield path

    return source


def agents(stage):
    """A graph whose branches come and go."""

    @contextmanager
    def source(folder):
        recording = Agents(folder)
        recording.go_to(stage)
        yield recording.graph

    return source


def tenants(**versions):
    """A pattern that matches a copy of one graph for each name, with main at that manifest version."""

    @contextmanager
    def source(folder):
        place = folder.parent / "tenants"  # One of many sources is known by its place.
        place.mkdir()
        try:
            for name, version in versions.items():
                with graph("basics", version)(folder / name) as path:
                    path.rename(place / f"{name}.omni")
            yield place / "*"
        finally:
            shutil.rmtree(place)

    return source


def served_graph(name, commits):
    @contextmanager
    def source(folder):
        with StandIn(recorded(Recording(name, folder))[:commits]) as server:
            yield server.url

    return source


def scripted_server(commits):
    """A property named `id` needs another name in images, and the server refuses to diff commit 4."""
    script = Script(Person={"age": "I32", "city": "String"}, Ticket={"id": "String", "due": "Date"})
    people = {f"p{n}": {"age": n, "city": "Oslo"} for n in range(6)}
    script.write(Person=people, Ticket={"t0": {"id": "t0", "due": 19782}})
    script.write(Person={id: row | {"city": "Quito"} for id, row in people.items()} | {"p0": None})
    script.alter(rename=[("Person", "city", "town")])
    script.write(Person={"p1": None}, Ticket={f"t{n}": {"id": f"t{n}", "due": n} for n in range(6)})
    script.write(Person={"p2": {"age": 70}}, Ticket={"t1": None})

    @contextmanager
    def source(_):
        with StandIn(script.steps[:commits]) as server:
            yield server.url

    return source


def tables(path, archive_name="tables"):
    """A table or folder in an archive that `tables.py` wrote. Checkpoints hold its times and fingerprints."""

    @contextmanager
    def source(folder):
        with tarfile.open(FOLDER / f"{archive_name}.tar.xz") as archive:
            archive.extractall(folder, [m for m in archive if m.name.startswith(path)])
        # Each step finds its source where the last one did, as a connector would.
        place = folder.parent / "tables" / Path(path).name
        place.parent.mkdir(exist_ok=True)
        try:
            yield (folder / path).rename(place)
        finally:
            shutil.rmtree(place)

    return source


def two_moments(name, gap=False):
    return [Step(tables(f"1/{name}", "tables-2")), Step(tables(f"2/{name}", "tables-2"), gap=gap)]


def reset(to, *more):
    return "reset", "--to", to, *more, "--yes"


SCENARIOS = {
    "graph-views": Scenario(
        {
            "select": {
                "mask": ["Company.name"],
                "hash": ["WorksAt.role"],
                "hash_key": "a long key",
                "exclude_properties": ["Person.age"],
                "exclude_types": ["Knows"],
            },
            "views": {"employment": {"path": ["WorksAt"]}},
        },
        [
            Step(graph("basics", 2)),
            Step(graph("basics", 10)),
            Step(
                graph("basics", 10),
                ("verify", "--repair"),
                damage=tuple(("view.employment", f'{{"id":"w-{id}"}}') for id in ("ada", "bo"))
                + tuple(
                    ("node.Person", f'{{"id":"{id}"}}') for id in ("ada", "bo", "cy", "dee", "eli", "fay")
                ),
            ),
        ],
    ),
    "graph-view-alone": Scenario(
        {"start": "beginning", "select.types": ["colleagues"]}
        | {"views": {"colleagues": {"path": ["WorksAt", "~WorksAt"], "properties": ["Company.name"]}}},
        [Step(graph("basics", 2))],
    ),
    # This format's keys hold the connector's name, so their partitions would differ from run to run.
    "graph-schema": Scenario(
        {"format": "debezium-schema", "kafka.partitions": 1, "kafka.max_transaction_events": 1}
        | {"start": "beginning", "select.mask": ["Human.full_name"]},
        [Step(graph("schema"))],
    ),
    "graph-gap": Scenario(
        {"format": "upsert", "on_gap": "resnapshot", "select.types": ["Person", "Company"]},
        [Step(graph("cleanup", copy="early.omni")), Step(graph("cleanup"), gap=True)],
        until="0.2.0",
    ),
    "graph-resets": Scenario(
        {"format": "omnigraph", "start": "now", "select.types": ["Person", "WorksAt"]},
        [
            Step(graph("branches", 2)),
            Step(graph("branches"), reset("after:01MANXFRAXKWWN8CCYE3F03MX9", "--bridge")),
            Step(graph("branches")),
            Step(graph("branches"), reset("after:01MANXFQ14Q2017CXRA5GPXCR2")),
            Step(graph("branches")),
            Step(graph("branches"), reset("snapshot"), {"source.branch": "team/a"}),
            Step(graph("branches"), RUN, {"source.branch": "team/a"}),
        ],
    ),
    "server": Scenario(
        {"on_gap": "resnapshot"}, [Step(scripted_server(2)), Step(scripted_server(6), gap=True)]
    ),
    "files-then-server": Scenario(
        {"format": "omnigraph", "start": "beginning", "select.types": ["Person"]}
        | {"select.ops": ["insert", "update"], "kafka.tombstones": False},
        [Step(graph("basics", 3)), Step(served_graph("basics", 10))],
    ),
    "table": Scenario(
        {"source.key": ["region", "number"], "start": "beginning"},
        [Step(tables("1/orders.lance")), Step(tables("1/orders.lance"), ("resnapshot",))],
    ),
    "folder": Scenario(
        {"format": "upsert", "source.key": ["id"], "on_gap": "resnapshot", "select.exclude_types": ["audit"]},
        [Step(tables("1/shop")), Step(tables("2/shop"), gap=True)],
    ),
    "keyless": Scenario(
        {"source.key": "none"},
        [
            *two_moments("clicks.lance"),
            Step(tables("2/clicks.lance", "tables-2"), RUN, {"select.where": {"clicks": "ms > 5"}}),
        ],
        "no key",
        "0.2.0",
    ),
    "table-rules": Scenario(
        {
            "source.key": ["id"],
            "select": {
                "where": {"patients": "age > 31"},
                "mask": ["patients.phone"],
                "hash": ["patients.contact.email"],
                "hash_key": "a long key",
                "exclude_properties": ["patients.notes"],
            },
            "kafka.partition_by": {"patients": ["ward"]},
        },
        two_moments("patients.lance"),
        "rules on a plain table",
        "0.2.0",
    ),
    "dead-letters": Scenario(
        {
            "source.key": ["id"],
            "on_bad_row": "dead_letter",
            "kafka.topic_config": {"max.message.bytes": "8000"},
        },
        two_moments("letters.lance"),
        "dead letters",
        "0.2.0",
    ),
    "gap-diff": Scenario(
        {"source.key": ["id"], "on_gap": "diff", "kafka.topic": "{name}.cdc.{type}"},
        two_moments("stock.lance", gap=True),
        "on_gap: diff",
        "0.2.0",
    ),
    "shards": Scenario(
        {"source.key": ["id"], "snapshot.shards": 2, "kafka.max_transaction_events": 15},
        [Step(tables("1/readings.lance", "tables-2"))],
        "shards",
        "0.2.0",
    ),
    "folder-turns": Scenario(
        {"source.key": ["id"], "format": "upsert"},
        [Step(tables("1/queues", "tables-2"), follow_until=3)],
        since="0.2.0",
    ),
    "graph-routing": Scenario(
        {
            "select": {
                "types": ["Person", "WorksAt"],
                "where": {"WorksAt": "role IS NOT NULL"},
                "properties": ["Person.name"],
            },
            "kafka.partition_by": {"WorksAt": ["src"]},
            "views": {"employment": {"path": ["WorksAt"]}},
        },
        [Step(graph("basics", 2)), Step(graph("basics", 10))],
        since="0.2.0",
    ),
    # A key holds its schema's id, which a registry gives out in the same order in every run.
    "avro": Scenario(
        {"source.key": ["id"], "format": "upsert-avro"}, two_moments("patients.lance"), since="0.2.0"
    ),
    "gap-survivor": Scenario(
        {"format": "upsert", "select.types": ["Person", "Company"], "on_gap": "diff"},
        [Step(graph("cleanup", copy="early.omni")), Step(graph("cleanup"), gap=True)],
        "going on from the first version that survives",
        "0.3.0",
    ),
    "branches": Scenario(
        {"source.branches": ["*"], "kafka.max_transaction_events": 1},
        [Step(agents(1)), Step(agents(3)), Step(agents(7))],
        "branches",
        "0.3.0",
    ),
    "tenants": Scenario(
        {"kafka.topic": "{name}.rows", "select.types": ["Person", "WorksAt"], "select.mask": ["Person.name"]},
        [Step(tenants(acme=2)), Step(tenants(acme=6, globex=2))],
        "many sources in one topic",
        "0.3.0",
    ),
    "documents": Scenario(
        {
            "select": {"types": ["person"], "where": {"person": "jobs > 0"}},
            "views": {
                "person": {
                    "root": "Person",
                    "include": {
                        "jobs": {"path": ["WorksAt"], "aggregate": "count"},
                        "friends": {"path": ["Knows"], "where": "age > 20", "order_by": "name", "limit": 2},
                    },
                }
            },
            "kafka.max_transaction_events": 1,
        },
        [Step(graph("basics", 2)), Step(graph("basics", 10))],
        "documents",
        "0.3.0",
    ),
    "incremental": Scenario(
        {"source.key": ["id"], "snapshot.incremental": True},
        [
            Step(tables("1/patients.lance", "tables-2")),
            Step(tables("1/patients.lance", "tables-2"), ("resnapshot",)),
            Step(tables("1/patients.lance", "tables-2"), ("resnapshot", "patients", "--where", "age > 32")),
        ],
        "incremental snapshots",
        "0.3.0",
    ),
}

#: The scenarios that a subscriber follows too. It takes the source and the settings of each step.
SUBSCRIBED = (
    *("graph-views", "graph-gap", "server", "folder", "keyless", "table-rules", "gap-diff"),
    *("gap-survivor", "branches", "tenants", "documents"),
)
