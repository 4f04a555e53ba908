"""The selection rules, and how they bind to types and properties.

A rule binds by name, once, and the checkpoint then remembers what it is bound to. So it follows a
rename for as long as it stays in the settings, while a rule that is new knows only today's names.
"""

from __future__ import annotations

import hashlib
import hmac
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from ...feed.structs import Path
from ...store.errors import UsageError
from ...store.filters import all_of
from ...store.model import Kind, Role
from ..settings.model import Settings
from ..state.checkpoint import ALL_OPS, Property, Redaction, Stream, StructField
from .patterns import PathPatterns, matches
from .struct_fields import fields_of, paths_in
from .struct_keys import require_keys_in_clear

TYPES, EXCLUDE_TYPES, WHERE, SHOW = "types", "exclude_types", "where", "show"
PROPERTIES, PARTITION_BY = "properties", "partition_by"
_REDACTIONS = {"exclude_properties": Redaction.EXCLUDE, "mask": Redaction.MASK, "hash": Redaction.HASH}
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Rule:
    """One entry of a list in `select`, a column of `kafka.partition_by`, or with `view` one of that view's properties."""

    setting: str
    pattern: str
    view: str | None = None

    @classmethod
    def of(cls, key: str) -> Rule:
        """For the key of a rule of `select`, which may have left the settings."""
        setting, _, pattern = key.partition(" ")
        return cls(setting, pattern)

    @property
    def key(self) -> str:
        return f"{self.setting}{f'[{self.view}]' if self.view else ''} {self.pattern}"

    @property
    def place(self) -> str:
        section = "kafka" if self.setting == PARTITION_BY else "select"
        return f"views.{self.view}.properties" if self.view else f"{section}.{self.setting}"

    @property
    def names_properties(self) -> bool:
        return self.setting not in (TYPES, EXCLUDE_TYPES, WHERE)

    @property
    def hides(self) -> bool:
        return self.setting in _REDACTIONS

    @property
    def restricts(self) -> bool:
        """Whether a type that it misses would publish more."""
        return restricts(self.key)

    @property
    def keeps_back(self) -> bool:
        """Whether it keeps tables, rows or values back."""
        return self.restricts or self.setting == EXCLUDE_TYPES

    def is_about(self, type: str) -> bool:
        return self.property_pattern([type], True) is not None

    def names_exactly(self, type: str) -> bool:
        """Whether it is about this type by its name, and not through a glob."""
        pattern, name = self.pattern.casefold(), type.casefold()
        return pattern.startswith(f"{name}.") if self.names_properties else pattern == name

    def property_pattern(self, type_names: Iterable[str], fold: bool) -> str | None:
        """The part of the pattern that matches properties, or None if the rule does not apply to this type.

        Every dot is tried as the separator, since tables and columns can have dots in their names.
        """
        if not self.names_properties:
            return "" if matches(self.pattern, type_names, fold) else None
        for at, letter in enumerate(self.pattern):
            if letter == "." and matches(self.pattern[:at], type_names, fold):
                return self.pattern[at + 1 :]
        return None


def allows(key: str) -> bool:
    """Whether the rule with this key is part of an allow-list."""
    return key.startswith(f"{PROPERTIES} ")


def partitions(key: str) -> bool:
    return key.startswith(f"{PARTITION_BY} ")


def hides(key: str) -> bool:
    """Whether the rule with this key excludes, masks or hashes properties."""
    return key.partition(" ")[0] in _REDACTIONS


def restricts(key: str) -> bool:
    """Whether a type would publish more without the rule with this key."""
    return hides(key) or key.startswith((f"{WHERE} ", f"{PROPERTIES} "))


