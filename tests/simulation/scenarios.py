"""What goes wrong. A scenario knows nothing of the feature, and takes all its chances from the run's seed."""

from omnifeed.connector.sinks.kafka.checkpoints import read_checkpoint
from omnifeed.store.address import Address, address_of
from omnifeed.store.model import WHOLE
from tests.simulation.driver import Scenario, Simulation
from tests.simulation.kafka import Fault, Kind, Write

_ENDS = (Kind.COMMIT, Kind.ABORT)


class CrashAt(Scenario):
    """Crashes at the writes of these numbers. Markers are not counted, since no connector writes them."""

    def __init__(self, *numbers: int) -> None:
        self._numbers, self.writes, self.crashes = numbers, 0, 0

    def befall(self, write, run):
        if write.kind is Kind.MARKER:
            return None
        self.writes += 1
        if self.writes - 1 not in self._numbers:
            return None
        self.crashes += 1
        return Fault.CRASH


class Trouble(Scenario):
    """Strikes at random, at most `most` times, so that the connector can catch up in the end."""

    most = 8
    is_short = False  # Whether it takes the feature's short history.

    def __init__(self) -> None:
        self.struck = 0

    def strikes(self, run: Simulation, chance: float) -> bool:
        if not self.struck:  # A run without any trouble would be wasted.
            chance *= 3
        is_now = self.struck < self.most and run.rng.random() < chance
        self.struck += is_now
        return is_now


class CrashEverywhere(Trouble):
    """Each instance gets one write further than the last, so one run crashes at every write of every transaction.

    The count starts again after each commit that publishes something, so each recovery's writes are crashed at too.
    A checkpoint alone is no progress: an instance that resumes a snapshot commits one every time.
    """

    is_short = True

    def __init__(self) -> None:
        super().__init__()
        self._allowed = self._made = 0
        self._has_published = False

    def befall(self, write, run):
        if write.kind is Kind.MARKER:
            return None
        if self._made == self._allowed:
            self._allowed, self._made = self._allowed + 1, 0
            self._has_published = False
            self.struck += 1
            return Fault.CRASH
        self._made += 1
        if write.kind is Kind.APPEND and not write.subject.endswith((".checkpoint", ".control")):
            self._has_published = True
        if write.kind is Kind.COMMIT and self._has_published:
            self._allowed = self._made = 0
        return None


class Crashes(Trouble):
    """Instances that have run for a while crash, and their successors often do during recovery."""

    def __init__(self) -> None:
        super().__init__()
        self._is_recovering = False

    def befall(self, write, run):
        if write.kind is not Kind.MARKER and self.strikes(run, 0.2 if self._is_recovering else 0.03):
            self._is_recovering = True
            return Fault.CRASH
        if write.kind is Kind.COMMIT:
            self._is_recovering = False
        return None


class Rivals(Trouble):
    """An instance is paused at a write while another starts, takes over or stops. Then it goes on unawares."""

    def __init__(self) -> None:
        super().__init__()
        self._writes_left: int | None = None  # Until the rival crashes, if it is to.

    def befall(self, write, run):
        if write.kind is Kind.MARKER:
            return None
        if sum(instance.is_busy for instance in run.instances) > 1:
            return self._befall_rival()
        if self.strikes(run, 0.15 if write.kind is Kind.COMMIT else 0.03):
            self._run_rival(run)
        return None

    def _befall_rival(self) -> Fault | None:
        if self._writes_left is None:
            return None
        self._writes_left -= 1
        return Fault.CRASH if self._writes_left < 0 else None

    def _run_rival(self, run: Simulation) -> None:
        self._writes_left = run.rng.choice([None, *range(1, 30, 3)])
        rival = next((each for each in run.instances if not each.is_busy), None)
        if rival and run.rng.random() < 0.5:
            run.stop(rival)
            rival = None
        rival = rival or run.start()
        for _ in range(run.rng.randint(1, 3)):
            run.let_run(rival)
            run.clock.advance(run.rng.choice([0.1, 11]))  # The longer pause lets a standby take over.


class LostReplies(Trouble):
    """A request or its reply is lost. Now and then the writer notices only after its transaction has expired."""

    def befall(self, write, run):
        if write.kind is Kind.MARKER or not self.strikes(run, 0.25 if write.kind in _ENDS else 0.02):
            return None
        run.clock.advance(run.rng.choice([0, 0, 0, 120]))
        return run.rng.choice([Fault.LOSE_REPLY, Fault.LOSE_REPLY, Fault.LOSE])


