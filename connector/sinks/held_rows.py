"""What a sink offers if its consumer can show the rows that it holds. It is then corrected, and not truncated."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from ...feed.emit import Emit


class CannotCompare(Exception):
    """The consumer's rows cannot be matched with the table's, so it must be truncated after all."""


class ConsumerIsBehind(Exception):
    """It has yet to be given some batches of the stream, so it cannot show their rows. Ask again after a flush."""


class HeldRows(ABC):
    @abstractmethod
    def corrections(self, id: str, stream_rows: Iterable[Emit], size: int) -> Iterator[Emit]:
        """The changes that make the consumer's rows equal these, which are in key order, in batches of that size.

        The consumer is asked at once, on this thread. Any thread may then iterate. There is one batch without
        rows if nothing differs.
        """
