"""How far the branches of `source.branches` are published, for `status`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...store.address import address_of
from ...store.concurrently import for_each
from ...store.errors import Halt, UsageError
from ...store.model import BranchList, Commit, Source, Tip
from ..catalog.patterns import matches
from ..settings.model import Settings
from ..state.checkpoint import Checkpoint


def followed_branches(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """As far as the checkpoint alone shows."""
    return [_row(name, checkpoint) for name in sorted(checkpoint.branches)]


def branches_with_lag(settings: Settings, source: Source, checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """With those that the connector has yet to find. One that is gone, or cannot be read, has no lag."""
    lists = dict(_present(settings, source, checkpoint))
    lags = for_each(lists, lambda name: _lag(name, lists[name], checkpoint), remote=source.remote)
    names = sorted({*checkpoint.branches, *(name for name in lags if lags[name] is not None)})
    return [_row(name, checkpoint) | {"commits_behind": lags.get(name)} for name in names]


class BranchHeads:
    """The branches' heads when it is first asked. A cleanup must wait for these too."""

    def __init__(self, settings: Settings, source: Source) -> None:
        self._settings, self._source = settings, source
        self._waiting: dict[str, tuple[BranchList, Tip, Commit]] | None = None

    def are_reached_by(self, checkpoint: Checkpoint) -> bool:
        if self._waiting is None:
            self._waiting = dict(self._behind(checkpoint))
        self._waiting = {
            name: each for name, each in self._waiting.items() if _is_awaited(name, *each, checkpoint)
        }
        return not self._waiting

    def _behind(self, checkpoint: Checkpoint) -> Iterator[tuple[str, tuple[BranchList, Tip, Commit]]]:
        for name, branches in _present(self._settings, self._source, checkpoint):
            branch = address_of(name).branch or ""
            with suppress(Halt, UsageError):  # It has just been deleted, or the connector reports it.
                tip = branches.tip(branch)
                offset = _offset(name, tip, checkpoint)
                if tip and not (offset and tip.is_at(offset)):
                    yield name, (branches, tip, branches.open(branch).partition.head())


def _is_awaited(name: str, branches: BranchList, tip: Tip, head: Commit, checkpoint: Checkpoint) -> bool:
    offset = _offset(name, tip, checkpoint)
    if offset and offset.version >= head.version:
        return False
    now = branches.tip(address_of(name).branch or "")
    return now is not None and now.id == tip.id


def _present(settings: Settings, source: Source, checkpoint: Checkpoint) -> Iterator[tuple[str, BranchList]]:
    """A command may lack the connector's settings file, so those in the checkpoint count too."""
    patterns = settings.source.branches
    if not (patterns or checkpoint.branches):
        return
    for trunk, partition in source.partitions().items():
        if trunk not in checkpoint.offsets:
            continue
        branches = partition.branch_list()
        for branch in branches.names():
            name = address_of(trunk).on_branch(branch).name
            is_named = branch != source.identity.branch and any(
                matches(each, [branch], False) for each in patterns
            )
            if is_named or name in checkpoint.branches:
                yield name, branches


def _offset(name: str, tip: Tip | None, checkpoint: Checkpoint) -> Commit | None:
    """None if the checkpoint lacks the branch, or has an earlier one of its name."""
    followed = checkpoint.branches.get(name)
    return checkpoint.offsets[name].commit if tip and followed and tip.id in (None, followed.id) else None


def _lag(name: str, branches: BranchList, checkpoint: Checkpoint) -> int | None:
    branch = address_of(name).branch or ""
    with suppress(Halt, UsageError):
        tip = branches.tip(branch)
        offset = _offset(name, tip, checkpoint)
        if tip and offset and tip.is_at(offset):
            return 0
        opened = branches.open(branch)
        return len(opened.partition.commits(offset or opened.fork))
    return None


def _row(name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    address, branch = address_of(name), checkpoint.branches.get(name)
    return {
        "source": address.source,
        "table": address.table,
        "branch": address.branch,
        "branch_id": branch and branch.id,
        "checkpoint": branch and checkpoint.offsets[name].commit.id,
        "commits_behind": None,
        "complete": branch is None or branch.complete,
    }
