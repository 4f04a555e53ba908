"""The --view option."""

import click

from ...store.errors import UsageError
from ..settings.model import Settings

view_option = click.option("--view", metavar="NAME", help="Only this view, which the settings define.")


def only_view(settings: Settings, name: str | None) -> Settings:
    """The settings without the other views."""
    if name is None:
        return settings
    alike = (
        [name]
        if name in settings.views
        else [view for view in settings.views if view.lower() == name.lower()]
    )
    if len(alike) != 1:
        known = f"Choose from: {', '.join(settings.views)}." if settings.views else "Define it under `views`."
        raise UsageError(f"The settings have no view {name!r}. {known}")
    return settings.model_copy(update={"views": {alike[0]: settings.views[alike[0]]}})
