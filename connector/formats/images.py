"""Cuts the after images out of stored values without parsing them, so that they can be compared by digests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

#: An image, and its event's `seq`, which is 0 if the value has none.
Found = tuple[bytes, int]
#: A row of bytes for each value.
Matrix = NDArray[np.uint8]

# With fewer values, a pattern costs more than it saves.
_MANY = 32


@dataclass(frozen=True)
class ValuePattern:
    """Values that differ only in their after images and in the digits of their counts, as a snapshot's do.

    Such a value starts with `head`. Each byte of its ending lies between those of `lowest` and `highest`.
    """

    head: bytes
    image_start: int
    lowest: bytes
    highest: bytes
    seqs_of: Callable[[Matrix], NDArray[np.int64]]  # Takes the endings.

    def seqs(self, values: Sequence[bytes]) -> NDArray[np.int64]:
        """Each value's `seq`. It is not positive where the value does not match."""
        head, size = self.head, len(self.lowest)
        joined = b"".join([value[-size:].rjust(size) for value in values])
        endings = np.frombuffer(joined, np.uint8).reshape(-1, size)
        lowest, highest = np.frombuffer(self.lowest, np.uint8), np.frombuffer(self.highest, np.uint8)
        # A byte below the lowest wraps around, so one comparison tests both bounds.
        ends_alike = (endings - lowest <= highest - lowest).all(axis=1)
        starts_alike = np.array([value.startswith(head) for value in values])
        return np.where(starts_alike & ends_alike, self.seqs_of(endings), 0)

    def images(self, values: Sequence[bytes]) -> list[bytes]:
        image = slice(self.image_start, -len(self.lowest))
        return [value[image] for value in values]


class ImageFinder:
    """For one reading of a topic. This one is for a format without an envelope, whose whole value is the image.

    A subclass must be sure that all around an image is as omnifeed writes it. Then, if the bytes that it finds equal a
    row's image, the value is valid and holds that row.
    """

    def find(self, value: bytes) -> Found | None:
        """None for a delete, and in any doubt."""
        return value, 0

    def pattern(self, value: bytes) -> ValuePattern | None:
        """One that matches this value, and only values in which `find` would find the same."""
        return None

    def find_all(self, values: Sequence[bytes]) -> tuple[list[bytes | None], NDArray[np.int64]]:
        """The same as `find` on each, and several times as fast where many values match one pattern."""
        column = np.fromiter(values, object, len(values))
        images, seqs = np.full(len(values), None, object), np.zeros(len(values), np.int64)
        left = np.arange(len(values))
        while len(left) >= _MANY and (pattern := self.pattern(values[int(left[0])])):
            found_seqs = pattern.seqs(column[left].tolist())
            matches = found_seqs > 0
            matched, left = left[matches], left[~matches]
            images[matched] = np.fromiter(pattern.images(column[matched].tolist()), object, len(matched))
            seqs[matched] = found_seqs[matches]
            if len(matched) < len(left) / 8:
                break  # These are many small commits, and each would need a pattern of its own.
        for at in left.tolist():
            if found := self.find(values[at]):
                images[at], seqs[at] = found
        return images.tolist(), seqs
