"""Gathers fragments from many versions of a table into one table, so that one `take` can read rows of them all."""

from collections.abc import Hashable, Iterable

from .fragment import Fragment
from .table import LanceTable


class Gathering:
    """Lance reuses fragment ids, so each fragment gets a new one here. Its deleted rows can be read like any other."""

    def __init__(self) -> None:
        self._fragments: dict[Hashable, Fragment] = {}

    def addresses(self, fragment: Fragment, offsets: Iterable[int]) -> list[int]:
        """Adds the fragment, and returns the addresses that these rows of it have in `table`."""
        key = fragment.undeleted_raw
        if key not in self._fragments:
            self._fragments[key] = fragment.renumbered(len(self._fragments))
        first = self._fragments[key].id << 32
        return [first + offset for offset in offsets]

    def table(self, like: LanceTable) -> LanceTable:
        """Every fragment must be from a version that `is_read_like` that of this table."""
        return like.at(like.version.with_fragments(list(self._fragments.values())))
