"""Turns SIGTERM, SIGINT and SIGHUP into a request to stop."""

import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("omnifeed")

_WAKE_SECONDS = 2.0


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal asks for a clean stop. A second SIGTERM or SIGINT ends the process, which is safe too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ask_to_stop(name: str) -> None:
        log.info("Received %s. Stopping.", name)
        stop()

    def handle(number: int, _: object) -> None:
        if number != signal.SIGHUP:  # When a terminal closes, both the shell and the kernel send SIGHUP.
            signal.signal(number, signal.SIG_DFL)
        # The interrupted thread may hold the event's lock, or be writing to the log.
        threading.Thread(target=ask_to_stop, args=[signal.Signals(number).name]).start()

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under `nohup` it stays ignored.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def wait_heeding_signals(wait: Callable[[float], bool], seconds: float = math.inf) -> None:
    """Waits in parts, until `wait` returns True or the time is up.

    Any thread may receive a signal. Only the main thread runs the handler, and it is not woken for that.
    """
    while seconds > _WAKE_SECONDS:
        if wait(_WAKE_SECONDS):
            return
        seconds -= _WAKE_SECONDS
    wait(seconds)
