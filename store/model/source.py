"""The questions that every kind of source answers: about itself, each of its histories, and their branches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypeVar

from ..address import WHOLE, address_of
from ..errors import Gap, Halt, OmnifeedError, Unreachable, UsageError
from ..lineage import Layout, Lineage, Path, Trail
from ..remedies import LOG, Advice
from ..times import parse_time, spelled
from .commits import MAIN, Commit, CommitLike, Divergence, Pin, Snapshot, choose_commit
from .tables import DefaultKeys, Type

_Value = TypeVar("_Value")

MAX_TYPES = 2000
MAX_TABLES = 5000
MAX_SOURCES = 2000


@dataclass(frozen=True)
class Identity:
    """Identifies a source and its branch, so that a checkpoint is never applied to another.

    A graph's `id` is its first commit's; a table's or folder's is its name. `witness` changes when a
    branch is deleted and created again, and `domain` is OmniGraph's namespace for the graph's type ids. Either is None,
    and is not compared, where it cannot be read.
    """

    kind: Literal["graph", "table", "folder", "many"]
    id: str
    branch: str = MAIN
    domain: str | None = None
    witness: str | None = None

    @property
    def is_of_many(self) -> bool:
        """Whether it stands for all the sources that a `*` matches."""
        return self.kind == "many"

    def table_in(self, partition: str) -> str | None:
        """The name of the one table that a folder's partition holds. None for a partition that holds a whole source."""
        return address_of(partition).table if self.kind in ("folder", "many") else None

    def by_partition(self, values: Mapping[str, _Value]) -> _Value | dict[str, _Value]:
        """The values as users see them: by table for a folder, and otherwise the one value."""
        if self.is_of_many:
            return {str(address_of(name)): value for name, value in values.items()}
        return values[WHOLE] if WHOLE in values else dict(values)


class FieldHistory(ABC):
    """The fields of one plain table over time. Its methods raise `Gap` for a commit that a cleanup has removed."""

    @abstractmethod
    def layout(self, commit: Commit) -> Layout: ...

    @abstractmethod
    def trace(self, since: Trail, commit: Commit) -> Lineage:
        """Follows each change of schema that survives between the two."""

    @abstractmethod
    def shape_at(self, time: int) -> str | None:
        """Of the version that was made at this time, if that survives."""

    @abstractmethod
    def all_paths(self) -> set[Path]:
        """The columns and fields of every version that survives."""

    def later_paths(self, before: Commit, after: Commit) -> dict[Path, Path]:
        """For each field at `before` that is proven to last until `after`, its path there."""
        old, new = self.layout(before), self.layout(after)
        same = self.trace(old.trail, after).same
        old_paths = {id: path for path, id in old.ids.items()}
        return {old_paths[same[id]]: path for path, id in new.ids.items() if id in same}


