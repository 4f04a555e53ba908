"""How far each comparison of a topic with its table has got."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum


class ComparisonStage(StrEnum):
    """In the order in which a comparison goes through them. The topic's stage counts records, and the others rows."""

    TABLE = "reading the table"
    TOPIC = "reading the topic"
    DIGESTS = "matching digests"
    VALUES = "comparing values"


@dataclass
class ComparisonProgress:
    type: str
    stage: ComparisonStage = ComparisonStage.TABLE
    done: int = 0
    estimate: int = 0

    @property
    def expected(self) -> int:
        """A topic can hold many records for each row, so a stage may outrun its estimate."""
        return max(self.estimate, self.done)

    def begin(self, stage: ComparisonStage, estimate: int) -> None:
        self.stage, self.done, self.estimate = stage, 0, estimate


class RunningComparisons:
    """Each type's comparison, while it runs. Any thread may add one, or read them."""

    def __init__(self) -> None:
        self._by_id: dict[int, ComparisonProgress] = {}

    @contextmanager
    def tracking(self, progress: ComparisonProgress) -> Iterator[None]:
        self._by_id[id(progress)] = progress
        try:
            yield
        finally:
            del self._by_id[id(progress)]

    def all(self) -> list[ComparisonProgress]:
        return list(self._by_id.copy().values())

    def bars(self) -> list[tuple[str, int, int]]:
        return [(f"Compare {each.type}: {each.stage}", each.done, each.expected) for each in self.all()]

    def described(self) -> tuple[dict[str, str | int], ...]:
        """As `omnifeed status --json` lists them."""
        return tuple(
            {"type": each.type, "stage": each.stage.value, "done": each.done, "expected": each.expected}
            for each in self.all()
        )
