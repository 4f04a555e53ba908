"""A frozen mapping that is cheap to change and to compare, however many entries it has.

A commit changes the checkpoint about thirty times, and a checkpoint can have tens of thousands of streams. So versions
share one large dictionary, and each has a small one with its latest changes. That is folded in when it has grown.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from functools import cached_property
from itertools import compress
from math import isqrt
from operator import is_not
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_SMALL = 32  # Up to this many entries, copying them all is quicker.


class Layered(Mapping[str, _Value]):
    """It keeps the order in which keys were added. No value may be None."""

    def __init__(self, shared: dict[str, _Value], latest: dict[str, _Value | None]) -> None:
        self._shared, self._latest = shared, latest  # In `latest`, None stands for a key that was removed.

    @staticmethod
    def of(mapping: Mapping[str, _Value]) -> Layered[_Value]:
        return mapping if isinstance(mapping, Layered) else Layered(dict(mapping), {})

    def put(self, key: str, value: _Value | None) -> Layered[_Value]:
        """None removes the key."""
        changed = Layered(self._shared, {**self._latest, key: value})
        size = len(self._shared)
        if size <= _SMALL or len(changed._latest) > isqrt(size):
            return Layered(changed._folded(), {})
        return changed

    def differences_from(self, before: Layered[Any]) -> tuple[list[str], list[str]]:
        """The keys that are new or hold another object, and those that are gone."""
        if before._shared is not self._shared:
            return _differences(before._whole, self._whole)
        keys = [key for key in before._latest | self._latest if self.get(key) is not before.get(key)]
        return [key for key in keys if key in self], sorted(key for key in keys if key not in self)

    def get(self, key: str, default: Any = None, /) -> Any:
        value = self._latest[key] if key in self._latest else self._shared.get(key)
        return default if value is None else value

    def __getitem__(self, key: str) -> _Value:
        value = self._latest[key] if key in self._latest else self._shared[key]
        if value is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __len__(self) -> int:
        latest, shared = self._latest, self._shared
        return len(shared) + sum((value is not None) - (key in shared) for key, value in latest.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def keys(self) -> KeysView[str]:
        return self._whole.keys()

    def values(self) -> ValuesView[_Value]:
        return self._whole.values()

    def items(self) -> ItemsView[str, _Value]:
        return self._whole.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        changed, gone = self.differences_from(Layered.of(other))
        return not gone and all(self[key] == other.get(key) for key in changed)

    def __repr__(self) -> str:
        return repr(self._whole)

    @cached_property
    def _whole(self) -> dict[str, _Value]:
        return self._folded() if self._latest else self._shared

    def _folded(self) -> dict[str, _Value]:
        whole = self._shared.copy()
        for key, value in self._latest.items():
            if value is None:
                whole.pop(key, None)
            else:
                whole[key] = value
        return whole


def _differences(before: Mapping[str, object], after: Mapping[str, object]) -> tuple[list[str], list[str]]:
    """No line of Python runs for an entry that is the same."""
    changed = list(compress(after, map(is_not, after.values(), map(before.get, after))))
    added = sum(key not in before for key in changed)
    return changed, sorted(before.keys() - after.keys()) if len(before) + added > len(after) else []