class Source(ABC):
    """A graph, a Lance table or a folder of tables. It is only ever read, and threads may share it.

    A source has one or more partitions, each with a history of its own. Code outside `store` asks it the
    questions below, and never which kind of source it is.
    """

    name: str
    identity: Identity
    #: Where it is, for a source whose `identity` is only a name that others can have too.
    location: str | None = None
    #: Whether the source is read from its files or through a server. Each route has type ids of its own, so a checkpoint
    #: records it.
    route: Literal["files", "server"] = "files"
    #: Whether every read is a request over the network.
    remote: bool = False
    #: If `is_keyed_by_settings`, what becomes of a table that has no key of its own, and for which none is named.
    default_keys: DefaultKeys | None = None

    @abstractmethod
    def partitions(self) -> Mapping[str, Partition]:
        """The histories in this source, by name. Each call looks again, since a folder's tables come and go."""

    def members(self) -> Mapping[str, Source]:
        """If it stands for many sources, those that can be read, by name. Their partitions have their own names."""
        return {}

    def member_of(self, partition: str) -> Source | None:
        """The one source that has this partition, as of the last listing. None if that is gone or unreadable."""
        return self

    def partitions_beside(self, partition: str) -> Mapping[str, Partition]:
        """Those of the one source that has this partition."""
        return self.partitions()

    def trouble_with(self, partition: str) -> OmnifeedError | None:
        """What keeps a partition from being listed, although it may still be there."""
        return None

    def leave_slow_behind(self) -> None:  # noqa: B027
        """Has `partitions` go on without a source that is slow to answer. A later call lists it."""

    def only_partition(self) -> Partition:
        """The partition that holds the whole source. A folder has none, and the error says what to open instead."""
        partitions = self.partitions()
        if WHOLE in partitions:
            return partitions[WHOLE]
        raise UsageError(
            f"Each table of the folder {self.name} has its own versions. "
            f"Name one as the source, such as {self.location_of(next(iter(partitions), 'TABLE'))}."
        )

    def head(self) -> Commit:
        """The newest commit."""
        return self.only_partition().head()

    def commits(self, after: CommitLike | None = None) -> Sequence[Commit]:
        """The first-parent history, oldest first: all of it, or what follows `after`."""
        return self.only_partition().commits(after)

    def snapshot(self, commit: CommitLike) -> Snapshot:
        """Every table as it was at `commit`. No table is opened."""
        return self.only_partition().snapshot(commit)

    def branches(self) -> dict[str, Commit]:
        """Each branch's head."""
        return self.only_partition().branches()

    def find(self, name: str | int) -> Commit:
        """The commit with this id or unique prefix of one, a branch's head, a tagged commit, or the head at a time."""
        partition = self.only_partition()
        return choose_commit(str(name), partition.commits(), partition.branches, partition.by_tag_or_time)

    def resolve(self, commit: CommitLike) -> Commit:
        """The commit itself, or the one that it names."""
        if isinstance(commit, Commit):
            return commit
        if not isinstance(commit, str | Integral):
            raise UsageError(
                "Give a Commit, such as `source.head()`, or a commit's id or version number, "
                f"and not a {type(commit).__name__}."
            )
        return self.find(str(commit))

    def is_one_history(self) -> bool:
        """Whether it has one partition, and can never gain another."""
        return False

    def holds_one_table(self) -> bool:
        """Whether it can never have a second table."""
        return False

    def holds_one_table_per_source(self) -> bool:
        """Whether no source in it, present or yet to come, can have a second table."""
        return self.holds_one_table()

    def word_for_tables(self) -> str:
        """What its users call them."""
        return "tables"

    def can_compare_any_commits(self) -> bool:
        """Whether any commit can be read, and compared with any other. If not, commits come one after the other."""
        return True

    def only_readable_commit(self) -> Commit | None:
        """The commit at which whole tables can be read, if there is just one."""
        return None

    def obstacle_to_joins(self) -> str | None:
        """Why edges cannot be followed from node to node, in words that follow "it is". None if they can."""
        return "no graph"

    def can_rename_types(self) -> bool:
        """Whether a type keeps its id under another name, so that its name does not say which topic it has."""
        return False

    def knows_all_type_ids(self) -> bool:
        """Whether it can tell a type's public id before that type has changed."""
        return True

    def is_keyed_by_settings(self) -> bool:
        """Whether the `key` option chooses the key columns, so that they can differ from one run to the next."""
        return False

    def is_cleaned_up_routinely(self) -> bool:
        """Whether its writers' usual upkeep removes old versions."""
        return False

    def may_be_unmounted(self) -> bool:
        """Whether it has shown no table since it was opened, as the mount point of a missing volume would."""
        return False

    def fails_alone(self, partition: str) -> bool:
        """Whether the rest of the source can be followed while this partition cannot."""
        return partition != WHOLE

    def own_troubles(self, partition: str) -> tuple[type[OmnifeedError], ...]:
        """The errors in reading this partition that say nothing about the others."""
        return (Halt,) if self.fails_alone(partition) else ()

    def is_partial_outage(self, error: Unreachable) -> bool:
        """Whether other partitions may answer, although the one that met this error does not."""
        return False

    def can_be_slow_in_part(self) -> bool:
        """Whether one partition can be slow to answer while the others are quick, so that it pays not to wait."""
        return False

    def has_arrivals(self) -> bool:
        """Whether whole sources join it, at first and at any later time, each to begin where `start` says."""
        return False

    def is_in_place(self, location: str | None, partitions: Collection[str]) -> bool:
        """Whether it is where a source with these partitions was followed. Release 0.1.0 stored no `location`."""
        return location in (None, self.location)

    def location_of(self, partition: str) -> str:
        """What to give as the source in order to open this partition alone."""
        return self.name

    def is_moved_from(self, offsets: Mapping[str, Commit]) -> bool:
        """Whether these commits were read from this source, before it was renamed or moved."""
        return False

    def forget(self, partition: str) -> None:  # noqa: B027
        """Drops a partition's cached data, so that the next attempt sees what an operator has fixed."""

    def admit_from_namespaces(self, admits: Callable[[str], bool] | None) -> None:  # noqa: B027
        """Limits `partitions` to those tables of namespaces whose names pass the test. None admits them all."""

    def limit_whole_reads(self, is_needed: Callable[[Type], bool]) -> None:  # noqa: B027
        """Says which types are to be read whole at an `anchor`, for a source that must download those."""

    def not_admitted(self) -> Collection[str]:
        """The names of the tables that `admit_from_namespaces` keeps out."""
        return ()


