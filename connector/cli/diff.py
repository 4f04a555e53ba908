"""`omnifeed diff`."""

from contextlib import closing

import click

from ...store.errors import UsageError, only_looking
from ...store.model import WHOLE, Commit, Partition
from ..ops.browse import Browser, explaining_gaps
from ..pipeline.options import Options
from ..settings.model import Settings
from ..sinks.stdout import StdoutSink
from ..workers.pool import Workers
from .changed import ChangedProperties, for_reading
from .options import changed_option, measured, require_random_access, stats_option, with_settings
from .views import only_view, view_option


@click.command("diff")
@click.argument("source")
@click.argument("old", metavar="FROM")
@click.argument("new", metavar="[TO]", required=False)
@view_option
@changed_option
@stats_option
@with_settings(needs_key=False)
@only_looking()
def command(
    settings: Settings, old: str, new: str | None, view: str | None, changed: bool, stats: str | None
) -> None:
    """Print the net changes from FROM to TO, as `changes` prints them.

    Each is a commit's id, a prefix that only one id has, a branch, a Lance tag or a time. They may be on
    different branches, and TO may be the older.

    In place of both, A...B gives what B changed since it left A, as in git.
    """
    require_random_access(settings, "diff")
    settings = only_view(for_reading(settings) if changed else settings, view)
    source = settings.open_source()
    with (
        measured(settings, stats) as metrics,
        explaining_gaps(),
        closing(Workers(settings, metrics)) as workers,
    ):
        partition = source.only_partition()
        first, last = _ends(partition, old, new)
        if changed:
            sink = ChangedProperties(settings, metrics, _heading(partition, first, last))
        else:
            sink = StdoutSink(settings, metrics, workers=workers)
        with closing(sink):
            options = Options(views_only=bool(view))
            Browser(settings, source, WHOLE, sink, metrics, options).publish_diff(first, last)


def _ends(partition: Partition, old: str, new: str | None) -> tuple[Commit, Commit]:
    """As in git, a side of a range that is left out is the head."""
    if new is not None:
        return partition.find(old), partition.find(new)
    dots = "..." if "..." in old else ".."
    names = old.split(dots)
    if len(names) != 2:
        raise UsageError(
            f"{old!r} is not two commits. Write FROM TO, or A...B for what B changed since it left A."
        )
    first, last = (partition.find(name) if name else partition.head() for name in names)
    return partition.divergence(first, last).base if dots == "..." else first, last


def _heading(partition: Partition, first: Commit, last: Commit) -> str:
    """A net change has no one actor, so it names those of all the commits that lead to it."""
    actors = ", ".join(partition.divergence(first, last).actors)
    return f"{first.id} -> {last.id}{f' by {actors}' if actors else ''}"
