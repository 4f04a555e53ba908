"""`omnifeed changes`."""

import sys
from contextlib import ExitStack, closing

import click

from ...store.errors import without_kafka
from ..catalog.evolution import Consumer
from ..pipeline.identity import check_position, warn_of_kept_topic_names
from ..pipeline.options import Options
from ..pipeline.starting import OLDEST
from ..runtime.runner import CATCH_UP, FOLLOW, Runner
from ..runtime.signals import stopping_on_signals
from ..runtime.target import SinkTarget
from ..settings.model import Settings
from ..sinks.state_file import StateFile
from ..sinks.stdout import StdoutSink
from ..telemetry.logs import progress
from ..turns.watcher import Watcher
from ..workers.pool import Workers
from .options import measured, optional_source, stats_option, with_settings
from .views import only_view, view_option


@click.command("changes")
@optional_source
@click.option("--follow", is_flag=True, help="Keep printing new changes until interrupted.")
@click.option("--keys", is_flag=True, help="Print each record's topic, key and value, tombstones included.")
@click.option("--state", metavar="FILE", help="Store the position in FILE, and resume from it.")
@view_option
@stats_option
@with_settings(needs_key=False)
@without_kafka()
def command(
    settings: Settings, follow: bool, keys: bool, state: str | None, view: str | None, stats: str | None
) -> None:
    """Print the changes of SOURCE as records, one JSON value a line, without Kafka.

    It starts at the oldest commit that survives, unless --start says otherwise. It prints no markers, and
    tombstones only with --keys.
    """
    if "start" not in settings.model_fields_set:
        settings = settings.model_copy(update={"start": OLDEST})
    settings, source = only_view(settings, view), settings.open_source()
    with ExitStack() as stack:
        metrics = stack.enter_context(measured(settings, stats))
        stack.enter_context(progress(metrics.work, enabled=not sys.stdout.isatty()))
        file = None
        if state is not None:
            file = stack.enter_context(closing(StateFile(state)))
            file.withdraw_note()
        workers = stack.enter_context(closing(Workers(settings, metrics)))
        sink = stack.enter_context(
            closing(StdoutSink(settings, metrics, keys=keys, state=file, workers=workers))
        )
        if file and sink.committed:
            check_position(sink.committed, settings, source, file.origin)
            if keys:
                warn_of_kept_topic_names(sink.committed, settings, state)
        metrics.following(source)
        options = Options(
            Consumer.PRINTOUT,
            take_turns=follow,
            hold_partitions=follow and settings.on_halt == "hold",
            views_only=bool(view),
            # A process that was killed may have printed lines from after the position that it stored.
            consumer_may_be_ahead=sink.committed is not None,
        )
        target = SinkTarget(source, sink)
        if follow:
            _follow(Runner(settings, metrics, target, options, FOLLOW, watcher=Watcher()), sink)
        else:
            Runner(settings, metrics, target, options, CATCH_UP).run()


def _follow(runner: Runner, sink: StdoutSink) -> None:
    with closing(runner), stopping_on_signals(runner.ask_to_stop), closing(runner.running()) as steps:
        for _ in steps:
            if runner.is_at_head:
                sink.report_left_out()
