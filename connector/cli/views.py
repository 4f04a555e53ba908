"""The --view option."""

import click

from ...store.errors import UsageError
from ..settings.model import Settings
from .options import called

view_option = click.option(
    "--view", metavar="NAME", help="Print only this view. It must be defined in the settings."
)


def only_view(settings: Settings, name: str | None) -> Settings:
    """The settings without the other views, and without `select.types`, which may name them."""
    if name is None:
        return settings
    alike = called(name, settings.views)
    if len(alike) != 1:
        known = f"Choose from: {', '.join(settings.views)}." if settings.views else "Define it under `views`."
        raise UsageError(f"The settings have no view {name!r}. {known}")
    select = settings.select.model_copy(update={"types": ()})
    return settings.with_views(alike).model_copy(update={"select": select})
