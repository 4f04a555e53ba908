"""Joins the digests of a topic's records with those of a table's rows, to find the few keys that need a closer look.

It never decides that a key differs, since another spelling of the same value has another digest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...feed.diff.equality import Mask
from ...feed.sort.merge import ORDER, Indices, join, windows
from ...feed.sort.sorter import Combine, sort_batches
from .suspects import Suspects

Digests = NDArray[np.void]

_DIGEST_BYTES = 16
_DIGEST_TYPE = np.dtype((np.void, _DIGEST_BYTES))
DIGEST = pa.binary(_DIGEST_BYTES)
#: In place of a digest: a tombstone, and a record or row whose image was not found.
ABSENT, UNKNOWN = b"\0" * _DIGEST_BYTES, b"\1" * _DIGEST_BYTES
_SCHEMA = pa.schema({ORDER: pa.binary(), "digest": DIGEST, "copies": pa.int64()})


def digests_of(images: Sequence[bytes]) -> Digests:
    whole = b"".join([sha256(image).digest() for image in images])
    return np.frombuffer(whole, _DIGEST_TYPE)[::2].copy()  # The first half of each.


def repeated(digest: bytes, count: int) -> Digests:
    return np.full(count, digest, _DIGEST_TYPE)


def digest_table(keys: pa.Array, digests: Digests) -> pa.Table:
    column = pa.Array.from_buffers(DIGEST, len(digests), [None, pa.py_buffer(digests.tobytes())])
    return pa.table([keys.cast(pa.binary()), column, np.ones(len(keys), np.int64)], schema=_SCHEMA)


class DigestJoin:
    """Takes batches of `digest_table`, and adds to `suspects`. Its sorts use bounded memory."""

    def __init__(self, suspects: Suspects, memory: int) -> None:
        self._suspects, self._memory = suspects, memory

    def by_key(self, rows: Iterable[pa.Table], records: Iterable[pa.Table]) -> Iterator[int]:
        """A key is settled if its last record has its row's digest. Yields how many of the table's keys it passes."""
        for wanted, held in windows([self._counted(rows), sort_batches(records, self._memory)]):
            self._suspect_unequal(wanted, held, ["digest"])
            yield 0 if wanted is None else len(wanted)

    def by_copies(self, rows: Iterable[pa.Table], records: Iterable[pa.Table]) -> Iterator[int]:
        """For a table without a key: a row is settled if each of its records adds it, and they are as many as its copies."""
        for wanted, held in windows([self._counted(rows), self._counted(records)]):
            self._suspect_unequal(wanted, held, ["digest", "copies"])
            yield 0 if wanted is None else int(wanted["copies"].to_numpy().sum())

    def by_presence(self, rows: Iterable[pa.Table], records: Iterable[pa.Table]) -> Iterator[int]:
        """A key is settled if the table has it, whatever its record holds."""
        for wanted, held in windows([sort_batches(side, self._memory) for side in (rows, records)]):
            if held is not None:
                joined = join(held, wanted)
                self._suspect_extra(held.take(joined.left[joined.right < 0]))
            yield 0 if wanted is None else len(wanted)

    def _suspect_unequal(self, wanted: pa.Table | None, held: pa.Table | None, columns: list[str]) -> None:
        joined = join(wanted, held)
        self._suspects.add_keys(joined.order.filter(joined.right < 0))
        if held is None:
            return
        self._suspect_extra(held.take(joined.right[joined.left < 0]))
        if wanted is None:
            return
        on_both = np.flatnonzero((joined.left >= 0) & (joined.right >= 0))
        for name in columns:
            is_unequal = _unequal(
                wanted[name].take(joined.left[on_both]), held[name].take(joined.right[on_both])
            )
            self._suspects.add_keys(joined.order.take(on_both[is_unequal]))

    def _suspect_extra(self, held: pa.Table) -> None:
        """The table lacks these keys."""
        is_present = pc.not_equal(held["digest"], pa.scalar(ABSENT, DIGEST))
        self._suspects.add_keys(held[ORDER].filter(is_present))

    def _counted(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        return sort_batches(batches, self._memory, Combine(partial(_add_up, self._suspects)))


def _add_up(suspects: Suspects, rows: pa.Table, starts: Indices) -> pa.Table:
    """Makes one row of each key's. One digest cannot stand for several that differ, so such a key is a suspect."""
    digests = rows["digest"]
    differs_from_last = np.append(False, _unequal(digests[1:], digests[:-1]))
    differs_from_last[starts] = False
    suspects.add_keys(rows[ORDER].filter(differs_from_last))
    copies = np.add.reduceat(rows["copies"].to_numpy(), starts)
    return rows.take(starts).set_column(2, "copies", pa.array(copies))


def _unequal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> Mask:
    return np.asarray(pc.not_equal(left, right).to_numpy(), bool)
