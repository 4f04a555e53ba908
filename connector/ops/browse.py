"""Reads a source's history under the settings' rules, for the commands that publish nothing to Kafka."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...store.errors import Gap, NotServed, UsageError
from ...store.model import Commit, Source
from ...store.remedies import LOG, Advice
from ..catalog.patterns import matches
from ..catalog.rules import TYPES, Rule, Rules
from ..pipeline.history import History
from ..pipeline.options import Options
from ..pipeline.pipeline import Pipeline
from ..runtime.runner import ONE_POLL, Runner, take_steps
from ..runtime.target import SinkTarget
from ..settings.model import Settings
from ..sinks.sink import DiscardingSink, Sink
from ..state.checkpoint import Checkpoint, Phase
from ..telemetry.metrics import Metrics


@contextmanager
def explaining_gaps() -> Iterator[None]:
    """Replaces a gap's advice, since `on_gap` cannot help a command that was asked for a specific commit."""
    try:
        yield
    except NotServed:
        raise
    except Gap as gap:
        cause = gap.__cause__ if isinstance(gap.__cause__, Gap) else gap
        raise Gap(
            cause.statement, Advice("Choose a later commit: ", LOG, " shows which can be read.")
        ) from gap


def dry_run(settings: Settings, source: Source, checkpoint: Checkpoint | None) -> Checkpoint:
    """Runs the pipeline up to its first event or commit without publishing, and returns the resulting checkpoint."""
    sink = DiscardingSink()
    target = SinkTarget(source, sink, start=checkpoint)
    runner = Runner(settings, Metrics(settings.connector), target, Options(), ONE_POLL)
    for _ in runner.running():
        if sink.committed:
            runner.ask_to_stop()
    return runner.open().state.checkpoint


class Browser:
    """A pipeline that is only asked about one partition's `history`."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        name: str,
        sink: Sink | None = None,
        metrics: Metrics | None = None,
        options: Options | None = None,
        *,
        without_views: bool = False,
    ) -> None:
        checkpoint = None
        if without_views:
            checkpoint = _with_rules_about_views_checked(settings, source)
            settings = settings.with_views(())
        settings = settings.model_copy(update={"on_gap": "stop", "on_schema_change": "announce"})
        metrics = metrics or Metrics(settings.connector, exported=False)
        self._pipeline = Pipeline(settings, source, checkpoint, sink or DiscardingSink(), metrics, options)
        self.history = self._pipeline.history(name)

    def publish_diff(self, old: Commit, new: Commit) -> None:
        """Gives the sink the net changes, as one commit."""
        self.history.plan_diff(old, new)
        for _ in take_steps(self._pipeline, stopped=lambda: not self.history.is_diffing):
            pass
        streams = self._pipeline.state.checkpoint.streams.values()
        if unmatched := [stream.name for stream in streams if stream.phase is Phase.STALE]:
            raise UsageError(
                f"The key of {unmatched[0]} is not the same at {old.id} and {new.id}, so its rows cannot be "
                "matched. Choose two commits with the same key."
            )


def histories(settings: Settings, source: Source, *, views_only: bool = False) -> dict[str, History]:
    """Of each partition, except a folder's tables that are not selected."""
    options = Options(views_only=views_only)
    found = {
        name: Browser(settings, source, name, options=options, without_views=not views_only).history
        for name in source.partitions()
    }
    return {name: history for name, history in found.items() if history.is_followed}


def _with_rules_about_views_checked(settings: Settings, source: Source) -> Checkpoint:
    """Without the views, those rules would be refused for matching nothing."""
    named = [
        Rule(TYPES, pattern).key
        for pattern in settings.select.types
        if matches(pattern, settings.views, True)
    ]
    partition_by = Rules(settings, {}).partition_by
    named += [key for key, (type, _) in partition_by.items() if matches(type, settings.views, True)]
    rules = dict.fromkeys(named, False)
    return Checkpoint(source.identity, source.route, settings.format, rules=rules, follows_namespaces=True)
