"""`omnifeed ddl`."""

import logging

import click

from ...feed.snapshots import place
from ...store.errors import Unreachable, UsageError
from ..catalog.sharing import separation
from ..ops import flink
from ..ops.browse import dry_run
from ..pipeline.identity import check_format, check_identity, check_topic_names
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import read_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint, Stream
from .options import optional_source, with_settings
from .output import print_text

log = logging.getLogger("omnifeed")


@click.command("ddl")
@optional_source
@click.option(
    "--for",
    type=click.Choice(["flink"], case_sensitive=False),
    required=True,
    expose_value=False,
    help="The SQL dialect.",
)
@with_settings()
def command(settings: Settings) -> None:
    """Print the statements that declare the topics as tables.

    If brokers are given and the connector has run there, they describe its topics as they are.
    Otherwise they describe what a first run on SOURCE would publish.
    """
    checkpoint = _stored(settings) or _at_head(settings)
    streams = sorted(_published(checkpoint), key=lambda stream: place(stream.kind, stream.name))
    print_text("\n\n".join(flink.statements(streams, checkpoint.format, settings)))


def _stored(settings: Settings) -> Checkpoint | None:
    if "brokers" not in settings.kafka.model_fields_set:
        return None
    try:
        checkpoint = read_checkpoint(Topics(Clients(settings)), settled=False)
    except Unreachable:
        if not settings.source.uri:
            raise
        # The address may be one that only Flink can reach.
        log.warning(
            "Kafka at %s does not answer, so topics are named as on a first run. A type that was renamed "
            "since has kept its old topic: correct that by hand.",
            settings.kafka.brokers,
        )
        return None
    if checkpoint and "format" in settings.model_fields_set:
        check_format(checkpoint, settings)
    if checkpoint and "topic" in settings.kafka.model_fields_set:
        check_topic_names(checkpoint, settings)
    if checkpoint and settings.source.uri:
        check_identity(checkpoint, settings, settings.open_source())
    return checkpoint


def _published(checkpoint: Checkpoint) -> list[Stream]:
    streams = [
        stream for stream in checkpoint.trunk_streams.values() if stream.selected and not stream.dropped
    ]
    for stream in streams:
        if stream.topic and stream.key_prefix:
            raise UsageError(
                f"{stream.topic.name} is a shared topic, and a Flink table takes a whole topic for the rows of one "
                f"table. To declare tables, {separation(stream)}. A connector that has run then needs "
                "`omnifeed reset --to snapshot`."
            )
        if stream.columns is None:
            log.warning(
                "%s is left out, since the connector has not read it yet. Try again later.", stream.name
            )
    return [stream for stream in streams if stream.columns is not None]


def _at_head(settings: Settings) -> Checkpoint:
    """The checkpoint of a first run that publishes no row."""
    return dry_run(settings.model_copy(update={"start": "now"}), settings.open_source(), None)
