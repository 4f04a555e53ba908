"""Keeps a table's rules with its values when it is renamed, copied or cloned inside a folder.

A table that shares a data file or a version with a restricted one gets that one's rules and evidence. A copy that was
compacted and cleaned up shares neither, so a table that appears later is held if it merely looks like one, or if
its first versions are gone, until the settings say what it is.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ...feed.structs import Path
from ...store.address import address_of, unscoped_id
from ...store.errors import Halt, OmnifeedError, Reason
from ...store.model import Kind, Partition, Source
from ..state.checkpoint import Evidence, Stream
from .evidence import TableAt, judge
from .fields import Fields
from .kinship import Relative, names_digest
from .rules import EXCLUDE_TYPES, WHERE, Rule, Rules, allows, hides, restricts, reviewed_setting


class Newcomers:
    """In each call, `streams` are all the checkpoint's. Only those of its own folder count."""

    def __init__(self, source: Source, rules: Rules, one_of_many: str | None = None) -> None:
        """`one_of_many` is the folder's name, if the checkpoint has other sources too."""
        self._source, self._rules, self._one_of_many = source, rules, one_of_many
        self._is_needed = rules.restrict and not source.is_one_history()
        self._restricted: dict[str, dict[str, str]] | None = None
        self._relatives: dict[str, Relative | None] = {}

    def with_inherited_rules(self, stream: Stream, table: Partition, streams: Mapping[str, Stream]) -> Stream:
        """For a table whose columns are read for the first time, or after a gap in which it may have been replaced."""
        if not (self._is_needed and table.field_history):
            return stream
        newcomer, streams = Relative(table), self._by_table(streams)
        if stream.evidence and stream.evidence.ids and newcomer.has_a_file_of(stream.evidence):
            return stream
        for original in self._originals(newcomer, streams):
            if not self._rules.excludes(original.rules):
                inherited = {key: pattern for key, pattern in original.rules.items() if restricts(key)}
                return replace(
                    stream, rules=inherited | stream.rules, columns=None, evidence=self._evidence_of(original)
                )
        return stream

    def admit(self, table: Partition, streams: Mapping[str, Stream]) -> None:
        """Halts if a table that appeared after the first run, or after a gap, may hold values that another hides."""
        if not (self._is_needed and table.field_history):
            return
        self._restricted, self._relatives = None, {}  # They may have been written since.
        streams = self._by_table(streams)
        known = streams.get(table.name)
        if known is None or known.dropped:
            self._admit_new(table, streams)
        elif known.columns is not None:  # Otherwise it was there before, and has only been selected.
            self._admit_after_gap(table, known, streams)

    def require_inherited_rules(self, stream: Stream) -> None:
        """Halts if a rule that the table has from another has left the settings. Whoever removed it meant that other."""
        if not stream.selected or self._rules.lists(stream.name):
            return
        lifted = [Rule.of(key) for key in stream.rules if restricts(key) and key not in self._rules.all]
        for rule in lifted:
            if not rule.is_about(stream.name) and (entries := self._entries_in_place_of(rule, stream)):
                problem = f"has had the rule {rule.pattern!r} of {rule.place}, since it is that table or a copy of it"
                raise self._held(stream.name, f"{problem}, and that rule has gone", entries, rule.setting)

    def evidence_of_excluded(self, table: Partition | None, stream: Stream) -> Evidence | None:
        """Of a table that is not selected. Only its manifest is read, and not even that has to succeed."""
        was_judged = stream.evidence is not None and bool(stream.evidence.ids)
        if table and table.field_history and not was_judged and self._restrictions(stream.name):
            with suppress(OmnifeedError):
                return Relative(table).evidence(stream.evidence)
        return stream.evidence

    def _by_table(self, streams: Mapping[str, Stream]) -> Mapping[str, Stream]:
        if self._one_of_many is None:
            return streams
        own = (
            id for id, stream in streams.items() if address_of(stream.partition).source == self._one_of_many
        )
        return {unscoped_id(id): streams[id] for id in own}

    # Which tables it comes from.

    def _originals(self, newcomer: Relative, streams: Mapping[str, Stream]) -> Iterator[Stream]:
        """The restricted tables that it is proven to come from, each with its rules. Those that were judged come first."""
        present = self._source.partitions()
        stricter = self._stricter_than(newcomer.name)
        for name, stream in streams.items():
            if stream.evidence is None or name == newcomer.name:
                continue
            is_likely = name in stricter or name not in present
            if _comes_from(newcomer, stream.evidence, is_likely=is_likely):
                yield replace(stream, rules=self._rules.bind_type(stream.rules, name))
        for name in stricter:
            if self._shares_files(newcomer, name):
                stream = streams.get(name) or Stream(Kind.TABLE, name, name)
                yield replace(stream, rules=self._rules.bind_type(stream.rules, name))

    def _stricter_than(self, name: str) -> Collection[str]:
        """The tables in the folder that have a rule which this one lacks. They count even before their own turn."""
        if self._restricted is None:
            found = {table: self._restrictions(table) for table in self._source.partitions()}
            self._restricted = {table: bound for table, bound in found.items() if bound}
        own = self._restrictions(name).keys()
        return dict.fromkeys(table for table, bound in self._restricted.items() if not bound.keys() <= own)

    def _restrictions(self, name: str) -> dict[str, str]:
        bound = self._rules.bind_type({}, name)
        return {
            key: pattern for key, pattern in bound.items() if restricts(key) or key.startswith(EXCLUDE_TYPES)
        }

    def _shares_files(self, newcomer: Relative, name: str) -> bool:
        other = self._relative(name)
        with suppress(OmnifeedError):
            if other and not other.files.isdisjoint(newcomer.files):
                return True
            # This reads a version for each pair of tables, so it is kept for those that a rule names.
            return bool(other and self._rules.restrict_exactly(name) and newcomer.was_cloned_from(other))
        return False

    def _relative(self, name: str) -> Relative | None:
        if name not in self._relatives:
            self._relatives[name], table = None, self._source.partitions().get(name)
            with suppress(OmnifeedError):  # Its own turn reports that.
                self._relatives[name] = Relative(table) if table and table.field_history else None
        return self._relatives[name]

    def _evidence_of(self, original: Stream) -> Evidence | None:
        if original.evidence and original.evidence.ids:
            return original.evidence
        table = self._source.partitions().get(original.name)
        if table is None:
            return None
        head = TableAt.head_of(table)
        return judge(replace(original, columns=None, evidence=None), head, head, self._rules).evidence

    # Which tables it looks like.

    def _admit_new(self, table: Partition, streams: Mapping[str, Stream]) -> None:
        if self._rules.lists(table.name):
            return
        newcomer, has_own_rule = Relative(table), self._rules.restrict_exactly(table.name)
        originals = list(self._originals(newcomer, streams))
        for original in originals:
            if self._rules.excludes(original.rules) and not has_own_rule:
                raise self._held(table.name, f"is {original.name}, which is excluded, or a copy of it")
        if originals:
            return
        if alike := self._named_like_hidden(table, None, streams):
            raise self._held(table.name, _like_hidden(alike), _entries(table.name, alike))
        if newcomer.is_cut and not has_own_rule:
            self._admit_without_first_versions(newcomer, streams)

    def _admit_without_first_versions(self, newcomer: Relative, streams: Mapping[str, Stream]) -> None:
        if self._comes_from_public(newcomer, streams):
            return
        for other in streams.values():
            self._require_not_moved_from(newcomer, other)

    def _comes_from_public(self, newcomer: Relative, streams: Mapping[str, Stream]) -> bool:
        """Whether it is a clone or a copy of a table that is published whole."""
        for name, stream in streams.items():
            other = self._relative(name) if name != newcomer.name and _is_published_whole(stream) else None
            with suppress(OmnifeedError):
                if other and newcomer.was_cloned_from(other):
                    return True
        return False

    def _admit_after_gap(self, table: Partition, known: Stream, streams: Mapping[str, Stream]) -> None:
        """Another table may have taken its place."""
        alike = self._named_like_hidden(table, known, streams)
        created_at = table.head().created_at
        if not alike or created_at <= self._rules.reviewed.get(table.name, 0):
            return
        if next(self._originals(Relative(table), streams), None) is None:
            entries = _entries(table.name, alike)
            raise self._held(
                table.name, _like_hidden(alike), entries, confirm=reviewed_setting(table.name, created_at)
            )

    def _named_like_hidden(
        self, table: Partition, known: Stream | None, streams: Mapping[str, Stream]
    ) -> dict[Path, str]:
        """Its new public columns and fields that have the name of a hidden one, each with the table that hid that."""
        hidden_in = _hiders_by_name(streams, table.name)
        if not hidden_in:
            return {}
        paths = self._new_public_paths(table, known)
        return {path: hidden_in[path[-1].casefold()] for path in paths if path[-1].casefold() in hidden_in}

    def _new_public_paths(self, table: Partition, known: Stream | None) -> list[Path]:
        """Those at the head that are no key, that `known` lacks, and that no rule hides or allows by name."""
        bound = self._rules.bind_type(known.rules if known else {}, table.name)
        fields = Fields(self._rules.bind_columns(table.name, bound, TableAt.head_of(table).columns))
        settled = {*fields.hidden, *fields.key}
        if known:
            settled.update(Fields(known.columns or ()).rules)
        unsettled = [path for path in fields.rules if path not in settled]
        return [path for path in unsettled if not self._is_listed(fields, path, table.name)]

    def _is_listed(self, fields: Fields, path: Path, table: str) -> bool:
        return any(allows(key) and Rule.of(key).names_exactly(table) for key in fields.rules_around(path))

    def _require_not_moved_from(self, newcomer: Relative, other: Stream) -> None:
        """For a table whose first versions are gone, and with them whatever would prove where it came from."""
        evidence, bound = other.evidence, self._rules.bind_type(other.rules, other.name)
        if evidence is None or other.name == newcomer.name:
            return
        own = self._restrictions(newcomer.name)
        hides_rows = any(key.startswith((WHERE, EXCLUDE_TYPES)) and key not in own for key in bound)
        if hides_rows and evidence.names == names_digest(newcomer.head):
            raise self._held(
                newcomer.name, f"has the columns of {other.name}, some or all of whose rows are left out"
            )
        if evidence.hidden_names:
            problem = (
                f"came without its first versions, so it may come from {other.name}, which has hidden values"
            )
            raise self._held(newcomer.name, problem, [f"{newcomer.name}.COLUMN"])

    def _entries_in_place_of(self, rule: Rule, stream: Stream) -> list[str]:
        """What the settings still lack in order to say the same of this table. Empty once they say enough."""
        bound = self._rules.bind_type({}, stream.name)
        if not hides(rule.key):
            is_restated = any(Rule.of(key).setting == rule.setting for key in bound)
            return (
                []
                if is_restated
                else [stream.name if rule.setting == WHERE else f"the public columns of {stream.name}"]
            )
        was = Fields(stream.columns or ())
        now = Fields(
            self._rules.bind_again(stream.name, self._rules.bind_type(stream.rules, stream.name), was.columns)
        )
        unhidden = [path for path, keys in was.rules.items() if rule.key in keys and path not in now.hidden]
        return [".".join((stream.name, *path)) for path in unhidden]

    def _held(
        self,
        table: str,
        problem: str,
        entries: Collection[str] = (),
        setting: str = "mask",
        *,
        confirm: str = "",
    ) -> Halt:
        types = json.dumps([*(self._rules.selected_types or ["*"]), table], ensure_ascii=False)
        rule = f"{', '.join(entries)} to select.{setting}" if entries else f"{table} to select.exclude_types"
        return Halt(
            Reason.SCHEMA_CHANGE,
            f"The table {table} {problem}. So nothing new of it was published. If it holds private values, add {rule}. "
            f"If they are public, say so with {confirm or f'`select.types: {types}`'}. Then restart.",
        )