class LateCommits(Trouble):
    """A request times out, and arrives when a later transaction has sent some of its records."""

    def befall(self, write, run):
        if write.kind is Kind.APPEND and run.rng.random() < 0.3:
            run.model.deliver_late()
        if write.kind is Kind.MARKER or not self.strikes(run, 0.3 if write.kind in _ENDS else 0.01):
            return None
        return Fault.DELAY


class LostMarkers(Trouble):
    """Kafka ends a transaction on some of its partitions only. Crashes see to it that some are aborted."""

    def __init__(self) -> None:
        super().__init__()
        self._is_unlucky = False

    def befall(self, write, run):
        if write.kind is Kind.MARKER:
            return Fault.LOSE if self._is_unlucky and run.rng.random() < 0.5 else None
        if write.kind is Kind.COMMIT and self.strikes(run, 0.3):
            self._is_unlucky = True
            return run.rng.choice([Fault.CRASH, None])
        # The markers of a crashed instance's transaction follow its successor's `INIT`.
        if write.kind is Kind.APPEND and not write.subject.endswith(".control"):
            self._is_unlucky = False
        return None


class BusySource(Crashes):
    """The next act's commits and cleanups come while the connector is in the middle of the last one's."""

    def befall(self, write, run):
        if write.kind is Kind.COMMIT and run.act > 0 and run.rng.random() < 0.4:
            run.hasten_next_act()
        return super().befall(write, run)


class Pausing(Trouble):
    """An operator pauses the connector, a source or a table for a while, and instances crash meanwhile.

    From when the owner confirms the pause until the resume, nothing may be written to the topics that it covers.
    """

    most = 4

    def __init__(self) -> None:
        super().__init__()
        self._crashes = Crashes()
        self._crashes.most = 3
        self._place: str | None = None
        self._silent: set[str] | None = None  # The topics, once the pause is confirmed.
        self._writes_left = 0

    def befall(self, write, run):
        if write.kind is Kind.MARKER:
            return None
        if self._place is None:
            if write.kind is Kind.COMMIT and self.strikes(run, 0.3):
                self._pause(run)
        elif self._silent is None:
            self._look_for_confirmation(run)
        else:
            assert write.kind is not Kind.APPEND or write.subject not in self._silent, (
                "a paused topic was written"
            )
            self._writes_left -= 1
            if not self._writes_left:
                self._resume(run)
        return self._crashes.befall(write, run)

    def _pause(self, run: Simulation) -> None:
        with run.operating() as (topics, control):
            checkpoint = read_checkpoint(topics, settled=False)
            names = list(checkpoint.trunk_offsets) if checkpoint else []
            sources = [Address(address_of(name).source).name for name in names]
            self._place = run.rng.choice(sorted({WHOLE, *names, *sources}))
            control.set_paused(self._place, is_paused=True)
        for instance in run.instances:
            instance.watch()

    def _look_for_confirmation(self, run: Simulation) -> None:
        with run.operating() as (topics, control):
            control.catch_up()
            if control.owner.pauses_as_of != control.pauses.as_of:
                return
            checkpoint = read_checkpoint(topics, settled=False)
        streams = [stream for stream in checkpoint.streams.values() if stream.topic] if checkpoint else []
        going = {stream.topic.name for stream in streams if not control.pauses.covers(stream.partition)}
        self._silent = {stream.topic.name for stream in streams} - going
        self._writes_left = run.rng.randint(2, 20)

    def _resume(self, run: Simulation) -> None:
        with run.operating() as (_, control):
            control.set_paused(self._place, is_paused=False)
        self._place = self._silent = None


class Everything(Trouble):
    def __init__(self) -> None:
        self._parts = [Rivals(), LateCommits(), LostMarkers(), LostReplies(), Crashes()]
        for part in self._parts:
            part.most = 3

    @property
    def struck(self) -> int:
        return sum(part.struck for part in self._parts)

    def befall(self, write: Write, run: Simulation) -> Fault | None:
        return next(filter(None, (part.befall(write, run) for part in self._parts)), None)


SCENARIOS = {
    "crash_everywhere": CrashEverywhere,
    "crashes": Crashes,
    "rivals": Rivals,
    "lost_replies": LostReplies,
    "late_commits": LateCommits,
    "lost_markers": LostMarkers,
    "busy_source": BusySource,
    "pausing": Pausing,
    "everything": Everything,
}
