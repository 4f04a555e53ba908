"""`omnifeed init`."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterator, Sequence

import click
import yaml

from ...store.model import MAIN, NO_KEY, Source
from ..catalog.rules import Rules
from ..ops.survey import KeyFinding, TableSurvey, survey
from ..secrets import scrub
from ..settings.model import Settings
from .options import optional_source, with_settings
from .output import print_text

Lines = Iterator[str]

_MIB = 1 << 20
_USUAL_LIMIT = _MIB  # Kafka's default for a record.
_LARGEST_LIMIT = 64 * _MIB  # Brokers refuse a request of over 100 MiB by default.
_ENVELOPE_BYTES = 2048
_LISTED = 5


@click.command("init")
@optional_source
@with_settings(needs_key=False)
def command(settings: Settings) -> None:
    """Look at SOURCE, and print a settings file that fits it.

    Save it with `omnifeed init db > omnifeed.yaml`, and use it with `omnifeed run -c omnifeed.yaml`.
    It shows names and counts, and no value from any row.
    """
    source = settings.open_source()
    tables = list(survey(source, Rules(settings, {}))) if source.can_compare_any_commits() else []
    sections = [
        _comment("Try these settings with `omnifeed check -c FILE`, and start with `omnifeed run -c FILE`."),
        [f"name: {_scalar(settings.connector)}"],
        _source(settings),
        _keys(source, tables),
        _selection(settings),
        _snapshots(source),
        _kafka(settings, tables),
        _bad_rows(tables),
        _gaps(source),
    ]
    print_text("\n".join(line for section in sections for line in section))


def _source(settings: Settings) -> Lines:
    yield "source:"
    yield f"  uri: {_value(scrub(settings.uri))}"
    if settings.source.branch != MAIN:
        yield f"  branch: {_value(settings.source.branch)}"
    for name in ("storage_options", "token", "ca_file"):
        if getattr(settings.source, name):
            yield from _comment(f"Add the {name} that init was given. Write a secret as ${{VARIABLE}}.", 1)


def _keys(source: Source, tables: Sequence[TableSurvey]) -> Lines:
    if source.identity.is_of_many:
        yield from _about_keys_of_many(tables)
    elif source.holds_one_table():
        for table in tables:
            yield from _key_entry("key", table, 1)
    elif source.is_keyed_by_settings() and tables:
        yield "  key:" if any(not table.problem for table in tables) else "  key: {}"
        for table in tables:
            yield from _key_entry(_scalar(table.name), table, 2)


def _about_keys_of_many(tables: Sequence[TableSurvey]) -> Lines:
    """It names no key, since an entry would apply to that table in every source, even those that are yet to come."""
    plain = [table for table in tables if table.takes_key]
    if plain:
        yield from _comment(
            "A table is keyed by its own key, or by its `id` if that is unique. "
            "`key: {TABLE: [COLUMN]}` gives a table another key in every source.",
            1,
        )
    yield from _about_keyless(plain)
    unreadable = [table for table in tables if table.problem]
    for table in unreadable[:_LISTED]:
        yield from _key_entry(_scalar(table.name), table, 1)


def _about_keyless(tables: Sequence[TableSurvey]) -> Lines:
    keyless = [table for table in tables if not (table.key and table.key.is_taken)]
    for table in keyless[:_LISTED]:
        yield from _comment(f"{_scalar(table.name)} has no key. {_about_no_key(table)}", 1)
    if len(keyless) > _LISTED:
        yield from _comment(f"Other tables without a key: {len(keyless) - _LISTED:,}.", 1)


def _key_entry(label: str, table: TableSurvey, depth: int) -> Lines:
    if table.problem:
        yield from _comment(f"{label} cannot be read ({table.problem}). `omnifeed check` says why.", depth)
        return
    key = table.key
    if key and key.is_taken:
        remark, value = _about_key(key), _value(list(key.columns))
    else:
        remark, value = _about_no_key(table), NO_KEY
    yield from _comment(f"Rows: {table.rows:,}. {remark}", depth)
    yield f"{'  ' * depth}{label}: {value}"


def _about_key(key: KeyFinding) -> str:
    return f"The key is {_faults(key)}." if not key.is_unique else "The key is unique."


def _faults(key: KeyFinding) -> str:
    faults = {"repeated": key.repeats, "null or too long": key.unusable}
    return " and ".join(f"{fault} in {count:,} of them" for fault, count in faults.items() if count)


def _about_no_key(table: TableSurvey) -> str:
    sentences = ["Without a key, an update is a delete and an insert, and the topic is never compacted."]
    if key := table.key:
        sentences.insert(0, f"{key.columns[0]} is {_faults(key)}.")
        if not key.unusable:
            sentences.append(
                f"To keep one row of each, write [{key.columns[0]}], and set `on_duplicate_key: keep_one`."
            )
    if table.candidates:
        names = " or ".join(_value([name]) for name in table.candidates)
        sentences.append(f"{names} is unique at present. Write that if it always will be.")
    return " ".join(sentences)


def _selection(settings: Settings) -> Lines:
    """The rules that init was given are passed on, since a file without them would publish what they hide."""
    rules = settings.select.model_dump(mode="json", exclude_defaults=True, exclude={"hash_key"})
    if rules:
        yield "select:"
        yield from (f"  {name}: {_value(value)}" for name, value in rules.items())
    if settings.select.hash:
        yield "  hash_key: ${HASH_KEY}"


def _kafka(settings: Settings, tables: Sequence[TableSurvey]) -> Lines:
    yield "kafka:"
    yield f"  brokers: {_scalar(settings.kafka.brokers)}"
    near = [table for table in tables if _update_bytes(table) > _USUAL_LIMIT // 2]
    near.sort(key=_update_bytes, reverse=True)
    for table in near[:_LISTED]:
        yield from _comment(
            f"The largest row of {_scalar(table.name)} is about {table.largest_row:,} bytes.", 1
        )
    if near:
        # Twice what is needed today leaves room for rows to grow.
        limit = min(-(-2 * _update_bytes(near[0]) // _MIB) * _MIB, _LARGEST_LIMIT)
        yield from _comment(
            "An update holds the row twice, and Kafka's usual limit for a record is 1 MiB.", 1
        )
        yield f"  topic_config: {{max.message.bytes: {limit}}}"
    if sampled := [_scalar(table.name) for table in tables if table.measured_rows < table.rows]:
        yield from _comment(f"Only the first rows of {', '.join(sampled)} were measured for size.", 1)


def _update_bytes(table: TableSurvey) -> int:
    return 2 * table.largest_row + _ENVELOPE_BYTES


def _bad_rows(tables: Sequence[TableSurvey]) -> Lines:
    keys = [table.key for table in tables if table.key and table.key.own]
    if any(key.repeats for key in keys):
        yield from _comment("Publish the newest row of a key that is repeated, instead of halting.")
        yield "on_duplicate_key: keep_one"
    is_too_large = any(_update_bytes(table) > _LARGEST_LIMIT for table in tables)
    if is_too_large or any(key.unusable for key in keys):
        yield from _comment(
            "Report a row that has no key or is too large in the dead-letter topic, and go on."
        )
        yield "on_bad_row: dead_letter"


def _snapshots(source: Source) -> Lines:
    if source.can_compare_any_commits():
        yield "snapshot:"
        yield from _comment(
            "Publish a resnapshot, or a newly selected table, without holding up live commits.", 1
        )
        yield "  incremental: true"


def _gaps(source: Source) -> Lines:
    if source.is_cleaned_up_routinely():
        yield from _comment(
            "LanceDB's optimize() deletes old versions, perhaps before they are published. "
            "Then publish the rows that differ from the topic, instead of halting."
        )
        yield "on_gap: diff"


def _comment(text: str, depth: int = 0) -> list[str]:
    margin = f"{'  ' * depth}# "
    return textwrap.wrap(text, 110, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def _value(value: object) -> str:
    """A setting's value. Unlike in a key, `${…}` would be taken for a variable there."""
    return re.sub(r"\$\{[^}]*\}", r"$\g<0>", _scalar(value))


def _scalar(value: object) -> str:
    """One line of YAML that is read back as this value, whatever a table or column is called."""
    text = _dumped(value, None)
    return text if text.isprintable() else _dumped(value, '"')


def _dumped(value: object, style: str | None) -> str:
    text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=sys.maxsize
    )
    return text.strip()[1:-1]
