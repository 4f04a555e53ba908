"""Refuses rules that match nothing, before anything is published under them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ...feed.structs import Path
from ...store.address import address_of, scoped_id
from ...store.errors import Halt, NoBranch, OmnifeedError, UsageError
from ...store.model import Partition, Pin, Role, Source, Table
from ..state.checkpoint import Property, Stream
from .columns import properties_of
from .filters import check_at_head
from .partitioning import check_partition_rules
from .patterns import is_glob, matches, matches_path
from .rules import TYPES, WHERE, Rule, Rules
from .struct_fields import paths_in

_LISTED = 60


@dataclass(frozen=True)
class Candidate:
    """A type at the head. A folder's table has no `pin`, and is opened only if a rule needs its columns."""

    id: str
    name: str
    partition: Partition
    rules: Rules
    pin: Pin | None = None
    #: Whether a table that cannot be read counts as having no columns, so that it stops no other source.
    may_fail: bool = False

    @cached_property
    def table(self) -> Table:
        (pin,) = [self.pin] if self.pin else self.partition.snapshot(self.partition.head()).pins.values()
        return pin.open()

    @cached_property
    def columns(self) -> tuple[Property, ...]:
        try:
            return properties_of(self.table)
        except OmnifeedError:
            if not self.may_fail:
                raise
            return ()

    @cached_property
    def is_read(self) -> bool:
        bound = self.rules.bind_type({}, self.name)
        return _is_read(self.rules, bound, in_view=self.rules.has_views)

    @cached_property
    def paths(self) -> list[Path]:
        return [(column.name, *path) for column in self.columns for path in ((), *paths_in(column.type))]

    @cached_property
    def _spellings(self) -> dict[bool, set[str]]:
        """The dotted paths as they are, and in one letter case."""
        names = {*map(".".join, self.paths), *(column.declared for column in self.columns if column.declared)}
        return {False: names, True: {name.casefold() for name in names}}

    def has_a_match(self, rule: Rule, pattern: str, fold: bool) -> bool:
        """It also refuses a rule that would hide a key."""
        if rule.hides or is_glob(pattern):
            columns = self.rules.bind_columns(self.name, {rule.key: pattern}, self._columns_for(pattern))
            return any(column.all_rules for column in columns) or self._matches_elsewhere(rule, pattern, fold)
        return (pattern.casefold() if fold else pattern) in self._spellings[fold]

    def _columns_for(self, pattern: str) -> Sequence[Property]:
        """A plain name can match only its own column, unless it is a key. There may be thousands of both."""
        first = pattern.partition(".")[0].casefold()
        own = () if is_glob(pattern) else self._by_first_name.get(first, ())
        return own if own and all(column.role is Role.PROPERTY for column in own) else self.columns

    @cached_property
    def _by_first_name(self) -> dict[str, list[Property]]:
        found: dict[str, list[Property]] = {}
        for column in self.columns:
            for name in {column.name, column.declared or column.name}:
                found.setdefault(name.partition(".")[0].casefold(), []).append(column)
        return found

    def _matches_elsewhere(self, rule: Rule, pattern: str, fold: bool) -> bool:
        if self._had_a_match(rule, pattern, fold):
            return True
        return rule.hides and any(matches_path(pattern, path, fold) for path in self._paths_on_branches())

    def _paths_on_branches(self) -> Iterator[Path]:
        """A rule may hide a column that only a followed branch of a plain table has."""
        if not (self.rules.branches and self.partition.field_history):
            return
        branches = self.partition.branch_list()
        for name in branches.names():
            if any(matches(pattern, [name], False) for pattern in self.rules.branches):
                with suppress(Halt, NoBranch):
                    history = branches.open(name).partition.field_history
                    yield from history.all_paths() if history else ()

    def _had_a_match(self, rule: Rule, pattern: str, fold: bool) -> bool:
        """In a table whose history the operator has reviewed, a rule may hide a column of an older version."""
        history = self.partition.field_history
        if not (history and rule.hides and self.name in self.rules.reviewed):
            return False
        return any(matches_path(pattern, path, fold) for path in history.all_paths())


def check_rules(
    rules: Rules, source: Source, views: Collection[str], streams: Mapping[str, Stream] | None = None
) -> None:
    """Checks the rules that are new against the head, and notes which of them must ignore case.

    `streams` are the checkpoint's.
    """
    streams = streams or {}
    new = unchecked(rules)
    unopened = _unopened(streams) if rules.about_properties else {}
    is_filtered = any(rule.setting == WHERE for rule in rules.all.values())
    if not (new or is_filtered or unopened):
        return
    types = list(_types(source, rules))
    check_new_rules(new, rules, source, types, views, streams)
    has_new_view = _has_new_view(views, streams)
    for type in types:
        if is_filtered:
            _check_filter(type, streams.get(type.id), rules)
        if type.id in unopened:
            _check_newly_read(type, unopened[type.id], rules, in_view=has_new_view)


def unchecked(rules: Rules) -> list[Rule]:
    return [rule for key, rule in rules.all.items() if key not in rules.ignores_case]


def _has_new_view(views: Collection[str], streams: Mapping[str, Stream]) -> bool:
    installed = {stream.name for stream in streams.values() if stream.path and stream.selected}
    return not installed.issuperset(views)


def _unopened(streams: Mapping[str, Stream]) -> dict[str, Stream]:
    return {id: s for id, s in streams.items() if s.columns is None and not (s.selected or s.dropped)}


