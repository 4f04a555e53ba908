"""When to try again after a failure, be it of a whole poll or of one partition."""

from ...store import clock

_FIRST_SECONDS = 0.25
_LONGEST_SECONDS = 10.0


def next_delay(delay: float) -> float:
    """Each failure in a row doubles the wait, up to a cap."""
    return min(2 * delay, _LONGEST_SECONDS)


class Backoff:
    def __init__(self) -> None:
        self._not_before, self._delay = 0.0, _FIRST_SECONDS
        #: When the source or the sink became unreachable, or the last progress was made since. None while both answer.
        self.outage_since: float | None = None

    @property
    def is_due(self) -> bool:
        return clock.monotonic() >= self._not_before

    @property
    def seconds_left(self) -> float:
        return max(self._not_before - clock.monotonic(), 0)

    @property
    def outage_seconds(self) -> float:
        return 0 if self.outage_since is None else clock.monotonic() - self.outage_since

    def wait(self, seconds: float) -> None:
        self._not_before = clock.monotonic() + seconds

    def failed(self) -> None:
        self.wait(self._delay)
        self._delay = next_delay(self._delay)

    def succeeded(self) -> None:
        self._delay, self.outage_since = _FIRST_SECONDS, None
