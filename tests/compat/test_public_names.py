"""`public_names.txt` lists all that programs may rely on. A release may add lines to it, and never remove one."""

import dataclasses
import inspect
import os
import signal
import subprocess
from enum import Enum
from importlib import import_module
from pathlib import Path

import click
import pytest
import yaml

from omnifeed import connector, feed, store
from omnifeed.connector.cli.main import _COMMANDS
from omnifeed.connector.settings.load import _dotted_keys, load_settings
from omnifeed.connector.settings.model import IncludeSettings, Settings, ViewSettings
from omnifeed.connector.state.pauses import Pauses
from omnifeed.connector.telemetry.metrics import Metrics
from omnifeed.store.address import Address
from omnifeed.store.errors import Reason
from tests.compat.recordings import Topics
from tests.compat.scenarios import tables
from tests.support.cli import OMNIFEED, Connector, omnifeed
from tests.support.graphs import CHECKOUT
from tests.support.tables import write
from tests.support.topics import Published

LISTED = Path(__file__).with_name("public_names.txt").read_text().splitlines()

#: By format, the parts of a record whose field names are the user's own.
USERS_OWN = {
    "debezium": ("before", "after"),
    "debezium-schema": ("payload.before", "payload.after", "schema"),
    "omnigraph": ("before.properties", "after.properties"),
}

#: The public members of classes, besides dataclass fields. Any other is for omnifeed's own use.
MEMBERS = {
    store.Source: ("name", "head", "commits", "snapshot", "branches", "find"),
    store.Snapshot: ("pin",),
    store.Table: ("type", "columns", "key", "rows"),
    store.Column: ("label",),
    store.Halt: ("reason",),
    store.Gap: ("reason",),
    feed.Emit: ("__len__", "continuation", "has_before", "has_after", "keyless", "slice", "to_table"),
    feed.Op: ("word",),
    connector.Subscription: ("position", "close"),
    connector.Batch: (
        *[
            "type",
            "kind",
            "source",
            "branch",
            "commit",
            "upserts",
            "deletes",
            "truncate",
            "ends_commit",
            "position",
            "to_table",
            "ack",
        ],
    ),
}


def assert_listed(found, *kinds):
    """`kinds` are the first words of the lines that `found` stands for."""
    listed, found = {line for line in LISTED if line.split()[0] in kinds}, set(found)
    assert not listed - found, "A released name is gone, which breaks programs that use it."
    assert not found - listed, (
        f"A new public name is for ever. If that is meant, list it: {sorted(found - listed)}"
    )


def paths(value, prefix="", opaque=()):
    if isinstance(value, list):
        for item in value:
            yield from paths(item, prefix, opaque)
    elif isinstance(value, dict) and prefix[:-1] not in opaque:
        for key, item in value.items():
            yield prefix + key
            yield from paths(item, f"{prefix}{key}.", opaque)


def test_every_listed_name_is_of_a_kind_that_is_checked():
    assert {line.split()[0] for line in LISTED} == {
        *("command", "setting", "variable", "metric", "halt", "alert", "chart", "python"),
        *("record", "header", "topic", "json", "route", "exit"),
    }


def test_commands_and_flags():
    found = []
    for name in _COMMANDS:
        found.append(f"command {name}")
        for parameter in import_module(f"omnifeed.connector.cli.{name}").command.params:
            if isinstance(parameter, click.Option):
                found += [f"command {name} {flag}" for flag in parameter.opts]
    assert_listed(found, "command")


def test_settings():
    found = [*_dotted_keys(Settings, ""), *(f"views.*.{key}" for key in ViewSettings.model_fields)]
    found += [f"views.*.include.*.{key}" for key in IncludeSettings.model_fields]
    for key, schema in Settings.model_json_schema()["properties"].items():
        found += [f"{key} = {word}" for word in schema.get("enum", ())]
    assert_listed((f"setting {key}" for key in found), "setting")


def test_short_variables(monkeypatch):
    for name in ("SOURCE", "BROKERS", "BRANCH"):
        monkeypatch.setenv(f"OMNIFEED_{name}", f"{name}:1")
    chosen = load_settings()
    values = {"source.uri": chosen.source.uri, "kafka.brokers": chosen.kafka.brokers}
    values["source.branch"] = chosen.source.branch
    assert_listed(
        (f"variable OMNIFEED_{v.removesuffix(':1')} sets {k}" for k, v in values.items()), "variable"
    )


