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
@click.option("--write-docs", is_flag=True, help="Put the stored results and their plots into docs/.")
@click.option(
    "--size",
    "sizes",
    type=(click.Choice([name for name, size in vars(FULL).items() if isinstance(size, int)]), int),
    multiple=True,
    metavar="NAME NUMBER",
    help="Replace one of the numbers in sizes.py.",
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
        chosen = replace(QUICK if quick else FULL, **dict(sizes))
        run([name for name in CASES if name in (names or CASES)], chosen, results)
    if write_docs:
        publish(results, DOCS)


def run(names, sizes, results):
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
            results.save(name, rows, seconds := time.monotonic() - started)
            report.show(f"\n{name} ({seconds:.0f} s)", rows)
    if failed:
        raise click.ClickException(f"These cases failed, and have no results now: {' '.join(failed)}.")


def publish(results, folder):
    """Rewrites each section of the page whose cases all have results."""
    from benchmarks import plots  # Only this needs matplotlib.

    stored = results.load()
    for section, names in SECTIONS.items():
        if missing := [name for name in names if name not in stored]:
            print(
                f"The section {section} stays as it is. To rewrite it, run: {' '.join(missing)}",
                file=sys.stderr,
            )
            continue
        cases = [stored[name] for name in names]
        report.write_tables(folder / "performance.md", section, cases)
        if section == "graphs":
            plots.draw(folder, [row for case in cases for row in case["rows"]])


if __name__ == "__main__":
    main()