def check_new_rules(
    new: Sequence[Rule],
    rules: Rules,
    source: Source,
    types: Sequence[Candidate],
    views: Collection[str],
    streams: Mapping[str, Stream],
) -> None:
    # The rules about types come first, since they decide which types the others are checked against.
    for rule in sorted(new, key=lambda rule: rule.names_properties):
        view = rules.partition_by.get(rule.key, ("",))[0]
        if matches(view, views, True):  # A view's columns are checked when they are known.
            fold = not matches(view, views, False)
        elif rule.names_properties:
            fold = _check_properties(rule, rules, types)
        else:
            fold = _check_types(rule, rules, source, types, views, streams)
        rules.ignores_case[rule.key] = fold
    if new and rules.partition_by:
        check_partition_rules(rules, _partitioned_tables(rules, types))


def _partitioned_tables(rules: Rules, types: Sequence[Candidate]) -> Iterator[Table]:
    for type in types:
        is_named = bool(rules.partition_rules(rules.bind_type({}, type.name)))
        if is_named and rules.selects_name(type.name) and type.columns:
            yield type.table


def _check_types(
    rule: Rule,
    rules: Rules,
    source: Source,
    types: Sequence[Candidate],
    views: Collection[str],
    streams: Mapping[str, Stream],
) -> bool:
    """Returns whether the rule must ignore case."""
    names = _type_names(source, types, streams)
    if rule.setting == TYPES:
        names.update(views)
    if rule.setting == WHERE and rule.pattern in rules.view_names:  # Globs match no view.
        return False
    for fold in (False, True):
        if matches(rule.pattern, names, fold):
            return fold
    if is_glob(rule.pattern) and not source.is_one_history():  # Its tables may be yet to come.
        return False
    if rule.setting == WHERE and rules.view_names:
        raise UsageError(
            f"{no_match(rule, 'types', names)} A view takes its exact name: {', '.join(sorted(rules.view_names))}."
        )
    raise no_match(rule, "types", names)


def _type_names(source: Source, types: Sequence[Candidate], streams: Mapping[str, Stream]) -> set[str]:
    names = {type.name for type in types}
    # A dropped table can be excluded, which is the way to go on without emptying its topic.
    names.update(s.name for s in streams.values() if not s.dropped and source.identity.table_in(s.partition))
    return names


def _check_filter(type: Candidate, stream: Stream | None, rules: Rules) -> None:
    """One that is in use is left alone, so that the commits before the one that breaks it are still published."""
    bound = rules.bind_type(stream.rules if stream else {}, type.name)
    sql = rules.where(bound)
    if not sql or not _is_read(rules, bound, in_view=rules.has_views):
        return
    is_new_rule = not all(key in rules.checked for key in bound if key.startswith(f"{WHERE} "))
    is_other_condition = stream is not None and [filter.written for filter in stream.filters] != [sql]
    if is_new_rule or is_other_condition:
        check_at_head(sql, type.table)


def _is_read(rules: Rules, bound: Collection[str], *, in_view: bool) -> bool:
    """Whether a type with these rules is read, for its own topic or for a view."""
    return not rules.excludes(bound) and (rules.selects(bound) or in_view)


def _check_newly_read(type: Candidate, stream: Stream, rules: Rules, *, in_view: bool) -> None:
    """Checks the rules of a type that is about to be read for the first time.

    They were never checked against its properties, and have not followed any renames.
    """
    bound = rules.bind_type(stream.rules, type.name)
    if not _is_read(rules, bound, in_view=in_view):
        return
    for key, pattern in bound.items():
        rule = rules.all[key]
        must_match = rule.names_properties and rule.restricts and _names_one_type(rule, pattern)
        if must_match and not type.has_a_match(rule, pattern, rules.ignores_case.get(key, False)):
            raise no_match(rule, "properties", property_names([type]))


def _types(source: Source, rules: Rules) -> Iterator[Candidate]:
    for name, partition in source.partitions().items():
        yield from types_in(name, partition, rules)


def types_in(name: str, partition: Partition, rules: Rules) -> list[Candidate]:
    if table := address_of(name).table:
        return [Candidate(scoped_id(name, table), table, partition, rules)]
    pins = partition.snapshot(partition.head()).pins
    return [Candidate(id, pin.type.name, partition, rules, pin) for id, pin in pins.items()]


def _check_properties(rule: Rule, rules: Rules, types: Sequence[Candidate]) -> bool:
    """Returns whether the rule must ignore case."""
    if "." not in rule.pattern:
        raise UsageError(
            f"{rule.place} has {rule.pattern!r}. Write Type.property, or *.{rule.pattern} for every type."
        )
    for fold in (False, True):
        rules.ignores_case[rule.key] = fold
        # Every type is looked at, since the rule may name a key in any of them.
        found = [_fits(rule, type, fold) for type in types]
        if any(found):
            return fold
    del rules.ignores_case[rule.key]
    named = [type for type in types if rule.is_about(type.name) and type.is_read]
    if named:
        raise no_match(rule, "properties", property_names(named))
    raise no_match(rule, "types", [type.name for type in types])


def _fits(rule: Rule, type: Candidate, fold: bool) -> bool:
    pattern = rule.property_pattern([type.name], fold)
    if pattern is None:
        return False
    if not type.is_read:  # It is never published, so a rule that names it exactly needs no check.
        return _names_one_type(rule, pattern)
    return type.has_a_match(rule, pattern, fold)


def _names_one_type(rule: Rule, pattern: str) -> bool:
    return "*" not in rule.pattern.removesuffix(pattern)


def property_names(types: Sequence[Candidate]) -> set[str]:
    return {".".join((type.name, *path)) for type in types for path in type.paths}


def no_match(rule: Rule, what: str, names: Collection[str]) -> UsageError:
    listed = ", ".join(sorted(names)[:_LISTED]) + (", …" if len(names) > _LISTED else "")
    return UsageError(
        f"{rule.place} has {rule.pattern!r}, which matches nothing. The {what} are: {listed or 'none'}."
    )
