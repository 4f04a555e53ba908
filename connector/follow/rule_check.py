"""Refuses rules that match nothing, before anything is published under them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from ...store.errors import UsageError
from ...store.model import Source, Table
from .columns import properties_of
from .rules import TYPES, Rule, Rules, matches

_LISTED = 60


@dataclass(frozen=True)
class _Candidate:
    name: str
    open: Callable[[], Table]


def check_rules(rules: Rules, source: Source, views: Collection[str]) -> None:
    """Checks the rules that are new against the head, and notes which of them must ignore case."""
    new = [rule for key, rule in rules.all.items() if key not in rules.folds]
    if not new:
        return
    types = list(_types(source))
    for rule in sorted(new, key=lambda rule: rule.names_properties):
        if rule.names_properties:
            rules.folds[rule.key] = _check_properties(rule, rules, types)
            continue
        names = [*(type.name for type in types), *(views if rule.setting == TYPES else ())]
        fold = next((fold for fold in (False, True) if matches(rule.pattern, names, fold)), None)
        awaits_tables = source.identity.kind == "folder" and any(letter in rule.pattern for letter in "*?[")
        if fold is None and not awaits_tables:
            raise _no_match(rule, "types", names)
        rules.folds[rule.key] = bool(fold)


def _types(source: Source) -> Iterator[_Candidate]:
    if source.identity.kind == "folder":  # A table that is not selected need not even have a key.
        yield from (
            _Candidate(name, cache(partial(_only_table, part))) for name, part in source.parts().items()
        )
    else:
        yield from (
            _Candidate(pin.type.name, cache(pin.open)) for pin in source.snapshot(source.head()).pins.values()
        )


def _only_table(part: Source) -> Table:
    (pin,) = part.snapshot(part.head()).pins.values()
    return pin.open()


def _check_properties(rule: Rule, rules: Rules, types: Sequence[_Candidate]) -> bool:
    if "." not in rule.pattern:
        raise UsageError(
            f"{rule.place} has {rule.pattern!r}. Write Type.property, or *.{rule.pattern} for every type."
        )
    existing: dict[str, None] = {}
    for fold in (False, True):
        found = False
        rules.folds[rule.key] = fold
        for type in types:
            pattern = rule.property_pattern([type.name], fold)
            if pattern is None:
                continue
            bound = rules.bind_type({}, type.name)
            if rules.excludes(bound) or not (rules.selects(bound) or rules.has_views):
                found |= "*" not in rule.pattern.removesuffix(
                    pattern
                )  # It is never opened, so never published.
                continue
            columns = rules.bind_columns(type.name, {rule.key: pattern}, properties_of(type.open()), {})
            found |= any(column.rules for column in columns)
            existing |= dict.fromkeys(f"{type.name}.{column.name}" for column in columns)
        if found:
            return fold
    del rules.folds[rule.key]
    raise _no_match(
        rule, *(("properties", existing) if existing else ("types", [type.name for type in types]))
    )


def _no_match(rule: Rule, what: str, names: Collection[str]) -> UsageError:
    listed = ", ".join(sorted(names)[:_LISTED]) + (", …" if len(names) > _LISTED else "")
    return UsageError(
        f"{rule.place} has {rule.pattern!r}, which matches nothing. The {what} are: {listed or 'none'}."
    )
