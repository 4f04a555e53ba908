"""A plain table's Lance branches, for following them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..branch_list import OpenBranch
from ..errors import NoBranch
from ..lance.branch_list import LanceBranchList
from ..storage import Storage

if TYPE_CHECKING:
    from .table import PlainTable


class TableBranchList(LanceBranchList):
    def __init__(self, storage: Storage, open: Callable[[str], PlainTable]) -> None:
        super().__init__(storage, storage.root)
        self._open = open

    def open(self, name: str) -> OpenBranch:
        if ref := self._live_ref(name):
            table = self._open(name)
            fork = table.fork(ref)
            # A branch that is made again reuses its version numbers, so the ref is read on both sides of them.
            if self._live_ref(name) == ref:
                return OpenBranch(ref.witness, table, fork, ref.parent)
        raise NoBranch(f"The branch {name!r} has been deleted.")

    def _branch_of(self, ref_name: str) -> str | None:
        return ref_name
