"""What a sink offers if its records stay in topics that can be read back. Reconciling needs that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...store.errors import Halt
from ..state.checkpoint import Topic

SEQ_HEADER = "omnifeed.seq"
OMITTED_HEADER = "omnifeed.omitted"

Headers = Sequence[tuple[str, bytes | None]] | None


class StoredRecord(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int = 0


@dataclass(frozen=True)
class StoredColumns:
    """Records by column. A comparison reads millions, and an object for each would take a sixth of its time."""

    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Headers]
    partitions: Sequence[int]

    @classmethod
    def of(cls, records: Iterable[StoredRecord]) -> "StoredColumns":
        if isinstance(records, StoredColumns):
            return records
        columns = list(zip(*records, strict=True))
        return cls(*columns) if columns else cls((), (), (), ())

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[StoredRecord]:
        return map(StoredRecord, self.keys, self.values, self.headers, self.partitions)


ReadBack = Callable[[str], Iterator[Iterable[StoredRecord]]]


class TopicStore(ABC):
    @abstractmethod
    def read_back(self, topic: str) -> Iterator[Iterable[StoredRecord]]:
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

    def halt_of(self, source: str) -> Halt | None:
        """Why nothing can be published for this one of many sources: it has lost a topic."""
        return None

    def require_kept(self, topic: Topic) -> None:  # noqa: B027
        """Halts if the topic can lose records, since the rows of a table without a key are counted from all of them."""

    def forget_limit(self, topic: str) -> None:  # noqa: B027
        """Reads the topic's size limit again, since an operator may have raised it."""
