"""`omnifeed resume`."""

import click

from ..ops.pausing import set_paused
from ..settings.model import Settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from .one_of_many import naming_sources
from .options import leading_source, with_settings
from .output import print_text
from .places import described, places_called


@click.command("resume")
@leading_source("[SOURCE] [NAME]...")
@naming_sources
@with_settings(needs_key=False)
def command(settings: Settings, names: tuple[str, ...]) -> None:
    """Undo the `omnifeed pause` that had these names, and go on from where it stopped.

    Without a name, the connector resumes. Sources and tables that were paused by name stay paused.
    """
    topics = Topics(Clients(settings))
    places = places_called(settings, topics, names)
    pauses, is_confirmed = set_paused(topics, places, is_paused=False)
    if resumed := [place for place in places if not pauses.covers(place)]:
        print_text(f"Resumed: {described(settings, resumed)}.")
    if pauses.places:
        print_text(f"Still paused: {described(settings, sorted(pauses.places))}.")
    if not is_confirmed:
        print_text("No connector is publishing. The next that starts goes on.")
