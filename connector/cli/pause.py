"""`omnifeed pause`."""

import click

from ..ops.pausing import set_paused
from ..settings.model import Settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from .one_of_many import naming_sources
from .options import leading_source, with_settings
from .output import print_text
from .places import described, places_called


@click.command("pause")
@leading_source("[SOURCE] [NAME]...")
@naming_sources
@with_settings(needs_key=False)
def command(settings: Settings, names: tuple[str, ...]) -> None:
    """Stop publishing until `omnifeed resume`, and return once that holds.

    NAME is one of many sources, or a folder's table. Without a name, the whole connector pauses.
    A pause lasts across restarts. It loses nothing, as long as no cleanup removes the versions that wait.
    """
    topics = Topics(Clients(settings))
    places = places_called(settings, topics, names)
    _, is_confirmed = set_paused(topics, places, is_paused=True)
    print_text(f"Paused: {described(settings, places)}.")
    if not is_confirmed:
        print_text("No connector is publishing. The pause holds for the next that starts.")
