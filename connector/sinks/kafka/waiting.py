"""Short retry loops, for changes that take a moment to become visible on the brokers."""

from collections.abc import Callable
from typing import TypeVar

from confluent_kafka import KafkaError, KafkaException
from tenacity import RetryCallState, Retrying, retry_if_exception, retry_if_not_result, wait_fixed

from ....store import clock

_Result = TypeVar("_Result")


def eventually(
    attempt: Callable[[], _Result],
    seconds: float,
    *,
    pause: float = 0.02,
    accept: Callable[[_Result], object] = bool,
) -> _Result:
    """The first result that is accepted, or else the last one within that many seconds."""
    retry = retry_if_not_result(lambda result: bool(accept(result)))
    return Retrying(
        sleep=clock.sleep,
        stop=_stop_after(seconds),
        wait=wait_fixed(pause),
        retry=retry,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(attempt)


def retried(
    attempt: Callable[[], _Result],
    seconds: float,
    is_transient: Callable[[KafkaError], object],
    *,
    pause: float = 0.0,
) -> _Result:
    """Repeats an attempt for up to `seconds` while its error `is_transient`. The last error is raised."""
    retry = retry_if_exception(
        lambda error: isinstance(error, KafkaException) and bool(is_transient(error.args[0]))
    )
    return Retrying(
        sleep=clock.sleep, stop=_stop_after(seconds), wait=wait_fixed(pause), retry=retry, reraise=True
    )(attempt)


def _stop_after(seconds: float) -> Callable[[RetryCallState], bool]:
    """tenacity's own `stop_after_delay` reads the system's clock."""
    deadline = clock.monotonic() + seconds
    return lambda _: clock.monotonic() >= deadline
