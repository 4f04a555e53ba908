"""Completes the commands that errors suggest with this invocation's own source and settings, ready to be pasted.

A pasted command must do what the advice says, so none is given where this invocation's arguments would defeat it.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...store.remedies import Command

_MAY_BE_SECRET = re.compile(
    r"token|hash.?key|client|storage.?options|registry|^(source|select|kafka)\s*=", re.I
)
_REFERENCE = re.compile(r"\$\{[^}]+\}")  # It names a secret, and holds none.
_LEFT_OUT = "=..."


@dataclass(frozen=True)
class _Invocation:
    source: str | None
    options: Mapping[str, str]
    assignments: tuple[str, ...]
    connector: str | None = None


_invocation = _Invocation(None, {}, ())


def remember(source: str | None, options: Mapping[str, str | None], assignments: Sequence[str]) -> None:
    global _invocation
    given = {flag: value for flag, value in options.items() if value}
    _invocation = _Invocation(source, given, tuple(map(_without_secret, assignments)))


def remember_name(connector: str) -> None:
    """A default name holds the branch, so a command for another branch must spell the name out."""
    global _invocation
    _invocation = replace(_invocation, connector=connector)


def complete(text: str, about: Iterable[object]) -> str:
    """Appends the command that the text suggests, with this invocation's arguments filled in.

    `about` are the values from which the text was made. One may be a command, or an error that suggests one.
    """
    command = next(filter(None, map(_suggested_by, about)), None)
    if command is None or (command.needs_new_settings and _invocation.assignments):
        return text
    arguments = _arguments(command)
    if not arguments:
        return text
    if any(argument.endswith(_LEFT_OUT) for argument in arguments):
        text += " Secrets are shown as ..., so put them back before you run it."
    return (
        f"{text} The whole command: {shlex.join(['omnifeed', command.name, *arguments, *command.arguments])}"
    )


def _suggested_by(value: object) -> Command | None:
    # `store` loads Lance, which must wait until the entry point has set its variables.
    from ...store.errors import OmnifeedError
    from ...store.remedies import Command

    if isinstance(value, OmnifeedError):
        return value.command
    return value if isinstance(value, Command) else None


def _arguments(command: Command) -> list[str]:
    """This invocation's arguments, less those that the suggestion gives a value of its own."""
    source, options, own = _invocation.source, dict(_invocation.options), command.arguments
    replaced = {word.partition("=")[0] for word in own}
    if "--branch" in own:
        if _invocation.connector is None:
            return []
        replaced.add("source.branch")
        options["--name"] = _invocation.connector
    if source and command.name == "resnapshot" and "/" not in source:
        source = f"./{source}"  # A bare name could be taken for a table's.
    arguments = [source] if source else []
    for flag, value in options.items():
        if flag not in replaced:
            arguments += [flag, value]
    for assignment in _invocation.assignments:
        if assignment.partition("=")[0] not in replaced:
            arguments += ["--set", assignment]
    return arguments


def _without_secret(assignment: str) -> str:
    key, _, value = assignment.partition("=")
    is_secret = _MAY_BE_SECRET.search(f"{key}=") and not _REFERENCE.fullmatch(value)
    return key + _LEFT_OUT if is_secret else assignment
