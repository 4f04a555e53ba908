"""Publishes a run: several small commits of a backlog, with one read, one encoding and one step for them all.

The records are those that `commits.py` would make, and the step's checkpoint is the one after the last of the commits.
So a crash leaves all of a run or none of it. A run ends before the first commit that needs anything but its rows, and
after any error it publishes nothing. `commits.py` then takes those commits, and reports an error where it belongs.
"""

from collections.abc import Sequence

from ...feed.diff.size import Size
from ...store.model import Commit
from ..publishing.runs import publish_run
from ..scan.cursors import Scan
from ..scan.runs import RunReader, RunRequest
from ..state.updates.runs import RunFailed
from .commits import transaction_for
from .context import Context


def are_possible(context: Context) -> bool:
    """A sink without an encoder may store a position after each batch, and a run has only one."""
    options = context.options
    is_selective = options.only_type is not None or options.one_commit_each
    has_encoder = context.sequencer.encoder is not None
    return has_encoder and context.source.can_compare_any_commits() and not is_selective


def publish(context: Context, name: str, commits: Sequence[Commit]) -> None:
    checkpoint = context.checkpoint
    request = RunRequest(
        name, checkpoint.offsets[name].commit, commits, checkpoint.streams_in(name), context.scan_options
    )
    reader = RunReader(request, context.scanner, context.describer, context.metrics)
    # As a scan, it is read on another thread where partitions take turns.
    scan = Scan(request, name, f"{name}#run", reader.read, lambda: Size(len(commits), 0))
    run, _ = context.scanner.cursors.take(scan)
    if run is None:
        context.apply(RunFailed(name, len(commits)))
        return
    context.scanner.prefetcher.pass_over(context.partitions[name], run.commits)
    context.snapshotter.unpin_if_outdated(name)
    beginnings = [transaction_for(context, name, commit) for commit in run.commits]
    publish_run(context.sequencer, name, run, beginnings, len(commits))
