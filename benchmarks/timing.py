"""Times the sides of a comparison by turns, so that a noisy spell falls on all of them."""

import time
from statistics import median
from typing import NamedTuple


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


def race(sides, changes, sizes):
    """Each side's median seconds. A side returns a `Sample`, which must have `changes` changes."""
    times = {name: [] for name in sides}
    for turn in range(sizes.repeats):
        for name, side in rotated(sides.items(), turn):
            if sum(times[name]) < sizes.allowance:
                sample = side()
                expect(name, sample.changes, changes)
                times[name].append(sample.seconds)
    return {name: median(seconds) for name, seconds in times.items()}


def rates(seconds, count):
    return {name: count / each for name, each in seconds.items()}
