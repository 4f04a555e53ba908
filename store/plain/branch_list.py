"""A plain table's Lance branches, for following them all."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import NoBranch
from ..lance.branch_list import LanceBranchList
from ..lance.refs import Ref
from ..model import OpenBranch
from ..storage import Storage


class TableBranchList(LanceBranchList):
    def __init__(self, storage: Storage, open: Callable[[str, Ref], OpenBranch]) -> None:
        super().__init__(storage, storage.root)
        self._open = open

    def open(self, name: str) -> OpenBranch:
        if ref := self._live_ref(name):
            opened = self._open(name, ref)
            # A branch that is made again reuses its version numbers, so the ref is read on both sides of them.
            if self._live_ref(name) == ref:
                return opened
        raise NoBranch(f"The branch {name!r} has been deleted.")

    def _branch_of(self, ref_name: str) -> str | None:
        return ref_name
