"""One branch's first-parent history, kept up to date with one request while nothing happens.

Where the server pages its list of commits, older commits are read only when they are asked for.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any
from urllib.parse import quote

from ..errors import (
    Halt,
    NoBranch,
    NoSource,
    OmnifeedError,
    another_graph,
    branch_deleted,
    branch_recreated,
    diverged,
)
from ..model import MAIN, Commit, Identity
from .commit_list import list_commits
from .http import BranchNotReady, Client, Failed, RequestRejected
from .replies import parse_branches, parse_commit, parse_page, peek_cursor

# The feed does not give a commit's version, and before release 0.14 the list of commits is the whole history.
# So a long history is extended there by asking for its few newest commits one by one.
LONG_HISTORY = 256
_STEPS = 16


class ServerHistory:
    """Holds an unbroken run of commits that ends at the head, and may start after the first commit."""

    def __init__(self, client: Client, name: str, branch: str) -> None:
        self._client, self._name, self._branch = client, name, branch
        self._lock = threading.RLock()
        self._commits: list[Commit] = []
        self._indices: dict[str, int] = {}
        self._seen: str | None = None
        self._incarnation_cursor = self._head_cursor()  # A cursor stops working if its branch is recreated.
        self._checked = {self._incarnation_cursor}
        # The first commit identifies the graph. If the cursor does not name it, the whole list is read to find it.
        self._first_id = peek_cursor(self._incarnation_cursor, "genesis_commit_id") or ""
        self._extend(self._incarnation_cursor)
        witness = None if branch == MAIN else peek_cursor(self._incarnation_cursor, "branch_witness")
        self.identity = Identity("graph", self._first_id, branch, None, witness)

    def get(self, route: str, **params: Any) -> bytes:
        """Reads a route of this branch."""
        try:
            return self._client.get(
                route, params | ({} if self._branch == MAIN else {"branch": self._branch})
            )
        except RequestRejected as error:
            raise self.explain(error) from None

    def explain(self, error: RequestRejected) -> OmnifeedError:
        """Finds out whether a refusal means a missing graph or a missing branch, without parsing its message."""
        if not error.problem.is_missing and (self._client.opened or self._branch == MAIN):
            return error
        try:
            names = self.branch_names()
        except NoSource as missing:
            return missing
        if error.problem.code == "branch_deleted":
            names = [name for name in names if name != self._branch]
        if self._branch in names:
            return error
        if self._client.opened:
            return branch_deleted(self._branch, self._name)
        return NoBranch(
            f"The graph {self._name} has no branch {self._branch!r}. Choose from: {', '.join(names)}."
        )

    def branch_names(self) -> list[str]:
        try:
            return parse_branches(self._client.get("branches"))
        except RequestRejected as error:
            if error.problem.status != 404:
                raise
            raise NoSource(
                f"There is no graph at {self._client.root}, or the token's actor lacks the `read` permission "
                "on it. Check the graph's name and the server's policy."
            ) from None

    def branch_heads(self) -> dict[str, Commit]:
        """Each branch's head, main first. A branch that is being created or deleted has none."""
        heads: dict[str, Commit] = {}
        for name in sorted(self.branch_names(), key=lambda name: (name != MAIN, name)):
            try:
                heads[name] = next(list_commits(partial(self._page_of, name), self._client.pages_commits))[0]
            except BranchNotReady:
                continue
            except RequestRejected as error:
                if not error.problem.is_missing:
                    raise
        return heads

    def _page_of(self, branch: str, params: dict[str, Any]) -> bytes:
        return self._client.get("commits", params | {"branch": branch})

    def head(self) -> Commit:
        with self._lock:
            if (cursor := self._head_cursor()) != self._seen:
                self._extend(cursor)
            return self._commits[-1]

    def commits(self, after: Commit | None) -> list[Commit]:
        with self._lock:
            self.head()
            if after is None:
                self._read_back_to(self._first_id)
                return list(self._commits)
            cursor = (after.bookmark or {}).get("cursor")
            if isinstance(cursor, str) and cursor not in self._checked:
                self._check_incarnation(cursor, self._incarnation_cursor)
                self._checked.add(cursor)
            start = self._position(after.id)
            return self._commits[start + 1 :]

    def fork(self) -> Commit:
        """The newest commit that was not made on this branch."""
        commit = self.head()
        while commit.branch == self._branch and commit.parent_id:
            commit = self.commit(commit.parent_id)
        return commit

    def has(self, id: str) -> bool:
        with self._lock:
            return id in self._indices

    def index_of(self, id: str) -> int:
        """A number that is one more than that of the commit's parent. Reading older commits does not change it."""
        with self._lock:
            if id not in self._indices:
                self.head()
                self._read_back_to(id)
            if id not in self._indices:
                raise diverged(id, self._branch, self._name)
            return self._indices[id]

    def commit(self, id: str) -> Commit:
        with self._lock:
            position = self._position(id)
            return self._commits[position]

    def between(self, after: str, last: str) -> list[Commit]:
        with self._lock:
            count = self.index_of(last) - self.index_of(after)
            start = self._position(after) + 1
            return self._commits[start : start + max(count, 0)]

    def _position(self, id: str) -> int:
        """Where the commit is in `_commits`. Finding it may add older commits there."""
        return self.index_of(id) - self._indices[self._commits[0].id]

    def _head_cursor(self) -> str:
        return parse_page(self.get("changes", start="now")).cursor or ""

    def _extend(self, cursor: str) -> None:
        head = peek_cursor(cursor, "after_commit_id")
        is_costly = not self._client.pages_commits and len(self._commits) > LONG_HISTORY
        newest = self._step_back(head) if head and is_costly else None
        self._add(newest or self._list(None if self._first_id else ""))
        # A replica may list less than the cursor has seen, and then the next poll must look again.
        self._seen = cursor if head is None or head in self._indices else None

    def _read_back_to(self, id: str) -> None:
        if id not in self._indices and self._commits[0].parent_id:
            head = self._commits[-1]
            self._add(self._list(id))
            if head.id not in self._indices:  # A replica listed less, so the next poll must look again.
                self._seen = None

    def _list(self, wanted: str | None) -> list[Commit]:
        """Lists commits until they include a known one and `wanted`, or else to the first. Returns them oldest first."""
        commits: list[Commit] = []
        joined, found = not self._commits, wanted is None
        for page in list_commits(lambda params: self.get("commits", **params), self._client.pages_commits):
            commits += page
            joined = joined or any(commit.id in self._indices for commit in page)
            found = found or any(commit.id == wanted for commit in page)
            if joined and found:
                break
        return commits[::-1]

    def _add(self, commits: list[Commit]) -> None:
        """Takes in a run of commits that ends at the head, and either includes a known commit or starts at the first."""
        if not commits[0].parent_id:
            if self._commits and commits[0].id != self._first_id:
                raise another_graph(self._client.root)
            self._first_id = commits[0].id
        if self._branch != MAIN:
            # Checked after the read, to prove that the branch was not recreated before it.
            self._check_incarnation(self._incarnation_cursor, self._head_cursor())
        start = self._splice(commits)
        for index, commit in enumerate(commits, start):
            if commit.id not in self._indices:
                self._indices[commit.id] = index
                if self._branch != MAIN and commit.bookmark is not None:
                    commit.bookmark["cursor"] = self._incarnation_cursor

    def _splice(self, commits: list[Commit]) -> int:
        """Joins the run to the known commits, and returns the index that its first one has."""
        shared = [n for n, commit in enumerate(commits) if commit.id in self._indices]
        if shared:
            start = self._indices[commits[shared[0]].id] - shared[0]
            end = self._position(commits[shared[-1]].id) + 1
            older, newer = commits[: shared[0]], commits[shared[-1] + 1 :]
        else:  # New numbers, so that no index that a caller has kept can stand for another commit.
            start = max(self._indices.values(), default=-1) + 1
            end = 0
            older, newer = [], commits
        for commit in self._commits[end:]:  # The graph was restored from a backup, or a replica is behind.
            del self._indices[commit.id]
        self._commits[end:] = newer
        self._commits[:0] = older
        return start

    def _step_back(self, id: str) -> list[Commit] | None:
        """The last commit that is known, and those after it up to `id`, if they are few."""
        newest: list[Commit] = []
        while id != self._commits[-1].id:
            if len(newest) == _STEPS or not id or id in self._indices:
                return None
            try:
                newest.append(parse_commit(self._client.get(f"commits/{quote(id, safe='')}")))
            except Halt:
                return None
            id = newest[-1].parent_id or ""
        return [self._commits[-1], *reversed(newest)]

    def _check_incarnation(self, old: str, new: str) -> None:
        """Raises if the branch was deleted and recreated between the two cursors."""
        if self._branch == MAIN or old == new:
            return
        witnesses = [peek_cursor(cursor, "branch_witness") for cursor in (old, new)]
        if all(witnesses):
            if witnesses[0] != witnesses[1]:
                raise branch_recreated(self._branch, self._name)
            return
        try:
            self.get("changes", cursor=old, limit=1)
        except RequestRejected as error:
            if error.problem.status == 400:
                raise branch_recreated(self._branch, self._name) from None
        except Failed:
            pass  # The server accepted the cursor, and failed on the commit after it.
