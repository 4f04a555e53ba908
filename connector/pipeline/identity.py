"""Whether a stored checkpoint belongs to this source and these settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...store.errors import Halt, NoSource, Reason, Replaced, UsageError, branch_recreated
from ...store.model import Commit, Source
from ..catalog.default_keys import keep_keys
from ..resync.policy import GapPolicy
from ..settings.model import Settings
from ..settings.values import DEFAULT_TOPIC
from ..state.advance import Update
from ..state.checkpoint import Checkpoint, ResyncReason, Stream
from ..state.updates.offsets import SourceAdopted
from ..state.updates.streams import StreamDescribed


def check_format(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.format != settings.format:
        raise Halt(
            Reason.SETTINGS,
            f"The topics of {settings.connector} are in the {checkpoint.format} format, and the settings say "
            f"{settings.format}. Consumers cannot read a mix: set the format back, or give the connector another name.",
        )


def template_of(checkpoint: Checkpoint, connector: str) -> str:
    return checkpoint.topic_template or DEFAULT_TOPIC.replace("{name}", connector)


def check_topic_names(checkpoint: Checkpoint, settings: Settings) -> None:
    if (was := template_of(checkpoint, settings.connector)) != settings.topic_template:
        raise Halt(
            Reason.SETTINGS,
            f"The topics of {settings.connector} are named {was}, and kafka.topic says {settings.topic_template}. "
            "Their consumers would get nothing more. Set kafka.topic back, or fill the new topics with "
            "`omnifeed reset --to snapshot`, and then move the consumers.",
        )


def is_same_source(checkpoint: Checkpoint, source: Source) -> bool:
    """Whether it is the same graph, table or folder, on whichever branch."""
    was, now = checkpoint.source, source.identity
    if was.kind != now.kind or (was.domain and now.domain and was.domain != now.domain):
        return False
    if was.id == now.id and source.is_in_place(checkpoint.location, checkpoint.offsets):
        return True
    return source.is_moved_from({name: offset.commit for name, offset in checkpoint.offsets.items()})


def check_identity(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    was, now, name = checkpoint.source, source.identity, settings.connector
    advice = "Give this connector another name, or move its topics over with `omnifeed reset --to snapshot`."
    if not is_same_source(checkpoint, source):
        raise Halt(
            Reason.OTHER_SOURCE,
            f"The checkpoint of {name} belongs to another {was.kind} ({checkpoint.location or was.id}) "
            f"than {source.location or settings.uri}. {advice}",
        )
    if was.branch != now.branch:
        raise Halt(
            Reason.OTHER_SOURCE,
            f"The topics of {name} follow branch {was.branch}, and the settings say {now.branch}. {advice}",
        )
    if was.witness and now.witness and was.witness != now.witness:
        raise branch_recreated(now.branch, source.name)


def check_source(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    """Refuses settings under which going on would corrupt the topics."""
    check_format(checkpoint, settings)
    check_topic_names(checkpoint, settings)
    check_identity(checkpoint, settings, source)
    if source.opened_empty and not source.partitions():
        published = [
            s.name for s in checkpoint.streams.values() if s.selected and s.reason is not ResyncReason.RESET
        ]
        if published:
            raise NoSource(
                f"{settings.uri} is empty, but the connector has published its table {published[0]}. Check the path "
                "and the volume. If every table was dropped, delete their keys with `omnifeed reset --to snapshot`."
            )
    # A table of a folder may be replaced while the rest goes on, so the pipeline deals with those.
    for name, offset in checkpoint.offsets.items():
        if source.fails_alone(name):
            continue
        try:
            source.commits(offset.commit)
        except Replaced as replaced:
            if not GapPolicy(settings.on_gap, can_read_back=True).goes_on:
                raise Replaced(
                    f"{replaced} If it is meant to be this table, set `on_gap: resnapshot`."
                ) from replaced


def check_position(checkpoint: Checkpoint, settings: Settings, source: Source, origin: str) -> None:
    """`check_identity` for a consumer without Kafka. `origin` names its position or state file."""
    try:
        check_identity(checkpoint, settings, source)
    except Halt as halt:
        if halt.reason is not Reason.OTHER_SOURCE:
            raise
        was = checkpoint.source
        raise Halt(
            Reason.OTHER_SOURCE,
            f"{origin} belongs to another source: branch {was.branch} of a {was.kind} "
            f"({checkpoint.location or was.id}), and not branch {source.identity.branch} of "
            f"{source.location or settings.uri}. Check the source, or start again without it.",
        ) from None


@contextmanager
def without_reset() -> Iterator[None]:
    """`omnifeed reset` moves a checkpoint in Kafka, so an error that suggests it is told what to do without Kafka."""
    try:
        yield
    except Halt as halt:
        halt.rule_out_kafka()
        if "omnifeed reset" in str(halt):
            advice = "Without Kafka, drop what the consumer holds, and start again without the state file or position."
            # A command in backticks would be completed with this one's arguments, ready to reset a real connector.
            message = re.sub(r"`(omnifeed reset[^`]*)`", r"\1", str(halt))
            halt.args = (f"{message} {advice}",)
        raise


def keyed_otherwise(checkpoint: Checkpoint, source: Source) -> Stream | None:
    """Finds a stream whose topic is keyed by other columns than the current settings give its table."""
    keep_keys(source, checkpoint)
    partitions = source.partitions() if source.takes_key else {}
    for stream in checkpoint.streams.values():
        if stream.selected and stream.columns and (partition := partitions.get(stream.partition)):
            try:
                keys = [pin.open().key for pin in partition.snapshot(partition.head()).pins.values()]
            except Replaced:
                continue
            except UsageError:  # The table lacks a column of the key.
                return stream
            if any(tuple(column.name for column in key) != stream.key for key in keys):
                return stream
    return None


def matched_by_name(checkpoint: Checkpoint, source: Source, commit: Commit, *, same: bool) -> list[Update]:
    """Gives the streams the ids of the source's types of the same names.

    Ids cannot be compared between two routes to the `same` graph, or between two graphs.
    """
    ids = {(pin.type.kind, pin.type.name): id for id, pin in source.snapshot(commit).pins.items()}
    new_ids = {id: ids.get((s.kind, s.name), id) for id, s in checkpoint.streams.items() if not s.dropped}
    # A server reveals a type's id only when that type changes. Until then, records keep showing the id from the files.
    keeps_public_ids = same and checkpoint.route != source.route and not source.random_access
    updates: list[Update] = []
    for id, stream in checkpoint.streams.items():
        columns = stream.columns and tuple(
            replace(column, id=None, stable=False) for column in stream.columns
        )
        path = stream.path and replace(
            stream.path, types=tuple(new_ids.get(type, type) for type in stream.path.types)
        )
        public_id = stream.public_id or id if keeps_public_ids else None
        if (rule := stream.partitioning) and rule.node:
            stream = replace(stream, partitioning=replace(rule, node=new_ids.get(rule.node, rule.node)))
        updates.append(StreamDescribed(id, replace(stream, public_id=public_id, columns=columns, path=path)))
    return [*updates, SourceAdopted(checkpoint.source, source.route, new_ids, checkpoint.location)]
