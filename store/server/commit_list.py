"""Reads a branch's list of commits, newest first, and no further back than the caller needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import Unreachable
from ..model import Commit
from .http import RequestRejected
from .replies import CommitPage, malformed_reply, parse_commit_page

# Most callers need only the newest few commits, so the first page is small. The server allows up to 1,000.
FIRST_PAGE = 32
LARGEST_PAGE = 1000


def list_commits(get: Callable[[dict[str, Any]], bytes], paged: bool) -> Iterator[list[Commit]]:
    """Yields the first-parent history, a page at a time. `get` requests the list with the given parameters.

    Unless it is `paged`, the server sends the whole history as one page.
    """
    params: dict[str, Any] = {"limit": FIRST_PAGE} if paged else {}
    page = parse_commit_page(get(params))
    wanted = page.head
    tokens: set[str] = set()
    listed: dict[str, Commit] = {}
    while True:
        listed.update(page.commits)
        commits: list[Commit] = []
        while wanted in listed:
            commits.append(listed.pop(wanted))
            wanted = commits[-1].parent_id or ""
        has_more = bool(page.token) and page.token not in tokens
        if wanted and not has_more:
            raise malformed_reply("its commits do not lead back to a first one")
        if commits:
            yield commits
        if not wanted or not page.token:
            return
        tokens.add(page.token)
        page = _next_page(get, page.token)


def _next_page(get: Callable[[dict[str, Any]], bytes], token: str) -> CommitPage:
    try:
        return parse_commit_page(get({"limit": LARGEST_PAGE, "page_token": token}))
    except RequestRejected as error:
        if error.problem.status != 400:
            raise
        raise Unreachable("The server no longer accepts its own page token. Try again.") from None
