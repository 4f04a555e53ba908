"""A served graph's branches, for following them all. A listing is one request, and so is each branch's tip."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..model import MAIN, BranchList, OpenBranch, Tip
from .history import ServerHistory
from .http import BranchNotReady, Client, RequestRejected
from .replies import parse_page, peek_cursor


class ServerBranchList(BranchList):
    def __init__(self, client: Client, history: ServerHistory, open: Callable[[str], OpenBranch]) -> None:
        self._client, self._history, self._open = client, history, open
        self._names: Mapping[str, object] = {}

    def names(self) -> Mapping[str, object]:
        names = {name: name for name in self._history.branch_names() if name != MAIN}
        if names != self._names:
            self._names = names
        return self._names

    def tip(self, name: str) -> Tip | None:
        if name not in self._names:
            return None
        try:
            cursor = parse_page(self._client.get("changes", {"start": "now", "branch": name})).cursor or ""
        except BranchNotReady:
            return None
        except RequestRejected as error:
            if error.problem.is_missing:
                return None
            raise
        return Tip(peek_cursor(cursor, "branch_witness"), peek_cursor(cursor, "after_commit_id") or cursor)

    def open(self, name: str) -> OpenBranch:
        return self._open(name)
