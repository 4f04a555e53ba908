"""`omnifeed explain`."""

import click

from ...feed.views.plan import HalfJoin, UpdatePath, delta_plan, drop_as_of, edges_back_from, position_name
from ...store.errors import UsageError
from ...store.model import WHOLE
from ..ops.browse import Browser
from ..pipeline.options import Options
from ..settings.model import Settings
from ..state.checkpoint import ViewPath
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
    types = [head.pins[id].type.name for id in view.path.types]
    explain = _explain_path if view.path.root is None else _explain_document
    explain(view.name, view.path, types, [column.name for column in view.columns or ()], as_json)


def _explain_path(view: str, path: ViewPath, types: list[str], columns: list[str], as_json: bool) -> None:
    inputs = [f"{position_name(at)}:{type}" for at, type in enumerate(types)]
    plan = delta_plan(len(inputs))
    dropped = drop_as_of(plan).dropped
    if as_json:
        paths = [_as_json(each, inputs, each in dropped) for each in plan.paths]
        print_json({"view": view, "inputs": inputs, "columns": columns, "paths": paths})
        return
    print_text(f"View {view}: {' '.join(path.written)}")
    print_text(f"Inputs: {', '.join(inputs)}\nColumns: {', '.join(columns)}\n")
    for each in plan.paths:
        print_text(f"Changes of {inputs[each.input]} ({'dropped' if each in dropped else 'kept'} at install)")
        print_text(_joins(each, inputs))
    print_text(
        f"\nAt install every input was empty before, so {len(dropped)} of {len(plan.paths)} paths read nothing."
    )


def _explain_document(view: str, path: ViewPath, types: list[str], columns: list[str], as_json: bool) -> None:
    inputs, paths = [f"root:{types[0]}"], [UpdatePath(0, ())]
    for include, positions in path.placed_includes():
        for step, position in enumerate(positions, 1):
            inputs.append(f"{include.name}.{position_name(step)}:{types[position]}")
            back = tuple(HalfJoin(positions[edge - 1], strict=False) for edge in edges_back_from(step))
            paths.append(UpdatePath(position, back))
    if as_json:
        listed = [_as_json(each, inputs, each.input != 0) for each in paths]
        print_json({"view": view, "inputs": inputs, "columns": columns, "paths": listed})
        return
    print_text(f"View {view}: a document for each {types[0]}")
    print_text(f"Inputs: {', '.join(inputs)}\nColumns: {', '.join(columns)}\n")
    for each in paths:
        print_text(f"Changes of {inputs[each.input]}")
        print_text(_joins(each, inputs) or "  need no join to find their roots")
    print_text("\nThe documents of those roots are built before and after the commit, and compared.")
    print_text("At install only the roots are listed, and the document of each is built once.")


def _as_json(path: UpdatePath, inputs: list[str], is_dropped: bool) -> dict[str, object]:
    return {
        "input": inputs[path.input],
        "joins": [{"input": inputs[join.input], "strict": join.strict} for join in path.joins],
        "dropped_at_install": is_dropped,
    }


def _joins(path: UpdatePath, inputs: list[str]) -> str:
    sees = {True: "strict: as before the commit", False: "non-strict: as after it"}
    return "\n".join(f"  half join {inputs[join.input]} ({sees[join.strict]})" for join in path.joins)
