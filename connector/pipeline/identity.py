"""The one place where a stored checkpoint is compared with the source and the settings.

A connector may go on under other rules, but not with another source, format or names of topics: `check_source`. A
command that acts for it may have been given no settings file, and must not drop its rules for that reason:
`require_connector_settings` and `has_same_settings`.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from ...store.errors import Halt, NoSource, Reason, Replaced, UsageError, branch_recreated
from ...store.model import WHOLE, Commit, Snapshot, Source, Table
from ...store.remedies import RESET, Advice
from ..catalog.default_keys import keep_keys
from ..catalog.partitioning import repartitioned
from ..catalog.rules import SHOW, Rules, partitions
from ..catalog.view_filters import has_same_condition
from ..catalog.view_types import is_defined_as
from ..resync.policy import GapPolicy
from ..settings.model import Settings
from ..settings.values import DEFAULT_TOPIC
from ..state.advance import Update
from ..state.checkpoint import Checkpoint, Redaction, ResyncReason, Stream, redactions_of
from ..state.updates.offsets import SourceAdopted
from ..state.updates.streams import StreamDescribed

log = logging.getLogger("omnifeed")

_LISTED = 5


# Going on from a checkpoint.


def check_source(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    """Refuses settings under which going on would corrupt the topics."""
    check_format(checkpoint, settings)
    check_topic_names(checkpoint, settings)
    check_identity(checkpoint, settings, source)
    _require_mounted(checkpoint, settings, source)
    _require_same_history(checkpoint, settings, source)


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
    if was := former_template(checkpoint, settings):
        raise Halt(
            Reason.SETTINGS,
            f"The topics of {settings.connector} are named {was}, and kafka.topic says {settings.topic_template}. "
            "Their consumers would get nothing more.",
            Advice(
                "Set kafka.topic back, or fill the new topics with ", RESET, ", and then move the consumers."
            ),
        )


def former_template(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """How the checkpoint's topics are named, if the settings name them otherwise."""
    was = template_of(checkpoint, settings.connector)
    return None if was == settings.topic_template else was


def warn_of_kept_topic_names(checkpoint: Checkpoint, settings: Settings, state_file: str | None) -> None:
    if was := former_template(checkpoint, settings):
        log.warning(
            "The topics in %s keep their names, %s. To rename them, start again without it.", state_file, was
        )


def is_same_source(checkpoint: Checkpoint, source: Source) -> bool:
    """Whether it is the same graph, table or folder, on whichever branch."""
    was, now = checkpoint.source, source.identity
    if was.kind != now.kind or (was.domain and now.domain and was.domain != now.domain):
        return False
    if was.id == now.id and source.is_in_place(checkpoint.location, checkpoint.trunk_offsets):
        return True
    return source.is_moved_from({name: offset.commit for name, offset in checkpoint.trunk_offsets.items()})


