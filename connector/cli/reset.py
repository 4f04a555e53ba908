"""`omnifeed reset`."""

from functools import partial
from itertools import islice

import click

from ...store.errors import UsageError
from ...store.model import Source
from ..ops.requests import stand_in
from ..ops.reset import reset, validate_reset
from ..pipeline.reset import Move
from ..runtime.session import Scope
from ..settings.load import load_settings
from ..settings.model import Settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from .options import called, optional_source, with_settings
from .output import commit_label, print_text

_EFFECTS = {
    "snapshot": "publish every row again, and delete the keys that the source does not have",
    "beginning": "publish the whole history again at the next run",
    "now": "skip every change that has not been published",
}


@click.command("reset")
@optional_source
@click.option(
    "--to",
    required=True,
    metavar="START",
    help="Where to move it: snapshot, beginning, now or after:<commit>.",
)
@click.option(
    "--bridge",
    is_flag=True,
    help="With now or after:<commit>, publish the net changes instead of skipping them.",
)
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="TABLE",
    help="Reset only this table of a folder. It can be repeated.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@with_settings()
def command(settings: Settings, to: str, bridge: bool, tables: tuple[str, ...], yes: bool) -> None:
    """Move the checkpoint. A running connector pauses, then resumes from the new checkpoint.

    --to snapshot also adopts a rebuilt or restored graph, matching types to topics by name.
    """
    try:
        to = load_settings(flags={"start": to}, variables=False).start
    except UsageError:
        raise UsageError(
            f"--to {to} is not a valid position. Write snapshot, beginning, now or after:<commit>."
        ) from None
    source, topics = settings.open_source(), Topics(Clients(settings))
    move = Move(to, bridge, frozenset(_table(source, name) for name in tables) or None)
    old = validate_reset(settings, source, topics, move)
    offsets = {n: o for n, o in old.offsets.items() if n in (move.tables or old.offsets)} if old else {}
    at = ", ".join(
        commit_label(source, name, offset.commit.id) for name, offset in islice(offsets.items(), 10)
    )
    effect = (
        "publish the net changes up to there"
        if bridge
        else _EFFECTS.get(to, "skip or repeat the changes in between")
    )
    question = f"Move the checkpoint of {settings.connector} from {at or 'nowhere'} to {to}, and so {effect}?"
    try:
        agreed = yes or click.confirm(question, err=True)
    except click.Abort:
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise UsageError("The reset was not confirmed, and nothing was changed. Answer y, or pass --yes.")
    stand_in(
        settings,
        topics,
        Scope(once=True, follow=False, partitions=move.tables),
        partial(reset, settings, move),
    )
    print_text(f"The checkpoint of {settings.connector} was moved to {to}.")


def _table(source: Source, name: str) -> str:
    if source.is_one_history():
        raise UsageError(f"--table is for a folder, and {source.name} has one history. Leave it out.")
    names = source.partitions()
    if len(found := called(name, names)) != 1:
        raise UsageError(f"There is no table {name!r} in {source.name}. Choose from: {', '.join(names)}.")
    return found[0]
