"""Finds out whether the differences between a topic and the very next version are that one commit's changes.

A complete topic holds the rows of the version that a cleanup removed, so it can take that version's place in the diff.
But a plain table that was dropped and made again can have a "next version" too. So the rows that the version's own
transaction did not write must vouch for it: there must be one at least, and all must equal the topic.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import pyarrow as pa

from ...feed.emit import Emit, ScanOptions, Span
from ...feed.sort.merge import ORDER, join, windows
from ...feed.sort.sorter import sort_batches
from ..formats.corrections import Corrections
from ..formats.events import BYTES
from ..formats.key_prefix import with_prefix
from .comparison import Comparison
from .difference import Difference

CORRECTIONS_PER_BATCH = 1000

_KEYS_PER_BATCH = 10_000
_KEPT_BYTES = 8 << 20
_OVERHEAD_BYTES = 512  # Of the Python objects of one difference.
_OFFSET_BITS = 32


@dataclass(frozen=True)
class ComparedChanges:
    """A commit's changes, as a comparison found them. Those that are too many to keep have to be found again."""

    batches: Sequence[Corrections] | None
    size: int = 0


class _Inexact(Exception):
    """A difference is not the commit's, or the topic does not have its before image."""


class NextVersion:
    """Examines one comparison. `written` has the fragments that the commit wrote, or None if no row need vouch."""

    def __init__(self, comparison: Comparison, written: Sequence[int] | None) -> None:
        self._comparison, self._written = comparison, written
        self._kept: list[Difference] = []
        self._size = self._written_rows = 0

    def changes(self, differences: Iterator[Difference]) -> ComparedChanges | None:
        """None if these differences may not be the commit's own."""
        try:
            self._require_written(self._upserted_keys(differences))
        except _Inexact:
            return None
        comparer = self._comparison.comparer
        if self._written is not None and comparer.rows - comparer.dead_lettered <= self._written_rows:
            return None
        if self._size > _KEPT_BYTES:
            return ComparedChanges(None)
        size = min(CORRECTIONS_PER_BATCH, self._comparison.shared.options.max_rows)
        return ComparedChanges(list(comparer.changes(iter(self._kept), size)), self._size)

    def _upserted_keys(self, differences: Iterable[Difference]) -> Iterator[bytes]:
        for found in differences:
            held = found.held
            if found.bad_row or (held and (held.record is None or held.omitted)):
                raise _Inexact
            self._size += len(found.wanted or b"") + (held.size if held else 0) + _OVERHEAD_BYTES
            if self._size <= _KEPT_BYTES:
                self._kept.append(found)
            if found.wanted is not None:
                yield found.key

    def _require_written(self, keys: Iterator[bytes]) -> None:
        if self._written is None:
            for _ in keys:
                pass
            return
        batches = iter(lambda: list(islice(keys, _KEYS_PER_BATCH)), [])
        differing = _sorted(pa.array(batch, BYTES) for batch in batches)
        written = _sorted(map(self._record_keys, chain.from_iterable(map(self._rows_in, self._written))))
        for left, right in windows([differing, written]):
            if left is not None and (join(left, right).right < 0).any():
                raise _Inexact

    def _rows_in(self, fragment: int) -> Iterator[Emit]:
        of = self._comparison
        rows = of.shared.rows_of(of.id, of.stream, of.commit, keys_only=bool(of.stream.key))
        span = Span(fragment << _OFFSET_BITS, (fragment + 1) << _OFFSET_BITS)
        options = replace(rows.options, snapshot_order="storage", span=span)
        return of.shared.scanner.scan(replace(rows, options=options))

    def _record_keys(self, rows: Emit) -> pa.Array:
        of = self._comparison
        assert of.stream.topic
        self._written_rows += len(rows)
        keys = with_prefix(rows.keys, of.stream.key_prefix)
        return of.shared.encoder.format.keys(keys, of.stream.topic.name).view(BYTES)


def _sorted(keys: Iterable[pa.Array]) -> Iterator[pa.Table]:
    return sort_batches(
        (pa.table({ORDER: batch.cast(pa.binary())}) for batch in keys), ScanOptions.sort_bytes
    )
