"""Finds the engine's ids for types that have not appeared in any change yet.

Neither the schema nor a baseline includes these ids, so the feed is searched by type name. A name may once
have belonged to another type, so the ids are only shown in records, and never used to match types.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import Unreachable
from ..model import Kind
from .history import ServerHistory
from .http import RequestRejected
from .replies import parse_change, parse_page
from .type_schema import TypeSchema

_SECONDS = 15.0
_MAX_EMPTY_PAGES = 8
_NAMES_PER_REQUEST = 100


class TypeIds:
    """`known` maps our id of each type that was looked for to the engine's, or to None."""

    def __init__(self, history: ServerHistory) -> None:
        self._history = history
        self.known: dict[str, str | None] = {}

    def restore(self, saved: Any) -> None:
        for id, found in saved.items() if isinstance(saved, Mapping) else ():
            if self.known.get(id) is None:
                self.known[id] = found if isinstance(found, str) else None

    def look_for(self, schemas: Collection[TypeSchema]) -> None:
        """Searches the feed for these types, from the first commit on and for a bounded time.

        After release 0.10 has read a table from before an overwrite, it can misread that table's new commits.
        So call this only for a reader that starts at the first commit anyway, or that must have the ids.
        """
        wanted = {(schema.kind, schema.name): schema for schema in schemas if schema.id not in self.known}
        self.known.update(dict.fromkeys(schema.id for schema in wanted.values()))
        deadline = time.monotonic() + _SECONDS
        with contextlib.suppress(Unreachable):  # A missing id must not keep rows from being published.
            self._walk(self._history.identity.id, wanted, deadline)

    def _walk(self, after: str, wanted: dict[tuple[Kind, str], TypeSchema], deadline: float) -> None:
        empty_pages = 0
        while wanted and empty_pages < _MAX_EMPTY_PAGES and time.monotonic() < deadline:
            names = [name for _, name in wanted][:_NAMES_PER_REQUEST]
            try:
                page = parse_page(self._history.get("changes", start=f"after:{after}", type=names, limit=1))
            except RequestRejected as error:
                if not error.problem.commit:
                    return
                after, empty_pages = error.problem.commit, empty_pages + 1
                continue
            if not page.blocks:
                return
            commit, changes = page.blocks[-1]
            if changes and self._take(changes[0], wanted):
                # The commit may change other types too, so the search goes on from its parent.
                after = page.blocks[-2][0] if len(page.blocks) > 1 else after
            else:
                after, empty_pages = commit, empty_pages + 1

    def _take(self, change: Any, wanted: dict[tuple[Kind, str], TypeSchema]) -> bool:
        label, *rows = parse_change(change)
        schema = wanted.get((label.kind, label.name))
        # With other properties it may be an earlier type of the same name.
        if schema is None or not all(row[3].keys() <= schema.names for row in rows if row):
            return False
        self.known[schema.id] = label.id
        del wanted[label.kind, label.name]
        return True
