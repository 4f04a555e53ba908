"""Whole snapshots: the changes between any two, and the rows of one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Literal, get_args

from ..store.errors import UsageError
from ..store.model import Commit, Cost, Kind, Pin, ServedTable, Snapshot, Table, Type
from .diff.tables import diff_tables, table_rows
from .emit import Continuation, Emit, OnDuplicateKey, ScanOptions, as_continuation

_RANK = {kind: rank for rank, kind in enumerate(Kind)}


def place(kind: Kind, type_id: str) -> tuple[int, str]:
    """The sort key that orders types within a commit."""
    return _RANK[kind], type_id


def changed_types(before: Snapshot, after: Snapshot) -> list[Type]:
    """The types whose pins differ, in order. Tables with equal pins are never opened."""
    types = [pin.type for id, pin in before.pins.items() if id not in after.pins]
    for id, pin in after.pins.items():
        old = before.pins.get(id)
        if old is not pin and (old is None or old.state != pin.state):
            types.append(pin.type)
    return sorted(types, key=lambda type: place(type.kind, type.public_id or type.id))


def open_rows(pin: Pin | None) -> Table | None:
    """Opens the pinned table, or returns None if it is absent or known to be empty.

    An empty version is not opened, so it does not matter whether a cleanup has removed it.
    """
    return pin.open() if pin and pin.rows != 0 else None


def changes(
    before: Snapshot,
    after: Snapshot,
    *,
    types: Collection[str] | None = None,
    resume: Continuation | str | None = None,
    strategy: Literal["auto", "full"] = "auto",
    on_duplicate_key: OnDuplicateKey = "stop",
) -> Iterator[Emit]:
    """The net changes from `before` to `after`, which may be any two snapshots of one source.

    On a server, `before` must be the parent of `after`, or the same commit; otherwise this raises
    `UsageError`. `types` limits the changes to the types that have those names in either snapshot.
    `resume` skips every change up to and including that continuation. `on_duplicate_key` is the setting.
    """
    require_snapshots(before, after)
    chosen = _chosen(types, after, before)
    for type, options in _resumed(changed_types(before, after), chosen, resume, on_duplicate_key):
        new = after.pins.get(type.id)
        old_table, new_table = open_rows(before.pins.get(type.id)), new and new.open()
        if isinstance(new_table or old_table, ServedTable):
            if before.commit.id == after.commit.id:
                return
            _require_parent(before.commit, after.commit)
        yield from diff_tables(old_table, new_table, replace(options, strategy=strategy), Cost()).emits


def rows(
    snapshot: Snapshot,
    *,
    types: Collection[str] | None = None,
    resume: Continuation | str | None = None,
    on_duplicate_key: OnDuplicateKey = "stop",
) -> Iterator[Emit]:
    """Every row of a snapshot, in the order of `changes`, with the op `SNAPSHOT`."""
    require_snapshots(snapshot)
    chosen = _chosen(types, snapshot)
    every = changed_types(Snapshot(snapshot.commit, {}), snapshot)
    for type, options in _resumed(every, chosen, resume, on_duplicate_key):
        if table := open_rows(snapshot.pins[type.id]):
            yield from table_rows(table, options, Cost())


def require_snapshots(*given: object) -> None:
    """A commit does not know its source, so it cannot stand in for a snapshot."""
    for value in given:
        if not isinstance(value, Snapshot):
            raise UsageError(
                f"Give a Snapshot, and not a {type(value).__name__}. `source.snapshot(commit)` makes one, "
                "from a commit or its id."
            )


def _require_parent(before: Commit, after: Commit) -> None:
    """A served table yields the changes of its own commit, whichever table it is compared with."""
    if after.parent_id != before.id:
        raise UsageError(
            f"A server can only compare a commit with its parent, and {before.id} is not the parent of "
            f"{after.id}. Call `changes` for each consecutive pair of `source.commits()`, or open the "
            "graph's files, where any two commits can be compared."
        )


def _chosen(types: Collection[str] | None, *snapshots: Snapshot) -> set[str] | None:
    """The ids of the types that have one of these names in any of the snapshots."""
    if types is None:
        return None
    ids: set[str] = set()
    for name in [types] if isinstance(types, str) else types:
        errors: list[UsageError] = []
        for snapshot in snapshots:
            try:
                ids.add(snapshot.pin(name).type.id)
            except UsageError as error:
                errors.append(error)
        if len(errors) == len(snapshots):
            raise errors[0]
    return ids


def _resumed(
    types: list[Type], chosen: set[str] | None, resume: Continuation | str | None, policy: OnDuplicateKey
) -> Iterator[tuple[Type, ScanOptions]]:
    """Yields each chosen type that is still to be read, with the options that skip what `resume` covers."""
    if policy not in get_args(OnDuplicateKey):
        raise UsageError(
            f"on_duplicate_key is {policy!r}. Choose from: {', '.join(get_args(OnDuplicateKey))}."
        )
    for type, after_key in _remaining(types, resume):
        if chosen is None or type.id in chosen:
            yield type, ScanOptions(after_key=after_key, on_duplicate_key=policy)


def _remaining(types: list[Type], resume: Continuation | str | None) -> list[tuple[Type, bytes | None]]:
    """The types from the one that `resume` is in, each with the key after which its read goes on."""
    if resume is None:
        return [(type, None) for type in types]
    resume = as_continuation(resume)
    ids = [type.id for type in types]
    if resume.type_id not in ids:
        raise UsageError("That continuation is not from these snapshots. Resume with the ones that gave it.")
    current, *later = types[ids.index(resume.type_id) :]
    return [(current, resume.key), *((type, None) for type in later)]
