"""A stream's columns seen as one flat list of paths: each column, and each field inside one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...feed.structs import Path
from ...store.model import Role
from ..state.checkpoint import HIDING, Property, StructField, redactions_of
from .struct_fields import paths_in


@dataclass(frozen=True)
class Fields:
    columns: tuple[Property, ...]

    @cached_property
    def rules(self) -> dict[Path, tuple[str, ...]]:
        """Every path in order, with the rules that are bound to it."""
        found: dict[Path, tuple[str, ...]] = {}
        for column in self.columns:
            found[column.name,] = column.rules
            own = {field.path: field.rules for field in column.fields}
            found.update(((column.name, *path), own.get(path, ())) for path in paths_in(column.type))
        return found

    @cached_property
    def all_rules(self) -> set[str]:
        return {key for keys in self.rules.values() for key in keys}

    @cached_property
    def stored_paths(self) -> list[Path]:
        """All but the row id, which is in no file."""
        unstored = {column.name for column in self.columns if column.id is None}
        return [path for path in self.rules if path[0] not in unstored]

    @cached_property
    def key(self) -> set[Path]:
        return {(column.name,) for column in self.columns if column.role is Role.KEY}

    @cached_property
    def hidden(self) -> dict[Path, None]:
        """The paths that are excluded, masked or hashed, and those inside them, in order."""
        redacted = {path for path, how in redactions_of(self.columns).items() if how in HIDING}
        return dict.fromkeys(path for path in self.rules if not redacted.isdisjoint(_around(path)))

    @cached_property
    def published(self) -> list[Path]:
        """The innermost paths whose values are published as they are."""
        outer = {path[:-1] for path in self.rules}
        return [path for path in self.rules if path not in outer and path not in self.hidden]

    def rules_around(self, path: Path) -> list[str]:
        """Its own rules, and those of the column and the structs that it is in."""
        return [key for outer in _around(path) for key in self.rules[outer]]

    def are_like(self, columns: Sequence[Property]) -> bool:
        """Whether they have the same names, types, order and ids."""
        return _described(self.columns) == _described(columns)


def with_rules(columns: Sequence[Property], rules: Mapping[Path, tuple[str, ...]]) -> tuple[Property, ...]:
    """The columns with just these rules, ready to be bound."""
    inside: dict[str, list[StructField]] = {}
    for (name, *path), keys in rules.items():
        if path and keys:
            inside.setdefault(name, []).append(StructField(tuple(path), keys))
    return tuple(
        replace(column, rules=rules.get((column.name,), ()), fields=tuple(inside.get(column.name, ())))
        for column in columns
    )


def _around(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(1, len(path) + 1)]


def _described(columns: Sequence[Property]) -> list[tuple[str, str, str]]:
    return [(column.name, column.type, column.id) for column in columns if column.id is not None]