def reviewed_setting(table: str, created_at: int) -> str:
    """The entry of `select.reviewed` that covers the table's versions up to this time."""
    time = (_EPOCH + timedelta(microseconds=created_at)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return f"`select.reviewed: {json.dumps({table: time}, ensure_ascii=False)}`"


def selected_by(ignores_case: Mapping[str, bool], name: str) -> bool:
    """Whether the rules that a checkpoint lists select a type of this name."""
    hits: dict[str, list[bool]] = {}
    for key, fold in ignores_case.items():
        setting, _, pattern = key.partition(" ")
        hits.setdefault(setting, []).append(matches(pattern, [name], fold))
    return any(hits.get(TYPES, [True])) and not any(hits.get(EXCLUDE_TYPES, []))


def masks_key(stream: Stream) -> bool:
    """Whether messages must leave out the stream's keys, which its records carry in clear.

    Logs reach more people than topics do, so they get no value at all from a table that hides something.
    """
    if stream.evidence and stream.evidence.hidden_names:
        return True
    if any(column.hides for column in (*(stream.columns or ()), *(stream.former_columns or ()))):
        return True
    return stream.kind is Kind.TABLE and any(  # As in `mask: [users.*]`, for a table that has only its key.
        hides(rule) and matches(pattern, stream.key, True) for rule, pattern in stream.rules.items()
    )


def _selection_rules(settings: Settings) -> list[Rule]:
    names = (TYPES, EXCLUDE_TYPES, WHERE, PROPERTIES, *_REDACTIONS)
    return [Rule(name, pattern) for name in names for pattern in getattr(settings.select, name)]


def _view_rules(settings: Settings) -> list[Rule]:
    views = settings.views.items()
    return [Rule(SHOW, pattern, name) for name, view in views for pattern in view.properties or ()]


def _partition_rules(settings: Settings) -> dict[Rule, tuple[str, str]]:
    """Each with the type and the column that it names."""
    return {
        Rule(PARTITION_BY, f"{type}.{column}"): (type, column)
        for type, columns in settings.kafka.partition_by.items()
        for column in columns
    }


class Rules:
    """The rules in the settings.

    `ignores_case` has an entry for each rule that was validated, which is True if the rule matched only when letter case
    was ignored.
    """

    def __init__(
        self, settings: Settings, ignores_case: Mapping[str, bool], *, views_only: bool = False
    ) -> None:
        select = settings.select
        partition_by = _partition_rules(settings)
        listed = [*_selection_rules(settings), *_view_rules(settings), *partition_by]
        #: The type and the column of each rule of `kafka.partition_by`, by its key.
        self.partition_by = {rule.key: words for rule, words in partition_by.items()}
        self.keeps_one = settings.on_duplicate_key == "keep_one"
        self.all = {rule.key: rule for rule in listed}
        self.ignores_case = {key: fold for key, fold in ignores_case.items() if key in self.all}
        self.checked = frozenset(self.ignores_case)  # By an earlier process.
        self.hash_key = select.hash_key_bytes
        self.ops = tuple(op for op in ALL_OPS if op in select.ops)
        self.about_properties = any(rule.names_properties for rule in listed)
        self.has_views = bool(settings.views)
        self.view_names = settings.view_names
        self._conditions = {Rule(WHERE, pattern).key: sql for pattern, sql in select.where.items()}
        self._views, self._views_only = settings.views.keys(), views_only
        self.selected_types = select.types
        #: Whether any rule keeps tables, rows or values back.
        self.restrict = any(rule.keeps_back for rule in listed)
        self._references = settings.blobs == "reference"
        self.branches = settings.source.branches
        #: By table, the time up to which its columns are what their names say, in microseconds since 1970.
        self.reviewed = {
            name: (time - _EPOCH) // timedelta.resolution for name, time in select.reviewed.items()
        }

    @property
    def hash_key_id(self) -> str | None:
        """A fingerprint that reveals a change of the hash key, but not the key."""
        return (
            hmac.new(self.hash_key, b"\x00key id", hashlib.sha256).hexdigest()[:16] if self.hash_key else None
        )

    def bind_type(
        self, bound: Mapping[str, str], name: str, *, former: str | None = None, keep: bool = False
    ) -> dict[str, str]:
        """The rules about the type that is called `name` today. `keep` retains those that have left the settings.

        Rules that hide rows or properties also match the `former` name, which the type had at the commit being read.
        """
        kept = {key: pattern for key, pattern in bound.items() if keep or key in self.all}
        for key, rule in self.all.items():
            if kept.get(key):  # It is bound already, and follows the type through renames.
                continue
            names = [name, former] if former and rule.restricts else [name]
            pattern = rule.property_pattern(names, self.ignores_case.get(key, False))
            if pattern is not None:
                kept[key] = pattern
        return self._without_old_allow_list(kept) if keep else kept

    def _without_old_allow_list(self, bound: dict[str, str]) -> dict[str, str]:
        """Beside the allow-list in the settings, an entry that has left them would publish more."""
        if not any(allows(key) and key in self.all for key in bound):
            return bound
        return {key: pattern for key, pattern in bound.items() if key in self.all or not allows(key)}

    def selects(self, bound: Collection[str]) -> bool:
        named = not self.selected_types or any(key.startswith(f"{TYPES} ") for key in bound)
        return named and not self.excludes(bound) and not self._views_only

    def where(self, bound: Collection[str]) -> str | None:
        """The condition on a type's rows. If several rules name the type, a row must meet them all."""
        return all_of(self._conditions[key] for key in sorted(self._conditions) if key in bound) or None

    def where_named(self, name: str) -> str | None:
        """The condition that is written for just this name, unless it was found to mean a type in another letter case."""
        key = Rule(WHERE, name).key
        return None if self.ignores_case.get(key) else self._conditions.get(key)

    def publishes(self, stream: Stream) -> bool:
        return (
            stream.name in self._views
            if stream.path
            else self.selects(self.bind_type(stream.rules, stream.name))
        )

    def partition_rules(self, bound: Mapping[str, str]) -> dict[str, str]:
        """Those among the bound rules, in the order of the settings."""
        return {key: bound[key] for key in self.partition_by if key in bound}

    def selects_name(self, name: str) -> bool:
        return self.selects(self.bind_type({}, name))

    def restrict_exactly(self, name: str) -> bool:
        """Whether a rule keeps this table, or some of it, back by its name and not through a glob."""
        return any(rule.keeps_back and rule.names_exactly(name) for rule in self.all.values())

    def lists(self, name: str) -> bool:
        """Whether `select.types` has this very name."""
        return name.casefold() in map(str.casefold, self.selected_types)

    def excludes(self, bound: Collection[str]) -> bool:
        return any(key.startswith(f"{EXCLUDE_TYPES} ") for key in bound)

    def bind_columns(
        self,
        type: str,
        bound: Mapping[str, str],
        columns: Sequence[Property],
        at_head: Mapping[Path, Path] | None = None,
        in_use: Collection[str] = (),
    ) -> tuple[Property, ...]:
        """Gives each column, and the fields inside it, their rules and redactions.

        Rules are written with the names `at_head`, where those are known to differ. The entries of the allow-list that
        are `in_use` have had a column, so they are not about one that will only get their name later.
        """
        # A rule that chooses partitions keeps to its column, even if another takes the name.
        patterns = _kept_to_their_columns(partitions, bound, columns)
        matcher = _Matcher(PathPatterns(patterns, self.ignores_case), at_head or {}, in_use)
        is_listed = any(map(allows, bound))
        has_paths = any("." in pattern for pattern in bound.values())
        treated: list[Property] = []
        for column in columns:
            keys = matcher.rules_for(column, (), column.rules)
            rules = {(): tuple(k for k in keys if self._applies(k, patterns[k], type, column, columns))}
            if has_paths or column.fields:
                rules |= matcher.rules_inside(column)
            treated.append(self._treated(column, rules, is_listed))
        require_keys_in_clear(type, bound, treated)
        return tuple(treated)

    def bind_again(
        self,
        type: str,
        bound: Mapping[str, str],
        columns: Sequence[Property],
        at_head: Mapping[Path, Path] | None = None,
        in_use: Collection[str] = (),
    ) -> tuple[Property, ...]:
        """For columns whose table is not read. An entry of the allow-list keeps to its column, whatever the names."""
        return self.bind_columns(
            type, _kept_to_their_columns(allows, bound, columns), columns, at_head, in_use
        )

    def _treated(self, column: Property, rules: Mapping[Path, tuple[str, ...]], is_listed: bool) -> Property:
        is_allowed = not is_listed or column.role in (Role.KEY, Role.ENDPOINT)
        redactions = _redactions(column.type, (), rules, is_allowed)
        if not redactions and self._references and column.type == "blob":
            redactions[()] = Redaction.REFERENCE
        fields = tuple(
            StructField(path, keys, redactions.get(path))
            for path, keys in rules.items()
            if path and (keys or path in redactions)
        )
        return replace(column, rules=rules[()], redaction=redactions.get(()), fields=fields)

    def _applies(
        self, key: str, pattern: str, type: str, column: Property, columns: Sequence[Property]
    ) -> bool:
        setting = key.partition(" ")[0]
        if setting not in _REDACTIONS or column.role is Role.PROPERTY:
            return True
        if column.role is Role.KEY_PROPERTY and setting == "exclude_properties":
            return True
        if column.role is not Role.KEY_PROPERTY and pattern.casefold() != column.name.casefold():
            return False  # `Person.*` means the properties, and `id` is not a property.
        others = ", ".join(other.name for other in columns if other.role is Role.PROPERTY) or "none"
        raise UsageError(
            f"select.{setting} has {key.partition(' ')[2]!r}, but {type}.{column.name} is part of a key, which "
            f"records carry in clear. Take it out of the rule, or exclude the whole type. Its other properties "
            f"are: {others}."
        )


@dataclass(frozen=True)
class _Matcher:
    patterns: PathPatterns
    at_head: Mapping[Path, Path]
    in_use: Collection[str]

    def rules_inside(self, column: Property) -> dict[Path, tuple[str, ...]]:
        carried = {field.path: field.rules for field in column.fields}
        return {path: self.rules_for(column, path, carried.get(path, ())) for path in paths_in(column.type)}

    def rules_for(self, column: Property, path: Path, carried: Collection[str]) -> tuple[str, ...]:
        """The rules for a column, or with a `path` for one of its fields. Either of its names is enough to hide it."""
        own = (column.name, *path)
        by_own_name = self.patterns.matching(own) | self.patterns.matching(
            (column.declared or column.name, *path)
        )
        later = self.at_head.get(own, own)
        if later == own:
            return self.patterns.in_order({*carried, *by_own_name})
        found = {key for key in by_own_name if not (allows(key) or partitions(key))}
        found |= {
            key for key in self.patterns.matching(later) if key in by_own_name or key not in self.in_use
        }
        return self.patterns.in_order({*carried, *found})


def _kept_to_their_columns(
    is_meant: Callable[[str], bool], bound: Mapping[str, str], columns: Sequence[Property]
) -> dict[str, str]:
    """Empties the pattern of each such rule that a column carries already, so that it matches no other."""
    carried = {key for column in columns for key in column.all_rules if is_meant(key)}
    return {key: "" if key in carried else pattern for key, pattern in bound.items()}


def _redactions(
    type: str, path: Path, rules: Mapping[Path, Sequence[str]], is_allowed: bool
) -> dict[Path, Redaction]:
    """The redactions of the value at `path` and of the fields inside it. A field has one only if it is stricter."""
    settings = {key.partition(" ")[0] for key in rules.get(path, ())}
    own = _strictest(settings)
    is_allowed = is_allowed or PROPERTIES in settings
    fields = {(*path, name): inner for name, inner in fields_of(type) if (*path, name) in rules}
    inside: dict[Path, Redaction] = {}
    for field, inner in fields.items():
        inside |= _redactions(inner, field, rules, is_allowed)
    if own is Redaction.EXCLUDE or _has_nothing_left(fields, inside, is_allowed):
        return {path: Redaction.EXCLUDE}
    if own is None:
        return inside
    return {path: own} | _stricter_than(own, inside)


def _strictest(settings: Collection[str]) -> Redaction | None:
    return next((how for setting, how in _REDACTIONS.items() if setting in settings), None)


def _has_nothing_left(fields: Collection[Path], inside: Mapping[Path, Redaction], is_allowed: bool) -> bool:
    """A struct stays for as long as one of its fields does, even if the allow-list has only that field."""
    if not fields:
        return not is_allowed
    return all(inside.get(field) is Redaction.EXCLUDE for field in fields)


def _stricter_than(own: Redaction, inside: Mapping[Path, Redaction]) -> dict[Path, Redaction]:
    rank = list(Redaction).index
    return {path: how for path, how in inside.items() if rank(how) < rank(own)}