def check_identity(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    was, now, name = checkpoint.source, source.identity, settings.connector
    advice = Advice("Give this connector another name, or move its topics over with ", RESET, ".")
    if not is_same_source(checkpoint, source):
        raise Halt(
            Reason.OTHER_SOURCE,
            f"The checkpoint of {name} belongs to another {was.kind} ({checkpoint.location or was.id}) "
            f"than {source.location or settings.uri}.",
            advice,
        )
    if was.branch != now.branch:
        raise Halt(
            Reason.OTHER_SOURCE,
            f"The topics of {name} follow branch {was.branch}, and the settings say {now.branch}.",
            advice,
        )
    if was.witness and now.witness and was.witness != now.witness:
        raise branch_recreated(now.branch, source.name)


def _require_mounted(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    published = [s.name for s in _selected(checkpoint) if s.reason is not ResyncReason.RESET]
    if published and source.may_be_unmounted():
        raise NoSource(
            f"{settings.uri} is empty, but the connector has published its table {published[0]}. Check the path "
            "and the volume.",
            Advice("If every table was dropped, delete their keys with ", RESET, "."),
        )


def _require_same_history(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    # A table of a folder may be replaced while the rest goes on, so the pipeline deals with those.
    for name, offset in checkpoint.trunk_offsets.items():
        if source.fails_alone(name):
            continue
        try:
            source.commits(offset.commit)
        except Replaced as replaced:
            if not GapPolicy(settings.on_gap, can_read_back=True).goes_on:
                raise Replaced(
                    replaced.statement, Advice("If it is meant to be this table, set `on_gap: resnapshot`.")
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


# Acting for a connector.


def has_same_settings(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether they would publish just what the checkpoint's did. It opens the source."""
    rules, streams = Rules(settings, checkpoint.rules), _selected(checkpoint)
    agreements = (
        settings.format == checkpoint.format,
        former_template(checkpoint, settings) is None,
        rules.all.keys() == checkpoint.rules.keys(),
        rules.hash_key_id == checkpoint.hash_key_id,
        _has_same_views(checkpoint, settings, rules),
        _has_same_blobs(streams, settings),
    )
    if not all(agreements) or any(repartitioned(checkpoint.trunk_streams, rules)):
        return False
    if not all(_has_same_rows(stream, rules) for stream in streams if not stream.path):
        return False
    return _keyed_otherwise(checkpoint, settings.open_source()) is None


def _has_same_views(checkpoint: Checkpoint, settings: Settings, rules: Rules) -> bool:
    views = [(stream, stream.path) for stream in _selected(checkpoint) if stream.path]
    if {view.name for view, _ in views} != settings.views.keys():
        return False
    return all(
        is_defined_as(path, settings.views[view.name])
        and has_same_condition(view, checkpoint.trunk_streams.values(), rules)
        for view, path in views
    )


def _has_same_blobs(streams: list[Stream], settings: Settings) -> bool:
    columns = [column for stream in streams for column in stream.columns or ()]
    published = {column.redaction for column in columns if column.type == "blob"}
    other_way = None if settings.blobs == "reference" else Redaction.REFERENCE
    return other_way not in published


def _has_same_rows(stream: Stream, rules: Rules) -> bool:
    if stream.ops != rules.ops:
        return False
    condition = next((filter.written for filter in stream.filters), None)
    return not stream.columns or rules.where(stream.rules) == condition


def require_connector_settings(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    """Refuses settings that are silent on something that the connector has set. They may change it."""
    _require_selection(checkpoint, settings)
    _require_views(checkpoint, settings)
    _require_topic_settings(checkpoint, settings)
    if "key" not in settings.source.model_fields_set and (stream := _keyed_otherwise(checkpoint, source)):
        raise UsageError(
            f"{_how_keyed(stream)}, and these settings have no source.key. "
            "Pass the connector's settings file with -c. To use the table's own key, add --set 'source.key=[]'."
        )


def _require_selection(checkpoint: Checkpoint, settings: Settings) -> None:
    rules = [
        key.replace(" ", ": ", 1) for key in checkpoint.rules if not (key.startswith(SHOW) or partitions(key))
    ]
    if rules and "select" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has selection rules ({'; '.join(rules[:_LISTED])}), and these settings "
            "have none. Pass its settings file with -c. To lift the rules on purpose, add --set 'select.mask=[]'."
        )


def _require_views(checkpoint: Checkpoint, settings: Settings) -> None:
    views = [stream.name for stream in _selected(checkpoint) if stream.path]
    if views and "views" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has views ({', '.join(views[:_LISTED])}), and these settings have none. "
            "Pass its settings file with -c. To withdraw the views on purpose, add --set 'views={}'."
        )


def _require_topic_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    default = settings.default_topic.replace("{name}", settings.connector)
    for name, is_used, lifted in (
        ("topic", template_of(checkpoint, settings.connector) != default, settings.default_topic),
        ("partition_by", any(map(partitions, checkpoint.rules)), "{}"),
    ):
        if is_used and name not in settings.kafka.model_fields_set:
            raise UsageError(
                f"The connector {settings.connector} has set kafka.{name}, and these settings have not. Pass its "
                f"settings file with -c. To go back to the default on purpose, add --set 'kafka.{name}={lifted}'."
            )


# Comparing the topics with the source, which goes by the checkpoint's rules.


def check_comparable(checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
    check_identity(checkpoint, settings, source)
    if checkpoint.route != source.route:
        raise UsageError(
            f"The connector follows the graph's {checkpoint.route}. Give verify the same source."
        )
    has_hashes = any(Redaction.HASH in redactions_of(s.columns).values() for s in _selected(checkpoint))
    if has_hashes and Rules(settings, checkpoint.rules).hash_key_id != checkpoint.hash_key_id:
        raise UsageError("The topics hold hashed values. Give verify the connector's select.hash_key.")


def check_comparable_key(stream: Stream, table: Table) -> None:
    if not _has_key_of(stream, table):
        raise UsageError(f"{_how_keyed(stream)}. Give verify the connector's source.key.")


def _keyed_otherwise(checkpoint: Checkpoint, source: Source) -> Stream | None:
    """Finds a stream whose topic is keyed by other columns than the current settings give its table."""
    keep_keys(source, checkpoint)
    if not source.is_keyed_by_settings():
        return None
    found = source.partitions()
    for stream in _selected(checkpoint):
        partition = found.get(stream.partition)
        if stream.columns and partition and _has_other_key_at_head(stream, partition):
            return stream
    return None


def _has_other_key_at_head(stream: Stream, partition: Source) -> bool:
    if not partition.is_keyed_by_settings():
        return False
    try:
        pins = partition.snapshot(partition.head()).pins.values()
        return not all(_has_key_of(stream, pin.open()) for pin in pins)
    except Halt:  # Its own turn reports that.
        return False
    except UsageError:  # The table lacks a column of the key.
        return True


def _has_key_of(stream: Stream, table: Table) -> bool:
    return tuple(column.name for column in table.key) == stream.key


def _how_keyed(stream: Stream) -> str:
    return f"The topic of {stream.name} is keyed by {', '.join(stream.key) or 'none'}"


def _selected(checkpoint: Checkpoint) -> list[Stream]:
    return [stream for stream in checkpoint.trunk_streams.values() if stream.selected]


# Adopting another source.


def matched_by_name(
    checkpoint: Checkpoint, source: Source, commit: Commit, *, same: bool, partition: str = WHOLE
) -> list[Update]:
    """Gives the streams the ids of the source's types of the same names.

    Ids cannot be compared between two routes to the `same` graph, or between two graphs.
    """
    streams = checkpoint.trunk_streams if partition == WHOLE else checkpoint.streams_in(partition)
    new_ids = _ids_by_name(streams, source.snapshot(commit))
    # A server reveals a type's id only when that type changes. Until then, records keep showing the id from the files.
    keeps_public_ids = same and checkpoint.route != source.route and not source.knows_all_type_ids()
    updates: list[Update] = []
    for id, stream in streams.items():
        public_id = (stream.public_id or id) if keeps_public_ids else None
        proven = stream.proven_rules if same else ()
        adopted = replace(_under_new_ids(stream, new_ids), proven_rules=proven, public_id=public_id)
        updates.append(StreamDescribed(id, adopted))
    return [*updates, SourceAdopted(checkpoint.source, source.route, new_ids, checkpoint.location)]


def _ids_by_name(streams: Mapping[str, Stream], snapshot: Snapshot) -> dict[str, str]:
    """By each stream's id, that of the snapshot's type of the same kind and name, or else its own."""
    ids = {(pin.type.kind, pin.type.name): id for id, pin in snapshot.pins.items()}
    return {id: ids.get((s.kind, s.name), id) for id, s in streams.items() if not s.dropped}


def _under_new_ids(stream: Stream, new_ids: Mapping[str, str]) -> Stream:
    """Its columns lose their ids, and the types that it refers to get their new ones."""
    if stream.columns:
        stream = replace(stream, columns=tuple(column.without_ids() for column in stream.columns))
    if stream.path:
        types = tuple(new_ids.get(type, type) for type in stream.path.types)
        stream = replace(stream, path=replace(stream.path, types=types))
    if (rule := stream.partitioning) and rule.node:
        stream = replace(stream, partitioning=replace(rule, node=new_ids.get(rule.node, rule.node)))
    return stream
