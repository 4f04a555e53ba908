"""`omnifeed get`."""

from __future__ import annotations

import base64
import logging
import sys
from contextlib import closing
from typing import Any

import click
import orjson

from ...feed.entity import find_row, order_key, require_key
from ...feed.entity import history as entity_history
from ...feed.text import concat
from ...store.errors import UsageError, only_looking
from ...store.model import Commit, Snapshot, Source, Table
from ..catalog.columns import published
from ..formats.json_encoder import JsonEncoder, is_bytes
from ..ops.browse import Browser, explaining_gaps
from ..pipeline.history import History
from ..pipeline.options import Options
from ..scan.redact import redact
from ..settings.model import Settings
from ..sinks.stdout import StdoutSink, write_lines
from ..state.checkpoint import Redaction, Stream, condition, redactions_of
from ..telemetry.metrics import Metrics
from .changed import ChangedProperties, for_reading
from .options import at_option, called, changed_option, require_random_access, with_settings

log = logging.getLogger("omnifeed")


@click.command("get")
@click.argument("source")
@click.argument("type")
@click.argument("id")
@at_option
@click.option(
    "--history",
    "whole_history",
    is_flag=True,
    help="Print the entity's changes, oldest first, as `changes` does.",
)
@changed_option
@click.option("--blob", metavar="PROPERTY", help="Write that property's raw bytes.")
@with_settings()
@only_looking()
@explaining_gaps()
def command(
    settings: Settings,
    type: str,
    id: str,
    at: str | None,
    whole_history: bool,
    changed: bool,
    blob: str | None,
) -> None:
    """Print the entity ID of TYPE.

    For a key of several columns, ID is a JSON list of their values, or a record's key.
    """
    require_random_access(settings, "get")
    if settings.has_many_sources:
        raise UsageError("`omnifeed get` reads one source. Give the path of one in place of the `*`.")
    if blob and whole_history:
        raise UsageError("--blob gives the bytes at one commit. Use it with --at, not with --history.")
    if changed and not whole_history:
        raise UsageError("--changed shows how the entity changed. Add --history.")
    settings = for_reading(settings) if changed else settings
    source = settings.open_source()
    name = _partition_of(source, type)
    history = Browser(settings, source, name, without_views=True).history
    partition = history.partition
    snapshot = partition.snapshot(partition.head() if at is None else partition.find(at))
    pin = snapshot.pin(type)
    stream = history.streams(snapshot, [pin.type.id]).get(pin.type.id)
    if stream is None:
        raise UsageError(
            f"The settings do not select {pin.type.name}. Change select.types or select.exclude_types."
        )
    table = pin.open()
    key = _key(table, id)
    with history.withholding_values(snapshot.commit):
        if not whole_history:
            _print_row(history, snapshot, stream, table, key, id, blob)
            return
        metrics = Metrics(settings.connector, exported=False)
        options = Options(only_type=pin.type.id, only_key=order_key(table, key))
        with closing((ChangedProperties if changed else StdoutSink)(settings, metrics)) as sink:
            browser = Browser(settings, source, name, sink, metrics, options, without_views=True)
            _print_history(settings, browser, snapshot, type, key, id)


def _print_row(
    history: History,
    snapshot: Snapshot,
    stream: Stream,
    table: Table,
    key: list[Any],
    id: str,
    blob: str | None,
) -> None:
    names = [_blob_column(stream, blob)] if blob else [column.name for column in published(stream.columns)]
    rows = find_row(table, key, names, condition(stream.filters))
    if not rows.num_rows:
        raise UsageError(
            f"There is no {stream.name} {id!r} at commit {snapshot.commit.id}"
            f"{' that matches select.where' if stream.filters else ''}. --history shows if there ever was."
        )
    redactions = redactions_of(stream.columns)
    if blob:  # Its bytes are asked for, so a reference does not take their place.
        redactions = {path: how for path, how in redactions.items() if how is not Redaction.REFERENCE}
    rows = redact(rows, redactions, history.rules.hash_key)
    assert rows is not None
    if blob:
        _write_blob(rows[blob][0].as_py(), f"{blob} of {stream.name} {id!r}")
    else:
        write_lines(concat(JsonEncoder().fields(rows.column_names, rows.columns), 1))


def _blob_column(stream: Stream, name: str) -> str:
    holders = [column.name for column in published(stream.columns) if column.type in ("blob", "binary")]
    if name not in holders:
        raise UsageError(
            f"{stream.name} has no blob property {name!r}. Choose from: {', '.join(holders) or 'none'}."
        )
    return name


def _partition_of(source: Source, type: str) -> str:
    names = list(source.partitions())
    found = names if source.is_one_history() else called(type, names)
    if not found:
        raise UsageError(f"There is no table {type!r} in {source.name}. Choose from: {', '.join(names)}.")
    return found[0]


def _key_parts(table: Table, id: str) -> Any:
    """A key of several columns is written as a JSON list or object."""
    try:
        parts = orjson.loads(id)
    except orjson.JSONDecodeError:
        return None
    return [parts.get(column.name) for column in table.key] if isinstance(parts, dict) else parts


def _key(table: Table, id: str) -> list[Any]:
    require_key(table)
    values = _key_parts(table, id) if len(table.key) > 1 else [id]
    if not isinstance(values, list) or len(values) != len(table.key):
        raise UsageError(
            f"The key of {table.type.name} is {', '.join(c.name for c in table.key)}. Write a JSON list of those."
        )
    try:
        return [
            base64.b64decode(v, validate=True) if v is not None and is_bytes(c.type) else v
            for c, v in zip(table.key, values, strict=True)
        ]
    except (ValueError, TypeError) as error:
        raise UsageError("A binary key is written in base64, as it is in records. Check the ID.") from error


def _print_history(
    settings: Settings, browser: Browser, snapshot: Snapshot, type: str, key: object, id: str
) -> None:
    unreadable: list[Commit] = []
    partition = browser.history.partition
    origin = partition.origin()
    commits = {commit.id: commit for commit in (origin, *partition.commits())}
    found, first = False, partition.key_added_at()
    policy = settings.on_duplicate_key
    changes = entity_history(
        partition, type, key, until=snapshot.commit, on_gap=unreadable.append, on_duplicate_key=policy
    )
    for commit, _ in changes:
        found = True
        parent = origin if commit == first else commits.get(commit.parent_id or origin.id, origin)
        browser.publish_diff(parent, commit)
    if unreadable:
        log.warning(
            "A cleanup has made %d commits unreadable, up to %s; their changes are not shown.",
            len(unreadable),
            unreadable[-1].id,
        )
    elif not found:
        raise UsageError(f"There has never been a {type} {id!r} on this branch. Check the id.")


def _write_blob(value: dict[str, bytes | None] | bytes | None, what: str) -> None:
    if value is None:
        raise UsageError(f"{what} is null, so it has no bytes. Try another commit with --at.")
    data = value if isinstance(value, bytes) else value["data"]
    if data is None:
        assert isinstance(value, dict)
        raise UsageError(f"{what} is external, and omnifeed never opens those. Fetch it from {value['uri']}.")
    sys.stdout.buffer.write(data)
