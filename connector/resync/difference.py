"""What a comparison finds, and the events that mend it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from ...feed.emit import Op, ScanOptions
from ..formats.corrections import Correction, Corrections
from ..formats.dead_letters import BadRow
from ..formats.format import Format, Record
from ..state.checkpoint import ALL_OPS, Stream
from .record_reader import LastRecord, RecordReader


@dataclass(frozen=True)
class Difference:
    """`wanted` is the source's row as a record, or None if the key is extra; `held` is None if it is missing.

    A row that cannot be published is not wanted either, and is in `bad_row`.
    """

    key: bytes
    held: LastRecord | None
    wanted: bytes | None
    bad_row: BadRow | None = None
    partition: int | None = None  # Under `kafka.partition_by`.

    @property
    def op(self) -> Op:
        """The change that leads from the topic to the source."""
        if self.wanted is None:
            return Op.DELETE
        return Op.UPDATE if self.held and self.held.record else Op.INSERT

    @property
    def is_foreign(self) -> bool:
        """An extra key whose record omnifeed did not write."""
        return self.wanted is None and self.held is not None and self.held.record is None


class Mender:
    """Turns one stream's differences into batches of events."""

    def __init__(self, format: Format, stream: Stream, reader: RecordReader) -> None:
        self._format, self._stream, self._reader = format, stream, reader

    def corrections(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        return self._batches(differences, size, self._correction)

    def changes(self, differences: Iterator[Difference], size: int) -> Iterator[Corrections]:
        ops = ALL_OPS if self._stream.path else self._stream.ops
        selected = (found for found in differences if found.bad_row or found.op.word in ops)
        return self._batches(selected, size, self._change)

    def _batches(
        self, differences: Iterator[Difference], size: int, correct: Callable[[Difference], Correction]
    ) -> Iterator[Corrections]:
        while batch := list(_within_budget(islice(differences, size))):
            events, uncounted = list[Correction](), list[Correction]()
            for found in batch:
                if found.is_foreign and not self._format.seq_in_header:
                    uncounted.append(correct(found))
                elif found.held or found.wanted:
                    events.append(correct(found))
            bad_rows = [found.bad_row for found in batch if found.bad_row]
            yield Corrections(events, uncounted, self._stream.key, bad_rows)

    def _change(self, found: Difference) -> Correction:
        if found.wanted is None:
            return self._correction(found)
        former = self._publishable(found.held) if found.held else None
        record = self._reader.parse(found.wanted)
        return Correction(found.key, found.op, record, former=former, partition=found.partition)

    def _correction(self, found: Difference) -> Correction:
        if found.wanted is not None:
            record = self._reader.parse(found.wanted)
            return Correction(found.key, Op.SNAPSHOT, record, partition=found.partition)
        assert found.held
        omitted = tuple(sorted(found.held.omitted))
        return Correction(
            found.key, Op.DELETE, self._publishable(found.held), omitted, partition=found.partition
        )

    def _publishable(self, held: LastRecord) -> Record | None:
        """Without a key, a delete repeats its row whole so that consumers can match it, unless a newer rule forbids."""
        if self._stream.key or self._reader.is_newly_hidden(held):
            return self._reader.without_hidden(held)
        return held.record


def _within_budget(differences: Iterable[Difference]) -> Iterator[Difference]:
    """Stops after the difference with which the records reach the size of a batch."""
    size = 0
    for found in differences:
        yield found
        size += len(found.wanted or b"") + (found.held.size if found.held else 0)
        if size >= ScanOptions.max_bytes:
            return
