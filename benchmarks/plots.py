"""The two plots of docs/performance.md. They have no background, and colours that read on light and dark."""

from collections import defaultdict

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.product import OURS
from benchmarks.report import number
from benchmarks.results import BARE, DELTA, ENGINE, FULL

_INK = "#7d8590"
_COLOURS = {OURS: "#2f81f7", ENGINE: "#db6d28", DELTA: "#2da44e", FULL: "#a371f7", BARE: _INK}
_MARKERS = {OURS: "o", ENGINE: "s", DELTA: "^", FULL: "D"}
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "omnifeed",
}


def draw(folder, rows):
    """Returns the title and the file of each plot. One for which there are no rows is deleted."""
    by_size = [row for row in rows if row.plot and row.plot[1] is not None]
    rates = [row for row in rows if row.plot and row.plot[1] is None]
    drawn = []
    for title, file, plot, own in (
        (
            "Time per one-row commit against the number of rows in the table",
            "performance-cost.svg",
            _cost,
            by_size,
        ),
        ("Throughput of omnifeed and its peers", "performance-throughput.svg", _throughput, rates),
    ):
        (folder / file).unlink(missing_ok=True)
        if any(row.theirs for row in own):
            with matplotlib.rc_context(_STYLE):
                plot(own).savefig(folder / file, transparent=True, metadata={"Date": None})
            drawn.append((title, file))
    return drawn


def _cost(rows):
    figure = Figure((8, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, work in zip(panels, ("One-row update", "One-row delete"), strict=True):
        lines = defaultdict(dict)
        for row in (row for row in rows if row.plot[0] == work):
            if row.peer != ENGINE:  # The engine's sizes are measured in another case, on other graphs.
                lines[OURS][row.plot[1]] = row.ours
            if row.theirs is not None:
                lines[row.peer][row.plot[1]] = row.theirs
        for side in (side for side in _MARKERS if side in lines):
            points = zip(*sorted(lines[side].items()), strict=True)
            axes.loglog(*points, color=_COLOURS[side], marker=_MARKERS[side], label=side.replace("`", ""))
        axes.set(title=work, xlabel="rows in the table")
        axes.grid(color=_INK, alpha=0.2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(
                major_formatter=FuncFormatter(lambda value, _: f"{value:,.10g}"), minor_locator=NullLocator()
            )
    panels[0].set(ylabel="milliseconds per commit", ylim=(min(1, panels[0].get_ylim()[0]), None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _throughput(rows):
    panels = defaultdict(dict)
    for row in rows:
        panels[f"{row.plot[0]}, {row.unit}"] |= {OURS: row.ours} | (
            {row.peer: row.theirs} if row.theirs else {}
        )
    heights = [len(bars) for bars in panels.values()]
    figure = Figure((8, 0.28 * sum(heights) + 0.45 * len(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, bars) in zip(grid, panels.items(), strict=True):
        names, colours = [side.replace("`", "") for side in bars], [_COLOURS[side] for side in bars]
        axes.bar_label(
            axes.barh(names, bars.values(), 0.7, color=colours), map(number, bars.values()), padding=4
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.12 * max(bars.values())), ylim=(len(bars) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(length=0)
    return figure
