"""`omnifeed reset`."""

from functools import partial
from itertools import islice

import click

from ...store.address import address_of
from ...store.errors import UsageError
from ...store.model import Source
from ..ops.requests import stand_in
from ..ops.reset import reset, validate_reset
from ..pipeline.reset import Move
from ..runtime.session import Scope
from ..settings.load import load_settings
from ..settings.model import Settings
from ..settings.values import STARTS
from ..sinks.kafka.checkpoints import salvage_checkpoint
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..state.checkpoint import Checkpoint
from .one_of_many import listed, naming_sources, partitions_called
from .options import called, optional_source, with_settings
from .output import commit_label, print_text

_EFFECTS = {
    "snapshot": "publish every row again, and delete the keys that the source does not have",
    "beginning": "publish the whole history again at the next run",
    "now": "skip every change that has not been published",
}


@click.command("reset")
@optional_source
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--to",
    required=True,
    metavar="START",
    help=f"Where to move it: {STARTS}.",
)
@click.option(
    "--bridge",
    is_flag=True,
    help="With now, after:<commit> or since:<time>, publish the net changes instead of skipping them.",
)
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="TABLE",
    help="Reset only this table of a folder. It can be repeated.",
)
@click.option(
    "--source",
    "sources",
    multiple=True,
    metavar="NAME",
    help="Reset only this one of many sources, or NAME/TABLE of it. It can be repeated.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@naming_sources
@with_settings()
def command(
    settings: Settings,
    names: tuple[str, ...],
    to: str,
    bridge: bool,
    tables: tuple[str, ...],
    sources: tuple[str, ...],
    yes: bool,
) -> None:
    """Move the checkpoint. A running connector pauses, then resumes from the new checkpoint.

    --to snapshot also adopts a rebuilt or restored graph, matching types to topics by name.
    NAME is the same as --source or --table.
    """
    to = _start(to)
    source, topics = settings.open_source(), Topics(Clients(settings))
    move = Move(to, bridge, _chosen(source, topics, (*names, *sources, *tables)))
    old = validate_reset(settings, source, topics, move)
    if not yes:
        at = _place(old, move)
        _confirm(f"Move the checkpoint of {settings.connector} from {at} to {to}, and so {_effect(move)}?")
    stand_in(
        settings,
        topics,
        Scope(once=True, follow=False, partitions=move.tables),
        partial(reset, settings, move),
    )
    print_text(f"The checkpoint of {settings.connector} was moved to {to}{_extent(source, move)}.")


def _extent(source: Source, move: Move) -> str:
    if not (source.identity.is_of_many and move.tables):
        return ""
    return f" for {listed({str(address_of(name)) for name in move.tables})}"


def _start(written: str) -> str:
    try:
        return load_settings(flags={"start": written}, variables=False).start
    except UsageError:
        raise UsageError(f"--to {written} is not a valid position. Write {STARTS}.") from None


def _place(checkpoint: Checkpoint | None, move: Move) -> str:
    offsets = checkpoint.trunk_offsets if checkpoint else {}
    moved = (name for name in offsets if move.tables is None or name in move.tables)
    labels = [commit_label(name, offsets[name].commit.id) for name in islice(moved, 10)]
    return ", ".join(labels) or "nowhere"


def _effect(move: Move) -> str:
    if move.bridge:
        return "publish the net changes up to there"
    return _EFFECTS.get(move.to, "skip or repeat the changes in between")


def _confirm(question: str) -> None:
    try:
        if click.confirm(question, err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise UsageError("The reset was not confirmed, and nothing was changed. Answer y, or pass --yes.")


def _chosen(source: Source, topics: Topics, names: tuple[str, ...]) -> frozenset[str] | None:
    if not (names and source.identity.is_of_many):
        return frozenset(_table(source, name) for name in names) or None
    # A source that is gone is known only to the checkpoint.
    checkpoint, _ = salvage_checkpoint(topics, settled=False)
    known = checkpoint.trunk_offsets if checkpoint else {}
    return partitions_called(names, {*source.partitions(), *known})


def _table(source: Source, name: str) -> str:
    if source.is_one_history():
        raise UsageError(f"--table is for a folder, and {source.name} has one history. Leave it out.")
    names = source.partitions()
    if len(found := called(name, names)) != 1:
        raise UsageError(f"There is no table {name!r} in {source.name}. Choose from: {', '.join(names)}.")
    return found[0]
