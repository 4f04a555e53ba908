"""Chooses which of many things a poll looks at, so that its cost does not grow with those that are idle."""

from collections.abc import Iterable
from itertools import islice

from ...store import clock

_ACTIVE = 16
_ACTIVE_SECONDS = 30.0


class Rota:
    """Each poll takes those that changed lately, and the next few of the rest."""

    def __init__(self, rest_seconds: float = 0.0) -> None:
        """An idle one is left alone for at least `rest_seconds`."""
        self._rest_seconds = rest_seconds
        self._active: dict[str, float] = {}  # When each last changed, the oldest first.
        self._idle: dict[str, float] = {}  # When each was last taken, the oldest first.

    def changed(self, name: str) -> None:
        """It is added if it is new."""
        self.remove([name])
        self._active[name] = clock.monotonic()
        if len(self._active) > _ACTIVE:
            self._retire(next(iter(self._active)))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._active.pop(name, None)
            self._idle.pop(name, None)

    def take(self, idle: int) -> list[str]:
        now, active = clock.monotonic(), list(self._active)
        first = islice(self._idle.items(), idle)
        rested = [name for name, taken in first if now - taken >= self._rest_seconds]
        for name in rested:
            del self._idle[name]
            self._idle[name] = now
        for name in active:
            if now - self._active[name] > _ACTIVE_SECONDS:
                self._retire(name)
        return [*active, *rested]

    def _retire(self, name: str) -> None:
        del self._active[name]
        self._idle[name] = clock.monotonic()
