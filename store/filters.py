"""Conditions on rows, in the SQL of Lance's filters. Lance parses and evaluates them, whatever source the rows are from.

Lance does not tell which columns a condition reads, folds `now()` into a constant, and ignores any text after the first
expression. So sqlglot's tokenizer is used to find the names in it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, dropwhile, takewhile
from typing import TYPE_CHECKING

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .errors import Halt, Reason
from .model import Column, holds_blobs

if TYPE_CHECKING:
    from sqlglot.tokens import Token, Tokenizer

_VOLATILE_FUNCTIONS = frozenset({"now", "today", "random", "rand", "uuid", "version"})
_VOLATILE_WORDS = frozenset(
    {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
)
# They tell where a row is stored, so a compaction would change the answer.
_SYSTEM_COLUMNS = frozenset(
    {"_rowid", "_rowaddr", "_rowoffset", "_row_created_at_version", "_row_last_updated_at_version"}
)
_ROW_NUMBER = "omnifeed row number"
_AS_JSON = " (omnifeed json)"  # Ends the name of a column's copy.
_NO_FIELD = frozenset({"DOT", "L_BRACKET", "R_BRACKET", "NUMBER"})
# DataFusion's advice is wrong here, since Lance reads double quotes as text.
_ADVICE = re.compile(r"\sValid fields are|\sYou can use double quotes")
_PLACE_IN_RUST = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")


class BadFilter(ValueError):
    """Its text says what is wrong with a condition, and the caller says which condition."""


@dataclass(frozen=True)
class Reference:
    """A word that may name a column, with the struct fields after it. `ends` has where each ends in the text."""

    path: tuple[str, ...]
    start: int
    ends: tuple[int, ...]


def check_syntax(sql: str) -> None:
    """Raises `BadFilter` for what is wrong with a condition whatever the table."""
    tokens = _tokens(sql)
    depths = list(accumulate({"L_PAREN": 1, "R_PAREN": -1}.get(t.token_type.name, 0) for t in tokens))
    if not tokens:
        raise BadFilter("it is empty")
    if min(depths) < 0 or depths[-1]:
        raise BadFilter("its parentheses do not match")
    for at, token in enumerate(tokens):
        if _kind(tokens, at) == "STRING" or _kind(tokens, at - 1) == "DOT":
            continue
        if _is_volatile(tokens, at):
            raise BadFilter(
                f"the value of {token.text} changes by itself, so rows would enter and leave without a commit. "
                "Write a constant"
            )
        if token.text.lower() in _SYSTEM_COLUMNS:
            raise BadFilter(f"{token.text} says where a row is stored, and is none of its values")


def _is_volatile(tokens: Sequence[Token], at: int) -> bool:
    word = tokens[at].text.lower()
    if _kind(tokens, at + 1) == "L_PAREN":
        return word in _VOLATILE_FUNCTIONS or word in _VOLATILE_WORDS
    is_quoted = _kind(tokens, at) == "IDENTIFIER"
    return word in _VOLATILE_WORDS and not is_quoted


def check_filter(sql: str, columns: Sequence[Column]) -> None:
    """Raises `BadFilter` unless the condition can be evaluated on a table with these columns."""
    names = [column.name for column in columns]
    for token in _tokens(sql):
        if sql[token.start] == '"' and token.text in names:
            raise BadFilter(
                f"Lance reads \"{token.text}\" as text. Write `{token.text}` for the column, or '{token.text}' for the text"
            )
    if blobs := [column.name for column in columns_in(sql, columns) if holds_blobs(column.type)]:
        raise BadFilter(f"it reads the blob {blobs[0]}")
    no_rows = pa.schema([(c.name, c.type) for c in columns_in(sql, columns)]).empty_table()
    try:
        _evaluate(sql, no_rows, 0)
    except (ValueError, OSError, pa.ArrowException) as error:  # Lance has seen no value that it could quote.
        text = _PLACE_IN_RUST.sub("", str(error)).replace("Invalid user input: ", "")
        raise BadFilter(_ADVICE.split(text)[0].strip().rstrip(".").replace(_AS_JSON, "")) from None


def columns_in(sql: str, columns: Sequence[Column]) -> list[Column]:
    """The columns that the condition reads."""
    names = [column.name for column in columns]
    read = {resolve(reference.path[0], names) for reference in references(sql)}
    return [column for column in columns if column.name in read]


def resolve(name: str, names: Collection[str]) -> str | None:
    """As in Lance, letter case counts only where it tells two names apart."""
    return name if name in names else next((n for n in names if n.lower() == name.lower()), None)


@lru_cache(maxsize=1024)
def references(sql: str) -> tuple[Reference, ...]:
    """Keywords are among them, since most can be a column's name too."""
    tokens = _tokens(sql)
    return tuple(_reference(tokens, at) for at in range(len(tokens)) if _may_name_column(sql, tokens, at))


def _may_name_column(sql: str, tokens: Sequence[Token], at: int) -> bool:
    is_word = _kind(tokens, at) == "IDENTIFIER" or sql[tokens[at].start].isidentifier()
    is_field_or_type = _kind(tokens, at - 1) in ("DOT", "ALIAS", "DCOLON")
    is_call_or_literal = _kind(tokens, at + 1) in ("L_PAREN", "STRING")
    return is_word and not is_field_or_type and not is_call_or_literal


def _reference(tokens: Sequence[Token], at: int) -> Reference:
    """The word at this place, with each `.field` or `['field']` that follows it."""
    path = [tokens[at].text]
    ends = [tokens[at].end + 1]
    last = at
    while True:
        following = [_kind(tokens, last + step) for step in (1, 2, 3)]
        if following[0] == "DOT" and following[1]:
            length = 2
        elif following == ["L_BRACKET", "STRING", "R_BRACKET"]:
            length = 3
        else:
            return Reference(tuple(path), tokens[at].start, tuple(ends))
        path.append(tokens[last + 2].text)
        last += length
        ends.append(tokens[last].end + 1)


