"""Finds a surviving version that holds the rows of one that a cleanup removed.

A compaction writes versions that change no row, and the cleanup after it removes the version before them. A reader
that was caught up still needs that version, as the old side of its next diff. The version after it can stand in,
less any fragments that it appended, if one of the two proofs below holds. Both read only manifests.
"""

from itertools import accumulate

from .compaction import may_damage_blobs
from .dataset import DETACHED, Dataset, Version

_KEEPS_ROWS = ("reserve", "index", "config")
_MAX_DETACHED_STEPS = 8


def by_digest(dataset: Dataset, number: int, fragments: int, digest: str) -> Version | None:
    """The proof for a plain table: the next version begins with the same schema, data files and deletion files.

    Files never change and their names are random, so an equal digest means equal rows. The next version's
    transaction would prove nothing here. A table that was dropped, made again and compacted leaves the same
    transactions as an idle one, and a `Rewrite` names as its `read_version` the version before a concurrent append.
    """
    following = dataset.read(number + 1)
    candidate = following and following.without_appended(fragments)
    return candidate if candidate and candidate.digest == digest else None


def by_transaction(dataset: Dataset, number: int, rows: int, later: int) -> Version | None:
    """The proof for a graph's table: the operation that made the next version keeps every row, or only appends.

    A graph never makes a table again in the same place, so the next version was made from the removed one. `rows`
    is the removed version's row count, and `later` is a version that descends from it.
    """
    following = _next_detached(dataset, number, later)
    if following is None and number < DETACHED:
        following = dataset.read(number + 1)
    if following is None or following.transaction is None:
        return None
    operation = following.transaction.operation
    if operation == "append":
        totals = [0, *accumulate(fragment.rows for fragment in following.fragments)]
        return following.without_appended(totals.index(rows)) if rows in totals else None
    return following if _keeps_rows(following, operation) and following.rows == rows else None


def _keeps_rows(version: Version, operation: str) -> bool:
    return not may_damage_blobs(version) if operation == "rewrite" else operation in _KEEPS_ROWS


def _next_detached(dataset: Dataset, number: int, later: int) -> Version | None:
    """Detached versions have random numbers. Lance never rebases one, so its `read_version` is its parent."""
    for _ in range(_MAX_DETACHED_STEPS):
        version = dataset.read(later) if later >= DETACHED else None
        if version is None or version.transaction is None:
            return None
        later = version.transaction.read_version
        if later == number:
            return version
    return None
