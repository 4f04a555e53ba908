"""`omnifeed log`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import click
import numpy as np

from ...feed.diff.tables import diff_tables, keys_agree
from ...feed.emit import Emit, Op, ScanOptions
from ...feed.snapshots import changed_types, open_rows
from ...store.errors import Gap, UsageError, only_looking
from ...store.model import Commit, Cost, Partition, Snapshot, Source, Table
from ...store.times import EXAMPLES, parse_time
from ..settings.model import Settings
from .options import json_option, optional_source, with_settings
from .output import commit_label, moment, naming_table, print_json, print_table

if TYPE_CHECKING:
    from ..pipeline.history import History

_OP_SYMBOLS = {"insert": "+", "update": "~", "delete": "-"}
_PAGE = 50

Counts = dict[str, Counter[str]]


@click.command("log")
@optional_source
@click.option("-n", "--limit", type=click.IntRange(min=1), help="List only this many commits.")
@click.option(
    "--since",
    metavar="TIME",
    help="List only the commits from this time on, such as 2026-03-01T00:00Z or 1h.",
)
@click.option("--actor", metavar="NAME", help="List only the commits of this actor.")
@json_option
@with_settings(needs_key=False)
@only_looking()
def command(
    settings: Settings, limit: int | None, since: str | None, actor: str | None, as_json: bool
) -> None:
    """List the commits of SOURCE, newest first, with their inserts (+), updates (~) and deletes (-) per type."""
    is_listed = _commit_filter(since, actor)
    source = settings.open_source()
    entries = _entries(_histories(settings, source), is_listed, limit)
    if as_json:
        for name, commit, counts in entries:
            print_json(naming_table(name) | _describe(commit, counts))
    else:
        _print_pages(entries)


class _Entry(NamedTuple):
    partition: str
    commit: Commit
    counts: Counts | None


def _entries(
    histories: Mapping[str, History | _WithoutRules], is_listed: Callable[[Commit], bool], limit: int | None
) -> Iterator[_Entry]:
    """Newest first. A commit's changes are counted only when its entry is taken."""
    steps: list[tuple[str, Commit | None, Commit]] = []
    for name, history in histories.items():
        steps += [(name, parent, commit) for parent, commit in _steps(history.partition) if is_listed(commit)]
    if len(histories) > 1:
        steps.sort(key=lambda step: step[2].created_at, reverse=True)
    for name, parent, commit in steps[:limit]:
        history = histories[name]
        yield _Entry(name, commit, _counts(history.partition, parent, commit, history))


def _print_pages(entries: Iterator[_Entry]) -> None:
    headings = ("COMMIT", "TIME", "BRANCH", "ACTOR", "CHANGES")
    while page := list(islice(entries, _PAGE)):
        print_table(headings, [_row(entry) for entry in page])
        sys.stdout.flush()


def _row(entry: _Entry) -> tuple[str | None, ...]:
    commit = entry.commit
    label = commit_label(entry.partition, commit.id)
    return label, moment(commit.created_at), commit.branch, commit.actor, _summary(entry.counts)


class _WithoutRules:
    """In place of a `History`, where everything is counted."""

    def __init__(self, partition: Partition, settings: Settings) -> None:
        self.partition, self._options = partition, ScanOptions(on_duplicate_key=settings.on_duplicate_key)

    def options_between(self, before: Snapshot, after: Snapshot, id: str) -> ScanOptions:
        return self._options

    def withholding_values(self, commit: Commit) -> AbstractContextManager[None]:
        return nullcontext()


def _histories(settings: Settings, source: Source) -> Mapping[str, History | _WithoutRules]:
    """Rules and default keys need a pipeline, and importing that takes a third of this command's time."""
    has_settings = settings.model_fields_set != {"source"} or bool(settings.source.branches)
    if not has_settings and source.is_one_history() and source.default_keys is None:
        return {name: _WithoutRules(partition, settings) for name, partition in source.partitions().items()}
    from ..ops.browse import histories

    return histories(settings, source)


