"""When a turn next tries a run, and with how many commits. A try that fails wastes reads, so those become rare."""

from __future__ import annotations

from dataclasses import dataclass

#: Fewer commits are published as quickly one by one.
SHORTEST_RUN = 4
_LONGEST_RUN = 256


@dataclass(frozen=True)
class RunPace:
    start: int = 0  # The commits before this place in the backlog are published one by one.
    length: int = 64
    pause: int = 1  # How many are, after the next run that is too short.

    def after_run(self, published: int, tried: int, taken: int) -> RunPace:
        """`published` includes the commits that were taken."""
        if taken == tried:
            return RunPace(published, min(4 * self.length, _LONGEST_RUN))
        if taken >= SHORTEST_RUN:
            return RunPace(published + 1, min(2 * taken, _LONGEST_RUN))
        return RunPace(published + self.pause, 2 * SHORTEST_RUN, min(2 * self.pause, _LONGEST_RUN))

    def after_error(self, published: int, tried: int) -> RunPace:
        """It is not known which of the commits has the fault."""
        return RunPace(
            published + max(tried, self.pause), 2 * SHORTEST_RUN, min(2 * self.pause, _LONGEST_RUN)
        )
