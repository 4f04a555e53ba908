"""Every source that a `*` matches. Each of their partitions is one of this source's."""

from __future__ import annotations

import copy
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial

from .. import clock
from ..address import Address, address_of
from ..concurrently import Inquiry
from ..errors import Halt, NoSource, OmnifeedError, Reason, Unreachable
from ..model import MAX_SOURCES, Commit, DefaultKeys, Identity, Partition, Source, Type
from ..scoped import scoped_type
from ..storage import is_openable
from .finders import Finder
from .member import Member

log = logging.getLogger("omnifeed")

_FEW = 16  # Up to here, every folder is looked at for new tables at each poll.
_ROUND_SECONDS = 2.0  # Beyond that, each is looked at once in this time.


class ManySources(Source):
    """A source is known by its place, since tenants are often copies of one graph."""

    def __init__(self, finder: Finder, name: str, branch: str, default_keys: DefaultKeys | None) -> None:
        self.name, self.remote, self.route = name, finder.remote, finder.route
        self.identity, self.location = Identity("many", name, branch), finder.location
        self.default_keys = default_keys
        self._finder, self._lock = finder, threading.RLock()
        self._inquiry = Inquiry[Member, Member](remote=finder.remote)
        self._entries: list[str] = []
        self._listed: tuple[object, float] = None, 0.0  # The finder's stamp, and until when the entries hold.
        self._members: dict[str, Member] = {}
        self._partitions: Mapping[str, Partition] | None = None  # None once a member has changed.
        self._due: set[str] = set()
        self._round = deque[str]()  # The members that can change, those looked at longest ago first.
        self._round_at = clock.monotonic()
        self._is_needed: Callable[[Type], bool] | None = None
        self._list()  # It opens no source, since a command may be about just one.
        self._was_empty = not self._members
        if self._was_empty:
            log.warning("Nothing matches %s yet. If you expected something, check the path.", self.location)

    def partitions(self) -> Mapping[str, Partition]:
        with self._lock:
            self._list_if_due()
            self._look_at(self._take_due())
            if self._partitions is None:
                members = self._members.values()
                self._partitions = {name: p for member in members for name, p in member.partitions.items()}
                self._renew_round()
            return self._partitions

    def members(self) -> Mapping[str, Source]:
        with self._lock:
            self.partitions()
            return {name: member.source for name, member in self._members.items() if member.source}

    def member_of(self, partition: str) -> Source | None:
        member = self._member_with(partition)
        return member.source if member else None

    def partitions_beside(self, partition: str) -> Mapping[str, Partition]:
        member = self._member_with(partition)
        return member.partitions if member else {}

    def trouble_with(self, partition: str) -> OmnifeedError | None:
        member = self._member_with(partition)
        if member is None or member.source:
            return None
        return copy.copy(member.trouble) or Unreachable(f"{member.name} has not answered yet.")

    def leave_slow_behind(self) -> None:
        self._inquiry.leave_slow_behind()

    def forget(self, partition: str) -> None:
        address = address_of(partition)
        with self._lock:
            member = self._member_with(partition)
            if member is None or address.branch is not None:
                return
            if member.source and address.table is not None:
                member.source.forget(address.table)
            elif member.source:
                self._finder.clear_caches(member.entries)
                closed = Unreachable(f"{member.name} has not answered yet.")
                self._put(Member.in_trouble(member.name, member.entries, closed))
            self._due.add(member.name)
            self._listed = None, 0.0

    def limit_whole_reads(self, is_needed: Callable[[Type], bool]) -> None:
        self._is_needed = is_needed
        for member in list(self._members.values()):
            self._limit_whole_reads(member)

    def only_partition(self) -> Partition:
        raise NoSource(
            f"Each source under {self.location} has its own history. Give the path of one in place of the `*`."
        )

    def is_moved_from(self, offsets: Mapping[str, Commit]) -> bool:
        """One known source is not enough, since it may have been copied in among others."""
        partitions = self.partitions()
        known = sum(name in partitions and _has(partitions[name], offsets[name]) for name in offsets)
        return 2 * known > len(offsets)

    def holds_one_table_per_source(self) -> bool:
        pattern = self._finder.pattern
        return (pattern.after + pattern.inside).rstrip("/").endswith(".lance")

    def word_for_tables(self) -> str:
        return "types and tables"

    def can_compare_any_commits(self) -> bool:
        return self.route == "files"

    def obstacle_to_joins(self) -> str | None:
        return None if self.route == "files" else "behind a server"

    def is_keyed_by_settings(self) -> bool:
        return self.default_keys is not None

    def may_be_unmounted(self) -> bool:
        return self._was_empty and not self._members

    def own_troubles(self, partition: str) -> tuple[type[OmnifeedError], ...]:
        return (OmnifeedError,)

    def is_partial_outage(self, error: Unreachable) -> bool:
        return error.may_be_one_source

    def can_be_slow_in_part(self) -> bool:
        return True

    def has_arrivals(self) -> bool:
        return True

    def _member_with(self, partition: str) -> Member | None:
        return self._members.get(address_of(partition).source or "")

    # Which entries there are.

    def _list_if_due(self) -> None:
        stamp, until = self._listed
        is_cheap = len(self._entries) <= _FEW and not self.remote
        if not is_cheap and stamp == self._finder.stamp() and clock.monotonic() < until:
            return
        try:
            self._list()
        except NoSource as error:
            raise Unreachable(f"{error.statement} It was there before, so check the volume too.") from error

    def _list(self) -> None:
        stamp, entries = self._finder.stamp(), self._finder.entries()
        if entries != self._entries:
            self._take(self._matches(entries))
        self._entries, self._listed = entries, (stamp, clock.monotonic() + _ROUND_SECONDS)

    def _matches(self, entries: Collection[str]) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        for entry in entries:
            if (name := self._finder.pattern.name_of(entry)) and _can_follow(entry):
                found[name] = (*found.get(name, ()), entry)
        if len(found) > MAX_SOURCES:
            raise Halt(
                Reason.LIMIT,
                f"{self.location} matches {len(found):,} entries, and one connector follows at most "
                f"{MAX_SOURCES:,} sources. Divide them among several connectors, each with a folder or a prefix.",
            )
        if not found and any(member.source for member in self._members.values()):
            # A missing volume must not be taken for the end of every source.
            raise Unreachable(f"Nothing matches {self.location} any more. Check the volume or the bucket.")
        return found

    def _take(self, matches: Mapping[str, tuple[str, ...]]) -> None:
        known = self._members
        kept = {name: known[name] for name in known if matches.get(name) == known[name].entries}
        if gone := known.keys() - kept.keys():
            self._finder.clear_caches(entry for name in gone for entry in known[name].entries)
        self._members = {name: kept.get(name) or Member(name, entries) for name, entries in matches.items()}
        self._due |= matches.keys() - kept.keys()
        self._partitions = None

    # What is in them.

    def _take_due(self) -> set[str]:
        due, self._due = self._due, set()
        if len(self._round) <= _FEW:
            return due.union(self._round)
        now = clock.monotonic()
        count = int(len(self._round) * (now - self._round_at) / _ROUND_SECONDS)
        if count:
            self._round_at = now
        for _ in range(min(count, len(self._round))):
            due.add(self._round[0])
            self._round.rotate(-1)
        return due

    def _renew_round(self) -> None:
        changing = dict.fromkeys(name for name, member in self._members.items() if member.can_change)
        in_order = dict.fromkeys(name for name in self._round if name in changing) | changing
        self._round = deque(in_order)

    def _look_at(self, names: Collection[str]) -> None:
        members = [self._members[name] for name in sorted(names) if name in self._members]
        for was, now in self._inquiry.ask(members, lambda member: member.looked_at(self._finder)).items():
            if now is not was and self._members.get(was.name) is was:
                self._limit_whole_reads(now)
                self._put(now)

    def _put(self, member: Member) -> None:
        self._members[member.name] = member
        self._partitions = None

    def _limit_whole_reads(self, member: Member) -> None:
        if member.source and self._is_needed:
            member.source.limit_whole_reads(partial(_as_scoped, self._is_needed, Address(member.name).name))


def _as_scoped(is_needed: Callable[[Type], bool], partition: str, type: Type) -> bool:
    return is_needed(scoped_type(type, partition))


def _can_follow(entry: str) -> bool:
    if is_openable(entry):
        return True
    log.warning("%a is left out, since a source's name must be UTF-8 text. Rename it.", entry)
    return False


def _has(partition: Partition, commit: Commit) -> bool:
    try:
        partition.commits(commit)
    except Halt:
        return False
    return True
