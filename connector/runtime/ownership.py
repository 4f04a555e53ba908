"""Which instance publishes. The newest to start claims the control topic, and the others stand by."""

from contextlib import suppress

from ...store import clock
from ...store.errors import OmnifeedError
from ..sinks.kafka.control import Control, new_instance
from ..state.checkpoint import Checkpoint
from ..state.halted import Halted
from ..state.pauses import Pauses
from ..telemetry.metrics import Metrics


class Ownership:
    """An instance is starting until its first claim. After that it is the owner, or on `standby`."""

    def __init__(self, control: Control, takeover_after: float, metrics: Metrics) -> None:
        self.control, self._takeover_after, self._metrics = control, takeover_after, metrics
        self._instance = new_instance()
        self.claimed_at: float | None = None
        self.standby = False
        #: The pauses that hold in this instance, which its claims confirm.
        self.obeyed = Pauses()
        # On standby: what the owner has done, and since when.
        self._watched: tuple[object, float] | None = None

    @property
    def is_owner(self) -> bool:
        owner = self.control.owner
        return owner is None or owner.instance == self._instance

    def take_over(self, halt: Halted | None) -> None:
        self.control.restart()
        self.obeyed = Pauses()  # None holds until the last owner is fenced.
        self.claim(halt)
        self.standby = self._metrics.standby = False
        self._watched = None

    def stand_by(self) -> None:
        self.standby = self._metrics.standby = True

    def claim(self, halt: Halted | None) -> None:
        state = "halted" if halt else "running"
        self.control.claim(self._instance, state, halt, pauses_as_of=self.obeyed.as_of)
        self.claimed_at = clock.monotonic()

    @property
    def owes_confirmation(self) -> bool:
        owner = self.control.owner
        return owner is not None and owner.pauses_as_of != self.obeyed.as_of

    def renew(self, halt: Halted | None, *, busy: bool) -> None:
        """Claims again, to acknowledge a request or a pause, or to show that it is alive while it is behind."""
        if self.claimed_at is None:
            return
        owner = self.control.owner
        unseen = owner and any(request.id not in owner.seen for request in self.control.requests)
        is_behind = busy or halt or self.obeyed.places
        due = is_behind and clock.monotonic() - self.claimed_at > self._takeover_after / 4
        if self.is_owner and (unseen or due or self.owes_confirmation):
            self.claim(halt)

    @property
    def is_vacant(self) -> bool:
        """Whether the owner has left. A claim of this instance's own can also land late."""
        owner = self.control.owner
        return self.is_owner or bool(owner and owner.state == "stopped")

    def owner_is_stuck(self, checkpoint: Checkpoint | None, lag: int) -> bool:
        """Whether the owner has had work to do for `takeover_after`, without progress or a renewed claim."""
        now, seen = clock.monotonic(), (checkpoint, self.control.owner)
        behind = checkpoint is None or checkpoint.unfinished or lag or self.control.requests
        if not behind or self._watched is None or self._watched[0] != seen:
            self._watched = (seen, now) if behind else None
            return False
        return now - self._watched[1] >= self._takeover_after

    def release(self, halt: Halted | None) -> None:
        """Lets a standby take over at once."""
        with suppress(OmnifeedError):
            if self.claimed_at is not None:
                self.control.listen()
                if self.is_owner:
                    self.control.claim(self._instance, "stopped", halt, timeout=3)
