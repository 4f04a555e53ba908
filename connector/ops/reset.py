"""`omnifeed reset`: what it checks in Kafka before `pipeline/reset.py` moves the checkpoint."""

from ...store.errors import UsageError
from ...store.model import Source
from ..catalog.rules import SHOW, partitions
from ..pipeline.identity import (
    check_format,
    check_identity,
    check_topic_names,
    keyed_otherwise,
    template_of,
)
from ..pipeline.reset import Move, check_move, move_checkpoint
from ..settings.model import Settings
from ..settings.values import DEFAULT_TOPIC
from ..sinks.kafka.checkpoints import salvage_checkpoint
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint


def validate_reset(settings: Settings, source: Source, topics: Topics, move: Move) -> Checkpoint | None:
    """Refuses a reset that cannot work, before the user is asked or the connector fenced. Returns the current checkpoint."""
    old, intact = salvage_checkpoint(topics, settled=False)
    if move.bridge and not (
        move.to.startswith(("after:", "now")) and old and intact and source.random_access
    ):
        raise UsageError(
            "--bridge takes --to now or after:COMMIT, a readable checkpoint, and the source's files. Check those."
        )
    if move.tables and not (old and intact):
        raise UsageError("--table needs a readable checkpoint. Leave it out to reset every table.")
    if old:
        check_format(old, settings)
        if move.to != "snapshot" or move.tables:
            check_identity(old, settings, source)
            check_topic_names(old, settings)
        _require_connector_settings(old, settings, source)
    check_move(settings, source, old, move, topics.holds_records)
    return old


def _require_connector_settings(old: Checkpoint, settings: Settings, source: Source) -> None:
    """A reset that was given no settings file must not drop the connector's rules, views or keys."""
    rules = [key.replace(" ", ": ", 1) for key in old.rules if not (key.startswith(SHOW) or partitions(key))]
    if rules and "select" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has selection rules ({'; '.join(rules[:5])}), and these settings "
            "have none. Pass its settings file with -c. To lift the rules on purpose, add --set 'select.mask=[]'."
        )
    views = [stream.name for stream in old.streams.values() if stream.path and stream.selected]
    if views and "views" not in settings.model_fields_set:
        raise UsageError(
            f"The connector {settings.connector} has views ({', '.join(views[:5])}), and these settings have none. "
            "Pass its settings file with -c. To withdraw the views on purpose, add --set 'views={}'."
        )
    default = DEFAULT_TOPIC.replace("{name}", settings.connector)
    for name, is_used, lifted in (
        ("topic", template_of(old, settings.connector) != default, DEFAULT_TOPIC),
        ("partition_by", any(map(partitions, old.rules)), "{}"),
    ):
        if is_used and name not in settings.kafka.model_fields_set:
            raise UsageError(
                f"The connector {settings.connector} has set kafka.{name}, and these settings have not. Pass its "
                f"settings file with -c. To go back to the default on purpose, add --set 'kafka.{name}={lifted}'."
            )
    if "key" not in settings.source.model_fields_set and (stream := keyed_otherwise(old, source)):
        raise UsageError(
            f"The topic of {stream.name} is keyed by {', '.join(stream.key) or 'none'}, and these settings have no source.key. "
            "Pass the connector's settings file with -c. To use the table's own key, add --set 'source.key=[]'."
        )


def reset(settings: Settings, move: Move, source: Source, topics: Topics, sink: Sink) -> None:
    """Commits the moved checkpoint. The pipeline then does whatever that leaves pending."""
    old, intact = salvage_checkpoint(topics)
    move_checkpoint(settings, source, sink, old, move, intact=intact)
