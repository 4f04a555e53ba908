"""Writes to standard output: lines of records, tables and JSON."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

import orjson

from ...store.address import address_of
from ...store.times import spelled


def naming_table(partition: str) -> dict[str, str]:
    """The field that tells the tables of a folder apart. Other sources need none. Among many, it is `source/table`."""
    return {"table": place} if (place := str(address_of(partition).trunk)) else {}


def commit_label(partition: str, commit_id: str) -> str:
    return "@".join([*naming_table(partition).values(), commit_id])


def print_json(value: object) -> None:
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE))


def print_text(text: str = "") -> None:
    sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, so that ids are never cut short and other programs can read them."""
    cells = [[printable(cell) for cell in row] for row in (*([headings] if headings else ()), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_text("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def printable(cell: object) -> str:
    """Escapes control characters, since names come from users and could otherwise control the terminal."""
    text = "-" if cell is None else str(cell)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def moment(microseconds: int) -> str:
    return spelled(microseconds, "milliseconds")