def test_metrics_and_alerts():
    found = [f"halt reason {reason}" for reason in Reason]
    for metric in Metrics("crm").registry._collector_to_names:
        if hasattr(metric, "_labelnames"):
            found.append(f"metric {metric._name} {metric._type}")
            found += [f"metric {metric._name} label {label}" for label in metric._labelnames]
    sources = Metrics("crm").sources
    sources.pauses = Pauses(frozenset({Address("acme").name}))
    sources.observe(sources.pauses.places, None, {})
    for family in sources.collect():
        found.append(f"metric {family.name} {family.type}")
        found += [f"metric {family.name} label {label}" for label in family.samples[0].labels]
    for group in yaml.safe_load((CHECKOUT / "grafana/alerts.yaml").read_text())["groups"]:
        found += [f"alert {rule['alert']}" for rule in group["rules"] if "alert" in rule]
    assert_listed(found, "metric", "halt", "alert")


def test_chart_values():
    values = yaml.safe_load((CHECKOUT / "deploy/helm/omnifeed/values.yaml").read_text())
    assert_listed((f"chart {path}" for path in paths(values)), "chart")


def arguments(path, function):
    """Callers rely on an argument's name, on its position, and on being able to leave it out."""
    for position, (name, argument) in enumerate(inspect.signature(function).parameters.items(), 1):
        yield f"{path}({name})"
        if argument.kind is not argument.KEYWORD_ONLY:
            yield f"{path}({name}) is argument {position}"
        if argument.default is not argument.empty:
            yield f"{path}({name}) is optional"


def examples(recorded):
    """A real object of each class in `MEMBERS`, since some attributes exist on instances only."""
    source = store.open_source(recorded("cleanup").graph)
    head = source.snapshot(source.head())
    table = head.pin("Person").open()
    with pytest.raises(store.Gap) as gap:
        list(feed.rows(source.snapshot(source.commits()[1])))
    with connector.subscribe(recorded("basics").graph) as subscription:
        subscribed = subscription, next(subscription)
    return (
        source,
        head,
        table,
        table.columns[0],
        gap.value,
        next(feed.rows(head)),
        feed.Op.INSERT,
        *subscribed,
    )


def python_names(path, value, objects):
    yield path
    if inspect.isfunction(value):
        yield from arguments(path, value)
    elif issubclass(value, Enum):
        yield from (f"{path}.{member.name}{end}" for member in value for end in ("", f" = {member.value}"))
    elif issubclass(value, Exception):
        bases = [
            base.__name__ for base in value.__mro__[1:] if base.__name__ in (*store.__all__, "Exception")
        ]
        yield from (f"{path} derives from {base}" for base in bases)
    elif dataclasses.is_dataclass(value):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    if value is feed.Continuation:  # A program that stores one makes it again.
        yield from arguments(path, value)
    for name in MEMBERS.get(value, ()):
        member = getattr(next(o for o in objects if isinstance(o, value)), name)
        yield f"{path}.{name}"
        if inspect.ismethod(member):
            yield f"{path}.{name} is a method"
            yield from arguments(f"{path}.{name}", member)


def test_python_names(recorded):
    objects, found = examples(recorded), []
    for package in (store, feed, connector):
        for name in package.__all__:
            found += python_names(f"python {package.__name__}.{name}", getattr(package, name), objects)
    emit = next(o for o in objects if isinstance(o, feed.Emit))
    found += [f"python omnifeed.feed.Emit.to_table gives {name}" for name in emit.to_table().column_names]
    assert_listed(found, "python")


