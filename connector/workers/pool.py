"""The connector's side: hands jobs to workers, and takes their results, metrics and log lines back."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeVar

import pyarrow as pa

from ...store.errors import Halt, OmnifeedError, Reason
from ...store.login import LoginRenewed
from ..settings.files import LOGINS
from ..settings.model import MOST_AHEAD, Settings
from ..telemetry.metrics import Metrics
from .worker import Job, Outcome, T, Worker, WorkerLost, WorkerRefused, WorkersUnreachable

log = logging.getLogger("omnifeed")

_Item = TypeVar("_Item")

# How long a result is waited for if no worker has begun on it, which means that they are busy with shards.
_QUEUED_SECONDS = 0.2
# What a job may take beyond a Kafka transaction: to start its worker, and for reads that are retried.
_SPARE_SECONDS = 60.0


class JobRunner(Protocol):
    """Takes jobs to wherever the workers are. As many threads as there are workers call it at once."""

    def connect(self) -> object:
        """Raises `WorkersUnreachable` if no job could be run at present."""

    def run(self, job: Job[T], timeout: float) -> Outcome[T]:
        """Raises `WorkerLost` if the worker dies, or has not answered after `timeout` seconds."""
        ...

    def close(self) -> None:
        """Ends the jobs that are under way, without waiting for them."""


class _OwnProcess:
    """With `workers: 1`, the shards of a snapshot run on a thread of the connector."""

    def __init__(self, settings: Settings) -> None:
        self._worker = Worker(settings)

    def connect(self) -> None:
        pass

    def run(self, job: Job[T], timeout: float) -> Outcome[T]:
        return self._worker.perform(job)

    def close(self) -> None:
        self._worker.stopping.set()


def _open_runner(settings: Settings) -> JobRunner:
    if settings.ray.address:
        from .ray_cluster import RayCluster

        return RayCluster(settings)
    if settings.workers == 1:
        return _OwnProcess(settings)
    from .processes import Processes

    return Processes(settings)


class Workers:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._runner, self._metrics = _open_runner(settings), metrics
        self._logins = [settings.login(key) for key in LOGINS]
        self._threads = ThreadPoolExecutor(settings.workers, "reader")
        self._depth = 0 if isinstance(self._runner, _OwnProcess) else min(settings.workers + 1, MOST_AHEAD)
        # A shard's job ends by itself after half of the transaction timeout, and may then wait for Kafka.
        self._timeout = settings.kafka.transaction_seconds + _SPARE_SECONDS

    def require_reachable(self) -> None:
        self._runner.connect()

    def submit(self, job: Job[T]) -> Future[T]:
        return self._threads.submit(self._run, job)

    def ahead(
        self, items: Iterable[_Item], job_for: Callable[[_Item], Job[T] | None]
    ) -> Iterator[tuple[_Item, T | None]]:
        """Yields each item, in order, with the result of its job, while the next items' jobs are running.

        Where the result is None, the caller does that work itself: there are no workers, the item has no job or is the
        only one, or the job failed. So errors are reported in the same way whatever the number of workers.
        """
        if not self._depth:
            return ((item, None) for item in items)
        return self._ahead(iter(items), job_for)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._runner.close()

    def _run(self, job: Job[T]) -> T:
        sent = [login.value for login in self._logins]
        outcome = self._runner.run(job, self._timeout)
        outcome.journal.replay(self._metrics)
        if isinstance(outcome.result, Halt) and outcome.result.reason is Reason.DENIED:
            # A worker gets the logins with each job, and cannot read their files.
            renewed = [login.renew(value) for login, value in zip(self._logins, sent, strict=True)]
            if any(renewed):
                raise LoginRenewed("A worker's login was refused, and has been replaced. Try again.")
        if isinstance(outcome.result, Exception):
            raise outcome.result
        return outcome.result

    def _ahead(
        self, items: Iterator[_Item], job_for: Callable[[_Item], Job[T] | None]
    ) -> Iterator[tuple[_Item, T | None]]:
        queue, failure = deque[tuple[_Item, Future[T] | None]](), None
        try:
            try:
                yield from self._keep_filled(queue, items, job_for)
            except (WorkersUnreachable, WorkerRefused):
                raise
            except OmnifeedError as error:  # The items before it come first, as they do without workers.
                failure = error
            while queue:
                yield self._finish(*queue.popleft())
        finally:
            for _, future in queue:
                if future:
                    future.cancel()
        if failure:
            raise failure

    def _keep_filled(
        self,
        queue: deque[tuple[_Item, Future[T] | None]],
        items: Iterator[_Item],
        job_for: Callable[[_Item], Job[T] | None],
    ) -> Iterator[tuple[_Item, T | None]]:
        """Starts each item's job, and finishes the oldest whenever the queue is full. The last ones stay in it."""

        def start(item: _Item) -> tuple[_Item, Future[T] | None]:
            job = job_for(item)
            return item, job and self.submit(job)

        for count, item in enumerate(items):
            if count == 1:  # The first item's job waits for a second item, since a lone one gains nothing.
                queue[0] = start(queue[0][0])
            queue.append(start(item) if count else (item, None))
            while len(queue) > self._depth:
                yield self._finish(*queue.popleft())

    def _finish(self, item: _Item, future: Future[T] | None) -> tuple[_Item, T | None]:
        if future is None:
            return item, None
        with suppress(TimeoutError):
            future.exception(_QUEUED_SECONDS)
        future.cancel()  # This has no effect once a worker has begun.
        try:
            return item, future.result()
        except WorkerLost as lost:
            log.warning("%s The connector does its work.", lost)
        except (WorkersUnreachable, WorkerRefused):
            raise
        except (OmnifeedError, RuntimeError, CancelledError) as error:
            log.debug("A worker left a job to the connector: %r", error)
        return item, None


def unshared(rows: pa.Table) -> pa.Table:
    """A copy, if the rows are a slice of more. Pickling a slice would send all that it was cut from."""
    return rows.take(pa.arange(0, len(rows))) if rows.get_total_buffer_size() > 1.2 * rows.nbytes else rows
