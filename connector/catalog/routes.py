"""Where a partition's records go, and what tells them from those of the others that share a topic."""

from dataclasses import dataclass
from functools import lru_cache

from ...store.address import Address, address_of

#: Constant columns that come first in a record's key, as their names and values.
KeyPrefix = tuple[tuple[str, str], ...]

BRANCH_COLUMN = "_branch"
#: The last parts of the names of the topics that all branches share.
LIVES, BRANCH_MARKERS, BRANCH_SCHEMAS = BRANCH_TOPICS = ("branches", "branch-transaction", "branch-schema")


@dataclass(frozen=True)
class Route:
    address: Address
    markers: str
    schemas: str
    key_prefix: KeyPrefix

    @property
    def is_log(self) -> bool:
        """Whether its topics hold only changes. They then get no snapshot, and are never compared with a table."""
        return self.address.branch is not None

    @property
    def origin(self) -> dict[str, str]:
        """The fields that say whose a schema record is, where its topic does not."""
        fields = {"db": self.address.source, "branch": self.address.branch}
        return {name: value for name, value in fields.items() if value is not None}


@lru_cache(maxsize=512)
def route_of(partition: str) -> Route:
    """`markers` and `schemas` lack the connector's name, which comes first in them."""
    address = address_of(partition)
    if address.branch is None:
        return Route(address, "transaction", "schema", ())
    return Route(address, BRANCH_MARKERS, BRANCH_SCHEMAS, ((BRANCH_COLUMN, address.branch),))
