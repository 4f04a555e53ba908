"""Gets a resnapshot or a repair done: by the running connector, or by this process if none is running."""

from __future__ import annotations

import logging
from contextlib import closing

from ...store import clock
from ...store.errors import Reason, UsageError
from ..catalog.partitioning import repartitioned
from ..catalog.rules import Rules
from ..pipeline.identity import keyed_otherwise, template_of
from ..runtime.scheduler import serve
from ..runtime.service import Reset, Service
from ..runtime.session import Scope
from ..runtime.vitals import vitals
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.control import Control
from ..sinks.kafka.hanging_transactions import sharded_topics
from ..sinks.kafka.topics import Topics, places_of
from ..state.checkpoint import Checkpoint, Redaction
from ..state.phases import Trigger
from ..telemetry.logs import progress
from ..telemetry.metrics import Metrics

log = logging.getLogger("omnifeed")

_ANSWER_SECONDS = 5.0
_GAP_SECONDS = 120.0
_OPEN_SECONDS = 3.0


def have_done(settings: Settings, topics: Topics, trigger: Trigger, streams: list[str]) -> bool:
    """Sends the request, and waits until it is done.

    False if it stays on the control topic for the connector's next start.
    """
    with closing(Control(topics)) as control:
        id = control.ask(trigger, streams)
        silent_since = moved_at = clock.monotonic()
        checkpoint = require_checkpoint(topics)
        partitions = frozenset(checkpoint.streams[id].partition for id in streams)
        while True:
            control.listen()
            owner, last, checkpoint = control.owner, checkpoint, require_checkpoint(topics)
            if id in checkpoint.requests and not any(map(checkpoint.is_unfinished, partitions)):
                return True
            moved_at = (
                moved_at
                if all(_is_same(last, checkpoint, name) for name in partitions)
                else clock.monotonic()
            )
            reasons = owner.reasons_of(partitions) if owner else set()
            # A resnapshot ends a gap, once the connector next tries the table.
            at_gap = trigger is Trigger.RESNAPSHOT_ASKED and reasons == {Reason.GAP}
            if (
                owner
                and owner.state == "halted"
                and reasons
                and not (at_gap and clock.monotonic() - moved_at < _GAP_SECONDS)
            ):
                raise owner.halt("The request waits on the control topic for the connector")
            # A busy connector renews its claim every so often, so silence means that it has died.
            heard = owner and (id in owner.seen or id in checkpoint.requests)
            if owner and heard and clock.seconds() - owner.ts_ms / 1000 < settings.takeover_after:
                silent_since = clock.monotonic()
            if not owner or owner.state == "stopped" or clock.monotonic() - silent_since > _ANSWER_SECONDS:
                break
            clock.sleep(0.2)
    if not (settings.source.uri and _same_rules(settings, checkpoint)):
        log.warning(
            "No connector is running, and these are not the settings that it ran with. "
            "The request waits on the control topic until it starts."
        )
        return False
    log.info("No connector is running, so this process does the work.")
    stand_in(settings, topics, Scope(once=True, follow=at_gap, partitions=partitions))
    return True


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
    if not _same_rules(settings, checkpoint):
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


def _is_same(one: Checkpoint, other: Checkpoint, partition: str) -> bool:
    return one.offsets.get(partition) == other.offsets.get(partition)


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


def _same_rules(settings: Settings, checkpoint: Checkpoint) -> bool:
    """Whether the settings match the checkpoint's.

    A command run without the settings file must not remove masks or filters, or change a key.
    """
    rules, streams = Rules(settings, checkpoint.rules), [s for s in checkpoint.streams.values() if s.selected]
    blobs = {c.redaction for s in streams for c in s.columns or () if c.type == "blob"} & {
        None,
        Redaction.REFERENCE,
    }
    return (
        rules.all.keys() == checkpoint.rules.keys()
        and (rules.hash_key_id, settings.format) == (checkpoint.hash_key_id, checkpoint.format)
        and template_of(checkpoint, settings.connector) == settings.topic_template
        and not any(repartitioned(checkpoint.streams, rules))
        and {s.name: s.path.written for s in streams if s.path}
        == {n: view.path for n, view in settings.views.items()}
        and all(stream.ops == rules.ops for stream in streams if not stream.path)
        and all(
            rules.where(s.rules) == next((filter.written for filter in s.filters), None)
            for s in streams
            if not s.path and s.columns
        )
        and blobs <= {Redaction.REFERENCE if settings.blobs == "reference" else None}
        and not keyed_otherwise(checkpoint, settings.open_source())
    )
