"""Changes and compares the frozen values of the state. Each commit does that about thirty times."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .layered import Layered

_Value = TypeVar("_Value")


def replace(value: _Value, /, **changes: Any) -> _Value:
    """`dataclasses.replace` in a tenth of the time. It skips `__init__`, so the class must hold nothing but its fields."""
    changed = object.__new__(type(value))
    fields = changed.__dict__
    fields.update(value.__dict__, **changes)
    assert len(fields) == len(value.__dict__), f"{type(value).__name__} lacks one of {list(changes)}."
    return changed


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> tuple[list[str], list[str]]:
    """The keys that are new or changed, and those that are gone.

    The values are frozen, so the same object is the same value.
    """
    if before is after:
        return [], []
    return Layered.of(after).differences_from(Layered.of(before))
