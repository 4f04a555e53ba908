"""Remembers the small lookups of one read.

Includes that begin with the same edge ask the same questions, and so do the two sides of a commit, of each table
that it left alone. A small lookup costs far more than its rows do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import pyarrow as pa

_FEW_VALUES = 256
_MOST_BYTES = 4 << 20

LookUp = Callable[[], Iterator[pa.Table]]
#: Takes what is asked, the values that it is asked for, and how to find the answer.
Recall = Callable[[Hashable, pa.Array, LookUp], Iterator[pa.Table]]


class RecentLookups:
    def __init__(self) -> None:
        self._answers: dict[Hashable, list[pa.Table]] = {}
        self._bytes = 0

    def of(self, type_id: str, state: Hashable) -> Recall:
        """For one version of a table."""
        return partial(self._recall, (type_id, state))

    def _recall(
        self, table: Hashable, question: Hashable, values: pa.Array, look_up: LookUp
    ) -> Iterator[pa.Table]:
        if len(values) > _FEW_VALUES or self._bytes > _MOST_BYTES:
            return look_up()
        key = (table, question, frozenset(values.to_pylist()))
        if key in self._answers:
            return iter(self._answers[key])
        self._bytes += values.nbytes
        return self._remembering(key, look_up())

    def _remembering(self, key: Hashable, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        answer: list[pa.Table] = []
        for rows in batches:
            self._bytes += rows.nbytes
            if self._bytes <= _MOST_BYTES:
                answer.append(rows)
            yield rows
        if self._bytes <= _MOST_BYTES:
            self._answers[key] = answer
