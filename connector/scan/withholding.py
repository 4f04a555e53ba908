"""Keeps the values of a table that hides something out of the errors that reading it can raise.

A library's message can quote any value, so it is dropped whole, and never searched for what to remove.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...feed.sort.keys import BadKey
from ...store.errors import Gap, Halt, OmnifeedError, Reason, Unreachable
from ...store.model import Commit

_NOT_ERRORS = (KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError)
# These are told apart by a status or an error number, and are about the storage and not the rows.
_ABOUT_STORAGE = (Reason.DENIED, Reason.SCRATCH, Reason.SETTINGS, Reason.LIMIT)


@contextmanager
def withholding_values(source: str, commit: Commit, *, if_hidden: bool) -> Iterator[None]:
    try:
        yield
    except _NOT_ERRORS:
        raise
    except BaseException as error:  # A Rust panic in Lance is not an `Exception`.
        replacement = _without_values(error, f"{source} at commit {commit.id}") if if_hidden else error
        if replacement is error:
            raise
        raise replacement from None


def _without_values(error: BaseException, what: str) -> BaseException:
    if isinstance(error, BadKey):
        return error.without_key()
    library_error = _library_error(error)
    if library_error is None or (isinstance(error, Halt) and error.reason in _ABOUT_STORAGE):
        return error
    failure = f"Reading {what} failed with {_described(library_error)}. Its text is left out, since the table hides some values."
    if isinstance(error, Gap):
        return type(error)(f"A file that is needed to read {what} no longer exists, as after a cleanup.")
    if isinstance(error, Unreachable):
        return Unreachable(f"{failure} Check the storage, then try again.")
    return Halt(
        error.reason if isinstance(error, Halt) else Reason.CORRUPT,
        f"{failure} To see it, read that version with pylance. If a file is damaged, restore it from a backup; "
        "the position has not moved.",
    )


def _library_error(error: BaseException | None) -> BaseException | None:
    """The error that is not omnifeed's own, if this one is or was made from one."""
    while isinstance(error, OmnifeedError):
        error = error.__cause__
    return error


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    place = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"
