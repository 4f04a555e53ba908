"""Rows as tables, for the terminal and for docs/performance.md."""

import re
from math import floor, log10

from rich.console import Console
from rich.table import Table

_HEADINGS = ("Work", "omnifeed", "Peer", "Ratio (control)", "Target", "Result")
_RESULTS = re.compile("(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


def number(value):
    """Three significant digits."""
    places = 2 - floor(log10(abs(value))) if value else 0
    return f"{round(value, places):,.{min(max(places, 0), 3)}f}"


def cells(row):
    def amount(value):
        return f"{value}{'' if row.unit.startswith('%') else ' '}{row.unit}"

    peer = ratio = target = ""
    if row.peer:
        peer = f"{row.peer}: {'not run' if row.theirs is None else amount(number(row.theirs))}"
    if row.theirs is not None and row.unit in ("requests", "reads", "MB", "threads", "files"):
        ratio = f"{number(row.ours / row.theirs)}× as many"
    elif row.theirs is not None:
        ratio = f"{number(1 / row.speed)}× the time" if row.at_most else f"{number(row.speed)}× as fast"
    if ratio and row.control is not None:
        ratio += f" (±{row.control:.0%})"
    if row.at_least or row.at_most:
        target = f"at least {row.at_least:g}×" if row.at_least else f"at most {row.at_most:g}×"
    elif row.has_target:
        bound, words = (row.under, "under") if row.up_to is None else (row.up_to, "at most")
        target = f"{words} {amount(f'{bound:,.4g}')}"
    result = {True: "met", False: "**missed**", None: "not run" if row.has_target else ""}[row.met]
    return row.work, amount(number(row.ours)), peer, ratio, target, result


def show(title, rows):
    table, console = Table(*_HEADINGS, title=title, title_justify="left", box=None), Console(markup=False)
    for row in rows:
        if row.listed:
            table.add_row(*(cell.replace("`", "").replace("**", "") for cell in cells(row)))
    console.width = console.width if console.is_terminal else 220
    console.print(table)


def write_results(page, sections, pictures=()):
    """Replaces all that stands between the page's markers, so that no figure of an earlier run is left.

    `sections` has each section's cases by name, with None for one that has no results.
    """
    parts = [f"![{title}]({file})" for title, file in pictures]
    missing = []
    for section, cases in sections.items():
        missing += [name for name, case in cases.items() if case is None]
        if measured := [case for case in cases.values() if case]:
            parts += [f"### {section.capitalize()}", _conditions(measured), *_tables(measured)]
    if missing:
        parts.append(f"These cases were not run: {', '.join(f'`{name}`' for name in missing)}.")
    text, found = _RESULTS.subn(lambda _: "\n\n".join(parts) + "\n", page.read_text())
    if not found:
        raise SystemExit(f"{page} has lost the markers round its results. Put them back.")
    page.write_text(text)


def _conditions(cases):
    machines, dates = (sorted({case[key] for case in cases}) for key in ("machine", "date"))
    text = f"Measured with `make bench` on {' and '.join(dates)}, on {'; '.join(machines)}."
    replaced = sorted({size for case in cases for size in case.get("replaced", ())})
    if replaced:
        text += f" Some cases ran with other sizes: {', '.join(f'`{size}`' for size in replaced)}."
    return text


def _tables(cases):
    """A peer that was not run gets no row."""
    listed = [row for case in cases for row in case["rows"] if row.listed]
    rows = [row for row in listed if row.theirs is not None or not row.peer]
    if targets := [cells(row) for row in rows if row.has_target]:
        yield _markdown(_HEADINGS, targets)
    if others := [cells(row) for row in rows if not row.has_target]:
        yield "These have no target:"
        yield _markdown(_HEADINGS[:4], others)


def _markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *(row[: len(headings)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
