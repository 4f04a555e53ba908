"""Publishes what a comparison finds. After a restart it finds only what is still wrong, so no resume key is stored."""

from collections.abc import Iterator

from ...store.errors import Gap
from ..formats.corrections import Corrections
from ..publishing.batches import publish_corrections
from ..publishing.sequencer import Sequencer
from ..scan.reads import Read
from ..scan.scanner import Scanner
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
        scanner: Scanner | None = None,
    ) -> None:
        """There are no `comparisons` for a sink that cannot be read back. Its streams are truncated instead."""
        self._sequencer, self._comparisons, self._recovery = sequencer, comparisons, recovery
        self._scanner = scanner

    def publish_next(self, task: object, rows: Read) -> None:
        """Publishes one batch of the corrections that make a stream's topic agree with these `rows`."""
        id, commit, comparisons = rows.stream, rows.after.commit, self._comparisons
        if comparisons is None:
            self._sequencer.truncate(id, commit)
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
