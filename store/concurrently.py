"""Asks about many tables or files at once, since in object storage each question is a wait."""

from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

from . import clock, threads

_REQUESTS_AT_ONCE = 64
_PATIENCE_SECONDS = 0.25

_Name = TypeVar("_Name")
_Answer = TypeVar("_Answer")


def for_each(
    names: Collection[_Name], ask: Callable[[_Name], _Answer], *, remote: bool
) -> dict[_Name, _Answer]:
    """Each name's answer. On a disk, threads would only add to the cost."""
    if not remote or len(names) < 2:
        return {name: ask(name) for name in names}
    with threads.current().executor(_REQUESTS_AT_ONCE, "reader") as pool:
        return dict(zip(names, pool.map(ask, names), strict=True))


class Inquiry(Generic[_Name, _Answer]):
    """`for_each`, asked again and again. It can go on without a slow answer, which a later call then returns."""

    def __init__(self, *, remote: bool) -> None:
        self._remote = remote
        self._pool: Executor | None = None  # Its threads end when it is collected.
        self._asked: dict[_Name, Future[_Answer]] = {}

    def leave_slow_behind(self) -> None:
        if self._remote and self._pool is None:
            self._pool = threads.current().executor(_REQUESTS_AT_ONCE, "reader")

    def ask(self, names: Collection[_Name], ask: Callable[[_Name], _Answer]) -> dict[_Name, _Answer]:
        if self._pool is None:
            return for_each(names, ask, remote=self._remote)
        new = {name: self._pool.submit(ask, name) for name in names if name not in self._asked}
        self._asked |= new
        deadline = clock.monotonic() + _PATIENCE_SECONDS
        for answer in new.values():
            threads.current().wait_until_done(answer, max(deadline - clock.monotonic(), 0))
        done = [name for name, answer in self._asked.items() if answer.done()]
        answers = {name: self._asked.pop(name) for name in done}
        return {name: answer.result() for name, answer in answers.items()}
