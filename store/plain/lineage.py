"""Finds the proofs that a field of one version of a plain table is a field of another. There are three:

1. Both read it from the same data file. Lance does not reuse an id while a listed file holds it, so an equal id then
   means the same field. This survives a rename, a restore, a cleanup and a copy of the table.
2. The one commit between them cannot move values: a `Project` only renames and drops, and a `Merge` adds fields or
   casts them in place.
3. The names, types, order and ids of all fields are as they were.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from ..lance.dataset import Dataset, Version
from ..lance.fragment import Fragment
from ..lineage import Layout, Lineage, Path, Trail
from ..model import BLOB, Commit, FieldHistory

_FEW_FRAGMENTS = 4


@dataclass(frozen=True)
class _Schema:
    """The part of a layout that versions share."""

    shape: str
    ids: Mapping[Path, int]
    holders: Mapping[int, tuple[int, ...]]  # For each of Lance's fields, those of `ids` that it is part of.

    @classmethod
    def of(cls, version: Version) -> _Schema:
        stored = version.field_ids
        children: dict[Path, list[Path]] = {}
        for path in stored:
            children.setdefault(path[:-1], []).append(path)
        named: dict[Path, Path] = {}
        for column in version.fields:
            named[column.name,] = (column.name,)
            named.update(_fields_inside((column.name,), (column.name,), column.type, children))
        ids = {path: stored[stored_path] for stored_path, path in named.items()}
        holders = {
            id: tuple(stored[path[:depth]] for depth in range(1, len(path) + 1) if path[:depth] in named)
            for path, id in stored.items()
        }
        described = repr((list(stored.items()), [str(column.type) for column in version.fields]))
        return cls(hashlib.sha256(described.encode()).hexdigest()[:24], ids, holders)


def _fields_inside(
    stored: Path, path: Path, type: pa.DataType, children: Mapping[Path, Sequence[Path]]
) -> Iterator[tuple[Path, Path]]:
    """Each struct field's path in Lance, which names list items and map entries too, and its path in rules."""
    inside = children.get(stored, ())
    if type == BLOB or not inside:
        return
    if pa.types.is_struct(type):
        for child, field in zip(inside, type, strict=True):
            yield child, (*path, field.name)
            yield from _fields_inside(child, (*path, field.name), field.type, children)
    elif pa.types.is_map(type):
        for child, part in zip(children[inside[0]], (type.key_type, type.item_type), strict=True):
            yield from _fields_inside(child, path, part, children)
    elif type.num_fields:
        yield from _fields_inside(inside[0], path, type.value_type, children)


