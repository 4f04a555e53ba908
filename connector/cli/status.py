"""`omnifeed status`."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from typing import Any

import click

from ...store.address import Address
from ...store.errors import OmnifeedError, Unreachable
from ...store.model import Source
from ...store.remedies import Advice, Command
from ..catalog.namespaces import left_out_notice, limit_namespaces
from ..ops.branch_status import branches_with_lag, followed_branches
from ..ops.caught_up import HeadsToReach
from ..ops.source_status import paused_rows, require_nothing_waits, source_rows
from ..pipeline.identity import check_identity
from ..runtime.lag import Unmerged, heads_of, measure_lag
from ..runtime.session import open_followed
from ..runtime.vitals import ANSWER_SECONDS, Vitals, vitals
from ..secrets import scrub
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.control import Control
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint, Progress, Stream
from ..state.pauses import EVERYTHING
from ..telemetry.snapshot_progress import seconds_left
from .options import json_option, optional_source, with_settings
from .output import moment, print_json, print_table, print_text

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
        status = _status(settings, topics, control, found)
    if as_json:
        print_json(status)
    else:
        _print_for_people(status)


def _print_for_people(status: dict[str, Any]) -> None:
    sources = status["sources"]
    if not sources:
        _print_connector(status | {"sources": None})
        return
    counts = Counter(source["state"] for source in sources)
    summary = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    # A line for each source takes the place of the lists that grow with them.
    lists = {"checkpoint": None, "head": None, "halted_tables": {}, "unfinished": []}
    _print_connector(status | lists | {"sources": summary})
    print_text()
    print_table(("SOURCE", "STATE", "COMMITS BEHIND", "BEHIND BY", "REASON"), map(_source_row, sources))


def _print_connector(status: dict[str, Any]) -> None:
    owner = status["owner"]
    status["owner"] = owner and f"process {owner['pid']} on {owner['host']}, last heard {owner['time']}"
    status["unfinished"] = ", ".join(status["unfinished"]) or None
    status["halted_tables"] = (
        ", ".join(f"{t} ({halt['reason']})" for t, halt in status["halted_tables"].items()) or None
    )
    snapshots = [(f"snapshot of {each['type']}", _describe(each)) for each in status.pop("snapshots")]
    comparisons = [
        (f"comparison of {each['type']}", f"{each['stage']}, {each['done']:,} of about {each['expected']:,}")
        for each in status.pop("comparisons")
    ]
    branches = [_branch_row(each) for each in status.pop("branches")]
    status["checkpoint"], status["head"] = _commits(status["checkpoint"]), _commits(status["head"])
    status["paused"] = ", ".join(map(_pause, status["paused"])) or None
    rows = [(key.replace("_", " "), value) for key, value in status.items() if value is not None]
    print_table((), [*rows, *snapshots, *comparisons, *branches])


def _pause(pause: dict[str, Any]) -> str:
    name = "the connector" if pause["name"] == EVERYTHING else pause["name"]
    return name if pause["commits_behind"] is None else f"{name} ({pause['commits_behind']:,} behind)"


def _source_row(source: dict[str, Any]) -> tuple[object, ...]:
    age = timedelta(seconds=source["seconds_behind"]) if source["seconds_behind"] else None
    reason = source["reason"] and f"{source['reason']}: {source['message']}"
    return source["source"], source["state"], source["commits_behind"], age, reason


def _branch_row(branch: dict[str, Any]) -> tuple[str, str]:
    behind = branch["commits_behind"]
    parts = [
        f"at {branch['checkpoint']}" if branch["checkpoint"] else "not started",
        *([] if behind is None else [f"{behind:,} behind"]),
        *([] if branch["complete"] else ["some commits were missed"]),
    ]
    return f"branch {Address(branch['source'], branch['table'], branch['branch'])}", ", ".join(parts)


def _commits(commits: dict[str, str] | str | None) -> str | None:
    if isinstance(commits, dict):
        return ", ".join(f"{table}@{commit}" for table, commit in commits.items())
    return commits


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


def _status(settings: Settings, topics: Topics, control: Control, found: Vitals) -> dict[str, Any]:
    checkpoint, owner = read_checkpoint(topics, settled=False), control.owner
    status: dict[str, Any] = {
        "name": settings.connector,
        "state": found.state.value,
        "activity": found.activity,
        "trouble": found.trouble,
        "reason": owner and owner.reason,
        "message": owner and owner.message,
        "halted_tables": owner.tables if owner else {},
        "paused": paused_rows(control.pauses),
        "sources": source_rows(checkpoint, owner, control.pauses),
        "checkpoint": None,
        "head": None,
        "commits_behind": None,
        "unmerged": None,
        "seq": None,
        "unfinished": [],
        "snapshots": [],
        "branches": [],
        "comparisons": list(found.comparisons),
        "owner": owner and {"host": owner.host, "pid": owner.pid, "time": moment(owner.ts_ms * 1000)},
        "left_out": None,
        "source_error": None,
    }
    if checkpoint:
        status |= _about_checkpoint(checkpoint)
    if settings.source.uri:
        try:  # Show the rest of the status even if the source cannot be read.
            status.update(_about_source(settings, topics, checkpoint, control))
        except OmnifeedError as error:
            status["source_error"] = scrub(str(error))
    return status


def _about_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    commits = {name: offset.commit.id for name, offset in checkpoint.trunk_offsets.items()}
    transactions = [offset.transaction.id for offset in checkpoint.offsets.values() if offset.transaction]
    pending = [stream for stream in checkpoint.streams.values() if not stream.is_settled]
    return {
        "checkpoint": checkpoint.source.by_partition(commits) if commits else None,
        "seq": checkpoint.seq,
        "branches": followed_branches(checkpoint),
        "unfinished": transactions + [_pending_work(stream) for stream in pending],
        "snapshots": [_snapshot(stream, progress) for stream in pending if (progress := _progress(stream))],
    }


def _pending_work(stream: Stream) -> str:
    work = "incremental snapshot" if stream.is_in_chunks else stream.phase
    return f"{stream.name} ({work})"


def _about_source(
    settings: Settings, topics: Topics, checkpoint: Checkpoint | None, control: Control
) -> Iterator[tuple[str, object]]:
    """Yields each field as it is found, so that a failure leaves the earlier ones."""
    source = open_followed(settings, lambda: topics)
    heads = {name: head.id for name, head in heads_of(source).items()}
    yield "head", source.identity.by_partition(heads)
    if checkpoint is None:
        yield "sources", source_rows(None, control.owner, control.pauses, source.partitions())
        return
    check_identity(checkpoint, settings, source)
    limit_namespaces(source, settings, checkpoint)
    yield "left_out", left_out_notice(source)
    unmerged = Unmerged.in_source(source, checkpoint)
    lag = unmerged.added_to(measure_lag(source, checkpoint))
    yield "commits_behind", lag.commits
    yield "paused", paused_rows(control.pauses, lag.partitions)
    yield "sources", source_rows(checkpoint, control.owner, control.pauses, source.partitions(), lag.sources)
    yield "unmerged", unmerged.message
    yield "branches", branches_with_lag(settings, source, checkpoint)


def _wait(
    settings: Settings, source: Source, topics: Topics, control: Control, timeout: float | None
) -> None:
    started, target, announced = time.monotonic(), HeadsToReach(settings, source), list[str]()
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
        require_nothing_waits(settings, source, checkpoint, control.pauses)
        if (owner := control.owner) and owner.reason:
            raise owner.halt("The connector will not catch up")
        if timeout is not None and time.monotonic() - started > timeout:
            raise _too_late(control, timeout)
        watch.require_hope()
        time.sleep(0.25)


def _too_late(control: Control, timeout: float) -> Unreachable:
    trouble = vitals(control).trouble
    advice = Advice(trouble) if trouble else Advice("See ", Command("status"), ".")
    return Unreachable(f"The connector has not caught up within {timeout:g} s.", advice)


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
