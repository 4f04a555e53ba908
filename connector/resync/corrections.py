"""Publishes what a comparison finds. After a restart it finds only what is still wrong, so no resume key is stored."""

from collections.abc import Iterator

from ...feed.emit import Emit
from ...store.errors import Gap
from ..formats.corrections import Corrections
from ..publishing.batches import publish_batch, publish_corrections
from ..publishing.sequencer import Sequencer
from ..scan.reads import Read, read_rows
from ..scan.scanner import Scanner
from ..sinks.held_rows import CannotCompare, ConsumerIsBehind, HeldRows
from ..state.updates.held_rows import ConsumerCorrected
from ..state.updates.streams import CorrectionsPublished
from .comparison import Comparisons
from .next_version import CORRECTIONS_PER_BATCH
from .recovery import Recovery


class Corrector:
    def __init__(
        self,
        sequencer: Sequencer,
        comparisons: Comparisons | None,
        recovery: Recovery,
        scanner: Scanner,
    ) -> None:
        """There are no `comparisons` for a sink that cannot be read back. Its consumer may have `HeldRows`."""
        self._sequencer, self._comparisons, self._recovery = sequencer, comparisons, recovery
        self._scanner = scanner

    def publish_next(self, task: object, rows: Read) -> None:
        """Publishes one batch of the corrections that make a stream's topic agree with these `rows`."""
        id, commit, comparisons = rows.stream, rows.after.commit, self._comparisons
        if comparisons is None:
            self._correct_consumer(task, rows)
            return
        try:
            corrections, more = comparisons.scanner.next_of(
                task, rows, lambda: self._corrections(comparisons, rows)
            )
        except Gap as gap:
            self._recovery.lose(id, gap, commit)
            return
        if corrections is not None:
            publish_corrections(self._sequencer, id, corrections, commit)
        if not more:
            self._sequencer.apply(CorrectionsPublished(id))

    def _correct_consumer(self, task: object, rows: Read) -> None:
        """A consumer that cannot show its rows is truncated."""
        sequencer, scanner, consumer = self._sequencer, self._scanner, self._sequencer.sink
        id, commit = rows.stream, rows.after.commit
        if not isinstance(consumer, HeldRows) or rows.dropped:
            sequencer.truncate(id, commit)
            return
        whole = read_rows(id, sequencer.streams[id], commit, rows.options)

        def begin() -> Iterator[Emit]:
            sequencer.write(always=True)
            return consumer.corrections(id, scanner.scan(whole), whole.options.max_rows)

        try:
            batch, more = scanner.next_of(task, whole, begin)
        except ConsumerIsBehind:
            consumer.flush()
        except CannotCompare:
            sequencer.truncate(id, commit)
        except Gap as gap:
            self._recovery.lose(id, gap, commit)
        else:
            publish_batch(sequencer, id, batch, commit, then=[ConsumerCorrected(id, more)])

    def _corrections(self, comparisons: Comparisons, rows: Read) -> Iterator[Corrections]:
        changes = self._recovery.take_changes(rows.stream, rows.after.commit)
        if changes and changes.batches is not None and self._sequencer.streams[rows.stream].is_diffing:
            return iter(changes.batches)
        self._sequencer.flush()  # The topic is read as consumers see it, so it must hold all that was published.
        streams = self._sequencer.streams
        stream = streams[rows.stream]
        publishes_deletes = "delete" in stream.ops
        if rows.keys_only and not publishes_deletes:
            return iter(())
        comparison = comparisons.of(rows.stream, stream, streams, rows.after.commit, exact=stream.is_diffing)
        found = comparison.extra_keys() if rows.keys_only else comparison.differences()
        if rows.keyless and not publishes_deletes:
            found = (difference for difference in found if difference.held is None)
        as_events = comparison.comparer.changes if stream.is_diffing else comparison.comparer.corrections
        return as_events(found, min(CORRECTIONS_PER_BATCH, rows.options.max_rows))
