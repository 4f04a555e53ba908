"""What a connector tells the outside of a halt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...store.errors import Reason


class Halted(NamedTuple):
    """Why an operator is needed. If there are `tables`, only those have halted."""

    reason: Reason
    message: str
    tables: dict[str, Halted]
    sources: Mapping[str, Halted] = {}  # Among many sources, the first halt in each.