def _like_hidden(alike: Mapping[Path, str]) -> str:
    columns, tables = ", ".join(map(".".join, alike)), ", ".join(dict.fromkeys(alike.values()))
    return f"has {columns}, which is or was hidden in {tables}, and so may be a copy"


def _comes_from(newcomer: Relative, evidence: Evidence, *, is_likely: bool) -> bool:
    """Looking for the very version costs a read, so that is done only for a likely original."""
    if newcomer.has_a_file_of(evidence):
        return True
    return is_likely and newcomer.has_the_version_of(evidence)


def _hiders_by_name(streams: Mapping[str, Stream], but: str) -> dict[str, str]:
    """For each name that another table than `but` hides, such a table."""
    return {name: id for id, other in streams.items() if id != but for name in _hidden_names(other)}


def _entries(table: str, paths: Iterable[Path]) -> list[str]:
    """As a rule would name them."""
    return [".".join((table, *path)) for path in paths]


def _is_published_whole(stream: Stream) -> bool:
    if not stream.selected or stream.columns is None:
        return False
    return not _hidden_names(stream) and not any(key.startswith(WHERE) for key in stream.rules)


def _hidden_names(stream: Stream) -> Collection[str]:
    if stream.evidence:
        return stream.evidence.hidden_names
    return {path[-1].casefold() for path in Fields(stream.columns or ()).hidden}  # As 0.2 left it.