class _Layout(Layout):
    def __init__(self, version: Version, schema: _Schema) -> None:
        self.version, self.shape, self.ids = version.number, schema.shape, schema.ids
        self._version, self._holders = version, schema.holders

    @property
    def first_files(self) -> tuple[str, ...]:
        return tuple(
            name for fragment in self._version.fragments[:_FEW_FRAGMENTS] for name in _file_names(fragment)
        )

    @cached_property
    def files(self) -> frozenset[str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return frozenset(name for fragment in self._version.fragments for name in _file_names(fragment))

    @property
    def is_clone(self) -> bool:
        return self._version.is_clone

    def ids_in(self, files: Collection[str]) -> set[int]:
        shared, found = self.files.intersection(files), set[int]()
        missing = dict(self._holders)
        for fragment in self._version.fragments if shared else ():
            if shared.isdisjoint(_file_names(fragment)):
                continue
            for id in list(missing):
                place = fragment.place_of(id)
                if place and place[0] in shared:
                    found.update(missing.pop(id))
        return found

    def operation_since(self, version: int) -> str | None:
        """The one operation that leads here from that version. None if there are several, or it is not known."""
        transaction = self._version.transaction if self.version == version + 1 else None
        return transaction.operation if transaction else None


def _file_names(fragment: Fragment) -> tuple[str, ...]:
    return tuple(path.rpartition("/")[2] for path in fragment.files)


class PlainFieldHistory(FieldHistory):
    def __init__(self, dataset: Dataset, version_at: Callable[[Commit], Version]) -> None:
        self._dataset, self._version_at = dataset, version_at
        self._last_schema: tuple[object, _Schema] | None = None

    def layout(self, commit: Commit) -> _Layout:
        return self._layout(self._version_at(commit))

    def trace(self, since: Trail, commit: Commit) -> Lineage:
        version = self._version_at(commit)
        last = self._layout(version)
        if since.version >= last.version or _has_same_fields(since, last):
            return _across(since, last)
        numbers = [number for number in version.dataset.numbers() if since.version <= number < last.version]
        first = self._layout(version.dataset.version(numbers[0])) if numbers else last
        stepwise = _across(since, first).followed_by(self._through(version.dataset, first, numbers[1:], last))
        return _with_shared_files(stepwise, since, last)

    def shape_at(self, time: int) -> str | None:
        for number in reversed(self._dataset.numbers()):
            version = self._dataset.read(number)
            if version and version.created_at <= time:
                return self._layout(version).shape if version.created_at == time else None
        return None

    def all_paths(self) -> set[Path]:
        versions = filter(None, map(self._dataset.read, self._dataset.numbers()))
        return {path for version in versions for path in self._layout(version).ids}

    def _through(self, dataset: Dataset, first: _Layout, between: Sequence[int], last: _Layout) -> Lineage:
        """Halves the history until each part has the same fields at both ends, or is one step."""
        if first is last or _has_same_fields(first.trail, last):
            return Lineage.unchanged(last.ids.values())
        if not between:
            return _step(first, last)
        half = len(between) // 2
        version = dataset.read(between[half])
        if version is None:  # A cleanup is under way.
            return self._through(dataset, first, between[half + 1 :], last)
        middle = self._layout(version)
        earlier = self._through(dataset, first, between[:half], middle)
        later = self._through(dataset, middle, between[half + 1 :], last)
        return _with_shared_files(earlier.followed_by(later), first.trail, last)

    def _layout(self, version: Version) -> _Layout:
        known = self._last_schema
        if known is None or known[0] is not version.fields:
            known = self._last_schema = version.fields, _Schema.of(version)
        return _Layout(version, known[1])


def _has_same_fields(before: Trail, after: Layout) -> bool:
    """Whether nothing between the two can matter. Without a shared file, an overwrite may have undone a trade of names."""
    return before.shape == after.shape and not after.files.isdisjoint(before.files)


def _step(before: _Layout, after: _Layout) -> Lineage:
    if before.shape == after.shape:
        return Lineage.unchanged(after.ids.values())
    kept = set(before.ids.values()).intersection(after.ids.values())
    match after.operation_since(before.version):
        case "project":
            return Lineage.unchanged(kept)
        case "merge":
            return _merged(before, after, kept)
        case None:
            return _across(before.trail, after)
        case _:
            return _with_shared_files(Lineage(), before.trail, after)


def _merged(before: Layout, after: Layout, kept: set[int]) -> Lineage:
    """A cast gives a field a new id. It must keep its place too, since one commit can cast two and trade their names."""
    same = {id: id for id in kept}
    for (old_path, old_id), (path, id) in zip(before.ids.items(), after.ids.items(), strict=False):
        if path == old_path and kept.isdisjoint((old_id, id)):
            same[id] = old_id
    lost = frozenset(before.ids.values()).difference(same.values())
    return Lineage(same, {id: lost for id in after.ids.values() if id not in same})


def _across(before: Trail, after: Layout) -> Lineage:
    """Over versions that cannot be read."""
    if before.shape == after.shape:
        return Lineage.unchanged(after.ids.values())
    same = _with_shared_files(Lineage(), before, after).same
    if not same:
        return Lineage()
    # The table was not overwritten. A field with a lower id than it has had may be an old one that a restore brought back.
    known, lost = frozenset(before.ids), frozenset(before.ids).difference(same)
    highest = max(known)
    new = [id for id in after.ids.values() if id not in same and (id in known or id > highest)]
    return Lineage(same, dict.fromkeys(new, lost))


def _with_shared_files(lineage: Lineage, before: Trail, after: Layout) -> Lineage:
    proven = {id: id for id in after.ids_in(before.files).intersection(before.ids)}
    replaces = {id: lost for id, lost in lineage.replaces.items() if id not in proven}
    return Lineage({**lineage.same, **proven}, replaces)
