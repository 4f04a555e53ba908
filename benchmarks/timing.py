"""Times the sides of a comparison by turns, so that a noisy spell falls on all of them."""

import random
import time
from statistics import median, quantiles
from typing import NamedTuple

_DEALS = 200


class Mismatch(Exception):
    """The sides did not do the same work, so their times cannot be compared."""


class Sample(NamedTuple):
    seconds: float
    changes: int


def timed(work, *arguments):
    """`work` returns how many changes it gave."""
    started = time.perf_counter()
    changes = work(*arguments)
    return Sample(time.perf_counter() - started, changes)


def expect(who, found, wanted):
    if found != wanted:
        raise Mismatch(f"{who} gave {found:,} changes, where there are {wanted:,}.")


def rotated(items, turn):
    """So that no side always comes first, or always after the same neighbour."""
    items = list(items)
    return items[turn % len(items) :] + items[: turn % len(items)]


def spread(times):
    """The control: by what share a side differs from itself. None for a single turn.

    Its turns are dealt at random to two sides, which are compared as any two are. Nine deals in ten differ by less.
    """
    if len(times) < 2:
        return None
    chance, half, differences = random.Random(0), len(times) // 2, []
    for _ in range(_DEALS):
        dealt = chance.sample(times, len(times))
        quicker, slower = sorted([median(dealt[:half]), median(dealt[half:])])
        differences.append(slower / quicker - 1)
    return quantiles(differences, n=10)[-1]


class Figures(dict):
    """A figure for each side, and the `spreads` of their turns."""

    def __init__(self, figures, spreads):
        super().__init__(figures)
        self.spreads = spreads

    @classmethod
    def medians_of(cls, times):
        medians = {name: median(each) for name, each in times.items()}
        return cls(medians, {name: spread(each) for name, each in times.items()})


def race(sides, changes, sizes):
    """Each side's median seconds. A side returns a `Sample`, which must have `changes` changes.

    The first side is omnifeed. It runs twice in each round, so that it also races against itself.
    """
    times, entrants = {name: [] for name in sides}, [*sides, next(iter(sides))]
    for turn in range(sizes.repeats):
        for name in rotated(entrants, turn):
            if turn == 0 or sum(times[name]) < sizes.allowance * entrants.count(name):
                sample = sides[name]()
                expect(name, sample.changes, changes)
                times[name].append(sample.seconds)
    return Figures.medians_of(times)


def rates(seconds, count):
    return Figures({name: count / each for name, each in seconds.items()}, seconds.spreads)
