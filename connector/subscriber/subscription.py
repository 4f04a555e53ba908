"""Runs the pipeline on the consumer's own thread, only as far as the next batch needs."""

import logging
import os
import threading
import weakref
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from typing import Any, Self

from ...store.errors import OmnifeedError, Unreachable, UsageError
from ...store.login import LoginRenewed
from ..catalog.evolution import Consumer
from ..pipeline.identity import check_position, without_reset
from ..pipeline.options import Options
from ..pipeline.pipeline import Pipeline
from ..runtime.file_watcher import CommitWaiter
from ..settings.model import Settings
from ..sinks.position import decode_position, encode_position
from ..sinks.sink import Step
from ..sinks.state_file import StateFile
from ..sinks.subscriber import SubscriberSink
from ..telemetry.metrics import Metrics
from .acks import Acks
from .arguments import check_arguments, settings_for
from .batch import Batch

log = logging.getLogger("omnifeed")

_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 10.0
_CLOSE_SECONDS = 1.0


def subscribe(
    source: str | os.PathLike[str],
    *,
    state: str | os.PathLike[str] | None = None,
    position: str | None = None,
    follow: bool = True,
    settings: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> "Subscription":
    """Follows a graph, a server, a Lance table or a LanceDB folder, and yields its rows and then its changes.

    To resume, give either `state`, a file in which `batch.ack()` keeps the place (at least once), or `position`, the
    last `batch.position` that was stored with the consumer's own data (exactly once). Without `follow` the batches end
    at the head. `settings` is a dict shaped like the settings file, or such a file's path.
    """
    check_arguments(source, state, position, follow, settings)
    return Subscription(_Reader(settings_for(source, settings), state, position, follow))


class Subscription:
    """An iterator of batches, and a context manager that closes it. Any thread may iterate, acknowledge or close."""

    def __init__(self, reader: "_Reader") -> None:
        self._reader = reader
        # Nothing else refers to this object, so a loop without `with` frees the state file and the threads as it ends.
        weakref.finalize(self, reader.close).atexit = False

    @property
    def position(self) -> str:
        """The position after the last batch that was yielded, and after any commits without changes that followed it."""
        return self._reader.position

    def close(self) -> None:
        """Ends the iteration, frees the state file and ends every thread. It acknowledges nothing."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._reader.next_batch()

    def __repr__(self) -> str:
        return f"Subscription({self._reader})"


class _Reader:
    """Does a subscription's work. It is part of reference cycles, so only the garbage collector could free it."""

    def __init__(
        self, settings: Settings, state: str | os.PathLike[str] | None, position: str | None, follow: bool
    ) -> None:
        self._settings, self._follow = settings, follow
        self._metrics = Metrics(settings.connector, exported=False)
        self._closed, self._reading = threading.Event(), threading.Lock()
        with ExitStack() as opened, without_reset():
            self._file = None if state is None else opened.enter_context(closing(StateFile(state)))
            origin = self._file.origin if self._file else "The position"
            start = (
                decode_position(position, origin)
                if position is not None
                else self._file and self._file.position
            )
            self._source = settings.open_source()
            if start:
                check_position(start.checkpoint, settings, self._source, origin)
            self._sink = SubscriberSink(settings, self._metrics, start)
            self._pipeline: Pipeline | None = self._new_pipeline()
            if start is None:  # The first poll fixes where `start` is.
                self._pipeline.poll()
                self._sink.write(Step((), self._pipeline.state.checkpoint, whole=True))
                self._pipeline = None  # The source may have moved on by the time a batch is asked for.
            assert self._sink.reached
            self._acks = self._file and Acks(self._file, self._sink.reached, truncates=self._sink.truncates)
            self._waiter = CommitWaiter(self._source.commit_folders)
            opened.pop_all()
        self._batches = self._follow_source()

    @property
    def position(self) -> str:
        assert self._sink.reached
        return encode_position(self._sink.reached)

    def close(self) -> None:
        self._closed.set()
        self._waiter.interrupt()
        if pipeline := self._pipeline:
            pipeline.interrupt()
        # If another thread is inside a read that takes longer than this, that thread tidies up when it returns.
        if self._reading.acquire(timeout=_CLOSE_SECONDS):
            try:
                self._batches.close()
                self._waiter.close()
                self._pipeline = None
            finally:
                self._reading.release()
        if self._file:
            self._file.close()

    def next_batch(self) -> Batch:
        try:
            with self._reading:
                batch = None if self._closed.is_set() else next(self._batches)
            if batch is None or self._closed.is_set():
                raise StopIteration
            return batch
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return f"{self._source.name!r}, follow={self._follow}, closed={self._closed.is_set()}"

    def _follow_source(self) -> Generator[Batch, None, None]:
        retry = _FIRST_RETRY_SECONDS
        while not self._closed.is_set():
            try:
                with without_reset():
                    yield from self._up_to_head()
            except Unreachable as error:
                if self._closed.is_set():  # That is how an interrupted read ends.
                    return
                if not self._follow and not isinstance(error, LoginRenewed):
                    raise
                log.warning("%s (omnifeed keeps trying.)", error)
                self._pipeline = None  # Its state may be ahead of what the sink has delivered.
                self._closed.wait(retry)
                retry = min(2 * retry, _LONGEST_RETRY_SECONDS)
                continue
            retry, reached = _FIRST_RETRY_SECONDS, self._sink.reached
            assert reached
            if self._acks and not self._closed.is_set():
                self._acks.idle(reached)
            if self._follow:
                self._waiter.wait(self._settings.poll_seconds)
            elif not reached.checkpoint.unfinished:
                return

    def _up_to_head(self) -> Generator[Batch, None, None]:
        self._pipeline = self._pipeline or self._new_pipeline()
        with closing(self._pipeline.steps(self._closed.is_set)) as steps:
            more = True
            while more:
                try:
                    more = next(steps, False)
                except OmnifeedError:
                    yield from self._ready()  # What was read before the failure is still true.
                    raise
                yield from self._ready()

    def _ready(self) -> Generator[Batch, None, None]:
        while not self._closed.is_set() and (delivery := self._sink.take()):
            yield Batch(delivery, self._acks.hand_out(delivery) if self._acks else _refuse_ack)

    def _new_pipeline(self) -> Pipeline:
        sink, follow = self._sink, self._follow
        holds = follow and self._settings.on_halt == "hold"
        options = Options(Consumer.TABLES if sink.truncates else Consumer.LOG, follow, holds)
        return Pipeline(self._settings, self._source, sink.committed, sink, self._metrics, options)


def _refuse_ack() -> None:
    raise UsageError(
        "There is no state file to store the position in. Pass `state=FILE` to `subscribe`, "
        "or store `batch.position` with your own data."
    )
