"""Runs a sink of one's own as a service, with the retries, /readyz and /metrics of `omnifeed run`, and without Kafka."""

from contextlib import closing

from ...feed.emit import Emit
from ...store.errors import without_kafka
from ..pipeline.identity import check_position
from ..pipeline.options import Options
from ..settings.model import Settings
from ..sinks.sink import EventBatch, Sink, Step
from ..state.checkpoint import Checkpoint
from ..telemetry.http import serving
from ..telemetry.metrics import Metrics, Tally
from ..turns.watcher import Watcher
from .lag import LagMeter
from .rest import may_rest
from .runner import ONCE_PATIENCE_SECONDS, Policy, Runner, Until
from .scheduler import serve
from .target import SinkTarget


def run_sink(settings: Settings, sink: Sink, *, once: bool = False) -> None:
    """Publishes to a sink that has just the four methods, until a signal or, with `once`, up to the head.

    The sink is called from several threads, and is closed at the end. A halt of the whole source is raised.
    """
    metrics = Metrics(settings.connector)
    with closing(sink), without_kafka():
        target = _CountedTarget(settings, _Counted(sink, metrics))
        metrics.following(target.open().source)
        options = Options(take_turns=not once, hold_partitions=settings.holds_tables)
        policy = Policy(Until.CAUGHT_UP, ONCE_PATIENCE_SECONDS) if once else Policy(Until.STOPPED)
        watcher = None if once else Watcher()
        runner = Runner(settings, metrics, target, options, policy, watcher=watcher, lag=LagMeter(metrics))
        with serving(settings.metrics, metrics, lambda: runner.health.unready):
            serve(runner, settings.poll_seconds, once=once, may_rest=may_rest(settings))


class _Counted(Sink):
    """Counts the steps that a sink has taken, and remembers the checkpoint for the thread that measures the lag."""

    def __init__(self, sink: Sink, metrics: Metrics) -> None:
        self._sink, self._metrics = sink, metrics
        self.checkpoint: Checkpoint | None = None

    def load(self) -> Checkpoint | None:
        self.checkpoint = self._sink.load()
        return self.checkpoint

    def write(self, step: Step) -> None:
        self._sink.write(step)
        self.checkpoint, tally = step.checkpoint, Tally(step.commits)
        for record in step.records:
            if isinstance(record, EventBatch) and isinstance(record.rows, Emit):
                tally.count(record.source.type, record.rows.ops)
        self._metrics.delivered(tally)

    def flush(self) -> None:
        self._sink.flush()


class _CountedTarget(SinkTarget):
    def __init__(self, settings: Settings, sink: _Counted) -> None:
        super().__init__(settings.open_source(), sink)
        self._settings, self._sink = settings, sink

    def load(self) -> Checkpoint | None:
        checkpoint = self._sink.load()
        if checkpoint:
            check_position(checkpoint, self._settings, self.open().source, "The sink's checkpoint")
        return checkpoint

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self._sink.checkpoint
