"""`python -m benchmarks`."""

import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import click
import pytest

from benchmarks import report
from benchmarks.authors import has_engine
from benchmarks.bench import Bench
from benchmarks.cases import CASES, SECTIONS
from benchmarks.graphs import cache_folder
from benchmarks.results import Results
from benchmarks.sizes import FULL, QUICK

DOCS = Path(__file__).resolve().parents[1] / "docs"
_LIST = "\n".join(f"{name:<26}{case.__doc__.splitlines()[0]}" for name, case in CASES.items())


@click.command(epilog=f"\b\n{_LIST}")
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@click.option("--quick", is_flag=True, help="Small sizes, which only show that a case runs.")
@click.option("--write-docs", is_flag=True, help="Replace all results in docs/ by the stored ones.")
@click.option(
    "--size",
    "sizes",
    type=(click.Choice(list(vars(FULL))), str),
    multiple=True,
    metavar="NAME NUMBER",
    help="Replace one of the sizes in sizes.py, as in `repeats 1` or `table_rows 10000,100000,1000000`.",
)
def main(names, quick, write_docs, sizes):
    """Runs the named cases, or all, and stores their results. With --write-docs, runs only those named.

    BENCH_DIR is the folder for graphs and results. OMNIGRAPH_BIN and OMNIGRAPH_SERVER_BIN name the
    engine's binaries, and TEST_KAFKA_BROKERS a broker that is running already.
    """
    if quick and write_docs:
        raise click.UsageError("The figures of --quick are not for the docs. Leave out one of the two.")
    results = Results(cache_folder() / ("results-quick.json" if quick else "results.json"))
    if names or not write_docs:
        chosen = replace(QUICK if quick else FULL, **{name: _size(name, text) for name, text in sizes})
        run(names or CASES, chosen, results, [f"{name} {text}" for name, text in sizes])
    if write_docs:
        publish(results, DOCS)


def _size(name, text):
    try:
        return tuple(map(int, text.split(","))) if isinstance(getattr(FULL, name), tuple) else int(text)
    except ValueError:
        raise click.UsageError(f"--size {name} takes whole numbers, as it has in sizes.py.") from None


def run(names, sizes, results, replaced=()):
    if not has_engine():
        print("Without OMNIGRAPH_BIN and OMNIGRAPH_SERVER_BIN the engine is left out.", file=sys.stderr)
    failed = []
    with Bench(sizes) as bench:
        for name in names:
            started = time.monotonic()
            try:
                rows = list(CASES[name](bench))
            except (Exception, pytest.skip.Exception):  # The tests' helpers skip when a tool is missing.
                traceback.print_exc()
                results.forget(name)
                failed.append(name)
                continue
            results.save(name, rows, seconds := time.monotonic() - started, replaced)
            report.show(f"\n{name} ({seconds:.0f} s)", rows)
    if failed:
        raise click.ClickException(f"These cases failed, and have no results now: {' '.join(failed)}.")


def publish(results, folder):
    """Rewrites the page's results with those that are stored. It names the cases that have none."""
    from benchmarks import plots  # Only this needs matplotlib.

    stored = results.load()
    sections = {section: {name: stored.get(name) for name in names} for section, names in SECTIONS.items()}
    rows = [row for name in CASES if name in stored for row in stored[name]["rows"]]
    report.write_results(folder / "performance.md", sections, plots.draw(folder, rows))


if __name__ == "__main__":
    main()
