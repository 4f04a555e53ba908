"""The errors that omnifeed raises. Every message names the cause and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from typing import Any, Self

from .remedies import RESET, Advice, Audience, Command, CommandTarget, Remedy, Way, reset_to_snapshot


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
    """The root of every error that omnifeed raises on purpose.

    Its text is the `statement` of what is wrong, followed by the `remedy` in words for the `audience`. A next step
    that suits every reader, and names no command, may simply be part of the statement.
    """

    def __init__(self, statement: str, remedy: Remedy | None = None) -> None:
        super().__init__(statement)
        self.remedy, self.audience = remedy, Audience()

    def __str__(self) -> str:
        return f"{self.statement} {self.remedy.words(self.audience)}" if self.remedy else self.statement

    @property
    def statement(self) -> str:
        return super().__str__()

    @property
    def command(self) -> Command | None:
        """The command that its text suggests."""
        return self.remedy.command(self.audience) if self.remedy else None

    def at(self, place: str) -> Self:
        """The same error and remedy, with where it happened in front."""
        located = type(self).__new__(type(self), f"{place}: {self.statement}")
        located.__dict__.update(self.__dict__)
        return located

    def narrow_to(self, target: CommandTarget) -> None:
        """Has the commands that it suggests leave the rest of the connector alone."""
        self.audience = replace(self.audience, target=target)

    def rule_out(self, *ways: Way) -> None:
        self.audience = replace(self.audience, ruled_out=self.audience.ruled_out.union(ways))

    def rule_out_kafka(self) -> None:
        """For a reader whose position is not in Kafka, and whom no command can therefore help."""
        self.audience = replace(self.audience, has_kafka=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling calls the constructor with the message alone, and many subclasses take more.
        return _without_init, (type(self), self.args), self.__dict__


def _without_init(cls: type[OmnifeedError], args: tuple[Any, ...]) -> OmnifeedError:
    return cls.__new__(cls, *args)


@contextmanager
def without_kafka() -> Iterator[None]:
    """Has the errors that pass through it advise a consumer that keeps its own position."""
    try:
        yield
    except OmnifeedError as error:
        error.rule_out_kafka()
        raise


@contextmanager
def only_looking() -> Iterator[None]:
    """Has the errors that pass through it advise a reader of single commits, who has no position to move."""
    try:
        yield
    except OmnifeedError as error:
        error.audience = replace(error.audience, has_kafka=False, follows=False)
        raise


class UsageError(OmnifeedError):
    """The arguments or the settings are wrong."""


class NoSource(UsageError):
    """There is no graph or table at the given place."""


class NoBranch(UsageError):
    """The source has no branch of the given name."""


class Unreachable(OmnifeedError):
    """A service did not answer. Trying again may work."""

    #: False for an outage that no source can escape, so that setting one of them aside would not help.
    may_be_one_source = True


class Halt(OmnifeedError):
    """Going on could lose or falsify a change, so an operator must act."""

    def __init__(self, reason: Reason, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(message, remedy)
        self.reason = reason


class Gap(Halt):
    """A version that is needed no longer exists."""

    def __init__(self, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(Reason.GAP, message, remedy)


class Replaced(Gap):
    """A plain table was dropped, or dropped and recreated, so its history is gone."""


class NotServed(Gap):
    """A server cannot give these rows or changes. Nothing is lost: whole tables can be read at its `anchor()`."""


def scratch_full(what: str) -> Halt:
    return Halt(Reason.SCRATCH, f"{what}. Free some space there, or set TMPDIR to a larger volume.")


def corrupt(what: str) -> Halt:
    return Halt(
        Reason.CORRUPT, f"{what}. Restore the damaged file from a backup; the position has not moved."
    )


def diverged(commit: str, branch: str, source: str) -> Halt:
    return Halt(
        Reason.DIVERGED,
        f"Commit {commit} is not in the history of branch {branch} of {source}; was it restored from an "
        "older backup?",
        Advice("To publish all current rows again, run ", RESET, "."),
    )


def another_graph(root: str) -> Halt:
    return Halt(
        Reason.OTHER_SOURCE,
        f"Another graph has taken the place of the one at {root}.",
        Advice(
            "Restore the original graph, or run ",
            RESET,
            " to follow the new one.",
            without_kafka="Restore the original graph, or follow the new one.",
        ),
    )


def branch_deleted(branch: str, source: str) -> Halt:
    return Halt(
        Reason.BRANCH_DELETED,
        f"Branch {branch} of {source} was deleted.",
        Advice(
            "Retire this connector, or move its topics to another branch, "
            "such as main: write its name and the new source.branch in the settings, and run ",
            reset_to_snapshot("--branch", "main"),
            ".",
            without_kafka="Set source.branch to another branch, such as main.",
        ),
    )


def branch_recreated(branch: str, source: str) -> Halt:
    return Halt(
        Reason.BRANCH_RECREATED,
        f"Branch {branch} of {source} was deleted and made again, so it has another history.",
        Advice("Follow the new one with ", RESET, "."),
    )
