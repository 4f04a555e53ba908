"""Runs the pipeline on the consumer's own thread, only as far as the next batch needs."""

import os
import threading
import weakref
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from typing import Any, Self

from ...store.errors import UsageError, without_kafka
from ..catalog.evolution import Consumer
from ..pipeline.identity import check_position
from ..pipeline.options import Options
from ..runtime.runner import CATCH_UP, FOLLOW, Runner
from ..runtime.target import SinkTarget
from ..settings.model import Settings
from ..sinks.position import decode_position, encode_position
from ..sinks.sink import Step
from ..sinks.state_file import StateFile
from ..sinks.subscriber import SubscriberSink
from ..telemetry.metrics import Metrics
from ..turns.watcher import Watcher
from .acks import Acks
from .arguments import check_arguments, settings_for
from .batch import Batch
from .read_back import ReadBackSink
from .shown_rows import ReadBack

_CLOSE_SECONDS = 1.0


def subscribe(
    source: str | os.PathLike[str],
    *,
    state: str | os.PathLike[str] | None = None,
    position: str | None = None,
    follow: bool = True,
    settings: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    read_back: ReadBack | None = None,
) -> "Subscription":
    """Follows a graph, a server, a Lance table or a LanceDB folder, and yields its rows and then its changes.

    To resume, give either `state`, a file in which `batch.ack()` keeps the place (at least once), or `position`, the
    last `batch.position` that was stored with the consumer's own data (exactly once). Without `follow` the batches end
    at the head. `settings` is a dict shaped like the settings file, or such a file's path.

    `read_back` takes a type's name, and returns what the consumer holds of it as anything that exports an Arrow stream,
    or None if it cannot say. In place of `truncate` and every row, the consumer then gets only the rows that are
    missing, extra, or different in the columns that it showed. It must show the key, and every batch given so far.
    """
    check_arguments(source, state, position, follow, settings, read_back)
    return Subscription(_Reader(settings_for(source, settings), state, position, follow, read_back))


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
        self,
        settings: Settings,
        state: str | os.PathLike[str] | None,
        position: str | None,
        follow: bool,
        read_back: ReadBack | None,
    ) -> None:
        self._settings, self._follow = settings, follow
        self._metrics = Metrics(settings.connector, exported=False)
        self._closed, self._reading = threading.Event(), threading.Lock()
        with ExitStack() as opened, without_kafka():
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
            if read_back is None:
                self._sink = SubscriberSink(settings, self._metrics, start)
            else:
                self._sink = ReadBackSink(settings, self._metrics, start, read_back)
            self._runner = opened.enter_context(closing(self._new_runner()))
            pipeline = self._runner.open()
            if start is None:  # The first poll fixes where `start` is.
                pipeline.poll()
                self._sink.write(Step((), pipeline.state.checkpoint, whole=True))
                self._runner.drop_pipeline()  # The source may have moved on by the time a batch is asked for.
            assert self._sink.reached
            self._acks = self._file and Acks(self._file, self._sink.reached, truncates=self._sink.truncates)
            opened.pop_all()
        self._batches = self._follow_source()

    @property
    def position(self) -> str:
        assert self._sink.reached
        return encode_position(self._sink.reached)

    def close(self) -> None:
        self._closed.set()
        self._runner.interrupt()
        # If another thread is inside a read that takes longer than this, that thread tidies up when it returns.
        if self._reading.acquire(timeout=_CLOSE_SECONDS):
            try:
                self._batches.close()
                self._runner.close()
            finally:
                self._reading.release()
        if self._acks:
            self._acks.close()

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
        with without_kafka(), closing(self._runner.running()) as steps:
            for _ in steps:
                yield from self._ready()
                if self._acks and self._runner.is_at_head and not self._closed.is_set():
                    assert self._sink.reached
                    self._acks.idle(self._sink.reached)
        if self._acks and not self._closed.is_set():
            self._acks.caught_up()

    def _ready(self) -> Generator[Batch, None, None]:
        while not self._closed.is_set() and (delivery := self._sink.take()):
            ack = self._acks.hand_out(delivery) if self._acks else _refuse_ack
            yield Batch(delivery, ack, self._source.name)

    def _new_runner(self) -> Runner:
        settings, follow = self._settings, self._follow
        consumer = Consumer.TABLES if self._sink.truncates else Consumer.LOG
        options = Options(
            consumer,
            take_turns=follow,
            hold_partitions=follow and settings.on_halt == "hold",
            consumer_may_be_ahead=self._file is not None and not self._file.is_exact,
        )
        target = SinkTarget(self._source, self._sink)
        if follow:
            return Runner(settings, self._metrics, target, options, FOLLOW, watcher=Watcher())
        return Runner(settings, self._metrics, target, options, CATCH_UP)


def _refuse_ack() -> None:
    raise UsageError(
        "There is no state file to store the position in. Pass `state=FILE` to `subscribe`, "
        "or store `batch.position` with your own data."
    )
