"""Tells a connector that was killed or is stuck from one that is idle.

An idle connector writes nothing. Whoever wants to know puts a probe on the control topic, and the owner answers it.
"""

from dataclasses import dataclass
from enum import StrEnum

from ...store import clock
from ...store.errors import Halt, Reason
from ..sinks.kafka.control import Control, Owner, Pulse

ANSWER_SECONDS = 5.0
# Sorting a large table can take long without a sign of progress, so a poll gets more time than an outage.
_SILENT_POLL_FACTOR = 5


class RunState(StrEnum):
    NEVER_STARTED = "never started"
    RUNNING = "running"
    STUCK = "stuck"
    UNRESPONSIVE = "unresponsive"
    HALTED = "halted"
    PAUSED = "paused"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Vitals:
    """`activity` is None unless the owner has answered. `trouble` says why it is stuck or unresponsive."""

    state: RunState
    activity: str | None = None
    trouble: str | None = None
    may_be_alive: bool = False
    comparisons: tuple[dict[str, str | int], ...] = ()


def vitals(control: Control) -> Vitals:
    """Probes the owner, which takes `ANSWER_SECONDS` if it is dead. `control` must have caught up."""
    owner = control.owner
    if owner is None:
        return Vitals(RunState.NEVER_STARTED)
    claimed = RunState.HALTED if owner.reason else RunState(owner.state)
    if owner.state == "stopped":
        return Vitals(claimed)
    if control.pauses.is_whole and owner.pauses_as_of == control.pauses.as_of:
        claimed = RunState.PAUSED
    if not owner.answers_probes:
        return Vitals(claimed, "unknown, since its release answers no probe")
    return _probed(control, owner, claimed)


def _probed(control: Control, owner: Owner, claimed: RunState) -> Vitals:
    try:
        pulse = control.probe(ANSWER_SECONDS)
    except Halt as halt:
        if halt.reason is not Reason.DENIED:
            raise
        return Vitals(claimed, "unknown, since this login may not write a probe", may_be_alive=True)
    if pulse is None and control.owner != owner:  # It has stopped or been replaced meanwhile.
        return vitals(control)
    if pulse is None:
        trouble = (
            f"Process {owner.pid} on {owner.host} did not answer within {ANSWER_SECONDS:g} s. "
            "It was killed, is frozen, or cannot reach Kafka."
        )
        return Vitals(RunState.UNRESPONSIVE, trouble=trouble)
    state = RunState.STUCK if pulse.trouble else claimed
    return Vitals(state, pulse.activity, pulse.trouble, may_be_alive=True, comparisons=pulse.comparisons)


class Watchdog:
    """The connector's side: judges whether it is getting anywhere."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._progress: object = None
        self._moved_at = clock.monotonic()

    def note(self, progress: object) -> None:
        """`progress` is any value that changes whenever work gets done, or a poll finds none to do."""
        if progress != self._progress:
            self._progress, self._moved_at = progress, clock.monotonic()

    def pulse(self, *, busy: bool, outage: str | None, outage_seconds: float) -> Pulse:
        if outage:
            is_stuck = outage_seconds > self._patience
            trouble = f"It has been retrying for {outage_seconds:.0f} s: {outage}."
            return Pulse(activity="retrying", trouble=trouble if is_stuck else None)
        if not busy:
            return Pulse(activity="idle")
        silent = clock.monotonic() - self._moved_at
        is_stuck = silent > _SILENT_POLL_FACTOR * self._patience
        trouble = f"It has work to do, and has read and published nothing for {silent:.0f} s."
        return Pulse(activity="working", trouble=trouble if is_stuck else None)
