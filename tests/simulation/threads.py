"""One process's threads, without any: each job runs on the caller's thread, at a moment that the seed picks."""

import random
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

from omnifeed.store.threads import Threads
from tests.simulation.clock import ManualClock

_EAGERNESS = 0.4  # The chance that a job runs at any one opportunity.
_LONGEST_JOB = 0.03  # Seconds. A few jobs use up a partition's turn.


class SeededThreads(Threads):
    """Every call into it is an opportunity for the work in the background to go on."""

    def __init__(self, rng: random.Random, clock: ManualClock) -> None:
        self._rng, self._clock = rng, clock
        self._deferred: list[_Deferred] = []
        self._job_threads: list[_JobThread] = []

    def executor(self, count, name):
        return _Executor(self)

    def job_thread(self, name, on_idle, idle_seconds):
        self._job_threads.append(_JobThread(self, self._clock, on_idle, idle_seconds))
        return self._job_threads[-1]

    def wait_until_done(self, future, seconds):
        return self._wait_until(future.done, seconds)

    def wait_until_set(self, event, seconds):
        return self._wait_until(event.is_set, seconds)

    def defer(self, work: Callable) -> "_Deferred":
        deferred = _Deferred(work)
        self._deferred.append(deferred)
        self.go_on()
        return deferred

    def go_on(self) -> None:
        for deferred in self._rng.sample(self._deferred, len(self._deferred)):
            if self._rng.random() < _EAGERNESS:
                self._clock.advance(self._rng.uniform(0, _LONGEST_JOB))
                deferred.run()
        self._deferred = [deferred for deferred in self._deferred if not deferred.done()]
        self._job_threads = [thread for thread in self._job_threads if not thread.is_closed]
        for thread in self._job_threads:
            if self._rng.random() < _EAGERNESS:
                thread.go_on()

    def _wait_until(self, has_happened: Callable[[], bool], seconds: float) -> bool:
        self.go_on()
        if not has_happened():
            self._clock.advance(seconds)
        return has_happened()


class _Deferred(Future):
    """Whoever cannot go on without its result runs it."""

    def __init__(self, work: Callable) -> None:
        super().__init__()
        self._work = work

    def run(self) -> None:
        if self.done() or self.running():
            return
        self.set_running_or_notify_cancel()
        try:
            self.set_result(self._work())
        except Exception as error:
            self.set_exception(error)

    def result(self, timeout=None):
        self.run()
        return super().result(0)

    def exception(self, timeout=None):
        self.run()
        return super().exception(0)


class _Executor(Executor):
    def __init__(self, threads: SeededThreads) -> None:
        self._threads = threads
        self._submitted: list[_Deferred] = []

    def submit(self, fn, /, *args, **kwargs):
        self._submitted.append(self._threads.defer(partial(fn, *args, **kwargs)))
        return self._submitted[-1]

    def shutdown(self, wait=True, *, cancel_futures=False):
        for deferred in self._submitted:
            if cancel_futures:
                deferred.cancel()
            deferred.run()


class _JobThread:
    def __init__(self, threads: SeededThreads, clock: ManualClock, on_idle: Callable, idle_seconds: float):
        self._threads, self._clock = threads, clock
        self._on_idle, self._idle_seconds = on_idle, idle_seconds
        self._jobs: deque[Callable] = deque()
        self._idle_since = clock.monotonic()
        self._is_busy = self.is_closed = False

    def put(self, job: Callable) -> None:
        self._jobs.append(job)
        self._threads.go_on()

    def wait(self) -> None:
        while self._jobs:
            self._do(self._jobs.popleft())

    def close(self) -> None:
        self.wait()
        self.is_closed = True

    def go_on(self) -> None:
        if self._is_busy or self.is_closed:
            return
        if self._jobs:
            self.wait()
        elif self._clock.monotonic() - self._idle_since >= self._idle_seconds:
            self._do(self._on_idle)

    def _do(self, job: Callable) -> None:
        self._is_busy = True
        job()
        self._is_busy, self._idle_since = False, self._clock.monotonic()
