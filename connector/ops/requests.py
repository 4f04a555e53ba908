"""Gets a resnapshot or a repair done: by the running connector, or by this process if none is running."""

from __future__ import annotations

import logging
from contextlib import closing

from ...store import clock
from ...store.errors import Reason, UsageError
from ..pipeline.identity import has_same_settings
from ..runtime.scheduler import serve
from ..runtime.service import Reset, Service
from ..runtime.session import Scope
from ..runtime.vitals import vitals
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.control import Control, Owner
from ..sinks.kafka.hanging_transactions import sharded_topics
from ..sinks.kafka.topics import Topics, places_of
from ..state.checkpoint import Phase
from ..state.pauses import Pauses
from ..state.phases import Trigger
from ..telemetry.logs import progress
from ..telemetry.metrics import Metrics
from .source_status import paused_subject, resuming

log = logging.getLogger("omnifeed")

_ANSWER_SECONDS = 5.0
_GAP_SECONDS = 120.0
_OPEN_SECONDS = 3.0


def have_done(
    settings: Settings, topics: Topics, trigger: Trigger, streams: list[str], where: str | None = None
) -> bool:
    """Sends the request, and waits until it is done.

    False if it stays on the control topic for the connector's next start, or some of it until a pause ends.
    """
    with closing(Control(topics)) as control:
        control.catch_up()
        known = require_checkpoint(topics).streams
        paused = {id for id in streams if control.pauses.covers(known[id].partition)}
        if paused:  # A request of their own, so that the others need not wait for them.
            control.ask(trigger, [id for id in streams if id in paused], where)
            _warn_of_pause(control.pauses, known[min(paused)].partition)
        going = [id for id in streams if id not in paused]
        if not going:
            return False
        return _see_through(settings, topics, _Request(topics, control, trigger, going, where)) and not paused


def _warn_of_pause(pauses: Pauses, partition: str) -> None:
    subject, advice = paused_subject(pauses, partition), resuming(pauses, partition)
    log.warning(
        "%s", UsageError(f"The request waits on the control topic, since {subject} is paused.", advice)
    )


def _see_through(settings: Settings, topics: Topics, request: _Request) -> bool:
    if request.wait(settings.takeover_after):
        return True
    if partition := request.paused_partition:
        _warn_of_pause(request.pauses, partition)
        return False
    if not (settings.source.uri and has_same_settings(request.checkpoint, settings)):
        log.warning(
            "No connector is running, and these are not the settings that it ran with. "
            "The request waits on the control topic until it starts."
        )
        return False
    log.info("No connector is running, so this process does the work.")
    stand_in(settings, topics, Scope(once=True, follow=request.is_at_gap, partitions=request.partitions))
    return True


