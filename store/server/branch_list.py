"""A served graph's branches, for following them all. A listing is one request, and so is each branch's tip."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..branch_list import BranchList, OpenBranch, Tip
from ..model import MAIN
from .history import ServerHistory
from .http import BranchNotReady, Client, RequestRejected
from .replies import parse_page, peek_cursor

if TYPE_CHECKING:
    from .source import Server


class ServerBranchList(BranchList):
    def __init__(self, client: Client, history: ServerHistory, open: Callable[[str], Server]) -> None:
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
        server = self._open(name)
        fork = server.fork()
        return OpenBranch(server.identity.witness or fork.id, server, fork, fork.branch)
