"""Matches the names and globs in rules with types, columns and the paths of fields."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ...feed.structs import Path


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(pattern: str, names: Iterable[str], fold: bool) -> bool:
    """With `fold`, letter case is ignored."""
    if fold:
        pattern, names = pattern.casefold(), [name.casefold() for name in names]
    if not is_glob(pattern):
        return pattern in names
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def matches_path(pattern: str, path: Path, fold: bool) -> bool:
    """Each name must match a part of its own, so a `*` does not reach into a struct."""
    if len(path) == 1:
        return matches(pattern, path, fold)
    return any(
        letter == "."
        and matches(pattern[:at], path[:1], fold)
        and matches_path(pattern[at + 1 :], path[1:], fold)
        for at, letter in enumerate(pattern)
    )


class PathPatterns:
    """The patterns of many rules, by the rules' keys. Plain names are looked up, since an allow-list can have thousands."""

    def __init__(self, patterns: Mapping[str, str], ignores_case: Mapping[str, bool]) -> None:
        self._places = {key: place for place, key in enumerate(patterns)}
        self._names: dict[tuple[str, bool], list[str]] = {}
        self._globs: list[tuple[str, str, bool]] = []
        for key, pattern in patterns.items():
            fold = ignores_case.get(key, False)
            if is_glob(pattern):
                self._globs.append((key, pattern, fold))
            elif pattern:
                self._names.setdefault((pattern.casefold() if fold else pattern, fold), []).append(key)

    def matching(self, path: Path) -> set[str]:
        name = ".".join(path)
        found = {key for key, pattern, fold in self._globs if matches_path(pattern, path, fold)}
        return found.union(self._names.get((name, False), ()), self._names.get((name.casefold(), True), ()))

    def in_order(self, keys: Iterable[str]) -> tuple[str, ...]:
        """Leaves out the keys of other rules."""
        return tuple(sorted((key for key in keys if key in self._places), key=self._places.__getitem__))
