"""The table's side of a comparison: it digests the rows as their format would encode them, and keeps them for a closer look."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ...feed.absent import leave_out
from ...feed.emit import Emit
from ..formats.events import BYTES
from ..formats.format import Format, SourceInfo
from ..publishing.screening import Problem, mask_of, without_unencodable
from ..workers.encoding import job_on
from ..workers.pool import Workers, unshared
from ..workers.worker import Job, Worker
from .digests import UNKNOWN, Digests, digest_table, digests_of, repeated
from .spool import Spool
from .suspects import Suspects, as_bytes, buckets_of
from .table_records import TableRecords


class TableSide:
    def __init__(
        self, records: TableRecords, suspects: Suspects, memory: int, workers: Workers | None
    ) -> None:
        self._records, self._suspects, self._workers = records, suspects, workers
        self._spool = Spool[Emit](memory)

    def digests(self, rows: Iterable[Emit]) -> Iterator[pa.Table]:
        ahead = self._workers.ahead(rows, self._job) if self._workers else ((emit, None) for emit in rows)
        for emit, digests in ahead:
            if problems := self._records.problems(emit):
                yield from self._with_problems(emit, problems)
            else:
                yield self._digested(emit, digests)

    def keys(self, rows: Iterable[Emit]) -> Iterator[pa.Table]:
        """In place of `digests`, where only the keys are compared."""
        for emit in rows:
            if good := without_unencodable(emit, self._records.problems(emit)):
                yield self._kept(good, self._records.keys(good), repeated(UNKNOWN, len(good)))

    def suspect_rows(self) -> Iterator[Emit]:
        """Every row of the suspects, in the table's order."""
        for emit, mask in self._spool.with_suspects(self._suspects):
            if rows := leave_out(emit, ~mask, ~mask):
                yield rows

    def close(self) -> None:
        self._spool.close()

    def _job(self, emit: Emit) -> Job[Digests] | None:
        return job_on(emit, partial(_in_worker, self._records.format.name, self._records.info))

    def _digested(self, emit: Emit, digests: Digests | None) -> pa.Table:
        try:
            keys = self._records.keys(emit)
            if digests is None:
                digests = _digests(self._records.format, self._records.info, emit)
        except ValueError:
            self._records.require_encodable(emit)  # Its error names the row, and quotes no hidden value.
            raise
        return self._kept(emit, keys, digests)

    def _with_problems(self, emit: Emit, problems: dict[int, Problem]) -> Iterator[pa.Table]:
        """A row that cannot be published is always a suspect, since a dead letter may have to account for it."""
        bad_keys = {row: self._records.key_of(emit, row, problem) for row, problem in problems.items()}
        self._suspects.add(buckets_of(list(bad_keys.values())))
        if good := without_unencodable(emit, problems):
            yield self._digested(good, None)
        unencodable = sorted(row for row, problem in problems.items() if not problem.size)
        others = ~mask_of(emit, unencodable)
        if bad := leave_out(emit, others, others):
            keys = pa.array([bad_keys[row] for row in unencodable], BYTES)
            yield self._kept(bad, keys, repeated(UNKNOWN, len(bad)))

    def _kept(self, emit: Emit, keys: pa.Array, digests: Digests) -> pa.Table:
        assert emit.after is not None
        order = pa.concat_arrays([emit.order])  # Pickling a slice would write all that it was cut from.
        compact = replace(emit, order=order, keys=unshared(emit.keys), after=unshared(emit.after))
        self._spool.add(compact, buckets_of(as_bytes(keys)))
        return digest_table(keys, digests)


def _digests(format: Format, info: SourceInfo, emit: Emit) -> Digests:
    images = format.after_images(emit, info).view(BYTES)
    return digests_of(as_bytes(images))


def _in_worker(format: str, info: SourceInfo, emit: Emit, worker: Worker) -> Digests:
    return _digests(worker.format(format), info, emit)
