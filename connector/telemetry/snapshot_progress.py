"""How far each table's snapshot has got, and how long the rest will take."""

from __future__ import annotations

import time
from dataclasses import dataclass, field


def seconds_left(rows_left: int, rows_done: int, seconds: float) -> float | None:
    """The time for the rows that are left, at the pace so far. None until there is a pace."""
    return rows_left * max(seconds, 0) / rows_done if rows_done > 0 else None


@dataclass
class Tracked:
    """`expected` is 0 where the source does not count its rows. `resumed_at` rows were published earlier."""

    expected: int
    published: int
    resumed_at: int
    since: float = field(default_factory=time.monotonic)
    finished: bool = False

    @property
    def rows_left(self) -> int:
        return 0 if self.finished else max(self.expected - self.published, 0)

    @property
    def seconds_left(self) -> float | None:
        if not self.rows_left:
            return 0
        return seconds_left(self.rows_left, self.published - self.resumed_at, time.monotonic() - self.since)


class Snapshots:
    """The snapshots under way, by table. Finished ones are kept until a snapshot starts while none is running."""

    def __init__(self) -> None:
        self.tables: dict[str, Tracked] = {}  # Replaced and never resized, since other threads read it.

    def start(self, table: str, expected: int, published: int) -> None:
        running = any(not tracked.finished for tracked in self.tables.values())
        tracked, was = Tracked(expected, published, published), self.tables.get(table)
        if was and not was.finished and (was.expected, was.published) == (expected, published):
            tracked = was  # A retry goes on from where the snapshot was, so it keeps its pace.
        self.tables = (self.tables if running else {}) | {table: tracked}

    def delivered(self, table: str, rows: int) -> None:
        if tracked := self.tables.get(table):
            tracked.published += rows

    def left_out(self, table: str, rows: int = 1) -> None:
        if tracked := self.tables.get(table):
            tracked.expected = max(tracked.expected - rows, 0)

    def finish(self, table: str) -> None:
        if tracked := self.tables.get(table):
            tracked.finished = True

    @property
    def published(self) -> int:
        return sum(tracked.published for tracked in self.tables.values())

    @property
    def expected(self) -> int:
        return sum(tracked.published + tracked.rows_left for tracked in self.tables.values())
