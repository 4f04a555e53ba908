"""Parses YAML into strings, lists and dictionaries.

Every scalar stays a string, so a type named `On` or a password `0123` is not read as a boolean or a number.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from ...store.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 50_000
_NULLS = ("", "~", "null")
# Text that was copied from a web page often has no-break spaces in its indentation and after its keys.
_LAYOUT = re.compile(r"^[ \xa0-]*([\w.-]+:[ \xa0]*)?", re.MULTILINE)
_HINTS = (
    ("\\t", "Indent with spaces, not tabs."),
    ("`", "Remove any Markdown fence, and quote any value that starts with a backtick."),
    ("", "Quote any value that contains * : # [ or {."),
)


def read_file(path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Is it the settings file?")
    try:
        text = Reader(data).prefix(len(data)).removesuffix("\0")  # The reader marks the end with a NUL.
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UsageError(
            f"Line {line} of {path} is not UTF-8 text, or has a control character. Save the file as UTF-8."
        ) from None
    return parse_yaml(_LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text.lstrip("\ufeff")), path)


def parse_yaml(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
    except yaml.YAMLError as error:
        raise _invalid(error, where) from None
    if len(documents) > 1:
        raise UsageError(f"{where} has {len(documents)} YAML documents. Use one file for each connector.")
    return _Converter(where).convert(documents[0], 0) if documents else None


def _invalid(error: yaml.YAMLError, where: str) -> UsageError:
    """PyYAML's own message repeats the line and quotes words from it. Either may be a password."""
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or ""
    place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    hint = next(hint for sign, hint in _HINTS if sign in problem)
    cause = re.sub(r" '[^' <]*\w[^' ]*'", "", problem) or "it contains a control character"
    return UsageError(f"{where} is not valid YAML{place}: {cause}. {hint}")


def _check_size(text: str, where: str) -> None:
    depth = count = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_large(where)


def _too_large(where: str) -> UsageError:
    return UsageError(f"{where} is nested more than {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values.")


def _text(node: yaml.ScalarNode) -> str:
    """JSON escapes an emoji as a surrogate pair, which PyYAML leaves as two characters."""
    return node.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


class _Converter:
    """Converts YAML nodes. It checks the limits again, because a few aliases can expand to many values."""

    def __init__(self, where: str) -> None:
        self._where, self._count = where, 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise _too_large(self._where)
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value.lower() in _NULLS else _text(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        """A mapping's own keys override those that `<<` merges into it."""
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = f"Line {key.start_mark.line + 1} of {self._where}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{line} has a key that is not text. Quote the key.")
            if _text(key) in own:
                raise UsageError(f"{line} sets {key.value!r} a second time. Keep one of the two.")
            converted = self.convert(value, depth + 1)
            if key.value == "<<" and isinstance(converted, dict):
                merged |= converted
            else:
                own[_text(key)] = converted
        return merged | own
