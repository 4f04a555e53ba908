"""The errors that omnifeed raises. Every message names the cause and the next step."""

from enum import StrEnum
from typing import Any


class Reason(StrEnum):
    """Why a connector needs an operator: the `reason` label of `omnifeed_halted`."""

    GAP = "gap"
    SCHEMA_CHANGE = "schema_change"
    OVERSIZED = "oversized"
    UNENCODABLE = "unencodable"
    NO_SOURCE = "no_source"
    OTHER_SOURCE = "other_source"
    DIVERGED = "diverged"
    BRANCH_DELETED = "branch_deleted"
    BRANCH_RECREATED = "branch_recreated"
    UNKNOWN_FORMAT = "unknown_format"
    CORRUPT = "corrupt"
    AUDIT = "audit"
    BAD_KEY = "bad_key"
    TOPIC = "topic"
    CHECKPOINT = "checkpoint"
    DENIED = "denied"
    SCRATCH = "scratch"
    LIMIT = "limit"
    SETTINGS = "settings"


class OmnifeedError(Exception):
    """The root of every error that omnifeed raises on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling calls the constructor with the message alone, and many subclasses take more.
        return _without_init, (type(self), self.args), self.__dict__


def _without_init(cls: type[OmnifeedError], args: tuple[Any, ...]) -> OmnifeedError:
    return cls.__new__(cls, *args)


class UsageError(OmnifeedError):
    """The arguments or the settings are wrong."""


class NoSource(UsageError):
    """There is no graph or table at the given place."""


class NoBranch(UsageError):
    """The source has no branch of the given name."""


class Unreachable(OmnifeedError):
    """A service did not answer. Trying again may work."""


class Halt(OmnifeedError):
    """Going on could lose or falsify a change, so an operator must act."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Gap(Halt):
    """A version that is needed no longer exists."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.GAP, message)


class Replaced(Gap):
    """A plain table was dropped, or dropped and recreated, so its history is gone."""


class NotServed(Gap):
    """A server cannot give these rows or changes. Nothing is lost: whole tables can be read at its `anchor()`."""


def corrupt(what: str) -> Halt:
    return Halt(
        Reason.CORRUPT, f"{what}. Restore the damaged file from a backup; the position has not moved."
    )


def diverged(commit: str, branch: str, source: str) -> Halt:
    return Halt(
        Reason.DIVERGED,
        f"Commit {commit} is not in the history of branch {branch} of {source}; was it restored from an "
        "older backup? To publish all current rows again, run `omnifeed reset --to snapshot`.",
    )


def another_graph(root: str) -> Halt:
    return Halt(
        Reason.OTHER_SOURCE,
        f"Another graph has taken the place of the one at {root}. Restore the original graph, "
        "or run `omnifeed reset --to snapshot` to follow the new one.",
    )


def branch_deleted(branch: str, source: str) -> Halt:
    return Halt(
        Reason.BRANCH_DELETED,
        f"Branch {branch} of {source} was deleted. Retire this connector, or move its topics to another branch, "
        "such as main: write its name and the new source.branch in the settings, and run "
        "`omnifeed reset --to snapshot --branch main`.",
    )


def branch_recreated(branch: str, source: str) -> Halt:
    return Halt(
        Reason.BRANCH_RECREATED,
        f"Branch {branch} of {source} was deleted and made again, so it has another history. "
        "Follow the new one with `omnifeed reset --to snapshot`.",
    )
