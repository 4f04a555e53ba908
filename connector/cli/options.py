"""The options that commands share, and how they become settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from ...store.errors import UsageError
from ...store.open import has_random_access
from ..settings.load import load_settings
from ..settings.model import Settings
from ..settings.values import STARTS
from ..telemetry.hints import remember, remember_name

if TYPE_CHECKING:
    from ..telemetry.metrics import Metrics

Command = Callable[..., Any]

_FLAGS = {
    "name": "name",
    "brokers": "kafka.brokers",
    "branch": "source.branch",
    "start": "start",
    "format": "format",
}
_OPTIONS = [
    click.option("-c", "--config", metavar="FILE", help="A YAML file of settings."),
    click.option("--name", help="The connector's name, which prefixes its topics."),
    click.option("--brokers", metavar="HOST:PORT", help="Kafka's brokers, with commas between them."),
    click.option("--branch", help="The branch to follow."),
    click.option(
        "--start",
        metavar="START",
        help=f"Where a first run starts: {STARTS}.",
    ),
    click.option(
        "--format",
        metavar="FORMAT",
        help="debezium, debezium-schema, debezium-avro, upsert, upsert-avro or omnigraph.",
    ),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override any setting, such as kafka.partitions=3.",
    ),
    click.option(
        "-v",
        "--verbose",
        is_flag=True,
        expose_value=False,
        help="Log debug messages, including librdkafka's.",
    ),
]

optional_source = click.argument("source", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
at_option = click.option(
    "--at",
    metavar="COMMIT",
    help="A commit, a prefix of its id, a branch, a Lance tag or a time. By default the head.",
)
changed_option = click.option(
    "--changed",
    is_flag=True,
    help="For reading: show just the changed properties, as old and new, with the actor.",
)
stats_option = click.option(
    "--stats", metavar="FILE", help="On exit, write the metrics to FILE in Prometheus's format."
)


def leading_source(metavar: str) -> Callable[[Command], Command]:
    """For a command whose other arguments are names: the first is the source if it looks like a path or URI."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def split(names: tuple[str, ...], **rest: Any) -> Any:
            first = names[0] if names else ""
            is_path = "/" in first or first.lower().endswith((".omni", ".lance"))
            is_path = is_path or (os.path.isdir(first) and not rest["config"])
            return command(source=first if is_path else None, names=names[is_path:], **rest)

        return click.argument("names", nargs=-1, metavar=metavar)(split)

    return decorate


def called(name: str, names: Collection[str]) -> list[str]:
    """The entries of `names` that match `name`: the exact one, or else those that differ only in letter case."""
    return [name] if name in names else [other for other in names if other.lower() == name.lower()]


def require_random_access(settings: Settings, command: str) -> None:
    if not has_random_access(settings.uri):
        raise UsageError(
            f"`omnifeed {command}` cannot work over HTTP, since a server's feed gives only its commits in order. "
            "Use the path of the graph's files."
        )


def with_settings(*, needs_key: bool = True) -> Callable[[Command], Command]:
    """Adds the shared options, and hands the command `settings` in place of them and of `source`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_loaded(
            source: str | None, config: str | None, assignments: tuple[str, ...], **rest: Any
        ) -> Any:
            remember(
                source,
                {
                    "-c": config,
                    **{f"--{flag}": rest[flag] for flag in ("name", "brokers", "branch", "format")},
                },
                assignments,
            )
            flags = {key: rest.pop(flag) for flag, key in _FLAGS.items()} | {"source.uri": source}
            settings = load_settings(config, assignments, flags)
            remember_name(settings.connector)
            return command(settings if needs_key else settings.with_optional_key(), **rest)

        for option in reversed(_OPTIONS):
            with_loaded = option(with_loaded)
        return with_loaded

    return decorate


@contextmanager
def measured(settings: Settings, stats: str | None, *, served: bool = False) -> Iterator[Metrics]:
    from ..telemetry.metrics import Metrics  # It imports the formats, which a short command can do without.

    metrics = Metrics(settings.connector, exported=served or bool(stats))
    try:
        file = open(stats, "wb") if stats else None  # noqa: SIM115
    except OSError as error:
        raise UsageError(
            f"Cannot write --stats to {stats}: {error.strerror}. Choose another path."
        ) from error
    try:
        yield metrics
    finally:
        if file:
            with file:
                file.write(metrics.text())
