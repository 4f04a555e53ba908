"""Finds the images in a batch that cannot be published. The feed marks bad keys, and the sink judges the rest."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import orjson

from ...feed.absent import leave_out
from ...feed.diff.equality import Mask
from ...feed.emit import Emit, Op
from ...feed.sort.keys import MAX_KEY_BYTES, encode_keys, placeholder_addresses
from ..formats.dead_letters import TOPIC, BadRow, Cause
from ..formats.format import SourceInfo
from ..formats.refusals import Oversized, Refused
from ..sinks.sink import EventBatch
from ..sinks.topic_store import StoredRecord

#: A sink's `refusals`.
Refusals = Callable[[EventBatch], Mapping[int, Refused]]


@dataclass(frozen=True)
class Problem:
    cause: Cause
    message: str
    size: int | None = None  # Of a record that is over the topic's limit.
    address: int | None = None  # Of a row that its key cannot find.

    @classmethod
    def of(cls, refused: Refused) -> "Problem":
        if isinstance(refused, Oversized):
            return cls(Cause.OVERSIZED, refused.problem, refused.size)
        return cls(Cause.UNENCODABLE, refused.problem)

    def in_row(self, emit: Emit, row: int) -> BadRow:
        one = emit.slice(row, row + 1)
        image = one.after if one.has_after[0] else one.before
        assert image is not None
        return BadRow.of(one.keys, image, self.cause, self.message, self.address)


class DeadLetterIndex:
    """Counts the dead letters about one stream, by row. It reads them when it is first asked."""

    def __init__(
        self,
        read_back: Callable[[str], Iterable[Iterable[StoredRecord]]],
        connector: str,
        topic: str,
        key_prefix: Iterable[tuple[str, str]] = (),
    ) -> None:
        self._read_back, self._connector = read_back, connector
        self._stream = {"topic": topic, **dict(key_prefix)}

    def take(self, id: str) -> bool:
        """Whether a letter for such a row is left. Equal rows without a key have one each."""
        self._counts[id] -= 1
        return self._counts[id] >= 0

    @cached_property
    def _counts(self) -> Counter[str]:
        counts = Counter[str]()
        for stored in (record for batch in self._read_back(f"{self._connector}.{TOPIC}") for record in batch):
            # Records that omnifeed did not write are ignored.
            with suppress(ValueError, KeyError, TypeError):
                key = orjson.loads(stored.key or b"")
                if all(key[name] == value for name, value in self._stream.items()):
                    counts[key["id"]] += 1
        return counts


def bad_after_images(refusals: Refusals, source: SourceInfo, emit: Emit) -> dict[int, Problem]:
    """By row. Each image is judged as a record of its own, so that its fate does not depend on the other one."""
    if emit.after is None:
        return {}
    ops = np.where(emit.ops == Op.SNAPSHOT.value, emit.ops, np.int8(Op.INSERT))
    found = _problems(refusals, source, replace(emit, ops=ops, before=None))
    return {row: found[row] for row in np.flatnonzero(emit.has_after).tolist() if row in found}


def bad_before_images(refusals: Refusals, source: SourceInfo, emit: Emit) -> dict[int, Problem]:
    if emit.before is None:
        return {}
    ops = np.full(len(emit), Op.DELETE.value, np.int8)
    found = _problems(refusals, source, replace(emit, ops=ops, after=None))
    return {row: found[row] for row in np.flatnonzero(emit.has_before).tolist() if row in found}


def without_unencodable(emit: Emit, problems: Mapping[int, Problem]) -> Emit | None:
    """The snapshot rows that can be encoded and have a key, whatever their size."""
    unencodable = mask_of(emit, [row for row, problem in problems.items() if not problem.size])
    return leave_out(emit, unencodable, unencodable) if unencodable.any() else emit


def mask_of(emit: Emit, rows: Collection[int]) -> Mask:
    mask = np.zeros(len(emit), bool)
    mask[list(rows)] = True
    return mask


def _problems(refusals: Refusals, source: SourceInfo, emit: Emit) -> dict[int, Problem]:
    found = {row: Problem.of(refused) for row, refused in refusals(EventBatch(source, emit)).items()}
    for row, address in placeholder_addresses(emit.order).items():
        if key := encode_keys(emit.keys[row : row + 1].columns)[0].as_py():
            message = f"The key is {len(key):,} bytes, and the limit is {MAX_KEY_BYTES:,}."
            found[row] = Problem(Cause.OVERSIZED, message, address=address)
        else:
            found[row] = Problem(Cause.NULL_KEY, "The key is null, NaN or infinite.", address=address)
    return found
