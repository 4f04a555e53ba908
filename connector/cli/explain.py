"""`omnifeed explain`."""

import click

from ...feed.views.plan import UpdatePath, delta_plan, drop_as_of, position_name
from ...store.errors import UsageError
from ...store.model import WHOLE
from ..ops.browse import Browser
from ..pipeline.options import Options
from ..settings.model import Settings
from .options import json_option, leading_source, with_settings
from .output import print_json, print_text
from .views import only_view


@click.command("explain")
@leading_source("[SOURCE] VIEW")
@json_option
@with_settings()
def command(settings: Settings, names: tuple[str, ...], as_json: bool) -> None:
    """Show how VIEW is kept up to date.

    It prints the joins that run when each input changes, and marks those that are skipped when the view is first built.
    """
    if len(names) != 1:
        raise UsageError(
            f"Name one view to explain. The settings have: {', '.join(settings.views) or 'none'}."
        )
    settings = only_view(settings, names[0])
    source = settings.open_source()
    history = Browser(settings, source, WHOLE, options=Options(views_only=True)).history
    head = source.snapshot(source.head())
    (view,) = history.streams(head).values()
    assert view.path
    inputs = [f"{position_name(at)}:{head.pins[id].type.name}" for at, id in enumerate(view.path.types)]
    plan = delta_plan(len(inputs))
    dropped = drop_as_of(plan).dropped
    columns = [column.name for column in view.columns or ()]
    if as_json:
        paths = [_described(path, inputs, path in dropped) for path in plan.paths]
        print_json({"view": view.name, "inputs": inputs, "columns": columns, "paths": paths})
        return
    print_text(f"View {view.name}: {' '.join(view.path.written)}")
    print_text(f"Inputs: {', '.join(inputs)}\nColumns: {', '.join(columns)}\n")
    for path in plan.paths:
        print_text(f"Changes of {inputs[path.input]} ({'dropped' if path in dropped else 'kept'} at install)")
        print_text(_joins(path, inputs))
    print_text(
        f"\nAt install every input was empty before, so {len(dropped)} of {len(plan.paths)} paths read nothing."
    )


def _described(path: UpdatePath, inputs: list[str], is_dropped: bool) -> dict[str, object]:
    return {
        "input": inputs[path.input],
        "joins": [{"input": inputs[join.input], "strict": join.strict} for join in path.joins],
        "dropped_at_install": is_dropped,
    }


def _joins(path: UpdatePath, inputs: list[str]) -> str:
    sees = {True: "strict: as before the commit", False: "non-strict: as after it"}
    return "\n".join(f"  half join {inputs[join.input]} ({sees[join.strict]})" for join in path.joins)
