"""What an operator has paused.

Pauses are kept on the control topic, and not in the checkpoint. So they can be set while no connector runs or one has
halted, and they outlast a reset. An instance reads that topic up to its own claim before it publishes anything.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...store.address import Address, address_of
from ...store.model import WHOLE

#: What users see in place of a name, where the whole connector is paused.
EVERYTHING = "*"


@dataclass(frozen=True)
class Pauses:
    #: The names of addresses: a source, a table, or `WHOLE` for the connector.
    places: frozenset[str] = frozenset()
    #: The offset, on the control topic, of the last pause or resume.
    as_of: int = -1

    @property
    def is_whole(self) -> bool:
        return WHOLE in self.places

    @property
    def shown(self) -> list[str]:
        return sorted(str(address_of(place)) or EVERYTHING for place in self.places)

    def covers(self, partition: str) -> bool:
        """A table pauses with its source, and a branch with what it is a branch of."""
        if not self.places:
            return False
        address = address_of(partition)
        return not self.places.isdisjoint((WHOLE, Address(address.source).name, address.trunk.name))

    def changed(self, place: str, offset: int, *, is_paused: bool) -> Pauses:
        return Pauses(self.places | {place} if is_paused else self.places - {place}, offset)
