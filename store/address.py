"""Names for the partitions of a connector, and ids for their types, that no other partition has.

| Partition                          | Its name                       | The id of its type `T`           |
|------------------------------------|--------------------------------|----------------------------------|
| A whole graph or table             | `/`                            | `T`                              |
| A folder's table                   | `orders`                       | `T`                              |
| A branch beside the followed one   | `/table=orders/branch=dev%2F7` | `/table=orders/branch=dev%2F7#T` |
| One of many sources, or part of it | `/source=acme`                 | `/source=acme#T`                 |

Checkpoints hold these names, so they must never change.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from urllib.parse import quote, unquote

#: The name of the partition that holds a whole source. It cannot clash with a table's name, which has no slash.
WHOLE = "/"

_BEFORE_TYPE = "#"


@dataclass(frozen=True)
class Address:
    """Where a partition is among all that a connector follows."""

    source: str | None = None  # Only where there are many sources.
    table: str | None = None  # Only in a folder.
    branch: str | None = None  # Only for a branch that is followed beside `source.branch`.

    @cached_property
    def name(self) -> str:
        if self.source is None and self.branch is None:
            return self.table or WHOLE
        parts = {"source": self.source, "table": self.table, "branch": self.branch}
        return "".join(f"/{key}={quote(text, safe='')}" for key, text in parts.items() if text is not None)

    @cached_property
    def trunk(self) -> Address:
        """The partition that a branch is followed beside. Any other is its own trunk."""
        return replace(self, branch=None)

    def on_branch(self, branch: str) -> Address:
        return replace(self, branch=branch)

    def __str__(self) -> str:
        """As users see it, such as `acme/orders@dev`."""
        place = "/".join(filter(None, (self.source, self.table)))
        return "@".join(filter(None, (place, self.branch)))


@lru_cache(maxsize=16_384)
def address_of(partition: str) -> Address:
    if not _is_scoped(partition):
        return Address(table=None if partition == WHOLE else partition)
    parts = (part.partition("=") for part in partition.split("/")[1:])
    return Address(**{key: unquote(text) for key, _, text in parts})


def is_branch(partition: str) -> bool:
    return "/branch=" in partition and _is_scoped(partition)


def scoped_id(partition: str, type_id: str) -> str:
    """The id that a type, and its stream, have in this partition."""
    return f"{partition}{_BEFORE_TYPE}{type_id}" if _is_scoped(partition) else type_id


def table_id(partition: str) -> str:
    """The id of the one type in the partition of a folder's table."""
    return scoped_id(partition, address_of(partition).table or partition)


def unscoped_id(id: str) -> str:
    """The id that the source itself gives the type."""
    return id.partition(_BEFORE_TYPE)[2] if _is_scoped(id) else id


def _is_scoped(name: str) -> bool:
    return name.startswith(("/source=", "/table=", "/branch="))
