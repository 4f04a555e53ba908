"""Keeps the errors of a read from advising what does not work for its stream."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...store.errors import Halt
from ...store.model import Partition
from ...store.remedies import Way
from .reads import Read


@contextmanager
def advising(read: Read, partition: Partition) -> Iterator[None]:
    try:
        yield
    except Halt as halt:
        halt.rule_out(*_useless_ways(read, partition))
        raise


def _useless_ways(read: Read, partition: Partition) -> Iterator[Way]:
    if (
        not partition.can_compare_any_commits()
    ):  # It works out the changes itself, and gives no row addresses.
        yield from (Way.BRIDGE, Way.DEAD_LETTER, Way.KEEP_ONE)
    if read.after.view:  # A join needs the key of every row.
        yield Way.DEAD_LETTER
    if read.partition_keys:  # The rows of one key could belong in different partitions.
        yield Way.KEEP_ONE
