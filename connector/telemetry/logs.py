"""Logs and progress, on standard error: for people on a terminal, and as JSON lines otherwise."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import orjson

from ..secrets import scrub
from .hints import complete

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_COLOURS = {"WARNING": "33", "ERROR": "31", "CRITICAL": "31"}
_QUIET = {"apscheduler": logging.ERROR} | dict.fromkeys(
    ("httpx", "httpx2", "httpcore", "httpcore2"), logging.WARNING
)

#: Returns, for each progress bar, its label, the amount done and the total. The list is empty while idle.
Gauge = Callable[[], list[tuple[str, int, int]]]

_BARS = 10


class _Handler(logging.Handler):
    """Looks `sys.stderr` up each time, since the progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._for_people = sys.stderr.isatty()

    def emit(self, record: logging.LogRecord) -> None:
        text = scrub(complete(self.format(record), record.args or ()))
        moment = datetime.fromtimestamp(record.created, UTC)
        if self._for_people:
            colour = None if os.environ.get("NO_COLOR") else _COLOURS.get(record.levelname)
            level = f"\x1b[{colour}m{record.levelname.lower()}\x1b[0m" if colour else record.levelname.lower()
            line = f"{moment.astimezone():%H:%M:%S} {level}: {text}"
        else:
            fields = {"time": moment.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            line = orjson.dumps(fields | {"message": text.encode(errors="replace").decode()}).decode()
        # A terminal that has closed must not keep the connector from stopping cleanly.
        with suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()


@contextmanager
def logging_to_stderr(*, verbose: bool = False) -> Iterator[None]:
    root, handler = logging.getLogger(), _Handler()
    levels = _QUIET | {"omnifeed": logging.DEBUG if verbose else logging.INFO}
    levels["omnifeed.librdkafka"] = logging.DEBUG if verbose else logging.CRITICAL + 1
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


@contextmanager
def progress(gauge: Gauge, *, enabled: bool = True) -> Iterator[None]:
    """Shows progress bars on a terminal while the gauge reports work. Work that has begun is listed first."""
    if not (enabled and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    name, left = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[left]}"))
    columns = (name, BarColumn(), MofNCompleteColumn(), left, TimeRemainingColumn())
    finished = threading.Event()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        threading.Thread(
            target=_keep_showing, args=(bar, gauge, finished), name="progress", daemon=True
        ).start()
        try:
            yield
        finally:
            finished.set()


def _keep_showing(bar: Progress, gauge: Gauge, finished: threading.Event) -> None:
    tasks: dict[str, TaskID] = {}
    while not finished.wait(0.2):
        begun_first = sorted(gauge(), key=lambda work: not work[1])
        shown = {what: (done, total) for what, done, total in begun_first[:_BARS]}
        for what in tasks.keys() - shown.keys():
            bar.remove_task(tasks.pop(what))
        for what, (done, total) in shown.items():
            if what not in tasks:
                label = what if what.isprintable() else ascii(what)
                tasks[what] = bar.add_task(label, total=None, completed=done, left="")
            left = f"{total - done:,} left" if total > done else ""
            bar.update(tasks[what], completed=done, total=total or None, left=left)
