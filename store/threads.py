"""Work on other threads, and waits for it. A simulation does all of it on one thread, in an order that a seed fixes."""

import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from queue import Empty, Queue
from typing import Any

Job = Callable[[], None]

_PROMPT_IDLE_CALLS = 10
_SLOWDOWN = 10


class JobThread:
    """Does jobs in order, and calls `on_idle` whenever none has come for `idle_seconds`. Neither may raise.

    After ten such calls in a row, it waits ten times as long for each, so that an idle process seldom wakes.
    """

    def __init__(self, name: str, on_idle: Job, idle_seconds: float) -> None:
        self._on_idle, self._idle_seconds = on_idle, idle_seconds
        self._jobs: Queue[Job | None] = Queue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def put(self, job: Job) -> None:
        self._jobs.put(job)

    def wait(self) -> None:
        """Until every job is done."""
        self._jobs.join()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        idle_calls = 0
        while True:
            factor = 1 if idle_calls < _PROMPT_IDLE_CALLS else _SLOWDOWN
            try:
                job = self._jobs.get(timeout=factor * self._idle_seconds)
            except Empty:
                self._on_idle()
                idle_calls += 1
                continue
            idle_calls = 0
            if job:
                job()
            self._jobs.task_done()
            if job is None:
                return


class Threads:
    """The system's."""

    def executor(self, count: int, name: str) -> futures.Executor:
        return futures.ThreadPoolExecutor(count, name)

    def job_thread(self, name: str, on_idle: Job, idle_seconds: float) -> JobThread:
        return JobThread(name, on_idle, idle_seconds)

    def wait_until_done(self, future: futures.Future[Any], seconds: float) -> bool:
        return bool(futures.wait([future], seconds).done)

    def wait_until_set(self, event: threading.Event, seconds: float) -> bool:
        return event.wait(seconds)


_threads = Threads()


def current() -> Threads:
    return _threads


@contextmanager
def using(threads: Threads) -> Iterator[None]:
    """For the whole process."""
    global _threads
    previous, _threads = _threads, threads
    try:
        yield
    finally:
        _threads = previous