class Partition(Source):
    """One history: a graph's branch, or one plain table. On its own it is a source with one partition."""

    #: For a plain table, whose field ids are reused: what its versions prove about where each field's values came from.
    field_history: FieldHistory | None = None

    @abstractmethod
    def head(self) -> Commit: ...

    @abstractmethod
    def commits(self, after: CommitLike | None = None) -> Sequence[Commit]: ...

    @abstractmethod
    def snapshot(self, commit: CommitLike) -> Snapshot: ...

    @abstractmethod
    def branches(self) -> dict[str, Commit]: ...

    def partitions(self) -> Mapping[str, Partition]:
        return {WHOLE: self}

    def is_one_history(self) -> bool:
        return True

    @abstractmethod
    def branch_list(self) -> BranchList:
        """The branches beside this one, for following them too. Each call makes a new list, with caches of its own."""

    def commit_folders(self) -> list[str]:
        """The folders on a disk in which each new commit makes a `.manifest` file. It reads nothing."""
        return []

    def tagged(self, tag: str) -> Commit | None:
        """The commit that has this Lance tag, on whichever branch."""
        return None

    def by_tag_or_time(self, name: str) -> Commit | None:
        return self.tagged(name.strip()) or self._commit_named_by_time(name)

    def commit_before(self, time: int) -> Commit | None:
        """The commit that precedes every one made at `time` or later. None if there is none so old.

        Writers' clocks differ, so the history need not be in the order of time, and is not bisected.
        """
        commits = self.commits()
        at = next((at for at, commit in enumerate(commits) if commit.created_at >= time), None)
        if at is None:
            return commits[-1]
        first = commits[at]
        previous = commits[at - 1] if at else self.origin()
        if first.parent_id not in (None, previous.id):
            raise Gap(
                f"A cleanup has removed versions of {self.name} that were made before {spelled(first.created_at)}, "
                f"so what it held at {spelled(time, 'milliseconds')} is not known.",
                Advice("Choose a later time: ", LOG, " lists the versions that remain."),
            )
        return previous if at else None

    def commit_at(self, time: int) -> Commit | None:
        """The head as of that time. None if the history begins later."""
        # Records and `log` cut a commit's time to milliseconds, and that time must name it.
        return self.commit_before(time + (1000 if time % 1000 == 0 else 1))

    def _commit_named_by_time(self, name: str) -> Commit | None:
        """None if `name` is not a time."""
        time = parse_time(name)
        if time is None:
            return None
        if commit := self.commit_at(time):
            return commit
        raise UsageError(
            f"{self.name} has no commit as old as {spelled(time, 'milliseconds')}.",
            Advice("Choose a later time: ", LOG, " lists the commits."),
        )

    def divergence(self, old: Commit, new: Commit) -> Divergence:
        """Where `new` left `old`, as `git merge-base` has it. They may be on any branches."""
        raise UsageError(f"{self.name} cannot compare branches. Use the path of the graph's files.")

    def transaction_id(self, commit: Commit) -> str | None:
        """The commit's id, if that is used nowhere else. A version number is."""
        return commit.id

    def gap_in(self, pins: Iterable[Pin | None]) -> Gap | None:
        """The error from opening the first of these tables whose version is gone."""
        for pin in filter(None, pins):
            try:
                if pin.rows != 0:
                    pin.open()
            except Gap as gap:
                return gap
            except (
                UsageError
            ):  # The version is there. Whoever reads its rows reports what is wrong with its key.
                continue
        return None

    def can_be_made_again(self) -> bool:
        """Whether another history can take its place, with versions that seem to follow one that was cleaned up."""
        return False

    def fragments_written_by(self, commit: Commit) -> Sequence[int] | None:
        """For one that `can_be_made_again`, the ids of the fragments that a commit wrote. None if it may be any."""
        return None

    def readable_from(self, commit: Commit) -> Iterator[Commit]:
        """The commits from this one on at which whole tables may be readable, oldest first."""
        yield commit
        yield from self.commits(commit)

    def snapshot_orders(self) -> tuple[str, ...]:
        """The orders in which a table's rows can be read, and a read of them resumed."""
        return ("key", "storage")

    def count_rows(self, pin: Pin) -> int | None:
        """None if that would take reading them."""
        return pin.open().rows if pin.rows is None else pin.rows

    def can_read_ahead(self) -> bool:
        """Whether it pays to read several commits at once."""
        return self.remote

    def prepare(self, commit: Commit) -> None:
        """Fetches what `snapshot(commit)` will need. Calls for several commits can wait on the storage at once."""

    def prepare_all(self, commits: Sequence[Commit]) -> None:
        """`prepare` for consecutive commits whose snapshots are about to be asked for in turn."""

    def upgraded(self, commit: Commit) -> Commit:
        """The same commit, with whatever an earlier release left out of its bookmark."""
        return commit

    def lag(self, after: Commit | None) -> tuple[int, int | None]:
        """How many commits follow `after`, and when the oldest of them was made."""
        backlog = self.commits(after)
        return len(backlog), backlog[0].created_at if backlog else None

    def unmerged_writes(self) -> frozenset[Hashable]:
        """The writes that the source has accepted, and that the last `head()` does not have, as in a MemWAL."""
        return frozenset()

    def release_anchor(self) -> None:
        """Frees what `anchor` has downloaded."""

    def origin(self) -> Commit:
        """The commit before the first change."""
        return self.commits()[0]

    def key_added_at(self) -> Commit | None:
        """The first commit that has the key columns, if the oldest lacks one. History starts there, as a snapshot."""
        return None

    def oldest_readable(self) -> Commit | None:
        """The oldest commit that can be read, along with every later one. None if the whole history survives."""
        return None

    def anchor(self) -> Commit:
        """A commit no older than the head at which whole tables can be read."""
        return self.head()