class _Request:
    """A request on the control topic, and what has become of it."""

    def __init__(
        self, topics: Topics, control: Control, trigger: Trigger, streams: list[str], where: str | None
    ) -> None:
        self._topics, self._control, self._trigger = topics, control, trigger
        self._id = control.ask(trigger, streams, where)
        self._streams = streams
        self._heard_at = self._moved_at = clock.monotonic()
        self.checkpoint = require_checkpoint(topics)
        self.partitions = frozenset(self.checkpoint.streams[id].partition for id in streams)

    def wait(self, takeover_after: float) -> bool:
        """True once it is done, and False if it has been paused or no connector is there to do it."""
        while True:
            self._look()
            if self._is_done():
                return True
            owner = self._control.owner
            if owner is None or owner.state == "stopped" or self.paused_partition:
                return False
            self._require_hope(owner)
            if self._is_silent(owner, takeover_after):
                return False
            clock.sleep(0.2)

    @property
    def pauses(self) -> Pauses:
        return self._control.pauses

    @property
    def paused_partition(self) -> str | None:
        return min(filter(self.pauses.covers, self.partitions), default=None)

    @property
    def is_at_gap(self) -> bool:
        """A resnapshot ends a gap, once the connector next tries the table."""
        owner = self._control.owner
        if owner is None or self._trigger is not Trigger.RESNAPSHOT_ASKED:
            return False
        return owner.reasons_of(self.partitions) == {Reason.GAP}

    def _look(self) -> None:
        self._control.listen()
        last, self.checkpoint = self.checkpoint, require_checkpoint(self._topics)
        if any(last.offsets.get(name) != self.checkpoint.offsets.get(name) for name in self.partitions):
            self._moved_at = clock.monotonic()

    def _is_done(self) -> bool:
        """It does not wait for the incremental snapshots of other streams, which can take far longer."""
        checkpoint = self.checkpoint
        own = [checkpoint.streams[id] for id in self._streams if id in checkpoint.streams]
        is_settled = all(stream.is_settled for stream in own)
        return (
            self._id in checkpoint.requests and is_settled and not any(map(self._is_held_up, self.partitions))
        )

    def _is_held_up(self, partition: str) -> bool:
        offset, streams = (
            self.checkpoint.offsets.get(partition),
            self.checkpoint.streams_in(partition).values(),
        )
        return bool(offset and offset.unfinished) or any(stream.phase is not Phase.LIVE for stream in streams)

    def _require_hope(self, owner: Owner) -> None:
        if owner.state != "halted" or not owner.reasons_of(self.partitions):
            return
        if self.is_at_gap and clock.monotonic() - self._moved_at < _GAP_SECONDS:
            return
        raise owner.halt("The request waits on the control topic for the connector")

    def _is_silent(self, owner: Owner, takeover_after: float) -> bool:
        """A busy connector renews its claim every so often, so silence means that it has died."""
        has_heard = self._id in owner.seen or self._id in self.checkpoint.requests
        if has_heard and clock.seconds() - owner.ts_ms / 1000 < takeover_after:
            self._heard_at = clock.monotonic()
        return clock.monotonic() - self._heard_at > _ANSWER_SECONDS


def end_abandoned_transactions(settings: Settings, topics: Topics) -> None:
    """Stands in for a connector that is gone, if it has left a transaction open that Kafka may never end.

    A running connector ends such a transaction by itself.
    """
    places = places_of(topics.describe(topics.names())().values())
    unsettled = topics.unsettled(places, _OPEN_SECONDS)
    if not unsettled:
        return
    with closing(Control(topics)) as control:
        control.catch_up()
        if _may_be_running(control, settings.takeover_after):
            return
    checkpoint = require_checkpoint(topics)
    if not has_same_settings(checkpoint, settings):
        if not topics.unsettled(unsettled, topics.patience):  # It has expired.
            return
        raise UsageError(
            f"A transaction is open on {unsettled[0][0]}, and no connector is running to end it. "
            "Start the connector, or pass its settings file with -c."
        )
    log.info("No connector is running, so this process ends the transaction that it left open.")
    partitions = frozenset(checkpoint.streams[id].partition for id in sharded_topics(checkpoint))
    stand_in(settings, topics, Scope(once=True, follow=False, partitions=partitions))


def _may_be_running(control: Control, takeover_after: float) -> bool:
    owner = control.owner
    if owner and owner.state != "stopped" and not owner.answers_probes:  # While busy, it renews its claim.
        return clock.seconds() - owner.ts_ms / 1000 < takeover_after
    return vitals(control).may_be_alive


def stand_in(settings: Settings, topics: Topics, scope: Scope, reset: Reset | None = None) -> None:
    """Runs as the connector until the checkpoint has nothing pending."""
    with closing(Control(topics)) as control:
        control.catch_up()
        settings = control.owner.lend_settings(settings) if control.owner else settings
    metrics = Metrics(settings.connector)
    with progress(metrics.work):
        serve(
            Service(settings, metrics, scope, reset=reset),
            settings.poll_seconds,
            once=True,
        )
