"""One of many sources, as it was when it was last looked at."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ..address import Address, address_of
from ..errors import NoSource, OmnifeedError, UsageError
from ..model import Identity, Partition, Source
from ..scoped import scoped
from .finders import Finder


@dataclass(frozen=True, eq=False)
class Member:
    """It has either a `source` or the `trouble` that kept that from being read."""

    name: str
    entries: tuple[str, ...]  # Those that have its name. Only one of them may be a source.
    source: Source | None = None
    trouble: OmnifeedError | None = None
    partitions: Mapping[str, Partition] = field(default_factory=dict)  # By their names among all sources.
    own_partitions: Mapping[str, Partition] = field(default_factory=dict)  # As `source` lists them.

    @classmethod
    def in_trouble(cls, name: str, entries: tuple[str, ...], trouble: OmnifeedError) -> Member:
        """Whatever may be a source gets a partition, so that its trouble is reported like any other."""
        stand_in = {} if isinstance(trouble, NoSource) else {Address(name).name: _Unreadable(name, trouble)}
        return cls(name, entries, trouble=trouble, partitions=stand_in)

    @property
    def can_change(self) -> bool:
        """Whether another look may find other partitions. One that is unreadable is looked at when it is retried."""
        return not self.source.is_one_history() if self.source else not self.partitions

    def looked_at(self, finder: Finder) -> Member:
        """The same object, if nothing has changed."""
        try:
            source = self.source or self._open(finder)
            listed = source.partitions()
        except OmnifeedError as error:
            is_as_before = type(error) is type(self.trouble) and str(error) == str(self.trouble)
            return self if is_as_before else Member.in_trouble(self.name, self.entries, error)
        if source is self.source and listed == self.own_partitions:
            return self
        partitions = dict(self._scoped(own_name, partition) for own_name, partition in listed.items())
        return Member(self.name, self.entries, source, None, partitions, listed)

    def _scoped(self, own_name: str, partition: Partition) -> tuple[str, Partition]:
        name = Address(self.name, address_of(own_name).table).name
        is_as_before = self.own_partitions.get(own_name) is partition
        return name, self.partitions[name] if is_as_before else scoped(partition, name)

    def _open(self, finder: Finder) -> Source:
        found: dict[str, Source] = {}
        missing = NoSource(f"There is no source {self.name}.")
        for entry in self.entries:
            try:
                found[entry] = finder.open(entry, self.name)
            except NoSource as error:
                missing = error
        if len(found) > 1:
            raise UsageError(f"{' and '.join(found)} would both be the source {self.name}. Rename one.")
        if not found:
            raise missing
        return next(iter(found.values()))


class _Unreadable(Partition):
    def __init__(self, name: str, trouble: OmnifeedError) -> None:
        self.name, self.identity, self._trouble = name, Identity("graph", name), trouble

    def _fail(self, *_: object, **__: Sequence[object]) -> NoReturn:
        raise copy.copy(self._trouble)  # The traceback of one that is raised again grows each time.

    head = commits = snapshot = branches = branch_list = _fail  # pyright: ignore[reportAssignmentType]
