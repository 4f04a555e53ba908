"""Decides what a subscriber's state file holds, as batches are handed out and acknowledged."""

import threading
from collections.abc import Callable
from functools import partial

from ..sinks.position import Heading, HeldStreams, Name, Position
from ..sinks.state_file import StateFile
from ..sinks.subscriber import Delivery
from ..state.advance import advance
from ..state.checkpoint import Checkpoint, ResyncReason
from ..state.phases import Trigger
from ..state.state import State
from ..state.updates.streams import Triggered


class Acks:
    """A restart repeats the batches after the stored position, which overwrites whatever the consumer kept of them.

    That fails for two kinds of batch, so before one is handed out, the file notes that a restart must truncate its type:

    - The rows of a type that the position does not know, since it may be gone or renamed by then.
    - A truncation. Under other settings it would not come again, and nor would the rows that the consumer dropped.
      The same goes for the corrections that take its place.

    Nor does a net diff across a gap repeat those batches. It is taken only from a position that is known to be exact.
    """

    def __init__(self, file: StateFile, start: Position, *, truncates: bool) -> None:
        self._file, self._truncates, self._mutex = file, truncates, threading.RLock()
        self._handed = self._acked = 0  # The numbers of the last batches that were.
        self._last_rows: dict[
            Name, tuple[int, Heading]
        ] = {}  # Each type's last batch with rows, until its ack.
        self._last_truncation: dict[Name, tuple[int, Heading]] = {}
        self._position, self._held = start, HeldStreams()
        self._noted: set[Name] = set()  # The types that the file says to truncate.
        self._may_hold_more = not file.is_exact  # Than this process has handed out.
        if file.position is None:  # `start: now` must not mean a later moment after a restart.
            self._store(start)

    def hand_out(self, delivery: Delivery) -> Callable[[], None]:
        """Returns the batch's `ack`."""
        with self._mutex:
            if not self._handed:
                self._file.withdraw_note()
            self._handed += 1
            heading = delivery.heading
            if delivery.rows and self._truncates:
                self._last_rows[heading.name] = self._handed, heading
            if delivery.truncate or delivery.corrects:
                self._last_truncation[heading.name] = self._handed, heading
                # From its own position, a restart repeats just this snapshot, and not an older one before it.
                self._store(delivery.position if self._acked == self._handed - 1 else self._position)
            elif delivery.rows and self._truncates and not self._is_known(heading.name):
                self._store(self._position)
            return partial(self._ack, self._handed, delivery.position)

    def idle(self, position: Position) -> None:
        """Commits without changes move the position too, or a cleanup of the versions before them would be a gap."""
        with self._mutex:
            if self._acked == self._handed and position is not self._position:
                self._store(position)

    def caught_up(self) -> None:
        """Every table has reached its head, so whatever an earlier process handed out has been repeated."""
        self._may_hold_more = False

    def close(self) -> None:
        with self._mutex:
            if self._acked == self._handed and not self._may_hold_more:
                self._file.note_exact()
            self._file.close()

    def _ack(self, number: int, position: Position) -> None:
        with self._mutex:
            if number > self._acked:
                self._store(position, number)

    def _is_known(self, name: Name) -> bool:
        self._held.move_to(self._position.checkpoint)
        return name in self._held.ids or name in self._noted

    def _store(self, position: Position, acked: int = 0) -> None:
        acked = max(acked, self._acked)
        self._held.move_to(position.checkpoint)
        checkpoint, held = position.checkpoint, self._held.ids
        last_rows = {name: last for name, last in self._last_rows.items() if last[0] > acked}
        last_truncation = {name: last for name, last in self._last_truncation.items() if last[0] > acked}
        truncations = {heading.name: heading for heading in position.truncations}
        for name, (_, heading) in (*last_rows.items(), *last_truncation.items()):
            if name not in held:
                truncations.setdefault(name, heading)
        for name in last_truncation:
            if name in held:
                checkpoint = _starting_again(checkpoint, held[name])
        self._file.store(Position(checkpoint, tuple(truncations.values())))
        self._position, self._acked, self._noted = position, acked, set(truncations)
        self._last_rows, self._last_truncation = last_rows, last_truncation


def _starting_again(checkpoint: Checkpoint, id: str) -> Checkpoint:
    """A pipeline that resumes from the result truncates this stream, and then reads all its rows."""
    reason = checkpoint.streams[id].reason or ResyncReason.SELECTION
    return advance(State(checkpoint), Triggered(id, Trigger.KEYS_OUTDATED, reason)).checkpoint
