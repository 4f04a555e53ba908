"""Keeps the workers busy with the jobs of one generation."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ...store import clock
from ..state.generations import ShardProgress
from ..workers.pool import Workers
from .job import ShardJob

_TICK_SECONDS = 0.5
_REPORT_SECONDS = 2.0

_Progress = Mapping[int, ShardProgress]


def supervise(
    jobs: Sequence[ShardJob],
    workers: Workers,
    at_once: int,
    read_progress: Callable[[], _Progress],
    closing: threading.Event,
) -> Iterator[_Progress]:
    """Runs each job until it says that its shard is finished, and yields their progress twice a second."""
    waiting, running = deque(jobs), dict[Future[bool], ShardJob]()
    progress, report_at = {}, clock.monotonic() + _REPORT_SECONDS
    try:
        while (waiting or running) and not closing.is_set():
            while waiting and len(running) < at_once:
                job = waiting.popleft()
                running[workers.submit(job)] = job
            for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                job = running.pop(future)
                if not future.result():
                    waiting.append(job)
            if clock.monotonic() >= report_at:
                progress, report_at = read_progress(), clock.monotonic() + _REPORT_SECONDS
            yield progress
    finally:
        for future in running:
            future.cancel()
