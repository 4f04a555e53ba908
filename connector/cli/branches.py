"""`omnifeed branches`."""

import click

from ..settings.model import Settings
from .options import json_option, optional_source, with_settings
from .output import moment, print_json, print_table


@click.command("branches")
@optional_source
@json_option
@with_settings()
def command(settings: Settings, as_json: bool) -> None:
    """List the branches of SOURCE and their heads."""
    found = [
        {
            **({"table": table} if table else {}),
            "branch": name,
            "head": head.id,
            "time": moment(head.created_at),
        }
        for table, part in settings.open_source().parts().items()
        for name, head in part.branches().items()
    ]
    if as_json:
        for branch in found:
            print_json(branch)
    elif found:
        print_table([key.upper() for key in found[0]], [list(branch.values()) for branch in found])
