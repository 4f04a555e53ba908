"""Fair turns: decides which partition goes next, so that none waits for another's long work.

A partition keeps the turn for a twentieth of a second, or until it has to wait for its scan. The source is polled again
meanwhile, and a partition with new commits goes first, though such partitions get at most half of the time together.

One rule limits all that. There is one Kafka producer, so a commit that has published an event keeps the turn until it
ends, unless it is too large or too slow for one Kafka transaction.
"""

from collections.abc import Collection

from ...feed.diff.size import Size
from ...store import clock, threads
from ..publishing.sequencer import Sequencer
from ..scan.cursors import BackgroundCursors
from ..state.checkpoint import OpenTransaction
from ..state.updates.turns import TurnGiven

_TURN_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 0.25
_POLLING_SHARE = 0.2  # The largest share of the time that goes to polling while there is work.


class FairTurns:
    """The turn is with the first partition in the state's `turns`."""

    def __init__(self, sequencer: Sequencer, cursors: BackgroundCursors) -> None:
        self._sequencer, self._settings, self._cursors = sequencer, sequencer.settings, cursors
        self._poll_at = self._turn_ends = 0.0
        self._holder: str | None = None  # The partition that was last given the turn.
        self._overtaking, self._overtaking_since = set[str](), 0.0
        # By partition, its transaction and its first event's time.
        self._began: dict[str, tuple[str, float]] = {}

    def polled(self, seconds: float) -> None:
        self._poll_at = clock.monotonic() + max(self._settings.poll_seconds, seconds / _POLLING_SHARE)

    def let_overtake(self, partitions: Collection[str]) -> None:
        """A poll between two turns has found new commits in these."""
        self._overtaking, self._overtaking_since = set(partitions), clock.monotonic()

    @property
    def is_poll_due(self) -> bool:
        return (
            bool(self._sequencer.state.turns) and not self._overtaking and clock.monotonic() >= self._poll_at
        )

    def is_kept(self) -> bool:
        """Whether the partition that has the turn is inside a commit that should not be split."""
        self._cursors.ready.clear()
        state = self._sequencer.state
        if self._holder not in state.turns:
            self._holder = None
        turn = next(iter(state.turns.values()), None)
        if turn is None or turn.due is None:
            return False
        open = state.checkpoint.transaction(turn.partition)
        if open is None or open.commit is None:
            return False
        return self._is_commit_kept(turn.partition, open, is_split=turn.resumed)

    def pass_on(self) -> bool:
        """Gives the turn to the first partition that can go on. False if none has work."""
        sequencer = self._sequencer
        if not sequencer.state.turns:
            self._overtaking = set()
            return False
        if self._holder not in sequencer.state.turns:  # It has just been paused.
            self._holder = None
        chosen = self._choose()
        sequencer.switch_to(chosen)
        if self._cursors.scan_of(chosen) and sequencer.undelivered_commits:
            sequencer.flush()  # Otherwise small commits would wait until the long scan has filled the transaction.
        return True

    def wait_for_scan(self) -> bool:
        """Waits a little if the partition that has the turn must, and says whether it did."""
        if not self._cursors.is_waiting(next(iter(self._sequencer.state.turns))):
            return False
        # Nothing can happen before a batch is ready or the next poll is due, except a request to stop.
        until_poll = max(self._poll_at - clock.monotonic(), _TURN_SECONDS)
        threads.current().wait_until_set(self._cursors.ready, min(until_poll, _LONGEST_WAIT_SECONDS))
        return True

    def _choose(self) -> str:
        """One whose time is up, or that was overtaken, goes last."""
        names, holder, now = list(self._sequencer.state.turns), self._holder, clock.monotonic()
        was_overtaking = bool(self._overtaking)
        is_over = now >= self._turn_ends or names[0] != holder
        if holder and is_over:
            names.remove(holder)
            names.append(holder)
            self._overtaking.discard(holder)
        chosen = next((name for name in names if not self._cursors.is_waiting(name)), names[0])
        if is_over or chosen != holder:
            self._sequencer.apply(TurnGiven(chosen, holder))
            self._holder, self._turn_ends = chosen, now + _TURN_SECONDS
        if was_overtaking:
            self._end_overtaking_unless(chosen, now)
        return chosen

    def _end_overtaking_unless(self, chosen: str, now: float) -> None:
        if chosen not in self._overtaking or self._cursors.is_waiting(chosen):
            # Those that were overtaken get as much time, or a few busy ones could keep the turn for ever.
            self._overtaking = set()
            self._poll_at = max(self._poll_at, 2 * now - self._overtaking_since)

    def _is_commit_kept(self, partition: str, open: OpenTransaction, *, is_split: bool) -> bool:
        scan = self._cursors.scan_of(partition)
        if scan and scan.stream in open.done:
            scan = None
        if is_split or not open.counts:
            # It has nothing to lose by waiting, so it goes on only between two scans.
            return scan is None and not self._cursors.is_waiting(partition)
        self._note_beginning(partition, open.id)
        if scan is None:
            return True
        events = max(sum(open.counts.values()), self._least_events(scan.stream, scan.size))
        seconds = clock.monotonic() - self._began[partition][1]
        kafka = self._settings.kafka
        return events <= kafka.max_transaction_events and seconds <= kafka.transaction_seconds / 4

    def _note_beginning(self, partition: str, transaction: str) -> None:
        """Partitions come and go, so only those that have a turn are remembered."""
        if self._began.get(partition, ("", 0))[0] != transaction:
            turns = self._sequencer.state.turns
            self._began = {name: began for name, began in self._began.items() if name in turns}
            self._began[partition] = transaction, clock.monotonic()

    def _least_events(self, id: str, size: Size) -> int:
        """The change in a table's row count shows that its commit is too large, but only if each row gives an event."""
        settings, stream = self._settings, self._sequencer.streams[id]
        leaves_rows_out = settings.on_duplicate_key == "keep_one" or settings.on_bad_row != "stop"
        return 0 if leaves_rows_out or stream.partial or stream.changes_key else size.changes
