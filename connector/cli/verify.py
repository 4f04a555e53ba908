"""`omnifeed verify`."""

import shlex
from collections import Counter
from contextlib import closing
from dataclasses import asdict

import click
import orjson

from ...feed.sort.keys import shorten
from ...store.errors import Unreachable
from ...store.remedies import Advice, Command
from ..ops.requests import end_abandoned_transactions, have_done
from ..ops.verify import Finding, Verifier
from ..runtime.lag import Unmerged
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import require_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from ..state.phases import Trigger
from ..telemetry.logs import progress
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers
from .one_of_many import naming_sources, partitions_called
from .options import json_option, optional_source, with_settings
from .output import print_json, print_table, print_text


@click.command("verify")
@optional_source
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--repair", is_flag=True, help="Publish the corrections, through the running connector if there is one."
)
@json_option
@naming_sources
@with_settings()
def command(settings: Settings, names: tuple[str, ...], repair: bool, as_json: bool) -> int:
    """Replay the topics, and compare them with SOURCE at the checkpoint.

    NAME limits it to one of many sources, or to a folder's table.
    The exit status is 1 if they differ, unless --repair has corrected every difference. It is 4 if
    a topic could not be compared yet and the others agree.
    """
    topics = Topics(Clients(settings))
    if repair:
        end_abandoned_transactions(settings, topics)
    with closing(Workers(settings, Metrics(settings.connector))) as workers:
        source = settings.open_source()
        only = partitions_called(names, require_checkpoint(topics).trunk_offsets) if names else None
        verifier = Verifier(settings, source, topics, workers, only)
        with progress(verifier.work):
            findings = list(verifier.findings())
    unmerged = Unmerged.in_source(source, verifier.checkpoint)
    repaired = _repair(settings, topics, findings) if repair else []
    uncorrected = [finding for finding in findings if not finding.agrees and finding.stream not in repaired]
    if as_json:
        _print_json(verifier.checkpoint, findings, repaired, is_merged=not unmerged.message)
    else:
        _print_findings(findings, repaired)
        for advice in dict.fromkeys(map(_advice, uncorrected)):
            print_text(advice)
    if verifier.halts:
        raise verifier.halts[0]
    if uncorrected:
        return 1
    _require_all_compared(findings)
    unmerged.require_none()
    return 0


def _repair(settings: Settings, topics: Topics, findings: list[Finding]) -> list[str]:
    """Returns the streams that were repaired."""
    streams = [f.stream for f in findings if not (f.agrees or f.partial or f.replaced)]
    if streams and have_done(settings, topics, Trigger.REPAIR_ASKED, streams):
        return streams
    return []


def _require_all_compared(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.skipped:
            raise Unreachable(
                f"{finding.topic} was not compared: {finding.skipped}.",
                Advice("Try again when ", Command("status"), " shows that the connector has caught up."),
            )


def _print_json(
    checkpoint: Checkpoint, findings: list[Finding], repaired: list[str], *, is_merged: bool
) -> None:
    commits = {name: offset.commit.id for name, offset in checkpoint.trunk_offsets.items()}
    described = [
        {k: v for k, v in asdict(f).items() if k != "stream"} | {"repaired": f.stream in repaired}
        for f in findings
    ]
    print_json(
        {
            "ok": is_merged and all(finding.agrees and not finding.skipped for finding in findings),
            "commit_id": checkpoint.source.by_partition(commits),
            "seq": checkpoint.seq,
            "topics": described,
        }
    )


def _print_findings(findings: list[Finding], repaired: list[str]) -> None:
    sharers = Counter(finding.topic for finding in findings)
    rows = [
        (
            f"{f.topic} ({f.type})" if sharers[f.topic] > 1 else f.topic,
            *(f.rows, f.missing, f.extra, f.differing, _result(f, f.stream in repaired)),
        )
        for f in findings
    ]
    print_table(("TOPIC", "ROWS", "MISSING", "EXTRA", "DIFFERING", "RESULT"), rows)
    for finding in findings:
        for example in finding.examples:
            key = shorten(orjson.dumps(example["key"]).decode())
            print_text(f"{finding.topic}: {key} is {example['is']}")


def _advice(finding: Finding) -> str:
    if finding.replaced:
        return (
            f"{finding.topic} was deleted or repartitioned. If it was deleted, fill it again with "
            f"`omnifeed resnapshot {finding.topic}`. Otherwise run `omnifeed reset --to snapshot`."
        )
    if finding.partial:
        return f"Repair {finding.topic} with `omnifeed resnapshot {shlex.quote(finding.type)}`."
    return "Repair them with `omnifeed verify --repair`, given the connector's settings."


def _result(finding: Finding, repaired: bool) -> str:
    if finding.skipped:
        return f"not compared: {finding.skipped}"
    result = "ok" if finding.agrees else "repaired" if repaired else "differs"
    if finding.dead_lettered:
        result += f", without {finding.dead_lettered:,} in the dead-letter topic"
    return f"{result} (partial: it may lack rows, and is not repaired)" if finding.partial else result
