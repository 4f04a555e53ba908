"""Sums that do not depend on the order of their terms.

A before image must equal the last after image bit for bit, though a compaction or another batching changes the
order in which the terms are read. So floats are added exactly, as integers, and rounded once.
"""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from ..sort.merge import Indices

_MANTISSA_BITS = 53
_LEAST_EXPONENT = -1073  # Of any float, as `frexp` gives it.
_FLOAT_UNIT = 1 << (_MANTISSA_BITS - _LEAST_EXPONENT)
_WIDE = pa.decimal128(38, 0)  # It holds the sum of 10 ** 18 of the largest integers.


class Totals:
    """For each of `count` roots, the sum of its values that are not null."""

    def __init__(self, count: int, type: pa.DataType) -> None:
        self._is_float = pa.types.is_floating(type)
        self._terms = np.zeros(count, np.int64)
        self._exact = [0] * count  # Of floats, in multiples of 1 / `_FLOAT_UNIT`.
        self._not_finite = np.zeros(count)  # The sum of the infinities and NaNs.

    def add(self, roots: Indices, values: pa.Array) -> None:
        roots = roots[values.is_valid().to_numpy(zero_copy_only=False)]
        self._terms += np.bincount(roots, minlength=len(self._terms))
        if self._is_float:
            self._add_floats(roots, values.drop_null().to_numpy().astype(np.float64))
        else:
            self._add_integers(roots, values.drop_null(), np.zeros(len(roots), np.int32))

    def sums(self) -> list[int | float | None]:
        if self._is_float:
            return self._divided([1 if terms else 0 for terms in self._terms.tolist()])
        return [total if terms else None for total, terms in zip(self._exact, self._terms, strict=True)]

    def averages(self) -> list[int | float | None]:
        return self._divided(self._terms.tolist())

    def _add_floats(self, roots: Indices, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        with np.errstate(invalid="ignore"):
            np.add.at(self._not_finite, roots[~finite], values[~finite])
        fractions, exponents = np.frexp(values[finite])
        mantissas = np.ldexp(fractions, _MANTISSA_BITS).astype(np.int64)
        self._add_integers(roots[finite], pa.array(mantissas), exponents - _LEAST_EXPONENT)

    def _add_integers(self, roots: Indices, values: pa.Array, shifts: np.ndarray) -> None:
        terms = pa.table({"root": roots, "shift": shifts, "value": values.cast(_WIDE)})
        groups = terms.group_by(["root", "shift"], use_threads=False).aggregate([("value", "sum")])
        columns = (groups[name].to_pylist() for name in ("root", "shift", "value_sum"))
        for root, shift, total in zip(*columns, strict=True):
            self._exact[root] += int(total) << shift

    def _divided(self, divisors: list[int]) -> list[int | float | None]:
        unit = _FLOAT_UNIT if self._is_float else 1
        return [
            _quotient(total, not_finite, divisor * unit) if divisor else None
            for total, not_finite, divisor in zip(
                self._exact, self._not_finite.tolist(), divisors, strict=True
            )
        ]


def _quotient(total: int, not_finite: float, divisor: int) -> float:
    if math.isnan(not_finite):
        return math.nan  # Always with the same bits.
    if not_finite:
        return not_finite
    try:
        return total / divisor
    except OverflowError:
        return math.inf if total > 0 else -math.inf
