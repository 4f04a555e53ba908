"""Parses types and properties from the text of a schema. It does no I/O and raises only `OmnifeedError`.

The server has already validated the text. So this checks only what the columns depend on, and ignores
annotations and constraints that it does not know.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ..errors import Halt, Reason
from ..model import MAX_TYPES, Kind
from .type_schema import PropertySchema, TypeSchema, arrow_type, by_name

MAX_SCHEMA_CHARACTERS = 4 << 20
MAX_PROPERTIES = 200_000

# An unclosed comment or string takes the rest of the text, so that no character is read twice.
_TOKEN = re.compile(r'\s+|//[^\n]*|/\*.*?(?:\*/|\Z)|("(?:[^"\\]|\\.?)*+"?|->|@?\w+|.)', re.DOTALL | re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_Annotations = dict[str, list[str]]


def parse_schema(text: str) -> list[TypeSchema]:
    """Returns the node and edge types. At this stage, `id` and `ends` hold type names."""
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise _too_large(f"{MAX_SCHEMA_CHARACTERS:,} characters")
    tokens = _Tokens(text)
    interfaces: dict[str, dict[str, PropertySchema]] = {}
    declared: dict[tuple[Kind, str], tuple[TypeSchema, list[str], set[str]]] = {}
    while tokens.next:
        keyword, name = tokens.expect("interface", "node", "edge"), tokens.name()
        ends = None
        if keyword == "edge":
            tokens.expect(":")
            src, _, dst = tokens.name(), tokens.expect("->"), tokens.name()
            ends = src, dst
        annotations = dict(tokens.annotations())
        implements: list[str] = []
        while tokens.accept("," if implements else "implements"):
            implements.append(tokens.name())
        properties, keys = _body(tokens) if tokens.next == "{" or keyword != "edge" else ({}, set[str]())
        if keyword == "interface":
            interfaces[name] = properties
            continue
        kind = Kind(keyword)
        schema = TypeSchema(
            name, kind, name, tuple(properties.values()), ends, renamed_from=_renamed_from(annotations)
        )
        declared[kind, name] = schema, implements, keys
    if len(declared) > MAX_TYPES:
        raise _too_large(f"{MAX_TYPES:,} types")
    return list(_inherit(list(declared.values()), interfaces))


def _inherit(
    declared: list[tuple[TypeSchema, list[str], set[str]]], interfaces: dict[str, dict[str, PropertySchema]]
) -> Iterator[TypeSchema]:
    count = 0
    for schema, implements, keys in declared:
        properties = {p.name: p for p in schema.properties}
        for interface in implements:
            if interface not in interfaces:
                raise _unreadable(f"there is no interface {interface[:40]}")
            count += len(interfaces[interface])
            if count > MAX_PROPERTIES:
                raise _too_large(f"{MAX_PROPERTIES:,} inherited properties")
            for name, inherited in interfaces[interface].items():
                properties.setdefault(name, inherited)
        keyed = (replace(p, key=True) if p.name in keys else p for p in properties.values())
        yield replace(schema, properties=by_name(keyed))


def _body(tokens: _Tokens) -> tuple[dict[str, PropertySchema], set[str]]:
    """The properties, and the names in a `@key(...)` constraint."""
    tokens.expect("{")
    properties: dict[str, PropertySchema] = {}
    keys = {name for word, names in tokens.annotations() if word == "@key" for name in names}
    while not tokens.accept("}"):
        name, _, type = tokens.name(), tokens.expect(":"), _type(tokens)
        nullable = tokens.accept("?")
        annotations = list(tokens.annotations())
        # A bare `@key` marks the property before it; one with names is a constraint of the type.
        keys.update(name for word, names in annotations if word == "@key" for name in names)
        key = ("@key", []) in annotations
        properties[name] = PropertySchema(name, type, nullable, key, name, _renamed_from(dict(annotations)))
    return properties, keys


def _type(tokens: _Tokens) -> str:
    if tokens.accept("["):
        type, _ = f"[{tokens.name()}]", tokens.expect("]")
    else:
        type = tokens.name()
        arguments = tokens.arguments()
        if type == "enum":
            type = "String"
        elif arguments:
            type = f"{type}({arguments[0].lstrip('0')})"
    if arrow_type(type) is None:
        raise _unreadable(f"the property type {type[:40]!r} is not known")
    return type


def _renamed_from(annotations: _Annotations) -> str | None:
    return next((name.strip('"') for name in annotations.get("@rename_from", ())), None)


class _Tokens:
    """`next` is the token to come, or the empty string at the end."""

    def __init__(self, text: str) -> None:
        self._rest = (match[1] for match in _TOKEN.finditer(text) if match[1])
        self.next = next(self._rest, "")

    def take(self) -> str:
        if not self.next:
            raise _unreadable("it ends inside a declaration")
        token, self.next = self.next, next(self._rest, "")
        return token

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, *choices: str) -> str:
        token = self.take()
        if token not in choices:
            raise _unreadable(f"expected {' or '.join(choices)}, but found {token[:40]!r}")
        return token

    def name(self) -> str:
        token = self.take()
        if not _NAME.fullmatch(token):
            raise _unreadable(f"expected a name, but found {token[:40]!r}")
        return token

    def arguments(self) -> list[str]:
        """Consumes a parenthesized list, if one comes next, and returns its items."""
        arguments: list[str] = []
        depth = int(self.accept("("))
        while depth:
            token = self.take()
            depth += (token == "(") - (token == ")")
            if token not in ("(", ")", ","):
                arguments.append(token)
        return arguments

    def annotations(self) -> Iterator[tuple[str, list[str]]]:
        while self.next.startswith("@"):
            yield self.take(), self.arguments()


def _unreadable(cause: str) -> Halt:
    return Halt(
        Reason.UNKNOWN_FORMAT,
        f"Cannot read the server's schema: {cause}. If the server is newer than omnifeed, upgrade omnifeed.",
    )


def _too_large(limit: str) -> Halt:
    return Halt(Reason.LIMIT, f"The server's schema is beyond the limit of {limit}. Split the graph.")
