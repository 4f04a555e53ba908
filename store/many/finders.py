"""Lists and opens what a `*` matches: in a folder, or on a server. All that one finder opens shares its resources."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from ..errors import NoSource
from ..model import Source
from ..storage import Storage, root_entries
from .pattern import Pattern

if TYPE_CHECKING:
    from ..server.http import Client


class Finder(ABC):
    pattern: Pattern
    location: str
    remote: bool
    route: Literal["files", "server"]

    @abstractmethod
    def entries(self) -> list[str]:
        """All that the pattern's parent holds."""

    @abstractmethod
    def open(self, entry: str, name: str) -> Source:
        """Raises `NoSource` for an entry that is no source, or not one yet."""

    def stamp(self) -> Hashable:
        """It costs next to nothing, and may change when the entries do."""
        return None

    def clear_caches(self, entries: Iterable[str]) -> None:  # noqa: B027
        """A source that takes another's place may reuse the names of its files."""


class FileFinder(Finder):
    route = "files"

    def __init__(self, pattern: Pattern, storage: Storage, open: Callable[[Storage, str], Source]) -> None:
        """`storage` is at the pattern's parent. `open` is given a source's own, and its name."""
        self.pattern, self.remote = pattern, storage.remote
        self._storage, self._open = storage, open
        storage.shares_caches = True
        self.location = storage.under(f"{pattern.before}*{pattern.after}{pattern.inside}").location

    def entries(self) -> list[str]:
        storage = self._storage
        entries = root_entries(storage)
        if not (entries or storage.remote or os.path.isdir(storage.root)):
            raise NoSource(f"{storage.root} is missing or not a folder. Check the path.")
        return entries

    def open(self, entry: str, name: str) -> Source:
        storage = self._storage.under(entry)
        storage.root += self.pattern.inside
        if not storage.remote and os.path.isfile(storage.root):
            raise NoSource(f"{storage.root} is a file. Check the path.")
        return self._open(storage, name)

    def stamp(self) -> Hashable:
        with suppress(OSError):
            return None if self.remote else os.stat(self._storage.root).st_mtime_ns

    def clear_caches(self, entries: Iterable[str]) -> None:
        roots = [self._storage.under(entry).root for entry in entries]
        self._storage.caches.reset(*roots)


class ServerFinder(Finder):
    route, remote = "server", True

    def __init__(self, pattern: Pattern, client: Client, open: Callable[[Client, str], Source]) -> None:
        """`client` is for the URI with the `*`. `open` is given a graph's own, and its name."""
        self.pattern, self.location = pattern, client.root
        self._client, self._open = client, open

    def entries(self) -> list[str]:
        return self._client.list_graphs()

    def open(self, entry: str, name: str) -> Source:
        return self._open(self._client.for_graph(entry), name)
