"""Which commit the `start` setting, or a reset, names in each partition."""

import logging
from contextlib import suppress

from ...store.concurrently import for_each
from ...store.errors import Halt, OmnifeedError, UsageError
from ...store.model import Commit, Partition, Source, choose_commit
from ...store.times import parse_time
from .context import Context

log = logging.getLogger("omnifeed")

#: A `start` that users cannot write: the beginning, or after a cleanup a snapshot of the oldest commit that survives.
OLDEST = "oldest"


def start_commits(context: Context, start: str) -> dict[str, Commit]:
    """For each followed partition, the commit that `start` names. Changes are published from after it."""
    partitions = _starting_partitions(context, start)
    return for_each(
        partitions, lambda name: start_commit(start, partitions[name]), remote=context.source.remote
    )


def start_commits_or_errors(context: Context, start: str) -> dict[str, Commit | OmnifeedError]:
    """The same, with the error of each partition that cannot be read, so that the others can start."""
    partitions = _starting_partitions(context, start)

    def first_of(name: str) -> Commit | OmnifeedError:
        try:
            return start_commit(start, partitions[name])
        except (Halt, UsageError) as error:
            return error

    return for_each(partitions, first_of, remote=context.source.remote)


def start_commit(start: str, partition: Partition) -> Commit:
    if start.startswith("after:"):
        return _named_commit(start.removeprefix("after:"), partition)
    if (time := _since(start)) is not None and (commit := partition.commit_before(time)):
        keyed = partition.key_added_at()
        return keyed if keyed and keyed.version > commit.version else commit
    if start in ("beginning", OLDEST) or time is not None:
        return partition.key_added_at() or partition.origin()
    return partition.anchor() if start == "snapshot" else partition.head()


def _named_commit(name: str, partition: Partition) -> Commit:
    if name.isdecimal():
        with suppress(UsageError):
            partition.find(name)  # Raises `Gap` for a version that a cleanup has removed.
    commits = partition.commits()
    commit = choose_commit(name, commits, dict, partition.by_tag_or_time)
    if commit not in commits:
        raise UsageError(
            f"The tag {name!r} is on the branch {commit.branch}, and not in the history that is followed. "
            "Follow that branch, or name another commit."
        )
    return commit


def _since(start: str) -> int | None:
    return parse_time(start.removeprefix("since:")) if start.startswith("since:") else None


def later_start(start: str, partition: Partition, commit: Commit) -> Commit | None:
    """Where a history that cannot be published from its beginning starts instead, as a snapshot."""
    oldest = partition.oldest_readable() if start == OLDEST else None
    if oldest and oldest.version > commit.version:
        commit = oldest
        why = f"A cleanup has removed the versions of {partition.name} before commit {oldest.id}"
    elif begins_with_snapshot(start, partition):
        why = f"{partition.name} has its key columns only from version {commit.id} on"
    else:
        return None
    log.warning("%s, so its history starts there, as a snapshot.", why)
    return commit


def begins_with_snapshot(start: str, partition: Partition) -> bool:
    """Whether `start` asks for commits that lack a key column."""
    if (time := _since(start)) is not None:
        keyed = partition.key_added_at()
        return keyed is not None and keyed.created_at >= time
    return start in ("beginning", OLDEST) and partition.key_added_at() is not None


def _starting_partitions(context: Context, start: str) -> dict[str, Partition]:
    only = context.options.only_partitions
    if start.startswith("after:") and len(only or ()) != 1:
        _require_one_history(context.source)
    partitions = context.source.partitions()
    followed = [name for name in partitions if context.follows(name)]
    return {name: partitions[name] for name in followed if only is None or name in only}


def _require_one_history(source: Source) -> None:
    if source.is_one_history():
        return
    if source.has_arrivals():
        raise UsageError(
            "`after:` needs a single history, and each source has its own. Use `snapshot`, `beginning` or `now`."
        )
    raise UsageError(
        "`after:` needs a single table, since each has its own versions. For a folder, use `snapshot` or `since:`, "
        "or name one table: as the source, or with --table for a reset."
    )
