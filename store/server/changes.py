"""Reads each commit's changes from the server's paged feed."""

from __future__ import annotations

import marshal
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from urllib.parse import quote

from ..errors import Unreachable
from ..model import Commit
from ..remedies import RESET, Advice
from .history import ServerHistory
from .http import Client, Failed, RequestRejected
from .replies import Page, Row, TypeRef, malformed_reply, parse_change, parse_page
from .spool import KeyedSpool

# The server starts its comparison again for every page, so few large pages cost it least.
PAGE_CHANGES = 8192
PAGE_COMMITS = 128

Change = tuple[Row | None, Row | None]


class RefusalCause(Enum):
    SCHEMA = auto()  # 409: the commit changes columns, or drops a type that holds rows.
    GAP = auto()  # 410: a cleanup removed what the commit needs.
    CLOSED = auto()  # The feed cannot start at the commit's parent.


@dataclass(frozen=True)
class Refusal:
    """The server declined to give a commit's changes. `type_name` is the first changed type; there may be more."""

    cause: RefusalCause
    type_name: str = ""


class CommitChanges:
    """One commit's changes. `touched` gives the names of the properties in each type's images."""

    def __init__(self, keep: bool) -> None:
        self.touched: dict[TypeRef, frozenset[str]] = {}
        self._spool = KeyedSpool() if keep else None
        self._last: dict[TypeRef, str] = {}

    def add(self, changes: list[Any]) -> None:
        by_type: dict[TypeRef, list[Change]] = {}
        for label, before, after in map(parse_change, changes):
            by_type.setdefault(label, []).append((before, after))
        for label, pairs in by_type.items():
            self._check(label, pairs)
            if self._spool:
                self._spool.add(label, marshal.dumps(pairs))

    def read(self, label: TypeRef) -> Iterator[list[Change]]:
        return map(marshal.loads, self._spool.read(label) if self._spool else ())

    def _check(self, label: TypeRef, pairs: list[Change]) -> None:
        for pair in pairs:
            rows = [row for row in pair if row]
            id = rows[0][0]
            # Resuming inside a commit skips by key, so it would lose a change that came out of order.
            if label in self._last and id <= self._last[label]:
                raise malformed_reply(f"the changes of {label.name[:80]!r} are not in the order of their ids")
            self._last[label] = id
            if label not in self.touched:
                self.touched[label] = frozenset(rows[0][3])
            if any(row[3].keys() != self.touched[label] for row in rows):
                raise malformed_reply(
                    f"the images of {label.name[:80]!r} in one commit differ in their properties"
                )


