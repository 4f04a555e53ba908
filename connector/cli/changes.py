"""`omnifeed changes`."""

import logging
import sys
import threading
from contextlib import closing, nullcontext

import click

from ...store.errors import Unreachable
from ...store.login import LoginRenewed
from ..catalog.evolution import Consumer
from ..pipeline.identity import check_position, template_of, without_reset
from ..pipeline.options import Options
from ..pipeline.pipeline import Pipeline
from ..pipeline.starting import OLDEST
from ..runtime.signals import stopping_on_signals
from ..settings.model import Settings
from ..sinks.state_file import StateFile
from ..sinks.stdout import StdoutSink
from ..telemetry.logs import progress
from ..workers.pool import Workers
from .options import measured, optional_source, stats_option, with_settings
from .views import only_view, view_option

log = logging.getLogger("omnifeed")

_RETRY_SECONDS = 5.0


@click.command("changes")
@optional_source
@click.option("--follow", is_flag=True, help="Keep printing new changes until interrupted.")
@click.option("--keys", is_flag=True, help="Print each record's topic, key and value, tombstones included.")
@click.option("--state", metavar="FILE", help="Store the position in FILE, and resume from it.")
@view_option
@stats_option
@with_settings(needs_key=False)
def command(
    settings: Settings, follow: bool, keys: bool, state: str | None, view: str | None, stats: str | None
) -> None:
    """Print the changes of SOURCE as records, one JSON value a line, without Kafka.

    It starts at the oldest commit that survives, unless --start says otherwise. It prints no markers, and
    tombstones only with --keys.
    """
    if "start" not in settings.model_fields_set:
        settings = settings.model_copy(update={"start": OLDEST})
    settings, source, stop = only_view(settings, view), settings.open_source(), threading.Event()
    pipeline: Pipeline | None = None
    with (
        measured(settings, stats) as metrics,
        progress(metrics.work, enabled=not sys.stdout.isatty()),
        stopping_on_signals(stop) if follow else nullcontext(),
        nullcontext() if state is None else closing(StateFile(state)) as file,
        nullcontext() if state is None else without_reset(),
        closing(Workers(settings, metrics)) as workers,
        closing(StdoutSink(settings, metrics, keys=keys, state=file, workers=workers)) as sink,
    ):
        options = Options(Consumer.PRINTOUT, take_turns=follow, views_only=bool(view))
        if file and sink.committed:
            check_position(sink.committed, settings, source, file.origin)
            if keys and (was := template_of(sink.committed, settings.connector)) != settings.topic_template:
                log.warning(
                    "The topics in %s keep their names, %s. To rename them, start again without it.",
                    state,
                    was,
                )
        metrics.following(source)
        while not stop.is_set():
            try:
                pipeline = pipeline or Pipeline(settings, source, sink.committed, sink, metrics, options)
                pipeline.run(stop.is_set)
            except LoginRenewed:
                pipeline = None
                continue
            except Unreachable as error:
                if not follow:
                    raise
                log.warning("%s (omnifeed keeps trying.)", error)
                pipeline = None
                stop.wait(_RETRY_SECONDS)
            if follow:
                sink.report_left_out()
                stop.wait(settings.poll_seconds)
            elif not (sink.committed and sink.committed.unfinished):
                break
