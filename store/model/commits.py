"""Commits, the tables that each one pins, and the names by which users choose one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..remedies import LOG, Advice, Command
from .tables import Table, Type

MAIN = "main"


@dataclass(frozen=True)
class Commit:
    """One step of a first-parent history. `created_at` is in microseconds since 1970.

    `bookmark` is JSON that only the source reads. It is kept in checkpoints and handed back.
    """

    id: str
    version: int
    created_at: int
    parent_id: str | None = None
    merged_parent_id: str | None = None
    branch: str = MAIN
    actor: str | None = None
    bookmark: dict[str, Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Divergence:
    """Where one commit left another's history: their merge base, and who wrote what only the one has."""

    base: Commit
    actors: tuple[str, ...] = ()


#: A commit, or what `Source.find` takes: its id, a version number, a branch, a tag or a time.
CommitLike = Commit | str | int


@dataclass(frozen=True)
class Pin:
    """One table's version at one commit. Pins with equal `state` hold the same rows."""

    type: Type
    state: Hashable
    rows: int | None
    open: Callable[[], Table] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Snapshot:
    """Every table at one commit, by type id, in the order in which their changes come."""

    commit: Commit
    pins: Mapping[str, Pin]

    def pin(self, name: str) -> Pin:
        """The table of that name. Letter case counts only where it tells two apart."""
        pins = list(self.pins.values())
        for normalize in (str, str.casefold):
            found = [p for p in pins if normalize(name) in map(normalize, (p.type.name, _qualified(p.type)))]
            if len(found) == 1:
                return found[0]
            if found:
                choices = " or ".join(_qualified(pin.type) for pin in found)
                raise UsageError(f"{name!r} names more than one type. Write {choices}.")
        names = ", ".join(sorted(pin.type.name for pin in pins)) or "none"
        raise UsageError(f"There is no type {name!r} at commit {self.commit.id}. Choose from: {names}.")


def _qualified(type: Type) -> str:
    return f"{type.kind}:{type.name}"


def tidy_branch(name: str) -> str:
    """Without a trailing slash, and main in any letter case."""
    name = name.strip().rstrip("/")
    return MAIN if name.lower() in (MAIN, "") else name


def choose_commit(
    name: str,
    commits: Sequence[Commit],
    branches: Callable[[], Mapping[str, Commit]],
    by_tag_or_time: Callable[[str], Commit | None] = lambda _: None,
) -> Commit:
    """A whole id, else a branch, else a tag, else a time, else a prefix that only one id has."""
    by_id = {commit.id.casefold(): commit for commit in commits}
    wanted = name.strip().casefold()
    if wanted in by_id:
        return by_id[wanted]
    heads = branches()
    if (branch := tidy_branch(name)) in heads and wanted:
        return heads[branch]
    if commit := by_tag_or_time(name):
        return commit
    return _commit_by_prefix(name, by_id)


def _commit_by_prefix(name: str, by_id: Mapping[str, Commit]) -> Commit:
    wanted = name.strip().casefold()
    # A version number is no prefix of another: 1 does not mean 12.
    found = [c for id, c in by_id.items() if wanted and id.startswith(wanted) and not id.isdigit()]
    if len(found) > 1:
        some = ", ".join(commit.id for commit in found[:3])
        raise UsageError(f"{len(found)} commits start with {name!r}, such as {some}. Give more of the id.")
    if not found:
        raise UsageError(
            f"There is no commit or branch {name!r}.",
            Advice(
                LOG,
                " lists the commits, and ",
                Command("branches"),
                " the branches. A Lance tag or a time such as 2026-03-01T00:00Z names one too.",
            ),
        )
    return found[0]
