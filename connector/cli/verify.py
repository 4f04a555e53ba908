"""`omnifeed verify`."""

import shlex
from contextlib import closing
from dataclasses import asdict

import click
import orjson

from ...feed.sort.keys import shorten
from ...store.errors import Unreachable
from ..ops.requests import end_abandoned_transactions, have_done
from ..ops.verify import Finding, Verifier
from ..runtime.lag import Unmerged
from ..settings.model import Settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..state.phases import Trigger
from ..telemetry.logs import progress
from ..telemetry.metrics import Metrics
from ..workers.pool import Workers
from .options import json_option, optional_source, with_settings
from .output import print_json, print_table, print_text


@click.command("verify")
@optional_source
@click.option(
    "--repair", is_flag=True, help="Publish the corrections, through the running connector if there is one."
)
@json_option
@with_settings()
def command(settings: Settings, repair: bool, as_json: bool) -> int:
    """Replay the topics, and compare them with SOURCE at the checkpoint.

    The exit status is 1 if they differ, unless --repair has corrected every difference. It is 4 if
    a topic could not be compared yet and the others agree.
    """
    topics = Topics(Clients(settings))
    if repair:
        end_abandoned_transactions(settings, topics)
    with closing(Workers(settings, Metrics(settings.connector))) as workers:
        source = settings.open_source()
        verifier = Verifier(settings, source, topics, workers)
        with progress(verifier.work):
            findings = list(verifier.findings())
    unmerged = Unmerged.in_source(source, verifier.checkpoint)
    wrong = [finding for finding in findings if not finding.agrees]
    skipped = [finding for finding in findings if finding.skipped]
    repairable = [finding.stream for finding in wrong if repair and not (finding.partial or finding.replaced)]
    repaired = (
        repairable if repairable and have_done(settings, topics, Trigger.REPAIR_ASKED, repairable) else []
    )
    commits = {name: offset.commit.id for name, offset in verifier.checkpoint.offsets.items()}
    if as_json:
        described = [
            {k: v for k, v in asdict(f).items() if k != "stream"} | {"repaired": f.stream in repaired}
            for f in findings
        ]
        print_json(
            {
                "ok": not (wrong or skipped or unmerged.message),
                "commit_id": verifier.checkpoint.source.by_partition(commits),
                "seq": verifier.checkpoint.seq,
                "topics": described,
            }
        )
    else:
        rows = [
            (f.topic, f.rows, f.missing, f.extra, f.differing, _result(f, f.stream in repaired))
            for f in findings
        ]
        print_table(("TOPIC", "ROWS", "MISSING", "EXTRA", "DIFFERING", "RESULT"), rows)
        for finding in wrong:
            for example in finding.examples:
                key = shorten(orjson.dumps(example["key"]).decode())
                print_text(f"{finding.topic}: {key} is {example['is']}")
        for advice in dict.fromkeys(_advice(f) for f in wrong if f.stream not in repaired):
            print_text(advice)
    if verifier.halts:
        raise verifier.halts[0]
    if skipped and len(wrong) == len(repaired):
        raise Unreachable(
            f"{skipped[0].topic} was not compared: {skipped[0].skipped}. Try again when `omnifeed status` "
            "shows that the connector has caught up."
        )
    if len(wrong) == len(repaired):
        unmerged.require_none()
    return int(len(wrong) > len(repaired))


def _advice(finding: Finding) -> str:
    if finding.replaced:
        return f"{finding.topic} was deleted or repartitioned. Fill it again with `omnifeed reset --to snapshot`."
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
