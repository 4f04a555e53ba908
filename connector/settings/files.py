"""Values that come from files, as `${file:PATH}`, and the logins that read their files again."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...store.errors import UsageError
from ...store.login import Login
from ..secrets import keep_secret, retire_secret

log = logging.getLogger("omnifeed")

#: The settings that are read again after a refusal. No other may change in a run: a new `hash_key` would change rows.
LOGINS = ("source.token", "source.storage_options", "kafka.client", "schema_registry")
MAX_CHARACTERS = 1 << 20
# Checkpoints, caches and schema ids belong to one service, so a renewed login must not lead to another.
_ADDRESS_OPTION = re.compile(r"(^|_)(url|endpoint)($|_)")
_SHORTEST_SECRET_LINE = 16


class FromFiles(str):
    """A value as it was written. Its `parts` are text, and the files whose contents go in between."""

    parts: Sequence[str | Path] = ()


def with_contents(value: Any, contents: Mapping[Path, str]) -> Any:
    if isinstance(value, FromFiles):
        return "".join(contents[part] if isinstance(part, Path) else part for part in value.parts)
    if isinstance(value, dict):
        return {key: with_contents(item, contents) for key, item in value.items()}
    if isinstance(value, list):
        return [with_contents(item, contents) for item in value]
    return value


def read_files(value: Any, key: str = "") -> dict[Path, str]:
    """The contents of each file that a setting, or a map of settings, refers to."""
    return {path: _read(path, setting) for setting, path in _references(value, key)}


def _references(value: Any, key: str) -> Iterator[tuple[str, Path]]:
    if isinstance(value, FromFiles):
        yield from ((key, part) for part in value.parts if isinstance(part, Path))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _references(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _references(item, key)


def _read(path: Path, key: str) -> str:
    subject = f"{key} uses the file {path}"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{subject}, which cannot be read: {error.strerror}. Check the path.") from None
    except ValueError:
        raise UsageError(f"{subject}, which is not UTF-8 text. Save the file as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{subject}, which has over {MAX_CHARACTERS:,} characters. Is it the right file?")
    if "\0" in text:
        raise UsageError(f"{subject}, which is not UTF-8 text. Save the file as UTF-8.")
    if not text.strip():
        raise UsageError(f"{subject}, which is empty. Write the value into it.")
    text = text.rstrip("\n")
    for secret in _secrets_in(text):
        keep_secret(secret)
    return text


def _secrets_in(text: str) -> set[str]:
    """A library may quote one line of a key, or all of it with its line breaks escaped."""
    lines = {line.strip() for line in text.splitlines()}
    return {text, text.strip(), *(line for line in lines if len(line) >= _SHORTEST_SECRET_LINE)}


def open_logins(
    tree: Mapping[str, Any], contents: Mapping[Path, str], parse: Callable[[str, Any], Any]
) -> dict[str, Login[Any]]:
    """The logins in `tree` that use files. `parse` validates one setting, and returns its value."""
    logins: dict[str, Login[Any]] = {}
    for key in LOGINS:
        section, _, name = key.rpartition(".")
        written = (tree.get(section, {}) if section else tree).get(name)
        if own := {path: contents[path] for _, path in _references(written, key)}:
            files = _LoginFiles(key, written, own, parse)
            logins[key] = Login(files.value, files.read)
    return logins


class _LoginFiles:
    def __init__(
        self, key: str, written: Any, contents: Mapping[Path, str], parse: Callable[[str, Any], Any]
    ) -> None:
        self._key, self._written, self._contents, self._parse = key, written, contents, parse
        self.value = parse(key, with_contents(written, contents))
        self._problem = ""

    def read(self) -> Any:
        """The newest value. The last one stays if a file is unusable, as it is for a moment while it is rewritten."""
        try:
            contents = read_files(self._written, self._key)
            if contents != self._contents:
                self._adopt(contents)
        except UsageError as error:
            if str(error) != self._problem:
                log.warning("Cannot renew a login. %s", error)
            self._problem = str(error)
        return self.value

    def _adopt(self, contents: Mapping[Path, str]) -> None:
        value = self._parse(self._key, with_contents(self._written, contents))
        if isinstance(value, dict):
            value |= {name: old for name, old in self.value.items() if _ADDRESS_OPTION.search(name)}
        old, new = (set().union(*map(_secrets_in, each.values())) for each in (self._contents, contents))
        for secret in old - new:
            retire_secret(secret)
        self.value, self._contents, self._problem = value, contents, ""
        log.info("The login was refused, and the files of %s have changed. Trying the new one.", self._key)
