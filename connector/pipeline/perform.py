"""Which function carries out each task."""

from typing import assert_never

from ..state.state import Request
from ..state.updates.turns import TurnEnded
from . import chunks, commits, partitions, requests, runs, snapshotting, tasks
from .context import Context


def perform(context: Context, task: tasks.Task) -> None:
    if isinstance(task, tasks.CommitTask):
        _perform_in_commit(context, task)
    elif isinstance(task, tasks.EndTurn):
        context.apply(TurnEnded(task.partition))
    elif isinstance(task, tasks.SnapshotTask):
        _perform_in_snapshot(context, task)
    elif isinstance(task, tasks.PublishChunk):
        chunks.publish(context, task.partition, task.stream)
    elif isinstance(task, tasks.OffsetTask):
        _perform_on_partition(context, task)
    elif isinstance(task, Request):
        requests.take(context, task)
    else:
        partitions.store_rules(context)


def _perform_in_commit(context: Context, task: tasks.CommitTask) -> None:
    match task:
        case tasks.BeginCommit(partition, commit):
            commits.begin(context, partition, commit)
        case tasks.ReadChanges(_, read):
            commits.publish_changes(context, read)
        case tasks.EndCommit(partition):
            context.snapshotter.unpin_if_outdated(partition)
            commits.end(context, partition)
        case tasks.PublishRun(partition, run):
            runs.publish(context, partition, run)
        case tasks.AbandonRead(partition, stream, commit):
            commits.abandon_read(context, partition, stream, commit)
        case _:
            assert_never(task)


def _perform_in_snapshot(context: Context, task: tasks.SnapshotTask) -> None:
    match task:
        case tasks.BeginSnapshot(partition):
            snapshotting.begin(context, partition)
        case tasks.Correct(_, rows):
            context.corrector.publish_next(task, rows)
        case tasks.ReadRows(_, rows):
            snapshotting.publish_rows(context, rows)
        case tasks.OpenShards(_, rows):
            context.shards.open_generation(task, rows)
        case tasks.AwaitShards(_, rows):
            context.shards.await_generation(task, rows)
        case tasks.CloseShards(partition):
            context.shards.close_generation(partition)
        case tasks.EndSnapshot(partition):
            snapshotting.end(context, partition)
        case _:
            assert_never(task)


def _perform_on_partition(context: Context, task: tasks.OffsetTask) -> None:
    match task:
        case tasks.Follow(partition):
            partitions.follow(context, partition)
        case tasks.Unfollow(partition):
            partitions.unfollow(context, partition)
        case tasks.ApplySettings(partition):
            chunks.apply_settings(context, partition)
        case tasks.ListCommits(partition):
            partitions.list_commits(context, partition)
        case tasks.SeekHead(partition):
            partitions.seek_head(context, partition)
        case tasks.ReconcileStale(partition):
            partitions.reconcile_stale(context, partition)
        case tasks.ReplaceTable(partition):
            partitions.replace_table(context, partition)
        case _:
            assert_never(task)
