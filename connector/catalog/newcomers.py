"""Keeps a table's rules with its values when it is renamed, copied or cloned inside a folder.

A table that shares a data file with a restricted one gets that one's rules and evidence. A copy that was compacted
shares no file, so a table that appears later is held if it merely looks like one, until the settings name it.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ...feed.structs import Path
from ...store.errors import Halt, OmnifeedError, Reason
from ...store.lineage import Layout
from ...store.model import Kind, Partition, Source
from ..state.checkpoint import Evidence, Stream, Verdicts
from .evidence import TableAt, judge
from .fields import Fields
from .rules import Rules, restricts


class Newcomers:
    """In each call, `streams` are all the checkpoint's. A folder's streams have the names of their tables as ids."""

    def __init__(self, source: Source, rules: Rules) -> None:
        self._source, self._rules = source, rules
        self._is_needed = rules.restrict and not source.is_one_history()
        self._named_heads: dict[str, Layout] | None = None

    def with_inherited_rules(self, stream: Stream, table: Partition, streams: Mapping[str, Stream]) -> Stream:
        """For a table whose columns are read for the first time, or after a gap in which it may have been replaced."""
        if not self._is_needed or (stream.evidence and _has_a_file(_head_layout(table), stream.evidence)):
            return stream
        for original in self._originals(table, streams):
            if not self._rules.excludes(original.rules):
                inherited = {key: pattern for key, pattern in original.rules.items() if restricts(key)}
                return replace(
                    stream, rules=inherited | stream.rules, columns=None, evidence=original.evidence
                )
        return stream

    def admit(self, table: Partition, streams: Mapping[str, Stream]) -> None:
        """Halts if a table that appeared after the first run, or after a gap, may hold values that another hides."""
        if not self._is_needed or self._rules.name_exactly(table.name):
            return
        known = streams.get(table.name)
        is_new = known is None or known.dropped
        if known and not is_new and known.columns is None:  # It was there before, and has only been selected.
            return
        self._named_heads = None  # They may have been written since.
        originals = list(self._originals(table, streams))
        for original in originals:
            if is_new and self._rules.excludes(original.rules):
                raise self._held(table, f"shares data files with {original.name}, which is excluded")
        if not originals:
            self._require_unlike_the_others(table, known, streams)

    def evidence_of_excluded(self, table: Partition | None, stream: Stream) -> Evidence | None:
        """Enough to know the table under another name. Only its manifest is read, and not even that has to succeed."""
        if table and stream.evidence is None and self._rules.excludes_name(stream.name):
            with suppress(OmnifeedError):
                layout = _head_layout(table)
                verdicts = Verdicts(layout.first_files)
                return Evidence(layout.version, table.head().created_at, layout.shape, verdicts=(verdicts,))
        return stream.evidence

    def _originals(self, table: Partition, streams: Mapping[str, Stream]) -> Iterator[Stream]:
        """The restricted tables with which this one shares a data file, each with its rules and its evidence."""
        head, named = _head_layout(table), self._heads_of_named()
        for name, layout in named.items():
            if name != table.name and not head.files.isdisjoint(layout.files):
                yield self._judged(streams.get(name) or Stream(Kind.TABLE, name, name))
        present = self._source.partitions()
        for name, stream in streams.items():
            if stream.evidence is None or name == table.name:
                continue
            is_likely = name in named or name not in present
            if _has_a_file(head, stream.evidence) or (is_likely and _had_a_file(table, stream.evidence)):
                yield self._judged(stream)

    def _judged(self, stream: Stream) -> Stream:
        stream = replace(stream, rules=self._rules.bind_type(stream.rules, stream.name))
        if stream.evidence or self._rules.excludes(stream.rules):
            return stream
        head = TableAt.head_of(self._source.partitions()[stream.name])
        return judge(replace(stream, columns=None), head, head, self._rules)

    def _heads_of_named(self) -> dict[str, Layout]:
        """Of the tables that a rule restricts by name. They count even before their own turn has come."""
        if self._named_heads is None:
            self._named_heads = {}
            for name, table in self._source.partitions().items():
                if self._rules.restrict_exactly(name):
                    with suppress(OmnifeedError):  # Its own turn reports that.
                        self._named_heads[name] = _head_layout(table)
        return self._named_heads

    def _require_unlike_the_others(
        self, table: Partition, known: Stream | None, streams: Mapping[str, Stream]
    ) -> None:
        paths = self._newly_public_paths(table, known)
        present = self._source.partitions()
        for name, other in streams.items():
            hidden_names = _hidden_names(other) if name != table.name else ()
            for path in paths:
                if path[-1].casefold() in hidden_names:
                    column = ".".join(path)
                    raise self._held(
                        table, f"has {column}, like a column that is or was hidden in {name}", column
                    )
            if other.evidence and name not in present and (known is None or known.dropped):
                self._require_not_moved_from(table, name, other.evidence)

    def _require_not_moved_from(self, table: Partition, gone: str, evidence: Evidence) -> None:
        """A table that has lost every file that is remembered of it has been compacted, and cleaned up."""
        if table.head().version <= evidence.version or table.oldest_readable() is None:
            return
        problem = f"came with its first versions removed, and {gone} has gone"
        if self._rules.excludes_name(gone):
            raise self._held(table, f"{problem}, which is excluded")
        if evidence.hidden_names:
            raise self._held(table, f"{problem}, which hid some values", "COLUMN")

    def _newly_public_paths(self, table: Partition, known: Stream | None) -> list[Path]:
        columns, name = TableAt.head_of(table).columns, table.name
        bound = self._rules.bind_type(known.rules if known else {}, name)
        fields = Fields(self._rules.bind_columns(name, bound, columns))
        judged = Fields((known and known.columns) or ()).rules
        return [
            path
            for path in fields.rules
            if not (path in fields.hidden or path in fields.key or path in judged)
        ]

    def _held(self, table: Partition, problem: str, column: str | None = None) -> Halt:
        types = json.dumps([*(self._rules.selected_types or ["*"]), table.name], ensure_ascii=False)
        rule = f"{table.name}.{column} to select.mask" if column else f"{table.name} to select.exclude_types"
        return Halt(
            Reason.SCHEMA_CHANGE,
            f"The table {table.name} {problem}. It may be that table or a copy of it, so nothing new of it was published. "
            f"If so, add {rule}. If its values are public, name it with `select.types: {types}`. Then restart.",
        )


def _head_layout(table: Partition) -> Layout:
    assert table.field_history
    return table.field_history.layout(table.head())


def _hidden_names(stream: Stream) -> Collection[str]:
    if stream.evidence:
        return stream.evidence.hidden_names
    return {path[-1].casefold() for path in Fields(stream.columns or ()).hidden}  # As 0.2 left it.


def _has_a_file(layout: Layout, evidence: Evidence) -> bool:
    return any(not layout.files.isdisjoint(verdicts.files) for verdicts in evidence.verdicts)


def _had_a_file(table: Partition, evidence: Evidence) -> bool:
    """A table that was moved or copied has the original's history, and so the very version that was judged."""
    assert table.field_history
    if evidence.version < table.head().version:
        with suppress(OmnifeedError):  # It has no such version.
            return _has_a_file(table.field_history.layout(table.find(evidence.version)), evidence)
    return False
