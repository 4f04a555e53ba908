"""Asks about many tables or files at once, since in object storage each question is a wait."""

from collections.abc import Callable, Collection
from typing import TypeVar

from . import threads

_REQUESTS_AT_ONCE = 64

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
