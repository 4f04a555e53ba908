"""A graph's branches, for following them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from ..errors import NoBranch, OmnifeedError
from ..lance.branch_list import LanceBranchList
from ..lance.dataset import Version
from ..lance.refs import Ref
from ..model import Commit, OpenBranch
from ..storage import Storage
from .branches import Branches, branch_name, is_wanted, listed_by, lists_branches
from .format_version import format_of
from .manifest_reader import ManifestReader

_DELETION_WRITES_A_VERSION = 14  # From this format on, a manifest version need not be a commit.


class GraphBranchList(LanceBranchList):
    def __init__(
        self, storage: Storage, main: Callable[[], Version], open: Callable[[Storage, Ref], OpenBranch]
    ) -> None:
        """`main` gives the newest known version of main's manifest."""
        super().__init__(storage, f"{storage.root}/__manifest")
        self._branches, self._main, self._open = Branches(storage), main, open
        self._shared = storage.fresh()  # What every branch is read through.
        self._shared.shares_caches = True
        self._config: Mapping[str, str] | None = None
        self._in_main: dict[str, Ref] = {}

    def open(self, name: str) -> OpenBranch:
        ref = self._live_ref(name)
        if ref is None:
            raise NoBranch(f"The branch {name!r} has been deleted.")
        return self._open(self._shared, ref)

    def release(self) -> None:
        """The caches do not know whose an entry is, so they are emptied, unless other sources use them too."""
        if not self._storage.shares_caches:
            self._shared.caches.empty()

    def went_past(self, name: str, commit: Commit, newest_version: int) -> bool:
        """From format 8, a deleted branch's manifest stays until a cleanup."""
        for ref_name in self._deleted_refs(name):
            later = self._commits_after(commit, ref_name)
            if later is not None:
                return any(each.branch == name for each in later)
        return newest_version > commit.version and format_of(self._main()) < _DELETION_WRITES_A_VERSION

    def _deleted_refs(self, name: str) -> list[str | None]:
        """The newest first."""
        refs = self._branches.incarnations(name)
        live = self._branches.live(name).get(name) if refs else None
        return [ref for ref in refs if live is None or ref != live.name]

    def _commits_after(self, commit: Commit, ref_name: str | None) -> list[Commit] | None:
        """None if what is left of this ref does not have the commit."""
        reader = ManifestReader(self._branches.dataset(ref_name))
        with suppress(OmnifeedError):  # Its files may be half removed.
            number = reader.dataset.latest()
            history = reader.history(number, commit.version) if number else []
            ids = [each.id for each in history]
            if commit.id in ids:
                return history[ids.index(commit.id) + 1 :]
        return None

    def _branch_of(self, ref_name: str) -> str | None:
        return branch_name(ref_name) if is_wanted(ref_name, None) else None

    def _list(self) -> Mapping[str, tuple[str, ...]]:
        main = self._main()
        if not lists_branches(main):
            return super()._list()
        if main.config is self._config or main.config == self._config:
            self._config = main.config
            return self._refs
        self._in_main = {ref.name: ref for ref in listed_by(main)}
        self._config = main.config
        return self._by_branch(list(self._in_main))

    def _read_if_live(self, ref_name: str) -> Ref | None:
        if ref := self._in_main.get(ref_name):
            return ref if self._branches.is_ready(ref) else None
        return self._branches.in_file(ref_name)
