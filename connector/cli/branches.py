"""`omnifeed branches`."""

from collections.abc import Iterator
from contextlib import suppress

import click

from ...store.errors import NoBranch
from ...store.model import MAIN, BranchList, Partition
from ..settings.model import Settings
from .options import json_option, optional_source, with_settings
from .output import moment, naming_table, print_json, print_table


@click.command("branches")
@optional_source
@json_option
@with_settings()
def command(settings: Settings, as_json: bool) -> None:
    """List the branches of SOURCE and their heads.

    FORK is the commit of PARENT that a branch starts from, and AHEAD is how many commits it has after that.
    """
    source = settings.open_source()
    found = [
        naming_table(name) | branch
        for name, partition in source.partitions().items()
        for branch in _branches(partition)
    ]
    if as_json:
        for branch in found:
            print_json(branch)
    elif found:
        print_table([key.upper() for key in found[0]], [list(branch.values()) for branch in found])


def _branches(partition: Partition) -> Iterator[dict[str, object]]:
    heads, branches = partition.branches(), partition.branch_list()
    branches.names()  # It opens only those that its last listing has.
    for name, head in heads.items():
        with suppress(NoBranch):  # It was deleted just now.
            yield {"branch": name, "head": head.id, "time": moment(head.created_at), **_fork(branches, name)}


def _fork(branches: BranchList, name: str) -> dict[str, object]:
    if name == MAIN:
        return {"parent": None, "fork": None, "ahead": None}
    branch = branches.open(name)
    ahead, _ = branch.partition.lag(branch.fork)
    return {"parent": branch.parent, "fork": branch.fork.id, "ahead": ahead}