def _commit_filter(since: str | None, actor: str | None) -> Callable[[Commit], bool]:
    time = 0 if since is None else parse_time(since.lower().removeprefix("since:"))
    if time is None:
        raise UsageError(f"--since {since} is not a time. Write {EXAMPLES}.")
    return lambda commit: commit.created_at >= time and actor in (None, commit.actor)


def _steps(partition: Partition) -> Iterator[tuple[Commit | None, Commit]]:
    commits, origin = partition.commits(), partition.origin()
    if first := partition.key_added_at():
        commits = commits[commits.index(first) :]
    parents = [None if commits[0] == origin else origin, *commits]
    return reversed(list(zip(parents, commits, strict=False)))


def _counts(
    partition: Partition, parent: Commit | None, commit: Commit, history: History | _WithoutRules
) -> Counts | None:
    """None where a cleanup has made the commit unreadable."""
    if parent is None:
        return {}
    if commit.parent_id not in (None, parent.id) and commit != partition.key_added_at():
        return None
    counts: Counts = {}
    try:
        before, after = partition.snapshot(parent), partition.snapshot(commit)
        for type in changed_types(before, after):
            for found in _counts_by_batch(history, before, after, type.id):
                counts[type.name] = counts.get(type.name, Counter()) + found
    except Gap:
        return None
    return counts


def _counts_by_batch(
    history: History | _WithoutRules, before: Snapshot, after: Snapshot, id: str
) -> Iterator[Counter[str]]:
    options = history.options_between(before, after, id)
    if options is None:
        return
    pin = after.pins.get(id)
    old, new = open_rows(before.pins.get(id)), pin.open() if pin else None
    with history.withholding_values(after.commit):
        for emit in _emits(history.partition, old, new, options):
            found = zip(Op, np.bincount(emit.ops).tolist(), strict=False)
            yield Counter({op.word: count for op, count in found})


def _emits(
    partition: Partition, old: Table | None, new: Table | None, options: ScanOptions
) -> Iterator[Emit]:
    if not partition.can_compare_any_commits() or _can_match_rows(old, new):
        yield from diff_tables(old, new, options, Cost()).emits
        return
    # No row can match one on the other side, so each is a change, and keys are enough to count them.
    if old and old.rows != 0:
        yield from diff_tables(old, None, _keys_only(old, options, options.hidden_before), Cost()).emits
    if new and new.rows != 0:
        yield from diff_tables(None, new, _keys_only(new, options, options.hidden_after), Cost()).emits


def _can_match_rows(old: Table | None, new: Table | None) -> bool:
    return old is not None and new is not None and new.rows != 0 and keys_agree(old, new)


def _keys_only(table: Table, options: ScanOptions, hidden: frozenset[str]) -> ScanOptions:
    if table.key:
        hidden |= {column.name for column in table.columns if column not in table.key}
    return replace(options, hidden_before=hidden, hidden_after=hidden)


def _summary(counts: Counts | None) -> str:
    if counts is None:
        return "unreadable since a cleanup"
    signed = {
        name: " ".join(f"{_OP_SYMBOLS[op]}{n}" for op in _OP_SYMBOLS if (n := ops[op]))
        for name, ops in counts.items()
    }
    return ", ".join(f"{name} {text}" for name, text in signed.items()) or "none"


def _describe(commit: Commit, counts: Counts | None) -> dict[str, object]:
    return {
        "commit_id": commit.id,
        "parent_commit_id": commit.parent_id,
        "merged_parent_commit_id": commit.merged_parent_id,
        "branch": commit.branch,
        "actor": commit.actor,
        "manifest_version": commit.version,
        "time": moment(commit.created_at),
        "changes": counts and {name: {op: ops[op] for op in _OP_SYMBOLS} for name, ops in counts.items()},
    }
