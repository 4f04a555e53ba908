"""How often to look for live commits between two chunks."""

from ...store import clock

# In object storage each look is a request, and chunks that are not ready yet come in quick succession.
_REMOTE_SECONDS = 0.2


class ListingPace:
    def __init__(self, *, remote: bool) -> None:
        self._interval = _REMOTE_SECONDS if remote else 0.0
        self._due_at: dict[str, float] = {}

    def is_due(self, partition: str) -> bool:
        """If so, the next look is put off."""
        now = clock.monotonic()
        if now < self._due_at.get(partition, now):
            return False
        self._due_at[partition] = now + self._interval
        return True
