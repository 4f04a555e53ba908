"""`omnifeed check`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import click

from ...store.errors import Halt, OmnifeedError, Reason, UsageError
from ...store.model import Source
from ...store.open import has_random_access
from ..catalog.namespaces import left_out_notice
from ..formats.by_name import open_format
from ..ops.rehearsal import Rehearsal
from ..runtime.lag import Unmerged, heads_of
from ..runtime.session import open_followed, validate
from ..secrets import scrub
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint, require_no_history
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.permissions import try_permissions
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from ..telemetry.logs import progress
from ..version import VERSION
from ..workers.ray_cluster import RayCluster
from ..workers.worker import Worker
from .options import json_option, optional_source, with_settings
from .output import commit_label, print_json, print_table

Results = Iterator[tuple[str, str]]

_RAY_SECONDS = 60.0
_BEHIND = "unpublished"  # This result is no fault of the settings, and no reason not to run.


@click.command("check")
@optional_source
@click.option(
    "--against",
    metavar="URL",
    help="Compare the graph's files with this server's change feed, and skip the other checks.",
)
@click.option(
    "--commits",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="How many recent commits --against compares.",
)
@json_option
@with_settings()
def command(settings: Settings, against: str | None, commits: int, as_json: bool) -> None:
    """Test the settings, the source, the brokers, the permissions and the connector's next commit.

    It publishes nothing, creates no topic or schema, and does not disturb a running connector.
    """
    passed: list[tuple[str, str]] = []
    failure: OmnifeedError | None = None
    try:
        for result in _against(settings, against, commits) if against else _checks(settings):
            passed.append(result)
    except OmnifeedError as error:
        failure = error
    if as_json:
        checks = [{"check": name, "detail": scrub(detail)} for name, detail in passed]
        print_json({"ok": failure is None, "passed": checks, "error": failure and scrub(str(failure))})
    else:
        print_table(
            (), [("wait" if name == _BEHIND else "ok", name, scrub(detail)) for name, detail in passed]
        )
    if failure:
        raise failure


def _checks(settings: Settings) -> Results:
    yield "settings", f"connector {settings.connector}, format {settings.format}"
    source = open_followed(settings, lambda: Topics(Clients(settings)))
    heads = ", ".join(commit_label(name, head.id) for name, head in heads_of(source).items())
    yield "source", f"{source.identity.kind} {settings.uri} at {heads}"
    topics = Topics(Clients(settings))
    yield "brokers", settings.kafka.brokers
    if registry := open_format(settings).serializer.check():
        yield "registry", registry
    checkpoint = read_checkpoint(topics, settled=False)
    validate(settings, source, checkpoint, topics)
    if checkpoint:
        yield "checkpoint", f"seq {checkpoint.seq}, of this source"
    else:
        require_no_history(topics)
        yield "checkpoint", f"none yet; will start at {settings.start}"
    if settings.ray.address:
        yield "ray", _try_ray(settings)
    yield from _rehearsed(settings, source, checkpoint, topics)


def _rehearsed(settings: Settings, source: Source, checkpoint: Checkpoint | None, topics: Topics) -> Results:
    with closing(Rehearsal(settings, source, checkpoint, topics)) as rehearsal:
        begun = rehearsal.begin()
        names = [topic.name for topic in begun.data_topics]
        named = f", named {settings.topic_template}" * ("topic" in settings.kafka.model_fields_set)
        yield "selection", f"{len(names)} data topics{named}"
        if notice := left_out_notice(source):
            yield "left out", notice
        yield from _topic_checks(topics, checkpoint, begun)
        with progress(rehearsal.metrics.work):
            finished = rehearsal.finish()
    # The next commit can add a type or a table, whose topic was not tried above.
    added = sorted({topic.name for topic in finished.data_topics}.difference(names))
    found = topics.describe(added)()
    topics.try_creating([name for name in added if name not in found], _keyless_topics(finished))
    events, letters = rehearsal.metrics.events, rehearsal.metrics.dead_letters
    yield (
        "next commit",
        f"{events:,} events can be published" + f", with {letters:,} dead letters" * bool(letters),
    )
    if message := Unmerged.in_source(source, finished).message:
        yield _BEHIND, message


def _try_ray(settings: Settings) -> str:
    with closing(RayCluster(settings)) as cluster:
        nodes = cluster.try_everywhere(_reach_as_a_shard_would, _RAY_SECONDS)
    if not nodes:
        return f"{settings.ray.address} has no node with CPUs at present, so no worker was tried"
    return f"{settings.ray.address} has omnifeed {VERSION} on {len(nodes)} nodes, with {sum(nodes.values()):g} CPUs"


def _reach_as_a_shard_would(worker: Worker) -> None:
    settings = worker.settings
    open_format(settings).serializer.check()
    if settings.snapshot.shards > 1:  # No other job reads the source or writes to Kafka.
        for partition in islice(settings.open_source().partitions().values(), 1):
            partition.head()
        Topics(Clients(settings))


def _topic_checks(topics: Topics, checkpoint: Checkpoint | None, begun: Checkpoint) -> Results:
    own, names = list(topics.own_configs), [topic.name for topic in begun.data_topics]
    found = topics.describe([*own, *names])()
    topics.check_own([found[name] for name in own if name in found])
    topics.require_same(
        [topic for topic in (checkpoint.data_topics if checkpoint else ()) if topic.name in names], found
    )
    topics.try_creating([name for name in (*own, *names) if name not in found], _keyless_topics(begun))
    yield "topics", f"{len(found)} exist, and {len(own) + len(names) - len(found)} can be created"
    try_permissions(topics, list(found))
    yield "permissions", "reading, writing and transactions"


def _keyless_topics(checkpoint: Checkpoint) -> set[str]:
    return {
        stream.topic.name for stream in checkpoint.trunk_streams.values() if stream.topic and not stream.key
    }


def _against(settings: Settings, url: str, commits: int) -> Results:
    from ..ops.crosscheck import report

    if not has_random_access(settings.uri) or has_random_access(url):
        raise UsageError(
            "--against compares a graph's files with its server. Give SOURCE as a path, and the server's URL."
        )
    server = settings.model_copy(update={"source": settings.source.model_copy(update={"uri": url})})
    agreed, text = report(settings.open_source(), server.open_source(), commits)
    if not agreed:
        raise Halt(Reason.UNKNOWN_FORMAT, f"{text} Follow the server, not the files: omnifeed run {url}.")
    yield "against", text
