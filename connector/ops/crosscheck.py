"""Compares what omnifeed reads from a graph's files with what the graph's own server says."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import pairwise, zip_longest
from typing import Any

import orjson
import pyarrow as pa

from ...feed.diff.tables import diff_tables
from ...feed.emit import Op, ScanOptions
from ...feed.snapshots import changed_types, open_rows
from ...store.errors import Gap, NotServed, UsageError
from ...store.model import TIME, Commit, Cost, Snapshot, Source, Type
from ...store.server.http import Failed

_SHOWN = 5
_GONE = "a cleanup has removed its data"
_REFUSED = "the server refuses it after a cleanup"

_Pair = tuple[Snapshot, Snapshot]
#: An entity's id, what happened to it, and its images before and after.
_Change = tuple[str, Op, dict[str, bytes], dict[str, bytes]]


@dataclass
class CrosscheckResult:
    """`passed_over` has the reason for each commit that one side could not provide. No message quotes a row's value."""

    commits: int = 0
    changes: int = 0
    differences: list[str] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)


def report(files: Source, server: Source, commits: int) -> tuple[bool, str]:
    """Whether the two agree, and what was found. Having compared no change is not agreement."""
    found = compare(files, server, commits)
    scope = f"{_count(found.changes, 'change')} in {_count(found.commits, 'commit')}"
    if found.differences:
        said = [f"The files and the server differ ({scope} compared).", *_some(found.differences)]
        said.append(
            "Restart the server and check again, since release 0.10 can misread a table that was overwritten "
            "while it ran. If they still differ, report this."
        )
    elif found.changes:
        said = [f"The files and the server agree on {scope}."]
    else:
        said = [f"Nothing is proven: {scope} could be compared. Write to the graph, or compare more commits."]
    said += _some([f"Commit {id} was not compared: {why}." for id, why in found.passed_over.items()])
    return bool(found.changes) and not found.differences, " ".join(said)


def compare(files: Source, server: Source, commits: int) -> CrosscheckResult:
    if (files.route, server.route) != ("files", "server") or files.obstacle_to_joins():
        raise UsageError(
            "--against compares a graph's files with its server. Run `omnifeed check PATH --against URL`, "
            "with the path of the files and the URL of the server."
        )
    if commits < 1:
        raise UsageError("The number of commits to compare must be 1 or more.")
    found = CrosscheckResult()
    for before, after in pairwise(_shared_history(files, server, commits, found)):
        try:
            with _skipping(_GONE):
                in_files = files.snapshot(before[0]), files.snapshot(after[0])
            with _skipping(_REFUSED):
                on_server = server.snapshot(before[1]), server.snapshot(after[1])
            changes, differences = _compare_commit(in_files, on_server)
        except _Skipped as why:
            found.passed_over[after[0].id] = str(why)
            continue
        found.commits += 1
        found.changes += changes
        found.differences += [f"In commit {after[0].id}, {difference}." for difference in differences]
    return found


class _Skipped(Exception):
    pass


def _shared_history(
    files: Source, server: Source, commits: int, found: CrosscheckResult
) -> list[tuple[Commit, Commit]]:
    """The last commits and the one before them, as each side gives them."""
    in_files, on_server = files.identity, server.identity
    if (in_files.id, in_files.branch) != (on_server.id, on_server.branch):
        found.differences.append(
            f"They are not one graph and branch: the files begin with commit {in_files.id} ({in_files.branch}), "
            f"the server with {on_server.id} ({on_server.branch})."
        )
        return []
    if in_files.witness and on_server.witness and in_files.witness != on_server.witness:
        found.differences.append(
            f"They disagree on branch {in_files.branch}, which was deleted and created again."
        )
    # Read in this order, each list is at least as long as the one before it, even while a writer commits.
    least, served, read = len(files.commits()), server.commits(), files.commits()
    if len(served) < least:
        found.differences.append(f"The files have commit {read[len(served)].id}, which the server lacks.")
    if len(read) < len(served):
        found.differences.append(f"The server has commit {served[len(read)].id}, which the files lack.")
    return _while_same(list(zip(read, served, strict=False))[-commits - 1 :], found)


def _while_same(pairs: list[tuple[Commit, Commit]], found: CrosscheckResult) -> list[tuple[Commit, Commit]]:
    """The pairs up to the first whose commits have different ids."""
    for at, (mine, other) in enumerate(pairs):
        if mine.id != other.id:
            found.differences.append(f"The files have commit {mine.id} where the server has {other.id}.")
            return pairs[:at]
        if names := [
            f.name for f in fields(Commit) if f.compare and getattr(mine, f.name) != getattr(other, f.name)
        ]:
            found.differences.append(f"Commit {mine.id} differs in its {', '.join(names)}.")
    return pairs


