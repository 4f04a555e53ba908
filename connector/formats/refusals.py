"""Why a row's record cannot be published."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...store.errors import Halt, Reason

_DEAD_LETTER = "To go on without such rows, set `on_bad_row: dead_letter`."

OMIT = "set `on_oversized: omit`"
REFERENCE_BLOBS = "set `blobs: reference`"


@dataclass(frozen=True)
class Limit:
    """The largest record that will be accepted, and the setting that says so."""

    bytes: int
    setting: str


class Refused(Halt):
    """`problem` says what is wrong without naming the row, and `row` is the record's place in its batch."""

    def __init__(self, reason: Reason, message: str, problem: str, row: int) -> None:
        super().__init__(reason, f"{message} {_DEAD_LETTER}")
        self.problem, self.row = problem, row


class Oversized(Refused):
    """`remedies` are the changes of settings, other than a higher limit, under which this record would fit."""

    def __init__(
        self, type: str, key: str, size: int, limit: Limit, row: int = 0, *, remedies: Sequence[str] = ()
    ) -> None:
        ways = "".join(f", or {remedy}" for remedy in remedies)
        fact = f"is {size:,} bytes, and {limit.setting} allows {limit.bytes:,}."
        message = f"The record for {type} {key} {fact} Raise that limit{ways}."
        super().__init__(Reason.OVERSIZED, message, f"The record {fact}", row)
        self.size = size


class Unencodable(Refused):
    def __init__(self, type: str, key: str, cause: str, row: int, *, in_key: bool = False) -> None:
        fact = f"cannot be encoded: {cause}."
        message = f"The record for {type} {key} {fact}"
        if not in_key:  # A key's columns cannot be excluded.
            message += " Leave the column out with select.exclude_properties."
        super().__init__(Reason.UNENCODABLE, message, f"The record {fact}", row)