def rewritten(sql: str, replacement: Callable[[Reference], str | None]) -> str:
    """The condition with other text in place of some references."""
    for reference in reversed(references(sql)):
        if (text := replacement(reference)) is not None:
            sql = sql[: reference.start] + text + sql[reference.ends[-1] :]
    return sql


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def all_of(conditions: Iterable[str]) -> str:
    listed = list(conditions)
    return listed[0] if len(listed) == 1 else " AND ".join(map(_enclosed, listed))


def matching(sql: str, rows: pa.Table, count: int, label: str) -> NDArray[np.bool_]:
    """Which of the `count` rows match. `rows` has the columns that the condition reads, and `label` names their table."""
    try:
        return _evaluate(sql, rows, count)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException:  # A Rust panic in Lance is not an `Exception`.
        # Lance's error can quote a value of a hidden column. Ours is raised outside this block, so that it does not
        # even have Lance's as its context.
        pass
    raise Halt(
        Reason.SETTINGS,
        f"The filter {sql!r} fails on a row of {label}. Usual causes are a CAST of a value that does not fit, a "
        "division by zero, and text that is no date or no JSON. The value is not shown, since it may be hidden. "
        "Change the filter in select.where, such as to TRY_CAST, which gives null for such a value, and restart.",
    )


def _evaluate(sql: str, rows: pa.Table, count: int) -> NDArray[np.bool_]:
    """Lance evaluates conditions on datasets only, so the rows are written to one in memory."""
    numbered = pa.table([np.arange(count), *rows.columns], [_ROW_NUMBER, *rows.column_names])
    sql, numbered = _with_json_columns(sql, numbered)
    dataset = lance.write_dataset(numbered, "memory://filter", data_storage_version="2.2")
    found = dataset.to_table(columns=[_ROW_NUMBER], filter=_enclosed(sql))
    matches = np.zeros(count, bool)
    matches[found[_ROW_NUMBER].to_numpy()] = True
    return matches


def _with_json_columns(sql: str, rows: pa.Table) -> tuple[str, pa.Table]:
    """Gives each JSON function a copy of its column that is typed as JSON, and names that copy in the condition.

    Images hold JSON as text, which these functions refuse. The rest of the condition still reads the text.
    """
    names, copies = rows.column_names, dict[tuple[str, ...], str]()
    for reference, fields in reversed(_json_arguments(sql)):
        name = resolve(reference.path[0], names)
        if name is None:
            continue
        if (path := (name, *fields)) not in copies:
            copies[path] = name + _AS_JSON * (len(copies) + 1)
            rows = rows.append_column(copies[path], rows[name].cast(_as_json(rows[name].type, fields)))
        sql = sql[: reference.start] + quoted(copies[path]) + sql[reference.ends[0] :]
    return sql, rows


@lru_cache(maxsize=1024)
def _json_arguments(sql: str) -> tuple[tuple[Reference, tuple[str, ...]], ...]:
    """Each reference that a JSON function starts with, and the names of the fields after it, also beyond a list."""
    tokens, by_start = _tokens(sql), {reference.start: reference for reference in references(sql)}
    found = list[tuple[Reference, tuple[str, ...]]]()
    for at, token in enumerate(tokens):
        if not token.text.lower().startswith("json_") or _kind(tokens, at + 1) != "L_PAREN":
            continue
        argument = list(dropwhile(lambda each: each.token_type.name == "L_PAREN", tokens[at + 1 :]))
        if reference := by_start.get(argument[0].start):
            path = takewhile(lambda each: each.token_type.name not in ("COMMA", "R_PAREN"), argument[1:])
            found.append(
                (reference, tuple(each.text for each in path if each.token_type.name not in _NO_FIELD))
            )
    return tuple(found)


def _as_json(type: pa.DataType, fields: Sequence[str]) -> pa.DataType:
    """The type with JSON in place of the text that these fields lead to."""
    if pa.types.is_string(type) or pa.types.is_large_string(type):
        return pa.json_(type)
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        return pa.list_(_as_json(type.value_type, fields))
    if pa.types.is_struct(type) and fields:
        name = resolve(fields[0], [field.name for field in type])
        return pa.struct([f.with_type(_as_json(f.type, fields[1:])) if f.name == name else f for f in type])
    return type


def _enclosed(sql: str) -> str:
    """The line break ends a comment."""
    return f"({sql}\n)" if "--" in sql else f"({sql})"


def _kind(tokens: Sequence[Token], at: int) -> str | None:
    return tokens[at].token_type.name if 0 <= at < len(tokens) else None


def _tokens(sql: str) -> list[Token]:
    from sqlglot.errors import TokenError

    try:
        return _tokenizer()().tokenize(sql)
    except TokenError:
        raise BadFilter("a quotation mark or a comment is not closed") from None


@cache
def _tokenizer() -> type[Tokenizer]:
    """sqlglot is slow to import, so a connector without a filter does not."""
    from sqlglot.tokens import Tokenizer

    class LanceTokenizer(Tokenizer):
        QUOTES = ["'", '"']  # noqa: RUF012
        STRING_ESCAPES = ["'", '"']  # noqa: RUF012
        IDENTIFIERS = ["`"]  # noqa: RUF012
        COMMANDS = set()  # noqa: RUF012 - Otherwise a column called `show` would swallow the rest.

    return LanceTokenizer