class ChangeFeed:
    """Fetches the changes of any commit, and reads ahead by pages when commits are requested in order.

    `only` is a filter that the server applies. With `keep=False` the changes are discarded, and a result only
    says which types they touched.
    """

    def __init__(
        self, client: Client, history: ServerHistory, only: Mapping[str, str] | None = None, keep: bool = True
    ) -> None:
        self._client, self._history, self._keep = client, history, keep
        self._params: dict[str, Any] = {**(only or {}), "limit": PAGE_CHANGES}
        self._ahead: deque[tuple[str, list[Any]]] = deque()
        self._token: str | None = None
        self._cursors: dict[str, str] = {}
        self._alone_until = -math.inf

    def resume_from(self, commit: str, cursor: str) -> None:
        """A baseline's cursor works even where the feed cannot start after its commit by id."""
        self._cursors = {commit: cursor}

    def can_start_after(self, commit: str) -> bool:
        """Whether it is known to need no cursor for that. It may need one after a commit whose changes are refused."""
        try:
            self._client.get(f"commits/{quote(commit, safe='')}/changes", {"limit": 1})
        except (Failed, RequestRejected):
            return False
        return True

    def block(self, commit: Commit, alone: bool = False) -> CommitChanges | Refusal:
        """Returns a commit's changes, or the server's refusal. `alone` turns off reading ahead."""
        index = self._history.index_of(commit.id)
        try:
            try:
                return self._read(commit, alone or index <= self._alone_until)
            except Failed:
                if alone or index <= self._alone_until:
                    raise
                # One unreadable commit fails its whole page, so read one commit at a time to get as far as that
                # one.
                self._alone_until = index + PAGE_COMMITS
                return self._read(commit, True)
        except Failed as error:
            raise Failed(
                f"{error} If it fails at commit {commit.id} every time, restart the server;",
                Advice(
                    "failing that, follow the graph's files, or run ",
                    RESET,
                    " to skip the commit and publish all current rows again.",
                    without_kafka="failing that, follow the graph's files, or skip the commit.",
                ),
            ) from None
        except RequestRejected as error:
            return self._refusal(commit, error)

    def _read(self, commit: Commit, alone: bool) -> CommitChanges:
        block = CommitChanges(self._keep)
        if alone and self._read_alone(commit, block):
            return block
        # The read-ahead state is cleared first, so that a failure leaves no half-read page behind.
        ahead, token, self._ahead, self._token = self._ahead, self._token, deque(), None
        while ahead and ahead[0][0] != commit.id:
            ahead.popleft()
        if not ahead:
            page = self._start(commit.parent_id or "")
            ahead, token = deque(page.blocks), page.token
        while True:
            block.add(_first(ahead, commit))
            if ahead or not token:
                self._ahead, self._token = ahead, token
                return block
            page = self._page(page_token=token)
            if page.token == token:
                raise malformed_reply("a page leads back to itself")
            ahead, token = deque(page.blocks), page.token

    def _read_alone(self, commit: Commit, block: CommitChanges) -> bool:
        route, position = f"commits/{quote(commit.id, safe='')}/changes", {}
        while True:
            try:
                page = parse_page(self._client.get(route, self._params | position))
            except RequestRejected as error:
                if position or not (error.problem.is_missing or error.problem.status == 413):
                    raise
                return False  # Its own branch is deleted or forbidden, but our branch's feed includes it.
            block.add(_first(deque(page.blocks), commit))
            if not page.token:
                return True
            if position == (position := {"page_token": page.token}):
                raise malformed_reply("a page leads back to itself")

    def _start(self, after: str) -> Page:
        if cursor := self._cursors.get(after):
            try:
                return self._page(cursor=cursor)
            except RequestRejected as error:
                if error.problem.status != 400:
                    raise
                self._cursors = {}
        return self._page(start=f"after:{after}")

    def _page(self, **position: str) -> Page:
        try:
            return parse_page(self._history.get("changes", **self._params, **position))
        except RequestRejected as error:
            problem = error.problem
            if "rows" in problem.resource and 0 < problem.limit < self._params["limit"]:
                self._params["limit"] = problem.limit
            elif problem.status == 400 and len(self._params) > 1 and "start" in position:
                self._params = {"limit": self._params["limit"]}  # The filter only saves work.
            elif problem.status == 400 and "page_token" in position:
                raise Unreachable("The server no longer accepts its own page token. Try again.") from None
            else:
                raise
            return self._page(**position)

    def _refusal(self, commit: Commit, error: RequestRejected) -> Refusal:
        problem = error.problem
        if problem.status == 410 and problem.commit:
            return Refusal(RefusalCause.GAP)
        if problem.status == 409 and problem.commit == commit.id:
            return Refusal(RefusalCause.SCHEMA, problem.type_name)
        if problem.status == 409 and problem.commit:
            return Refusal(RefusalCause.CLOSED)
        if problem.status == 400:
            self._history.commits(commit)  # Raises if the branch was recreated or its history has diverged.
        raise error


def _first(blocks: deque[tuple[str, list[Any]]], commit: Commit) -> list[Any]:
    if not blocks:
        raise Unreachable(f"The server lists commit {commit.id}, but its feed does not reach it. Try again.")
    id, changes = blocks.popleft()
    if id != commit.id:
        raise malformed_reply(f"its feed gives another commit where its history has {commit.id}")
    return changes
