"""What a case finds, and the file in which the cases' findings are merged."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

ENGINE, DELTA, FULL, BARE = "OmniGraph's feed", "Lance's `delta()`", "`strategy: full`", "bare producer loop"


@dataclass(frozen=True)
class Row:
    """`ours` and `theirs` are in `unit`. A peer that could not be run has None.

    `at_least` bounds how many times as fast omnifeed is, `at_most` how many times as long it takes,
    and `under` or `up_to` its own figure. `plot` places the row in a plot: the panel, and the table's size.
    `control` is the share by which omnifeed differed from itself in the same run.
    """

    work: str
    unit: str
    ours: float
    peer: str | None = None
    theirs: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    under: float | None = None
    up_to: float | None = None
    plot: tuple[str, int | None] | None = None
    listed: bool = True
    control: float | None = None

    @property
    def has_target(self):
        return any(bound is not None for bound in (self.at_least, self.at_most, self.under, self.up_to))

    @property
    def speed(self):
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours

    @property
    def met(self):
        """None without a target, or without the peer that it names."""
        if self.under is not None:
            return self.ours < self.under
        if self.up_to is not None:
            return self.ours <= self.up_to
        if self.theirs is None or not self.has_target:
            return None
        return self.speed >= self.at_least if self.at_least else 1 / self.speed <= self.at_most


class Results:
    def __init__(self, path):
        self.path = Path(path)

    def load(self):
        """{case: its machine, date, seconds, rows, and the sizes that were replaced}"""
        cases = json.loads(self.path.read_text()) if self.path.exists() else {}
        return {name: case | {"rows": [Row(**row) for row in case["rows"]]} for name, case in cases.items()}

    def save(self, name, rows, seconds, replaced):
        today = f"{datetime.now(UTC):%Y-%m-%d}"
        case = {"machine": _machine(), "date": today, "seconds": round(seconds, 1), "rows": rows}
        self._write(self.load() | {name: case | {"replaced": replaced}})

    def forget(self, name):
        self._write({other: case for other, case in self.load().items() if other != name})

    def _write(self, cases):
        fresh = self.path.with_suffix(f".{os.getpid()}")
        fresh.write_text(json.dumps(cases, indent=1, default=asdict))
        fresh.replace(self.path)


def _machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), platform.machine()
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    software = (
        f"omnifeed {version('omnifeed')}, Python {platform.python_version()}, pylance {version('pylance')}"
    )
    return f"{cores} cores ({model}) with {memory:.0f} GiB of memory, {software}"
