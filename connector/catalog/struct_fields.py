"""The fields inside a column, as the name of its type lists them. So a checkpoint is enough to bind a rule to one."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

import orjson

from ...feed.structs import Path

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rf"{_QUOTED}|[<>(),\[\]]")
_FIELD = re.compile(rf"({_QUOTED}): (.*)", re.DOTALL)


@lru_cache(maxsize=1024)
def fields_of(type: str) -> tuple[tuple[str, str], ...]:
    """The name and type of each field of a struct, or of the structs in a list or a map. Other types have none."""
    word, parts = _split(type)
    if word == "struct":
        return tuple((orjson.loads(found[1]), found[2]) for found in map(_FIELD.fullmatch, parts) if found)
    return tuple(field for part in parts for field in fields_of(part)) if word in ("list", "map") else ()


def _split(type: str) -> tuple[str, list[str]]:
    """`map<a, b>` is `map`, with the parts `a` and `b`."""
    word, _, inner = type.partition("<")
    parts, start, depth = list[str](), 0, 0
    for token in _TOKEN.finditer(inner):
        depth += (token[0] in "<([") - (token[0] in ">)]")
        if depth < 0 or (depth == 0 and token[0] == ","):
            parts.append(inner[start : token.start()])
            start = token.end() + 1
    return word, parts


def paths_in(type: str) -> Iterator[Path]:
    """Every field at any depth, each before those inside it."""
    for name, inner in fields_of(type):
        yield (name,)
        yield from ((name, *path) for path in paths_in(inner))


def type_without(type: str, paths: Collection[Path]) -> str:
    if not paths or not fields_of(type):
        return type
    word, parts = _split(type)
    if word != "struct":
        return f"{word}<{', '.join(type_without(part, paths) for part in parts)}>"
    kept = [
        f"{orjson.dumps(name).decode()}: {type_without(inner, [p[1:] for p in paths if p[0] == name])}"
        for name, inner in fields_of(type)
        if (name,) not in paths
    ]
    return f"struct<{', '.join(kept)}>" if kept else "null"
