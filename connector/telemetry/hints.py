"""Completes the commands that errors suggest with this invocation's own source and settings, ready to be pasted.

A pasted command must do what the advice says, so none is given where this invocation's arguments would defeat it.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

_SUGGESTED = re.compile(r"`omnifeed (reset|resnapshot|verify|status|log|branches|run|check)\b([^`]*)`")
#: Advice with this option is for another source than the one that was given.
_OTHER_SOURCE = "--against"
#: After this advice, a value that was given with `--set` is out of date.
_CHANGES_A_SETTING = "Change that setting"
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


def complete(text: str) -> str:
    """Appends the last command that the text suggests, with this invocation's arguments filled in."""
    found = _SUGGESTED.findall(text)
    if not found or _OTHER_SOURCE in found[-1][1]:
        return text
    if _CHANGES_A_SETTING in text and _invocation.assignments:
        return text
    command, rest = found[-1]
    arguments = _arguments(command, rest)
    if not arguments:
        return text
    if any(argument.endswith(_LEFT_OUT) for argument in arguments):
        text += " Secrets are shown as ..., so put them back before you run it."
    return f"{text} The whole command: omnifeed {command} {shlex.join(arguments)}{rest}"


def _arguments(command: str, rest: str) -> list[str]:
    """This invocation's arguments, less those that the suggestion gives a value of its own."""
    source, options, own = _invocation.source, dict(_invocation.options), rest.split()
    replaced = {word.partition("=")[0] for word in own}
    if "--branch" in own:
        if _invocation.connector is None:
            return []
        replaced.add("source.branch")
        options["--name"] = _invocation.connector
    if source and command == "resnapshot" and "/" not in source:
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
