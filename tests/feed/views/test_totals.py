"""Sums against exact fractions."""

import math
import random
from fractions import Fraction

import numpy as np
import pyarrow as pa

from omnifeed.feed.views.totals import Totals


def totals_of(values, type, step=7):
    totals = Totals(2, type)
    for start in range(0, len(values), step):
        some = pa.array(values[start : start + step], type)
        totals.add(np.zeros(len(some), np.int64), some)
    return totals


def test_floats_are_rounded_once_in_whatever_order_and_batches_they_come():
    rng = random.Random(1)
    values = [rng.choice([-1, 1]) * math.ldexp(rng.random(), rng.randint(-60, 60)) for _ in range(100)]
    values += [1e300, -1e300, 5e-324]
    exact = sum(map(Fraction, values))
    for step in (1, 7, 200):
        rng.shuffle(values)
        totals = totals_of([*values, None], pa.float64(), step)
        assert totals.sums() == [float(exact), None]
        assert totals.averages() == [float(exact / len(values)), None]


def test_integers_are_exact_beyond_64_bits_on_the_way():
    most = 2**63 - 1
    assert totals_of([most, most, -most, None], pa.int64()).sums() == [most, None]
    assert totals_of([2**64 - 1] * 3, pa.uint64()).averages() == [float(2**64 - 1), None]


def test_infinities_and_nans_act_as_in_ordinary_arithmetic():
    assert totals_of([1.0, math.inf], pa.float32()).sums()[0] == math.inf
    assert totals_of([-1e308, -1e308], pa.float64()).sums()[0] == -math.inf
    assert totals_of([1e308, 1e308], pa.float64()).averages()[0] == 1e308
    assert math.isnan(totals_of([math.inf, -math.inf], pa.float64()).sums()[0])
