"""A graph on a disk or in object storage, as a source."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Sequence

from ..errors import (
    Gap,
    Halt,
    NoBranch,
    NoSource,
    Reason,
    Unreachable,
    branch_deleted,
    branch_recreated,
    corrupt,
    diverged,
)
from ..model import MAIN, Commit, Identity, Snapshot, Source, choose_commit
from ..storage import Storage
from ..tables.dataset import Dataset
from ..tables.refs import Ref
from ..tables.tip import Tip
from .branches import live_branches
from .catalog import NEAR, Catalog
from .contract import Contract, parse_contract
from .formats import decoder_for
from .pins import Pins


class Graph(Source):
    def __init__(self, storage: Storage, name: str, branch: str) -> None:
        self.name, self.remote = name, storage.remote
        self._storage = storage
        self._manifest_root = f"{storage.root}/__manifest"
        self._lock = threading.RLock()
        self._branch = branch
        self._ref = self._find_ref(branch)
        self.identity = self._start()

    def head(self) -> Commit:
        with self._lock:
            self._refresh()
            return self._recent[-1]

    def commits(self, after: Commit | None = None) -> Sequence[Commit]:
        with self._lock:
            self._refresh()
            since = after.version if after else 1
            if self._recent[0].version > since:
                self._recent = self._catalog.history(self._number, since)
            if after is None:
                return list(self._recent)
            at = bisect_left(self._recent, since, key=lambda commit: commit.version)
            if at == len(self._recent) or self._recent[at].id != after.id:
                raise diverged(after.id, self._branch, self.name)
            self._recent = self._recent[at:]
            return self._recent[1:]

    def snapshot(self, commit: Commit) -> Snapshot:
        with self._lock:
            state = self._catalog_of(commit.branch).state(commit.version)
            if state.commit.id != commit.id:
                raise Gap(f"Commit {commit.id} is no longer at its place on branch {commit.branch}.")
            return Snapshot(commit, self._pins.of(state.entries))

    def branches(self) -> dict[str, Commit]:
        with self._lock:
            return {name: catalog.state(number).commit for name, catalog, number in self._every_branch()}

    def find(self, name: str) -> Commit:
        with self._lock:
            everywhere = [c for _, catalog, n in self._every_branch() for c in catalog.history(n, 1)]
            return choose_commit(name, everywhere, self.branches)

    def _start(self) -> Identity:
        """Forgets all that was read, and reads the head and the identity."""
        self._catalog_storage = self._storage.fresh()  # Its reads are not counted as reads of data.
        self._catalogs: dict[str, Catalog] = {}
        self._catalog = self._catalog_of(self._branch, self._ref)
        self._tip = Tip(self._catalog.dataset)
        manifest, _ = self._tip.advance()
        if manifest is None:
            raise NoSource(f"The graph at {self._storage.root} has no commit yet. Check the path.")
        decoder_for(manifest)
        self._pins = Pins(self._storage.fresh(), self._read_contract)
        self._number = manifest.number
        self._recent = [self._catalog.state(manifest.number).commit]
        try:
            genesis = self._catalog_of(MAIN).state(1).commit
        except Gap:
            genesis = self._catalog.history(manifest.number, 1)[0]
        witness = self._ref.witness if self._ref else None
        return Identity("graph", genesis.id, self._branch, self._pins.contract.domain, witness)

    def _refresh(self) -> None:
        if self._tip.unmoved() and self._tip.number == self._number:
            return
        manifest, continues = self._tip.advance()
        self._check_branch()  # After the read, so that what was read belongs to this life of the branch.
        if manifest is None:
            raise Unreachable(f"The graph at {self._storage.root} is not there any more. Check the volume.")
        if not continues and self._start() != self.identity:
            self._tip = Tip(self._catalog.dataset)
            raise Halt(
                Reason.OTHER_SOURCE,
                f"Another graph has taken the place of the one at {self._storage.root}. Put the first back, "
                "or adopt this one with `omnifeed reset --to snapshot`.",
            )
        near = manifest.number - self._number <= NEAR
        for number in range(self._number + 1 if near else manifest.number, manifest.number + 1):
            commit, last = self._catalog.state(number).commit, self._recent[-1]
            if commit.parent_id == last.id:
                self._recent.append(commit)
            elif commit.id != last.id:
                self._recent = [commit]
            self._number = number

    def _check_branch(self) -> None:
        if self._ref is None:
            return
        ref = live_branches(self._storage, self._manifest_root, self._branch).get(self._branch)
        if ref is None:
            self._storage.require_root()
            raise branch_deleted(self._branch, self.name)
        if ref != self._ref:
            raise branch_recreated(self._branch, self.name)

    def _find_ref(self, branch: str) -> Ref | None:
        if branch == MAIN:
            return None
        if ref := live_branches(self._storage, self._manifest_root, branch).get(branch):
            return ref
        names = ", ".join([MAIN, *live_branches(self._storage, self._manifest_root)])
        raise NoBranch(f"The graph {self.name} has no branch {branch!r}. Choose from: {names}.")

    def _catalog_of(self, branch: str, ref: Ref | None = None) -> Catalog:
        if branch not in self._catalogs:
            try:
                ref = ref or self._find_ref(branch)
            except NoBranch as error:
                raise Gap(f"Branch {branch}, which holds part of this history, was deleted.") from error
            self._catalogs[branch] = Catalog(
                Dataset(self._catalog_storage, self._manifest_root, ref and ref.name)
            )
        return self._catalogs[branch]

    def _every_branch(self) -> list[tuple[str, Catalog, int]]:
        refs: dict[str, Ref | None] = {MAIN: None, **live_branches(self._storage, self._manifest_root)}
        catalogs = {name: self._catalog_of(name, ref) for name, ref in refs.items()}
        return [(name, c, number) for name, c in catalogs.items() if (number := c.dataset.latest())]

    def _read_contract(self) -> Contract:
        path = f"{self._storage.root}/_schema.ir.json"
        text = self._storage.read(path)
        if text is None:
            raise corrupt(f"The schema file {path} is missing")
        return parse_contract(text, path)
