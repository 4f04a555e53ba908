"""Whether one table of a folder is another that was renamed, copied or cloned. It reads only manifests."""

import hashlib
from contextlib import suppress
from functools import cached_property

from ...store.errors import OmnifeedError
from ...store.lineage import Layout
from ...store.model import Commit, Partition
from ..state.checkpoint import Evidence, Verdicts

_REMEMBERED_FILES = 32


def names_digest(layout: Layout) -> str:
    """Of its columns' names, in any order."""
    names = sorted(path[0] for path in layout.ids if len(path) == 1)
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


class Relative:
    """A table as it is now."""

    def __init__(self, table: Partition) -> None:
        assert table.field_history
        self._table, self._history = table, table.field_history
        self.name, self._head_commit = table.name, table.head()
        self.head = self._history.layout(self._head_commit)

    @cached_property
    def is_cut(self) -> bool:
        """Whether it lacks its first versions, as after a cleanup or in a clone. A new table has them all."""
        return self._table.oldest_readable() is not None or self._history.layout(self.oldest).is_clone

    @cached_property
    def oldest(self) -> Commit:
        return self._table.oldest_readable() or self._table.find(self._table.origin().version + 1)

    @cached_property
    def files(self) -> frozenset[str]:
        """Those of its head and of its oldest version."""
        return self.head.files | self._history.layout(self.oldest).files

    def evidence(self, earlier: Evidence | None) -> Evidence:
        """Enough to know it under another name, for a table whose columns are not judged."""
        known = [name for verdicts in (earlier.verdicts if earlier else ()) for name in verdicts.files]
        files = tuple(dict.fromkeys([*self.head.first_files, *known]))[:_REMEMBERED_FILES]
        version, created_at = self._head_commit.version, self._head_commit.created_at
        return Evidence(
            version, created_at, self.head.shape, verdicts=(Verdicts(files),), names=names_digest(self.head)
        )

    def has_a_file_of(self, evidence: Evidence) -> bool:
        return any(not self.head.files.isdisjoint(verdicts.files) for verdicts in evidence.verdicts)

    def has_the_version_of(self, evidence: Evidence) -> bool:
        """A table that was moved or copied has the original's history, and so the very version that was judged."""
        twin = self._version(evidence.version)
        return twin is not None and twin.created_at == evidence.created_at

    def was_cloned_from(self, other: "Relative") -> bool:
        """A clone's first version has the number and the files of the one that it was made from."""
        origin = other._version(self.oldest.version)
        return origin is not None and not other._history.layout(origin).files.isdisjoint(self.files)

    def _version(self, number: int) -> Commit | None:
        if number <= self._head_commit.version:
            with suppress(OmnifeedError):
                return self._table.find(number)
        return None
