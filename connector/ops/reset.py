"""`omnifeed reset`: what it checks in Kafka before `pipeline/reset.py` moves the checkpoint."""

from ...store.errors import UsageError
from ...store.model import Source
from ..pipeline.identity import check_format, check_identity, check_topic_names, require_connector_settings
from ..pipeline.reset import Move, check_move, move_checkpoint
from ..settings.model import Settings
from ..sinks.kafka.checkpoints import salvage_checkpoint
from ..sinks.kafka.topics import Topics
from ..sinks.sink import Sink
from ..state.checkpoint import Checkpoint


def validate_reset(settings: Settings, source: Source, topics: Topics, move: Move) -> Checkpoint | None:
    """Refuses a reset that cannot work, before the user is asked or the connector fenced. Returns the current checkpoint."""
    old, intact = salvage_checkpoint(topics, settled=False)
    _require_readable(move, source, has_checkpoint=old is not None and intact)
    if old:
        check_format(old, settings)
        if move.to != "snapshot" or move.tables:
            check_identity(old, settings, source)
            check_topic_names(old, settings)
        require_connector_settings(old, settings, source)
    check_move(settings, source, old, move, topics.holds_records)
    return old


def _require_readable(move: Move, source: Source, *, has_checkpoint: bool) -> None:
    names_a_commit = move.to.startswith(("after:", "since:", "now"))
    can_bridge = has_checkpoint and names_a_commit and source.can_compare_any_commits()
    if move.bridge and not can_bridge:
        raise UsageError(
            "--bridge takes --to now, after:COMMIT or since:TIME, a readable checkpoint, and the source's files. Check those."
        )
    if move.tables and not has_checkpoint:
        raise UsageError("--table needs a readable checkpoint. Leave it out to reset every table.")


def reset(settings: Settings, move: Move, source: Source, topics: Topics, sink: Sink) -> None:
    """Commits the moved checkpoint. The pipeline then does whatever that leaves pending."""
    old, intact = salvage_checkpoint(topics)
    move_checkpoint(settings, source, sink, old, move, intact=intact)
