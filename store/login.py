"""Credentials that can be replaced while omnifeed runs."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .errors import Unreachable

T = TypeVar("T")


class LoginRenewed(Unreachable):
    """A login was refused, and a newer one is at hand. The work can be tried again at once."""


class Login(Generic[T]):
    """A token or a client's options, shared by all the clients that log in with it.

    `read` gets the newest value. It is called only after a refusal, since a value that has just been stored may not
    be accepted yet, while the old one still is.
    """

    def __init__(self, value: T, read: Callable[[], T] | None = None) -> None:
        self.value, self._read = value, read
        #: How often the value has changed. A cached connection is of use only while this stays the same.
        self.renewals = 0
        self._lock = threading.Lock()

    @property
    def is_renewable(self) -> bool:
        return self._read is not None

    def renew(self, refused: T) -> bool:
        """Whether there is another value to try. Another client may have fetched it already."""
        with self._lock:
            if self._read and self.value == refused and (newest := self._read()) != refused:
                self.value = newest
                self.renewals += 1
            return self.value != refused

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker may run on another machine, so it gets the value alone. The connector renews it.
        return Login, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Login) and self.value == other.value


def as_login(given: T | Login[T]) -> Login[T]:
    return given if isinstance(given, Login) else Login(given)
