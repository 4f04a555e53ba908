"""The state of a sharded snapshot. `sharding/__init__.py` explains how it stays exactly once."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

from pydantic import Field

_Number = Annotated[int, Field(ge=0, lt=1 << 64)]


@dataclass(frozen=True)
class Shard:
    """The rows from the address `start` up to `stop`, and the numbers that the first of their events gets."""

    start: _Number
    stop: _Number
    seq: _Number
    total_order: _Number
    collection_order: _Number

    def after(self, events: int, start: int) -> Self:
        """What is left of it once that many events are published, up to the address `start`."""
        return replace(
            self,
            start=start,
            seq=self.seq + events,
            total_order=self.total_order + events,
            collection_order=self.collection_order + events,
        )


@dataclass(frozen=True)
class Generation:
    """One attempt at publishing a stream's shards. Their producers may write only while it is `open`."""

    id: str
    collection: str
    producers: _Number
    progress_topic_id: str | None
    open: bool = True
    events: _Number = 0  # How many of its events the transaction's counts include.


@dataclass(frozen=True)
class ShardProgress:
    """What one shard has committed in one generation. It goes on from the address `start`."""

    start: int
    events: Counter[str] = field(default_factory=Counter)  # By op.
    dead_letters: Counter[str] = field(default_factory=Counter)  # By cause.
    omitted: int = 0

    @classmethod
    def total(cls, shards: Collection[Self]) -> Self:
        """Its `start` is no address, but it rises whenever one of the shards moves on."""
        return cls(
            sum(shard.start for shard in shards),
            sum((shard.events for shard in shards), Counter[str]()),
            sum((shard.dead_letters for shard in shards), Counter[str]()),
            sum(shard.omitted for shard in shards),
        )

    def since(self, earlier: Self) -> Self:
        return replace(
            self,
            events=self.events - earlier.events,
            dead_letters=self.dead_letters - earlier.dead_letters,
            omitted=self.omitted - earlier.omitted,
        )