def test_record_fields_headers_and_topics(recorded, kafka, name, tmp_path):
    values = {format: [] for format in USERS_OWN}
    for graph in (recorded(graph).graph for graph in ("basics", "branches", "schema")):
        for format in USERS_OWN:
            values[format] += omnifeed("changes", graph, "--format", format).lines

    connector = Connector(graph, kafka.brokers, name, {"start": "beginning"})
    connector.once()
    published = Published(connector)
    found = [f"topic {topic}" for topic in published.topics if "." not in topic]
    values |= {topic: published.values(topic) for topic in ("schema", "transaction")}

    shared = Connector(graph, kafka.brokers, f"{name}-shared", {"kafka.topic": "{name}.all"})
    shared.once()
    values["schema"] += Published(shared).values("schema")

    # Only a record that is too large for Kafka says what was omitted.
    write(tmp_path / "notes.lance", {"id": [1], "text": ["x" * 2_000_000]})
    for format in USERS_OWN:
        settings = {"format": format, "source.key": ["id"], "on_oversized": "omit"}
        connector = Connector(tmp_path / "notes.lance", kafka.brokers, f"{name}-{format}", settings)
        connector.once()
        (record,) = Published(connector).data["table.notes"]
        values[format].append(record.json())
        found += [f"header {header}" for header in record.headers]

    settings = {"source.key": ["id"], "on_bad_row": "dead_letter"}
    connector = Connector(tmp_path / "notes.lance", kafka.brokers, f"{name}-bad", settings)
    connector.once()
    letters = Published(connector).values("dead-letter")
    found += ["topic dead-letter", *(f"record dead-letter {path}" for path in paths(letters, opaque=["key"]))]

    settings = {"start": "beginning", "source.branches": ["*"]}
    connector = Connector(recorded("branches").graph, kafka.brokers, f"{name}-forks", settings)
    connector.once()
    published = Published(connector)
    found += [f"topic {topic}" for topic in published.topics if "." not in topic]
    values["branches"] = published.values("branches")
    values["schema"] += published.values("branch-schema")

    for what, records in values.items():
        found += [f"record {what} {path}" for path in paths(records, opaque=USERS_OWN.get(what, ()))]
    assert_listed(found, "record", "header", "topic")


def test_json_output(recorded, kafka, name, tmp_path):
    settings = {"select.types": ["Person"], "views": {"employment": {"path": ["WorksAt"]}}}
    connector = Connector(recorded("basics").graph, kafka.brokers, name, settings)
    connector.once()
    Topics(kafka.brokers, name).damage([("node.Person", '{"id":"ada"}')])
    output = {command: connector(command, "--json").lines for command in ("status", "check")}
    forks = Connector(recorded("branches").graph, kafka.brokers, f"{name}-forks", {"source.branches": ["*"]})
    forks.once()
    output["status"] += forks("status", "--json").lines
    write(tmp_path / "many/acme.lance", {"id": [1]})
    many = Connector(tmp_path / "many/*", kafka.brokers, f"{name}-many", {"source.key": ["id"]})
    many.once()
    many("pause", "acme")
    output["status"] += [{key: many("status", "--json").lines[0][key] for key in ("paused", "sources")}]
    output["verify"] = connector("verify", "--json", status=1).lines
    output["explain"] = connector("explain", "employment", "--json").lines
    with tables("1/shop")(tmp_path) as folder:
        for command in ("log", "branches"):
            output[command] = omnifeed(command, connector.source, "--json").lines
            output[command] += omnifeed(command, folder, "--json", settings={"source.key": ["id"]}).lines
    for commit in output["log"]:
        commit["changes"] = {"*": list(commit["changes"].values())}
    found = (
        f"json {command} {path}"
        for command, lines in output.items()
        for path in paths(lines, opaque=["topics.examples.key"])
    )
    assert_listed(found, "json")


def test_routes(recorded, kafka, name, tmp_path):
    connector = Connector(recorded("basics").graph, kafka.brokers, name, {"start": "now"})
    with connector.start(tmp_path) as running:
        running.wait_ready()
        routes = ("/metrics", "/healthz", "/readyz", "/nothing")
        assert_listed((f"route {route}" for route in routes if running.get(route)[0] == 200), "route")


def interrupted(folder):
    """The exit status after Ctrl-C, which comes while the command waits for its settings file."""
    os.mkfifo(pipe := folder / "settings.yaml")
    with subprocess.Popen([OMNIFEED, "log", "-c", pipe]) as child, pipe.open("w"):
        child.send_signal(signal.SIGINT)
        return child.wait(60)


def test_exit_statuses(recorded, kafka, name, tmp_path):
    recording = recorded("cleanup")
    connector = Connector(recording.folder / "early.omni", kafka.brokers, name, {"select.types": ["Person"]})
    statuses = {"done": connector.once(status=None).status}
    Topics(kafka.brokers, name).damage([("node.Person", '{"id":"ada"}')])
    statuses["verify found differences"] = connector("verify", status=None).status
    statuses["wrong usage"] = omnifeed("log", "--no-such-flag", status=None).status
    statuses["wrong settings"] = connector.once(settings={"format": "none"}, status=None).status
    connector.source = recording.graph
    statuses["try again"] = connector("status", "--wait", "--timeout", "0", status=None).status
    statuses["an operator must act"] = connector.once(status=None).status
    statuses["interrupted"] = interrupted(tmp_path)
    assert_listed((f"exit {status} {meaning}" for meaning, status in statuses.items()), "exit")
