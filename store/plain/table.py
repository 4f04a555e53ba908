"""One plain Lance table as a source. Each of its versions is a commit."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from ..errors import Gap, NoBranch, Replaced
from ..lance import stand_in
from ..lance.dataset import DETACHED, Dataset, Version
from ..lance.latest_version import LatestVersionPoller
from ..lance.refs import Ref, read_ref, read_tag, ref_names
from ..lance.table import LanceTable
from ..lance.written import written_fragments
from ..model import (
    MAIN,
    WHOLE,
    Column,
    Commit,
    CommitLike,
    Divergence,
    Identity,
    Kind,
    OpenBranch,
    Partition,
    Pin,
    Role,
    Snapshot,
    Type,
    choose_commit,
)
from ..remedies import LOG, Advice
from ..storage import Storage
from .branch_list import TableBranchList
from .forks import copies_of_merge_base
from .keys import ROW_ID, Keys, TableKey
from .lineage import PlainFieldHistory

_FEW_COMMITS = 2


class PlainTable(Partition):
    """A Lance table as a source. Its type's id survives moving the table; in a folder it is the table's name."""

    def __init__(
        self, storage: Storage, name: str, branch: str, keys: Keys, *, in_folder: bool = False
    ) -> None:
        self.name, self.remote = name, storage.remote
        self.identity, self.location = Identity("table", name, branch), storage.location
        self._type = Type(Kind.TABLE, name if in_folder else "table", name, public_id=name)
        self._storage, self._branch = storage, branch
        self._key = TableKey(name, keys, self._dataset, in_folder=in_folder)
        self._on_branch = partial(PlainTable, storage, name, keys=keys, in_folder=in_folder)
        self._lock = threading.RLock()
        self._datasets: dict[str, Dataset] = {MAIN: Dataset(storage, storage.root)}
        self._poller = LatestVersionPoller(self._dataset(branch))
        self.field_history = PlainFieldHistory(self._poller.dataset, self._version)
        self._head: Commit | None = None
        self.dropped = False
        self._oldest: tuple[Commit | None, int] | None = None
        self._verified: tuple[int, object] | None = None
        self._listed: dict[int, Commit] = {}  # The commits of a long backlog, by version.

    def head(self) -> Commit:
        with self._lock:
            if self._head is None or not self._poller.is_unchanged():
                version, continues = self._poller.advance()
                if not continues:  # The table may have been recreated, so caches may be stale.
                    self._poller.dataset.clear_cache()
                    if self._head:
                        self._storage.caches.reset(self._storage.root)
                    self._verified, self._listed = None, {}
                    self._key.forget()
                self._head = version and self._commit(version)
                self.dropped = version is None  # The folder may remain after a drop, or be half rewritten.
            if self._head is None:
                raise Replaced(f"The table {self.name} was dropped, or its branch {self._branch} deleted.")
            return self._head

    def anchor(self) -> Commit:
        with self._lock:
            self._poller.confirm()
            return self.head()

    def commits(self, after: CommitLike | None = None) -> Sequence[Commit]:
        after = None if after is None else self.resolve(after)
        with self._lock:
            head, dataset = self.head(), self._poller.dataset
            if after is None:
                return self._list(dataset, [number for number in dataset.numbers() if number <= head.version])
            self._verify(after, head)
            if self._listed and after.version >= max(self._listed):
                self._listed = {}
                dataset.forget_backlog()
            if head.version <= after.version:
                return []
            between = _numbers_to_read(dataset, range(after.version + 1, head.version))
            return [*self._list(dataset, between), head]

    def lag(self, after: Commit | None) -> tuple[int, int | None]:
        """Versions are numbered, so only the oldest unpublished one is read, and only once."""
        head, published = self.head(), after.version if after else self.origin().version
        if after:
            self._verify(after, head)
        if head.version <= published:
            return 0, None
        if self._oldest is None or self._oldest[0] != after:
            self._oldest = after, (self._read(self._poller.dataset, published + 1) or head).created_at
        return head.version - published, self._oldest[1]

    def holds_one_table(self) -> bool:
        return True

    def is_keyed_by_settings(self) -> bool:
        return True

    def is_cleaned_up_routinely(self) -> bool:
        return True

    def transaction_id(self, commit: Commit) -> str | None:
        return None

    def commit_folders(self) -> list[str]:
        return [] if self.remote else [self._poller.dataset.manifests]

    def origin(self) -> Commit:
        """Returns an empty commit before the first version. For a branch or a clone, that version is not 1."""
        with self._lock:
            dataset = self._poller.dataset
            oldest = dataset.version(next(iter(dataset.numbers()), 1))
            number = oldest.number - 1 if oldest.is_clone else 0
            return Commit(
                str(number), number, oldest.created_at, branch=self._branch, bookmark={"empty": True}
            )

    def oldest_readable(self) -> Commit | None:
        with self._lock:
            dataset = self._poller.dataset
            numbers = dataset.numbers()
            # A tag can keep an older version too, but the history does not go on from that one.
            while len(numbers) > 1 and numbers[-1] - numbers[-2] == 1:
                numbers.pop()
            whole = not numbers or numbers == [self.origin().version + 1]
            return None if whole else self._commit(dataset.version(numbers[-1]))

    def can_be_made_again(self) -> bool:
        return True

    def fragments_written_by(self, commit: Commit) -> Sequence[int] | None:
        version = self._version(commit)
        return written_fragments(version) if version.number == commit.version else None

    def key_added_at(self) -> Commit | None:
        with self._lock:
            dataset = self._poller.dataset
            versions = (version for number in dataset.numbers() if (version := dataset.read(number)))
            keyed = ((at, version) for at, version in enumerate(versions) if self._key.is_in(version))
            at, version = next(keyed, (0, None))
            return self._commit(version) if at and version else None

    def snapshot(self, commit: CommitLike) -> Snapshot:
        commit = self.resolve(commit)
        bookmark = commit.bookmark or {}
        if bookmark.get("empty"):
            return Snapshot(commit, {})
        state = commit.branch, commit.version, bookmark.get("fingerprint")
        return Snapshot(commit, {self._type.id: Pin(self._type, state, None, partial(self._open, commit))})

    def branches(self) -> dict[str, Commit]:
        datasets = {
            name: self._dataset(name) for name in [MAIN, *ref_names(self._storage, self._storage.root)]
        }
        heads = {name: self._read(dataset, dataset.latest() or 0) for name, dataset in datasets.items()}
        return {name: head for name, head in heads.items() if head}

    def branch_list(self) -> TableBranchList:
        return TableBranchList(self._storage, self._open_branch)

    def _open_branch(self, name: str, ref: Ref) -> OpenBranch:
        table = self._on_branch(name)
        return OpenBranch(ref.witness, table, table.fork(ref), ref.parent)

    def fork(self, ref: Ref) -> Commit:
        """For a branch, the version that it was made from. Its own copy of that, and its parent's, may be gone."""
        number = ref.parent_version
        for branch in (self._branch, ref.parent):
            with suppress(NoBranch):
                if commit := self._read(self._dataset(branch), number):
                    return commit
        return Commit(str(number), number, self.head().created_at, branch=self._branch)

    def find(self, name: str | int) -> Commit:
        """Reads a version by its number without listing the history, which can be very long."""
        name = str(name).strip()
        number = int(name) if name.isascii() and name.isdigit() else 0
        found = self._read(self._poller.dataset, number) if 0 < number < DETACHED else None
        if number and not found and self.origin().version < number < self.head().version:
            raise Gap(
                f"Version {number} of {self.name} no longer exists: a cleanup removed it.",
                Advice(LOG, " lists the versions that remain."),
            )
        return found or choose_commit(name, [], self.branches, self.by_tag_or_time)

    def tagged(self, tag: str) -> Commit | None:
        place = read_tag(self._storage, self._storage.root, tag)
        return place and self._commit(self._dataset(place[0] or MAIN).version(place[1]))

    def divergence(self, old: Commit, new: Commit) -> Divergence:
        number, branches = copies_of_merge_base(self._storage, old, new)
        for branch in branches:
            if commit := self._read(self._dataset(branch), number):
                return Divergence(commit)
        raise Gap(
            f"A cleanup has removed version {number} of {self.name}, where {new.branch} left {old.branch}."
        )

    def upgraded(self, commit: Commit) -> Commit:
        """Release 0.1.0 stored no digest. It can be added for as long as the version exists."""
        lacks_digest = _fingerprint(commit) and "digest" not in (commit.bookmark or {})
        twin = self._read(self._poller.dataset, commit.version) if lacks_digest else None
        return twin if twin and _fingerprint(twin) == _fingerprint(commit) else commit

    def unmerged_writes(self) -> frozenset[Hashable]:
        return self._poller.unmerged_generations()

    def is_moved_from(self, offsets: Mapping[str, Commit]) -> bool:
        return WHOLE in offsets and self.has_version(offsets[WHOLE])

    def has_version(self, commit: Commit) -> bool:
        """Whether the table has this very version, or one that lists its files, and not only one with its number."""
        twin = self._read(self._poller.dataset, commit.version)
        if twin is not None:
            return _fingerprint(twin) == _fingerprint(commit)
        found = self._stand_in(commit) if commit.branch == self._branch else None
        return found is not None and found.fragment_count > 0  # Any two empty tables have the same files.

    def rules_out(self, commit: Commit) -> bool:
        """Whether the table cannot be the one that had this version. If a cleanup has removed it, that is unknown."""
        try:
            self._verify(commit, self.head())
        except Replaced:
            return True
        return False

    def _verify(self, position: Commit, head: Commit) -> None:
        """Raises `Replaced` if the table was recreated since `position`. Version numbers alone cannot show that."""
        fingerprint = _fingerprint(position)
        if fingerprint is None or self._verified == (position.version, fingerprint):
            return
        now = head if head.version == position.version else self._read(self._poller.dataset, position.version)
        if head.version < position.version or (now and _fingerprint(now) != fingerprint):
            raise Replaced(
                f"The table {self.name} was dropped and made again: its version {position.version} "
                "is not the one that was published."
            )
        self._verified = position.version, fingerprint

    def _list(self, dataset: Dataset, numbers: Sequence[int]) -> list[Commit]:
        """The commits of those versions that exist. Many are kept, since they would not stay in the cache."""
        if len(numbers) <= _FEW_COMMITS:
            return [commit for number in numbers if (commit := self._read(dataset, number))]
        for version in dataset.read_each([number for number in numbers if number not in self._listed]):
            dataset.keep(version)
            self._listed[version.number] = self._commit(version)
        return [self._listed[number] for number in numbers if number in self._listed]

    def _read(self, dataset: Dataset, number: int) -> Commit | None:
        version = dataset.read(number)
        return version and self._commit(dataset.remember(version))

    @staticmethod
    def _commit(version: Version) -> Commit:
        number = version.number
        return Commit(
            str(number),
            number,
            version.created_at,
            parent_id=str(number - 1) if number > 1 else None,
            branch=version.dataset.branch or MAIN,
            bookmark={
                "fingerprint": version.fingerprint,
                "fragments": version.fragment_count,
                "digest": version.digest,
            },
        )

    def _dataset(self, branch: str) -> Dataset:
        storage = self._storage
        if branch not in self._datasets:
            if read_ref(storage, storage.root, branch) is None:
                names = ", ".join([MAIN, *ref_names(storage, storage.root)])
                raise NoBranch(f"The table {self.name} has no branch {branch!r}. Choose from: {names}.")
            main = self._datasets[MAIN]
            foreign = [id for id in main.version(main.latest() or 1).bases if id is not None]
            self._datasets[branch] = Dataset(storage, storage.root, branch, foreign)
        return self._datasets[branch]

    def _version(self, commit: Commit) -> Version:
        try:
            version = self._dataset(commit.branch).version(commit.version)
        except Gap:
            if found := self._stand_in(commit):
                return found
            raise
        if _fingerprint(commit) not in (None, version.fingerprint):
            raise Gap(
                f"Version {commit.version} of {self.name} no longer exists: the table was dropped and made again."
            )
        return version

    def _stand_in(self, commit: Commit) -> Version | None:
        match commit.bookmark:
            case {"fragments": int(fragments), "digest": str(digest)}:
                return stand_in.by_digest(self._dataset(commit.branch), commit.version, fragments, digest)
            case _:
                return None

    def _open(self, commit: Commit) -> LanceTable:
        version = self._version(commit)
        names = self._key.columns(version)
        stored = version.fields_for_key(names)
        columns = [
            Column(f.name, f.type, f.nullable, Role.KEY if f.name in names else Role.PROPERTY, str(f.ids[0]))
            for f in stored
        ]
        if names == [ROW_ID]:
            columns.insert(0, Column(ROW_ID, pa.uint64(), False, Role.KEY))
        by_name = {column.name: column for column in columns}
        key = tuple(by_name[name] for name in names)
        fields = {field.name: field for field in stored}
        return LanceTable(self._type, version, tuple(columns), key, fields, unique_keys=names == [ROW_ID])


def _fingerprint(commit: Commit) -> str | None:
    return (commit.bookmark or {}).get("fingerprint")


def _numbers_to_read(dataset: Dataset, numbers: range) -> Sequence[int]:
    """A few versions are tried one by one. A listing also shows whether a cleanup has removed some that were read."""
    if len(numbers) > _FEW_COMMITS or (len(numbers) > 1 and not dataset.has(numbers[0])):
        return [number for number in dataset.numbers() if number in numbers]
    return numbers
