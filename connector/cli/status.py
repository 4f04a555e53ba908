"""`omnifeed status`."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from datetime import timedelta
from typing import Any

import click

from ...store.errors import OmnifeedError, Unreachable
from ...store.model import Source
from ..catalog.namespaces import left_out_notice, limit_namespaces
from ..ops.caught_up import Target
from ..pipeline.identity import check_identity
from ..runtime.lag import Unmerged, heads_of, measure_lag
from ..runtime.session import open_followed
from ..runtime.vitals import ANSWER_SECONDS, Vitals, vitals
from ..secrets import scrub
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.control import Control, Owner
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Progress, Stream
from ..telemetry.snapshot_progress import seconds_left
from .options import json_option, optional_source, with_settings
from .output import moment, print_json, print_table

log = logging.getLogger("omnifeed")


@click.command("status")
@optional_source
@click.option("--wait", is_flag=True, help="Wait until every commit that the source has now is published.")
@click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="With --wait, give up after this long."
)
@json_option
@with_settings()
def command(settings: Settings, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Show the checkpoint, the head, the lag, the owner, and whether it is idle, stuck, dead or stopped.

    Put `status --wait` before a cleanup job, so that no version is removed before it is published.
    """
    topics = Topics(Clients(settings))
    with closing(Control(topics)) as control:
        if wait:
            _wait(settings, open_followed(settings, lambda: topics), topics, control, timeout)
        control.catch_up()
        found = vitals(control)
        status = _status(settings, topics, control.owner, found)
    if as_json:
        print_json(status)
        return
    owner = status["owner"]
    status["owner"] = owner and f"process {owner['pid']} on {owner['host']}, last heard {owner['time']}"
    status["unfinished"] = ", ".join(status["unfinished"]) or None
    status["halted_tables"] = (
        ", ".join(f"{t} ({halt['reason']})" for t, halt in status["halted_tables"].items()) or None
    )
    snapshots = [(f"snapshot of {each['type']}", _describe(each)) for each in status.pop("snapshots")]
    for key in ("checkpoint", "head"):
        if isinstance(status[key], dict):
            status[key] = ", ".join(f"{table}@{commit}" for table, commit in status[key].items())
    rows = [(key.replace("_", " "), value) for key, value in status.items() if value is not None]
    print_table((), [*rows, *snapshots])


def _describe(snapshot: dict[str, Any]) -> str:
    left, seconds = snapshot["rows_left"], snapshot["seconds_left"]
    parts = [
        f"{snapshot['rows_published']:,} rows published in {snapshot['order']} order",
        *(["beside live commits"] if snapshot["incremental"] else []),
        *([] if left is None else [f"{left:,} left"]),
        *([] if seconds is None else [f"about {timedelta(seconds=seconds)} to go"]),
    ]
    return ", ".join(parts)


def _progress(stream: Stream) -> Progress | None:
    return stream.incremental.progress if stream.incremental and stream.is_in_chunks else stream.progress


def _snapshot(stream: Stream, progress: Progress) -> dict[str, Any]:
    left = None if progress.rows is None else max(progress.rows - progress.published, 0)
    done, taken = progress.published - progress.resumed_at, time.time() - progress.resumed_ms / 1000
    seconds = None if left is None else seconds_left(left, done, taken)
    return {
        "type": stream.name,
        "order": progress.order,
        "incremental": stream.is_in_chunks,
        "rows_published": progress.published,
        "rows_left": left,
        "seconds_left": None if seconds is None else round(seconds),
    }


def _status(settings: Settings, topics: Topics, owner: Owner | None, found: Vitals) -> dict[str, Any]:
    checkpoint = read_checkpoint(topics, settled=False)
    offsets = checkpoint.offsets if checkpoint else {}
    commits = {name: offset.commit.id for name, offset in offsets.items()}
    unsettled = (
        [stream for stream in checkpoint.streams.values() if not stream.is_settled] if checkpoint else []
    )
    pending = [f"{s.name} ({'incremental snapshot' if s.is_in_chunks else s.phase})" for s in unsettled]
    status: dict[str, Any] = {
        "name": settings.connector,
        "state": found.state.value,
        "activity": found.activity,
        "trouble": found.trouble,
        "reason": owner and owner.reason,
        "message": owner and owner.message,
        "halted_tables": owner.tables if owner else {},
        "checkpoint": checkpoint.source.by_partition(commits) if checkpoint and commits else None,
        "head": None,
        "commits_behind": None,
        "unmerged": None,
        "seq": checkpoint and checkpoint.seq,
        "unfinished": [
            *(offset.transaction.id for offset in offsets.values() if offset.transaction),
            *pending,
        ],
        "snapshots": [_snapshot(s, progress) for s in unsettled if (progress := _progress(s))],
        "owner": owner and {"host": owner.host, "pid": owner.pid, "time": moment(owner.ts_ms * 1000)},
        "left_out": None,
        "source_error": None,
    }
    if not settings.source.uri:
        return status
    try:  # Show the rest of the status even if the source cannot be read.
        source = open_followed(settings, lambda: topics)
        heads = {name: head.id for name, head in heads_of(source).items()}
        status["head"] = source.identity.by_partition(heads)
        if checkpoint:
            check_identity(checkpoint, settings, source)
            limit_namespaces(source, settings, checkpoint)
            status["left_out"] = left_out_notice(source)
            unmerged = Unmerged.in_source(source, checkpoint)
            status["commits_behind"] = unmerged.added_to(measure_lag(source, checkpoint)).commits
            status["unmerged"] = unmerged.message
    except OmnifeedError as error:
        status["source_error"] = scrub(str(error))
    return status


def _wait(
    settings: Settings, source: Source, topics: Topics, control: Control, timeout: float | None
) -> None:
    started, target, announced = time.monotonic(), Target(settings, source), list[str]()
    watch = _OwnerWatch(control, settings.takeover_after)
    while True:
        if checkpoint := read_checkpoint(topics, settled=False):
            check_identity(checkpoint, settings, source)
            limit_namespaces(source, settings, checkpoint)
            if target.is_reached_by(checkpoint):
                return
            if (names := sorted(target.not_followed(checkpoint))) and not announced:
                announced = names
                log.info(
                    "Waiting for the connector to start on %s. If its settings have changed, restart it.",
                    ", ".join(names),
                )
        control.catch_up()
        if (owner := control.owner) and owner.reason:
            raise owner.halt("The connector will not catch up")
        if timeout is not None and time.monotonic() - started > timeout:
            late = f"The connector has not caught up within {timeout:g} s."
            raise Unreachable(f"{late} {vitals(control).trouble or 'See `omnifeed status`.'}")
        watch.require_hope()
        time.sleep(0.25)


class _OwnerWatch:
    """Ends a wait for a connector that stays dead or stuck for longer than a standby needs to take over."""

    def __init__(self, control: Control, takeover_after: float) -> None:
        self._control, self._patience = control, takeover_after + ANSWER_SECONDS
        self._probe_at = time.monotonic() + ANSWER_SECONDS
        self._troubled_since: float | None = None

    def require_hope(self) -> None:
        now = time.monotonic()
        if now < self._probe_at:
            return
        found = vitals(self._control)
        if found.trouble is None:
            self._troubled_since, self._probe_at = None, now + self._patience / 2
            return
        self._probe_at = now + ANSWER_SECONDS
        if self._troubled_since is None:
            self._troubled_since = now
        if time.monotonic() - self._troubled_since > self._patience:
            raise Unreachable(
                f"The connector will not catch up, since it is {found.state}. {found.trouble} "
                "Read its log, and start it again if it is gone."
            )
