"""Chooses the key columns of a plain table."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from ..address import Address
from ..errors import Gap, Unreachable, UsageError
from ..lance.dataset import Dataset, Version
from ..lance.key_columns import USUAL_KEY, can_be_key, keyed_by, usual_key
from ..model import MAIN, NO_KEY, ROW_HASH, DefaultKeys, NoKey
from ..remedies import Advice, reset_to_snapshot

#: The key columns of every table, or of each by name or glob.
NamedKeys = Sequence[str] | Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Keys:
    """How the tables of a source get their keys."""

    named: NamedKeys = ()
    #: For a reader that needs no key. It reads a table without one, rather than turn to the `defaults`.
    optional: bool = False
    defaults: DefaultKeys = dataclasses.field(default_factory=DefaultKeys)
    #: The source's name, if it is one of many that share the `defaults`.
    source: str | None = None


ROW_ID = "_rowid"
_AFTER_A_CHANGE_OF_KEY = Advice(
    "The key is not the same in every version, as after a rename. So name the columns of the newest version, then "
    "publish its rows under that key with ",
    reset_to_snapshot(needs_new_settings=True),
    ".",
    without_kafka="The key is not the same in every version, as after a rename. So name the columns of the newest "
    "version.",
)


class _NoSuchColumn(UsageError):
    """This version lacks a key column, which a later one may add."""


class TableKey:
    """One table's key: the columns in the settings, else its declared primary key, else its stable row ids.

    Failing those, it takes its default.
    """

    def __init__(
        self, table: str, keys: Keys, dataset_of: Callable[[str], Dataset], *, in_folder: bool
    ) -> None:
        self._table, self._dataset_of, self._in_folder = table, dataset_of, in_folder
        self._optional, self._defaults = keys.optional, keys.defaults
        self._partition = Address(keys.source, table if in_folder else None).name
        self._named = named = keys.named
        wanted = _entry_for(table, named) if isinstance(named, Mapping) else named
        self._wanted = [wanted] if isinstance(wanted, str) else list(wanted)
        self._later: tuple[range, list[str]] = range(0), []

    def columns(self, version: Version) -> list[str]:
        """The names of the key columns in this version. There are none under `key: none`."""
        try:
            names = self._names(version)
        except _NoSuchColumn as missing:
            if not self._changes_at(version):
                raise
            raise UsageError(missing.statement, _AFTER_A_CHANGE_OF_KEY) from None
        types = {field.name: field.type for field in version.fields_and_leaves}
        if ROW_HASH in names:
            raise UsageError(f"The name {ROW_HASH} is reserved in keys. Rename that column of {self._table}.")
        for name in names:
            if name in types and not can_be_key(types[name]):
                raise UsageError(
                    f"Column {name!r} of {self._table} is a {types[name]} and cannot be a key. "
                    "Set source.key to columns of strings, numbers, booleans, binary, dates or timestamps."
                )
        return names

    def is_in(self, version: Version) -> bool:
        """False if the version lacks one of the key columns."""
        try:
            self._names(version)
        except UsageError as error:
            return not isinstance(error, _NoSuchColumn)
        return True

    def forget(self) -> None:
        """Drops what it has learnt from later versions, since the table may have been made again."""
        self._later = range(0), []

    def _changes_at(self, version: Version) -> bool:
        """For a version that lacks a key column: whether others have it, so that no key suits the whole history."""
        if not self._wanted:  # The key was taken from another version.
            return True
        dataset = version.dataset
        others = {max(version.number - 1, 1), dataset.latest() or version.number}
        return any(self.is_in(other) for other in map(dataset.read, others) if other)

    def _names(self, version: Version) -> list[str]:
        if version.stable_row_ids and self._wanted == [ROW_ID]:
            return [ROW_ID]
        if self._wants_none(version):
            return []
        if key := self._spelled(self._wanted, version) or _declared_key(version):
            return key
        if version.stable_row_ids:
            return [ROW_ID]
        if self._optional:
            return self._spelled(self._declared_later(version), version)
        return self._spelled(self._default(version), version)

    def _wants_none(self, version: Version) -> bool:
        is_none = [name.casefold() for name in self._wanted] == [NO_KEY]
        return is_none and not any(field.name.casefold() == NO_KEY for field in version.fields)

    def _default(self, version: Version) -> Sequence[str]:
        """A key that is kept comes before one declared later, so that every process reads a version alike."""
        kept = self._defaults.kept.get(self._partition)
        if kept is not None and kept != (ROW_ID,):
            return kept
        if declared := self._declared_later(version):
            return declared
        chosen = self._choose(version)
        if isinstance(chosen, NoKey):
            why = (
                f" Its `{USUAL_KEY}` is not taken as the key, since {chosen.objection}."
                if chosen.objection
                else ""
            )
            raise UsageError(
                f"The table {self._table} declares no primary key and has no stable row ids.{why} {self._advice(version)}"
            )
        self._defaults.kept[self._partition] = chosen
        return chosen

    def _choose(self, version: Version) -> tuple[str, ...] | NoKey:
        choose, dataset = self._defaults.choose, version.dataset
        if choose is None:
            return NoKey()
        try:
            head = dataset.version(dataset.latest() or version.number)
            return choose(keyed_by(self._table, head, usual_key(head)))
        except Gap as gap:  # No change is lost: the head has only moved on.
            raise Unreachable(f"{gap} Try again.") from gap

    def _spelled(self, wanted: Sequence[str], version: Version) -> list[str]:
        """The names as the version spells them. Letter case counts only where it tells two columns apart."""
        names = [field.name for field in version.fields_and_leaves]
        chosen: list[str] = []
        for name in wanted:
            alike = [name] if name in names else [n for n in names if n.casefold() == name.casefold()]
            if len(alike) != 1:
                raise _NoSuchColumn(
                    f"Version {version.number} of {self._table} has no column {name!r}. {self._advice(version)}"
                )
            chosen += alike
        return list(dict.fromkeys(chosen))

    def _declared_later(self, version: Version) -> list[str]:
        """Returns the primary key that a later version declares, if any.

        LanceDB declares a key in a separate version after creating the table, so it applies to earlier ones
        too.
        """
        known, key = self._later
        if version.number not in known:
            dataset, key = self._dataset_of(version.dataset.branch or MAIN), []
            later = [number for number in dataset.numbers() if number > version.number]
            for number in later if later and _declared_key(dataset.read(later[-1])) else ():
                if key := _declared_key(dataset.read(number)):
                    self._later = range(version.number, number), key
                    break
        return key

    def _advice(self, version: Version) -> str:
        names = ", ".join(field.name for field in version.fields if can_be_key(field.type))
        choice = (
            f"Set source.key to the columns that identify a row, from: {names}. If none do, "
            if names
            else "No column can be a key, so "
        )
        advice = f"{choice}set `source.key: {NO_KEY}`, which publishes inserts and deletes of whole rows."
        if not self._in_folder:
            return advice
        entry = f"{json.dumps(self._table, ensure_ascii=False)}: {NO_KEY}"
        if isinstance(self._named, Mapping):
            return f"{advice} For this table alone, put `{entry}` in the map."
        others = f', "*": {json.dumps(self._wanted, ensure_ascii=False)}' if self._wanted else ""
        return f"{advice} So that the folder's other tables keep their keys, write it as `source.key: {{{entry}{others}}}`."


def _entry_for(table: str, keys: Mapping[str, Sequence[str]]) -> Sequence[str]:
    """The entry with the table's name, or else the first whose glob matches it."""
    if table in keys:
        return keys[table]
    return next((key for pattern, key in keys.items() if fnmatchcase(table, pattern)), ())


def _declared_key(version: Version | None) -> list[str]:
    """Returns the primary key's columns in order. Those with position 0 (not given) come last, in schema order."""
    fields = [
        field for field in (version.fields_and_leaves if version else ()) if field.key_position is not None
    ]
    return [field.name for field in sorted(fields, key=lambda f: (not f.key_position, f.key_position))]
