"""A graph on a disk or in object storage, as a source."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..errors import (
    Gap,
    NoBranch,
    NoSource,
    Unreachable,
    another_graph,
    branch_deleted,
    branch_recreated,
    diverged,
)
from ..lance.dataset import Version
from ..lance.latest_version import LatestVersionPoller
from ..lance.refs import Ref, read_tag
from ..model import (
    MAIN,
    Commit,
    CommitLike,
    Divergence,
    Identity,
    OpenBranch,
    Partition,
    Snapshot,
    choose_commit,
    tidy_branch,
)
from ..storage import Storage
from . import surviving
from .ancestry import Ancestry
from .branch_list import GraphBranchList
from .branches import Branches, branch_name
from .format_version import unexpected_layout
from .manifest_reader import ManifestReader
from .pins import Pins
from .state import ManifestState

# Streams can be at different commits, so commits that one has passed are retained for the others.
_RETAINED_COMMITS = 10_000
_RETAINED_BY_EACH_OF_MANY = 500


class Graph(Partition):
    def __init__(self, storage: Storage, name: str, branch: str, ref: Ref | None = None) -> None:
        """The branch's `ref`, if it is known, saves listing them all."""
        self.name, self.remote = name, storage.remote
        self._storage = storage
        self._lock = threading.RLock()
        self._branch = branch
        self._branches = Branches(storage)
        self._ref = None if branch == MAIN else ref or self._find_ref(branch)
        self.identity = self._start()

    def head(self) -> Commit:
        with self._lock:
            self._refresh()
            return self._recent[-1]

    def anchor(self) -> Commit:
        with self._lock:
            self._poller.confirm()
            return self.head()

    def commits(self, after: CommitLike | None = None) -> Sequence[Commit]:
        after = None if after is None else self.resolve(after)
        with self._lock:
            self._refresh()
            if after is None:
                return list(self._since(1))
            at = self._index_of(after)
            if at is None:
                raise diverged(after.id, self._branch, self.name)
            following = self._recent[at + 1 :]
            retained = _RETAINED_BY_EACH_OF_MANY if self._storage.shares_caches else _RETAINED_COMMITS
            del self._recent[: max(at - retained, 0)]
            return following

    def snapshot(self, commit: CommitLike) -> Snapshot:
        commit = self.resolve(commit)
        with self._lock:
            state = self._published(commit) or self._recover(commit)
            return Snapshot(commit, self._pins.of(state))

    def prepare(self, commit: Commit) -> None:
        if reader := self._readers.get(commit.branch):
            with suppress(Gap):  # `snapshot` has other places to look.
                reader.prepare(commit.version)

    def prepare_all(self, commits: Sequence[Commit]) -> None:
        for branch, reader in list(self._readers.items()):
            with suppress(Gap):
                reader.prepare_all([commit.version for commit in commits if commit.branch == branch])

    def word_for_tables(self) -> str:
        return "types"

    def obstacle_to_joins(self) -> str | None:
        return None

    def can_rename_types(self) -> bool:
        return True

    def oldest_readable(self) -> Commit | None:
        return surviving.oldest_readable(self)

    def commit_folders(self) -> list[str]:
        return [] if self.remote else [self._reader.dataset.manifests]

    def branches(self) -> dict[str, Commit]:
        with self._lock:
            return {name: reader.state(number).commit for name, reader, number in self._every_branch()}

    def branch_list(self) -> GraphBranchList:
        return GraphBranchList(self._storage.fresh(), self._newest_of_main, self._open_branch)

    def fork(self) -> Commit:
        """For a branch other than main, the commit that it was made from."""
        assert self._ref
        version = self._ref.parent_version
        with self._lock:
            with suppress(Gap):
                return self._reader.state(version).commit
            return [commit for commit in self._since(1) if commit.version <= version][-1]

    def _open_branch(self, storage: Storage, ref: Ref) -> OpenBranch:
        graph = Graph(storage, self.name, branch_name(ref.name), ref)
        fork = graph.fork()
        return OpenBranch(ref.witness, graph, fork, fork.branch)

    def _newest_of_main(self) -> Version:
        """If it follows main, as of the last poll."""
        with self._lock:
            if self._ref is None:
                with suppress(Gap):
                    return self._reader.dataset.version(self._number)
            if newest := self._branches.newest(None):
                return newest
        raise Unreachable(f"The graph at {self._storage.root} is not there any more. Check the volume.")

    def find(self, name: str | int) -> Commit:
        """Other branches' histories are read only as a last resort."""
        name = str(name)
        with self._lock:
            known = list(self.commits())
            if any(commit.id == name for commit in known):
                return choose_commit(name, known, dict)
            readers = {branch: (reader, number) for branch, reader, number in self._every_branch()}
            if name and (found := readers.get(tidy_branch(name))):
                return found[0].state(found[1]).commit
            if commit := self.by_tag_or_time(name):
                return commit
            for reader, number in readers.values():
                if not any(commit.id == name for commit in known):
                    known += reader.history(number, 1)
            return choose_commit(name, known, dict)

    def tagged(self, tag: str) -> Commit | None:
        """A graph's tags are those of its manifest."""
        place = read_tag(self._storage, f"{self._storage.root}/__manifest", tag)
        return place and ManifestReader(self._branches.dataset(place[0])).state(place[1]).commit

    def divergence(self, old: Commit, new: Commit) -> Divergence:
        return Ancestry(self._storage.fresh()).divergence(old, new)

    def _start(self) -> Identity:
        """Drops all cached state, reads the head, and returns the graph's identity."""
        self._branches = Branches(self._storage.fresh())  # Its reads are not counted as reads of data.
        self._reader = ManifestReader(self._branches.dataset(self._ref and self._ref.name))
        self._readers = {self._branch: self._reader}  # Where each branch's commits were last found.
        self._poller = LatestVersionPoller(self._reader.dataset)
        manifest, _ = self._poller.advance()
        if manifest is None:
            raise NoSource(f"The graph at {self._storage.root} has no commit yet. Check the path.")
        head = self._reader.state(manifest.number)
        self._pins = Pins(self._storage.fresh(), head, self._check_fork)
        self._number, self._recent = manifest.number, [head.commit]
        main = self._readers.setdefault(MAIN, ManifestReader(self._branches.dataset(None)))
        try:
            genesis = main.state(1).commit
        except Gap:
            genesis = self._since(1)[0]
        self._check_branch(manifest)
        witness = self._ref.witness if self._ref else None
        return Identity("graph", genesis.id, self._branch, self._pins.graph_schema.domain, witness)

    def _refresh(self, *, thorough: bool = False) -> None:
        if not thorough and self._poller.is_unchanged():
            return
        try:
            self._advance()
        except BaseException:
            # The poller has moved past what was checked, so the next poll must start from scratch.
            self._poller = LatestVersionPoller(self._reader.dataset)
            raise

    def _advance(self) -> None:
        manifest, continues = self._poller.advance()
        # Checked after the read, to prove that the branch was not recreated before it.
        self._check_branch(manifest)
        if manifest is None:
            raise Unreachable(f"The graph at {self._storage.root} is not there any more. Check the volume.")
        if continues:
            self._extend(manifest.number)
            return
        self._storage.caches.reset(self._storage.root)
        if self._start() != self.identity:
            raise another_graph(self._storage.root)

    def _extend(self, number: int) -> None:
        """Appends the new commits to `_recent`. Old ones stay, because a reader that lags still needs them."""
        states_since = [state.commit for state in self._reader.states_since(self._number, number)]
        if not self._append(states_since):
            history = self._reader.history(number, self._recent[-1].version)
            if not self._append(history):
                self._recent = history
        self._number = number

    def _append(self, commits: list[Commit]) -> bool:
        """Appends the commits that continue the known history. Returns whether the last of them is now the head."""
        for commit in commits:
            if commit.parent_id == self._recent[-1].id:
                self._recent.append(commit)
        return self._recent[-1].id == commits[-1].id

    def _since(self, version: int) -> list[Commit]:
        """The history up to the head, from `version` or before."""
        if self._recent[0].version > version and self._recent[0].parent_id:
            self._recent = self._reader.history(self._number, max(version, 1))
        return self._recent

    def _index_of(self, commit: Commit) -> int | None:
        """Returns the commit's index in `_recent`. It is matched by id, as one from a server may lack a version."""
        recent = self._since(commit.version)
        at = bisect_left(recent, commit.version, key=lambda known: known.version)
        if at < len(recent) and recent[at].id == commit.id:
            return at
        return next((at for at, known in enumerate(self._since(1)) if known.id == commit.id), None)

    def _published(self, commit: Commit) -> ManifestState | None:
        """The state in the manifest version that published the commit, if that is still there."""
        for reader in self._candidate_readers(commit.branch):
            with suppress(Gap):
                state = reader.state(commit.version)
                if state.commit.id == commit.id:
                    if self._readers.setdefault(commit.branch, reader) is not reader:
                        self._readers[commit.branch] = reader
                        # The branch was recreated, and reuses version numbers.
                        self._pins.clear_table_caches()
                    return state
        return None

    def _candidate_readers(self, branch: str) -> Iterator[ManifestReader]:
        if branch in self._readers:
            yield self._readers[branch]
        # A branch can be deleted, and even made again, while its commits stay in its children's history.
        for ref_name in self._branches.incarnations(branch):
            yield ManifestReader(self._branches.dataset(ref_name))

    def _recover(self, commit: Commit) -> ManifestState:
        """Finds the state at a commit that is not in the manifest version that it names."""
        self._refresh(thorough=True)  # Raises if the graph or the branch is no longer the same.
        at = self._index_of(commit)
        commit = commit if at is None else self._recent[at]
        if state := self._published(commit):
            return state
        if at is not None and commit.branch == MAIN and self._readers[MAIN].dataset.has(commit.version):
            raise unexpected_layout(
                self._storage.root, f"version {commit.version} does not hold commit {commit.id}"
            )
        if state := self._state_at_fork(commit):
            return state
        if state := self._reader.archived_state(self._number, commit.id):
            return state
        raise Gap(f"The version of branch {commit.branch} that held commit {commit.id} no longer exists.")

    def _state_at_fork(self, commit: Commit) -> ManifestState | None:
        """A branch's first version is a copy of its parent's, and can outlast that."""
        with suppress(Gap):
            state = self._ref and self._reader.state(self._ref.parent_version)
            if state and state.commit.id == commit.id:
                return state
        return None

    def _check_branch(self, newest: Version | None) -> None:
        if self._ref is None or (newest and self._branches.still_exists(self._ref, newest)):
            return
        ref = self._branches.live(self._branch).get(self._branch)
        if ref is None:
            self._storage.require_root()
            raise branch_deleted(self._branch, self.name)
        if ref != self._ref:
            raise branch_recreated(self._branch, self.name)

    def _check_fork(self, fork: str) -> None:
        """Raises if a table's Lance branch `fork` now belongs to a recreated branch of the graph.

        That can only happen to a ref without a ULID suffix, because only such names are reused.
        """
        if (
            self._ref
            and fork == self._ref.name == branch_name(fork)
            and not self._branches.still_exists(self._ref)
        ):
            self._check_branch(None)

    def _find_ref(self, branch: str) -> Ref:
        if ref := self._branches.live(branch).get(branch):
            return ref
        names = ", ".join([MAIN, *self._branches.live()])
        raise NoBranch(f"The graph {self.name} has no branch {branch!r}. Choose from: {names}.")

    def _every_branch(self) -> Iterator[tuple[str, ManifestReader, int]]:
        """Yields each branch with a new reader, because any but the followed one may have been recreated
        unnoticed.
        """
        for name, ref in {MAIN: None, **self._branches.live()}.items():
            reader = ManifestReader(self._branches.dataset(ref and ref.name))
            if number := reader.dataset.latest():
                yield name, reader, number