def _compare_commit(files: _Pair, server: _Pair) -> tuple[int, list[str]]:
    """How many changes are the same, and the first difference in each type."""
    with _skipping(_GONE):
        if _changes_columns(*files):
            raise _Skipped("it changes the schema, and the server gives no changes for that")
    same, differences = 0, list[str]()
    for mine, other in _paired_types(files, server):
        count, difference = _compare_type(_changes(files, mine, _GONE), _changes(server, other, _REFUSED))
        same += count
        if count and not difference and not _is_named_alike(mine, other):
            difference = "has another id or name on the server"
        if difference and (type := mine or other):
            differences.append(f"{type.name} {difference}")
    return same, differences


def _paired_types(files: _Pair, server: _Pair) -> list[tuple[Type | None, Type | None]]:
    """The types that the commit changes, as each side has them. They are matched by id, or else by name."""
    in_files = {type.id: type for type in changed_types(*files) if type.id in files[1].pins}
    names = {(type.kind, type.name): id for id, type in in_files.items()}
    on_server: dict[str, Type] = {}
    for type in changed_types(*server):
        if type.id not in server[1].pins:
            continue
        if type.public_id is not None and type.public_id in in_files:
            on_server[type.public_id] = type
        else:
            on_server[names.get((type.kind, type.name), type.id)] = type
    return [(in_files.get(id), on_server.get(id)) for id in in_files | on_server]


def _is_named_alike(mine: Type | None, other: Type | None) -> bool:
    return mine is None or other is None or (mine.id, mine.name) == (other.public_id, other.name)


def _changes_columns(before: Snapshot, after: Snapshot) -> bool:
    for type in changed_types(before, after):
        old, new = open_rows(before.pins.get(type.id)), after.pins.get(type.id)
        if old and (new is None or old.columns != new.open().columns):
            return True
    return False


@contextmanager
def _skipping(why: str) -> Iterator[None]:
    try:
        yield
    except NotServed:
        raise _Skipped("the server does not tell what the schema was then") from None
    except Gap:
        raise _Skipped(why) from None
    except Failed:
        raise _Skipped("the server fails on it") from None


def _changes(snapshots: _Pair, type: Type | None, why_not: str) -> Iterator[_Change]:
    if type is None:
        return
    old, new = snapshots[0].pins.get(type.id), snapshots[1].pins[type.id]
    with _skipping(why_not):
        for emit in diff_tables(open_rows(old), new.open(), ScanOptions(), Cost()).emits:
            before, after = _images(emit.before, emit.has_before), _images(emit.after, emit.has_after)
            yield from zip(emit.keys.column(0).to_pylist(), map(Op, emit.ops), before, after, strict=True)


def _images(table: pa.Table | None, present: Iterable[Any]) -> list[dict[str, bytes]]:
    """Each value as JSON, which tells 0.0 from -0.0 and, like the server, writes NaN as null."""
    named = zip(table.column_names, table.columns, strict=True) if table is not None else ()
    columns = {name: column.cast(_with_integer_times(column.type)).to_pylist() for name, column in named}
    return [
        {name: orjson.dumps(values[row], bytes.hex) for name, values in columns.items()} if has else {}
        for row, has in enumerate(present)
    ]


def _with_integer_times(type: pa.DataType) -> pa.DataType:
    """The type with integers in place of dates and times, since Python's datetime ends at the year 9999."""
    if pa.types.is_list(type):
        return pa.list_(_with_integer_times(type.value_type))
    return {pa.date32(): pa.int32(), TIME: pa.int64()}.get(type, type)


def _compare_type(in_files: Iterator[_Change], on_server: Iterator[_Change]) -> tuple[int, str | None]:
    same = 0
    for mine, other in zip_longest(in_files, on_server):
        difference = _one_sided(mine, other)
        if difference is None:
            assert mine and other
            difference = _unequal(mine, other)
        if difference:
            return same, difference
        same += 1
    return same, None


def _one_sided(mine: _Change | None, other: _Change | None) -> str | None:
    if mine and (other is None or mine[0] < other[0]):
        return f"has the {mine[1].word} of {mine[0]!r} in the files only"
    if other and (mine is None or other[0] < mine[0]):
        return f"has the {other[1].word} of {other[0]!r} on the server only"
    return None


def _unequal(mine: _Change, other: _Change) -> str | None:
    id, op = mine[:2]
    if op != other[1]:
        return f"{id!r} has the op {op.word} in the files, {other[1].word} on the server"
    for side, a, b in (("before", mine[2], other[2]), ("after", mine[3], other[3])):
        if names := sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name)):
            return f"{id!r} differs in {', '.join(names)} {side} its {op.word}"
    return None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _some(sentences: list[str]) -> list[str]:
    more = len(sentences) - _SHOWN
    return sentences[:_SHOWN] + ([f"And {more:,} more like that."] if more > 0 else [])