@dataclass(frozen=True)
class Tip:
    """How far a branch has come. It changes with each commit."""

    id: str | None  # Another branch of the same name has another. None where a server does not tell.
    position: int | str  # A version number, a commit's id, or a server's cursor.

    def is_at(self, commit: Commit) -> bool:
        """False also where that cannot be told without opening the branch."""
        return self.position in (commit.version, commit.id)


@dataclass(frozen=True)
class OpenBranch:
    id: str
    partition: Partition
    fork: Commit  # The commit that it starts from. Those after it are its own.
    parent: str  # The branch that has that commit as its own.


class BranchList(ABC):
    """A partition's other branches, for a reader that follows thousands of them and opens only those that change."""

    @abstractmethod
    def names(self) -> Mapping[str, object]:
        """Lists the branches other than main. It may include some that are being made or deleted.

        A name's value changes if the branch is seen to be another. While nothing changes, it is the same object.
        """

    @abstractmethod
    def tip(self, name: str) -> Tip | None:
        """None if the last listing lacks the branch, or it has been deleted since. It reads no table."""

    @abstractmethod
    def open(self, name: str) -> OpenBranch:
        """Raises `NoBranch` if it is not there."""

    def went_past(self, name: str, commit: Commit, newest_version: int) -> bool:
        """Whether a deleted branch is known to have had a commit after this one.

        `newest_version` is that of the newest manifest that was seen in its `commit_folders`, or 0.
        """
        return newest_version > commit.version

    def release(self) -> None:  # noqa: B027
        """Told that a branch is not followed any more, so that what is cached of it can be freed."""

    def commit_folders(self, name: str) -> list[str]:
        """The folders on a disk in which each of its commits makes a `.manifest` file. It reads nothing."""
        return []
