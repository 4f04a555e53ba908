"""The running connector: a runner whose target is Kafka."""

from collections.abc import Callable

from ..pipeline.options import Options
from ..settings.model import Settings
from ..sinks.kafka.clients import Clients
from ..sinks.kafka.topics import Topics
from ..telemetry.metrics import Metrics
from ..turns.watcher import Watcher
from .health import Health
from .kafka_target import KafkaTarget, Reset
from .lag import LagMeter
from .runner import ONCE_PATIENCE_SECONDS, Policy, Runner, Until
from .session import Scope


class Service(Runner):
    """`poll` and `watch` are called again and again, each on a thread of its own, until `stop` is set."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        scope: Scope | None = None,
        *,
        reset: Reset | None = None,
        topics: Callable[[Clients], Topics] = Topics,
        watcher: Watcher | None = None,
    ) -> None:
        scope = scope or Scope()
        health, lag = Health(metrics), LagMeter(metrics)
        self.unmerged = lag.unmerged
        target = KafkaTarget(
            settings, metrics, health, lag, takes_back=not scope.once, reset=reset, topics=topics
        )
        options = Options(
            take_turns=not scope.once, hold_partitions=settings.holds_tables, only_partitions=scope.partitions
        )
        policy = _policy(settings, scope)
        super().__init__(settings, metrics, target, options, policy, watcher=watcher, health=health, lag=lag)


def _policy(settings: Settings, scope: Scope) -> Policy:
    if scope.once:
        return Policy(Until.CAUGHT_UP, patience=ONCE_PATIENCE_SECONDS, takes_new_commits=scope.follow)
    return Policy(Until.STOPPED, retries_halts=settings.on_halt != "exit", takes_new_commits=scope.follow)
