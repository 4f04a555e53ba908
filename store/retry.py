"""Retries a read whose result can be spoiled by a concurrent writer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from . import clock

T = TypeVar("T")


def retry_while_none(attempt: Callable[[], T | None], waits: Sequence[float]) -> T | None:
    """Calls `attempt`, and again after each of the `waits` (in seconds), until it returns something.

    Returns None if every call did. An exception is not retried.
    """
    import tenacity  # Imported here, because an ordinary read of local files never retries.

    return tenacity.Retrying(
        sleep=clock.sleep,
        retry=tenacity.retry_if_result(lambda result: result is None),
        stop=tenacity.stop_after_attempt(len(waits) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, waits)),
        retry_error_callback=lambda _: None,
    )(attempt)
