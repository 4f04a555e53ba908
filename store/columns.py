"""Matches columns across schema versions, and names them in images."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar


class Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def id(self) -> str | None: ...
    @property
    def stable(self) -> bool: ...
    @property
    def type(self) -> object: ...


Old = TypeVar("Old", bound=Named)


def match_columns(before: Sequence[Old], after: Sequence[Named]) -> dict[str, Old]:
    """Maps the name of each column of `after` to the same column in `before`.

    Columns match by stable id if both have one, and otherwise by name. Among those left over, an equal id and
    type is taken as a rename. Such ids come last because Lance reuses them.
    """
    matched = _by_stable_id(before, after)
    for match in (_by_name, _by_reusable_id):
        old, new = _left_over(before, after, matched)
        matched |= match(old, new)
    return matched


def _left_over(
    before: Sequence[Old], after: Sequence[Named], matched: Mapping[str, Old]
) -> tuple[list[Old], list[Named]]:
    taken = {column.name for column in matched.values()}
    old = [column for column in before if column.name not in taken]
    new = [column for column in after if column.name not in matched]
    return old, new


def _by_stable_id(before: Sequence[Old], after: Sequence[Named]) -> dict[str, Old]:
    by_id = {column.id: column for column in before if column.stable}
    return {column.name: by_id[column.id] for column in after if column.stable and column.id in by_id}


def _by_name(before: Sequence[Old], after: Sequence[Named]) -> dict[str, Old]:
    by_name = {column.name: column for column in before}
    matched: dict[str, Old] = {}
    for column in after:
        old = by_name.get(column.name)
        # Two stable ids that differ are two columns, whatever their names.
        if old and not (old.stable and column.stable):
            matched[column.name] = old
    return matched


def _by_reusable_id(before: Sequence[Old], after: Sequence[Named]) -> dict[str, Old]:
    by_id = {(column.id, column.type): column for column in before if column.id and not column.stable}
    matched: dict[str, Old] = {}
    for column in after:
        old = by_id.get((column.id or "", column.type))
        if old and not column.stable:
            matched[column.name] = old
    return matched


def image_names(properties: Sequence[str]) -> list[str]:
    """Returns the name of each property in an image. One called `id`, `src` or `dst` gets a trailing underscore."""
    names: list[str] = []
    for name in properties:
        if name in ("id", "src", "dst"):
            name += "_"
            while name in properties:
                name += "_"
        names.append(name)
    return names
