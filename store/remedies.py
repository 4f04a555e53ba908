"""What to do about an error, as a value.

Whoever raises an error knows what would help, but not who will read it: the operator of a connector or a consumer
without Kafka, about a whole source or one of its tables. So the layers above say that in the error's `Audience`, and
the remedy is put into words for it only when the error is shown.
"""

from __future__ import annotations

import re
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import Enum, auto

# From any earlier start, it would come to the same commit again.
_START_AGAIN = (
    "Without Kafka, drop what the consumer holds, and start again without the state file or position, "
    "if it has one, and with `start: snapshot`."
)
_READ_LATER_COMMITS = "Earlier commits stay as they are, so read only later ones."


@dataclass(frozen=True)
class CommandTarget:
    """The part of a connector that a command is to act on. The default is all of it."""

    table: str | None = None
    source: str | None = None  # One of many.

    def __str__(self) -> str:
        return "/".join(filter(None, (self.source, self.table)))


class Way(Enum):
    """A way past an error that does not work for every stream."""

    DEAD_LETTER = auto()
    KEEP_ONE = auto()
    BRIDGE = auto()


@dataclass(frozen=True)
class Audience:
    has_kafka: bool = True
    follows: bool = True  # False for one who only looks at some commits.
    target: CommandTarget = CommandTarget()
    ruled_out: frozenset[Way] = frozenset()


@dataclass(frozen=True)
class Command:
    """A command line, without the source and the settings."""

    name: str
    arguments: tuple[str, ...] = ()
    #: Whether a setting must be changed first, so that the present ones are of no use to it.
    needs_new_settings: bool = False

    @property
    def needs_kafka(self) -> bool:
        return self.name in ("reset", "resnapshot")

    def narrowed_to(self, target: CommandTarget) -> Command:
        """The same command, leaving alone what is outside the target."""
        if not str(target):
            return self
        if self.name == "reset":
            return replace(
                self, arguments=("--source" if target.source else "--table", str(target), *self.arguments)
            )
        if self.name == "resnapshot" and not self.arguments:
            return replace(self, arguments=(str(target),))
        return self

    def __str__(self) -> str:
        return f"`{shlex.join(['omnifeed', self.name, *self.arguments])}`"


def reset_to_snapshot(*options: str, needs_new_settings: bool = False) -> Command:
    return Command("reset", ("--to", "snapshot", *options), needs_new_settings)


RESET = reset_to_snapshot()
BRIDGE = Command("reset", ("--to", "now", "--bridge"))
RESNAPSHOT = Command("resnapshot")
LOG = Command("log")

#: Sentences, in pieces of text and the commands between them.
Wording = tuple[str | Command, ...]


class Remedy(ABC):
    @abstractmethod
    def wording(self, audience: Audience) -> Wording: ...

    def words(self, audience: Audience) -> str:
        return "".join(map(str, self._narrowed(audience)))

    def command(self, audience: Audience) -> Command | None:
        """The last command that it suggests."""
        commands = [piece for piece in self._narrowed(audience) if isinstance(piece, Command)]
        return commands[-1] if commands else None

    def _narrowed(self, audience: Audience) -> list[str | Command]:
        return [
            piece.narrowed_to(audience.target) if isinstance(piece, Command) else piece
            for piece in self.wording(audience)
        ]


class Advice(Remedy):
    """Fixed sentences. If they need Kafka, a reader without it is told `without_kafka`, and how to go on."""

    def __init__(self, *pieces: str | Command, without_kafka: str = "") -> None:
        self._pieces, self._without_kafka = pieces, without_kafka

    def wording(self, audience: Audience) -> Wording:
        needs_kafka = any(isinstance(piece, Command) and piece.needs_kafka for piece in self._pieces)
        if audience.has_kafka or not needs_kafka:
            return self._pieces
        then = _START_AGAIN if audience.follows else _READ_LATER_COMMITS
        return (f"{self._without_kafka} {then}".lstrip(),)


@dataclass(frozen=True)
class Relayed(Remedy):
    """The message of another process, which reaches this one only as text."""

    message: str

    def wording(self, audience: Audience) -> Wording:
        return (self.message,)

    def command(self, audience: Audience) -> Command | None:
        quoted = re.findall(r"`omnifeed (reset|resnapshot|log|branches)\b([^`]*)`", self.message)
        if not quoted:
            return None
        name, arguments = quoted[-1]
        try:
            return Command(name, tuple(shlex.split(arguments)))
        except ValueError:  # A backtick in a table's name has cut it short.
            return None


@dataclass(frozen=True)
class GoOnAfterGap(Remedy):
    """`can_read_back` says whether what was published can be compared with the source."""

    can_read_back: bool

    def wording(self, audience: Audience) -> Wording:
        loss = "The single changes in between cannot be recovered."
        if not (self.can_read_back and audience.has_kafka):
            return (f"Set `on_gap: resnapshot` to go on from the current rows. {loss}",)
        return (
            "Set `on_gap: resnapshot` to publish all current rows again, or `on_gap: diff` to publish "
            "only those that differ from the topic. To do that just once, run ",
            RESNAPSHOT,
            f". {loss}",
        )


@dataclass(frozen=True)
class CorrectTheRow(Remedy):
    """For a row that cannot be published. `setting` is the one under which the connector would go on past it."""

    setting: Way

    def wording(self, audience: Audience) -> Wording:
        if Way.BRIDGE in audience.ruled_out:
            then = "publish all current rows again with ", RESET
        else:
            then = "publish the net changes with ", BRIDGE
        correct = Advice(
            "Correct or delete the row, then ", *then, ".", without_kafka="Correct or delete the row."
        ).wording(audience)
        if self.setting in audience.ruled_out:
            return correct
        return (f"{_SETTINGS[self.setting]} Otherwise: ", *correct)


@dataclass(frozen=True)
class KeepOneRow(Remedy):
    """For a key that was repeated in a version that has been published, which correcting a row cannot undo."""

    def wording(self, audience: Audience) -> Wording:
        if Way.KEEP_ONE not in audience.ruled_out:
            return (_SETTINGS[Way.KEEP_ONE],)
        once = "Leave one row for each key"
        return Advice(
            f"{once}, then publish all current rows again with ", RESET, ".", without_kafka=f"{once}."
        ).wording(audience)


_SETTINGS = {
    Way.KEEP_ONE: "To go on with one of each key's rows, set `on_duplicate_key: keep_one`.",
    Way.DEAD_LETTER: "To go on without such rows, set `on_bad_row: dead_letter`.",
}
