"""What a sink offers if its records stay in topics that can be read back. Reconciling needs that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..state.checkpoint import Topic

SEQ_HEADER = "omnifeed.seq"
OMITTED_HEADER = "omnifeed.omitted"


class StoredRecord(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]] | None
    partition: int = 0


ReadBack = Callable[[str], Iterator[list[StoredRecord]]]


class TopicStore(ABC):
    @abstractmethod
    def read_back(self, topic: str) -> Iterator[list[StoredRecord]]:
        """Every delivered record, in order within each partition of the topic."""

    @abstractmethod
    def is_empty(self, topic: Topic) -> bool: ...

    def open_topics(self, names: Sequence[str], *, keyless: bool = False) -> list[tuple[Topic, bool]]:
        """Creates the data topics that are missing. Returns each, and whether it holds records already.

        The topic of a `keyless` table keeps every record.
        """
        return [(topic, not self.is_empty(topic)) for topic in map(Topic, names)]

    def open_log(self, name: str) -> Topic:
        """Creates a topic for the changes of branches, if it is missing. It is never compacted or read back."""
        return Topic(name)

    def adopt(self, topic: Topic, *, keyless: bool = False) -> Topic:
        """A topic that is about to be reconciled, as it is now: it may have been deleted meanwhile."""
        return topic

    def require_kept(self, topic: Topic) -> None:  # noqa: B027
        """Halts if the topic can lose records, since the rows of a table without a key are counted from all of them."""

    def forget_limit(self, topic: str) -> None:  # noqa: B027
        """Reads the topic's size limit again, since an operator may have raised it."""
