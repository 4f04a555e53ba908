"""The `order_by` and `aggregate` of a document's include, each brought into one spelling."""

import re
from typing import Annotated

from pydantic import AfterValidator

_PROPERTY = r"`?(\w+(?:\.\w+)?)`?"
_ORDER = re.compile(rf"{_PROPERTY}(?:\s+(asc|desc))?", re.IGNORECASE)
_COUNT = re.compile(r"count(\s*\(\s*\*?\s*\))?", re.IGNORECASE)
_AGGREGATE = re.compile(rf"(sum|min|max|avg)\s*\(\s*{_PROPERTY}\s*\)", re.IGNORECASE)


def order_parts(term: str) -> tuple[str, bool]:
    """The property, and whether it descends."""
    found = _ORDER.fullmatch(term.strip())
    if found is None:
        raise ValueError("write properties, each with an optional `desc`, such as [age desc, edge.since]")
    return found[1], (found[2] or "").lower() == "desc"


def aggregate_parts(aggregate: str) -> tuple[str, str | None]:
    """The function, and its property if it has one."""
    if _COUNT.fullmatch(aggregate.strip()):
        return "count", None
    found = _AGGREGATE.fullmatch(aggregate.strip())
    if found is None:
        raise ValueError("write count, or sum, min, max or avg of one property, such as sum(age)")
    return found[1].lower(), found[2]


def _order_term(term: str) -> str:
    property, descends = order_parts(term)
    return f"{property} desc" if descends else property


def _aggregate(aggregate: str) -> str:
    function, property = aggregate_parts(aggregate)
    return f"{function}({property})" if property else function


OrderTerm = Annotated[str, AfterValidator(_order_term)]
AggregateCall = Annotated[str, AfterValidator(_aggregate)]
