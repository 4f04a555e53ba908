"""Reads the YAML of a settings file or a `--set` value into plain text, lists and maps.

Scalars stay text until a setting's own type reads them, so a type named `On` or a password
`0123` is not taken for a boolean or a number.
"""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from ...store.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 50_000
_NULLS = ("", "~", "null")
_LAYOUT = re.compile(r"^[ \xa0-]*([\w.-]+:[ \xa0]*)?", re.MULTILINE)
_HINTS = (
    ("\\t", "Indent with spaces, not tabs."),
    ("`", "Remove any Markdown fence, and put quotes round text that starts with a backtick."),
    ("", "Put quotes round text with * : # or {."),
)


def read_file(path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the settings file {path}: {error.strerror}. Check the path."
        ) from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Is it the settings file?")
    return parse_yaml(_decode(data, path), path)


def _decode(data: bytes, path: str) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    else:
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8 text. Save the file as UTF-8.") from error
    # Text that was copied from a web page is often laid out with no-break spaces.
    return _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text.removesuffix("\x1a"))


def parse_yaml(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = next(hint for sign, hint in _HINTS if sign in str(problem))
        raise UsageError(
            f"{where} is not valid YAML{place}: {problem or 'it holds a control character'}. {hint}"
        ) from None
    if len(documents) > 1:
        raise UsageError(
            f"{where} holds {len(documents)} YAML documents. Give each connector a file of its own."
        )
    return _Converter(where).convert(documents[0], 0) if documents else None


def _check_size(text: str, where: str) -> None:
    depth = count = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_large(where)


def _too_large(where: str) -> UsageError:
    return UsageError(
        f"{where} is nested more than {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values. Simplify it."
    )


class _Converter:
    """Counts as it goes, since a few aliases can stand for a great many values."""

    def __init__(self, where: str) -> None:
        self._where, self._count = where, 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise _too_large(self._where)
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value.lower() in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = f"Line {key.start_mark.line + 1} of {self._where}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{line} has a key that is not text. Put quotes round it.")
            if key.value in own:
                raise UsageError(f"{line} sets {key.value!r} a second time. Keep one of the two.")
            converted = self.convert(value, depth + 1)
            if key.value == "<<" and isinstance(converted, dict):
                merged |= converted
            else:
                own[key.value] = converted
        return merged | own
